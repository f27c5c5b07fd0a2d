//! Applies an operation: by one command in the two usual cases, and else by compare-and-swap.

use std::{sync::Arc, time::SystemTime};

use redis::Value;

use super::{
    connection::Connection,
    error::{refuses_writes, store_error, unexpected_reply},
    script,
};
use crate::store::{
    Claim, StorageKey, StoreError,
    machine::{self, Micros, Operation, Outcome, Row, Unreadable, layout},
    swap::{self, CompareAndSwap},
};

/// How long a full server remembers a released key. Markers that lasted a TTL would keep it full.
const MARKER_LIFE_WHEN_FULL: Micros = 600_000_000;

/// The Redis keys under one prefix.
#[derive(Clone)]
pub(super) struct Records {
    pub(super) connection: Arc<Connection>,
    pub(super) prefix: Arc<str>,
    pub(super) read: &'static script::Script,
}

pub(super) struct Snapshot {
    pub(super) value: Vec<u8>,
    /// `PEXPIRETIME`: Unix milliseconds, -1 for a key that never expires, or -2 for no key.
    expiry: i64,
    now: Micros,
}

impl Records {
    pub(super) async fn apply(&self, operation: &Operation) -> Result<Outcome, StoreError> {
        let resends_before = self.connection.resends();
        let answered = match operation {
            // A resumable record needs the time of its claim from the server's clock.
            Operation::Claim(claim) | Operation::Complete(claim, _) if claim.is_resumable() => None,
            Operation::Claim(_) => self.claim_new_key(operation).await?,
            Operation::Complete(claim, _) => self.complete_own_claim(operation, claim).await?,
            _ => None,
        };
        if let Some(outcome) = answered {
            return Ok(outcome);
        }
        // Boxed, or it would double the size of every call's future.
        Box::pin(swap::apply(self, operation))
            .await
            .map_err(|error| {
                // After a resend the first copy may be on its way still, so even `Full` is not certain.
                let sent_once =
                    resends_before.is_some() && resends_before == self.connection.resends();
                if sent_once { error } else { error.in_doubt() }
            })
    }

    /// A new key and a replay need only a `SET`, which costs the server far less than a script.
    async fn claim_new_key(&self, claim: &Operation) -> Result<Option<Outcome>, StoreError> {
        let (value, life) = first_value(claim)?;
        let mut digits = itoa::Buffer::new();
        let set = script::command(
            &[b"SET", &self.name(claim.key()), &value],
            &[b"NX", b"GET", b"PX", digits.format(life).as_bytes()],
        );
        match self.connection.send(&set).await {
            Ok(Value::Nil) => Ok(Some(Outcome::Acquired(1, None))),
            Ok(Value::BulkString(found)) => replay(&found, claim),
            Ok(_) => Err(unexpected_reply()),
            // Such a server can still be read, and so still replays.
            Err(error) if refuses_writes(&error) => Ok(None),
            Err(error) => Err(store_error(error)),
        }
    }

    /// The answer to a claim, unless it is one that must be written.
    pub(super) async fn answer_without_writing(
        &self,
        claim: &Operation,
    ) -> Result<Option<Outcome>, StoreError> {
        let get = script::command(&[b"GET", &self.name(claim.key())], &[]);
        let Value::BulkString(found) = self.connection.send(&get).await.map_err(store_error)?
        else {
            return Ok(None);
        };
        if let Some(outcome) = replay(&found, claim)? {
            return Ok(Some(outcome));
        }
        let (snapshot, now) = self.read(claim.key()).await?;
        let (write, outcome) = machine::apply(Self::decode(&snapshot), claim, now)?;
        Ok(write.is_none().then_some(outcome))
    }

    async fn complete_own_claim(
        &self,
        completion: &Operation,
        claim: &Claim,
    ) -> Result<Option<Outcome>, StoreError> {
        let ((value, life), owner) = (first_value(completion)?, claim.owner());
        let mut digits = itoa::Buffer::new();
        let rest = value.get(layout::CHECKSUM_OFFSET..).unwrap_or_default();
        let arguments = [owner.as_bytes(), rest, digits.format(life).as_bytes()];
        let name = self.name(claim.storage_key());
        let reply = script::COMPLETE.run(&self.connection, &name, &arguments);
        Ok((reply.await.map_err(store_error)? == Value::Int(1)).then_some(Outcome::Applied))
    }

