//! The memory store behind a slow network, or behind a flawed `StoreAdmin`. It has only the methods
//! of the first release, so it neither keeps steps nor resolves.

use std::{num::NonZeroUsize, sync::Mutex, time::Duration};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::{task::yield_now, time::sleep};
use tower_idempotency::{
    MemoryStore,
    store::{
        Bytes, Claim, ClaimOutcome, Cursor, Entry, Filter, Forget, Ownership, Page, StorageKey,
        Store, StoreAdmin, StoreError, async_trait,
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AdminFlaw {
    IgnoresFilter,
    IgnoresPageSize,
    NeverEnds,
    StopsAfterOnePage,
    ForgetIgnoresState,
    ForgetNotAtomic,
    ForgetDoesNothing,
    ExpiryIsClaimTime,
}

#[derive(Default)]
pub(crate) struct Wrapped {
    pub(crate) store: MemoryStore,
    flaw: Option<AdminFlaw>,
    delays: Option<Mutex<StdRng>>,
}

impl Wrapped {
    pub(crate) fn flawed(flaw: AdminFlaw) -> Self {
        let flaw = Some(flaw);
        Self {
            flaw,
            ..Self::default()
        }
    }

    /// Correct, but a quarter of the requests and replies take up to three seconds.
    pub(crate) fn stalling(seed: u64) -> Self {
        let delays = Some(Mutex::new(StdRng::seed_from_u64(seed)));
        Self {
            delays,
            ..Self::default()
        }
    }

    async fn travel(&self) {
        let Some(delays) = &self.delays else { return };
        let millis: u64 = delays.lock().unwrap().random_range(0..12_000);
        sleep(Duration::from_millis(millis.saturating_sub(9_000))).await;
    }

    pub(crate) async fn round_trip<T>(&self, call: impl Future<Output = T>) -> T {
        self.travel().await;
        let answer = call.await;
        self.travel().await;
        answer
    }
}

#[async_trait]
impl Store for Wrapped {
    async fn claim(&self, claim: &Claim) -> Result<ClaimOutcome, StoreError> {
        self.round_trip(self.store.claim(claim)).await
    }

    async fn renew(&self, claim: &Claim) -> Result<Ownership, StoreError> {
        self.round_trip(self.store.renew(claim)).await
    }

    async fn complete(&self, claim: &Claim, response: Bytes) -> Result<Ownership, StoreError> {
        self.round_trip(self.store.complete(claim, response)).await
    }

    async fn release(&self, claim: &Claim) -> Result<(), StoreError> {
        self.round_trip(self.store.release(claim)).await
    }
}

#[async_trait]
impl StoreAdmin for Wrapped {
    async fn list(&self, filter: &Filter, cursor: Option<&Cursor>) -> Result<Page, StoreError> {
        let filter = match self.flaw {
            Some(AdminFlaw::IgnoresFilter) => Filter::new(),
            Some(AdminFlaw::IgnoresPageSize) => filter.clone().with_page_size(NonZeroUsize::MAX),
            _ => filter.clone(),
        };
        let mut page = self.round_trip(self.store.list(&filter, cursor)).await?;
        match self.flaw {
            Some(AdminFlaw::StopsAfterOnePage) => page.next = None,
            Some(AdminFlaw::NeverEnds) => page.next = Some(Cursor::new("0".repeat(64))),
            _ => {}
        }
        Ok(page)
    }

    async fn get(&self, key: &StorageKey) -> Result<Option<Entry>, StoreError> {
        let mut entry = self.round_trip(self.store.get(key)).await?;
        if let (Some(entry), Some(AdminFlaw::ExpiryIsClaimTime)) = (&mut entry, self.flaw) {
            entry.expires_at = entry.claimed_at;
        }
        Ok(entry)
    }

    async fn forget(&self, key: &StorageKey, when: Forget) -> Result<bool, StoreError> {
        let state = self.store.get(key).await?.map(|entry| entry.record.state());
        let when = match self.flaw {
            Some(AdminFlaw::ForgetDoesNothing) => return Ok(state.is_some()),
            Some(AdminFlaw::ForgetIgnoresState) => Forget::Always,
            Some(AdminFlaw::ForgetNotAtomic) if state.map(Forget::If) == Some(when) => {
                yield_now().await;
                Forget::Always
            }
            _ => when,
        };
        self.round_trip(self.store.forget(key, when)).await
    }
}
