//! A custom store on a map. A line for each row, with times in Unix microseconds and bytes in
//! hexadecimal:
//!
//! ```text
//! key expiry value                                   what `Adapter` gave its backend
//! key expiry head version began lease entries...     a row of the `Store` trait; no lease is `-`
//! ```

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use parking_lot::Mutex;
use tower_idempotency::{
    Store,
    store::{
        Abilities, Bytes, Cursor, Row, Rows, Scan, StorageKey, StoreError, Times, Version, Write,
        Written, async_trait,
    },
};

use super::{SharedStore, Site};

#[derive(Clone, Debug, Default)]
pub(crate) struct Map(Arc<Mutex<BTreeMap<StorageKey, Kept>>>);

#[derive(Debug)]
struct Kept {
    version: Version,
    head: Bytes,
    entries: Vec<Bytes>,
    times: Times,
}

impl Map {
    pub(crate) fn new() -> Self {
        Self::default()
    }
}

impl Kept {
    fn row(&self, now: SystemTime) -> Option<Row> {
        let times = Some(Times { now, ..self.times });
        (self.times.expires > now)
            .then(|| Row::new(self.version, self.head.clone(), self.entries.len(), times))
    }
}

#[async_trait]
impl Store for Map {
    async fn read(&self, key: &StorageKey) -> Result<Option<(Row, Vec<Bytes>)>, StoreError> {
        let map = self.0.lock();
        let read = |kept: &Kept| Some((kept.row(SystemTime::now())?, kept.entries.clone()));
        Ok(map.get(key).and_then(read))
    }

    async fn write(
        &self,
        key: &StorageKey,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<Written, StoreError> {
        let (mut map, now) = (self.0.lock(), SystemTime::now());
        let found = map.get(key).and_then(|kept| kept.row(now));
        if found.as_ref().map(|row| row.version) != expected {
            return Ok(Written::Conflict(found));
        }
        let before = map.remove(key).filter(|_| found.is_some());
        let times = write.times_after(before.as_ref().map(|kept| &kept.times), now);
        let older = before.filter(|_| !write.clears).map(|kept| kept.entries);
        let kept = Kept {
            version: write.version,
            head: write.head.clone(),
            entries: [older.unwrap_or_default(), write.appends.clone()].concat(),
            times,
        };
        map.insert(*key, kept);
        Ok(Written::Yes)
    }

    async fn scan(
        &self,
        _: Scan,
        after: Option<&Cursor>,
        limit: usize,
    ) -> Result<Rows, StoreError> {
        let after = after.map(Cursor::to_key).transpose()?;
        let (map, now) = (self.0.lock(), SystemTime::now());
        let rest = map.iter().filter(|(key, _)| Some(**key) > after);
        let rows = rest.filter_map(|(key, kept)| Some((*key, kept.row(now)?)));
        Ok(Rows::in_key_order(rows.take(limit).collect(), limit))
    }

    fn abilities(&self) -> Abilities<'_> {
        Abilities::default()
    }
}

#[async_trait(?Send)]
impl Site for Map {
    async fn load(&self, fixture: &[u8]) {
        let time = |word: &str| UNIX_EPOCH + Duration::from_micros(word.parse().unwrap());
        let bytes = |word: &str| Bytes::from(hex::decode(word).unwrap());
        for line in str::from_utf8(fixture).unwrap().lines() {
            let words = Vec::from_iter(line.split(' '));
            let (version, began, lease_ends, entries) = match &words[3..] {
                [version, began, lease, entries @ ..] => {
                    let lease_ends = (*lease != "-").then(|| time(lease));
                    (version.parse().unwrap(), time(began), lease_ends, entries)
                }
                // A backend knows only the value's expiry. The other times are inside the value.
                _ => (0, UNIX_EPOCH, None, &[][..]),
            };
            let kept = Kept {
                version: Version(version),
                head: bytes(words[2]),
                entries: entries.iter().copied().map(bytes).collect(),
                times: Times {
                    now: UNIX_EPOCH,
                    began,
                    lease_ends,
                    expires: time(words[1]),
                },
            };
            (self.0.lock()).insert(StorageKey::from_hex(words[0]).unwrap(), kept);
        }
    }

    async fn dump(&self) -> Vec<u8> {
        let time = |time: SystemTime| {
            time.duration_since(UNIX_EPOCH)
                .unwrap()
                .as_micros()
                .to_string()
        };
        let line = |(key, kept): (&StorageKey, &Kept)| {
            let mut words = vec![
                key.to_string(),
                time(kept.times.expires),
                hex::encode(&kept.head),
                kept.version.0.to_string(),
                time(kept.times.began),
                kept.times.lease_ends.map_or("-".to_owned(), time),
            ];
            words.extend(kept.entries.iter().map(hex::encode));
            words.join(" ") + "\n"
        };
        String::from_iter(self.0.lock().iter().map(line)).into()
    }

    async fn connect(&self, _: Duration) -> SharedStore {
        Arc::new(self.clone())
    }
}
