//! The servers do what other tests rely on.

use std::net::TcpStream;

use test_servers::{Postgres, Proxy, Redis, RedisConfig};

#[test]
fn postgres_keeps_its_rows_through_a_pause_and_a_kill() {
    let mut postgres = Postgres::start_tls();
    let proxy = Proxy::start(postgres.port());
    let url = proxy.reroute(&postgres.create_database());
    postgres.psql(&url, "CREATE TABLE numbers AS SELECT 7");
    postgres.pause();
    postgres.resume();
    postgres.kill();
    postgres.restart();
    assert_eq!(postgres.psql(&url, "TABLE numbers"), "7");
}

#[test]
fn redis_survives_a_kill_and_stops_when_dropped() {
    let mut redis = Redis::start_with(RedisConfig::new().password("p@ss").tls());
    redis.cli(&["SET", "number", "7"]);
    redis.kill();
    redis.restart();
    assert_eq!(redis.cli(&["GET", "number"]), "7");

    let connection = TcpStream::connect(("127.0.0.1", redis.port())).unwrap();
    redis.pause();
    drop(redis);
    assert!(!matches!(connection.peek(&mut [0]), Ok(1..)));
}
