//! Waits for the work in progress, and says what that is.

use std::{fmt, pin::pin, time::Duration};

use futures_util::FutureExt;
use tokio::time::timeout;

use super::{keys::Stage, state::Engine};
use crate::{record::CENTURY, store::ScopedKey};

/// How often a drain logs what it is waiting for.
const REMINDER: Duration = Duration::from_secs(5);

/// How many keys of each kind are printed.
const KEYS_SHOWN: usize = 10;

/// What a [drain that timed out](crate::IdempotencyLayer::drain_within) leaves behind.
///
/// If the process ends now, each of these keys is abandoned, unless its write lands yet. It prints the
/// counts and the first keys of each kind, and no user's id; that is a key's `caller().value()`.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
pub struct Unfinished {
    /// The keyed requests or jobs in progress, also those that are still waiting for their key.
    pub in_flight: usize,
    /// Keys whose handler is running, so that nobody knows their outcome.
    pub running: Vec<ScopedKey>,
    /// Keys whose handler has ended, and whose response the store has yet to take. Their work has
    /// happened, so [resolve](crate::resolve) them and do not forget them.
    pub unstored: Vec<ScopedKey>,
    /// Keys that were about to be released or suspended, so that a retry would run.
    pub unreleased: Vec<ScopedKey>,
}

impl Engine {
    pub(crate) async fn drain(&self) {
        let mut drained = pin!(self.shared.activity.drain());
        if drained.as_mut().now_or_never().is_some() {
            return;
        }
        tracing::info!("draining: {}", self.unfinished().contents());
        while timeout(REMINDER, &mut drained).await.is_err() {
            tracing::warn!("still draining: {}", self.unfinished().contents());
        }
    }

    pub(crate) async fn until_draining(&self) {
        self.shared.activity.until_draining().await;
    }

    pub(crate) async fn drain_within(&self, limit: Duration) -> Result<(), Unfinished> {
        (timeout(limit.min(CENTURY), self.drain()).await).map_err(|_| self.unfinished())
    }

    fn unfinished(&self) -> Unfinished {
        let mut unfinished = Unfinished {
            in_flight: self.shared.activity.requests(),
            running: Vec::new(),
            unstored: Vec::new(),
            unreleased: Vec::new(),
        };
        for slot in self.shared.keys.all() {
            for lease in &slot.state.lock().leases {
                let keys = match lease.stage {
                    Stage::Working => &mut unfinished.running,
                    Stage::Completing => &mut unfinished.unstored,
                    Stage::Releasing => &mut unfinished.unreleased,
                };
                keys.push(lease.claim.key().clone());
            }
        }
        unfinished
    }
}

impl Unfinished {
    fn contents(&self) -> String {
        let kinds = [
            ("running", &self.running),
            ("with a response that is not stored", &self.unstored),
            ("not released", &self.unreleased),
        ];
        let mut text = format!("{} in flight", self.in_flight);
        for (kind, keys) in kinds.into_iter().filter(|(_, keys)| !keys.is_empty()) {
            let shown = Vec::from_iter(keys.iter().take(KEYS_SHOWN).map(ScopedKey::key));
            let more = if keys.len() > KEYS_SHOWN {
                " and more"
            } else {
                ""
            };
            text += &format!("; {} {kind}: {shown:?}{more}", keys.len());
        }
        text
    }
}

impl fmt::Display for Unfinished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the drain timed out: {}", self.contents())
    }
}

// `?` in `main` prints this form, so it is the readable one.
impl fmt::Debug for Unfinished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Unfinished({self})")
    }
}
