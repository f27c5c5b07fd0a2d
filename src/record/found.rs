//! What a key was found to hold.

use std::{sync::Arc, time::SystemTime};

use bytes::Bytes;

use super::{
    contents::{Record, State},
    envelope::RESPONSE,
    layout::{self, FORMAT, FREE_OLD_HEAD, Unreadable},
    old::{self, RouteNames},
    step::StepEntry,
};
use crate::store::{Row, Store, StoreError, Times, Version, write::FREE_HEAD};

#[derive(Clone)]
pub(crate) struct Found {
    /// `None` for a key that is absent.
    pub(super) version: Option<Version>,
    /// `Ok(None)` for a key that is free or absent.
    pub(crate) record: Result<Option<Arc<Record>>, Unreadable>,
    /// How many entries the row has.
    pub(super) entries: usize,
    /// Unless the row has entries that were not read.
    pub(crate) steps: Option<Vec<StepEntry>>,
    pub(crate) times: Option<Times>,
    /// The record is of format 1 or 2, and so has its steps in its head.
    pub(super) is_old: bool,
    /// The key is free, but a provider may know it by its old downstream key.
    pub(super) was_old: bool,
    pub(super) source: Source,
}

/// How a key's contents came to be known.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    /// They are what an attempt last wrote or expected, and the store may know better.
    Memory,
    Conflict,
    /// A conflict with the write itself, which the store must have sent twice.
    OwnWrite,
    Read,
}

impl Source {
    pub(super) fn is_conflict(self) -> bool {
        matches!(self, Self::Conflict | Self::OwnWrite)
    }
}

impl Found {
    /// What a claim expects at first.
    pub(super) const fn absent(source: Source) -> Self {
        Self {
            version: None,
            record: Ok(None),
            entries: 0,
            steps: None,
            times: None,
            is_old: false,
            was_old: false,
            source,
        }
    }

    /// What a conflict or a scan gave: a row without its entries.
    pub(super) fn in_row(row: Option<Row>, source: Source) -> Self {
        let Some(row) = row else {
            return Self::absent(source);
        };
        let mut found = Self {
            version: Some(row.version),
            entries: row.entries,
            steps: (row.entries == 0).then(Vec::new),
            times: row.times,
            ..Self::absent(source)
        };
        found.record = match row.head.first() {
            _ if row.head == FREE_HEAD => Ok(None),
            _ if row.head == FREE_OLD_HEAD => {
                found.was_old = true;
                Ok(None)
            }
            Some(&FORMAT) => found.decode(row.head).map(Some),
            _ => old::decode(&row.head, row.times.as_ref()).map(|old| {
                found.was_old = old.is_none();
                let (record, steps) = old?;
                (found.steps, found.is_old) = (Some(steps), true);
                Some(Arc::new(record))
            }),
        };
        found
    }

    /// What a read gave.
    pub(super) fn with_entries(row: Row, entries: Vec<Bytes>) -> Self {
        let mut found = Self::in_row(Some(row), Source::Read);
        if found.times.is_none() || entries.len() != found.entries {
            found.record = Err(Unreadable::Damaged);
        }
        if let Ok(Some(record)) = &mut found.record
            && !entries.is_empty()
        {
            found.steps = entries.into_iter().map(StepEntry::decode).collect();
            match found.steps.as_deref() {
                Some(_) if record.is_resumable => {}
                // A request transaction has committed, and its response is not yet in the head.
                Some([entry]) if entry.name == RESPONSE && record.state == State::Running => {
                    Arc::make_mut(record).state = State::Done(entry.value.clone());
                }
                _ if record.has_ended() => {}
                _ => found.record = Err(Unreadable::Damaged),
            }
        }
        found
    }

    /// The record in a scanned row, unless that takes a read to tell.
    pub(crate) fn in_scan(row: Row) -> Option<Self> {
        (row.head.len() < Row::PREVIEW && row.entries == 0 && row.times.is_some())
            .then(|| Self::in_row(Some(row), Source::Conflict))
    }

    /// The record in a scanned row, as far as its key and whether it has ended.
    pub(crate) fn preview(row: &Row) -> Option<Record> {
        match row.head.first()? {
            &FORMAT => Some(layout::decode_start(row.head.clone()).ok()?.0),
            _ => old::decode_start(&row.head, row.times.as_ref()),
        }
    }

    fn decode(&self, head: Bytes) -> Result<Arc<Record>, Unreadable> {
        let mut record = layout::decode(head)?;
        // Work must not start as if it were new because its steps have been lost.
        if record.entries > self.entries && self.times.is_some() && !record.has_ended() {
            return Err(Unreadable::Damaged);
        }
        let is_live = |times: &Times| times.lease_ends > Some(times.now);
        record.is_lapsed = record.state == State::Running && !self.times.iter().all(is_live);
        Ok(Arc::new(record))
    }

    /// Whether the record's state depends on what a conflict leaves out: its times, or an entry that
    /// may be its response.
    pub(super) fn is_partial(&self) -> bool {
        let Ok(Some(record)) = &self.record else {
            return false;
        };
        let may_have_committed = self.entries > 0 && !record.is_resumable;
        self.source.is_conflict()
            && !record.has_ended()
            && (self.times.is_none() || may_have_committed)
    }

    /// The same, with the text of an old record's route.
    pub(crate) async fn with_route(
        mut self,
        store: &(impl Store + ?Sized),
        routes: &RouteNames,
    ) -> Result<Self, StoreError> {
        if let Ok(Some(record)) = &mut self.record {
            routes.fill_in(store, record).await?;
        }
        Ok(self)
    }

    pub(super) fn has_old_downstream_key(&self) -> bool {
        self.was_old || matches!(&self.record, Ok(Some(record)) if record.has_old_downstream_key)
    }

    /// How many entries of steps it has, or would have in today's format.
    pub(super) fn step_count(&self) -> usize {
        let entries = self.steps.as_ref().map_or(self.entries, Vec::len);
        match &self.record {
            Ok(Some(record)) => record.steps_among(entries),
            _ => entries,
        }
    }

    /// When the record was first claimed.
    pub(crate) fn began(&self) -> Option<SystemTime> {
        let record = self.record.as_ref().ok()?.as_ref()?;
        record.began.or(self.times.map(|times| times.began))
    }
}
