//! Everything that a seed decides before its history starts.

use std::{sync::LazyLock, time::Duration};

use rand::{RngExt, rngs::Xoshiro256PlusPlus, seq::IndexedRandom};
use tower_idempotency::{
    OnAbandoned,
    store::{Caller, ScopedKey, StorageKey},
};

use crate::{checkout::script::Script, operator::Errand};

/// A generator whose output is fixed, so that a seed means the same on every machine.
pub(crate) type Rng = Xoshiro256PlusPlus;
/// Simulated milliseconds.
pub(crate) type Millis = u64;

pub(crate) const LOCK_TIMEOUT: Millis = 2_000;
pub(crate) const STORE_TIMEOUT: Millis = 500;
pub(crate) const MAX_RUN_TIME: Millis = 8_000;
/// The TTL under [`Twist::Expiry`].
pub(crate) const SHORT_TTL: Millis = 1_500;
/// Under [`Twist::Overload`], these three.
pub(crate) const SERVICE_TIME: Millis = 10;
pub(crate) const PATIENT_LOCK_TIMEOUT: Millis = 4_000;
pub(crate) const PATIENT_STORE_TIMEOUT: Millis = 5_000;
/// How many parts a streamed body has.
pub(crate) const CHUNKS: usize = 3;
/// Requests and faults all start before this time.
pub(crate) const STORM: Millis = 7_000;

pub(crate) fn ms(millis: Millis) -> Duration {
    Duration::from_millis(millis)
}

