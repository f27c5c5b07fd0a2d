//! The store of `docs/custom-stores.md`.

use std::{collections::BTreeMap, sync::Mutex, time::SystemTime};

use tower_idempotency::store::{
    Abilities, Bytes, Cursor, Row, Rows, Scan, StorageKey, Store, StoreError, Times, Version,
    Write, Written, async_trait,
};

#[derive(Debug, Default)]
pub(crate) struct MapStore(Mutex<BTreeMap<StorageKey, Stored>>);

type Stored = (Row, Vec<Bytes>);

/// The row as it is now, unless it has expired.
fn live((row, entries): &Stored) -> Option<Stored> {
    let (mut row, now) = (row.clone(), SystemTime::now());
    let times = row.times.filter(|times| now < times.expires)?;
    row.times = Some(Times { now, ..times });
    Some((row, entries.clone()))
}

#[async_trait]
impl Store for MapStore {
    async fn read(&self, key: &StorageKey) -> Result<Option<Stored>, StoreError> {
        Ok(self.0.lock().unwrap().get(key).and_then(live))
    }

    // UPDATE … WHERE id = ? AND version = ?, or for `None` an INSERT
    async fn write(
        &self,
        key: &StorageKey,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<Written, StoreError> {
        let mut map = self.0.lock().unwrap();
        let (old, entries) = map.get(key).and_then(live).unzip();
        if old.as_ref().map(|row| row.version) != expected {
            return Ok(Written::Conflict(old));
        }
        let mut entries = entries.filter(|_| !write.clears).unwrap_or_default();
        entries.extend_from_slice(&write.appends);
        let before = old.and_then(|row| row.times);
        let times = Some(write.times_after(before.as_ref(), SystemTime::now()));
        let row = Row::new(write.version, write.head.clone(), entries.len(), times);
        map.insert(*key, (row, entries));
        Ok(Written::Yes)
    }

    // SELECT … WHERE id > ? ORDER BY id LIMIT ?. Every row is a right answer to any `Scan`.
    async fn scan(
        &self,
        _: Scan,
        after: Option<&Cursor>,
        limit: usize,
    ) -> Result<Rows, StoreError> {
        let after = after.map(Cursor::to_key).transpose()?;
        let map = self.0.lock().unwrap();
        let later = map.iter().filter(|(key, _)| Some(**key) > after);
        let rows = later.filter_map(|(key, stored)| Some((*key, live(stored)?.0)));
        Ok(Rows::in_key_order(rows.take(limit).collect(), limit))
    }

    fn abilities(&self) -> Abilities<'_> {
        Abilities::default()
    }
}
