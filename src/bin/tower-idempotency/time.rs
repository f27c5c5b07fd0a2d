use std::{fmt, time::SystemTime};

use jiff::{SignedDuration, Timestamp};
use serde::{Serialize, Serializer};

/// Displays as RFC 3339, in UTC, to the second.
#[derive(Clone, Copy)]
pub(crate) struct Time(pub(crate) SystemTime);

impl Time {
    /// A time, a day's start in UTC, or how long ago.
    pub(crate) fn parse(text: &str) -> Result<Self, &'static str> {
        let ago = || {
            let ago = text.parse::<SignedDuration>().ok()?;
            Timestamp::now().checked_sub(ago.abs()).ok()
        };
        let time = text
            .parse::<Timestamp>()
            .or_else(|_| format!("{text}T00:00:00Z").parse());
        (time
            .ok()
            .or_else(ago)
            .and_then(|time| time.try_into().ok().map(Self)))
        .ok_or("write a time as 2026-03-01T12:00:00Z, as 2026-03-01, or as how long ago: 90m, 48h")
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Timestamp::try_from(self.0) {
            Ok(time) => write!(f, "{time:.0}"),
            Err(_) => f.write_str("out-of-range"),
        }
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
