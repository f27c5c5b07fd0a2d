//! What the commands that change many records share.

use std::{
    collections::BTreeSet,
    io::{self, IsTerminal, Write},
};

use serde::Serialize;
use tower::BoxError;
use tower_idempotency::store::StorageKey;

use crate::{
    admin::Admin,
    args::Filters,
    output,
    row::{self, Row},
    select::{self, NO_RECORD},
};

/// The records that were left as they are.
#[derive(Default, Serialize)]
pub(crate) struct Skipped(Vec<Skip>);

#[derive(Serialize)]
struct Skip {
    id: String,
    reason: String,
}

impl Skipped {
    pub(crate) fn add(&mut self, id: StorageKey, reason: impl Into<String>) {
        let (id, reason) = (id.to_string(), reason.into());
        output::note(format_args!("skipped {id}: {reason}"));
        self.0.push(Skip { id, reason });
    }

    pub(crate) fn into_result(self) -> Result<(), BoxError> {
        match self.0.len() {
            0 => Ok(()),
            skipped => Err(format!("skipped {}", records(skipped)).into()),
        }
    }
}

/// The records with these IDs or, if there are none, those that pass `filters`.
pub(crate) async fn find(
    admin: &Admin,
    ids: &[StorageKey],
    filters: &Filters,
    skipped: &mut Skipped,
) -> Result<Vec<Row>, BoxError> {
    if ids.is_empty() {
        let rows = select::search(admin, filters).await?;
        if rows.is_empty() && filters.key.is_some() {
            return Err(NO_RECORD.into());
        }
        return Ok(rows);
    }
    let mut rows = Vec::new();
    for &id in BTreeSet::from_iter(ids) {
        match select::get(admin, id).await? {
            Some(row) => rows.push(row),
            None => skipped.add(id, NO_RECORD),
        }
    }
    Ok(rows)
}

/// Whether the operator named exactly one record, and so need not be asked.
pub(crate) fn names_one(ids: &[StorageKey], filters: &Filters, found: &[Row]) -> bool {
    ids.len() == 1 || (filters.key.is_some() && found.len() == 1)
}

pub(crate) fn confirm(rows: &[Row], verb: &str, consequence: &str) -> Result<bool, BoxError> {
    let count = records(rows.len());
    if !(io::stdin().is_terminal() && io::stderr().is_terminal()) {
        let verb = verb.to_lowercase();
        return Err(format!("there is no terminal to ask on; add --yes to {verb} {count}").into());
    }
    let table = row::table(rows);
    write!(io::stderr(), "{table}{verb} {count}? {consequence} [y/N] ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(matches!(
        answer.trim().to_ascii_lowercase().as_str(),
        "y" | "yes"
    ))
}

pub(crate) fn records(count: usize) -> String {
    format!("{count} record{}", if count == 1 { "" } else { "s" })
}
