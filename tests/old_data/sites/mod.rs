//! A place for a store's data, which is loaded from a fixture or dumped into one.

pub(crate) mod map;
#[cfg(feature = "postgres")]
pub(crate) mod postgres;
#[cfg(feature = "redis")]
pub(crate) mod redis;
#[cfg(feature = "sqlite")]
pub(crate) mod sqlite;

use std::{sync::Arc, time::Duration};

use tower_idempotency::{Store, store::async_trait};

pub(crate) type SharedStore = Arc<dyn Store>;

#[async_trait(?Send)]
pub(crate) trait Site {
    async fn load(&self, fixture: &[u8]);

    async fn dump(&self) -> Vec<u8>;

    async fn connect(&self, purge_interval: Duration) -> SharedStore;

    /// A line for each row of each table, with its bytes in lower-case hexadecimal.
    async fn rows(&self) -> String {
        String::from_utf8(self.dump().await).unwrap()
    }

    fn postgres_url(&self) -> Option<&str> {
        None
    }
}
