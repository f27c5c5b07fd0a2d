use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use async_trait::async_trait;
use bytes::Bytes;

use crate::store::{
    Abilities, Cursor, Row, Rows, Scan, StorageKey, Store, StoreError, Version, Write, Written,
};

/// A store that a test can switch off. Its clones share the switch.
#[derive(Clone, Debug)]
pub struct Switched<S> {
    store: S,
    is_off: Arc<AtomicBool>,
}

impl<S> Switched<S> {
    /// It starts switched on.
    pub fn new(store: S) -> Self {
        let is_off = Arc::default();
        Self { store, is_off }
    }

    /// Makes every call fail, as in an outage. The records stay.
    pub fn switch_off(&self) {
        self.is_off.store(true, SeqCst);
    }

    /// Ends the outage.
    pub fn switch_on(&self) {
        self.is_off.store(false, SeqCst);
    }

    fn store(&self) -> Result<&S, StoreError> {
        (!self.is_off.load(SeqCst))
            .then_some(&self.store)
            .ok_or_else(|| StoreError::unavailable("a test has switched the store off"))
    }
}

#[async_trait]
impl<S: Store> Store for Switched<S> {
    async fn read(&self, key: &StorageKey) -> Result<Option<(Row, Vec<Bytes>)>, StoreError> {
        self.store()?.read(key).await
    }

    async fn write(
        &self,
        key: &StorageKey,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<Written, StoreError> {
        self.store()?.write(key, expected, write).await
    }

    async fn scan(
        &self,
        scan: Scan,
        after: Option<&Cursor>,
        limit: usize,
    ) -> Result<Rows, StoreError> {
        self.store()?.scan(scan, after, limit).await
    }

    fn abilities(&self) -> Abilities<'_> {
        self.store.abilities()
    }
}
