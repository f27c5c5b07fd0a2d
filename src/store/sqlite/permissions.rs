//! Keeps the files, which hold responses, to their owner.
//!
//! Closing any descriptor of a file drops all of the process's locks on it. So nothing here opens a
//! file that exists.

use std::{fs::File, path::Path};
#[cfg(unix)]
use std::{
    fs::{self, Permissions},
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
};

use parking_lot::Mutex;

pub(super) fn is_uri(path: &Path) -> bool {
    path.to_string_lossy().starts_with("file:")
}

/// Makes an empty database unless there is one. SQLite gives its other files the same mode, and
/// reports whatever has failed here.
pub(super) fn create(path: &Path) {
    // Another store must not open and lock the new file before this has closed it.
    static CREATING: Mutex<()> = Mutex::new(());
    let mut options = File::options();
    #[cfg(unix)]
    options.mode(0o600);
    if !is_uri(path) {
        let _creating = CREATING.lock();
        drop(options.write(true).create_new(true).open(path));
    }
}

/// Any other mode than SQLite's default is somebody's choice, and so is another user's file.
#[cfg(unix)]
pub(super) fn restrict(database: &Path) {
    let [log, index] = super::files::log_of(database);
    for path in [database, &log, &index] {
        if fs::metadata(path).is_ok_and(|file| file.permissions().mode() & 0o777 == 0o644) {
            let _ = fs::set_permissions(path, Permissions::from_mode(0o600));
        }
    }
}

#[cfg(not(unix))]
pub(super) fn restrict(_: &Path) {}
