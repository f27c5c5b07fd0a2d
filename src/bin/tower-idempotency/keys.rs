//! The application's encryption keys. No error repeats any of their text.

use std::{env, fs, path::Path};

use tower::BoxError;
use tower_idempotency::{
    Keyring,
    store::{
        Bytes, Cursor, Entry, Filter, Forget, Page, StorageKey, StoreAdmin, StoreError, async_trait,
    },
};

/// No flag takes the keys themselves, since `ps` would show them.
const VARIABLE: &str = "TOWER_IDEMPOTENCY_KEYRING";

/// The keys of the variable and of the file together.
pub(crate) fn read(file: Option<&Path>) -> Result<Option<Keyring>, BoxError> {
    let variable = env::var_os(VARIABLE).unwrap_or_default();
    let mut keys = parse(VARIABLE, &variable.to_string_lossy())?;
    if let Some(path) = file {
        let bytes =
            fs::read(path).map_err(|error| format!("cannot read --keyring-file: {error}"))?;
        keys.extend(parse("--keyring-file", &String::from_utf8_lossy(&bytes))?);
    }
    let mut keys = keys.into_iter();
    let first = keys.next().map(Keyring::decrypt_only);
    Ok(first.map(|keyring| keys.fold(keyring, Keyring::or_decrypt_with)))
}

fn parse(source: &str, text: &str) -> Result<Vec<[u8; 32]>, String> {
    let words = text.split(|it: char| it.is_whitespace() || matches!(it, ',' | '\u{feff}'));
    let key = |(word, number): (&str, u32)| {
        hex::FromHex::from_hex(word)
            .map_err(|_| format!("key {number} of {source} is not 64 hexadecimal digits"))
    };
    (words.filter(|word| !word.is_empty()).zip(1..).map(key)).collect()
}

/// The store, giving the keyring to each entry that it finds.
pub(crate) fn attach(store: Box<dyn StoreAdmin>, keyring: Option<Keyring>) -> Box<dyn StoreAdmin> {
    match keyring {
        Some(keyring) => Box::new(WithKeys { store, keyring }),
        None => store,
    }
}

struct WithKeys {
    store: Box<dyn StoreAdmin>,
    keyring: Keyring,
}

#[async_trait]
impl StoreAdmin for WithKeys {
    async fn list(&self, filter: &Filter, cursor: Option<&Cursor>) -> Result<Page, StoreError> {
        let mut page = self.store.list(filter, cursor).await?;
        let entries = page.entries.into_iter();
        page.entries = entries.map(|it| it.with_keyring(&self.keyring)).collect();
        Ok(page)
    }

    async fn get(&self, key: &StorageKey) -> Result<Option<Entry>, StoreError> {
        let entry = self.store.get(key).await?;
        Ok(entry.map(|entry| entry.with_keyring(&self.keyring)))
    }

    async fn forget(&self, key: &StorageKey, when: Forget) -> Result<bool, StoreError> {
        self.store.forget(key, when).await
    }

    async fn complete_abandoned(&self, seen: &Entry, response: Bytes) -> Result<bool, StoreError> {
        self.store.complete_abandoned(seen, response).await
    }

    async fn erase(&self, key: &StorageKey) -> Result<bool, StoreError> {
        self.store.erase(key).await
    }
}
