//! A wrapper written by hand: a correct store behind a bad network.

use std::{sync::Mutex, time::Duration};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::time::sleep;
use tower_idempotency::store::{
    Abilities, Bytes, Cursor, Row, Rows, Scan, StorageKey, Store, StoreError, Version, Write,
    Written, async_trait,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Weather {
    Fine,
    /// A quarter of the requests and replies take up to three seconds.
    Stalls,
    /// One in twenty is lost.
    Losses,
}

#[derive(Debug)]
pub(crate) struct Remote<S> {
    store: S,
    weather: Weather,
    dice: Mutex<StdRng>,
}

impl<S> Remote<S> {
    pub(crate) fn new(store: S, weather: Weather, seed: u64) -> Self {
        Self {
            store,
            weather,
            dice: Mutex::new(StdRng::seed_from_u64(seed)),
        }
    }

    async fn travel(&self) -> Result<(), StoreError> {
        let roll: u64 = self.dice.lock().unwrap().random_range(0..12_000);
        match self.weather {
            Weather::Stalls => sleep(Duration::from_millis(roll.saturating_sub(9_000))).await,
            Weather::Losses if roll < 600 => return Err(StoreError::unavailable("it was lost")),
            _ => {}
        }
        Ok(())
    }

    async fn round_trip<T>(
        &self,
        call: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        self.travel().await?;
        let answer = call.await;
        self.travel().await.and(answer)
    }
}

#[async_trait]
impl<S: Store> Store for Remote<S> {
    async fn read(&self, key: &StorageKey) -> Result<Option<(Row, Vec<Bytes>)>, StoreError> {
        self.round_trip(self.store.read(key)).await
    }

    async fn write(
        &self,
        key: &StorageKey,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<Written, StoreError> {
        self.round_trip(self.store.write(key, expected, write))
            .await
    }

    async fn scan(
        &self,
        scan: Scan,
        after: Option<&Cursor>,
        limit: usize,
    ) -> Result<Rows, StoreError> {
        self.round_trip(self.store.scan(scan, after, limit)).await
    }

    fn abilities(&self) -> Abilities<'_> {
        self.store.abilities()
    }
}
