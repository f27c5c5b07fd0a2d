use std::{fmt, marker::PhantomData, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    error::{Cause, StepError},
    journal::Journal,
    stored,
};

/// What a step's closure is given.
pub struct Step {
    name: String,
    key: String,
    /// Present for a `transaction` step.
    journal: Option<Arc<Journal>>,
    /// The length of the latest result. A closure that retries its transaction makes several.
    counted_bytes: Mutex<usize>,
}

impl Step {
    pub(super) fn new(journal: &Journal, name: &str) -> Self {
        let claim = &journal.claim;
        Self {
            name: name.to_owned(),
            key: claim
                .storage_key()
                .step_key(&claim.unkeyed_fingerprint().short_digest(), name),
            journal: None,
            counted_bytes: Mutex::new(0),
        }
    }

    pub(super) fn in_transaction(journal: &Arc<Journal>, name: &str) -> Self {
        Self {
            journal: Some(Arc::clone(journal)),
            ..Self::new(journal, name)
        }
    }

    /// The idempotency key to send to a provider: a UUID that is the same in every attempt, even
    /// after the store has lost the record, and differs for every other step, key and request.
    #[must_use]
    pub fn key(&self) -> &str {
        &self.key
    }

    /// Makes the statement that records `value` as the result of a
    /// [`transaction`](crate::Steps::transaction) step.
    ///
    /// # Errors
    ///
    /// If the step is of another kind, or `value` is too large or does not survive JSON.
    pub fn result<T: Serialize + DeserializeOwned>(
        &self,
        value: T,
    ) -> Result<StepResult<T>, StepError> {
        let statement = || {
            let journal = self.journal.as_ref().ok_or(Cause::NotInTransaction)?;
            journal.unless_stopped()?;
            let (json, _) = encode(&value)?;
            let mut counted_bytes = self.counted_bytes.lock();
            journal.make_room(json.len(), *counted_bytes)?;
            *counted_bytes = json.len();
            let (fence, claim) = (journal.fence()?, &journal.claim);
            // A frozen process loses its lock about when it loses its lease.
            let max_idle = claim.lease().max(Duration::from_secs(1));
            let entry = claim.fenced(&stored::result(claim, &self.name, json), max_idle);
            Ok(StepResult {
                sql: fence.sql().to_owned(),
                parameter: fence.parameter(&entry),
                value: PhantomData,
            })
        };
        statement().map_err(|cause| StepError::new(Some(&self.name), cause))
    }
}

/// The statement that records a [`transaction`](crate::Steps::transaction) step's result.
///
/// Execute it as the last statement of the transaction, commit, and return it from the closure.
#[must_use = "execute its statement in the transaction, and return it from the closure"]
pub struct StepResult<T> {
    sql: String,
    parameter: String,
    value: PhantomData<fn() -> T>,
}

impl<T> StepResult<T> {
    /// One statement with one text parameter, `$1`. It holds no text of a client's or a result's.
    ///
    /// It raises an error, which aborts the transaction, unless this attempt holds the key and the
    /// step has no result yet. After it the transaction may be idle for `lock_timeout` at most.
    #[must_use]
    pub fn sql(&self) -> &str {
        &self.sql
    }

    /// The statement's parameter. It holds the result, so keep it out of logs.
    #[must_use]
    pub fn parameter(&self) -> &str {
        &self.parameter
    }
}

/// The value as JSON, and as every attempt will read it from that.
pub(super) fn encode<T: Serialize + DeserializeOwned>(value: &T) -> Result<(Vec<u8>, T), Cause> {
    let json = serde_json::to_vec(value).or(Err(Cause::Unencodable))?;
    let value = decode(&json).or(Err(Cause::Unencodable))?;
    Ok((json, value))
}

/// The parser's own error is left out, since it quotes the result.
pub(super) fn decode<T: DeserializeOwned>(json: &[u8]) -> Result<T, Cause> {
    serde_json::from_slice(json).or(Err(Cause::Undecodable))
}

impl fmt::Debug for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Step")
            .field("name", &self.name)
            .field("key", &self.key)
            .finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for StepResult<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StepResult").finish_non_exhaustive()
    }
}
