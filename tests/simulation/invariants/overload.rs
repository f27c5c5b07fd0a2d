//! What holds when requests come faster than the store can take them, and nothing else goes wrong.

use super::{Checker, Verdict, is_refusal};

impl Checker<'_> {
    pub(super) fn no_lease_is_lost_to_load(&mut self) -> Verdict {
        let history = self.history;
        for (request, sent, answer) in history.answers() {
            let mut holders = history.holders(sent.call.key);
            let overran = holders.any(|run| history.may_overrun(run.request));
            let was_lost = is_refusal(answer, "outcome_unknown")
                || history.run(request).is_some_and(|run| run.attempt > 1);
            ensure!(
                overran || !was_lost,
                "request {request} found a lapsed lease"
            );
            if is_refusal(answer, "overloaded") {
                self.seen.push("503 overloaded");
            }
        }
        Ok(())
    }

    pub(super) fn no_call_waits_in_the_store_past_its_deadline(&mut self) -> Verdict {
        let longest = self.history.longest_wait_in_store;
        ensure!(
            longest < crate::plan::PATIENT_STORE_TIMEOUT,
            "one waited {longest} ms"
        );
        Ok(())
    }
}
