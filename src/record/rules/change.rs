//! What a rule decides, and the write that gives a key its next record.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;

use crate::{
    record::{
        contents::{Record, State, Tries},
        found::{Found, Source},
        layout,
        operation::Outcome,
        step::StepEntry,
    },
    store::{Expiry, Lease, Purpose, Write},
};

/// Long enough to stop a delayed copy of a claim, and short enough that a flood of refused requests
/// does not fill the store.
const FREE_FOR: Duration = Duration::from_mins(10);

#[allow(
    clippy::large_enum_variant,
    reason = "nearly every decision is a write"
)]
pub(in crate::record) enum Decision {
    Answer(Outcome),
    /// Read the key, with its times and entries, and decide again.
    Read,
    /// The outcome stands once the write is acknowledged. After a conflict, decide again.
    Write(Change, Outcome),
}

pub(super) fn refused(record: Option<&Arc<Record>>) -> Decision {
    Decision::Answer(Outcome::Refused(record.cloned()))
}

pub(in crate::record) struct Change {
    /// `None` frees the key.
    record: Option<Arc<Record>>,
    /// It has no head until [`finish`](Self::finish).
    write: Write,
}

impl Change {
    /// Frees a key. Its row stays, under a new version, so that no claim sent earlier can land.
    pub(super) fn free() -> Self {
        let (record, write) = (None, Write::free(FREE_FOR));
        Self { record, write }
    }

    /// A record with no lease, that expires when it would have.
    pub(super) fn to(record: impl Into<Arc<Record>>, purpose: Purpose) -> Self {
        Self {
            record: Some(record.into()),
            write: Write::new(purpose, Bytes::new(), Expiry::Keep),
        }
    }

    /// A record that has ended, and so drops what only an open one needs.
    pub(super) fn ended(record: &Record, state: State) -> Self {
        let mut ended = Arc::new(record.clone());
        let fields = Arc::make_mut(&mut ended);
        (fields.state, fields.previous) = (state, None);
        (fields.ttl, fields.last_step) = (Duration::ZERO, Bytes::new());
        (fields.keeps_request, fields.tries) = (false, Tries::default());
        Self::to(ended, Purpose::Other)
    }

    /// Leaves the row with `entries`, but for a kept request among them.
    pub(super) fn without_request(self, entries: &[StepEntry]) -> Self {
        (entries.iter().filter(|entry| !entry.is_request())).fold(self.clearing(), Self::appending)
    }

    pub(super) fn lease(mut self, lease: Lease) -> Self {
        self.write.lease = lease;
        self
    }

    pub(super) fn expires_in(mut self, life: Duration) -> Self {
        self.write.expiry = Expiry::In(life);
        self
    }

    pub(super) fn appending(mut self, step: &StepEntry) -> Self {
        self.write.appends.push(step.encode());
        self
    }

    pub(super) fn clearing(mut self) -> Self {
        self.write.clears = true;
        self
    }

    /// The head takes over what the row's one entry holds, unless a failover has lost that.
    pub(super) fn in_place_of_its_entry(mut self) -> Self {
        self.write.least_entries = 1;
        self.clearing()
    }

    /// A transaction's commit adds an entry and changes no version. So a write that would be wrong
    /// after such a commit also states how many entries it saw.
    pub(super) fn unless_entries_were_added(mut self, found: &Found) -> Self {
        self.write.entries_seen = found.version.map(|_| found.entries);
        self
    }

    pub(super) fn then(self, outcome: Outcome) -> Decision {
        Decision::Write(self, outcome)
    }

    /// The write, and what the key holds once that is acknowledged.
    pub(in crate::record) fn finish(mut self, found: &Found) -> (Write, Found) {
        if found.is_old {
            self = self.unless_entries_were_added(found);
        }
        let Self {
            mut record,
            mut write,
        } = self;
        if found.is_old && !write.clears {
            let steps = found.steps.iter().flatten().map(StepEntry::encode);
            write.appends.splice(..0, steps);
        }
        let entries = write.appends.len() + if write.clears { 0 } else { found.entries };
        let mut steps = None;
        if let Some(record) = record.as_mut().map(Arc::make_mut) {
            // Its completion will write them again, without the request.
            if record.keeps_request {
                let is_new = write.clears || found.entries == 0;
                steps = if is_new {
                    Some(Vec::new())
                } else {
                    found.steps.clone()
                };
                let appended = write.appends.iter().cloned().filter_map(StepEntry::decode);
                if let Some(steps) = &mut steps {
                    steps.extend(appended);
                }
            }
            write.queue = record.queued();
            (record.entries, record.is_lapsed) = (entries, false);
            record.has_old_downstream_key |= found.was_old;
            write.head = layout::encode(record);
            (write.holder, write.expects_entries) = (record.holder(), record.is_resumable);
        } else if found.has_old_downstream_key() {
            // A retry may repeat a call that a provider has seen, for as long as the record would last.
            write.head = Bytes::from_static(layout::FREE_OLD_HEAD);
            write.expiry = Expiry::Keep;
        }
        let written = Found {
            version: Some(write.version),
            record: Ok(record),
            entries,
            steps,
            ..Found::absent(Source::Memory)
        };
        (write, written)
    }
}
