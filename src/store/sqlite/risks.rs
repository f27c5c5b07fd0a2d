//! The ways to lose records that the store's own pragmas cannot close.

use std::{fs, path::Path};

use sqlx::SqliteConnection;

use crate::store::sql::OR_ACCEPT_LOSS;

const SETTINGS: &str = "
    SELECT sqlite_version(), journal_mode, synchronous > 0, file
    FROM pragma_journal_mode, pragma_synchronous, pragma_database_list WHERE name = 'main'";

/// As Linux names them.
const NETWORK_FILE_SYSTEMS: [&str; 11] = [
    "nfs",
    "nfs4",
    "cifs",
    "smb3",
    "ceph",
    "lustre",
    "fuse.glusterfs",
    "fuse.sshfs",
    "fuse.s3fs",
    "fuse.gcsfuse",
    "fuse.rclone",
];

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(super) enum Risk {
    #[error(
        "the file is in WAL mode, in which SQLite {0} can corrupt it: use 3.51.3 or later, let \
         `SqliteStore::open` change the mode of a file that nothing else has open, {OR_ACCEPT_LOSS}"
    )]
    WalBug(String),
    #[error(
        "the pool has journal_mode = {0}, so a crash during a commit can corrupt the file: use \
         another mode, give the store a file of its own, {OR_ACCEPT_LOSS}"
    )]
    NoJournal(String),
    #[error(
        "the pool has synchronous = OFF, so a power failure can corrupt the file: use NORMAL or \
         above, give the store a file of its own, {OR_ACCEPT_LOSS}"
    )]
    NoSync,
    #[error(
        "the file is on a network file system ({0}), where SQLite's locks do not hold between \
         machines: use a local disk, {OR_ACCEPT_LOSS}"
    )]
    Network(&'static str),
}

pub(super) struct Settings {
    version: String,
    journal_mode: String,
    syncs: bool,
    file: String,
}

impl Settings {
    pub(super) async fn of(connection: &mut SqliteConnection) -> sqlx::Result<Self> {
        let row = sqlx::query_as(SETTINGS).fetch_one(connection).await?;
        let (version, journal_mode, syncs, file) = row;
        Ok(Self {
            version,
            journal_mode,
            syncs,
            file,
        })
    }

    pub(super) fn is_wal(&self) -> bool {
        self.journal_mode == "wal"
    }

    /// `None` for a database in memory.
    pub(super) fn file(&self) -> Option<&Path> {
        (!self.file.is_empty()).then(|| Path::new(&self.file))
    }

    /// What WAL mode would risk.
    pub(super) fn risk_of_wal(&self) -> Option<Risk> {
        has_wal_reset_bug(&self.version).then(|| Risk::WalBug(self.version.clone()))
    }

    pub(super) fn risk(&self) -> Option<Risk> {
        let mounts = || fs::read_to_string("/proc/self/mounts").unwrap_or_default();
        let file = self.file()?;
        let of_the_mode = match self.journal_mode.as_str() {
            "wal" => self.risk_of_wal(),
            "off" | "memory" => Some(Risk::NoJournal(self.journal_mode.clone())),
            _ => None,
        };
        of_the_mode
            .or((!self.syncs).then_some(Risk::NoSync))
            .or_else(|| network_file_system(file, &mounts()).map(Risk::Network))
    }
}

/// Of the mounts above a file, the deepest holds it, and of two at one place the later.
fn network_file_system(file: &Path, mounts: &str) -> Option<&'static str> {
    let mounts = mounts.lines().filter_map(|line| {
        let mut fields = line.split(' ').skip(1);
        Some((fields.next()?.replace(r"\040", " "), fields.next()?))
    });
    let above = mounts.filter(|(place, _)| file.starts_with(place));
    let (_, kind) = above.max_by_key(|(place, _)| place.len())?;
    NETWORK_FILE_SYSTEMS.into_iter().find(|it| *it == kind)
}

/// The fix is in 3.51.3, and was carried back to 3.50.7 and 3.44.6.
fn has_wal_reset_bug(version: &str) -> bool {
    let numbers = version.split('.').map_while(|number| number.parse().ok());
    matches!(
        numbers.collect::<Vec<u32>>()[..],
        [3, ..=43 | 45..=49, ..] | [3, 44, ..6, ..] | [3, 50, ..7, ..] | [3, 51, ..3, ..]
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(version: &str, journal_mode: &str) -> Settings {
        Settings {
            version: version.to_owned(),
            journal_mode: journal_mode.to_owned(),
            syncs: true,
            file: "/keys.db".to_owned(),
        }
    }

    #[test]
    fn wal_mode_is_neither_chosen_nor_accepted_on_a_version_with_its_bug() {
        for old in [
            "3.8.11.1", "3.40.1", "3.44.5", "3.46.0", "3.49.2", "3.50.6", "3.51.2",
        ] {
            let bug = Some(Risk::WalBug(old.to_owned()));
            assert_eq!(settings(old, "wal").risk(), bug);
            assert_eq!(settings(old, "delete").risk_of_wal(), bug);
            assert_eq!(settings(old, "delete").risk(), None);
        }
        for fixed in [
            "3.44.6", "3.50.7", "3.51.3", "3.51.10", "3.53.0", "3.100.0", "4.0.0",
        ] {
            assert_eq!(settings(fixed, "wal").risk(), None, "{fixed}");
        }
    }

    #[test]
    fn a_file_is_on_the_network_if_the_mount_that_holds_it_is() {
        let mounts = "/dev/vda / ext4 rw 0 0\n\
            systemd-1 /mnt/shared autofs rw 0 0\n\
            files:/export /mnt/shared nfs4 rw 0 0\n\
            /dev/vdb /mnt/shared/local xfs rw 0 0\n\
            //files/data /mnt/our\\040data cifs rw 0 0";
        for (file, expected) in [
            ("/mnt/shared/keys.db", Some("nfs4")),
            ("/mnt/our data/keys.db", Some("cifs")),
            ("/mnt/shared/local/keys.db", None),
            ("/mnt/shared2/keys.db", None),
        ] {
            assert_eq!(network_file_system(Path::new(file), mounts), expected);
        }
    }
}
