use std::{
    fs::File,
    io::{self, Write as _},
    path::Path,
    sync::Arc,
};

use tower_idempotency::{
    Store,
    store::{
        Abilities, Bytes, Cursor, Row, Rows, Scan, StorageKey, StoreError, Version, Write, Written,
        async_trait,
    },
};

use crate::operation::Operation;

/// What this process did. Each line is one unbuffered write, so SIGKILL loses none.
#[derive(Debug)]
pub(crate) struct Journal(File);

impl Journal {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        File::options()
            .create(true)
            .append(true)
            .open(path)
            .map(Self)
    }

    pub(crate) fn append(&self, line: &str) {
        let written = (&self.0).write_all(format!("{line}\n").as_bytes());
        written.expect("a writable journal");
    }
}

/// Notes each response that the store has acknowledged.
#[derive(Debug)]
pub(crate) struct JournaledStore {
    pub(crate) inner: Box<dyn Store>,
    pub(crate) journal: Arc<Journal>,
}

#[async_trait]
impl Store for JournaledStore {
    async fn read(&self, key: &StorageKey) -> Result<Option<(Row, Vec<Bytes>)>, StoreError> {
        self.inner.read(key).await
    }

    async fn write(
        &self,
        key: &StorageKey,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<Written, StoreError> {
        let written = self.inner.write(key, expected, write).await?;
        if written == Written::Yes && Operation::of(write) == Operation::Complete {
            let caller = write.caller.as_ref().expect("an owner's write has its key");
            self.journal.append(&format!("stored {}", caller.key()));
        }
        Ok(written)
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
