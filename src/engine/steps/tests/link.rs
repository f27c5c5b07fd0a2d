//! One process's way to a store that is slow and has a fence.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::FutureExt;
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng};

use super::Rng;
use crate::{
    MemoryStore,
    store::{
        Abilities, Cursor, EntryId, Expiry, Fence, FencedEntry, Holder, Lease, Purpose, Row, Rows,
        Scan, StorageKey, Store, StoreError, Version, Write, Written,
    },
};

/// It holds one key.
#[derive(Debug, Default)]
pub(super) struct Database {
    memory: MemoryStore,
    holder: Mutex<Option<Holder>>,
    committed: Mutex<Vec<FencedEntry>>,
}

#[derive(Debug)]
pub(super) struct Link {
    database: Arc<Database>,
    rng: Mutex<Rng>,
    is_dead: AtomicBool,
    statements: Mutex<Vec<FencedEntry>>,
}

impl Link {
    pub(super) fn new(database: &Arc<Database>, seed: u64) -> Self {
        Self {
            database: Arc::clone(database),
            rng: Mutex::new(Rng::seed_from_u64(seed)),
            is_dead: AtomicBool::new(false),
            statements: Mutex::default(),
        }
    }

    pub(super) fn kill(&self) {
        self.is_dead.store(true, Relaxed);
    }

    pub(super) async fn pause(&self) {
        let millis = self.rng.lock().random_range(0..4_u64).saturating_sub(1);
        if millis > 0 {
            tokio::time::sleep(Duration::from_millis(millis)).await;
        }
    }

    /// Commits a transaction with the statement that has this parameter.
    pub(super) fn commit(&self, parameter: &str) {
        let entry = self.statements.lock()[parameter.parse::<usize>().unwrap()].clone();
        let Database {
            memory,
            holder,
            committed,
        } = &*self.database;
        assert_eq!(*holder.lock(), Some(entry.holder));
        let (row, _) = memory
            .read(&entry.key)
            .now_or_never()
            .unwrap()
            .unwrap()
            .unwrap();
        let mut write = Write::new(Purpose::Other, row.head, Expiry::Keep);
        (write.version, write.lease) = (row.version, Lease::Keep);
        write.appends.push(entry.bytes.clone());
        let written = memory
            .write(&entry.key, Some(row.version), &write)
            .now_or_never();
        assert_eq!(written.unwrap().unwrap(), Written::Yes);
        committed.lock().push(entry);
    }
}

#[async_trait]
impl Store for Link {
    async fn read(&self, key: &StorageKey) -> Result<Option<(Row, Vec<Bytes>)>, StoreError> {
        self.database.memory.read(key).await
    }

    async fn write(
        &self,
        key: &StorageKey,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<Written, StoreError> {
        if self.is_dead.load(Relaxed) {
            return Err(StoreError::unreadable("the process has died"));
        }
        self.pause().await;
        let written = self.database.memory.write(key, expected, write).await?;
        if written == Written::Yes {
            *self.database.holder.lock() = write.holder;
        }
        self.pause().await;
        Ok(written)
    }

    async fn scan(&self, _: Scan, _: Option<&Cursor>, _: usize) -> Result<Rows, StoreError> {
        unreachable!("no attempt scans")
    }

    fn abilities(&self) -> Abilities<'_> {
        Abilities {
            fence: Some(self),
            ..Abilities::default()
        }
    }
}

#[async_trait]
impl Fence for Link {
    fn sql(&self) -> &str {
        ""
    }

    fn parameter(&self, entry: &FencedEntry) -> String {
        let mut statements = self.statements.lock();
        statements.push(entry.clone());
        (statements.len() - 1).to_string()
    }

    async fn committed(&self, _: &StorageKey, id: EntryId) -> Result<Option<Bytes>, StoreError> {
        self.pause().await;
        let committed = self.database.committed.lock();
        Ok((committed.iter().find(|it| it.id == id)).map(|it| it.bytes.clone()))
    }
}
