//! A journal's entries as they are stored. A name is a kind and the step's name, and a value is in an
//! envelope. The kinds of an undo step are in lower case.
//!
//! | Kind | Says that the step | Payload |
//! |---|---|---|
//! | `S` | is about to begin | a [`Note`] with its start |
//! | `E` | has ended | a `Note` with its end, and for a transaction its start |
//! | `W` | did nothing after all | a `Note` |
//! | `>` | is a `once` step of format 2, and about to begin | the attempt's number |
//! | `=` | has ended, in format 2 | its result, as JSON |
//!
//! An end is recorded before the handler meets it, and which ends the handler has met goes with the
//! next entry. So the order is there before any step depends on it, at no cost of a write, and a
//! future that the handler has stopped polling holds up no other.

use std::{fmt, time::Duration};

use bytes::Bytes;
use prost::{Message, Oneof};

use crate::{
    record::{
        StepEntry,
        envelope::{self, Envelopes},
    },
    store::{StorageKey, StoreError},
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Start = b'S' as isize,
    End = b'E' as isize,
    Withdrawal = b'W' as isize,
}

/// Undo steps have names of their own.
#[derive(Clone, PartialEq, Eq, Hash, Message)]
pub(super) struct Name {
    #[prost(string, tag = "1")]
    pub(super) text: String,
    #[prost(bool, tag = "2")]
    pub(super) is_undo: bool,
}

#[derive(Message)]
pub(super) struct Note {
    /// The record's age in milliseconds. A takeover reads that from the store's clock.
    #[prost(uint64, tag = "1")]
    pub(super) age: u64,
    /// How many ends the handler had met before the first of the next field's.
    #[prost(uint32, tag = "2")]
    pub(super) met_before: u32,
    /// The ends that it has met since, in order. Several entries may tell of one.
    #[prost(message, repeated, tag = "3")]
    pub(super) met: Vec<Name>,
    #[prost(message, optional, tag = "4")]
    pub(super) start: Option<Start>,
    #[prost(oneof = "End", tags = "5, 6, 7")]
    pub(super) end: Option<End>,
}

#[derive(Clone, Message)]
pub(super) struct Start {
    #[prost(uint64, tag = "1")]
    pub(super) age: u64,
    #[prost(uint32, tag = "2")]
    pub(super) attempt: u32,
    /// How many ends the handler had met. Format 2 does not say.
    #[prost(uint32, optional, tag = "3")]
    pub(super) after: Option<u32>,
    /// The name that its provider key came from, unless that is its own.
    #[prost(string, optional, tag = "4")]
    pub(super) key_name: Option<String>,
    #[prost(bool, tag = "5")]
    pub(super) is_once: bool,
    /// It was declared as added, and so has no place in the order.
    #[prost(bool, tag = "6")]
    pub(super) is_added: bool,
    /// For an undo step, how many ends the handler had met when it was first refused as overdue.
    #[prost(uint32, optional, tag = "7")]
    pub(super) mark: Option<u32>,
}

#[derive(Clone, Oneof)]
pub(super) enum End {
    /// See [`value`](crate::engine::value).
    #[prost(bytes = "bytes", tag = "5")]
    Result(Bytes),
    /// An attempt was told so.
    #[prost(message, tag = "6")]
    Unknown(()),
    /// It ran, and its result could not be kept.
    #[prost(message, tag = "7")]
    Unkept(()),
}

impl Name {
    /// The name of the step's entry of this kind.
    pub(super) fn of_entry(&self, kind: Kind) -> Vec<u8> {
        let kind = match kind as u8 {
            kind if self.is_undo => kind.to_ascii_lowercase(),
            kind => kind,
        };
        [&[kind], self.text.as_bytes()].concat()
    }

    pub(super) fn provider_key(&self, record: &StorageKey, digest: &[u8; 16]) -> String {
        if self.is_undo {
            record.undo_key(digest, &self.text)
        } else {
            record.step_key(digest, &self.text)
        }
    }

    /// Another name of the same direction.
    pub(super) fn with_text(&self, text: &str) -> Self {
        let (text, is_undo) = (text.to_owned(), self.is_undo);
        Self { text, is_undo }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let undo = if self.is_undo { "undo " } else { "" };
        write!(f, "{undo}step {:?}", self.text)
    }
}

impl End {
    pub(super) fn result(&self) -> Option<&Bytes> {
        match self {
            Self::Result(result) => Some(result),
            Self::Unknown(()) | Self::Unkept(()) => None,
        }
    }
}

impl Note {
    pub(super) fn seal(&self, envelopes: &Envelopes<'_>, name: &Name, kind: Kind) -> StepEntry {
        let name = name.of_entry(kind);
        let mut payload = Vec::with_capacity(self.encoded_len() + envelope::OVERHEAD);
        // It fails only for want of room, and a `Vec` grows.
        let _ = self.encode(&mut payload);
        let value = envelopes.wrap(&name, payload);
        StepEntry::new(name.into(), value)
    }

    pub(super) fn open(
        envelopes: &Envelopes<'_>,
        entry: &StepEntry,
    ) -> Result<(Name, Kind, Self), StoreError> {
        let payload = envelopes.open(&entry.name, &entry.value)?;
        let unknown = || StoreError::unreadable("it has a step of an unknown kind");
        let (letter, text) = entry.name.split_first().ok_or_else(unknown)?;
        let name = Name {
            text: str::from_utf8(text).map_err(|_| unknown())?.to_owned(),
            is_undo: letter.is_ascii_lowercase(),
        };
        let mut note = Self::default();
        let kind = match letter {
            // Format 2 did not record an `Unknown`, though later steps may depend on one.
            b'>' => {
                note.start.insert(Start::default()).is_once = true;
                note.end = Some(End::Unknown(()));
                Kind::End
            }
            b'=' => {
                note.end = Some(End::Result(payload));
                Kind::End
            }
            _ => {
                note.merge(payload).map_err(|_| unknown())?;
                let is_named = |kind: &Kind| *kind as u8 == letter.to_ascii_uppercase();
                let mut kinds = [Kind::Start, Kind::End, Kind::Withdrawal].into_iter();
                kinds.find(is_named).ok_or_else(unknown)?
            }
        };
        let is_whole = match kind {
            Kind::Start => note.start.is_some(),
            Kind::End => note.end.is_some(),
            Kind::Withdrawal => true,
        };
        is_whole.then_some((name, kind, note)).ok_or_else(unknown)
    }
}

pub(super) fn millis(age: Duration) -> u64 {
    age.as_millis() as u64
}
