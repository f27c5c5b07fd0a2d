//! A key that knows what its row must hold, and the writes that the layer would send to it.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use tokio::time::sleep;

use self::Kind::*;
use super::kit::{Kit, Verdict, ensure, show_version};
use crate::store::{
    Expiry, Holder, Lease, Purpose, Row, StorageKey, Times, Version, Write, Written,
    time::to_micros,
};

/// How far the store's clock may round or drift from ours.
pub(super) const SLACK: Duration = Duration::from_millis(300);
pub(super) const MOMENT: Duration = Duration::from_millis(1);
/// A life that a rule waits out.
pub(super) const SHORT: Duration = Duration::from_secs(1);
/// These two outlast the checks.
const LEASE: Duration = Duration::from_mins(20);
const LIFE: Duration = Duration::from_mins(30);

/// The shapes of write that the layer sends. A store may have a path of its own for each.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Start,
    StartWithEntry,
    Complete,
    Free,
    TakeOver,
    Renew,
    Step,
    Erase,
}

/// The kinds that an absent key can get.
pub(super) const FIRST: [Kind; 4] = [Start, StartWithEntry, Complete, Free];
/// The kinds that only a row can get.
const LATER: [Kind; 4] = [TakeOver, Renew, Step, Erase];

pub(super) fn every_kind() -> impl Iterator<Item = Kind> {
    FIRST.into_iter().chain(LATER)
}

#[derive(Clone)]
pub(super) struct Key {
    pub(super) kit: Kit,
    pub(super) id: StorageKey,
    /// `None` while the key is absent.
    pub(super) version: Option<Version>,
    pub(super) head: Bytes,
    pub(super) entries: Vec<Bytes>,
    pub(super) holder: Option<Holder>,
    /// By the kit's clock: had each write landed as it was sent, and as it was answered.
    pub(super) times: [Option<Times>; 2],
}

impl Kit {
    pub(super) fn absent_key(&self) -> Key {
        self.key_at(StorageKey::from_bytes(rand::random()))
    }

    pub(super) fn key_at(&self, id: StorageKey) -> Key {
        Key {
            kit: self.clone(),
            id,
            version: None,
            head: Bytes::new(),
            entries: Vec::new(),
            holder: None,
            times: [None; 2],
        }
    }

    /// A new key that has had these writes.
    pub(super) async fn key_after(&self, kinds: &[Kind]) -> Verdict<Key> {
        let mut key = self.absent_key();
        for &kind in kinds {
            key.put(kind).await?;
        }
        Ok(key)
    }

    /// A key with two entries, which expires in a [`SHORT`] time.
    pub(super) async fn short_lived_key(&self) -> Verdict<Key> {
        let mut key = self.key_after(&[StartWithEntry]).await?;
        (key.put_with(Step, |it| it.expiry = Expiry::In(SHORT))).await?;
        Ok(key)
    }

    /// For each of [`FIRST`], a key whose row had entries and has expired, and that row's version.
    pub(super) async fn expired_keys(&self) -> Verdict<Vec<(Key, Kind, Version)>> {
        let mut keys = Vec::new();
        for kind in FIRST {
            let key = self.key_after(&[StartWithEntry]).await?;
            let version = key.expire().await?;
            keys.push((self.key_at(key.id), kind, version));
        }
        sleep(SLACK).await;
        Ok(keys)
    }
}

impl Key {
    pub(super) fn write(&self, kind: Kind) -> Write {
        let leased = |purpose, holder| Write {
            lease: Lease::For(LEASE),
            holder,
            ..Write::new(purpose, noise(24), Expiry::In(LIFE))
        };
        let newcomer = Some(Holder(rand::random()));
        let entries_seen = self.version.map(|_| self.entries.len());
        match kind {
            Start => Write {
                clears: self.version.is_some(),
                entries_seen,
                ..leased(Purpose::Start, newcomer)
            },
            StartWithEntry => Write {
                appends: vec![noise(8)],
                expects_entries: true,
                ..self.write(Start)
            },
            Complete => Write::new(Purpose::Other, noise(48), Expiry::In(LIFE)),
            Free => Write {
                entries_seen,
                ..Write::free(LIFE)
            },
            TakeOver => Write {
                entries_seen,
                ..leased(Purpose::TakeOver, newcomer)
            },
            Renew => leased(Purpose::Renew, self.holder),
            Step => Write {
                lease: Lease::Keep,
                expiry: Expiry::Keep,
                appends: vec![noise(8)],
                expects_entries: true,
                ..leased(Purpose::Other, self.holder)
            },
            Erase => Write {
                clears: true,
                entries_seen,
                ..Write::new(Purpose::Other, noise(16), Expiry::Keep)
            },
        }
    }

    /// Sends a write at the version that the key has.
    pub(super) async fn send(&self, write: &Write) -> Verdict<Written> {
        self.kit.write(self.id, self.version, write).await
    }

    pub(super) async fn put(&mut self, kind: Kind) -> Verdict {
        self.put_with(kind, |_| {}).await
    }

