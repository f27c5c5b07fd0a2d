//! The response or result that an operator gives for a key. Every retry gets it, so it is checked first.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, header};
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use tower::BoxError;

use crate::output;

/// The layer's default for `max_response_body`.
const LONGEST_BODY: usize = 1 << 20;
const LONGEST_HEADERS: usize = 32 << 10;

const JSON: &str = "application/json";
const GRPC: &str = "application/grpc";
const GRPC_STATUS: &str = "grpc-status";

#[derive(clap::Args)]
#[command(next_help_heading = "The answer")]
pub(crate) struct Answer {
    /// Its HTTP status, from 200 to 599
    #[arg(long, value_name = "CODE", value_parser = status, required_unless_present = "result")]
    status: Option<StatusCode>,
    /// A header, as 'name: value'; repeat it for more
    #[arg(long = "header", short = 'H', value_name = "HEADER", value_parser = field)]
    headers: Vec<(HeaderName, HeaderValue)>,
    /// Its body, which must be JSON unless you give a content-type header
    #[arg(long, value_name = "TEXT", conflicts_with = "body_file")]
    body: Option<String>,
    /// A file that holds the body, or - for standard input
    #[arg(long, value_name = "PATH")]
    body_file: Option<PathBuf>,
    /// For a job, in place of a response: its result as JSON, which is null for `()`
    #[arg(long, value_name = "JSON", conflicts_with_all = ["status", "headers", "body", "body_file"])]
    result: Option<String>,
}

impl Answer {
    pub(crate) fn result(&self) -> Result<&RawValue, BoxError> {
        let json = self
            .result
            .as_deref()
            .ok_or("the record is a job's, so give its --result")?;
        serde_json::from_str(json)
            .map_err(|error| format!("the result is not JSON ({error})").into())
    }

    pub(crate) fn response(&self) -> Result<Response<Vec<u8>>, BoxError> {
        let status = self
            .status
            .ok_or("the record is a request's, so give its --status")?;
        let (mut headers, body) = (self.headers()?, self.body()?);
        if !body.is_empty() && matches!(status.as_u16(), 204 | 205 | 304) {
            return Err(format!("a {} response cannot have a body", status.as_u16()).into());
        }
        if let Some(implied) = implied_type(&headers, &body) {
            let entry = headers.entry(header::CONTENT_TYPE);
            entry.or_insert(HeaderValue::from_static(implied));
        }
        let media_type = media_type(&headers);
        if media_type.split('+').next() == Some(GRPC) {
            check_grpc(status, &headers, &body)?;
        } else if media_type == JSON || media_type.ends_with("+json") {
            check_json(&headers, &body)?;
        }

        let mut response = Response::new(body);
        *response.status_mut() = status;
        *response.headers_mut() = headers;
        Ok(response)
    }

    fn headers(&self) -> Result<HeaderMap, BoxError> {
        let length = |(name, value): &(HeaderName, HeaderValue)| {
            name.as_str().len() + value.len() + ": \r\n".len()
        };
        if self.headers.iter().map(length).sum::<usize>() > LONGEST_HEADERS {
            return Err(format!("the headers are over {} KiB", LONGEST_HEADERS >> 10).into());
        }
        let headers = HeaderMap::from_iter(self.headers.iter().cloned());
        for name in [header::CONTENT_TYPE.as_str(), GRPC_STATUS] {
            if headers.get_all(name).iter().count() > 1 {
                return Err(format!("an answer can have only one {name} header").into());
            }
        }
        Ok(headers)
    }

    fn body(&self) -> Result<Vec<u8>, BoxError> {
        let body = match &self.body_file {
            Some(path) => {
                read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?
            }
            None => self.body.clone().unwrap_or_default().into(),
        };
        // A command that failed earlier in a pipeline must not become every retry's answer.
        if body.is_empty() && self.body_file.is_some() {
            return Err("the body is empty; leave out --body-file for an answer with none".into());
        }
        if body.len() > LONGEST_BODY {
            return Err(format!("the body is over {} MiB", LONGEST_BODY >> 20).into());
        }
        Ok(body)
    }
}

/// Stops one byte past the limit.
fn read(path: &Path) -> io::Result<Vec<u8>> {
    let source: Box<dyn Read> = if path == Path::new("-") {
        output::note("reading the body from standard input");
        Box::new(io::stdin())
    } else {
        Box::new(File::open(path)?)
    };
    let mut body = Vec::new();
    (source.take(LONGEST_BODY as u64 + 1)).read_to_end(&mut body)?;
    Ok(body)
}

/// The content type of an answer that names none.
fn implied_type(headers: &HeaderMap, body: &[u8]) -> Option<&'static str> {
    if headers.contains_key(GRPC_STATUS) {
        return Some(GRPC);
    }
    (!body.is_empty()).then_some(JSON)
}

/// The content type in lower case, without its parameters.
fn media_type(headers: &HeaderMap) -> String {
    let value = headers.get(header::CONTENT_TYPE).map(HeaderValue::as_bytes);
    let value = String::from_utf8_lossy(value.unwrap_or_default());
    let essence = value.split(';').next().unwrap_or_default();
    essence.trim().to_ascii_lowercase()
}

fn check_json(headers: &HeaderMap, body: &[u8]) -> Result<(), BoxError> {
    if body.is_empty() || headers.contains_key(header::CONTENT_ENCODING) {
        return Ok(());
    }
    let parse = || Ok::<IgnoredAny, BoxError>(serde_json::from_str(str::from_utf8(body)?)?);
    let advice = "correct it, or name its type, as in --header 'content-type: text/plain'";
    (parse().map(drop)).map_err(|error| format!("the body is not JSON ({error}); {advice}").into())
}

fn check_grpc(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> Result<(), &'static str> {
    let code = (headers.get(GRPC_STATUS)).and_then(|code| code.to_str().ok());
    let code = code.and_then(|code| (0..=16).find(|known| known.to_string() == code));
    match code {
        _ if status != StatusCode::OK => Err("a gRPC answer has --status 200, even for an error"),
        None => Err("a gRPC answer needs a grpc-status header with a number from 0 to 16"),
        Some(_) if body.is_empty() => Ok(()),
        Some(0) if is_framed(body) => Ok(()),
        Some(0) => Err("each gRPC message in the body must follow a flag byte and a 4-byte length"),
        Some(_) => Err("a gRPC error has no body; put its text in a grpc-message header"),
    }
}

fn is_framed(mut body: &[u8]) -> bool {
    while let Some(([0 | 1, length @ ..], rest)) = body.split_first_chunk::<5>()
        && let Some(next) = rest.get(u32::from_be_bytes(*length) as usize..)
    {
        body = next;
    }
    body.is_empty()
}

fn status(text: &str) -> Result<StatusCode, &'static str> {
    (text.parse().ok())
        .filter(|status: &StatusCode| (200..600).contains(&status.as_u16()))
        .ok_or("a final status is a number from 200 to 599")
}

fn field(text: &str) -> Result<(HeaderName, HeaderValue), &'static str> {
    let (name, value) = (text.split_once(':')).ok_or("write a header as 'name: value'")?;
    let name = (name.parse()).or(Err(
        "a header's name is one word of ASCII, before the colon",
    ))?;
    let value = (value.trim_matches([' ', '\t']).parse())
        .or(Err("a header's value cannot hold control characters"))?;
    Ok((name, value))
}
