//! A handler's transactions, as the fence's rules drive them.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use tower::BoxError;

use super::{
    key::{Key, noise},
    kit::{Kit, Verdict, ensure},
};
use crate::store::{EntryId, Fence, FencedEntry, Holder, StorageKey};

/// An open transaction of your driver, for [`check_fence`](super::check_fence). Dropping it must
/// end it.
#[async_trait]
pub trait FenceTransaction: Send + 'static {
    /// Executes a statement with one text parameter.
    async fn execute(&mut self, sql: &str, parameter: &str) -> Result<(), BoxError>;

    /// Commits it.
    async fn commit(self: Box<Self>) -> Result<(), BoxError>;

    /// Rolls it back.
    async fn roll_back(self: Box<Self>) -> Result<(), BoxError>;
}

pub(super) type Begin =
    Arc<dyn Fn() -> BoxFuture<'static, Result<Box<dyn FenceTransaction>, BoxError>> + Send + Sync>;

pub(super) struct FenceKit {
    pub(super) kit: Kit,
    begin: Begin,
}

/// A transaction that is to add an entry to one key.
pub(super) struct Open {
    kit: Kit,
    key: StorageKey,
    transaction: Box<dyn FenceTransaction>,
}

impl FenceKit {
    pub(super) fn new(kit: Kit, begin: Begin) -> Self {
        Self { kit, begin }
    }

    pub(super) async fn begin(&self, key: StorageKey) -> Verdict<Open> {
        let transaction = self.kit.succeeds(key, "begin", (self.begin)()).await?;
        Ok(Open {
            kit: self.kit.clone(),
            key,
            transaction,
        })
    }

    /// A transaction that has passed the fence.
    pub(super) async fn passed(&self, entry: &FencedEntry) -> Verdict<Open> {
        self.begin(entry.key).await?.pass(entry).await
    }

    pub(super) async fn adds(&self, key: &mut Key, entry: &FencedEntry) -> Verdict {
        key.entries.push(entry.bytes.clone());
        self.passed(entry).await?.commit().await
    }

    pub(super) async fn refuses(&self, entry: &FencedEntry) -> Verdict {
        self.begin(entry.key).await?.meets_refusal(entry).await
    }

    pub(super) async fn committed(&self, entry: &FencedEntry) -> Verdict<Option<Bytes>> {
        let (fence, call) = (self.kit.fence()?, format!("committed({:x})", entry.id.0));
        let send = || fence.committed(&entry.key, entry.id);
        let show = |found: &Option<Bytes>| format!("{:?} bytes", found.as_ref().map(Bytes::len));
        self.kit.call(Some(entry.key), &call, send, show).await
    }
}

impl Open {
    async fn execute(&mut self, entry: &FencedEntry) -> Verdict<bool> {
        let (fence, holder, id) = (self.kit.fence()?, entry.holder.0, entry.id.0);
        let call = format!("execute(holder {holder:x}, id {id:x})");
        let parameter = fence.parameter(entry);
        let sent = self.transaction.execute(fence.sql(), &parameter);
        let answer = (self.kit).call_once(Some(self.key), &call, sent, |()| "Ok".into());
        Ok(answer.await?.is_ok())
    }

    pub(super) async fn pass(mut self, entry: &FencedEntry) -> Verdict<Self> {
        ensure(self.execute(entry).await?, "the statement should pass")?;
        Ok(self)
    }

    pub(super) async fn meets_refusal(mut self, entry: &FencedEntry) -> Verdict {
        let passed = self.execute(entry).await?;
        ensure(!passed, "the statement should raise an error")?;
        self.roll_back().await
    }

    pub(super) async fn commit(self) -> Verdict {
        let sent = self.transaction.commit();
        self.kit.succeeds(self.key, "commit", sent).await
    }

    pub(super) async fn roll_back(self) -> Verdict {
        let sent = self.transaction.roll_back();
        self.kit.succeeds(self.key, "roll_back", sent).await
    }
}

impl Kit {
    fn fence(&self) -> Verdict<&dyn Fence> {
        let fence = self.store.abilities().fence;
        fence.ok_or("the store has no fence".into())
    }

    async fn succeeds<T>(
        &self,
        key: StorageKey,
        call: &str,
        sent: impl Future<Output = Result<T, BoxError>>,
    ) -> Verdict<T> {
        let answer = self
            .call_once(Some(key), call, sent, |_| "Ok".into())
            .await?;
        answer.map_err(|error| format!("the call failed: {error}"))
    }
}

impl Key {
    /// An entry of the row's holder, or of holder 0 if it has none. Ids differ only in the last bits.
    pub(super) fn entry(&self, id: u64) -> FencedEntry {
        FencedEntry {
            key: self.id,
            holder: self.holder.unwrap_or(Holder(0)),
            id: EntryId(u64::MAX - id),
            bytes: noise(300),
            max_idle: Duration::from_mins(10),
        }
    }
}
