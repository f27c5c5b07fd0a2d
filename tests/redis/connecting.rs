use test_servers::{
    Certificates, Folder, Port, Redis, RedisCluster, RedisConfig, RedisSentinel, wait_until,
};
use tower_idempotency::{
    RedisStore,
    store::ConnectErrorKind::{self, Authentication, InvalidOptions, Unreachable, Unusable},
};

use crate::{
    conformance::conforms,
    support::{
        assert_no_script_was_denied, assert_replays, connect, documented_rules, keys, name, place,
        raw, run_first,
    },
};

const PASSWORD: &str = "s3cret/with@every:sign#+?";

async fn assert_works(url: &str) {
    let store = connect(url).await;
    for key in keys("works") {
        run_first(&store, &key).await;
        assert_replays(&store, &key).await;
    }
    assert!(!format!("{store:?}").contains("s3cret"));
}

async fn assert_refused(url: &str, kind: ConnectErrorKind, cause: &str) {
    let error = RedisStore::connect(url).await.unwrap_err();
    let text = format!("{error} {error:?}");
    assert_eq!(error.kind(), kind, "{url}: {text}");
    assert!(text.contains(cause), "{url}: {text}");
    assert!(!text.contains("s3cret"), "{url}: {text}");
}

fn trusting(url: &str, certificates: &Certificates) -> String {
    let separator = if url.contains('?') { '&' } else { '?' };
    let file = certificates.authority();
    format!("{url}{separator}ca_file={}", file.display())
}

#[tokio::test]
async fn a_malformed_url_is_explained_without_its_password() {
    for (url, cause) in [
        ("", "must start with redis://"),
        ("localhost:6379", "must start with redis://"),
        ("redis-cluster://:s3cret@127.0.0.1:1", "+cluster"),
        ("redis://", "no host"),
        ("redis://:s3cret@127.0.0.1:99999", "invalid port"),
        ("redis://user:s3cret", "invalid port"),
        ("redis://:s3cret/s3cret@127.0.0.1:1", "%2F"),
        ("redis://s3cret:1?s3cret@127.0.0.1:1", "%3F"),
        ("redis://s3cret:1#s3cret@127.0.0.1:1", "%23"),
        ("redis://:s3cret%ff@127.0.0.1:1", "not UTF-8"),
        ("redis://127.0.0.1:1/s3cret", "must be a number"),
        ("redis://127.0.0.1:1?prefx=a", "`prefix`"),
        ("redis://127.0.0.1:1?accept_loss=yes", "true or false"),
        ("redis://127.0.0.1:1?ca_file=a", "with TLS"),
        (
            "rediss://127.0.0.1:1?ca_file=/missing",
            "cannot read `ca_file`",
        ),
        ("redis://127.0.0.1:1,127.0.0.1:2", "redis+cluster://"),
        ("redis+sentinel://:s3cret@127.0.0.1:1", "name is missing"),
    ] {
        assert_refused(url, InvalidOptions, cause).await;
    }
}

#[tokio::test]
async fn a_closed_port_and_a_frozen_server_are_unreachable() {
    let port = Port::reserve();
    let address = port.address().to_string();
    for scheme in ["redis", "rediss", "redis+cluster"] {
        let url = format!("{scheme}://:s3cret@{address}");
        assert_refused(&url, Unreachable, &address).await;
    }
    let url = format!("redis+sentinel://{address}/main");
    assert_refused(&url, Unreachable, "refused").await;

    let redis = Redis::start();
    redis.pause();
    assert_refused(&redis.url(), Unreachable, "timed out").await;
}

