use std::{env, pin::pin, process::Stdio, time::Duration};

use futures_util::{FutureExt, future::join_all};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
    time::timeout,
};
use tower_idempotency::{
    SqliteStore, Store,
    store::{Purpose, Scan, StoreErrorKind, Written, testkit},
};

use crate::{
    File,
    sql::{RESPONSE, acquire, assert_replays, claim, eventually, finish},
};

#[tokio::test(flavor = "multi_thread")]
async fn the_store_passes_the_conformance_suite() {
    let file = File::new();
    testkit::check_store(file.store().await).await.unwrap();
}

#[tokio::test]
async fn a_burst_of_writes_shares_a_few_commits() {
    let file = File::new();
    let store = file.store().await;
    let claims = Vec::from_iter((0..200).map(|n| claim(&n.to_string())));
    join_all(claims.iter().map(|claim| acquire(&store, claim))).await;
    // Without the purge, which starts the log again.
    drop(store);
    let store = file.store().await;
    let emptied = async || {
        let is_busy = sqlx::query_scalar::<_, bool>("PRAGMA wal_checkpoint(TRUNCATE)");
        !is_busy.fetch_one(&file.pool()).await.unwrap()
    };
    eventually("the log is empty", emptied).await;

    // Unlike claims, which read first, these all reach the writer at once.
    for written in join_all(claims.iter().map(|it| it.complete(&store, RESPONSE))).await {
        assert_eq!(written.unwrap(), Written::Yes);
    }

    // Each frame of the log has a header whose second word is nonzero if it ends a commit.
    let log = std::fs::read(file.log()).unwrap();
    let frames = log[32..].chunks(24 + 4096);
    let commits = frames.filter(|frame| frame[4..8] != [0; 4]).count();
    assert!((1..10).contains(&commits), "{commits} commits");
}

#[tokio::test]
async fn replays_go_on_while_another_writer_holds_the_lock_and_writes_wait_for_it() {
    let file = File::new();
    let store = file.store().await;
    finish(&store, &claim("completed")).await;
    let other = file.pool().begin_with("BEGIN IMMEDIATE").await.unwrap();

    assert_replays(&store, "completed").await;
    // This runtime has one thread, so the timer fires only because the claim does not block it.
    let waiting = claim("waiting");
    let mut start = pin!(waiting.start(&store));
    assert!(
        timeout(Duration::from_millis(100), &mut start)
            .await
            .is_err()
    );

    other.rollback().await.unwrap();
    assert_eq!(start.await.unwrap(), Written::Yes);
}

#[tokio::test]
async fn calls_that_are_parked_hold_no_connection() {
    let file = File::new();
    // Not in WAL mode, so reads and writes share one connection.
    let store = SqliteStore::from_pool(file.pool()).await.unwrap();
    let stepped = claim("stepped");
    let mut start = stepped.holding(Purpose::Start);
    start.appends.push("step".into());
    stepped.write(&store, start).await.unwrap();

    // Each is parked after one more poll than the last.
    for polls in 1..10 {
        let other = claim(&format!("parked {polls}"));
        let mut parked = [
            store.scan(Scan::All, None, 100).map(drop).boxed(),
            store.read(&stepped.storage_key).map(drop).boxed(),
            other.start(&store).map(drop).boxed(),
        ]
        .map(FutureExt::fuse);
        for poll in 0..polls {
            for call in &mut parked {
                call.now_or_never();
            }
            finish(&store, &claim(&format!("{polls} {poll}"))).await;
        }
    }
}

#[tokio::test]
async fn a_full_database_refuses_writes_and_keeps_its_records() {
    let file = File::new();
    let options = (*file.pool().connect_options()).clone();
    let pool = sqlx::SqlitePool::connect_lazy_with(options.pragma("max_page_count", "20"));
    let store = SqliteStore::from_pool(pool).await.unwrap();
    let owner = claim("key");
    acquire(&store, &owner).await;

    let error = owner.complete(&store, vec![0; 1 << 20].into()).await;
    assert_eq!(error.unwrap_err().kind(), StoreErrorKind::Full);
    owner.complete(&store, RESPONSE).await.unwrap();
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
            let won = claim.start(&store).await.unwrap() == Written::Yes;
            if won {
                claim.complete(&store, RESPONSE).await.unwrap();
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
