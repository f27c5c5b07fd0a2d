//! Finds the records that a resumer may try, and counts its tries.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::Either;
use tokio::{
    sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard},
    time::{Instant, timeout},
};

use super::{backoff::Backoff, state::Engine};
use crate::{
    record::{
        Found, Operation, Outcome, Record, Route, RouteNames, StepEntry, Try, apply,
        envelope::Envelopes, keyring::key_of, queue_of, read,
    },
    store::{Cursor, Row, Scan, ScopedKey, StorageKey, StoreError, StoreErrorKind, error::within},
};

const PAGE: usize = 100;
const LONGEST_OUTAGE: Duration = Duration::from_mins(1);

/// A record whose try has been counted.
pub(crate) struct Due {
    pub(crate) key: ScopedKey,
    record: Arc<Record>,
    request: Option<StepEntry>,
    /// Its place among the process's tries: shared, or alone.
    _turn: Either<OwnedRwLockReadGuard<()>, OwnedRwLockWriteGuard<()>>,
}

impl Due {
    pub(crate) fn route(&self) -> Option<Route> {
        self.record.route.clone()
    }

    pub(crate) fn is_in_clear(&self) -> bool {
        self.record.key_id.is_none()
    }

    /// Its kept request, if `engine` has the key to that.
    pub(crate) fn request(&self, engine: &Engine) -> Result<Bytes, StoreError> {
        let entry = (self.request.as_ref())
            .ok_or_else(|| StoreError::unreadable("it has lost its request"))?;
        let cipher = key_of(self.record.key_id, engine.keyring.as_ref())?;
        Envelopes::new(self.key.storage_key(), &self.record, cipher).open(&entry.name, &entry.value)
    }
}

impl Engine {
    /// A page of the keys that look as if they were left `after` ago, or resumed by an operator. It is
    /// only a hint.
    pub(crate) async fn due(
        &self,
        namespace: &str,
        after: Duration,
        cursor: Option<&Cursor>,
    ) -> Result<(Vec<StorageKey>, Option<Cursor>), StoreError> {
        let scan = self
            .shared
            .store
            .scan(Scan::Due(queue_of(namespace)), cursor, PAGE);
        let page = within(self.settings.store_timeout, scan).await?;
        // One entry is the request, and so it takes two to have begun a step.
        let is_due = |row: &Row| {
            let is_resumed = || Found::preview(row).is_none_or(|record| record.is_due());
            row.entries > 1 && left_for(row).is_some_and(|left| left >= after || is_resumed())
        };
        let due = page.rows.into_iter().filter(|(_, row)| is_due(row));
        Ok((due.map(|(key, _)| key).collect(), page.next))
    }

    /// Counts a try at `key`, if that is due and is in `namespace`.
    pub(crate) async fn begin_try(
        &self,
        key: &StorageKey,
        namespace: &str,
        after: Duration,
    ) -> Result<Option<Due>, StoreError> {
        let found = self.read(key).await?;
        let Some(record) = found.record.clone()? else {
            return Ok(None);
        };
        let scoped = ScopedKey::from_bytes(&record.key)?;
        if scoped.namespace() != namespace || scoped.storage_key() != *key {
            return Ok(None);
        }
        let request = found
            .steps
            .iter()
            .flatten()
            .find(|it| it.is_request())
            .cloned();
        // A request that kills its process takes the other tries along, and they would be held with it.
        let tries = Arc::clone(&self.shared.tries);
        let _turn = if record.may_kill_its_process() {
            Either::Right(tries.write_owned().await)
        } else {
            Either::Left(tries.read_owned().await)
        };
        let resume_within = self.settings.resume_within();
        let begins = Try::Begins {
            after,
            resume_within,
        };
        let is_counted = self.note(&scoped, found, begins).await;
        if is_counted.is_err() {
            // It may have landed, as on a primary with no replica, and would pass for a process's death.
            let _ = self
                .end_try(&scoped, Try::Ends { was_overdue: false })
                .await;
        }
        Ok(is_counted?.then_some(Due {
            key: scoped,
            record,
            request,
            _turn,
        }))
    }

    /// It waits out an outage, since an end that is lost passes for the death of a process, and a lost
    /// hold lets an unprotected handler run again.
    pub(crate) async fn end_try(&self, key: &ScopedKey, mut ending: Try) -> Result<(), StoreError> {
        let (id, give_up) = (key.storage_key(), Instant::now() + LONGEST_OUTAGE);
        let mut backoff = Backoff::new(&id);
        loop {
            let noted = async { self.note(key, self.read(&id).await?, ending).await };
            let error = match noted.await {
                Err(error) if error.kind() == StoreErrorKind::Unavailable => error,
                answer => return answer.map(drop),
            };
            let is_draining = timeout(backoff.next_pause(), self.until_draining()).await;
            if is_draining.is_ok() || Instant::now() >= give_up {
                return Err(error);
            }
            // The write may have landed, and must not count twice.
            if let Try::Ends { was_overdue } = &mut ending {
                *was_overdue = false;
            }
        }
    }

    async fn read(&self, key: &StorageKey) -> Result<Found, StoreError> {
        let routes = RouteNames::default();
        within(
            self.settings.store_timeout,
            read(&*self.shared.store, key, &routes),
        )
        .await
    }

    async fn note(&self, key: &ScopedKey, found: Found, event: Try) -> Result<bool, StoreError> {
        let id = key.storage_key();
        let noted = apply(&*self.shared.store, &id, found, Operation::Resumer(event));
        let outcome = within(self.settings.store_timeout, noted).await?;
        if let Outcome::Refused(Some(_)) = outcome {
            let cause = match event {
                Try::Begins { .. } => "its tries keep ending with their process",
                Try::Ends { .. } => "it is overdue, and its handler does not undo it",
                Try::WentAstray => "its handler may have run unprotected",
            };
            tracing::error!(
                key = key.key(),
                "held a key for an operator, because {cause}"
            );
        }
        Ok(outcome.is_applied())
    }
}

/// How long ago a row's lease ended, if it has.
pub(super) fn left_for(row: &Row) -> Option<Duration> {
    let times = row.times?;
    times.now.duration_since(times.lease_ends?).ok()
}
