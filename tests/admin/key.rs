//! A job's key, as its consumers and an operator use it.

use std::{collections::HashSet, sync::Arc, time::Duration};

use tower_idempotency::{
    ErrorCode, OnAbandoned, Store, StoredStep,
    job::{self, Jobs},
    store::{
        Caller, Cursor, Entry, Expiry, Filter, Forget, KeyState, Lease, Page, Purpose, ScopedKey,
        StorageKey, StoreAdmin, Write, Written,
    },
};

pub(crate) const LEASE: Duration = Duration::from_mins(20);
pub(crate) const TTL: Duration = Duration::from_mins(30);
/// How far a store's clock may round or drift from ours.
pub(crate) const SLACK: Duration = Duration::from_millis(300);
pub(crate) const STATES: [KeyState; 3] =
    [KeyState::Running, KeyState::Abandoned, KeyState::Completed];

/// Who gave a job's result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) enum By {
    Owner,
    Operator(u8),
    /// It ran now, as this attempt.
    Redelivery(u32),
}

#[derive(Clone)]
pub(crate) struct Key {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) payload: &'static str,
    pub(crate) is_resumable: bool,
}

pub(crate) fn unique() -> String {
    rand::random::<u64>().to_string()
}

impl Key {
    pub(crate) fn new(store: Arc<dyn Store>) -> Self {
        Self {
            store,
            namespace: unique(),
            name: unique(),
            payload: "pay",
            is_resumable: false,
        }
    }

    /// An unused key in the same namespace.
    pub(crate) fn another(&self) -> Self {
        let name = unique();
        Self {
            name,
            ..self.clone()
        }
    }

    pub(crate) fn resumable(mut self) -> Self {
        self.is_resumable = true;
        self
    }

    pub(crate) fn scoped(&self) -> ScopedKey {
        ScopedKey::new(&self.namespace, Caller::Job, &self.name)
    }

    pub(crate) fn id(&self) -> StorageKey {
        self.scoped().storage_key()
    }

    /// A new consumer, which takes over whatever is abandoned.
    pub(crate) fn jobs(&self) -> Jobs {
        let jobs = Jobs::new(self.store.clone(), &self.namespace)
            .lock_timeout(LEASE)
            .ttl(TTL)
            .store_timeout(Duration::from_secs(60))
            .on_abandoned(OnAbandoned::Rerun);
        if self.is_resumable {
            jobs.resumable()
        } else {
            jobs
        }
    }

    pub(crate) async fn redeliver(&self) -> Result<By, ErrorCode> {
        let job = async |job: job::Job| {
            // It takes none of the steps that an owner may have taken.
            for name in ["a", "b", "c"] {
                job.steps().retired(name);
            }
            Ok::<_, ()>(By::Redelivery(job.attempt()))
        };
        let ran = self.jobs().run(&self.name, self.payload, job).await;
        ran.map(job::Ran::into_value)
            .map_err(|error| error.code().unwrap())
    }

    pub(crate) async fn is_new(&self) -> bool {
        let mut other = self.clone();
        other.payload = "another payload";
        self.get().await.is_none() && other.redeliver().await == Ok(By::Redelivery(1))
    }

    /// Writes the row back with a change.
    pub(crate) async fn rewrite(&self, change: impl Fn(&mut Write)) {
        loop {
            let (row, _) = self.store.read(&self.id()).await.unwrap().unwrap();
            let mut write = Write::new(Purpose::Other, row.head, Expiry::Keep);
            write.lease = Lease::Keep;
            change(&mut write);
            let written = self
                .store
                .write(&self.id(), Some(row.version), &write)
                .await;
            if written.unwrap() == Written::Yes {
                return;
            }
        }
    }

    pub(crate) async fn set_lease(&self, lease: Duration) {
        self.rewrite(|write| write.lease = Lease::For(lease)).await;
    }

    pub(crate) async fn expire(&self) {
        let soon = Expiry::In(Duration::from_millis(1));
        self.rewrite(|write| write.expiry = soon).await;
        tokio::time::sleep(SLACK).await;
    }

    pub(crate) async fn get(&self) -> Option<Entry> {
        self.store.get(&self.id()).await.unwrap()
    }

    pub(crate) async fn entry(&self) -> Entry {
        self.get().await.unwrap()
    }

    pub(crate) async fn forget(&self, when: Forget) -> bool {
        self.store.forget(&self.id(), when).await.unwrap()
    }

    pub(crate) async fn erase(&self) -> bool {
        self.store.erase(&self.id()).await.unwrap()
    }

    pub(crate) async fn resolve(&self, seen: &Entry, operator: u8) -> bool {
        job::resolve(&self.store, seen, &By::Operator(operator))
            .await
            .unwrap()
    }

    pub(crate) fn in_namespace(&self) -> Filter {
        Filter::new().with_namespace(&self.namespace)
    }

    /// Follows a listing to its end, and hands on each page before it asks for the next.
    pub(crate) async fn walk(&self, filter: &Filter, mut take: impl AsyncFnMut(Page)) {
        let (mut cursor, mut cursors) = (None, HashSet::new());
        loop {
            let page = self.store.list(filter, cursor.as_ref()).await.unwrap();
            // As text, which is how a cursor passes between two runs of a tool.
            let next = page.next.as_ref().map(|next| next.as_str().to_owned());
            take(page).await;
            let Some(next) = next else { return };
            assert!(cursors.insert(next.clone()), "the listing goes in circles");
            cursor = Some(Cursor::new(next));
        }
    }

    pub(crate) async fn list(&self, filter: &Filter) -> Vec<Entry> {
        let mut entries = Vec::new();
        self.walk(filter, async |page| entries.extend(page.entries))
            .await;
        entries
    }

    pub(crate) async fn listed_keys(&self, filter: &Filter) -> HashSet<ScopedKey> {
        self.list(filter)
            .await
            .into_iter()
            .map(|it| it.key)
            .collect()
    }
}

/// The names of its steps, with a space between them, if it is resumable.
pub(crate) fn steps(entry: &Entry) -> Option<String> {
    let steps = StoredStep::from_entry(entry).unwrap().into_iter();
    let names: Vec<_> = steps.map(|step| step.name).collect();
    entry.steps.as_ref().map(|_| names.join(" "))
}
