//! The rows, as the contract of `Store` describes them, and the replica that lags behind them.

use std::{
    collections::{BTreeMap, HashMap},
    time::SystemTime,
};

use rand::RngExt;
use tower_idempotency::store::{
    Bytes, EntryId, Expiry, FencedEntry, Holder, Purpose, Row, StorageKey, Times, Version, Write,
};

use crate::{
    plan::{Rng, SHORT_TTL, ms},
    sabotage::Sabotage,
};

#[derive(Clone)]
pub(crate) struct Stored {
    pub(crate) version: Version,
    pub(crate) head: Bytes,
    /// Those that a transaction added have an id.
    pub(crate) entries: Vec<(Option<EntryId>, Bytes)>,
    pub(crate) holder: Option<Holder>,
    pub(crate) times: Times,
}

impl Stored {
    pub(crate) fn row(&self, now: SystemTime) -> Row {
        let times = Times { now, ..self.times };
        Row::new(
            self.version,
            self.head.clone(),
            self.entries.len(),
            Some(times),
        )
    }

    pub(crate) fn entry(&self, id: EntryId) -> Option<&Bytes> {
        let entry = self.entries.iter().find(|entry| entry.0 == Some(id));
        entry.map(|(_, bytes)| bytes)
    }

    pub(crate) fn has_lapsed(&self, now: SystemTime) -> bool {
        self.times.lease_ends.is_some_and(|end| end <= now)
    }
}

pub(crate) struct Table {
    sabotage: Sabotage,
    pub(crate) rows: BTreeMap<StorageKey, Stored>,
    /// What each key held before each write that the replica may lack.
    unreplicated: BTreeMap<StorageKey, Vec<Option<Stored>>>,
    /// Each version's place among the writes of its record.
    places: HashMap<Version, usize>,
}

impl Table {
    pub(crate) fn new(sabotage: Sabotage) -> Self {
        Self {
            sabotage,
            rows: BTreeMap::new(),
            unreplicated: BTreeMap::new(),
            places: HashMap::new(),
        }
    }

    /// Removes the key's row if it has expired, and returns whether it did.
    pub(crate) fn expire(&mut self, key: &StorageKey, now: SystemTime) -> bool {
        self.rows
            .get(key)
            .is_some_and(|row| row.times.expires <= now)
            && self.sabotage != Sabotage::NoExpiry
            && self.rows.remove(key).is_some()
    }

    pub(crate) fn read(&self, key: &StorageKey, now: SystemTime) -> Option<(Row, Vec<Bytes>)> {
        let stored = self.rows.get(key)?;
        let entries = stored.entries.iter().map(|(_, bytes)| bytes.clone());
        Some((stored.row(now), entries.collect()))
    }

    pub(crate) fn is_at(
        &self,
        key: &StorageKey,
        version: Option<Version>,
        now: SystemTime,
    ) -> bool {
        let Some(row) = self.rows.get(key) else {
            return version.is_none();
        };
        match (version, self.sabotage) {
            (Some(_), Sabotage::IgnoresVersion) => true,
            (None, Sabotage::IgnoresAbandonedRows) => row.has_lapsed(now),
            (Some(version), Sabotage::ReusesVersions) => {
                self.places.get(&version) == self.places.get(&row.version)
            }
            _ => version == Some(row.version),
        }
    }

    pub(crate) fn has_entries_for(&self, key: &StorageKey, write: &Write) -> bool {
        let entries = self.rows.get(key).map_or(0, |row| row.entries.len());
        write.allows_entries(entries) || self.sabotage == Sabotage::IgnoresEntriesSeen
    }

    pub(crate) fn conflict(&mut self, key: &StorageKey, now: SystemTime) -> Option<Row> {
        let row = self.rows.get_mut(key)?;
        if self.sabotage == Sabotage::ConflictExtendsExpiry {
            row.times.expires = row.times.expires.max(now + ms(SHORT_TTL));
        }
        Some(row.row(now))
    }

    /// Makes a write whose conditions hold.
    pub(crate) fn write(&mut self, key: StorageKey, write: &Write, now: SystemTime) {
        let before = self.rows.remove(&key);
        assert!(before.is_some() || write.expiry != Expiry::Keep);
        let mut row = Stored {
            version: write.version,
            head: write.head.clone(),
            entries: (before.as_ref()).map_or_else(Vec::new, |row| row.entries.clone()),
            holder: write.holder,
            times: write.times_after(before.as_ref().map(|row| &row.times), now),
        };
        if write.clears && self.sabotage != Sabotage::NeverClears {
            row.entries.clear();
        }
        (row.entries).extend(write.appends.iter().map(|entry| (None, entry.clone())));
        match (self.sabotage, write.purpose, &before) {
            (Sabotage::DeletesFreeRows, Purpose::Free, _) => return,
            (Sabotage::DropsEntries, ..) if row.holder.is_none() => row.entries.clear(),
            (Sabotage::RenewalKeepsExpiry, Purpose::Renew, Some(before)) => {
                row.times.expires = before.times.expires;
            }
            (Sabotage::LeaseNeverLapses, ..) if row.holder.is_some() => {
                row.times.lease_ends = Some(row.times.expires);
            }
            (Sabotage::ReusesVersions, purpose, before) => {
                let before = before.as_ref().filter(|_| purpose != Purpose::Start);
                let place = before.map_or(0, |before| self.places[&before.version] + 1);
                self.places.insert(write.version, place);
            }
            _ => {}
        }
        self.rows.insert(key, row);
        self.unreplicated.entry(key).or_default().push(before);
    }

    pub(crate) fn admits(&self, entry: &FencedEntry) -> bool {
        self.rows.get(&entry.key).is_some_and(|row| {
            (row.holder == Some(entry.holder) && row.entry(entry.id).is_none())
                || self.sabotage == Sabotage::FenceIgnoresHolder
        })
    }

    /// Adds a transaction's entry, under the same version. Nothing sees it before the replica has it.
    pub(crate) fn add(&mut self, entry: &FencedEntry) {
        if let Some(row) = self.rows.get_mut(&entry.key) {
            row.entries.push((Some(entry.id), entry.bytes.clone()));
        }
        self.replicate(&entry.key);
    }

    pub(crate) fn replicate(&mut self, key: &StorageKey) {
        self.unreplicated.remove(key);
    }

    /// Promotes the replica, and returns the keys whose last writes it lacked.
    pub(crate) fn fail_over(&mut self, rng: &mut Rng) -> Vec<StorageKey> {
        let mut set_back = Vec::new();
        for (key, earlier) in std::mem::take(&mut self.unreplicated) {
            match earlier.get(rng.random_range(0..=earlier.len())) {
                Some(Some(row)) => self.rows.insert(key, row.clone()),
                Some(None) => self.rows.remove(&key),
                None => continue,
            };
            set_back.push(key);
        }
        set_back
    }
}
