//! What holds when each handler writes in a request transaction.

use tower_idempotency::OnAbandoned;

use super::{Checker, Verdict, is_refusal};
use crate::{app::reply, history::Answer, plan::Ending};

impl Checker<'_> {
    pub(super) fn a_keys_writes_commit_at_most_once(&mut self) -> Verdict {
        let (history, commits) = (self.history, &self.history.commits);
        for (index, &request) in commits.iter().enumerate() {
            let call = history.call(request);
            let same_key = |other: &&usize| history.call(**other).key == call.key;
            let earlier = commits[..index].iter().find(same_key);
            ensure!(earlier.is_none(), "{request} committed after {earlier:?}");
            let succeeded = matches!(call.ending, Ending::Responds | Ending::Streams(_))
                && reply(request, call).status == 201;
            ensure!(succeeded, "request {request} failed and committed");
            if history.run(request).unwrap().attempt > 1 {
                self.seen.push("commit after a takeover");
            }
        }
        Ok(())
    }

    pub(super) fn a_success_means_that_its_writes_committed(&mut self) -> Verdict {
        for (request, _, answer) in self.history.answers() {
            if let Answer::Fresh(reply) | Answer::Replay(reply) = answer {
                let released = self.history.call(reply.author).ending == Ending::Releases;
                let is_success = reply.status == 201 && !released;
                ensure!(
                    self.history.commits.contains(&reply.author) == is_success,
                    "request {request} got {answer:?}"
                );
            }
        }
        Ok(())
    }

    pub(super) fn committed_writes_are_replayed(&mut self) -> Verdict {
        let history = self.history;
        for (request, sent, answer) in history.answers().filter(|(_, sent, _)| sent.is_probe) {
            for &author in history.commits.iter().filter(|&&author| author < request) {
                let call = history.call(author);
                if (call.key, call.body) == (sent.call.key, sent.call.body) {
                    let expected = Answer::Replay(reply(author, call));
                    ensure!(*answer == expected, "probe {request} got {answer:?}");
                }
            }
            let is_unknown = is_refusal(answer, "outcome_unknown");
            ensure!(
                !(is_unknown && self.policy == OnAbandoned::Rerun),
                "probe {request} was left unknown"
            );
        }
        Ok(())
    }
}
