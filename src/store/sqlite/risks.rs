//! Warns of the ways to lose records that the store's own pragmas cannot close.

use sqlx::SqliteConnection;

const SETTINGS: &str = "
    SELECT sqlite_version(), journal_mode, synchronous > 0, file <> ''
    FROM pragma_journal_mode, pragma_synchronous, pragma_database_list WHERE name = 'main'";

pub(super) struct Settings {
    version: String,
    journal_mode: String,
    syncs: bool,
    is_file: bool,
}

impl Settings {
    pub(super) async fn of(connection: &mut SqliteConnection) -> sqlx::Result<Self> {
        let row = sqlx::query_as(SETTINGS).fetch_one(connection).await?;
        let (version, journal_mode, syncs, is_file) = row;
        Ok(Self {
            version,
            journal_mode,
            syncs,
            is_file,
        })
    }

    pub(super) fn is_wal(&self) -> bool {
        self.journal_mode == "wal"
    }

    pub(super) fn warn(&self) {
        for risk in self.risks() {
            tracing::warn!("{risk}; the retries of lost records run again");
        }
    }

    fn risks(&self) -> Vec<String> {
        let (version, mode) = (&self.version, self.journal_mode.as_str());
        let mut risks = Vec::new();
        if self.is_wal() && has_wal_reset_bug(version) {
            risks.push(format!(
                "SQLite {version} has the WAL-reset bug, which can corrupt a file that two \
                 connections write to: use 3.51.3 or later"
            ));
        }
        if self.is_file && matches!(mode, "off" | "memory") {
            risks.push(format!(
                "the SQLite pool has journal_mode = {mode}, so a crash during a commit can corrupt \
                 the file: use WAL"
            ));
        }
        if self.is_file && !self.syncs {
            risks.push(
                "the SQLite pool has synchronous = OFF, so its connections can corrupt the file in \
                 a power failure: use NORMAL or above, or give the store a file of its own"
                    .to_owned(),
            );
        }
        risks
    }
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

    fn risks(version: &str, journal_mode: &str) -> String {
        let settings = Settings {
            version: version.to_owned(),
            journal_mode: journal_mode.to_owned(),
            syncs: true,
            is_file: true,
        };
        settings.risks().concat()
    }

    #[test]
    fn only_a_version_with_the_wal_reset_bug_is_warned_of_and_only_in_wal_mode() {
        for old in [
            "3.8.11.1", "3.40.1", "3.44.5", "3.45.0", "3.49.2", "3.50.6", "3.51.2",
        ] {
            assert!(risks(old, "wal").starts_with(&format!("SQLite {old} has the WAL-reset bug")));
            assert_eq!(risks(old, "delete"), "");
        }
        for fixed in [
            "3.44.6", "3.50.7", "3.51.3", "3.51.10", "3.53.0", "3.100.0", "4.0.0",
        ] {
            assert_eq!(risks(fixed, "wal"), "", "{fixed}");
        }
    }
}
