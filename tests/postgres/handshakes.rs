use std::time::Duration;

use test_servers::{Postgres, Proxy};
use tokio::time::timeout;
use tower_idempotency::PostgresStore;

use crate::sql::claim;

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
