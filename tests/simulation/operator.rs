//! An operator, who erases a key or waits to see it abandoned, and then resolves or forgets it.

use http::Response;
use rand::RngExt;
use tower_idempotency::store::{Bytes, Forget, KeyState, Purpose, StoreAdmin, StoreError, Write};

use crate::{
    app::wait,
    history::Report,
    link::Link,
    plan::{Action, Key, LOCK_TIMEOUT, Millis, Plan, Rng, pick},
};

/// How often the operator looks for an abandoned record before giving up.
const LOOKS: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Deed {
    Erase,
    Resolve,
    Forget,
}

impl Deed {
    pub(crate) const ALL: [Self; 3] = [Self::Erase, Self::Resolve, Self::Forget];

    /// `None` for a write that is not an operator's.
    pub(crate) fn of(write: &Write) -> Option<Self> {
        write.caller.is_none().then_some(match write.purpose {
            Purpose::Free => Self::Forget,
            _ if write.clears => Self::Erase,
            _ => Self::Resolve,
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Errand {
    key: Key,
    deed: Deed,
    /// The time between seeing the record abandoned and acting on that.
    hesitation: Millis,
}

impl Errand {
    pub(crate) fn new(key: Key, deeds: &[Deed], rng: &mut Rng) -> Self {
        Self {
            key,
            deed: pick(rng, deeds),
            hesitation: pick(rng, &[0, 0, 300, 1_500]),
        }
    }

    pub(crate) async fn run(self, link: Link) {
        if let Ok(true) = self.try_on(&link).await {
            let (Self { key, deed, .. }, mut history) = (self, link.log.lock());
            history.note(format_args!("{self:?} succeeds"));
            history.reports.push(Report { key, deed });
        }
    }

    async fn try_on(self, link: &Link) -> Result<bool, StoreError> {
        let key = &self.key.storage_key();
        if self.deed == Deed::Erase {
            return link.erase(key).await;
        }
        for _ in 0..LOOKS {
            let entry = link.get(key).await.ok().flatten();
            let Some(entry) = entry.filter(|it| it.record.state() == KeyState::Abandoned) else {
                wait(100).await;
                continue;
            };
            wait(self.hesitation).await;
            if self.deed == Deed::Forget {
                return link.forget(key, Forget::IfUnchanged(entry.seen())).await;
            }
            let response = Response::builder().header("operator", link.life);
            return tower_idempotency::resolve(link, &entry, response.body(Bytes::new()).unwrap())
                .await;
        }
        Ok(false)
    }
}

impl Plan {
    /// Sends operators after some of the requests: to erase as one ends, or to act as its lease lapses.
    pub(crate) fn send_operators(&mut self, rng: &mut Rng) {
        // An erasure ends a key's story, so some histories have only one kind of deed.
        let only = [pick(rng, &Deed::ALL)];
        let deeds = pick(rng, &[&only[..], &only, &Deed::ALL]);
        let mut errands = Vec::new();
        for &(at, _, action) in &self.actions {
            let Action::Send(call) = action else { continue };
            if rng.random() {
                continue;
            }
            let errand = Errand::new(call.key, deeds, rng);
            let delay = match errand.deed {
                Deed::Erase => call.work + rng.random_range(0..500),
                Deed::Resolve | Deed::Forget => {
                    rng.random_range(LOCK_TIMEOUT / 2..2 * LOCK_TIMEOUT)
                }
            };
            let process = rng.random_range(0..self.wait_for.len());
            errands.push((at + delay, process, Action::Operate(errand)));
        }
        self.actions.extend(errands);
    }
}
