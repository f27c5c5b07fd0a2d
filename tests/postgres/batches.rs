//! On a test's one thread, calls that are joined all arrive before the first is sent.

use std::{
    pin::pin,
    time::{Duration, SystemTime},
};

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
    store::{
        Bytes, Expiry, Lease, Purpose, Queue, Queued, Scan, StoreAdmin, StoreErrorKind, Version,
        Write, Written,
    },
};

use crate::{
    SERVER, execute, select, serializable_database,
    sql::{Claim, HOUR, RESPONSE, RUNNING, acquire, assert_replays, claim, claim_for, request},
    store, store_behind,
};

fn claims(prefix: &str, count: usize) -> Vec<Claim> {
    (0..count).map(|n| claim(&format!("{prefix}{n}"))).collect()
}

async fn acquire_all(store: &PostgresStore, claims: &[Claim]) {
    join_all(claims.iter().map(|claim| acquire(store, claim))).await;
}

async fn complete(store: &PostgresStore, claim: &Claim, response: Bytes) {
    assert_eq!(claim.complete(store, response).await.unwrap(), Written::Yes);
}

async fn renew(store: &PostgresStore, claim: &Claim) {
    let renewed = claim.write(store, claim.holding(Purpose::Renew)).await;
    assert_eq!(renewed.unwrap(), Written::Yes);
}

/// Appends the claim's own key.
async fn step(store: &PostgresStore, claim: &Claim) {
    let mut step = claim.holding(Purpose::Other);
    (step.lease, step.expiry) = (Lease::Keep, Expiry::Keep);
    step.appends.push(name(claim));
    assert_eq!(claim.write(store, step).await.unwrap(), Written::Yes);
}

fn name(claim: &Claim) -> Bytes {
    claim.key.key().to_owned().into()
}

/// The head that another claim of the same key finds.
async fn response_of(store: &PostgresStore, first: &Claim) -> Bytes {
    match claim(first.key.key()).start(store).await.unwrap() {
        Written::Conflict(Some(row)) => row.head,
        other => panic!("{first:?} gave {other:?}"),
    }
}

/// A transaction that has run `sql`, with the claim's storage key in place of `KEY`.
async fn holding(
    store: &PostgresStore,
    sql: &str,
    claim: &Claim,
) -> Transaction<'static, Postgres> {
    let sql = sql.replace("KEY", &format!(r"'\x{}'", claim.storage_key));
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
    let store = store_behind(&proxy, &SERVER.create_database()).await;
    let round_trips = async |prefix: &str| {
        let (claims, before) = (claims(prefix, 50), proxy.round_trips());
        let each = || claims.iter();
        acquire_all(&store, &claims).await;
        join_all(each().map(|claim| renew(&store, claim))).await;
        join_all(each().map(|claim| step(&store, claim))).await;
        join_all(each().map(|claim| complete(&store, claim, RESPONSE))).await;
        join_all(each().map(|claim| assert_replays(&store, claim.key.key()))).await;
        let rows = join_all(each().map(|claim| store.read(&claim.storage_key))).await;
        for (claim, row) in each().zip(rows) {
            assert_eq!(row.unwrap().unwrap().1, [name(claim)]);
        }
        proxy.round_trips() - before
    };
    round_trips("prepares the statements").await;
    assert_eq!(round_trips("counted").await, 6);
}

#[tokio::test]
async fn each_call_in_a_batch_keeps_its_own_values() {
    let store = store().await;
    let claims = (1..40).map(|n| claim_for(&n.to_string(), n * HOUR, 100 * n * HOUR));
    let claims = Vec::from_iter(claims);
    let is_third = |claim: &Claim| claim.lease.as_secs().is_multiple_of(3 * HOUR.as_secs());
    let assert_rows = async |leases: u32, entries: fn(bool) -> usize| {
        for claim in &claims {
            let (row, found) = store.read(&claim.storage_key).await.unwrap().unwrap();
            let times = row.times.unwrap();
            let after = |time: SystemTime| time.duration_since(times.began).unwrap();
            let lease = leases * claim.lease;
            for (found, expected) in [
                (times.lease_ends.map_or(Duration::ZERO, after), lease),
                (after(times.expires), lease + claim.ttl),
            ] {
                assert!(found.abs_diff(expected) < HOUR / 2, "{claim:?}");
            }
            assert_eq!(Some(row.version), claim.version());
            assert_eq!(found, vec![name(claim); entries(is_third(claim))]);
        }
    };
    let write_all = async |write: &dyn Fn(&Claim) -> Write| {
        for written in join_all(claims.iter().map(|it| it.write(&store, write(it)))).await {
            assert_eq!(written.unwrap(), Written::Yes);
        }
    };
    write_all(&|claim| {
        let mut start = claim.holding(Purpose::Start);
        start.appends.extend(is_third(claim).then(|| name(claim)));
        start
    })
    .await;
    assert_rows(1, usize::from).await;

    write_all(&|claim| {
        let mut longer = claim.holding(Purpose::Renew);
        longer.lease = Lease::For(2 * claim.lease);
        longer.expiry = Expiry::In(2 * claim.lease + claim.ttl);
        longer
    })
    .await;
    join_all(claims.iter().map(|claim| step(&store, claim))).await;
    assert_rows(2, |is_third| 1 + usize::from(is_third)).await;

    write_all(&|claim| {
        let mut completion = Write::new(Purpose::Other, name(claim), Expiry::In(claim.ttl));
        completion.clears = is_third(claim);
        completion.queue = is_third(claim).then_some(Queued {
            queue: Queue(1),
            delay: HOUR,
        });
        completion
    })
    .await;
    assert_rows(0, |is_third| usize::from(!is_third)).await;
    let queued = store.scan(Scan::Queued, None, 100).await.unwrap().rows;
    let is_queued = |claim: &Claim| queued.iter().any(|(key, _)| *key == claim.storage_key);
    assert!(claims.iter().all(|it| is_queued(it) == is_third(it)));
    let replays = join_all(claims.iter().map(|it| response_of(&store, it))).await;
    assert_eq!(replays, Vec::from_iter(claims.iter().map(name)));
}

