use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use test_servers::{Postgres, Proxy, wait_until};
use tokio::{task::yield_now, time::timeout};
use tower_idempotency::{PostgresStore, Store, store::Scan};

use crate::{SERVER, sql::claim};

#[tokio::test]
async fn the_store_reconnects_though_every_handshake_outlasts_its_operation() {
    let postgres = Postgres::start_with(&["pre_auth_delay=1"]);
    let proxy = Proxy::start(postgres.port());
    let store = PostgresStore::connect(proxy.reroute(&postgres.url())).await;
    let store = store.unwrap();
    proxy.cut();

    let mut answers = 0;
    for _ in 0..100 {
        let answer = timeout(Duration::from_millis(500), claim("key").start(&store)).await;
        answers += usize::from(matches!(answer, Ok(Ok(_))));
        // The first answers could have come before the cut took effect.
        if answers == 10 {
            return;
        }
    }
    panic!("the store never reconnected");
}

#[tokio::test]
async fn a_connection_that_died_as_an_earlier_call_opened_it_is_replaced() {
    const LAST_STATEMENT: &str = "SET enable_seqscan";
    static IS_SENT: AtomicBool = AtomicBool::new(false);
    let (url, proxy) = (SERVER.create_database(), Proxy::start(SERVER.port()));
    let store = PostgresStore::connect(proxy.reroute(&url)).await.unwrap();
    proxy.cut();
    proxy.delay_requests(Duration::from_millis(50));
    proxy.edit_requests(|request| {
        let is_last = String::from_utf8_lossy(request).contains(LAST_STATEMENT);
        IS_SENT.fetch_or(is_last, Ordering::SeqCst);
    });
    let nearly_open = async {
        while !IS_SENT.load(Ordering::SeqCst) {
            // Repeated, because the first calls may come before the cut takes effect.
            tokio::select! {
                page = store.scan(Scan::All, None, 1) => drop(page.unwrap()),
                () = async { while !IS_SENT.load(Ordering::SeqCst) { yield_now().await } } => {}
            }
        }
    };
    timeout(Duration::from_secs(60), nearly_open).await.unwrap();

    // This blocks the runtime, so the handshake's last answer is read only after the next call began.
    let answered = format!(
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() \
        AND state = 'idle' AND query LIKE '{LAST_STATEMENT}%'"
    );
    wait_until("it is answered", || SERVER.psql(&url, &answered) != "0");
    proxy.cut();
    store.scan(Scan::All, None, 1).await.unwrap();
}
