//! An old row of PostgreSQL or SQLite.

use bytes::Bytes;
use prost::Message;

use super::fields::{Extent, Fields, Old, Progress};
use crate::{
    record::{layout::Unreadable, step::StepEntry},
    store::{Times, old_columns::OldColumns},
};

pub(super) fn parse(
    encoded: Bytes,
    times: Option<&Times>,
    extent: Extent,
) -> Result<Old, Unreadable> {
    let mut columns = OldColumns::default();
    if columns.merge(encoded).is_err() && extent == Extent::Whole {
        return Err(Unreadable::Damaged);
    }
    match columns.format {
        1 | 2 => fields(columns, times).ok_or(Unreadable::Damaged),
        4.. => Err(Unreadable::Newer),
        _ => Err(Unreadable::Damaged),
    }
}

fn fields(columns: OldColumns, times: Option<&Times>) -> Option<Old> {
    let settled = columns.settled_owners.unwrap_or_default();
    if !settled.len().is_multiple_of(16) {
        return None;
    }
    let (attempt, fingerprint) = match (columns.attempt, columns.fingerprint) {
        (None, None) if columns.response.is_none() && !settled.is_empty() => {
            return Some(Old::Marker(settled));
        }
        (attempt, fingerprint) => (attempt?, fingerprint?),
    };
    let (steps, _) = columns.steps.as_chunks();
    let step = |[name, value]: &[Bytes; 2]| StepEntry::new(name.clone(), value.clone());
    Some(Old::Record(Fields {
        is_resumable: columns.format == 2,
        owner: match columns.owner {
            Some(owner) => owner[..].try_into().ok()?,
            None => [0; 16],
        },
        attempt: attempt.try_into().ok()?,
        began: times?.began,
        fingerprint,
        key: columns.scoped_key?,
        steps: steps.iter().map(step).collect(),
        progress: (columns.response).map_or(Progress::Open(times.copied()), Progress::Completed),
    }))
}
