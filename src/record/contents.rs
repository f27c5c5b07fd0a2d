use std::{
    fmt,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use sha2::{Digest, Sha256};

use super::{
    fingerprint::Fingerprint,
    keyring::KeyId,
    oversight::{Intervention, Oversight},
    route::Route,
};
use crate::store::{Holder, Queue, Queued, ScopedKey};

/// How far a key's request has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum KeyState {
    /// Claimed, with a live lease.
    Running,
    /// Claimed, with a lapsed lease: the outcome is unknown.
    Abandoned,
    /// The response is stored, or has been erased.
    Completed,
}

/// What an [abandoned](KeyState::Abandoned) record waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Waiting {
    /// It is resumable, and its last attempt failed or crashed. A retry or a resumer may take over.
    Suspended,
    /// Nothing may take over until an operator says so.
    Held,
}

/// What a key holds.
#[derive(Clone, PartialEq, Eq)]
pub struct Record {
    /// A [`ScopedKey`](crate::store::ScopedKey), which only operators read.
    pub(crate) key: Bytes,
    pub(crate) route: Option<Route>,
    pub(super) fingerprint: Fingerprint,
    /// What its response and steps are encrypted with.
    pub(crate) key_id: Option<KeyId>,
    pub(super) state: State,
    pub(super) attempt: u32,
    /// Whoever last began or ended an attempt. It holds the key only while the record is running.
    pub(crate) owner: Holder,
    /// What releasing a takeover goes back to.
    pub(super) previous: Option<Previous>,
    pub(crate) is_resumable: bool,
    /// One of its entries is its request, from which a resumer can finish it.
    pub(crate) keeps_request: bool,
    pub(super) tries: Tries,
    pub(super) oversight: Option<Box<Oversight>>,
    /// Its last attempt held it, because a transaction may have committed without its step.
    pub(crate) has_failed: bool,
    /// How long an operator's answer for it is to last. It is zero once the record has ended.
    pub(super) ttl: Duration,
    /// How many entries its row has at least. Transactions add more without a write.
    pub(super) entries: usize,
    /// The owner and the name of the entry that a write appended last, so that a repeat does not again.
    pub(super) last_step: Bytes,
    /// When a record of an old format was first claimed. For any other its row tells.
    pub(super) began: Option<SystemTime>,
    /// Its key was first used in format 1 or 2, whose downstream key does not depend on the request.
    pub(crate) has_old_downstream_key: bool,
    /// The lowest reader that knows every field that a rewrite must keep.
    pub(super) least_reader: u32,
    /// Whether its lease had ended when it was read. This alone is not stored.
    pub(super) is_lapsed: bool,
}

/// A key that is free has no record.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum State {
    /// Its owner holds the key, even after its lease has lapsed, until another takes over.
    Running,
    /// Its owner has given the key up, and a retry may take over.
    Suspended,
    /// It waits for an operator, and nothing may take over.
    Held,
    /// It has this response, in its envelope.
    Done(Bytes),
    Erased,
}

/// The record as a takeover found it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Previous {
    /// `None` if it was suspended.
    pub(super) owner: Option<Holder>,
    pub(super) entries: usize,
}

/// What resumers have tried. The tags are those of its bytes in a head.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message)]
pub(super) struct Tries {
    #[prost(uint32, tag = "1")]
    pub(super) begun: u32,
    /// The latest ones in a row that have not ended, as when their process died.
    #[prost(uint32, tag = "2")]
    pub(super) unended: u32,
    #[prost(uint32, tag = "3")]
    pub(super) overdue: u32,
    /// How long after its lease has ended the next may begin.
    #[prost(uint64, tag = "4")]
    pub(super) pause_millis: u64,
}

/// This version's number as a reader. It rises with a field that an earlier one must not drop.
pub(super) const READER: u32 = 1;

impl Record {
    /// A first attempt, on no route and with no steps.
    pub(super) fn new(key: Bytes, fingerprint: Fingerprint, owner: Holder) -> Self {
        Self {
            key,
            route: None,
            key_id: fingerprint.key_id(),
            fingerprint,
            state: State::Running,
            attempt: 1,
            owner,
            previous: None,
            is_resumable: false,
            keeps_request: false,
            tries: Tries::default(),
            oversight: None,
            has_failed: false,
            ttl: Duration::ZERO,
            entries: 0,
            last_step: Bytes::new(),
            began: None,
            has_old_downstream_key: false,
            least_reader: READER,
            is_lapsed: false,
        }
    }

    /// Whether the record has been [erased](crate::store::StoreAdmin::erase).
    #[must_use]
    pub fn is_erased(&self) -> bool {
        self.state == State::Erased
    }

    /// The fingerprint of the request that the key belongs to. It is all zeros once that is erased.
    #[must_use]
    pub fn fingerprint(&self) -> &Fingerprint {
        &self.fingerprint
    }

