//! The first release and this checkout share one store, as they do during a rolling deploy.

#[cfg(not(release_is_missing))]
mod deploy;

#[cfg(release_is_missing)]
#[test]
fn the_first_release_is_in_the_repositorys_history() {
    panic!(
        "{}. These tests need git and a clone with its history: try `git fetch --unshallow`.",
        env!("WHY_MISSING")
    );
}
