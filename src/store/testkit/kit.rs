//! Calls to the store that are patient, and leave a transcript.

use std::{
    collections::HashSet,
    fmt::Display,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::{transaction::Begin, violations::Violation};
use crate::store::{
    Cursor, Row, Rows, Scan, StorageKey, Store, StoreError, StoreErrorKind, Version, Write, Written,
};

/// How long one call may take.
const PATIENCE: Duration = Duration::from_secs(60);
const SENDS: usize = 10;
const RESEND_PAUSE: Duration = Duration::from_millis(50);
const CALLS_SHOWN: usize = 12;

pub(super) type Verdict<T = ()> = Result<T, Stop>;

/// Why a check ends before its last line.
pub(super) enum Stop {
    Fault(String),
    /// A row with a short life is gone, and may be. Any call can be delayed until then.
    Expired,
}

impl<T: Into<String>> From<T> for Stop {
    fn from(fault: T) -> Self {
        Self::Fault(fault.into())
    }
}

pub(super) fn ensure(holds: bool, fault: impl Into<Stop>) -> Verdict {
    if holds { Ok(()) } else { Err(fault.into()) }
}

/// What one run of a check works with.
#[derive(Clone)]
pub(super) struct Kit {
    pub(super) store: Arc<dyn Store>,
    pub(super) begin: Option<Begin>,
    started: Instant,
    log: Arc<Mutex<Log>>,
}

#[derive(Default)]
struct Log {
    calls: Vec<(Option<StorageKey>, String)>,
    has_resent_a_write: bool,
}

impl Kit {
    pub(super) fn new(store: Arc<dyn Store>, begin: Option<Begin>) -> Self {
        Self {
            store,
            begin,
            started: Instant::now(),
            log: Arc::default(),
        }
    }

    /// The kit's own clock. Only its differences are compared with those of the store's.
    pub(super) fn now(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + self.started.elapsed()
    }

    pub(super) async fn read(&self, key: StorageKey) -> Verdict<Option<(Row, Vec<Bytes>)>> {
        let show = |found: &Option<(Row, _)>| show_row(found.as_ref().map(|(row, _)| row));
        (self.call(Some(key), "read", || self.store.read(&key), show)).await
    }

    pub(super) async fn write(
        &self,
        key: StorageKey,
        expected: Option<Version>,
        write: &Write,
    ) -> Verdict<Written> {
        let call = format!("write({}, {})", show_version(expected), show_write(write));
        let send = || async {
            let written = self.store.write(&key, expected, write).await;
            self.log.lock().has_resent_a_write |= written.as_ref().is_err_and(is_unavailable);
            written
        };
        let show = |written: &Written| match written {
            Written::Yes => "Yes".into(),
            Written::Conflict(row) => format!("Conflict({})", show_row(row.as_ref())),
        };
        self.call(Some(key), &call, send, show).await
    }

    pub(super) async fn scan(
        &self,
        scan: Scan,
        after: Option<&Cursor>,
        limit: usize,
    ) -> Verdict<Rows> {
        let call = format!("scan({scan:?}, {after:?}, {limit})");
        let show = |page: &Rows| format!("{} rows, then {:?}", page.rows.len(), page.next);
        (self.call(None, &call, || self.store.scan(scan, after, limit), show)).await
    }

    /// Makes a call that must succeed, again while the store is unavailable.
    pub(super) async fn call<T, F: Future<Output = Result<T, StoreError>>>(
        &self,
        key: Option<StorageKey>,
        call: &str,
        send: impl Fn() -> F,
        show: impl Fn(&T) -> String,
    ) -> Verdict<T> {
        let mut sends = 1;
        loop {
            match self.call_once(key, call, send(), &show).await? {
                Ok(answer) => return Ok(answer),
                Err(error) if is_unavailable(&error) && sends < SENDS => sends += 1,
                Err(error) => return Err(format!("the call failed: {error}").into()),
            }
            sleep(RESEND_PAUSE).await;
        }
    }

    /// Makes a call that must end, and adds it to the transcript.
    pub(super) async fn call_once<T, E: Display>(
        &self,
        key: Option<StorageKey>,
        call: &str,
        sent: impl Future<Output = Result<T, E>>,
        show: impl Fn(&T) -> String,
    ) -> Verdict<Result<T, E>> {
        let answer = timeout(PATIENCE, sent).await;
        let line = match &answer {
            Ok(Ok(value)) => format!("{call} -> {}", show(value)),
            Ok(Err(error)) => format!("{call} -> {error}"),
            Err(_) => call.to_owned(),
        };
        self.log.lock().calls.push((key, line));
        answer.map_err(|_| format!("the call had no answer in {PATIENCE:?}").into())
    }

    pub(super) fn has_resent_a_write(&self) -> bool {
        self.log.lock().has_resent_a_write
    }

    /// It shows scans and the calls for the last key, without the reads that were right.
    pub(super) fn violation(&self, rule: &'static str, fault: String) -> Violation {
        let calls = &self.log.lock().calls;
        let last_key = calls.iter().rev().find_map(|(key, _)| *key);
        let related = (calls.iter().rev()).filter(|(key, _)| key.is_none() || *key == last_key);
        let shown = related.map(|(_, call)| call.clone()).enumerate();
        let shown = shown.filter(|(age, call)| *age == 0 || !call.starts_with("read"));
        let mut last_calls: Vec<_> = shown.map(|(_, call)| call).take(CALLS_SHOWN).collect();
        last_calls.reverse();
        Violation {
            rule,
            fault,
            last_calls,
        }
    }

    /// A listing would show the kit's rows as unreadable records.
    pub(super) async fn free_rows(self) -> Verdict {
        let keys: HashSet<_> = self.log.lock().calls.iter().flat_map(|it| it.0).collect();
        let frees: Vec<_> = keys.into_iter().map(|key| self.free(key)).collect();
        try_join_all(frees).await.map(drop)
    }

    async fn free(&self, key: StorageKey) -> Verdict {
        if let Some((row, _)) = self.read(key).await? {
            let free = Write::free(Duration::from_secs(1));
            self.write(key, Some(row.version), &free).await?;
        }
        Ok(())
    }
}

fn is_unavailable(error: &StoreError) -> bool {
    error.kind() == StoreErrorKind::Unavailable
}

pub(super) fn show_version(version: Option<Version>) -> String {
    version.map_or("absent".into(), |it| format!("{:016x}", it.0))
}

fn show_row(row: Option<&Row>) -> String {
    let Some(row) = row else {
        return show_version(None);
    };
    let (version, length) = (show_version(Some(row.version)), row.head.len());
    format!("{version}, head of {length}, {} entries", row.entries)
}

fn show_write(write: &Write) -> String {
    let (version, length) = (show_version(Some(write.version)), write.head.len());
    let (purpose, lease, expiry) = (write.purpose, write.lease, write.expiry);
    let appends = write.appends.len();
    let parts = [
        Some(format!("{purpose:?} {version}, head of {length}")),
        Some(format!("lease {lease:?}, expiry {expiry:?}")),
        write.clears.then(|| "clears".into()),
        (appends > 0).then(|| format!("appends {appends}")),
        write.entries_seen.map(|seen| format!("has seen {seen}")),
        write.holder.map(|it| format!("holder {:x}", it.0)),
        (write.queue).map(|it| format!("queue {:x} after {:?}", it.queue.0, it.delay)),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
