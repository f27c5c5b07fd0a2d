//! On a test's one thread, calls that are joined all arrive before the first is sent.

use std::{pin::pin, time::Duration};

use futures_util::{
    StreamExt,
    future::{join, join_all},
    stream::FuturesUnordered,
};
use sqlx::{AssertSqlSafe, Postgres, Transaction};
use test_servers::Proxy;
use tokio::time::timeout;
use tower_idempotency::{
    PostgresStore, Store,
    store::{Bytes, Claim, ClaimOutcome, KeyState, Ownership, StoreAdmin, StoreErrorKind},
};

use crate::{
    SERVER, execute, select, serializable_database,
    sql::{HOUR, RESPONSE, acquire, assert_replays, claim, claim_for, finish},
    store,
};

fn claims(prefix: &str, count: usize) -> Vec<Claim> {
    (0..count).map(|n| claim(&format!("{prefix}{n}"))).collect()
}

async fn acquire_all(store: &PostgresStore, claims: &[Claim]) {
    join_all(claims.iter().map(|claim| acquire(store, claim))).await;
}

async fn complete(store: &PostgresStore, claim: &Claim, response: Bytes) {
    let ownership = store.complete(claim, response).await.unwrap();
    assert_eq!(ownership, Ownership::Held);
}

async fn renew(store: &PostgresStore, claim: &Claim) {
    assert_eq!(store.renew(claim).await.unwrap(), Ownership::Held);
}

async fn response_of(store: &PostgresStore, key: &str) -> Bytes {
    match store.claim(&claim(key)).await.unwrap() {
        ClaimOutcome::Held(record) => record.response().unwrap().clone(),
        other => panic!("{key} gave {other:?}"),
    }
}

/// A transaction that has run `sql`, with the claim's storage key in place of `KEY`.
async fn holding(
    store: &PostgresStore,
    sql: &str,
    claim: &Claim,
) -> Transaction<'static, Postgres> {
    let sql = sql.replace("KEY", &format!(r"'\x{}'", claim.storage_key()));
    let mut holder = store.pool().begin().await.unwrap();
    let lock = sqlx::raw_sql(AssertSqlSafe(sql));
    lock.execute(&mut *holder).await.unwrap();
    holder
}

/// Makes a call for each claim at once. Only the first claim's may wait for `holder`, and it must.
async fn assert_only_the_first_waits(
    claims: &[Claim],
    holder: Transaction<'static, Postgres>,
    call: impl AsyncFn(&Claim),
) {
    let calls = (claims.iter().enumerate()).map(async |(index, claim)| {
        call(claim).await;
        index
    });
    let mut calls: FuturesUnordered<_> = calls.collect();
    for _ in 1..claims.len() {
        let done = timeout(Duration::from_secs(8), calls.next()).await;
        assert_ne!(done.expect("a call waited for another's lock"), Some(0));
    }
    holder.rollback().await.unwrap();
    assert_eq!(calls.next().await, Some(0));
}

#[tokio::test]
async fn concurrent_calls_of_one_kind_share_a_round_trip() {
    let proxy = Proxy::start(SERVER.port());
    let builder = PostgresStore::builder().max_connections(1);
    let url = proxy.reroute(&SERVER.create_database());
    let store = builder.purge_interval(HOUR).connect(url).await.unwrap();
    let round_trips = async |prefix: &str| {
        let (claims, before) = (claims(prefix, 50), proxy.round_trips());
        let each = || claims.iter();
        acquire_all(&store, &claims).await;
        join_all(each().map(|claim| renew(&store, claim))).await;
        join_all(each().map(|claim| complete(&store, claim, RESPONSE))).await;
        join_all(each().map(|claim| assert_replays(&store, claim.key().key()))).await;
        let entries = join_all(each().map(|claim| store.get(claim.storage_key()))).await;
        for (claim, entry) in each().zip(entries) {
            assert_eq!(entry.unwrap().unwrap().key, *claim.key());
        }
        proxy.round_trips() - before
    };
    round_trips("prepares the statements").await;
    assert_eq!(round_trips("counted").await, 5);
}