    /// Makes a write that must land.
    pub(super) async fn put_with(&mut self, kind: Kind, edit: impl FnOnce(&mut Write)) -> Verdict {
        let mut write = self.write(kind);
        edit(&mut write);
        let sent = self.kit.now();
        let written = self.send(&write).await?;
        self.expect(&write, sent);
        ensure(has_landed(&write, &written), "the write should be made")
    }

    /// The same for a row with a short life. It says whether the write came in time.
    pub(super) async fn put_in_time(&mut self, kind: Kind) -> Verdict<bool> {
        let before = self.clone();
        match self.put(kind).await {
            Err(_) if !before.must_be_there() => Ok(false),
            verdict => verdict.map(|()| true),
        }
    }

    /// Takes note of a write that has landed since `sent`.
    pub(super) fn expect(&mut self, write: &Write, sent: SystemTime) {
        (self.version, self.holder) = (Some(write.version), write.holder);
        self.head = write.head.clone();
        if write.clears {
            self.entries.clear();
        }
        self.entries.extend_from_slice(&write.appends);
        for (times, now) in self.times.iter_mut().zip([sent, self.kit.now()]) {
            *times = Some(write.times_after(times.as_ref(), now));
        }
    }

    /// Makes the row expire with its holder and entries, and gives its last version.
    pub(super) async fn expire(&self) -> Verdict<Version> {
        let mut write = self.write(Renew);
        write.expiry = Expiry::In(MOMENT);
        // If the store resends it, the row may be gone already.
        self.send(&write).await.map(|_| write.version)
    }

    /// The write must be answered with the row, and change nothing.
    pub(super) async fn refuses(&self, expected: Option<Version>, write: &Write) -> Verdict {
        self.is_conflict(&self.kit.write(self.id, expected, write).await?)?;
        self.is_stored().await
    }

    pub(super) async fn refuses_a_claim(&self) -> Verdict {
        (self.refuses(None, &self.kit.absent_key().write(Start))).await
    }

    pub(super) fn is_conflict(&self, written: &Written) -> Verdict {
        match written {
            Written::Yes => Err("the write should meet a conflict".into()),
            Written::Conflict(row) => self.is(row.as_ref()),
        }
    }

    /// Reads the key, and compares all but its times.
    pub(super) async fn is_stored(&self) -> Verdict {
        let (row, entries) = self.kit.read(self.id).await?.unzip();
        self.is(row.as_ref())?;
        let fault = "the entries should be those that were appended, oldest first";
        ensure(entries.unwrap_or_default() == self.entries, fault)
    }

    pub(super) fn is(&self, row: Option<&Row>) -> Verdict {
        let fault = format!("the row should be {}", show_version(self.version));
        ensure(row.map(|row| row.version) == self.version, fault)?;
        let Some(row) = row else { return Ok(()) };
        ensure(
            row.head == self.head,
            "the head should be as it was written",
        )?;
        let count = self.entries.len();
        let fault = format!("the row should count {count} entries");
        ensure(row.entries == count, fault)
    }

    /// Compares the times of a row that the store has given since `asked`.
    pub(super) fn has_times(&self, row: &Row, asked: SystemTime) -> Verdict {
        let (Some(got), [Some(earliest), Some(latest)]) = (row.times, self.times) else {
            return Err("the row should have its times".into());
        };
        let seconds = |from, to| (to_micros(to) - to_micros(from)) as f64 / 1e6;
        let compare = |name, field: fn(Times) -> Option<SystemTime>| {
            let ahead = field(got).map(|time| seconds(got.now, time));
            let least = field(earliest).map(|time| seconds(self.kit.now() + SLACK, time));
            let most = field(latest).map(|time| seconds(asked, time + SLACK));
            let fault =
                format!("`{name}` should be {least:?} to {most:?} s from now, not {ahead:?}");
            ensure(least <= ahead && ahead <= most, fault)
        };
        compare("began", |times| Some(times.began))?;
        compare("lease_ends", |times| times.lease_ends)?;
        compare("expires", |times| Some(times.expires))
    }

    /// Whether the row has certainly not expired yet, however slow the machine is.
    pub(super) fn must_be_there(&self) -> bool {
        self.times[0].is_some_and(|earliest| self.kit.now() + SLACK < earliest.expires)
    }
}

/// A write that was sent again, by the kit or by the store, finds itself.
pub(super) fn has_landed(write: &Write, written: &Written) -> bool {
    match written {
        Written::Yes => true,
        Written::Conflict(row) => row.as_ref().is_some_and(|it| it.version == write.version),
    }
}

/// Random bytes. They repeat after a prime number, so that a debug build makes megabytes quickly.
pub(super) fn noise(length: usize) -> Bytes {
    let mut block = vec![0; length.clamp(1, 4093)];
    rand::fill(&mut block[..]);
    Bytes::from(block.repeat(length.div_ceil(block.len()))).slice(..length)
}
