use std::{env, process::Stdio, time::Duration};

use futures_util::future::join_all;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
    time::timeout,
};
use tower_idempotency::{
    SqliteStore, Store,
    store::{ClaimOutcome, StoreAdmin, StoreErrorKind, testkit},
};

use crate::{
    File, execute,
    sql::{RESPONSE, acquire, assert_replays, claim, finish},
};

#[tokio::test(flavor = "multi_thread")]
async fn the_store_passes_the_conformance_suite() {
    let file = File::new();
    let store = file.store().await;
    assert!(store.keeps_steps());
    testkit::check_store(store.clone()).await.unwrap();
    testkit::check_admin(store.clone()).await.unwrap();
    testkit::check_erase(store.clone()).await.unwrap();
    testkit::check_resolve(store.clone()).await.unwrap();
    let newer = async |key| {
        let sql = format!("UPDATE idempotency_records SET format = 2 WHERE storage_key = x'{key}'");
        execute(&file.pool(), &sql).await;
    };
    testkit::check_unreadable(store, newer).await.unwrap();
}

#[tokio::test]
async fn a_burst_of_writes_shares_a_few_commits() {
    let file = File::new();
    let store = file.store().await;
    // Unlike claims, which read first, these all reach the writer at once.
    let complete = async |n: u32| {
        store
            .complete(&claim(&n.to_string()), RESPONSE)
            .await
            .unwrap()
    };
    join_all((0..200).map(complete)).await;

    // Each frame of the log has a header whose second word is nonzero if it ends a commit.
    let log = std::fs::read(file.path.with_extension("db-wal")).unwrap();
    let frames = log[32..].chunks(24 + 4096);
    let commits = frames.filter(|frame| frame[4..8] != [0; 4]).count();
    assert!((1..10).contains(&commits), "{commits} commits");

    join_all((200..400).map(async |n| acquire(&store, &claim(&n.to_string())).await)).await;
}

#[tokio::test]
async fn replays_go_on_while_another_writer_holds_the_lock_and_writes_wait_for_it() {
    let file = File::new();
    let store = file.store().await;
    finish(&store, &claim("completed")).await;
    let other = file.pool().begin_with("BEGIN IMMEDIATE").await.unwrap();

    assert_replays(&store, "completed").await;
    // This runtime has one thread, so the timer fires only because the claim does not block it.
    let dropped = claim("dropped");
    let brief = Duration::from_millis(100);
    assert!(timeout(brief, store.claim(&dropped)).await.is_err());

    let (released, unlocked) = tokio::join!(store.release(&dropped), other.rollback());
    released.unwrap();
    unlocked.unwrap();
    assert!(store.get(dropped.storage_key()).await.unwrap().is_none());
}

#[tokio::test]
async fn a_full_database_refuses_writes_and_keeps_its_records() {
    let file = File::new();
    let options = (*file.pool().connect_options()).clone();
    let pool = sqlx::SqlitePool::connect_lazy_with(options.pragma("max_page_count", "20"));
    let store = SqliteStore::from_pool(pool).await.unwrap();
    let owner = claim("key");
    acquire(&store, &owner).await;

    let error = store.complete(&owner, vec![0; 1 << 20].into()).await;
    assert_eq!(error.unwrap_err().kind(), StoreErrorKind::Full);
    store.complete(&owner, RESPONSE).await.unwrap();
    assert_replays(&store, "key").await;
}

/// The test runs itself as three processes that race for the same keys, and then kills them.
#[tokio::test]
async fn processes_win_each_key_once_and_their_records_survive_a_kill() {
    const KEYS: usize = 100;
    if let Some(path) = env::var_os("SHARED_DATABASE") {
        let store = SqliteStore::open(path).await.unwrap();
        let wins = join_all((0..KEYS).map(async |n| {
            let claim = claim(&n.to_string());
            let won = store.claim(&claim).await.unwrap() == ClaimOutcome::acquired(1);
            if won {
                store.complete(&claim, RESPONSE).await.unwrap();
            }
            usize::from(won)
        }));
        println!("\nwon {}", wins.await.iter().sum::<usize>());
        return tokio::time::sleep(Duration::from_secs(60)).await;
    }

    let file = File::new();
    let test = std::thread::current().name().unwrap().to_owned();
    let wins = join_all((0..3).map(async |_| {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([&test, "--exact", "--nocapture"]);
        command.env("SHARED_DATABASE", &file.path);
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        loop {
            let line = lines.next_line().await.unwrap().expect("a count");
            if let Some(count) = line.strip_prefix("won ") {
                child.kill().await.unwrap();
                break count.parse::<usize>().unwrap();
            }
        }
    }));
    assert_eq!(wins.await.iter().sum::<usize>(), KEYS);
    let store = file.store().await;
    for n in 0..KEYS {
        assert_replays(&store, &n.to_string()).await;
    }
}
