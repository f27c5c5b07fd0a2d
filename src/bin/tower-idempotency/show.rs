use http::{HeaderMap, header::SET_COOKIE};
use serde::Serialize;
use tower::BoxError;
use tower_idempotency::{
    StoredResponse,
    job::StoredResult,
    store::{StorageKey, StoreError, StoreErrorKind},
};

use crate::{
    admin::Admin,
    args::ShowArgs,
    history::{History, OtherSteps},
    output::{self, Format},
    row::{HEADINGS, Row},
    select::{self, NO_RECORD},
    steps::{StepState, Steps},
    stored::Stored,
};

#[derive(Serialize)]
struct Shown {
    #[serde(flatten)]
    row: Row,
    #[serde(flatten)]
    history: Option<History>,
    response: Option<Response>,
    /// Why the record is unreadable.
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<String>,
}

#[derive(Serialize)]
struct Response {
    headers: Vec<(String, String)>,
    trailers: Vec<(String, String)>,
    body_length: usize,
    #[serde(flatten)]
    body: Option<Body>,
}

#[derive(Serialize)]
enum Body {
    #[serde(rename = "body")]
    Text(String),
    #[serde(rename = "body_hex")]
    Hex(String),
}

#[derive(Serialize)]
struct StepKey<'a> {
    name: &'a str,
    key: String,
    state: Option<StepState>,
}

pub(crate) async fn run(admin: &Admin, args: &ShowArgs, format: Format) -> Result<(), BoxError> {
    let id = select::one_to_show(admin, &args.record).await?;
    match &args.step {
        Some(name) => print_step_key(admin, id, name, format).await,
        None => print(admin, id, args.body, format).await,
    }
}

/// The change has been made, so the exit status says so even if the record cannot be read back.
pub(crate) async fn print_changed(admin: &Admin, id: StorageKey, format: Format) {
    if let Err(error) = print(admin, id, false, format).await {
        output::note(format_args!("warning: cannot show the record: {error}"));
    }
}

/// `with_body` also prints the cookies and the steps' results.
async fn print(
    admin: &Admin,
    id: StorageKey,
    with_body: bool,
    format: Format,
) -> Result<(), BoxError> {
    let (row, history, stored) = match admin.get(&id).await {
        Ok(Some(entry)) => (
            Row::with_step_results(&entry, with_body),
            Some(History::new(&entry)),
            Stored::of(&entry),
        ),
        Ok(None) => return Err(NO_RECORD.into()),
        Err(error) if error.kind() == StoreErrorKind::Unreadable => {
            (Row::unreadable(id), None, Err(error))
        }
        Err(error) => return Err(error.into()),
    };
    let shown = Shown {
        row,
        history,
        cause: stored.as_ref().err().map(StoreError::to_string),
        response: (stored.ok().flatten()).and_then(|stored| Response::new(stored, with_body)),
    };
    output::print(format, &shown, || shown.text())
}

async fn print_step_key(
    admin: &Admin,
    id: StorageKey,
    name: &str,
    format: Format,
) -> Result<(), BoxError> {
    let entry = admin.get(&id).await?.ok_or(NO_RECORD)?;
    let steps = Steps::new(&entry, false);
    if !steps.resumable {
        return Err("the record is not resumable, so it has a downstream key and no steps".into());
    }
    let recorded = steps
        .recorded()
        .iter()
        .find(|step| step.name == name && !step.undo);
    if recorded.is_none() {
        // No provider knows the key of a mistyped name, which looks like work that did not happen.
        output::note(format_args!(
            "warning: the record shows no step of this name, so check its spelling; if that is right, it {}",
            OtherSteps::of(&entry).text()
        ));
    }
    let step = StepKey {
        name,
        // A step that was renamed keeps the key of its old name.
        key: recorded.map_or_else(|| entry.step_key(name), |step| Ok(step.key.clone()))?,
        state: recorded.map(|step| step.state),
    };
    output::print(format, &step, || format!("{}\n", step.key))
}

impl Response {
    /// A job's result is shown as a body.
    fn new(stored: Stored, with_body: bool) -> Option<Self> {
        let (headers, body, trailers) = match stored {
            Stored::Response(StoredResponse::Whole {
                headers,
                body,
                trailers,
                ..
            }) => (headers, body, trailers),
            Stored::Result(StoredResult::Json(json)) => (HeaderMap::new(), json, None),
            _ => return None,
        };
        Some(Self {
            headers: fields(&headers, with_body),
            trailers: fields(&trailers.unwrap_or_default(), with_body),
            body_length: body.len(),
            body: with_body.then(|| match str::from_utf8(&body) {
                Ok(text) => Body::Text(text.to_owned()),
                Err(_) => Body::Hex(hex::encode(&body)),
            }),
        })
    }
}

fn fields(fields: &HeaderMap, with_cookies: bool) -> Vec<(String, String)> {
    let field = |(name, value): (&http::HeaderName, &http::HeaderValue)| {
        // A cookie may be a session, which is as private as the body.
        let hidden = name == SET_COOKIE && !with_cookies;
        let value = if hidden {
            b"(hidden)"
        } else {
            value.as_bytes()
        };
        (name.to_string(), output::decode(value))
    };
    fields.iter().map(field).collect()
}

impl Shown {
    fn text(&self) -> String {
        let [cells @ .., _steps, _waiting] = self.row.cells();
        let mut lines: Vec<_> = HEADINGS.into_iter().zip(cells).collect();
        lines.extend(self.row.steps().into_iter().flat_map(Steps::lines));
        lines.extend(self.history.iter().flat_map(History::lines));
        lines.extend(self.row.waiting().map(|it| ("WAITING", it.to_string())));
        lines.extend(self.row.key_id().map(|id| ("KEY-ID", id.to_owned())));
        lines.extend(self.cause.clone().map(|cause| ("CAUSE", cause)));
        let mut body = String::new();
        if let Some(response) = &self.response {
            let field = |(name, value): &(String, String)| format!("{name}: {value}");
            lines.extend(response.headers.iter().map(|f| ("HEADER", field(f))));
            lines.extend(response.trailers.iter().map(|f| ("TRAILER", field(f))));
            let (remark, text) = match &response.body {
                None => ("; --body prints it", ""),
                Some(Body::Text(text)) => ("", text.as_str()),
                Some(Body::Hex(digits)) => (", in hexadecimal", digits.as_str()),
            };
            lines.push(("BODY", format!("{} bytes{remark}", response.body_length)));
            body.extend(text.lines().map(|line| output::escape(line) + "\n"));
        }
        // Scripts count on a value starting at the twelfth character.
        let line = |(name, value): (_, String)| {
            format!("{name:<10} {}", output::escape(&value))
                .trim_end()
                .to_owned()
                + "\n"
        };
        String::from_iter(lines.into_iter().map(line))
            + if body.is_empty() { "" } else { "\n" }
            + &body
    }
}
