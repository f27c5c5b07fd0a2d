//! A part of the memory store's rows, under one lock. Each change is counted in the store's usage.

use hashbrown::HashMap;

use super::usage::Usage;
use crate::store::{
    StorageKey,
    machine::{Micros, Row, Unreadable, layout},
    shares::CallerId,
};

/// What a row takes beside its bytes: a place in a hash table that has just doubled, and so is 7/16
/// full, and the allocator's header and padding.
const OVERHEAD: usize = (size_of::<(StorageKey, EncodedRow)>() + 1) * 16 / 7 + 24;

#[derive(Default)]
pub(super) struct Shard {
    rows: HashMap<StorageKey, EncodedRow>,
    markers: usize,
}

pub(super) struct EncodedRow {
    pub(super) expires_at: Micros,
    /// Whose share it counts against, if the store limits that.
    pub(super) caller: Option<CallerId>,
    /// It holds no record, only the owners that have released its key.
    pub(super) is_marker: bool,
    pub(super) bytes: Box<[u8]>,
}

impl EncodedRow {
    pub(super) fn decode(&self) -> Result<Row<'_>, Unreadable> {
        layout::decode_unchecked(&self.bytes, self.expires_at).ok_or(Unreadable::Damaged)
    }

    fn size(&self) -> usize {
        self.bytes.len() + OVERHEAD
    }
}

impl Shard {
    pub(super) fn rows(&self) -> &HashMap<StorageKey, EncodedRow> {
        &self.rows
    }

    /// `None` removes the row. A new row must have the caller of the one that it replaces.
    pub(super) fn set(&mut self, key: &StorageKey, new: Option<EncodedRow>, usage: &Usage) {
        let measure = |row: &Option<EncodedRow>| match row {
            Some(row) => (row.caller, row.size(), usize::from(row.is_marker)),
            None => (None, 0, 0),
        };
        let (new_caller, after, new_markers) = measure(&new);
        let (old_caller, before, old_markers) = measure(&match new {
            Some(new) => self.rows.insert(*key, new),
            None => self.rows.remove(key),
        });
        self.markers = self.markers + new_markers - old_markers;
        usage.resize(new_caller.or(old_caller), before, after);
    }

    pub(super) fn remove_if(&mut self, usage: &Usage, is_due: impl Fn(&EncodedRow) -> bool) {
        for (_, row) in self.rows.extract_if(|_, row| is_due(row)) {
            self.markers -= usize::from(row.is_marker);
            usage.resize(row.caller, row.size(), 0);
        }
        if self.rows.len() < self.rows.capacity() / 8 {
            self.rows.shrink_to_fit();
        }
    }

    pub(super) fn remove_markers_if(
        &mut self,
        usage: &Usage,
        is_due: impl Fn(&EncodedRow) -> bool,
    ) {
        if self.markers > 0 {
            self.remove_if(usage, |row| row.is_marker && is_due(row));
        }
    }
}