#[tokio::test]
async fn a_key_that_is_repeated_in_a_batch_has_one_winner_and_keeps_its_response() {
    let store = store().await;
    let rivals = Vec::from_iter((0..3).flat_map(|_| claims("key", 10)));
    let starts = join_all(rivals.iter().map(|claim| claim.start(&store))).await;
    let won = Vec::from_iter(starts.into_iter().map(|it| it.unwrap() == Written::Yes));
    assert_eq!(won.iter().filter(|won| **won).count(), 10);

    // The losers go first, so that theirs are the calls in the batch.
    let own = |claim: &Claim| Bytes::from(claim.holder.0.to_string());
    let completions = rivals.iter().rev().map(async |claim| {
        let expected = claim.version().unwrap_or_else(Version::random);
        let completion = Write::new(Purpose::Other, own(claim), Expiry::In(HOUR));
        store
            .write(&claim.storage_key, Some(expected), &completion)
            .await
    });
    let completions = join_all(completions).await.into_iter().rev();
    for ((claim, won), written) in rivals.iter().zip(won).zip(completions) {
        assert_eq!(written.unwrap() == Written::Yes, won);
        assert_eq!(response_of(&store, claim).await == own(claim), won);
    }
}

#[tokio::test]
async fn a_locked_row_delays_no_other_renewal_step_or_completion() {
    let store = store().await;
    let lock = "SELECT FROM idempotency_records WHERE storage_key = KEY FOR SHARE";
    let claims = claims("key", 20);
    acquire_all(&store, &claims).await;
    let holder = async || holding(&store, lock, &claims[0]).await;
    assert_only_the_first_waits(&claims, holder().await, async |it| renew(&store, it).await).await;
    assert_only_the_first_waits(&claims, holder().await, async |it| step(&store, it).await).await;
    let call = async |claim: &Claim| complete(&store, claim, RESPONSE).await;
    assert_only_the_first_waits(&claims, holder().await, call).await;
    assert_replays(&store, claims[0].key.key()).await;
}

#[tokio::test]
async fn a_key_that_another_transaction_is_inserting_holds_up_no_other_claim() {
    let store = store().await;
    let insert = "INSERT INTO idempotency_records (storage_key, format, claimed_at) \
        VALUES (KEY, 3, now())";
    let claims = claims("key", 20);
    let holder = holding(&store, insert, &claims[0]).await;
    assert_only_the_first_waits(&claims, holder, async |it| acquire(&store, it).await).await;
}

#[tokio::test]
async fn a_damaged_row_fails_no_other_call() {
    let store = store().await;
    for (damage, kind) in [
        ("format = 9", StoreErrorKind::Unreadable),
        ("head = substr(head, 1, 9)", StoreErrorKind::Unreadable),
        // The server itself cannot make a number of this.
        ("claimed_at = 'infinity'", StoreErrorKind::Unavailable),
    ] {
        let (damaged, others) = (claim(&damage.len().to_string()), claims(damage, 20));
        assert_eq!(request(&store, damaged.key.key()).await.0, 201);
        let sql = format!("UPDATE idempotency_records SET {damage} WHERE storage_key = KEY");
        let damaging = holding(&store, &sql, &damaged).await;
        damaging.commit().await.unwrap();
        let (started, ()) = join(damaged.start(&store), acquire_all(&store, &others)).await;
        assert!(!matches!(started, Ok(Written::Yes)), "{damage}");
        let reads = join_all(others.iter().map(|it| store.read(&it.storage_key)));
        let (error, reads) = join(store.get(&damaged.storage_key), reads).await;
        assert_eq!(error.unwrap_err().kind(), kind, "{damage}");
        assert!(reads.into_iter().all(|read| read.unwrap().is_some()));
    }
}

#[tokio::test]
async fn a_write_that_the_server_refuses_fails_no_other_call() {
    let store = store().await;
    let rule = "ALTER TABLE idempotency_records ADD CHECK (head <> 'refused')";
    execute(store.pool(), rule).await;
    let claims = claims("key", 20);
    acquire_all(&store, &claims).await;
    let refused = claims[0].complete(&store, "refused".into());
    let others = (claims[1..].iter()).map(|claim| complete(&store, claim, RESPONSE));
    assert!(join(refused, join_all(others)).await.0.is_err());
    assert_eq!(response_of(&store, &claims[0]).await, RUNNING);
}

