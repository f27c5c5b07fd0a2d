//! Stores each route's text once, for the records that carry only its tag.

use std::time::Duration;

use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Claim, machine::Operation};

/// A text is written to last this much longer than its record, so the next records need no write.
const PERIOD: Duration = Duration::from_mins(10);

/// Without a router every path is a route of its own. More than this in a period go unnamed.
const MOST_ROUTES: usize = 10_000;

/// What this process has written in the current period.
#[derive(Debug, Default)]
pub(crate) struct RouteNames(Mutex<Written>);

#[derive(Debug, Default)]
struct Written {
    period_ends: Option<Instant>,
    /// Until when the store keeps each text.
    kept_until: HashMap<String, Instant>,
}

impl RouteNames {
    /// The write that is needed, if any, for the route to outlast a lease that starts now.
    pub(super) fn write_for(&self, claim: &Claim) -> Option<Operation> {
        let (route, now) = (claim.route()?, Instant::now());
        let needed = claim.lease() + claim.ttl();
        let mut written = self.0.lock();
        if written.period_ends.is_none_or(|end| now >= end) {
            *written = Written {
                period_ends: Some(now + PERIOD),
                kept_until: HashMap::new(),
            };
        }
        match written.kept_until.get(&route.text) {
            Some(until) if *until >= now + needed => return None,
            None if written.kept_until.len() >= MOST_ROUTES => return None,
            _ => {}
        }
        let life = needed + PERIOD.min(claim.ttl() / 4);
        written.kept_until.insert(route.text.clone(), now + life);
        Some(Operation::WriteText(
            route.tag.storage_key(),
            route.text.clone(),
            life,
        ))
    }

    /// Has the next request on the route write its text again.
    pub(super) fn write_failed(&self, claim: &Claim) {
        if let Some(route) = claim.route() {
            self.0.lock().kept_until.remove(&route.text);
        }
    }
}
