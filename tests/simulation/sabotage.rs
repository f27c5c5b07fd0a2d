/// A bug put in on purpose, which the simulation should catch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sabotage {
    None,

    /// A write that expects a version is made at any.
    IgnoresVersion,
    /// A write that expects no row is made over one whose lease has ended.
    IgnoresAbandonedRows,
    /// Versions count from zero in each record, and so repeat.
    ReusesVersions,
    IgnoresEntriesSeen,
    /// A write that leaves the row no holder removes its entries.
    DropsEntries,
    NeverClears,
    DeletesFreeRows,
    /// A resent write that finds its first copy is acknowledged, and waits for no replica.
    AcknowledgesItsOwnCopy,
    LeaseNeverLapses,
    RenewalKeepsExpiry,
    ConflictExtendsExpiry,
    NoExpiry,

    FenceIgnoresHolder,
    /// No write waits for a transaction that has passed the fence.
    FenceTakesNoLock,
    /// An entry is added before its transaction commits.
    FenceCommitsAtOnce,

    /// After a completion has met a fault the next is not carried, as if the engine did not retry.
    NoCompletionRetry,
    NoReleaseRetry,
    NoRenewal,
    OneScope,
    OneFingerprint,
}