#[tokio::test]
async fn each_call_in_a_batch_keeps_its_own_values() {
    let store = store().await;
    let claims: Vec<_> = (1..40)
        .map(
            |n| match claim_for(&n.to_string(), n * HOUR, 100 * n * HOUR) {
                claim if n % 3 == 0 => claim.resumable(),
                claim => claim,
            },
        )
        .collect();
    let assert_lives = async |life: fn(&Claim) -> Duration| {
        for claim in &claims {
            let entry = store.get(claim.storage_key()).await.unwrap().unwrap();
            let found = entry.expires_at.duration_since(entry.claimed_at).unwrap();
            assert!(found.abs_diff(life(claim)) < HOUR / 2, "{claim:?}");
            assert_eq!(entry.key, *claim.key());
            assert_eq!(entry.steps.is_some(), claim.is_resumable());
        }
    };
    for outcome in join_all(claims.iter().map(|claim| store.claim(claim))).await {
        assert!(matches!(outcome, Ok(ClaimOutcome::Acquired { .. })));
    }
    assert_lives(|claim| claim.lease() + claim.ttl()).await;

    let longer = |claim: &Claim| claim.clone().with_lease(2 * claim.lease());
    join_all((claims.iter()).map(async |claim| renew(&store, &longer(claim)).await)).await;
    assert_lives(|claim| 2 * claim.lease() + claim.ttl()).await;

    let name = |claim: &Claim| Bytes::from(claim.key().key().to_owned());
    join_all((claims.iter()).map(|claim| complete(&store, claim, name(claim)))).await;
    assert_lives(Claim::ttl).await;
    let replays = join_all((claims.iter()).map(|it| response_of(&store, it.key().key()))).await;
    assert_eq!(replays, Vec::from_iter(claims.iter().map(name)));
}

#[tokio::test]
async fn a_key_that_is_repeated_in_a_batch_has_one_winner_and_keeps_its_response() {
    let store = store().await;
    let rivals = [(); 3].map(|()| claims("key", 10)).concat();
    let outcomes = join_all(rivals.iter().map(|claim| store.claim(claim))).await;
    let has_won = |outcome: Result<_, _>| outcome.unwrap() == ClaimOutcome::acquired(1);
    let won: Vec<bool> = outcomes.into_iter().map(has_won).collect();
    assert_eq!(won.iter().filter(|won| **won).count(), 10);

    // The losers go first, so that theirs are the calls in the batch.
    let own = |claim: &Claim| Bytes::copy_from_slice(claim.owner().as_bytes());
    let completions = (rivals.iter().rev()).map(|claim| store.complete(claim, own(claim)));
    let ownerships = join_all(completions).await.into_iter().rev();
    for ((claim, won), ownership) in rivals.iter().zip(won).zip(ownerships) {
        assert_eq!(ownership.unwrap() == Ownership::Held, won);
        assert_eq!(
            response_of(&store, claim.key().key()).await == own(claim),
            won
        );
    }
}

#[tokio::test]
async fn a_locked_row_delays_no_other_renewal_or_completion() {
    let store = store().await;
    let lease = "SELECT FROM idempotency_records_leases WHERE storage_key = KEY FOR SHARE";
    let record = "SELECT FROM idempotency_records WHERE storage_key = KEY FOR SHARE";
    for lock in [lease, record] {
        let claims = claims(lock, 20);
        acquire_all(&store, &claims).await;
        let holder = holding(&store, lease, &claims[0]).await;
        assert_only_the_first_waits(&claims, holder, async |it| renew(&store, it).await).await;

        let holder = holding(&store, lock, &claims[0]).await;
        let call = async |claim: &Claim| complete(&store, claim, RESPONSE).await;
        assert_only_the_first_waits(&claims, holder, call).await;
        assert_replays(&store, claims[0].key().key()).await;
    }
}

#[tokio::test]
async fn a_key_that_another_transaction_is_inserting_holds_up_no_other_claim() {
    let store = store().await;
    for insert in [
        "INSERT INTO idempotency_records_leases (storage_key, format, settled_owners, expires_at) \
         VALUES (KEY, 1, '', now())",
        "INSERT INTO idempotency_records \
         (storage_key, format, attempt, claimed_at, fingerprint, scoped_key) \
         VALUES (KEY, 1, 0, now(), '', '')",
    ] {
        let claims = claims(insert, 20);
        let holder = holding(&store, insert, &claims[0]).await;
        assert_only_the_first_waits(&claims, holder, async |it| acquire(&store, it).await).await;
    }
}

