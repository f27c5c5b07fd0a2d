use std::{sync::Arc, time::Duration};

use http::{HeaderName, Method};
use tower::Layer;

use super::{IdempotentRetryService, backoff::Backoff, options::Options};

/// Gives an outgoing request a key, and retries it with that key until the answer is final.
///
/// It retries transport errors, attempts that time out, responses that break off, 408, 409, 429, 5xx and
/// `request_unreadable`. It never retries a replay, or the codes `outcome_unknown`, `handler_failed`,
/// `response_not_stored` and `response_erased`. Otherwise `Stripe-Should-Retry` or the code in
/// `Idempotency-Error` outranks the status. A refusal that says nothing of an earlier attempt becomes
/// [an error](super::ErrorKind::OutcomeUnknown).
///
/// The inner service is any HTTP client whose request body can be made from `Bytes`, and that follows
/// no redirects. See the [module](super) for an example.
#[derive(Clone, Debug)]
#[must_use]
pub struct IdempotentRetryLayer {
    options: Options,
}

impl IdempotentRetryLayer {
    /// A layer with the default options.
    pub fn new() -> Self {
        Self {
            options: Options::default(),
        }
    }

    /// The request header that carries the key. The default is `idempotency-key`.
    pub fn header(mut self, name: HeaderName) -> Self {
        self.options.header = name;
        self
    }

    /// Whether to send every key in double quotes, as the IETF draft asks. By default a key goes as it
    /// was given, and one that the layer makes is bare.
    ///
    /// This crate's server takes both spellings for one key. Another may not, so do not change this
    /// while calls are waiting to be sent again.
    pub fn quote_keys(mut self, quote: bool) -> Self {
        self.options.quotes_keys = quote;
        self
    }

    /// The response header that marks a replay with `true`. The default is
    /// `idempotency-replayed`. Stripe's `idempotent-replayed` always counts too.
    pub fn replayed_header(mut self, name: HeaderName) -> Self {
        self.options.replayed_header = name;
        self
    }

    /// The methods that get a key when the caller set none. The default is POST, PUT, PATCH and
    /// DELETE.
    ///
    /// A request with no key is retried only if HTTP defines its method as idempotent, as it does
    /// GET. Any other is sent once, with its body unbuffered.
    pub fn methods(mut self, methods: impl IntoIterator<Item = Method>) -> Self {
        self.options.methods = methods.into_iter().collect();
        self
    }

    /// How many attempts a call makes at most, the first included. The default is 20, whose pauses
    /// outlast two of the server's default leases.
    ///
    /// # Panics
    ///
    /// If `attempts` is zero.
    #[track_caller]
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        assert!(attempts > 0, "max_attempts must be at least 1");
        self.options.max_attempts = attempts;
        self
    }

    /// How long one attempt may take, with the part of the response that is
    /// [buffered](Self::max_response_body). The default is 30 seconds.
    ///
    /// # Panics
    ///
    /// If `timeout` is zero.
    #[track_caller]
    pub fn attempt_timeout(mut self, timeout: Duration) -> Self {
        assert!(!timeout.is_zero(), "attempt_timeout must not be zero");
        self.options.attempt_timeout = timeout;
        self
    }

    /// How long a call may take, with all its attempts and pauses. The default is 2 minutes.
    ///
    /// When the next pause would outlast it, the call ends at once with the last response or
    /// error. Keep it well below the server's TTL, after which the key is new again.
    ///
    /// # Panics
    ///
    /// If `timeout` is zero.
    #[track_caller]
    pub fn total_timeout(mut self, timeout: Duration) -> Self {
        assert!(!timeout.is_zero(), "total_timeout must not be zero");
        self.options.total_timeout = timeout;
        self
    }

    /// The pause between attempts starts at `first` and doubles up to `max`; jitter takes off up
    /// to half. The defaults are 200 milliseconds and 10 seconds. A longer `Retry-After` wins.
    ///
    /// # Panics
    ///
    /// If `first` is longer than `max`.
    #[track_caller]
    pub fn backoff(mut self, first: Duration, max: Duration) -> Self {
        assert!(first <= max, "the first pause must not be over the maximum");
        self.options.backoff = Backoff { first, max };
        self
    }

    /// The largest request body that is kept for retries, in bytes. The default is 16 MiB.
    ///
    /// A larger one is refused before anything is sent.
    pub fn max_request_body(mut self, bytes: usize) -> Self {
        self.options.max_request_body = bytes;
        self
    }

    /// How much of a response is read before the caller gets it, so that a response that breaks
    /// off is retried. The default is 1 MiB. The rest of a larger one streams to the caller.
    ///
    /// Zero hands over streamed responses at once. So does any limit for server-sent events and NDJSON, and
    /// for a response of unknown length to a request with no key.
    pub fn max_response_body(mut self, bytes: usize) -> Self {
        self.options.max_response_body = bytes;
        self
    }
}

impl Default for IdempotentRetryLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl<S> Layer<S> for IdempotentRetryLayer {
    type Service = IdempotentRetryService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        IdempotentRetryService::new(inner, Arc::new(self.options.clone()))
    }
}
