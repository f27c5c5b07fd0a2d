use serde::Serialize;
use tower::BoxError;
use tower_idempotency::store::{StoreAdmin, StoreError, StoreErrorKind};

use crate::{
    admin::Admin,
    args::EraseArgs,
    bulk::{self, Skipped, records},
    output::{self, Format},
    row::{self, Row},
    select::NO_RECORD,
};

#[derive(Default, Serialize)]
struct Report {
    /// As they were before.
    erased: Vec<Row>,
    skipped: Skipped,
}

pub(crate) async fn run(admin: &Admin, args: &EraseArgs, format: Format) -> Result<(), BoxError> {
    let mut report = Report::default();
    let mut rows = bulk::find(admin, &args.ids, &args.filters, &mut report.skipped).await?;
    let names_one = bulk::names_one(&args.ids, &args.filters, &rows);
    rows.retain(|row| !row.is_erased());
    let needs_consent = !(rows.is_empty() || names_one || args.yes);
    if needs_consent && !bulk::confirm(&rows, "Erase", "Their responses will be gone for good.")? {
        return Err("nothing was erased".into());
    }

    // What was erased is printed even if the store fails part of the way through.
    let finished = erase_all(admin, rows, &mut report).await;
    let count = records(report.erased.len());
    let text = || format!("{}Erased {count}.\n", row::table(&report.erased));
    output::print(format, &report, text)?;
    finished?;
    report.skipped.into_result()
}

async fn erase_all(admin: &Admin, rows: Vec<Row>, report: &mut Report) -> Result<(), StoreError> {
    for row in rows {
        match admin.store.erase(&row.id).await {
            Ok(true) => report.erased.push(row),
            // It has expired or was released, so nothing is left to erase.
            Ok(false) => output::note(format_args!("{}: {NO_RECORD}", row.id)),
            Err(error) if error.kind() == StoreErrorKind::Unreadable => {
                (report.skipped).add(row.id, format!("{error}; only `forget --force` removes it"));
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
