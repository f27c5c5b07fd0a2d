use serde::Serialize;
use tower::BoxError;
use tower_idempotency::store::{Forget, StoreAdmin, StoreError};

use crate::{
    admin::Admin,
    args::ForgetArgs,
    bulk::{self, Skipped, records},
    output::{self, Format},
    row::{self, Row, State},
    select,
};

#[derive(Default, Serialize)]
struct Report {
    forgotten: Vec<Row>,
    skipped: Skipped,
}

impl Report {
    fn text(&self) -> String {
        let count = records(self.forgotten.len());
        format!("{}Forgot {count}.\n", row::table(&self.forgotten))
    }
}

pub(crate) async fn run(admin: &Admin, args: &ForgetArgs, format: Format) -> Result<(), BoxError> {
    let mut report = Report::default();
    let mut rows = bulk::find(admin, &args.ids, &args.filters, &mut report.skipped).await?;
    let names_one = bulk::names_one(&args.ids, &args.filters, &rows);
    rows.retain(|row| {
        let objection = objection(row, args);
        objection
            .map(|reason| report.skipped.add(row.id, reason))
            .is_none()
    });
    let needs_consent = !(rows.is_empty() || names_one || args.yes);
    if needs_consent && !bulk::confirm(&rows, "Forget", "A retry will run the handler again.")? {
        return Err("nothing was forgotten".into());
    }

    // What was forgotten is printed even if the store fails part of the way through.
    let finished = forget_all(admin, rows, &mut report).await;
    output::print(format, &report, || report.text())?;
    finished?;
    report.skipped.into_result()
}

/// Why the record stays.
fn objection(row: &Row, args: &ForgetArgs) -> Option<String> {
    let (state, is_resumable) = (row.state, row.steps().is_some_and(|steps| steps.resumable));
    let advice = match state {
        _ if args.seen.is_some() && args.seen != row.seen().map(|seen| seen.to_string()) => {
            "and has changed after it was read"
        }
        _ if !args.filters.allow(row) => "which --state does not name",
        // It may have completed since the operator saw it abandoned and decided to free it.
        State::Completed if args.filters.states.is_empty() => {
            "so a retry would repeat its work; add --state completed to allow that"
        }
        State::Running | State::Unreadable if !args.force => {
            "so a retry could overlap its handler; add --force to allow that"
        }
        // Even when it is named alone, since `xargs` turns a sweep into calls with any number of IDs.
        _ if is_resumable && state != State::Completed && !args.discard_steps => {
            "and resumable: without its steps a retry would repeat those that are done; add \
             --discard-steps to allow that"
        }
        _ => return None,
    };
    Some(format!("it is {state}, {advice}"))
}

async fn forget_all(admin: &Admin, rows: Vec<Row>, report: &mut Report) -> Result<(), StoreError> {
    for row in rows {
        if forget_if_unchanged(admin, &row).await? {
            report.forgotten.push(row);
        } else {
            report.skipped.add(row.id, "it changed after it was read");
        }
    }
    Ok(())
}

async fn forget_if_unchanged(admin: &Admin, shown: &Row) -> Result<bool, StoreError> {
    if let Some(seen) = shown.seen() {
        let when = Forget::IfUnchanged(seen);
        return admin.store.forget(&shown.id, when).await;
    }
    // A record that cannot be read gives the store nothing to check.
    let now = select::get(admin, shown.id).await?;
    if now.is_none_or(|now| now.seen().is_some()) {
        return Ok(false);
    }
    admin.store.forget(&shown.id, Forget::Always).await
}
