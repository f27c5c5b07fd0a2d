//! What two copies of one process make. It is the only test of its process, which it forks.
#![cfg(all(unix, feature = "client", feature = "encryption"))]

use std::{
    collections::HashSet,
    io::{self, Read, Write},
    panic::catch_unwind,
    process,
};

use fork::Fork;
use tower_idempotency::{
    Keyring, MemoryStore, Store,
    client::Key,
    job::Jobs,
    store::{Filter, StoreAdmin, Version},
};

/// Runs one job on a store of its own, and gives what was random in that, a line each.
#[tokio::main(flavor = "current_thread")]
async fn random_values() -> String {
    let first = Version::random();
    let store = MemoryStore::new();
    let entry = async || {
        let mut pages = store.list(&Filter::new(), None).await.unwrap();
        while pages.entries.is_empty() {
            let next = pages.next.as_ref();
            pages = store.list(&Filter::new(), next).await.unwrap();
        }
        let entry = pages.entries.remove(0);
        let (row, _) = (store.read(&entry.key.storage_key()).await.unwrap()).unwrap();
        (entry.record, row)
    };
    let jobs = Jobs::new(store.clone(), "").encrypt(Keyring::new([7; 32]));
    let mut running = None;
    let job = async |_| {
        running = Some(entry().await.1);
        Ok::<_, ()>(())
    };
    jobs.run("k", "", job).await.unwrap();
    let (running, (record, completed)) = (running.unwrap(), entry().await);
    [
        format!("version {first:?}"),
        format!("version {:?}", running.version),
        format!("version {:?}", completed.version),
        // In the first only the owner token is random, and in the second only the nonce.
        format!("claim {:?}", running.head),
        format!("response {:?}", record.response().unwrap()),
        format!("key {}", Key::generate()),
    ]
    .join("\n")
}

#[test]
fn a_fork_repeats_no_owner_token_version_nonce_or_key() {
    for _ in 0..20 {
        random_values();
        let (mut from_child, mut to_parent) = io::pipe().unwrap();
        // It may leave values in stock.
        let _ = Version::random();
        let Fork::Parent(child) = fork::fork().unwrap() else {
            let values = catch_unwind(random_values).unwrap_or_default();
            process::exit(to_parent.write_all(values.as_bytes()).is_err().into());
        };
        let mut values = random_values() + "\n";
        drop(to_parent);
        from_child.read_to_string(&mut values).unwrap();
        assert_eq!(fork::waitpid(child).unwrap(), 0);
        let different = HashSet::<_>::from_iter(values.lines());
        assert_eq!(different.len(), 12, "{values}");
    }
}
