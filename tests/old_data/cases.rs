//! The keys in the fixtures: what was done with each, and what its retry must get.
//!
//! A step's result and a response name the attempt that made them, so a repeat shows.

use tower_idempotency::ErrorCode::{
    self, HandlerFailed, OutcomeUnknown, RequestInProgress, ResponseErased, ResponseNotStored,
};

use self::{Ending::*, Event::*, Retry::*, Work::*};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Case {
    pub(crate) key: &'static str,
    pub(crate) work: Work,
    pub(crate) history: &'static [Event],
    pub(crate) retry: Retry,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Work {
    Order,
    /// An order that commits with the request transaction.
    Transfer,
    /// A request with the [`STEPS`].
    Checkout,
    Job,
    /// A job with the [`STEPS`].
    Shipment,
}

/// `reserve` is a `transaction` step on PostgreSQL, and `receipt` and `notify` are `once` steps.
pub(crate) const STEPS: [&str; 5] = ["reserve", "charge", "receipt", "notify", "ship"];

#[derive(Clone, Copy, Debug)]
pub(crate) enum Event {
    /// An attempt, which takes the key over if it must.
    Attempt(Ending),
    /// An attempt that ends inside this step.
    InStep(&'static str, Ending),
    Resolved,
    Erased,
    Forgotten,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Ending {
    Answers,
    AnswersTooMuch,
    /// It releases the key, or suspends one that is resumable.
    Fails,
    Panics,
    /// It runs until its process ends, and its lease then lapses.
    Dies,
    /// The same, with a lease of a century.
    Hangs,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Retry {
    Replays(&'static str),
    Refused(ErrorCode),
    /// As this attempt, and with this answer.
    Runs(u32, &'static str),
}

pub(crate) const RESOLUTION: &str = "checked by an operator";

const NEW_ORDER: Retry = Runs(1, "made in 1");
const ALL_IN_1: &str = "reserve in 1, charge in 1, receipt in 1, notify in 1, ship in 1";
const FROM_CHARGE: &str = "reserve in 1, charge in 2, receipt in 2, notify in 2, ship in 2";
const FROM_NOTIFY: &str = "reserve in 1, charge in 1, receipt in 1, notify unknown, ship in 2";

#[rustfmt::skip]
const SINCE_FORMAT_1: &[Case] = &[
    case("running", Order, &[Attempt(Hangs)], Refused(RequestInProgress)),
    case("abandoned", Order, &[Attempt(Dies)], Refused(OutcomeUnknown)),
    case("taken-over", Order, &[Attempt(Dies), Attempt(Hangs)], Refused(RequestInProgress)),
    case("abandoned-twice", Order, &[Attempt(Dies), Attempt(Dies)], Refused(OutcomeUnknown)),
    case("completed", Order, &[Attempt(Answers)], Replays("made in 1")),
    case("completed-by-a-takeover", Order, &[Attempt(Dies), Attempt(Answers)], Replays("made in 2")),
    case("oversized", Order, &[Attempt(AnswersTooMuch)], Refused(ResponseNotStored)),
    case("panicked", Order, &[Attempt(Panics)], Refused(HandlerFailed)),
    case("released", Order, &[Attempt(Fails)], NEW_ORDER),
    case("released-and-abandoned", Order, &[Attempt(Fails), Attempt(Dies)], Refused(OutcomeUnknown)),
    case("released-takeover", Order, &[Attempt(Dies), Attempt(Fails)], Refused(OutcomeUnknown)),
    case("forgotten", Order, &[Attempt(Answers), Forgotten], NEW_ORDER),
    case("forgotten-abandoned", Order, &[Attempt(Dies), Attempt(Fails), Forgotten], NEW_ORDER),
    case("expired-completed", Order, &[Attempt(Answers)], NEW_ORDER),
    case("expired-abandoned", Order, &[Attempt(Dies)], NEW_ORDER),
    case("expired-released", Order, &[Attempt(Fails)], NEW_ORDER),
    case("transfer-committed", Transfer, &[Attempt(Answers)], Replays("made in 1")),
    case("transfer-abandoned", Transfer, &[Attempt(Dies)], Refused(OutcomeUnknown)),
];

#[rustfmt::skip]
const SINCE_FORMAT_2: &[Case] = &[
    case("resolved", Order, &[Attempt(Dies), Resolved], Replays(RESOLUTION)),
    case("erased", Order, &[Attempt(Answers), Erased], Refused(ResponseErased)),
    case("erased-abandoned", Order, &[Attempt(Dies), Erased], Refused(ResponseErased)),

    case("checkout-running", Checkout, &[InStep("ship", Hangs)], Refused(RequestInProgress)),
    case("checkout-suspended", Checkout, &[InStep("notify", Fails)], Runs(2, FROM_NOTIFY)),
    case("checkout-suspended-in-a-run", Checkout, &[InStep("charge", Fails)], Runs(2, FROM_CHARGE)),
    case("checkout-suspended-with-no-step", Checkout, &[InStep("reserve", Fails)],
        Runs(2, "reserve in 2, charge in 2, receipt in 2, notify in 2, ship in 2")),
    case("checkout-suspended-twice", Checkout, &[InStep("charge", Fails), InStep("ship", Fails)],
        Runs(3, "reserve in 1, charge in 2, receipt in 2, notify in 2, ship in 3")),
    case("checkout-died", Checkout, &[InStep("notify", Dies)], Runs(2, FROM_NOTIFY)),
    case("checkout-died-in-a-run", Checkout, &[InStep("charge", Dies)], Runs(2, FROM_CHARGE)),
    case("checkout-completed", Checkout, &[Attempt(Answers)], Replays(ALL_IN_1)),
    case("checkout-resumed", Checkout, &[InStep("notify", Dies), Attempt(Answers)], Replays(FROM_NOTIFY)),
    case("checkout-resolved", Checkout, &[InStep("notify", Fails), Resolved], Replays(RESOLUTION)),
    case("checkout-erased", Checkout, &[InStep("notify", Fails), Erased], Refused(ResponseErased)),
    case("checkout-forgotten", Checkout, &[InStep("notify", Fails), Forgotten], Runs(1, ALL_IN_1)),
    case("expired-checkout-suspended", Checkout, &[InStep("notify", Fails)], Runs(1, ALL_IN_1)),
    case("expired-checkout-completed", Checkout, &[Attempt(Answers)], Runs(1, ALL_IN_1)),

    case("job-done", Job, &[Attempt(Answers)], Replays("made in 1")),
    case("job-running", Job, &[Attempt(Hangs)], Refused(RequestInProgress)),
    case("job-abandoned", Job, &[Attempt(Dies)], Refused(OutcomeUnknown)),
    case("job-failed", Job, &[Attempt(Fails)], NEW_ORDER),
    case("job-panicked", Job, &[Attempt(Panics)], Refused(HandlerFailed)),
    case("job-resolved", Job, &[Attempt(Dies), Resolved], Replays(RESOLUTION)),
    case("job-suspended", Shipment, &[InStep("notify", Fails)], Runs(2, FROM_NOTIFY)),

    case("encrypted-completed", Order, &[Attempt(Answers)], Replays("made in 1")),
    case("encrypted-abandoned", Order, &[Attempt(Dies)], Refused(OutcomeUnknown)),
    case("encrypted-transfer", Transfer, &[Attempt(Answers)], Replays("made in 1")),
    case("encrypted-checkout-suspended", Checkout, &[InStep("notify", Fails)], Runs(2, FROM_NOTIFY)),
    case("encrypted-checkout-completed", Checkout, &[Attempt(Answers)], Replays(ALL_IN_1)),
    case("encrypted-job-done", Job, &[Attempt(Answers)], Replays("made in 1")),
    case("encrypted-job-suspended", Shipment, &[InStep("charge", Dies)], Runs(2, FROM_CHARGE)),
];

/// The cases in a fixture of this format.
pub(crate) fn cases(format: u8, is_postgres: bool) -> Vec<Case> {
    let added = [SINCE_FORMAT_1, SINCE_FORMAT_2].into_iter();
    let cases = added.take(format.into()).flatten().copied();
    Vec::from_iter(cases.filter(|case| is_postgres || case.work != Transfer))
}

const fn case(key: &'static str, work: Work, history: &'static [Event], retry: Retry) -> Case {
    Case {
        key,
        work,
        history,
        retry,
    }
}

impl Case {
    pub(crate) fn is_encrypted(&self) -> bool {
        self.key.starts_with("encrypted-")
    }

    /// Whether it was written with a TTL of a second, and not of a century.
    pub(crate) fn has_expired(&self) -> bool {
        self.key.starts_with("expired-")
    }

    /// What its request gets while the key is new.
    pub(crate) fn first_run(&self) -> Retry {
        if self.is_resumable() {
            Runs(1, ALL_IN_1)
        } else {
            NEW_ORDER
        }
    }

    pub(crate) fn is_job(&self) -> bool {
        matches!(self.work, Job | Shipment)
    }

    pub(crate) fn is_resumable(&self) -> bool {
        matches!(self.work, Checkout | Shipment)
    }
}
