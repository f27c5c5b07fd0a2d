use std::{
    collections::BTreeSet,
    io::{self, IsTerminal, Write},
};

use serde::Serialize;
use tower::BoxError;
use tower_idempotency::store::{Forget, StorageKey, StoreAdmin, StoreError};

use crate::{
    args::ForgetArgs,
    output::{self, Format},
    row::{self, Row, State},
    select::{self, NO_RECORD},
    steps::Steps,
};

#[derive(Default, Serialize)]
struct Report {
    forgotten: Vec<Row>,
    skipped: Vec<Skipped>,
}

#[derive(Serialize)]
struct Skipped {
    id: String,
    reason: String,
}

impl Report {
    fn skip(&mut self, id: StorageKey, reason: impl Into<String>) {
        let (id, reason) = (id.to_string(), reason.into());
        output::note(format_args!("skipped {id}: {reason}"));
        self.skipped.push(Skipped { id, reason });
    }

    fn text(&self) -> String {
        let count = records(self.forgotten.len());
        format!("{}Forgot {count}.\n", row::table(&self.forgotten))
    }
}

pub(crate) async fn run(
    store: &dyn StoreAdmin,
    args: &ForgetArgs,
    format: Format,
) -> Result<(), BoxError> {
    let mut report = Report::default();
    let mut rows = find(store, args, &mut report).await?;
    let names_one = args.ids.len() == 1 || (args.filters.key.is_some() && rows.len() == 1);
    rows.retain(|row| {
        let objection = objection(row, args);
        objection
            .map(|reason| report.skip(row.id, reason))
            .is_none()
    });
    if !(rows.is_empty() || names_one || args.yes) {
        confirm(&rows)?;
    }

    // What was forgotten is printed even if the store fails part of the way through.
    let finished = forget_all(store, rows, &mut report).await;
    output::print(format, &report, || report.text())?;
    finished?;
    match report.skipped.len() {
        0 => Ok(()),
        skipped => Err(format!("skipped {}", records(skipped)).into()),
    }
}

async fn find(
    store: &dyn StoreAdmin,
    args: &ForgetArgs,
    report: &mut Report,
) -> Result<Vec<Row>, BoxError> {
    if args.ids.is_empty() {
        let rows = select::search(store, &args.filters, None).await?;
        if rows.is_empty() && args.filters.key.is_some() {
            return Err(NO_RECORD.into());
        }
        return Ok(rows);
    }
    let mut rows = Vec::new();
    for &id in BTreeSet::from_iter(&args.ids) {
        match select::get(store, id).await? {
            Some(row) => rows.push(row),
            None => report.skip(id, NO_RECORD),
        }
    }
    Ok(rows)
}

/// Why the record stays.
fn objection(row: &Row, args: &ForgetArgs) -> Option<String> {
    let (state, is_resumable) = (row.state, row.steps().is_some_and(|steps| steps.resumable));
    let advice = match state {
        _ if !args.filters.allow(state) => "which --state does not name",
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

fn confirm(rows: &[Row]) -> Result<(), BoxError> {
    let count = records(rows.len());
    if !(io::stdin().is_terminal() && io::stderr().is_terminal()) {
        return Err(format!("there is no terminal to ask on; add --yes to forget {count}").into());
    }
    let table = row::table(rows);
    let question = format!("Forget {count}? A retry will run the handler again. [y/N]");
    write!(io::stderr(), "{table}{question} ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    match answer.trim().to_ascii_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err("nothing was forgotten".into()),
    }
}

async fn forget_all(
    store: &dyn StoreAdmin,
    rows: Vec<Row>,
    report: &mut Report,
) -> Result<(), StoreError> {
    for row in rows {
        if forget_if_unchanged(store, &row).await? {
            report.forgotten.push(row);
        } else {
            report.skip(row.id, "it changed after it was read");
        }
    }
    Ok(())
}

async fn forget_if_unchanged(store: &dyn StoreAdmin, shown: &Row) -> Result<bool, StoreError> {
    // The store checks the state atomically. But the question may have waited long enough for a
    // new claim to reach the same state, and an unreadable record has no state to check.
    let now = select::get(store, shown.id).await?;
    let progress = |row: &Row| (row.state, row.claim(), row.steps().map(Steps::cell));
    if now.is_none_or(|now| progress(&now) != progress(shown)) {
        return Ok(false);
    }
    let when = shown.state.in_store().map_or(Forget::Always, Forget::If);
    store.forget(&shown.id, when).await
}

fn records(count: usize) -> String {
    format!("{count} record{}", if count == 1 { "" } else { "s" })
}