    /// The latest attempt, from 1.
    #[must_use]
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// How far the request has come.
    #[must_use]
    pub fn state(&self) -> KeyState {
        match self.state {
            State::Running if !self.is_lapsed => KeyState::Running,
            State::Running | State::Suspended | State::Held => KeyState::Abandoned,
            State::Done(_) | State::Erased => KeyState::Completed,
        }
    }

    /// What it waits for, if it is held, or is abandoned and resumable.
    #[must_use]
    pub fn waiting(&self) -> Option<Waiting> {
        if self.is_held() {
            return Some(Waiting::Held);
        }
        (self.is_resumable && self.state() == KeyState::Abandoned).then_some(Waiting::Suspended)
    }

    /// The name of the machine that last claimed it, if it is resumable.
    #[must_use]
    pub fn host(&self) -> Option<&str> {
        Some(self.oversight.as_ref()?.host.as_str()).filter(|host| !host.is_empty())
    }

    /// How many tries resumers have begun, while it is unfinished.
    #[must_use]
    pub fn resumer_tries(&self) -> u32 {
        self.tries.begun
    }

    /// Whether an operator has [given it up](crate::store::StoreAdmin::give_up).
    #[must_use]
    pub fn is_given_up(&self) -> bool {
        self.oversight.as_ref().is_some_and(|it| it.is_given_up)
    }

    /// Whether it is held because a `transaction` step may have committed without its result.
    /// Resuming it would run that step again.
    #[must_use]
    pub fn has_failed(&self) -> bool {
        self.has_failed && self.is_held()
    }

    /// The last 20 changes that operators have made, oldest first.
    #[must_use]
    pub fn interventions(&self) -> &[Intervention] {
        self.oversight.as_ref().map_or(&[], |it| &it.interventions)
    }

    /// Whether it began in version 0.1, where a `run` step could begin and leave no entry. In any other
    /// record a step that is not there never began, or did nothing.
    #[must_use]
    pub fn lacks_starts(&self) -> bool {
        self.began.is_some()
    }

    pub(crate) fn is_held(&self) -> bool {
        self.state == State::Held
    }

    /// Whether an operator wants it tried at once.
    pub(crate) fn is_due(&self) -> bool {
        self.oversight.as_ref().is_some_and(|it| it.is_due)
    }

    pub(super) fn oversight(&mut self) -> &mut Oversight {
        self.oversight.get_or_insert_default()
    }

    /// The stored response, which [`StoredResponse`](crate::StoredResponse) decodes.
    #[must_use]
    pub fn response(&self) -> Option<&Bytes> {
        match &self.state {
            State::Done(response) => Some(response),
            _ => None,
        }
    }

    /// The owner that may renew, record steps and complete.
    pub(super) fn holder(&self) -> Option<Holder> {
        (self.state == State::Running).then_some(self.owner)
    }

    /// Whether a resumer's last two tries have ended with their process.
    pub(crate) fn may_kill_its_process(&self) -> bool {
        self.tries.unended >= 2
    }

    /// How many of its row's `entries` are those of steps.
    pub(crate) fn steps_among(&self, entries: usize) -> usize {
        entries.saturating_sub(self.keeps_request.into())
    }

    /// Where a scan finds it while it is held, or resumable and unfinished. That is from its claim on, since a
    /// transaction's step comes with no write.
    pub(super) fn queued(&self) -> Option<Queued> {
        let resumers = || {
            let key = (self.keeps_request && self.state != State::Held).then_some(&self.key)?;
            Some(queue_of(ScopedKey::from_bytes(key).ok()?.namespace()))
        };
        (self.is_held() || self.is_resumable && !self.has_ended()).then(|| Queued {
            queue: resumers().unwrap_or(Queue(0)),
            delay: Duration::from_millis(self.tries.pause_millis)
                .min(Duration::from_hours(365 * 24)),
        })
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.state() == KeyState::Completed
    }

    /// The record as it counts while its owner is known to be alive, whatever the lease says.
    pub(crate) fn as_running(&self) -> Self {
        Self {
            state: State::Running,
            is_lapsed: false,
            ..self.clone()
        }
    }
}

/// The queue that a namespace's resumers sweep. Queue 0 has the records that none may try.
pub(crate) fn queue_of(namespace: &str) -> Queue {
    let hash = Sha256::digest(namespace);
    Queue(u64::from_be_bytes(std::array::from_fn(|at| hash[at])) | 1)
}

impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Record")
            .field("fingerprint", &self.fingerprint)
            .field("attempt", &self.attempt)
            .field("state", &self.state())
            .field("response_length", &self.response().map(Bytes::len))
            .finish_non_exhaustive()
    }
}
