//! The rules that keep an attempt on the path of those before it.

/// The property test takes each away in turn, and must then fail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Rule {
    /// No step starts after one has failed. A provider that gave no answer may have charged, and a
    /// fallback looks like a sibling in a `join!`.
    StopAfterFailure,
    /// Ends are met in the journal's order, so that a race has the same winner.
    MeetInOrder,
    /// Nothing runs, or answers `Unknown` or overdue, until the journal has been replayed. Otherwise
    /// a renamed step would run again.
    ReplayFirst,
    /// An `Unknown` is recorded as its step's end, so that every later attempt meets it too.
    RecordUnknown,
    /// No response is stored while the record has a step that the attempt never asked for. An early
    /// "sold out" would bury a charge.
    AskForAll,
    /// No step is inside another, since a replay of the outer would never ask for it.
    NoNesting,
    /// A step keeps the provider key that its start names, whatever it is called now.
    KeepKey,
    /// A start whose closure never began is withdrawn, or a `once` step would be unknown for nothing.
    Withdraw,
    /// An overdue attempt goes no further forward, since providers forget keys.
    StopWhenOverdue,
    /// An undo step makes the key overdue for good, so that nothing goes forward after it.
    MarkUndo,
    /// An undo step repeats only while its provider remembers its key.
    LimitUndo,
}

impl Rule {
    pub(super) fn applies(self) -> bool {
        #[cfg(test)]
        if DROPPED.get() == Some(self) {
            return false;
        }
        true
    }
}

#[cfg(test)]
thread_local! {
    pub(super) static DROPPED: std::cell::Cell<Option<Rule>> = const { std::cell::Cell::new(None) };
}
