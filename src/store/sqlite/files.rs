//! Notices that the database or its log is no longer the one at its path.
//!
//! SQLite goes on using a file that was deleted or replaced, and shares nothing with a process that
//! opens the path later. Another process deletes the log itself if this one has lost its locks.

use std::{
    fs, mem,
    path::{self, Path, PathBuf},
    sync::{Once, OnceLock},
};

use sqlx::SqliteConnection;

use super::risks::Risk;

pub(super) struct Files {
    /// By the path that was given, and by where that led.
    database: Vec<(PathBuf, Identity)>,
    /// The write-ahead log and its index, from when they are first seen.
    log: Vec<(PathBuf, OnceLock<Identity>)>,
    /// Why there must be no log, if so.
    forbids_log: Option<Risk>,
    /// Keeps the log from being deleted, as it is when the last connection closes.
    anchor: Option<SqliteConnection>,
    reported: Once,
}

/// A device and an inode.
type Identity = (u64, u64);

#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum Unsafe {
    #[error(
        "{0:?} was deleted or replaced, so other processes would not see what this one writes: \
         restart it. Opening the database other than through SQLite, as `fs::copy` does, has the \
         same effect"
    )]
    Displaced(PathBuf),
    #[error(transparent)]
    Risk(Risk),
}

#[cfg(unix)]
fn identity(path: &Path) -> Option<Identity> {
    use std::os::unix::fs::MetadataExt;
    fs::metadata(path).ok().map(|file| (file.dev(), file.ino()))
}

/// Windows lets nobody delete or replace a file that SQLite has open.
#[cfg(not(unix))]
fn identity(path: &Path) -> Option<Identity> {
    fs::metadata(path).ok().map(|_| (0, 0))
}

pub(super) fn log_of(database: &Path) -> [PathBuf; 2] {
    ["-wal", "-shm"].map(|suffix| {
        let mut name = database.as_os_str().to_owned();
        name.push(suffix);
        name.into()
    })
}

impl Files {
    /// `opened` is where SQLite found the path that was `given`, and `None` for a database in memory.
    pub(super) fn watch(
        given: &Path,
        opened: Option<&Path>,
        anchor: Option<SqliteConnection>,
        forbids_log: Option<Risk>,
    ) -> Self {
        let paths = opened.into_iter().flat_map(|opened| [opened, given]);
        let paths = paths.filter_map(|path| path::absolute(path).ok());
        let mut database =
            Vec::from_iter(paths.filter_map(|it| Some((it.clone(), identity(&it)?))));
        database.dedup();
        let log = opened.into_iter().flat_map(log_of);
        let files = Self {
            database,
            log: log.map(|path| (path, OnceLock::new())).collect(),
            forbids_log,
            anchor,
            reported: Once::new(),
        };
        if files.anchor.is_some() {
            files.note_log();
        }
        files
    }

    /// Comes before every write. One through a log that was displaced could corrupt the file.
    pub(super) fn check(&self) -> Result<(), Unsafe> {
        self.compare().inspect_err(|error| {
            let report = || tracing::error!(%error, "the SQLite store has stopped writing");
            self.reported.call_once(report);
        })
    }

    /// Comes between a commit and its acknowledgement.
    pub(super) fn check_again(&self) -> Result<(), Unsafe> {
        self.check().map(|()| self.note_log())
    }

    /// For when a connection has just used the log, if there is one: anybody can turn on WAL mode.
    fn note_log(&self) {
        for (path, known) in self.log.iter().filter(|(_, known)| known.get().is_none()) {
            let _ = identity(path).map(|found| known.set(found));
        }
    }

    fn compare(&self) -> Result<(), Unsafe> {
        let database = self.database.iter().map(|(path, known)| (path, known));
        let log = (self.log.iter()).filter_map(|(path, known)| Some((path, known.get()?)));
        for (path, known) in database.chain(log) {
            if identity(path) != Some(*known) {
                return Err(Unsafe::Displaced(path.clone()));
            }
        }
        match (&self.forbids_log, self.log.first()) {
            (Some(risk), Some((log, _))) if log.exists() => Err(Unsafe::Risk(risk.clone())),
            _ => Ok(()),
        }
    }
}

impl Drop for Files {
    /// The last connection to close would copy its log into the database, and delete the log that is
    /// at the path. Both are others' by now.
    fn drop(&mut self) {
        if self.compare().is_err() {
            mem::forget(self.anchor.take());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writes_stop_while_somebody_has_turned_on_a_log_that_is_unsafe() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("keys.db");
        fs::write(&path, "").unwrap();
        let files = Files::watch(
            &path,
            Some(&path),
            None,
            Some(Risk::WalBug("3.46.0".into())),
        );
        files.check_again().unwrap();
        fs::write(&log_of(&path)[0], "").unwrap();
        assert!(matches!(files.check_again(), Err(Unsafe::Risk(_))));
        fs::remove_file(&log_of(&path)[0]).unwrap();
        files.check().unwrap();
    }
}
