use tower_idempotency::{
    PostgresStore, Store,
    store::{
        Abilities, Bytes, Cursor, Row, Rows, Scan, StorageKey, StoreError, Version, Write, Written,
        async_trait,
    },
};

use super::Books;

/// Stands for an application's own wrapper. It fails the writes that it does not pass on.
#[derive(Debug)]
pub(super) struct Wrapper {
    store: PostgresStore,
    passes_on: fn(&Write) -> bool,
}

impl Wrapper {
    pub(super) fn new(books: &Books, passes_on: fn(&Write) -> bool) -> Self {
        let store = books.store.clone();
        Self { store, passes_on }
    }
}

#[async_trait]
impl Store for Wrapper {
    async fn read(&self, key: &StorageKey) -> Result<Option<(Row, Vec<Bytes>)>, StoreError> {
        self.store.read(key).await
    }

    async fn write(
        &self,
        key: &StorageKey,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<Written, StoreError> {
        if !(self.passes_on)(write) {
            return Err(StoreError::unavailable("on purpose"));
        }
        self.store.write(key, expected, write).await
    }

    async fn scan(
        &self,
        scan: Scan,
        after: Option<&Cursor>,
        limit: usize,
    ) -> Result<Rows, StoreError> {
        self.store.scan(scan, after, limit).await
    }

    fn abilities(&self) -> Abilities<'_> {
        self.store.abilities()
    }
}
