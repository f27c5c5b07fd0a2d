//! Tells the operator that a long walk of the store is getting on.

use std::time::{Duration, Instant};

use tower_idempotency::store::{Cursor, StorageKey};

use crate::output;

const FIRST_NOTE: Duration = Duration::from_secs(1);
const BETWEEN_NOTES: Duration = Duration::from_secs(3);

pub(crate) struct Progress {
    started: Instant,
    next_note: Duration,
    /// How to avoid a walk of the whole store, if this is one. It is said once.
    advice: Option<&'static str>,
}

impl Progress {
    pub(crate) fn new(advice: Option<&'static str>) -> Self {
        Self {
            started: Instant::now(),
            next_note: FIRST_NOTE,
            advice,
        }
    }

    pub(crate) fn reached(&mut self, cursor: &Cursor, found: usize) {
        let elapsed = self.started.elapsed();
        if elapsed < self.next_note {
            return;
        }
        self.next_note = elapsed + BETWEEN_NOTES;
        if let Some(advice) = self.advice.take() {
            output::note(format_args!("this walks the whole store; {advice}"));
        }
        // The SQL stores walk in the order of storage keys, which are evenly spread.
        let part = StorageKey::from_hex(cursor.as_str())
            .map(|key| format!(", {}% walked", u32::from(key.as_bytes()[0]) * 100 / 256));
        let (seconds, part) = (elapsed.as_secs(), part.unwrap_or_default());
        output::note(format_args!("{found} found in {seconds} s{part}"));
    }
}