#[tokio::test]
async fn large_responses_share_statements_only_up_to_a_mebibyte_and_all_replay() {
    let store = store().await;
    let measure = "
        CREATE TABLE batches (count bigint, bytes bigint);
        CREATE FUNCTION measure() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN
            INSERT INTO batches SELECT count(*), sum(length(head)) FROM written; RETURN NULL; END';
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

    let replays = join_all((claims.iter()).map(|it| response_of(&store, it))).await;
    assert!(replays == Vec::from_iter((0..12).map(response)));
}

#[tokio::test]
async fn a_large_replay_leaves_its_batch() {
    let proxy = Proxy::start(SERVER.port());
    let store = store_behind(&proxy, &SERVER.create_database()).await;
    let claims = claims("key", 32);
    acquire_all(&store, &claims).await;
    let size = |n: usize| if n < 2 { 40 << 10 } else { 10 };
    for (n, claim) in claims.iter().enumerate() {
        complete(&store, claim, vec![0; size(n)].into()).await;
    }
    let before = proxy.round_trips();
    let replays = join_all((claims.iter()).map(|it| response_of(&store, it))).await;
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
        CREATE TRIGGER noted BEFORE INSERT ON idempotency_records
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
            let forwards = join_all(ours.iter().map(|claim| claim.start(&one)));
            let backwards = join_all(theirs.iter().rev().map(|claim| claim.start(&other)));
            let (forwards, backwards) = join(forwards, backwards).await;
            for (a, b) in forwards.into_iter().zip(backwards.into_iter().rev()) {
                let [a, b] = [a, b].map(|it| it.unwrap() == Written::Yes);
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
    let key = claim("key").storage_key;
    let mut stuck = pin!(store.read(&key));
    let brief = timeout(Duration::from_millis(100), &mut stuck).await;
    assert!(brief.is_err());
    let later = timeout(Duration::from_secs(8), store.read(&key)).await;
    assert!(later.unwrap().unwrap().is_none());
}

#[tokio::test]
async fn plans_that_were_made_for_empty_tables_read_no_whole_table_later() {
    let builder = PostgresStore::builder().max_connections(1);
    let builder = builder.purge_interval(HOUR);
    let store = builder.connect(SERVER.create_database()).await.unwrap();
    let note = "
        ALTER TABLE idempotency_records SET (autovacuum_enabled = false);
        ALTER TABLE idempotency_records_entries SET (autovacuum_enabled = false);
        ALTER TABLE idempotency_records_leases SET (autovacuum_enabled = false);
        CREATE TABLE reads (count bigint);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO reads
            SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables; RETURN NULL; END';
        CREATE TRIGGER noted AFTER INSERT OR UPDATE OR DELETE ON idempotency_records
            EXECUTE FUNCTION note()";
    execute(store.pool(), note).await;
    let live_and_end = async |claims: Vec<Claim>| {
        acquire_all(&store, &claims).await;
        join_all(claims.iter().map(|claim| renew(&store, claim))).await;
        join_all(claims.iter().map(|claim| step(&store, claim))).await;
        store.read(&claims[0].storage_key).await.unwrap().unwrap();
        join_all(claims.iter().map(|claim| complete(&store, claim, RESPONSE))).await;
        join_all(
            claims
                .iter()
                .map(|claim| assert_replays(&store, claim.key.key())),
        )
        .await;
        let mut free = Write::new(Purpose::Free, "free".into(), Expiry::In(HOUR));
        (free.clears, free.entries_seen) = (true, Some(1));
        assert_eq!(claims[0].write(&store, free).await.unwrap(), Written::Yes);
    };
    live_and_end(claims("quiet", 1)).await;
    execute(store.pool(), "VACUUM ANALYZE").await;
    // The server keeps a plan from a statement's sixth run on.
    for round in 0..8 {
        live_and_end(claims(&format!("quiet {round}/"), 2)).await;
    }
    let burst = "
        INSERT INTO idempotency_records (storage_key, format, claimed_at, expires_at, queue)
        SELECT sha256(int4send(n)), 3, now(), now() + '1 day', 1 FROM generate_series(1, 5000) n;
        INSERT INTO idempotency_records_leases (storage_key, format, settled_owners, expires_at)
        SELECT sha256(int4send(n)), 1, '', now() + '1 day' FROM generate_series(1, 5000) n;
        INSERT INTO idempotency_records_entries (storage_key, id, value)
        SELECT sha256(int4send(n)), 1, '' FROM generate_series(1, 5000) n";
    execute(store.pool(), burst).await;
    // The burst has noted its own reads too.
    execute(store.pool(), "DELETE FROM reads").await;
    live_and_end(claims("busy", 10)).await;
    let most = select(store.pool(), "SELECT max(count) FROM reads").await;
    assert!(most.parse::<u32>().unwrap() < 1000, "{most} rows were read");
}
