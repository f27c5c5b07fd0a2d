use futures_util::{StreamExt, stream};

use crate::store::{
    Cursor, Entry, Filter, KeyState, Page, StorageKey, StoreError, backend::Backend,
};

/// Enough for reads to share their statements.
const READS_AT_ONCE: usize = 64;

/// What the query behind one page of a listing reads: rows in the order of their storage keys, with
/// their responses left empty.
pub(crate) struct Scan {
    pub(crate) after: Vec<u8>,
    pub(crate) with_completed: bool,
    pub(crate) limit: i64,
}

/// A row's `storage_key` column and its record.
pub(crate) type Scanned = (Vec<u8>, Found);

type Found = Result<Option<Entry>, StoreError>;

impl Scan {
    pub(crate) fn new(filter: &Filter, cursor: Option<&Cursor>) -> Result<Self, StoreError> {
        let after = cursor.map(Cursor::to_key).transpose()?;
        Ok(Self {
            after: after.map_or_else(Vec::new, |key| key.as_bytes().to_vec()),
            with_completed: filter.state().is_none_or(|it| it == KeyState::Completed),
            limit: filter.page_size().clamp(100, 10_000) as i64,
        })
    }

    /// Loads only the responses and steps of the records that match.
    pub(in crate::store) async fn page(
        &self,
        store: &impl Backend,
        filter: &Filter,
        rows: Vec<Scanned>,
    ) -> Result<Page, StoreError> {
        let is_wanted = |found: &Found| matches!(found, Ok(Some(entry)) if filter.accepts(entry));
        let (mut has_more, mut wanted) = (rows.len() as i64 == self.limit, 0);
        let mut loads = Vec::new();
        for (key, found) in rows {
            if wanted == filter.page_size() {
                has_more = true;
                break;
            }
            let damaged = |_| StoreError::unreadable("a row's storage key is damaged");
            let key = StorageKey::from_bytes(key.try_into().map_err(damaged)?);
            let is_wanted = is_wanted(&found);
            wanted += usize::from(is_wanted);
            loads.push(async move {
                match found {
                    Ok(Some(entry))
                        if is_wanted
                            && (entry.record.response().is_some() || entry.steps.is_some()) =>
                    {
                        (key, store.entry(&key).await)
                    }
                    found => (key, found),
                }
            });
        }
        let (mut page, mut last) = (Page::default(), None);
        let mut loaded = stream::iter(loads).buffered(READS_AT_ONCE);
        while let Some((key, found)) = loaded.next().await {
            page.add(filter, key, found)?;
            last = Some(key);
        }
        page.next = (last.filter(|_| has_more)).map(|key| Cursor::new(key.to_string()));
        Ok(page)
    }
}