/// Which part of the promise a history is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Variant {
    pub(crate) handler: Handler,
    pub(crate) twist: Twist,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Handler {
    Plain,
    /// It writes in a request transaction.
    #[cfg_attr(not(feature = "postgres"), expect(dead_code))]
    Transaction,
    /// It is a resumable checkout.
    Checkout,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Twist {
    /// Records outlive the history.
    None,
    Expiry,
    /// The store takes one call each [`SERVICE_TIME`], requests flood it, and nothing else goes wrong.
    Overload,
    /// A replica takes over, which may lack renewals and writes that were not acknowledged.
    Failover,
    /// Keys are erased, resolved and forgotten while they are in use.
    Operators,
}

impl Handler {
    pub(crate) const fn with(self, twist: Twist) -> Variant {
        let handler = self;
        Variant { handler, twist }
    }
}

#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) variant: Variant,
    pub(crate) policy: OnAbandoned,
    /// One for each process.
    pub(crate) wait_for: Vec<Millis>,
    /// How often a store call meets a fault, and which ones it may meet.
    pub(crate) fault_rate: f64,
    pub(crate) faults: Vec<Fault>,
    /// Whether most renewals fail, so that leases lapse under owners that go on writing.
    pub(crate) starves_renewals: bool,
    /// Whether commits are often late too, and a retry or an operator follows each past the fence.
    pub(crate) races_commits: bool,
    /// A store may leave them out.
    pub(crate) conflicts_have_times: bool,
    /// What happens to which process, in order of time.
    pub(crate) actions: Vec<(Millis, usize, Action)>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Action {
    Send(Call),
    /// The process dies and a new one takes its place.
    Crash,
    Pause(Millis),
    /// Every store call of the process fails.
    Outage(Millis),
    Operate(Errand),
    /// It befalls the store, and so every process.
    Failover,
}

/// What goes wrong with one store call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    Fails,
    Vanishes,
    ArrivesLate,
    FailsThenArrives,
    /// The caller hears of the first copy.
    ArrivesTwice,
    /// The caller hears of the second copy, as when a driver resends.
    Resent,
    ReplyLost,
    ReplyFails,
    ReplyLate,
    /// A write that would start work is refused.
    StoreIsFull,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key {
    pub(crate) user: &'static str,
    pub(crate) text: &'static str,
}

impl Key {
    pub(crate) fn storage_key(self) -> StorageKey {
        ScopedKey::new("", Caller::User(self.user), self.text).storage_key()
    }
}

/// A request, with what its client will do and what its handler would.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Call {
    pub(crate) key: Key,
    /// The body, which decides the fingerprint.
    pub(crate) body: &'static str,
    pub(crate) client: Client,
    pub(crate) work: Millis,
    pub(crate) ending: Ending,
    /// Under [`Handler::Checkout`], it takes the place of the last two.
    pub(crate) script: Option<Script>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Client {
    Patient,
    RetriesAtOnce,
    HangsUpAfter(Millis),
    /// Waits this long before it reads the body.
    ReadsAfter(Millis),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Responds,
    /// With this long before each chunk, and before the end.
    Streams(Millis),
    Releases,
    Errs,
    Panics,
    BreaksOff,
    Oversized,
    Hangs,
}

impl Plan {
    /// Each history enables only some kinds of trouble, which finds more than a blend of all would.
    pub(crate) fn new(variant: Variant, rng: &mut Rng) -> Self {
        use Fault::*;
        let processes = rng.random_range(2..=3);
        let mut actions = Vec::new();
        let mut add = |rng: &mut Rng, counts: &[usize], action: fn(&mut Rng) -> Action| {
            for _ in 0..pick(rng, counts) {
                // Whole seconds make requests meet.
                let at = rng.random_range(0..STORM);
                let at = pick(rng, &[at, at, at - at % 1000]);
                actions.push((at, rng.random_range(0..processes), action(rng)));
            }
        };
        add(rng, &[3, 6, 10, 14], |rng| Action::Send(Call::new(rng)));
        add(rng, &[0, 0, 0, 1, 2], |_| Action::Crash);
        add(rng, &[0, 0, 0, 1, 2], |rng| Action::Pause(trouble(rng)));
        add(rng, &[0, 0, 0, 1, 2], |rng| Action::Outage(trouble(rng)));
        if variant.twist == Twist::Failover {
            add(rng, &[2, 6, 20], |_| Action::Failover);
        }
        if rng.random_bool(0.4) {
            actions.extend(ambush(rng));
        }
        #[rustfmt::skip]
        let faults = [
            Fails, Vanishes, ArrivesLate, FailsThenArrives, ArrivesTwice, Resent,
            ReplyLost, ReplyFails, ReplyLate, StoreIsFull,
        ];
        let races_commits = variant.handler != Handler::Plain && rng.random_bool(0.3);
        let mut plan = Self {
            variant,
            policy: pick(rng, &[OnAbandoned::Refuse, OnAbandoned::Rerun]),
            wait_for: (0..processes)
                .map(|_| pick(rng, &[0, 0, 700, 3_000]))
                .collect(),
            fault_rate: pick(rng, &[0.0, 0.1, 0.3, 0.6]),
            faults: faults.into_iter().filter(|_| rng.random()).collect(),
            starves_renewals: races_commits || rng.random_bool(0.15),
            races_commits,
            conflicts_have_times: rng.random_bool(0.7),
            actions,
        };
        if races_commits {
            plan.commit_as_leases_lapse(rng);
        }
        if variant.handler == Handler::Checkout {
            plan.check_out(rng);
        }
        match variant.twist {
            Twist::Overload => plan.flood(rng),
            Twist::Operators => plan.send_operators(rng),
            _ => {}
        }
        plan.actions.sort_by_key(|(at, ..)| *at);
        plan
    }

    fn commit_as_leases_lapse(&mut self, rng: &mut Rng) {
        self.policy = pick(rng, &[self.policy, OnAbandoned::Rerun]);
        for (.., action) in &mut self.actions {
            if let Action::Send(call) = action
                && rng.random_bool(0.8)
            {
                call.work = rng.random_range(LOCK_TIMEOUT - 300..LOCK_TIMEOUT + 700);
                call.ending = Ending::Responds;
            }
        }
    }

    /// Keeps the plan's requests, and adds three times what the store can take in their time.
    fn flood(&mut self, rng: &mut Rng) {
        static KEYS: LazyLock<Vec<String>> = LazyLock::new(|| {
            (0..STORM / SERVICE_TIME * 3 / 2)
                .map(|n| format!("f{n}"))
                .collect()
        });
        (self.fault_rate, self.starves_renewals) = (0.0, false);
        self.actions
            .retain(|(.., action)| matches!(action, Action::Send(_)));
        for text in KEYS.iter() {
            let call = Call::plain(Key { user: "cy", text }, "x");
            let process = rng.random_range(0..self.wait_for.len());
            self.actions
                .push((rng.random_range(0..STORM), process, Action::Send(call)));
        }
    }
}

/// Strikes a process just after a request reaches it, and retries elsewhere as the lease lapses.
/// Chance alone seldom lines these up.
fn ambush(rng: &mut Rng) -> [(Millis, usize, Action); 3] {
    let call = Call::new(rng);
    let first = Call {
        work: rng.random_range(200..1_500),
        ..call
    };
    let retry = Call {
        key: call.key,
        body: call.body,
        client: Client::RetriesAtOnce,
        ..Call::new(rng)
    };
    let span = rng.random_range(LOCK_TIMEOUT..5_000);
    let strike = pick(
        rng,
        &[Action::Crash, Action::Pause(span), Action::Outage(span)],
    );
    let struck_at = rng.random_range(0..600);
    let retried_at = struck_at + LOCK_TIMEOUT + rng.random_range(0..1_000);
    [
        (0, 0, Action::Send(first)),
        (struck_at, 0, strike),
        (retried_at, 1, Action::Send(retry)),
    ]
}

impl Call {
    fn new(rng: &mut Rng) -> Self {
        let (user, text) = match rng.random_range(0..10) {
            0..6 => ("ann", "k1"),
            6..8 => ("bob", "k1"),
            _ => ("ann", "k2"),
        };
        let client = match rng.random_range(0..10) {
            0..4 => Client::Patient,
            4..6 => Client::RetriesAtOnce,
            6..9 => Client::HangsUpAfter(span(rng)),
            _ => Client::ReadsAfter(trouble(rng)),
        };
        let ending = match rng.random_range(0..20) {
            0..6 => Ending::Responds,
            6..10 => Ending::Streams(rng.random_range(0..800)),
            10..15 => Ending::Releases,
            15 => Ending::Errs,
            16 => Ending::Panics,
            17 => Ending::BreaksOff,
            18 => Ending::Oversized,
            _ => Ending::Hangs,
        };
        Self {
            key: Key { user, text },
            body: pick(rng, &["x", "x", "x", "x", "x", "y"]),
            client,
            work: span(rng),
            ending,
            script: None,
        }
    }

    /// Whether its handler can reach `max_run_time` without being paused. That counts from when the
    /// claim was sent, so `wait_in_store`, how long that claim queued in the store, is part of it.
    pub(crate) fn may_overrun(&self, wait_in_store: Millis) -> bool {
        match self.ending {
            Ending::Streams(gap) => {
                let claim = STORE_TIMEOUT + wait_in_store;
                claim + self.work + (CHUNKS as Millis + 1) * gap >= MAX_RUN_TIME
            }
            ending => ending == Ending::Hangs,
        }
    }

    /// A request that meets no trouble of its own.
    pub(crate) fn plain(key: Key, body: &'static str) -> Self {
        Self {
            key,
            body,
            client: Client::Patient,
            work: 0,
            ending: Ending::Responds,
            script: None,
        }
    }
}

pub(crate) fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    *choices.choose(rng).unwrap()
}

/// From no time at all to well over a lease.
fn span(rng: &mut Rng) -> Millis {
    let most = pick(rng, &[0, 100, 1_000, 5_000]);
    rng.random_range(0..=most)
}

/// Long enough to outlast a store timeout, and often a lease.
pub(crate) fn trouble(rng: &mut Rng) -> Millis {
    rng.random_range(100..5_000)
}
