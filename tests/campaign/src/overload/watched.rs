//! A store whose calls can be seen.

use std::{fmt, sync::Arc};

use tower_idempotency::{
    Store,
    store::{
        Abilities, Bytes, Cursor, Row, Rows, Scan, StorageKey, StoreError, Version, Write, Written,
        async_trait,
    },
};

/// `watch` is told of each call for a key before it is sent, with the write unless it is a read.
pub(super) struct Watched<Watch> {
    pub(super) inner: Arc<dyn Store>,
    pub(super) watch: Watch,
}

#[async_trait]
impl<Watch> Store for Watched<Watch>
where
    Watch: Fn(&StorageKey, Option<&Write>) + Send + Sync + 'static,
{
    async fn read(&self, key: &StorageKey) -> Result<Option<(Row, Vec<Bytes>)>, StoreError> {
        (self.watch)(key, None);
        self.inner.read(key).await
    }

    async fn write(
        &self,
        key: &StorageKey,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<Written, StoreError> {
        (self.watch)(key, Some(write));
        self.inner.write(key, expected, write).await
    }

    async fn scan(
        &self,
        scan: Scan,
        after: Option<&Cursor>,
        limit: usize,
    ) -> Result<Rows, StoreError> {
        self.inner.scan(scan, after, limit).await
    }

    fn abilities(&self) -> Abilities<'_> {
        self.inner.abilities()
    }
}

impl<Watch> fmt::Debug for Watched<Watch> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}
