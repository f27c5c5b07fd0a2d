//! Servers that speak Redis's protocol and take only some of its commands.

use redis::{
    Cmd, Commands, Pipeline, RedisFuture, Value,
    aio::{ConnectionLike, MultiplexedConnection},
};
use test_servers::{Redis, RedisCluster, RedisConfig};
use tower_idempotency::{
    RedisStore, Store,
    store::{ConnectError, ConnectErrorKind, Filter, Forget, StoreAdmin},
};

use crate::{
    shop::Shop,
    support::{
        assert_no_script_was_denied, assert_replays, claim, connect, documented_rules, name,
        own_connection, place, put, raw, resumable, run_first,
    },
};

/// A real server behind a front that refuses the commands whose bytes `refuses` picks.
#[derive(Clone)]
struct Picky {
    server: MultiplexedConnection,
    refuses: fn(&str) -> bool,
}

impl ConnectionLike for Picky {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        if (self.refuses)(&String::from_utf8_lossy(&command.get_packed_command())) {
            return Box::pin(async { redis::parse_redis_value(b"-ERR not on this server\r\n") });
        }
        self.server.req_packed_command(command)
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        commands: &'a Pipeline,
        offset: usize,
        count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        self.server.req_packed_commands(commands, offset, count)
    }

    fn get_db(&self) -> i64 {
        self.server.get_db()
    }
}

async fn picky(redis: &Redis, refuses: fn(&str) -> bool) -> Result<RedisStore, ConnectError> {
    let server = own_connection(&redis.url()).await;
    RedisStore::from_connection(Picky { server, refuses }).await
}

fn assert_unusable(connected: Result<RedisStore, ConnectError>, cause: &str) {
    let error = connected.unwrap_err();
    assert_eq!(error.kind(), ConnectErrorKind::Unusable);
    assert!(error.to_string().contains(cause), "{error}");
}

#[tokio::test]
async fn a_server_that_refuses_scripts_without_a_key_works() {
    let redis = Redis::start();
    let has_no_key = |text: &str| {
        let words: Vec<_> = text.split("\r\n").collect();
        words[2].starts_with("EVAL") && words[6] == "0"
    };
    let store = picky(&redis, has_no_key).await.unwrap();
    run_first(&store, "order").await;
    assert_replays(&store, "order").await;
}

#[tokio::test]
async fn a_server_without_script_flags_or_set_nx_get_is_refused_with_the_reason() {
    let redis = Redis::start();
    let connected = picky(&redis, |text| text.contains("#!lua")).await;
    assert_unusable(connected, "a Lua script that requests need");
    let connected = picky(&redis, |text| text.contains("NX\r\n$3\r\nGET")).await;
    assert_unusable(connected, "SET … NX GET");
    let connected = picky(&redis, |text| text.contains("EVALSHA")).await;
    assert_unusable(connected, "not on this server");
}

#[tokio::test]
async fn a_server_that_lacks_a_command_of_the_scripts_is_refused() {
    for command in ["TYPE", "PEXPIRETIME", "TIME", "GET"] {
        let redis =
            Redis::start_with(RedisConfig::new().line(format!("rename-command {command} ''")));
        assert_unusable(RedisStore::connect(redis.url()).await, "that requests need");
    }
}

#[tokio::test]
async fn the_check_leaves_nothing_behind() {
    let redis = Redis::start();
    connect(&redis.url()).await;
    assert_eq!(redis.cli(&["DBSIZE"]), "0");
}

#[tokio::test]
async fn a_server_that_takes_no_writes_for_now_still_connects_and_replays() {
    for setting in ["maxmemory", "min-replicas-to-write"] {
        let redis = Redis::start();
        run_first(&connect(&redis.url()).await, "order").await;
        redis.cli(&["CONFIG", "SET", setting, "1"]);
        assert_replays(&connect(&redis.url()).await, "order").await;
    }
}

#[tokio::test]
async fn a_user_may_be_confined_to_a_prefix_that_is_set_after_connecting() {
    let rules = documented_rules().replace("idempotency:", "shop:");
    let redis = Redis::start_with(RedisConfig::new().line(format!("user app {rules}")));
    let store = connect(&format!("redis://app:s3cret@127.0.0.1:{}", redis.port())).await;
    run_first(&store.prefix("shop:"), "order").await;
}

/// A server whose user `app` has the rules that the manual of 0.1.0 gave.
async fn with_the_first_rules() -> (Redis, RedisStore) {
    let user = "user app on >s3cret ~idempotency:* +set +get +getrange +strlen +pttl +pexpire \
        +pexpiretime +del +scan +time +eval +evalsha +ping +info +select +cluster|slots +asking";
    let redis = Redis::start_with(RedisConfig::new().line(user));
    let store = connect(&format!("redis://app:s3cret@127.0.0.1:{}", redis.port())).await;
    (redis, store)
}

#[tokio::test]
async fn plain_routes_need_no_more_than_the_first_rules() {
    let (redis, store) = with_the_first_rules().await;
    let shop = Shop::new(store.clone());
    assert_eq!(shop.send("/refuse", "order").await, 401);
    for _ in 0..2 {
        assert_eq!(shop.send("/plain", "order").await, 200);
    }
    shop.leave_running("/plain", "running").await;
    assert_eq!(shop.send("/plain", "running").await, 409);
    assert_eq!(shop.starts(), 3);
    let page = store.list(&Filter::new(), None).await.unwrap();
    assert_eq!(page.entries.len(), 2);
    assert!(store.forget(&place("order"), Forget::Always).await.unwrap());
    store.check_health().await.unwrap();
    assert_no_script_was_denied(&redis);
}

#[tokio::test]
async fn a_user_who_may_not_write_a_hash_is_told_so_and_loses_no_record() {
    let (redis, store) = with_the_first_rules().await;
    let mut raw = raw(&redis.url());
    let () = raw.set_ex(name("old"), b"\x02Old", 3600).unwrap();
    for grant in ["+hget", "+hset", "+pexpireat"] {
        for key in ["old", "new"] {
            let error = put(&store, key, &resumable(claim())).await.unwrap_err();
            assert!(error.to_string().contains(grant), "{error}");
        }
        assert_eq!(redis.cli(&["KEYS", "*"]), name("old"));
        assert_eq!(raw.get::<_, Vec<u8>>(name("old")).unwrap(), b"\x02Old");
        redis.cli(&["ACL", "SETUSER", "app", grant]);
    }
    put(&store, "old", &resumable(claim())).await.unwrap();
}

#[tokio::test]
async fn a_clusters_user_with_the_documented_rules_reaches_a_slot_that_is_moving() {
    let user = format!("user app {}", documented_rules());
    let cluster = RedisCluster::start_with(&RedisConfig::new().line(user));
    let store = connect(&cluster.url().replace("://", "://app:s3cret@")).await;
    let slot = cluster.nodes[0].cli(&["CLUSTER", "KEYSLOT", &name("order")]);
    let (source, others): (Vec<_>, Vec<_>) =
        (cluster.nodes.iter()).partition(|node| node.cli(&["EXISTS", &name("order")]) == "0");
    let [from, to] = [source[0], others[0]].map(|node| node.cli(&["CLUSTER", "MYID"]));
    others[0].cli(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &from]);
    source[0].cli(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &to]);
    run_first(&store, "order").await;
    assert_eq!(others[0].cli(&["DBSIZE"]), "1");
}
