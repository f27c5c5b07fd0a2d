use std::time::Duration;

use http::{HeaderName, Method};

use super::backoff::Backoff;
use crate::protocol::{IDEMPOTENCY_KEY, IDEMPOTENCY_REPLAYED};

#[derive(Clone, Debug)]
pub(super) struct Options {
    pub(super) header: HeaderName,
    pub(super) quotes_keys: bool,
    pub(super) replayed_header: HeaderName,
    pub(super) methods: Vec<Method>,
    pub(super) max_attempts: u32,
    pub(super) attempt_timeout: Duration,
    pub(super) total_timeout: Duration,
    pub(super) backoff: Backoff,
    pub(super) max_request_body: usize,
    pub(super) max_response_body: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            header: IDEMPOTENCY_KEY,
            quotes_keys: false,
            replayed_header: IDEMPOTENCY_REPLAYED,
            methods: vec![Method::POST, Method::PUT, Method::PATCH, Method::DELETE],
            // Their pauses are 71 s at least, so a retry follows the lapse of a 30 s lease.
            max_attempts: 20,
            attempt_timeout: Duration::from_secs(30),
            total_timeout: Duration::from_secs(120),
            backoff: Backoff {
                first: Duration::from_millis(200),
                max: Duration::from_secs(10),
            },
            max_request_body: 16 << 20,
            max_response_body: 1 << 20,
        }
    }
}
