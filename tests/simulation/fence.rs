//! A process's end of a transaction that adds an entry through the fence.

use tower_idempotency::store::{
    Bytes, EntryId, Fence, FencedEntry, StorageKey, StoreError, async_trait,
};

use crate::link::{Call, Effect, Link, Outcome};

#[async_trait]
impl Fence for Link {
    fn sql(&self) -> &str {
        "ADD ENTRY $1"
    }

    fn parameter(&self, entry: &FencedEntry) -> String {
        let mut statements = self.statements.lock();
        statements.push(entry.clone());
        (statements.len() - 1).to_string()
    }

    async fn committed(&self, key: &StorageKey, id: EntryId) -> Result<Option<Bytes>, StoreError> {
        match self.send(*key, Call::ReadEntry(id)).await? {
            Outcome::Entry(entry) => Ok(entry),
            other => unreachable!("{other:?}"),
        }
    }
}

/// A transaction that has passed the fence. Dropping it sends a rollback.
pub(crate) struct Fenced {
    link: Link,
    /// `None` once the commit is sent.
    entry: Option<FencedEntry>,
}

impl Fenced {
    /// `None` if the fence refuses the entry.
    pub(crate) async fn stage(
        link: &Link,
        entry: &FencedEntry,
    ) -> Result<Option<Self>, StoreError> {
        let fenced = Self {
            link: link.clone(),
            entry: Some(entry.clone()),
        };
        let outcome = link.send(entry.key, Call::Stage(entry.clone())).await?;
        Ok(matches!(outcome, Outcome::Staged).then_some(fenced))
    }

    /// Executes the fence's statement, as a handler's own driver does.
    pub(crate) async fn execute(link: &Link, parameter: &str) -> Result<Option<Self>, StoreError> {
        let entry = link.statements.lock()[parameter.parse::<usize>().unwrap()].clone();
        Self::stage(link, &entry).await
    }

    /// After an error the commit may have happened, or may yet.
    pub(crate) async fn commit(mut self, effect: Effect) -> Result<(), StoreError> {
        let entry = self.entry.take().unwrap();
        let commit = self.link.send(entry.key, Call::Commit(entry, effect));
        commit.await.map(drop)
    }
}

impl Drop for Fenced {
    fn drop(&mut self) {
        if let Some(entry) = &self.entry {
            drop(self.link.post(entry.key, Call::RollBack(entry.holder)));
        }
    }
}
