//! What holds when operators erase, resolve and forget keys that are in use.

use super::{Checker, Verdict, contains, is_refusal};
use crate::{
    history::{Answer, Exchange, Intervention, Report},
    operator::Deed,
};

impl<'a> Checker<'a> {
    fn interventions(&self, deed: Deed) -> impl Iterator<Item = &'a Intervention> + use<'a> {
        let all = self.history.interventions.iter();
        all.filter(move |done| done.deed == deed)
    }

    fn answers_for(
        &self,
        done: &'a Intervention,
    ) -> impl Iterator<Item = (usize, &'a Exchange, &'a Answer)> + use<'a> {
        let all = self.history.answers();
        all.filter(|(_, sent, _)| sent.call.key.storage_key() == done.key)
    }

    /// A transaction that commits, before or after, shows that the operator was wrong.
    pub(super) fn only_an_abandoned_key_is_resolved_or_forgotten(&mut self) -> Verdict {
        let history = self.history;
        for done in (self.interventions(Deed::Resolve)).chain(self.interventions(Deed::Forget)) {
            let Intervention { deed, at, .. } = done;
            ensure!(done.had_lapsed, "{deed:?} at {at} met no lapsed lease");
            for &request in &history.commits {
                ensure!(
                    history.record_of(request) != (done.key, done.era),
                    "{deed:?} at {at} overruled the commit of {request}"
                );
            }
            self.seen.push(match deed {
                Deed::Forget => "key forgotten",
                _ => "key resolved",
            });
        }
        Ok(())
    }

    pub(super) fn an_operators_success_took_effect(&mut self) -> Verdict {
        for &Report { key, deed } in &self.history.reports {
            let mut done = self.interventions(deed);
            ensure!(
                done.any(|done| done.key == key.storage_key()),
                "{deed:?} of {key:?} wrote nothing"
            );
        }
        Ok(())
    }

    pub(super) fn a_resolution_is_the_keys_only_replay(&mut self) -> Verdict {
        for done in self.interventions(Deed::Resolve) {
            let is_erased = self.interventions(Deed::Erase).any(|it| it.key == done.key);
            let mut first = None;
            for (request, sent, answer) in self.answers_for(done) {
                let is_right = match answer {
                    Answer::Resolved(operator) => *first.get_or_insert(operator) == operator,
                    Answer::Replay(_) => false,
                    _ => !sent.is_probe || is_erased || is_refusal(answer, "key_reused"),
                };
                ensure!(is_right, "request {request} got {answer:?}");
            }
            ensure!(first.is_some() || is_erased, "nobody got the resolution");
        }
        Ok(())
    }

    pub(super) fn nothing_outlives_an_erasure(&mut self) -> Verdict {
        let history = self.history;
        for done in self.interventions(Deed::Erase) {
            self.seen.push("key erased");
            let mut later = history.acquisitions[done.acquisitions..].iter();
            ensure!(later.all(|it| it.key != done.key), "a claim followed it");
            let row = &history.rows_left[&done.key];
            ensure!(
                row.entries.is_empty() && !contains(&row.head, "author"),
                "the row keeps a response or a step"
            );
            for (request, sent, answer) in self.answers_for(done) {
                let is_right = match answer {
                    _ if sent.is_probe => is_refusal(answer, "response_erased"),
                    Answer::Replay(_) | Answer::Resolved(_) => sent.sent_at < done.at,
                    _ => true,
                };
                ensure!(is_right, "request {request} got {answer:?}");
            }
        }
        Ok(())
    }
}
