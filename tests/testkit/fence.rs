//! The flawed store's fence and transactions. They are atomic only on a runtime with one thread.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::sleep;
use tower::BoxError;
use tower_idempotency::store::{
    Bytes, EntryId, Fence, FencedEntry, Holder, StorageKey, StoreError, Version, Write,
    async_trait, testkit::FenceTransaction,
};

use crate::flawed::{Flaw, FlawedStore, Stored};

const POLL: Duration = Duration::from_millis(10);

/// An entry whose transaction has passed the fence, and so locks its row.
#[derive(Debug)]
pub(crate) struct Uncommitted {
    transaction: u64,
    key: StorageKey,
    id: EntryId,
    bytes: Bytes,
}

pub(crate) struct Transaction {
    number: u64,
    store: FlawedStore,
    snapshot: BTreeMap<StorageKey, Stored>,
}

impl FlawedStore {
    pub(crate) fn begin(&self) -> Transaction {
        Transaction {
            number: rand::random(),
            store: self.clone(),
            snapshot: self.tables.lock().unwrap().rows.clone(),
        }
    }

    fn uncommitted(&self, wanted: impl Fn(&Uncommitted) -> bool) -> Option<Bytes> {
        let tables = self.tables.lock().unwrap();
        (tables.uncommitted.iter().find(|it| wanted(it))).map(|it| it.bytes.clone())
    }

    pub(crate) async fn wait_for_transactions(&self, key: &StorageKey, write: &Write) {
        let changes_holder = self.live(key).is_some_and(|it| it.holder != write.holder);
        let waits = (changes_holder && !self.has(Flaw::NewHolderDoesNotWait))
            || (write.entries_seen.is_some() && !self.has(Flaw::CountingDoesNotWait))
            || self.has(Flaw::EveryWriteWaits);
        let is_in_the_way = |it: &Uncommitted| it.key == *key || self.has(Flaw::OtherKeysWait);
        while waits && self.uncommitted(is_in_the_way).is_some() {
            sleep(POLL).await;
        }
    }
}

#[async_trait]
impl Fence for FlawedStore {
    fn sql(&self) -> &str {
        "ADD ?"
    }

    fn parameter(&self, entry: &FencedEntry) -> String {
        let fields = (
            entry.key.as_bytes(),
            entry.holder.0,
            entry.id.0,
            &entry.bytes[..],
        );
        serde_json::to_string(&fields).unwrap()
    }

    async fn committed(&self, key: &StorageKey, id: EntryId) -> Result<Option<Bytes>, StoreError> {
        let mut entries = self.live(key).into_iter().flat_map(|it| it.entries);
        let dirty = self.uncommitted(|it| it.id == id && self.has(Flaw::CommittedSeesUncommitted));
        Ok(entries.find(|it| it.0 == Some(id)).map(|it| it.1).or(dirty))
    }
}

#[async_trait]
impl FenceTransaction for Transaction {
    async fn execute(&mut self, sql: &str, parameter: &str) -> Result<(), BoxError> {
        let store = &self.store;
        assert_eq!(sql, store.sql());
        let (key, holder, id, bytes): (_, _, _, Vec<u8>) = serde_json::from_str(parameter)?;
        let (key, holder, id) = (StorageKey::from_bytes(key), Holder(holder), EntryId(id));
        while store
            .uncommitted(|it| (it.key, it.id) == (key, id))
            .is_some()
        {
            sleep(POLL).await;
        }
        let mut tables = store.tables.lock().unwrap();
        let seen = self.snapshot.get(&key);
        let row = (seen
            .filter(|_| store.has(Flaw::FenceReadsSnapshot))
            .or(tables.rows.get(&key)))
        .filter(|it| it.holder == Some(holder) || store.has(Flaw::FenceIgnoresHolder))
        .ok_or("the row has another holder")?;
        let is_taken = row.entries.iter().any(|it| it.0 == Some(id))
            || (store.has(Flaw::IdOutlivesEntry) && tables.ids_ever.contains(&(key, id)));
        if is_taken && !store.has(Flaw::FenceAdmitsIdTwice) {
            return Err("the id is taken".into());
        }
        let has_changed = seen.map(|it| it.version) != Some(row.version);
        let looks_expired = seen.is_some_and(|it| !store.is_live(it));
        if (has_changed && store.has(Flaw::RenewalFailsTransaction))
            || (looks_expired && store.has(Flaw::FenceGoesBySnapshotsExpiry))
        {
            return Err("could not serialize access".into());
        }
        tables.uncommitted.push(Uncommitted {
            transaction: self.number,
            key,
            id,
            bytes: bytes.into(),
        });
        Ok(())
    }

    async fn commit(self: Box<Self>) -> Result<(), BoxError> {
        let tables = &mut *self.store.tables.lock().unwrap();
        for entry in (tables.uncommitted).extract_if(.., |it| it.transaction == self.number) {
            let row = tables.rows.get_mut(&entry.key).unwrap();
            row.entries.push((Some(entry.id), entry.bytes));
            tables.ids_ever.push((entry.key, entry.id));
            if self.store.has(Flaw::FenceChangesVersion) {
                row.version = Version::random();
            }
        }
        Ok(())
    }

    async fn roll_back(self: Box<Self>) -> Result<(), BoxError> {
        Ok(())
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        let mut tables = self.store.tables.lock().unwrap();
        tables
            .uncommitted
            .retain(|it| it.transaction != self.number);
    }
}
