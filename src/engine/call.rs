use tokio::time::Instant;

use super::metrics::Timer;
use crate::{deadline::until, store::StoreError};

/// The kinds of store call, highest rank first: finishing outranks starting.
///
/// A call that has failed once ranks lower, so that the keys on a part of the store that hangs
/// cannot starve the others.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Call {
    Renew,
    Complete,
    Step,
    RenewAgain,
    CompleteAgain,
    Release,
    Claim,
}

impl Call {
    pub(super) const ALL: [Self; 7] = [
        Self::Renew,
        Self::Complete,
        Self::Step,
        Self::RenewAgain,
        Self::CompleteAgain,
        Self::Release,
        Self::Claim,
    ];

    pub(super) fn operation(self) -> &'static str {
        match self {
            Self::Renew | Self::RenewAgain => "renew",
            Self::Complete | Self::CompleteAgain => "complete",
            Self::Release => "release",
            Self::Step => "step",
            Self::Claim => "claim",
        }
    }
}

/// Makes one store call, timed and bounded.
pub(super) async fn store_call<T>(
    kind: Call,
    deadline: impl FnMut() -> Instant,
    call: impl Future<Output = Result<T, StoreError>> + Unpin,
) -> Result<T, StoreError> {
    let timer = Timer::start();
    let silent = || Err(StoreError::unavailable("no answer in `store_timeout`"));
    let result = until(deadline, call).await.unwrap_or_else(silent);
    timer.stop(kind.operation(), result.as_ref().err());
    result
}
