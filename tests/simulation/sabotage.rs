use crate::flawed::Flaw;

/// A bug put in on purpose, which the simulation should catch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sabotage {
    None,
    Store(Flaw),
    /// Only each owner's first completion is carried, as if the engine did not retry.
    NoCompletionRetry,
    NoReleaseRetry,
    NoRenewal,
    OneScope,
    OneFingerprint,
    /// A transaction commits though its attempt has lost the key.
    NoCommitFence,
    /// The response is stored before its transaction commits.
    StageCompletes,
    /// A step's transaction commits its writes though its statement's check fails.
    NoStepFence,
}
