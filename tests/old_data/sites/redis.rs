//! A line for each key: its name, its expiry in Unix milliseconds, and its value in hexadecimal.
//! A hash has its fields and their values in turn.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use redis::{Commands, Connection};
use test_servers::Redis;
use tower_idempotency::{RedisStore, store::async_trait};

use super::{SharedStore, Site};

pub(crate) struct Server(Redis);

impl Server {
    pub(crate) fn new() -> Self {
        Self(Redis::start())
    }

    fn connection(&self) -> Connection {
        let client = redis::Client::open(self.0.url()).unwrap();
        client.get_connection().unwrap()
    }
}

#[async_trait(?Send)]
impl Site for Server {
    async fn load(&self, fixture: &[u8]) {
        let mut commands = redis::pipe();
        for line in str::from_utf8(fixture).unwrap().lines() {
            let mut words = line.split(' ');
            let (name, expiry) = (words.next().unwrap(), words.next().unwrap());
            let value = Vec::from_iter(words.map(|word| hex::decode(word).unwrap()));
            let write = if value.len() == 1 { "SET" } else { "HSET" };
            commands.cmd(write).arg(name).arg(value);
            commands.cmd("PEXPIREAT").arg(name).arg(expiry);
        }
        commands.exec(&mut self.connection()).unwrap();
    }

    async fn dump(&self) -> Vec<u8> {
        let mut redis = self.connection();
        let mut names: Vec<String> = redis.keys("*").unwrap();
        names.sort();
        let mut lines = String::new();
        for name in names {
            let expiry: i64 = redis.pexpire_time(&name).unwrap();
            let value = match redis.get::<_, Vec<u8>>(&name) {
                Ok(string) => vec![string],
                Err(_) => {
                    let hash: BTreeMap<Vec<u8>, Vec<u8>> = redis.hgetall(&name).unwrap();
                    hash.into_iter().flat_map(<[_; 2]>::from).collect()
                }
            };
            let value = Vec::from_iter(value.iter().map(hex::encode)).join(" ");
            lines += &format!("{name} {expiry} {value}\n");
        }
        lines.into()
    }

    async fn connect(&self, _: Duration) -> SharedStore {
        Arc::new(RedisStore::connect(self.0.url()).await.unwrap())
    }
}
