//! What a seed decides about each checkout: where it dawdles, and where it is interrupted and how.

use rand::RngExt;

use crate::plan::{Action, Call, Client, Ending, LOCK_TIMEOUT, Millis, Plan, Rng, pick, trouble};

/// A place in the handler.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Point {
    BeforeOrder,
    BeforeFence,
    BeforeCommit,
    AfterCommit,
    BeforeCharge,
    BeforeProvider,
    AfterProvider,
    BeforeReceipt,
    BeforeMail,
    AfterMail,
    AtEnd,
}

#[rustfmt::skip]
const POINTS: [Point; 11] = {
    use Point::*;
    [
        BeforeOrder, BeforeFence, BeforeCommit, AfterCommit, BeforeCharge, BeforeProvider,
        AfterProvider, BeforeReceipt, BeforeMail, AfterMail, AtEnd,
    ]
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mishap {
    Errs,
    Panics,
    /// With 502, or with 429, which would release an ordinary key.
    Answers(u16),
    Hangs,
    Crashes,
    Freezes(Millis),
}

/// What the handler makes of a `StepError`.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum OnStepError {
    #[default]
    Errs,
    Answers503,
    /// It claims success, which the layer must neither send nor store.
    Lies,
}

/// The default meets no trouble of its own.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Script {
    pauses: [Millis; POINTS.len()],
    pub(crate) mishap: Option<(Point, Mishap)>,
    pub(crate) on_step_error: OnStepError,
}

impl Script {
    fn new(rng: &mut Rng) -> Self {
        use OnStepError::{Answers503, Lies};
        let mishap = match rng.random_range(0..12) {
            0..2 => Mishap::Errs,
            2 => Mishap::Panics,
            3..5 => Mishap::Answers(pick(rng, &[502, 429])),
            5 => Mishap::Hangs,
            6..8 => Mishap::Crashes,
            _ => Mishap::Freezes(LOCK_TIMEOUT + trouble(rng)),
        };
        Self {
            pauses: POINTS.map(|_| {
                let most = pick(rng, &[0, 0, 0, 0, 0, 100, 100, 1_500]);
                rng.random_range(0..=most)
            }),
            mishap: rng.random_bool(0.7).then(|| (pick(rng, &POINTS), mishap)),
            on_step_error: pick(rng, &[OnStepError::Errs, Answers503, Lies]),
        }
    }

    pub(crate) fn pause_at(&self, point: Point) -> Millis {
        self.pauses[point as usize]
    }
}

impl Plan {
    /// Makes a checkout of each request. One that stops its process is retried on another, about when
    /// its lease lapses.
    pub(crate) fn check_out(&mut self, rng: &mut Rng) {
        let mut retries = Vec::new();
        for (at, process, action) in &mut self.actions {
            let Action::Send(call) = action else { continue };
            let mut script = Script::new(rng);
            if self.races_commits {
                script.pauses[Point::BeforeFence as usize] = call.work;
            }
            (call.work, call.ending, call.script) = (0, Ending::Responds, Some(script));
            if let Some((_, Mishap::Crashes | Mishap::Freezes(_))) = script.mishap {
                let retry = Call {
                    client: Client::RetriesAtOnce,
                    script: Some(Script::new(rng)),
                    ..*call
                };
                let at = *at + LOCK_TIMEOUT + rng.random_range(500..3_000);
                let elsewhere = (*process + 1) % self.wait_for.len();
                retries.push((at, elsewhere, Action::Send(retry)));
            }
        }
        self.actions.extend(retries);
    }
}
