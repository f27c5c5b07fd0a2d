//! Times as stores keep them.

use std::time::{Duration, SystemTime};

/// Microseconds since the Unix epoch.
pub(crate) type Micros = i64;

/// In the year 9987, which every calendar library can print.
const LATEST: Micros = 253_000_000_000_000_000;

pub(crate) fn to_micros(time: SystemTime) -> Micros {
    let since_epoch = time.duration_since(SystemTime::UNIX_EPOCH);
    since_epoch.unwrap_or_default().as_micros() as Micros
}

/// A damaged time is brought into range, so that nothing can overflow with it.
pub(crate) fn to_time(time: Micros) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_micros(time.clamp(0, LATEST).unsigned_abs())
}