    /// Reads the key's value up to the offset `last`, where -1 is its end.
    pub(super) async fn read_to(
        &self,
        key: &StorageKey,
        last: i32,
    ) -> Result<Snapshot, StoreError> {
        let (name, last) = (self.name(key), last.to_string());
        let reply = (self.read.run(&self.connection, &name, &[last.as_bytes()])).await;
        let (value, expiry, (seconds, micros)): (_, _, (i64, i64)) =
            redis::from_redis_value(reply.map_err(store_error)?).map_err(|_| unexpected_reply())?;
        let now = seconds * 1_000_000 + micros / 1000 * 1000;
        Ok(Snapshot { value, expiry, now })
    }

    /// The prefix, then the storage key in hexadecimal.
    pub(super) fn name(&self, key: &StorageKey) -> Vec<u8> {
        let mut digits = [0; 64];
        // It fails only for a buffer of the wrong length.
        let _ = hex::encode_to_slice(key.as_bytes(), &mut digits);
        [self.prefix.as_bytes(), &digits].concat()
    }
}

impl CompareAndSwap for Records {
    type Snapshot = Snapshot;

    async fn read(&self, key: &StorageKey) -> Result<(Snapshot, Micros), StoreError> {
        let snapshot = self.read_to(key, -1).await?;
        let now = snapshot.now;
        Ok((snapshot, now))
    }

    fn decode(snapshot: &Snapshot) -> Result<Row<'_>, Unreadable> {
        match snapshot.expiry {
            -2 => Ok(Row::default()),
            ..0 => Err(Unreadable::Damaged),
            expiry => layout::decode(&snapshot.value, expiry.saturating_mul(1000)),
        }
    }

    async fn swap(
        &self,
        operation: &Operation,
        snapshot: &Snapshot,
        row: Row<'_>,
    ) -> Result<bool, StoreError> {
        let value = (!row.is_empty()).then(|| layout::encode(&row));
        let (name, value) = (self.name(operation.key()), value.unwrap_or_default());
        let run = async |script: &script::Script, expires_at: Micros| {
            let [old, new] = [snapshot.expiry, expires_at / 1000].map(|time| time.to_string());
            let mut arguments = vec![&snapshot.value[..], old.as_bytes(), new.as_bytes(), &value];
            // A renewal depends only on the head. Duplicates that add themselves to the settled
            // owners must not make it lose every race.
            if value == snapshot.value && value.len() > layout::HEAD_LENGTH {
                arguments[0] = &value[..layout::HEAD_LENGTH];
                arguments.pop();
            }
            script.run(&self.connection, &name, &arguments).await
        };
        let reply = match run(&script::SWAP, row.expires_at).await {
            // A full server refuses new keys only: whatever has started must be able to finish.
            Err(error) if error.code() == Some("OOM") => {
                let was_new = Self::decode(snapshot).is_ok_and(|row| row.record.is_none());
                let expires_at = match row.record {
                    _ if was_new && matches!(operation, Operation::Claim(_)) => {
                        return Err(StoreError::full(error));
                    }
                    Some(_) => row.expires_at,
                    None => row.expires_at.min(snapshot.now + MARKER_LIFE_WHEN_FULL),
                };
                run(&script::SWAP_WHEN_FULL, expires_at).await
            }
            reply => reply,
        };
        Ok(reply.map_err(store_error)? == Value::Int(1))
    }
}

/// Only a completed record means the same whatever its expiry, and so needs no second read.
fn replay(found: &[u8], claim: &Operation) -> Result<Option<Outcome>, StoreError> {
    let row = layout::decode(found, Micros::MAX)?;
    if row.record.is_none_or(|record| record.response.is_none()) {
        return Ok(None);
    }
    Ok(Some(machine::apply(Ok(row), claim, 0)?.1))
}

/// What `operation` would store under a new key, and for how many milliseconds. Only operators
/// read the time in it, so this process's clock will do.
fn first_value(operation: &Operation) -> Result<(Vec<u8>, i64), StoreError> {
    let now = machine::to_micros(SystemTime::now());
    let row = machine::apply(Ok(Row::default()), operation, now)?.0;
    let row = row.unwrap_or_default();
    // Redis refuses a life of zero.
    let life = ((row.expires_at - now) / 1000).max(1);
    Ok((layout::encode(&row), life))
}
