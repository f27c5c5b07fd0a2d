//! Prints a listing of any length in bounded memory.

use std::{num::NonZeroUsize, ops::ControlFlow};

use tower::BoxError;

use crate::{
    admin::Admin,
    args::ListArgs,
    output::{self, Format},
    row::{self, Row},
    select::{self, Walk},
};

/// How many rows are sorted and aligned together.
const BATCH: usize = 5_000;

pub(crate) async fn run(admin: &Admin, args: &ListArgs, format: Format) -> Result<(), BoxError> {
    let limit = args.limit.map_or(usize::MAX, NonZeroUsize::get);
    let (mut walk, mut printed) = (Walk::new(admin, &args.filters), 0);
    while printed < limit && !walk.has_ended() {
        let mut rows = Vec::new();
        while rows.len() < BATCH.min(limit - printed) && !walk.has_ended() {
            rows.extend(walk.next_page().await?);
        }
        select::sort(&mut rows);
        rows.truncate(limit - printed);
        if printed == 0 && rows.len() < limit && !walk.has_ended() {
            output::note("this listing is long, so it is sorted only in batches");
        }
        if print(&rows, printed == 0, format)?.is_break() {
            return Ok(());
        }
        printed += rows.len();
    }
    walk.warn_of_unreadable();
    if printed == 0 {
        output::note("no records match");
    }
    // A listing that fails part of the way through leaves its array open, so no script takes it as whole.
    if let Format::Json = format {
        _ = output::write(if printed == 0 { "[]\n" } else { "\n]\n" })?;
    }
    Ok(())
}

fn print(rows: &[Row], is_first: bool, format: Format) -> Result<ControlFlow<()>, BoxError> {
    if rows.is_empty() {
        return Ok(ControlFlow::Continue(()));
    }
    Ok(match format {
        Format::Text => {
            let table = row::table(rows);
            let headings = table.find('\n').filter(|_| !is_first);
            output::write(&table[headings.map_or(0, |end| end + 1)..])?
        }
        Format::Json => {
            let array = output::json(&rows)?;
            let members = array.trim_start_matches('[').trim_end_matches("\n]\n");
            output::write(&format!("{}{members}", if is_first { '[' } else { ',' }))?
        }
    })
}