#[tokio::test]
async fn a_damaged_row_fails_no_other_call() {
    let store = store().await;
    for (damage, kind) in [
        ("format = 9", StoreErrorKind::Unreadable),
        ("fingerprint = 'short'", StoreErrorKind::Unreadable),
        // The server itself cannot make a number of this.
        ("claimed_at = 'infinity'", StoreErrorKind::Unavailable),
    ] {
        let (damaged, others) = (claim(damage), claims(damage, 20));
        finish(&store, &damaged).await;
        let sql = format!("UPDATE idempotency_records SET {damage} WHERE storage_key = KEY");
        let damaging = holding(&store, &sql, &damaged).await;
        damaging.commit().await.unwrap();
        let (error, ()) = join(store.claim(&damaged), acquire_all(&store, &others)).await;
        assert_eq!(error.unwrap_err().kind(), kind, "{damage}");
    }
}

#[tokio::test]
async fn a_write_that_the_server_refuses_fails_no_other_call() {
    let store = store().await;
    let rule = "ALTER TABLE idempotency_records ADD CHECK (response <> 'refused')";
    execute(store.pool(), rule).await;
    let claims = claims("key", 20);
    acquire_all(&store, &claims).await;
    let refused = store.complete(&claims[0], "refused".into());
    let others = (claims[1..].iter()).map(|claim| complete(&store, claim, RESPONSE));
    assert!(join(refused, join_all(others)).await.0.is_err());
    let entry = store.get(claims[0].storage_key()).await.unwrap().unwrap();
    assert_eq!(entry.record.state(), KeyState::Running);
}

#[tokio::test]
async fn large_responses_share_statements_only_up_to_a_mebibyte_and_all_replay() {
    let store = store().await;
    let measure = "
        CREATE TABLE batches (count bigint, bytes bigint);
        CREATE FUNCTION measure() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN
            INSERT INTO batches SELECT count(*), sum(length(response)) FROM written; RETURN NULL; END';
        CREATE TRIGGER measured AFTER UPDATE ON idempotency_records REFERENCING NEW TABLE AS written
            EXECUTE FUNCTION measure()";
    execute(store.pool(), measure).await;
    let claims = claims("key", 12);
    let response = |n: usize| Bytes::from(vec![n as u8; if n == 11 { 2 << 20 } else { 300 << 10 }]);
    acquire_all(&store, &claims).await;
    let numbered = || claims.iter().enumerate();
    join_all(numbered().map(|(n, claim)| complete(&store, claim, response(n)))).await;
    let shared = "SELECT (max(count), max(bytes)) FROM batches WHERE count > 1";
    assert_eq!(select(store.pool(), shared).await, "(3,921600)");

    let replays = join_all((claims.iter()).map(|it| response_of(&store, it.key().key()))).await;
    assert!(replays == Vec::from_iter((0..12).map(response)));
}

#[tokio::test]
async fn a_large_replay_leaves_its_batch() {
    let proxy = Proxy::start(SERVER.port());
    let builder = PostgresStore::builder().max_connections(1);
    let url = proxy.reroute(&SERVER.create_database());
    let store = builder.purge_interval(HOUR).connect(url).await.unwrap();
    let claims = claims("key", 32);
    acquire_all(&store, &claims).await;
    let size = |n: usize| if n < 2 { 40 << 10 } else { 10 };
    for (n, claim) in claims.iter().enumerate() {
        complete(&store, claim, vec![0; size(n)].into()).await;
    }
    let before = proxy.round_trips();
    let replays = join_all((claims.iter()).map(|it| response_of(&store, it.key().key()))).await;
    assert!(replays.iter().map(Bytes::len).eq((0..32).map(size)));
    assert_eq!(proxy.round_trips() - before, 3);
}

#[tokio::test]
async fn instances_take_their_locks_in_the_order_of_the_keys() {
    let store = store().await;
    let note = "
        CREATE TABLE inserts (n serial, storage_key bytea);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO inserts (storage_key) VALUES (NEW.storage_key); RETURN NEW; END';
        CREATE TRIGGER noted BEFORE INSERT ON idempotency_records_leases
            FOR EACH ROW EXECUTE FUNCTION note()";
    execute(store.pool(), note).await;
    acquire_all(&store, &claims("key", 30)).await;
    let is_sorted = "SELECT (count(*), \
        array_agg(storage_key ORDER BY n) = array_agg(storage_key ORDER BY storage_key)) FROM inserts";
    assert_eq!(select(store.pool(), is_sorted).await, "(30,t)");
}