#[tokio::test]
async fn only_the_right_password_connects() {
    let redis = Redis::start_with(RedisConfig::new().password(PASSWORD));
    assert_works(&redis.url()).await;
    let url = |login| format!("redis://{login}127.0.0.1:{}", redis.port());
    assert_refused(&url(":s3cret@"), Authentication, "WRONGPASS").await;
    assert_refused(&url(""), Authentication, "needs a password").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_user_needs_only_the_documented_commands() {
    let config = RedisConfig::new().line(format!("user app {}", documented_rules()));
    let redis = Redis::start_with(config.line("user reader on >s3cret ~* +@read"));
    let url = |user| format!("redis://{user}:s3cret@127.0.0.1:{}/2", redis.port());
    conforms(connect(&url("app")).await).await;
    assert_no_script_was_denied(&redis);
    let url = url("reader").replace("/2", "");
    assert_refused(&url, Unusable, "eval").await;
}

#[tokio::test]
async fn the_url_chooses_database_prefix_and_socket() {
    let folder = Folder::create();
    let socket = folder.path().join("redis.sock");
    let redis = Redis::start_with(RedisConfig::new().line(format!("unixsocket {socket:?}")));
    let url = format!("valkey://localhost:{}/3?prefix=a%20b+:", redis.port());
    run_first(&connect(&url).await, "order").await;
    let expected = format!("a b+:{}", place("order"));
    assert_eq!(redis.cli(&["-n", "3", "KEYS", "*"]), expected);

    let store = connect(&format!("redis+unix://{}?db=3", socket.display())).await;
    assert_replays(&store.clone().prefix("a b+:"), "order").await;
    run_first(&store, "order").await;
    assert_eq!(redis.cli(&["-n", "3", "EXISTS", &name("order")]), "1");
}

#[tokio::test]
async fn tls_verifies_the_server_and_can_identify_the_client() {
    let redis = Redis::start_with(RedisConfig::new().tls().password(PASSWORD));
    let (url, certificates) = (redis.url(), redis.certificates());
    let stranger = Certificates::generate();
    assert_refused(&trusting(&url, &stranger), Unreachable, "certificate").await;
    assert_refused(&url.replace("rediss", "redis"), Unreachable, "rediss://").await;
    connect(&trusting(&url, certificates)).await;

    redis.cli(&["CONFIG", "SET", "tls-auth-clients", "yes"]);
    let url = trusting(&url, certificates);
    assert_refused(&url, Unreachable, "ertificate").await;
    let (certificate, key) = (certificates.certificate(), certificates.key());
    let (certificate, key) = (certificate.display(), key.display());
    assert_works(&format!("{url}&cert_file={certificate}&key_file={key}")).await;
}

#[tokio::test]
async fn a_cluster_connects_with_tls_and_a_password_from_any_one_node() {
    let cluster = RedisCluster::start_with(&RedisConfig::new().tls().password(PASSWORD));
    let url = trusting(&cluster.url(), cluster.nodes[0].certificates());
    let closed = Port::reserve();
    assert_works(&url.replace('@', &format!("@{},", closed.address()))).await;
    assert_refused(&url.replace("with", "wrong"), Authentication, "WRONGPASS").await;

    let node = &cluster.nodes[1];
    let store = connect(&trusting(&node.url(), node.certificates())).await;
    for key in keys("works") {
        assert_replays(&store, &key).await;
    }
}

#[tokio::test]
async fn sentinels_connect_with_tls_and_passwords_while_one_is_down() {
    let config = RedisConfig::new().tls().password(PASSWORD);
    let mut servers = RedisSentinel::start_with(&config.line("replica-priority 0"));
    let url = trusting(&servers.url(), servers.nodes[0].certificates());
    let wrong = url.replace("password=s3cret", "password=s3cret2");
    assert_refused(&wrong, Authentication, "sentinel_password").await;
    assert_refused(&url.replace("/main", "/other"), Unusable, "\"other\"").await;
    servers.sentinels[0].kill();
    assert_works(&url).await;
}

#[tokio::test]
async fn a_server_of_the_wrong_kind_is_named() {
    let servers = RedisSentinel::start();
    assert_refused(&servers.sentinels[0].url(), Unusable, "redis+sentinel://").await;
    assert_refused(&servers.nodes[1].url(), Unusable, "replica").await;
    let url = servers.nodes[0].url().replace("redis", "redis+cluster");
    assert_refused(&url, Unusable, "not a cluster").await;
}

#[tokio::test]
async fn a_server_that_is_loading_busy_or_crowded_is_unreachable() {
    let slow = "enable-debug-command yes\nkey-load-delay 100000\nrdbcompression no\n\
        loading-process-events-interval-bytes 1024\nbusy-reply-threshold 1";
    let endless: [(&[&str], _); 2] = [
        (&["DEBUG", "RELOAD"], "LOADING"),
        (&["EVAL", "while true do end", "0"], "BUSY"),
    ];
    for (command, state) in endless {
        let redis = Redis::start_with(RedisConfig::new().line(slow));
        redis.cli(&["DEBUG", "POPULATE", "600", "key", "2000"]);
        let mut client = raw(&redis.url());
        let command = redis::Cmd::new().arg(command).get_packed_command();
        client.send_packed_command(&command).unwrap();
        wait_until("it is occupied", || {
            redis.cli(&["GET", "key"]).contains(state)
        });
        let error = RedisStore::connect(redis.url()).await.unwrap_err();
        assert_eq!(error.kind(), Unreachable, "{error}");
    }

    let redis = Redis::start();
    let mut only = raw(&redis.url());
    let limit = ["CONFIG", "SET", "maxclients", "1"];
    redis::Cmd::new().arg(&limit).exec(&mut only).unwrap();
    let error = RedisStore::connect(redis.url()).await.unwrap_err();
    assert_eq!(error.kind(), Unreachable, "{error}");
}
