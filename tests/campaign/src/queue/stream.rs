//! The queue, as its producer and its operator see it.

use redis::{Client, Connection, TypedCommands};
use test_servers::Redis;

use super::names::{DEAD_LETTERS, EVENT_ID, GROUP, PAYLOAD, REASON, STREAM};

pub(super) struct Stream(Connection);

impl Stream {
    pub(super) fn connect(server: &Redis) -> Self {
        let client = Client::open(server.url()).unwrap();
        Self(client.get_connection().unwrap())
    }

    pub(super) fn publish(&mut self, keys: &[u64]) {
        let mut entries = redis::pipe();
        for key in keys {
            let fields = [
                (EVENT_ID, key.to_string()),
                (PAYLOAD, format!("{key} mugs")),
            ];
            entries.xadd(STREAM, "*", &fields);
        }
        entries.exec(&mut self.0).unwrap();
    }

    pub(super) fn entries(&mut self) -> usize {
        self.0.xlen(STREAM).unwrap()
    }

    /// Whether every entry has been delivered and acknowledged.
    pub(super) fn is_worked_off(&mut self) -> bool {
        let groups = self.0.xinfo_groups(STREAM).unwrap().groups;
        (groups.iter()).any(|it| it.name == GROUP && it.lag == Some(0) && it.pending == 0)
    }

    /// Each one's key and reason.
    pub(super) fn dead_letters(&mut self) -> Vec<(u64, String)> {
        let letters = self.0.xrange_all(DEAD_LETTERS).unwrap().ids;
        (letters.iter())
            .map(|letter| letter.get(EVENT_ID).zip(letter.get(REASON)).unwrap())
            .collect()
    }
}
