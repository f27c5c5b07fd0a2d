//! What holds when records expire within a history.

use tower_idempotency::OnAbandoned;

use super::{Checker, Verdict};
use crate::{
    history::Answer,
    plan::{MAX_RUN_TIME, Millis, SHORT_TTL, STORE_TIMEOUT},
};

/// The history's clock lags a process's by up to one step.
const LAG: Millis = 150;

impl Checker<'_> {
    pub(super) fn no_second_start_while_the_record_lives(&mut self) -> Verdict {
        let history = self.history;
        for run in &history.runs {
            for rival in run.rivals.iter().filter_map(|&rival| history.run(rival)) {
                let (request, first) = (run.request, rival.request);
                // A troubled process can start long after its claim, when the rival has come and gone.
                let is_takeover = self.policy == OnAbandoned::Rerun && run.attempt > 1;
                if is_takeover || self.is_troubled(request) {
                    continue;
                }
                let last_write = match rival.finished_at {
                    _ if self.is_troubled(first) => history.requests[first].sent_at,
                    Some(finished_at) => finished_at,
                    None => rival.started_at + MAX_RUN_TIME,
                };
                ensure!(
                    run.started_at + LAG >= last_write + SHORT_TTL,
                    "request {request} ran within a TTL of {first}"
                );
                self.seen.push("run after an expiry");
            }
        }
        Ok(())
    }

    pub(super) fn no_replay_outlives_its_ttl(&mut self) -> Verdict {
        for (request, sent, answer) in self.history.answers() {
            if let Answer::Replay(replay) = answer
                && !self.is_troubled(replay.author)
                && let Some(finished_at) = self.history.run(replay.author).unwrap().finished_at
            {
                ensure!(
                    sent.sent_at <= finished_at + STORE_TIMEOUT + SHORT_TTL,
                    "request {request} got the expired response to {}",
                    replay.author
                );
            }
        }
        Ok(())
    }

    /// The probes come a lease and a TTL after the last write.
    pub(super) fn an_expired_key_is_new(&mut self) -> Verdict {
        let mut probed = Vec::new();
        for (request, sent, answer) in self.history.answers() {
            if sent.is_probe && !probed.contains(&sent.call.key) {
                probed.push(sent.call.key);
                let is_first = self
                    .history
                    .run(request)
                    .is_some_and(|run| run.attempt == 1);
                ensure!(is_first, "probe {request} got {answer:?}");
            }
        }
        Ok(())
    }
}
