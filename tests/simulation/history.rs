//! What happened, as clients, handlers and the network saw it.

use std::{
    collections::{HashMap, HashSet},
    fmt::{self, Write},
    sync::{Arc, Mutex, MutexGuard},
};

use tower_idempotency::store::{Bytes, Owner};

use crate::{
    checkout::shop::Shop,
    plan::{Action, Call, Ending, Key, Millis},
};

/// One life of a process. A crash ends it.
pub(crate) type Life = usize;

#[derive(Default)]
pub(crate) struct History {
    pub(crate) now: Millis,
    /// Requests in the order they were sent. The index names a request, and its run if it has one.
    pub(crate) requests: Vec<Exchange>,
    pub(crate) runs: Vec<Run>,
    /// Every claim that the store answered with `Acquired`.
    pub(crate) acquisitions: Vec<Acquisition>,
    /// The requests whose transactions committed.
    pub(crate) commits: Vec<usize>,
    pub(crate) shop: Shop,
    /// What handlers have asked to befall their own processes, until the world sees to it.
    pub(crate) strikes: Vec<(Life, Action)>,
    /// Whose claim a process last heard was acquired. Its handler is the next to start.
    pub(crate) latest_owner: Option<Owner>,
    pub(crate) longest_wait_in_store: Millis,
    /// How long each owner's latest claim queued in the store.
    pub(crate) claim_waits: HashMap<Owner, Millis>,
    /// How many of each owner's claims its process has not heard refused.
    pub(crate) unrefused_claims: HashMap<Owner, u32>,
    /// The owners whose process sent a release, whether or not it arrived.
    pub(crate) releases_sent: HashSet<Owner>,
    /// The owners whose last renewal reached the store after their call to end the lease.
    pub(crate) renewed_after_lapse: HashSet<Owner>,
    pub(crate) crashed: Vec<Life>,
    /// Lives that met a crash, a pause or a fault of the network.
    pub(crate) troubled: Vec<Life>,
    pub(crate) situations: Vec<&'static str>,
    /// Kept only when asked for, since it is slow to write.
    pub(crate) trace: Option<String>,
}

pub(crate) struct Exchange {
    pub(crate) call: Call,
    pub(crate) life: Life,
    pub(crate) sent_at: Millis,
    /// Whether it was sent after all trouble had ended and all work had drained.
    pub(crate) is_probe: bool,
    /// The request whose answer made the client send this one.
    pub(crate) retry_of: Option<usize>,
    pub(crate) answer: Option<Answer>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Answer {
    Fresh(Reply),
    Replay(Reply),
    Refused(String),
    /// The handler's `Err`, panic or broken body, or a body cut off at `max_run_time`.
    Failed,
    HungUp,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Reply {
    /// The request whose handler made it, from a header.
    pub(crate) author: usize,
    pub(crate) status: u16,
    pub(crate) body: String,
}

pub(crate) struct Run {
    pub(crate) request: usize,
    pub(crate) owner: Owner,
    pub(crate) attempt: u32,
    /// Whether the handler has returned, and the last of its body has been taken.
    pub(crate) finished: bool,
    pub(crate) started_at: Millis,
    pub(crate) finished_at: Option<Millis>,
    /// The earlier runs of its key that had not released it when this one started.
    pub(crate) rivals: Vec<usize>,
}

pub(crate) struct Acquisition {
    pub(crate) key: Key,
    pub(crate) life: Life,
    pub(crate) owner: Owner,
    pub(crate) attempt: u32,
    /// The names of the steps that the store had accepted for the key by then.
    pub(crate) recorded: Vec<Bytes>,
    /// Whether the store has since been sent this owner's completion or release.
    pub(crate) settled: bool,
}

impl History {
    /// Whether the request's handler can have been stopped at `max_run_time`.
    pub(crate) fn may_overrun(&self, request: usize) -> bool {
        let wait = (self.run(request)).and_then(|run| self.claim_waits.get(&run.owner));
        self.call(request).may_overrun(wait.copied().unwrap_or(0))
    }

    /// Whether the owner heard only refusals, and sent the one release that guards against a copy.
    pub(crate) fn was_refused_and_left(&self, owner: Owner) -> bool {
        self.unrefused_claims.get(&owner) == Some(&0) && self.releases_sent.contains(&owner)
    }

    pub(crate) fn note(&mut self, line: fmt::Arguments<'_>) {
        if let Some(trace) = &mut self.trace {
            writeln!(trace, "{:>6} {line}", self.now).unwrap();
        }
    }

    /// Counts this history among those in which `situation` occurs.
    pub(crate) fn saw(&mut self, situation: &'static str) {
        if !self.situations.contains(&situation) {
            self.situations.push(situation);
        }
    }

    pub(crate) fn call(&self, request: usize) -> &Call {
        &self.requests[request].call
    }

    pub(crate) fn life(&self, request: usize) -> Life {
        self.requests[request].life
    }

    pub(crate) fn run(&self, request: usize) -> Option<&Run> {
        self.runs.iter().find(|run| run.request == request)
    }

    /// The runs of `key` that have not released it.
    pub(crate) fn holders(&self, key: Key) -> impl Iterator<Item = &Run> {
        self.runs.iter().filter(move |run| {
            let call = self.call(run.request);
            call.key == key && !(run.finished && call.ending == Ending::Releases)
        })
    }

    pub(crate) fn answers(&self) -> impl Iterator<Item = (usize, &Exchange, &Answer)> {
        let all = self.requests.iter().enumerate();
        all.filter_map(|(request, sent)| Some((request, sent, sent.answer.as_ref()?)))
    }
}

/// The history, as the processes share it. Only one of them runs at a time.
#[derive(Clone, Default)]
pub(crate) struct Log(Arc<Mutex<History>>);

impl Log {
    pub(crate) fn lock(&self) -> MutexGuard<'_, History> {
        self.0.lock().unwrap()
    }
}
