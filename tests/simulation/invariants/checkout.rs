//! What holds when each handler is a resumable checkout.

use super::{Checker, Verdict, contains, is_refusal};
use crate::{
    checkout::shop::{Payment, confirmation},
    history::{Answer, Reply},
    plan::Key,
};

/// The reply, if the answer is a success.
fn success(answer: &Answer) -> Option<&Reply> {
    match answer {
        Answer::Fresh(reply) | Answer::Replay(reply) if reply.status == 201 => Some(reply),
        _ => None,
    }
}

impl Checker<'_> {
    fn key(&self, request: usize) -> Key {
        self.history.call(request).key
    }

    /// Each of the requests must be the only one for its key, until that is forgotten.
    fn one_for_each_key(&self, requests: &[usize], effect: &str) -> Verdict {
        for (index, &request) in requests.iter().enumerate() {
            let record = self.history.record_of(request);
            let same_key = |other: &&usize| self.history.record_of(**other) == record;
            let earlier = requests[..index].iter().find(same_key);
            ensure!(earlier.is_none(), "{request} {effect} after {earlier:?}");
        }
        Ok(())
    }

    pub(super) fn no_duplicate_order(&mut self) -> Verdict {
        self.one_for_each_key(&self.history.shop.orders, "ordered")
    }

    pub(super) fn no_duplicate_charge(&mut self) -> Verdict {
        let charges = self.history.shop.payments.iter().filter(|it| it.is_charge);
        let requests: Vec<_> = charges.map(|charge| charge.request).collect();
        self.one_for_each_key(&requests, "charged")
    }

    pub(super) fn at_most_one_receipt(&mut self) -> Verdict {
        self.one_for_each_key(&self.history.shop.receipts, "mailed")
    }

    pub(super) fn no_charge_without_an_order(&mut self) -> Verdict {
        let history = self.history;
        for &Payment { request, order, .. } in &history.shop.payments {
            let [payer, orderer] = [request, order].map(|it| history.call(it));
            ensure!(
                history.shop.orders.contains(&order)
                    && (payer.key, payer.body) == (orderer.key, orderer.body),
                "request {request} paid for order {order}"
            );
        }
        Ok(())
    }

    pub(super) fn one_charge_key_with_unchanged_parameters(&mut self) -> Verdict {
        let payments = &self.history.shop.payments;
        for (index, later) in payments.iter().enumerate() {
            for earlier in &payments[..index] {
                let is_retry = self.key(earlier.request) == self.key(later.request);
                ensure!(
                    is_retry == (earlier.provider_key == later.provider_key)
                        && is_retry == (earlier.order == later.order),
                    "requests {} and {} called the provider",
                    earlier.request,
                    later.request
                );
                if is_retry {
                    self.seen.push("charge repeated under its key");
                }
            }
        }
        Ok(())
    }

    pub(super) fn no_recorded_step_starts_again(&mut self) -> Verdict {
        let history = self.history;
        for run in &history.runs {
            let claim = history.claim(run);
            let started = history.shop.started.iter();
            for (request, step) in started.filter(|(request, _)| *request == run.request) {
                // An entry's name follows its length, and that of an end starts with `E`.
                let end = format!("{}E{step}", char::from(step.len() as u8 + 1));
                let is_recorded = claim.recorded.iter().any(|entry| contains(entry, &end));
                ensure!(!is_recorded, "request {request} started {step} again");
            }
            self.seen.extend(match claim.recorded.len() {
                0 => (run.attempt > 1).then_some("resumed before the order"),
                1 => Some("resumed after the order"),
                2 => Some("resumed inside the charge"),
                3 => Some("resumed after the charge"),
                4 => Some("resumed inside the receipt"),
                _ => Some("resumed after the receipt"),
            });
        }
        Ok(())
    }

    pub(super) fn no_step_is_recorded_twice(&mut self) -> Verdict {
        for row in self.history.rows_left.values() {
            for (index, entry) in row.entries.iter().enumerate() {
                ensure!(
                    !row.entries[..index].contains(entry),
                    "entry {index} is a copy"
                );
            }
        }
        Ok(())
    }

    pub(super) fn no_outcome_is_unknown(&mut self) -> Verdict {
        for (request, _, answer) in self.history.answers() {
            if let Answer::Refused(code) = answer {
                ensure!(
                    ["request_in_progress", "key_reused", "store_unavailable"].contains(&&**code),
                    "request {request} got {code}"
                );
            }
        }
        Ok(())
    }

    pub(super) fn every_success_agrees_with_the_effects(&mut self) -> Verdict {
        let (history, shop) = (self.history, &self.history.shop);
        let mut bodies: Vec<(Key, &String)> = Vec::new();
        for (request, sent, answer) in history.answers() {
            let Some(Reply { body, .. }) = success(answer) else {
                ensure!(
                    !matches!(answer, Answer::Replay(_)),
                    "request {request} got {answer:?}"
                );
                continue;
            };
            let key = sent.call.key;
            let has_receipt = shop.receipts.iter().any(|&it| self.key(it) == key);
            let agrees = shop.payments.iter().enumerate().any(|(id, payment)| {
                let payer = history.call(payment.request);
                let says = |is_mailed| *body == confirmation(payment.order, id, is_mailed);
                payment.is_charge
                    && (payer.key, payer.body) == (key, sent.call.body)
                    && (says(false) || says(true) && has_receipt)
            });
            ensure!(agrees, "request {request} got `{body}`");
            let other = bodies.iter().find(|seen| seen.0 == key && seen.1 != body);
            ensure!(
                other.is_none(),
                "request {request} got `{body}` after {other:?}"
            );
            bodies.push((key, body));
        }
        Ok(())
    }

    /// A key belongs to one body, so the probe with another gets 422.
    pub(super) fn a_retry_finishes_once_faults_end(&mut self) -> Verdict {
        let probes = || self.history.answers().filter(|(_, sent, _)| sent.is_probe);
        for (request, sent, answer) in probes() {
            let mut siblings = probes().filter(|(_, other, _)| other.call.key == sent.call.key);
            let belongs_to_another = is_refusal(answer, "key_reused")
                && siblings.any(|(.., answer)| success(answer).is_some());
            ensure!(
                success(answer).is_some() || belongs_to_another,
                "probe {request} got {answer:?}"
            );
        }
        Ok(())
    }
}
