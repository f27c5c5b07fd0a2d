use tower_idempotency::{
    Keyring,
    store::{AnyStore, Cursor, Entry, Filter, Page, StorageKey, StoreAdmin, StoreError},
};

/// The store, with the keys that open its encrypted records.
pub(crate) struct Admin {
    pub(crate) store: AnyStore,
    pub(crate) keyring: Option<Keyring>,
}

impl Admin {
    pub(crate) async fn list(
        &self,
        filter: &Filter,
        cursor: Option<&Cursor>,
    ) -> Result<Page, StoreError> {
        match &self.keyring {
            Some(keyring) => {
                self.store
                    .list(&filter.clone().with_keyring(keyring), cursor)
                    .await
            }
            None => self.store.list(filter, cursor).await,
        }
    }

    pub(crate) async fn get(&self, key: &StorageKey) -> Result<Option<Entry>, StoreError> {
        Ok(self.store.get(key).await?.map(|entry| self.unlock(entry)))
    }

    fn unlock(&self, entry: Entry) -> Entry {
        match &self.keyring {
            Some(keyring) => entry.with_keyring(keyring),
            None => entry,
        }
    }
}
