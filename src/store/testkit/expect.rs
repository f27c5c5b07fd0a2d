//! The terms that rules are written in: a call together with the answer that it must get.

use std::{fmt::Debug, time::Duration};

use bytes::Bytes;
use tokio::time::{Instant, sleep, sleep_until};

use super::kit::{Kit, RESPONSE, Verdict, fingerprint, other_fingerprint, step};
use crate::store::{Claim, ClaimOutcome, Ownership, Record, StepEntry, Store};

/// How far the store's clock may round or drift from ours.
pub(super) const SLACK: Duration = Duration::from_millis(300);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub(super) fn running(attempt: u32) -> Record {
    Record::running(fingerprint(), attempt)
}

pub(super) fn abandoned(attempt: u32) -> Record {
    Record::abandoned(fingerprint(), attempt)
}

pub(super) fn completed(attempt: u32) -> Record {
    Record::completed(fingerprint(), attempt, RESPONSE)
}

pub(super) fn same<T: Debug + PartialEq>(got: T, expected: T) -> Verdict {
    ensure(
        got == expected,
        format!("expected {expected:?}, but got {got:?}"),
    )
}

/// A store may give a record's steps in any order.
pub(super) fn same_steps(got: Option<&[StepEntry]>, expected: Option<&[StepEntry]>) -> Verdict {
    let (Some(got), Some(expected)) = (got, expected) else {
        return same(got, expected);
    };
    if let Some(missing) = expected.iter().find(|step| !got.contains(step)) {
        return Err(format!("{missing:?} is missing or changed in {got:?}"));
    }
    let fault = format!("expected only {expected:?}, but got {got:?}");
    ensure(got.len() == expected.len(), fault)
}

pub(super) fn ensure(holds: bool, fault: impl Into<String>) -> Verdict {
    if holds { Ok(()) } else { Err(fault.into()) }
}

/// A write took effect at some moment between these two, however slow the machine is.
#[derive(Clone, Copy)]
pub(super) struct Written {
    sent: Instant,
    answered: Instant,
}

impl Written {
    pub(super) async fn by(write: impl Future<Output = Verdict>) -> Verdict<Self> {
        let sent = Instant::now();
        write.await?;
        let answered = Instant::now();
        Ok(Self { sent, answered })
    }

    /// Whether `duration` from the write has certainly not passed yet.
    pub(super) fn is_within(self, duration: Duration) -> bool {
        self.sent.elapsed() + SLACK < duration
    }

    /// Waits until `duration` from the write has certainly passed.
    pub(super) async fn outlive(self, duration: Duration) {
        sleep_until(self.answered + duration + SLACK).await;
    }
}

impl<S: Store + ?Sized> Kit<S> {
    pub(super) async fn acquires(&self, claim: &Claim, attempt: u32) -> Verdict {
        same(self.claim(claim).await?, ClaimOutcome::acquired(attempt))
    }

    /// Acquires the key for `claim`, and hands the claim back.
    pub(super) async fn acquired(&self, claim: Claim, attempt: u32) -> Verdict<Claim> {
        self.acquires(&claim, attempt).await.map(|()| claim)
    }

    pub(super) async fn finds(&self, claim: &Claim, record: Record) -> Verdict {
        same(self.claim(claim).await?, ClaimOutcome::held(record))
    }

    pub(super) async fn is_settled(&self, claim: &Claim) -> Verdict {
        same(self.claim(claim).await?, ClaimOutcome::settled())
    }

    /// Looks at the record through the claim of a new owner.
    pub(super) async fn holds(&self, record: Record) -> Verdict {
        self.finds(&self.owner(), record).await
    }

    /// Proves that the key has no record, by acquiring it for another request.
    pub(super) async fn is_new(&self) -> Verdict {
        (self.acquires(&self.owner_with(other_fingerprint()), 1)).await
    }

    pub(super) async fn renews(&self, claim: &Claim) -> Verdict {
        same(self.renew(claim).await?, Ownership::Held)
    }

    pub(super) async fn cannot_renew(&self, claim: &Claim) -> Verdict {
        same(self.renew(claim).await?, Ownership::Lost)
    }

    pub(super) async fn completes(&self, claim: &Claim) -> Verdict {
        same(self.complete(claim, RESPONSE).await?, Ownership::Held)
    }

    pub(super) async fn cannot_complete(&self, claim: &Claim) -> Verdict {
        let response = Bytes::from_static(b"a response that must not be stored");
        same(self.complete(claim, response).await?, Ownership::Lost)
    }

    /// Acquires the key for a resumable claim, which must be given exactly these steps.
    pub(super) async fn resumes(
        &self,
        claim: &Claim,
        attempt: u32,
        steps: &[StepEntry],
    ) -> Verdict {
        match self.claim(claim).await? {
            ClaimOutcome::Acquired {
                attempt: number,
                steps: Some(got),
            } if number == attempt => same_steps(Some(&got), Some(steps)),
            other => same(other, ClaimOutcome::resumable(attempt, steps.to_vec())),
        }
    }

    /// Gives a new key a resumable record with these steps and a lapsed lease, and returns its owner.
    pub(super) async fn interrupted(&self, steps: &[StepEntry]) -> Verdict<Claim> {
        let first = self.lapsing_resumer();
        self.resumes(&first, 1, &[]).await?;
        for step in steps {
            self.records(&first, step).await?;
        }
        Ok(first)
    }

    /// Proves that the key has no record and no steps, also none that only a takeover would find.
    pub(super) async fn starts_without_steps(&self) -> Verdict {
        let steps = [step("new")];
        self.interrupted(&steps).await?;
        self.resumes(&self.resumer(), 2, &steps).await
    }

    pub(super) async fn records(&self, claim: &Claim, step: &StepEntry) -> Verdict {
        same(self.record_step(claim, step).await?, Ownership::Held)
    }

    pub(super) async fn cannot_record(&self, claim: &Claim, step: &StepEntry) -> Verdict {
        same(self.record_step(claim, step).await?, Ownership::Lost)
    }

    pub(super) async fn suspends(&self, claim: &Claim) -> Verdict {
        same(self.suspend(claim).await?, None)
    }

    /// Polls until the key stops holding a record that is `still` as expected, which must happen
    /// `duration` after the write. Delays can leave that unproven, but cannot fail it.
    pub(super) async fn lasts(
        &self,
        written: Written,
        duration: Duration,
        still: impl Fn(&Record) -> bool,
    ) -> Verdict {
        loop {
            let age = written.answered.elapsed();
            match self.claim(&self.owner()).await? {
                ClaimOutcome::Held(record) if still(&record) => ensure(
                    age < duration + SLACK,
                    format!("it should end after {duration:?}, but was still so after {age:?}"),
                )?,
                _ => {
                    let age = written.sent.elapsed();
                    return ensure(
                        !written.is_within(duration),
                        format!("it should last {duration:?}, but had ended after {age:?}"),
                    );
                }
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}
