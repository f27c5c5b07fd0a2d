//! A handler's transactions, as the fence's rules drive them.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use tower::BoxError;

use super::{
    kit::{Kit, Verdict, ensure},
    model::Key,
    writes::noise,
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

/// A transaction that is to add one entry.
pub(super) struct Open {
    kit: Kit,
    entry: FencedEntry,
    transaction: Box<dyn FenceTransaction>,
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

    /// Commits an entry through the fence.
    pub(super) async fn add(&mut self, entry: &FencedEntry) -> Verdict {
        self.entries.push(entry.bytes.clone());
        self.kit.begin(entry).await?.pass().await?.commit().await
    }
}

impl Kit {
    pub(super) async fn begin(&self, entry: &FencedEntry) -> Verdict<Open> {
        let begin = self.begin.as_ref().ok_or("nothing begins a transaction")?;
        Ok(Open {
            kit: self.clone(),
            entry: entry.clone(),
            transaction: self.succeeds(entry.key, "begin", begin()).await?,
        })
    }

    pub(super) async fn committed(&self, entry: &FencedEntry) -> Verdict<Option<Bytes>> {
        let (fence, call) = (self.fence()?, format!("committed({:x})", entry.id.0));
        let send = || fence.committed(&entry.key, entry.id);
        let show = |found: &Option<Bytes>| format!("{:?} bytes", found.as_ref().map(Bytes::len));
        self.call(Some(entry.key), &call, send, show).await
    }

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
        let answer = self.call_once(Some(key), call, sent, |_| "Ok".into());
        (answer.await?).map_err(|error| format!("the call failed: {error}").into())
    }
}

impl Open {
    pub(super) async fn pass(mut self) -> Verdict<Self> {
        ensure(self.execute().await?, "the statement should pass").map(|()| self)
    }

    pub(super) async fn meets_refusal(mut self) -> Verdict {
        ensure(!self.execute().await?, "the statement should fail")?;
        self.roll_back().await
    }

    pub(super) async fn commit(self) -> Verdict {
        let sent = self.transaction.commit();
        self.kit.succeeds(self.entry.key, "commit", sent).await
    }

    pub(super) async fn roll_back(self) -> Verdict {
        let sent = self.transaction.roll_back();
        self.kit.succeeds(self.entry.key, "roll_back", sent).await
    }

    async fn execute(&mut self) -> Verdict<bool> {
        let (fence, entry) = (self.kit.fence()?, &self.entry);
        let call = format!("execute(holder {:x}, id {:x})", entry.holder.0, entry.id.0);
        let parameter = fence.parameter(entry);
        let sent = self.transaction.execute(fence.sql(), &parameter);
        let answer = (self.kit).call_once(Some(entry.key), &call, sent, |()| "Ok".into());
        Ok(answer.await?.is_ok())
    }
}
