//! Reports a write only once the replicas have it.
//!
//! `WAIT` speaks for its own connection alone, and holds up everything behind it. So writes go over
//! a second connection, where one `WAIT` follows each batch, and replays stay on the first.

mod primaries;
mod primary;

use std::sync::Arc;

use tokio::sync::OnceCell;

use self::{primaries::Primaries, primary::Primary};
use super::{connection::Managed, error::detached, keyspace::Keyspace};
use crate::store::{StorageKey, StoreError, Version, Write, Written};

pub(super) struct Replicas {
    connection: Arc<Managed>,
    count: usize,
    /// Found at the first write, since the option can be set outside a runtime.
    primaries: OnceCell<Primaries>,
}

impl Replicas {
    pub(super) fn new(connection: Arc<Managed>, count: usize) -> Self {
        Self {
            connection,
            count,
            primaries: OnceCell::new(),
        }
    }

    pub(super) async fn write(
        self: &Arc<Self>,
        keyspace: &Keyspace,
        key: &StorageKey,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<Written, StoreError> {
        let starts_work = write.purpose.starts_work();
        if starts_work
            && expected.is_none()
            && let Some(conflict) = keyspace.conflict(key, None, write).await?
        {
            return Ok(conflict);
        }
        let primary = self.primary_of(&keyspace.name(key)).await?;
        match primary.trouble() {
            None => {
                let awaited = Keyspace {
                    connection: primary.connection(),
                    prefix: Arc::clone(&keyspace.prefix),
                };
                awaited.write(key, expected, write).await
            }
            // A claim that was sent would need a release, and those would pile up.
            Some(trouble) if starts_work => {
                let conflict = match expected {
                    Some(_) => keyspace.conflict(key, expected, write).await?,
                    None => None,
                };
                conflict.ok_or_else(|| StoreError::refused(trouble.into_cause()))
            }
            // The primary should know how the attempt ended, even while its replicas cannot.
            Some(trouble) => match keyspace.write(key, expected, write).await? {
                Written::Yes => Err(trouble),
                conflict => Ok(conflict),
            },
        }
    }

    pub(super) async fn primary_of(
        self: &Arc<Self>,
        name: &[u8],
    ) -> Result<Arc<Primary>, StoreError> {
        if let Some(primaries) = self.primaries.get() {
            return primaries.of(name);
        }
        let (replicas, name) = (Arc::clone(self), name.to_vec());
        let found = detached(async move {
            let find = || Primaries::find(&replicas.connection, replicas.count);
            replicas.primaries.get_or_try_init(find).await?.of(&name)
        });
        found.await.map_err(StoreError::unavailable)?
    }
}