#[tokio::test]
async fn instances_that_claim_the_same_keys_in_opposite_orders_win_each_once() {
    for url in [SERVER.create_database(), serializable_database()] {
        let connect = async || PostgresStore::connect(&url).await.unwrap();
        let (one, other) = (connect().await, connect().await);
        for round in 0..10 {
            let [ours, theirs] = [(); 2].map(|()| claims(&format!("{round}/"), 100));
            let forwards = join_all(ours.iter().map(|claim| one.claim(claim)));
            let backwards = join_all(theirs.iter().rev().map(|claim| other.claim(claim)));
            let (forwards, backwards) = join(forwards, backwards).await;
            for (a, b) in forwards.into_iter().zip(backwards.into_iter().rev()) {
                let [a, b] = [a, b].map(|it| it.unwrap() == ClaimOutcome::acquired(1));
                assert_ne!(a, b);
            }
        }
    }
}

#[tokio::test]
async fn a_batch_on_a_silent_connection_holds_up_no_later_one() {
    let proxy = Proxy::start(SERVER.port());
    let url = proxy.reroute(&SERVER.create_database());
    let builder = PostgresStore::builder().max_connections(2);
    let store = builder.connect(url).await.unwrap();
    proxy.silence();
    // Reads, since a claim would start the purge, which could take the one open connection.
    let key = *claim("key").storage_key();
    let mut stuck = pin!(store.get(&key));
    let brief = timeout(Duration::from_millis(100), &mut stuck).await;
    assert!(brief.is_err());
    let later = timeout(Duration::from_secs(8), store.get(&key)).await;
    assert!(later.unwrap().unwrap().is_none());
}

#[tokio::test]
async fn plans_that_were_made_for_empty_tables_read_no_whole_table_later() {
    let builder = PostgresStore::builder().max_connections(1);
    let builder = builder.purge_interval(HOUR);
    let store = builder.connect(SERVER.create_database()).await.unwrap();
    let note = "
        ALTER TABLE idempotency_records SET (autovacuum_enabled = false);
        ALTER TABLE idempotency_records_leases SET (autovacuum_enabled = false);
        CREATE TABLE reads (count bigint);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO reads
            SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables; RETURN NULL; END';
        CREATE TRIGGER noted AFTER INSERT OR UPDATE OR DELETE ON idempotency_records_leases
            EXECUTE FUNCTION note()";
    execute(store.pool(), note).await;
    let live_and_end = async |claims: Vec<Claim>| {
        acquire_all(&store, &claims).await;
        join_all(claims.iter().map(|claim| renew(&store, claim))).await;
        store.get(claims[0].storage_key()).await.unwrap().unwrap();
        store.release(&claim(claims[0].key().key())).await.unwrap();
        join_all(claims.iter().map(|claim| complete(&store, claim, RESPONSE))).await;
    };
    live_and_end(claims("quiet", 1)).await;
    execute(store.pool(), "VACUUM ANALYZE").await;
    // The server keeps a plan from a statement's sixth run on.
    for round in 0..8 {
        live_and_end(claims(&format!("quiet {round}/"), 2)).await;
    }
    let burst = "
        INSERT INTO idempotency_records (storage_key, format, attempt, fingerprint, scoped_key, claimed_at)
        SELECT sha256(int4send(n)), 1, 1, '', '', now() FROM generate_series(1, 5000) n;
        INSERT INTO idempotency_records_leases (storage_key, format, settled_owners, expires_at)
        SELECT sha256(int4send(n)), 1, '', now() + '1 day' FROM generate_series(1, 5000) n";
    execute(store.pool(), burst).await;
    live_and_end(claims("busy", 10)).await;
    let most = select(store.pool(), "SELECT max(count) FROM reads").await;
    assert!(most.parse::<u32>().unwrap() < 1000, "{most} rows were read");
}

#[tokio::test]
async fn a_locked_table_of_steps_holds_up_no_ordinary_claim() {
    let store = store().await;
    let mut claims = claims("key", 20);
    claims[0] = claims[0].clone().resumable();
    let holder = holding(&store, "LOCK idempotency_records_steps", &claims[0]).await;
    let call = async |claim: &Claim| {
        let outcome = store.claim(claim).await;
        assert!(matches!(outcome, Ok(ClaimOutcome::Acquired { .. })));
    };
    assert_only_the_first_waits(&claims, holder, call).await;
}
