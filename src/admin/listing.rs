//! Turns a page of a store's rows into a page of records.

use futures_util::{StreamExt, stream};

use super::{Entry, Filter};
use crate::{
    record::{self, Found, RouteNames},
    store::{Cursor, Row, StorageKey, Store, StoreError, StoreErrorKind},
};

/// Enough for reads to share their round trips.
const READS_AT_ONCE: usize = 64;

/// More rows in one scan would hold up the store's other callers.
const MOST_ROWS: usize = 10_000;

/// A page ends after this many, even if they found nothing, so that its caller hears of progress.
const MOST_SCANS: usize = 20;

/// One page of a listing.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Page {
    /// The records that match.
    pub entries: Vec<Entry>,
    /// Records met on the way that cannot be read, and so cannot be matched against the filter.
    pub unreadable: Vec<StorageKey>,
    /// Where the listing goes on, unless this page is the last.
    pub next: Option<Cursor>,
}

pub(super) async fn list(
    store: &(impl Store + ?Sized),
    filter: &Filter,
    cursor: Option<&Cursor>,
) -> Result<Page, StoreError> {
    let scan = filter.scan();
    let (mut page, routes) = (Page::default(), RouteNames::default());
    page.next = cursor.cloned();
    let size = filter.page_size().min(MOST_ROWS);
    for _ in 0..MOST_SCANS {
        let room = size - page.len();
        let scanned = store.scan(scan, page.next.as_ref(), room).await?;
        page.next = scanned.next;
        let loads: Vec<_> = (scanned.rows.into_iter())
            // That spares it the responses and steps of the records that it leaves out.
            .filter(|(_, row)| Found::preview(row).is_none_or(|record| filter.may_admit(&record)))
            .map(|(key, row)| load(store, key, row, &routes))
            .collect();
        let mut loaded = stream::iter(loads).buffered(READS_AT_ONCE);
        while let Some((key, entry)) = loaded.next().await {
            page.add(filter, key, entry)?;
        }
        // Filling the rest would take ever smaller scans.
        if page.next.is_none() || page.len() > size / 2 {
            break;
        }
    }
    Ok(page)
}

impl Page {
    fn len(&self) -> usize {
        self.entries.len() + self.unreadable.len()
    }

    /// Lists what was found at `key` if it matches. Only an unreadable record is no error.
    fn add(
        &mut self,
        filter: &Filter,
        key: StorageKey,
        found: Result<Option<Entry>, StoreError>,
    ) -> Result<(), StoreError> {
        let if_wanted = |mut entry: Entry| {
            entry.keyring.clone_from(&filter.keyring);
            Ok(filter.admits(&entry)?.then_some(entry))
        };
        match found.and_then(|entry| entry.map_or(Ok(None), if_wanted)) {
            Ok(entry) => self.entries.extend(entry),
            Err(error) if error.kind() == StoreErrorKind::Unreadable => self.unreadable.push(key),
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

async fn load(
    store: &(impl Store + ?Sized),
    key: StorageKey,
    row: Row,
    routes: &RouteNames,
) -> (StorageKey, Result<Option<Entry>, StoreError>) {
    let found = match Found::in_scan(row) {
        Some(found) => found.with_route(store, routes).await,
        None => record::read(store, &key, routes).await,
    };
    (key, found.and_then(Entry::new))
}
