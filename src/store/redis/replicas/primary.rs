//! Sends commands to one primary in batches, and answers them once its replicas have their effects.

use std::{
    io,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use redis::{Arg, Cmd, Pipeline, Value, cluster_routing::Slot};

use super::super::{
    connection::{Connection, Managed},
    error::unexpected_reply,
};
use crate::store::{
    StoreError,
    batcher::{Batcher, Limits, Results},
};

/// Shorter than a claim's wait for its turn, so replays that queue behind these are not refused.
const LONGEST_WAIT_MS: u64 = 500;
const RECOVERY_PAUSE: Duration = Duration::from_millis(50);

/// `WAIT` holds up its connection, so a second batch would gain nothing.
const BATCHES: Limits = Limits {
    batches_at_once: 1,
    calls_per_batch: 256,
    drops_unwanted: false,
};

pub(in super::super) struct Primary {
    connection: Arc<Connection>,
    link: Arc<Link>,
}

struct Link {
    connection: Arc<Managed>,
    /// In a cluster, one of the primary's slots.
    slot: Option<Slot>,
    replicas: usize,
    /// Why the last wait failed, until the replicas answer again.
    trouble: Mutex<Option<StoreError>>,
}

impl Primary {
    pub(super) fn start(connection: Arc<Managed>, slot: Option<Slot>, replicas: usize) -> Self {
        let link = Arc::new(Link {
            connection,
            slot,
            replicas,
            trouble: Mutex::default(),
        });
        let shared = Arc::clone(&link);
        let run = move |commands| Arc::clone(&shared).run(commands);
        let batcher = Arc::new(Batcher::new(BATCHES, run));
        let connection = Arc::new(Connection::Custom(Box::new(move |command| {
            let batcher = Arc::clone(&batcher);
            let reply = async move { batcher.submit(command.clone(), size(command)).await };
            Box::pin(async { Ok(reply.await.map_err(io_error)?) })
        })));
        Self { connection, link }
    }

    pub(in super::super) fn connection(&self) -> Arc<Connection> {
        Arc::clone(&self.connection)
    }

    pub(super) fn trouble(&self) -> Option<StoreError> {
        self.link.trouble()
    }
}

impl Link {
    fn trouble(&self) -> Option<StoreError> {
        self.trouble.lock().as_ref().map(StoreError::duplicate)
    }

    async fn run(self: Arc<Self>, commands: Vec<Cmd>) -> Results<Value> {
        if let Some(error) = self.trouble() {
            return Err(error);
        }
        self.send_and_wait(commands).await.inspect_err(|error| {
            *self.trouble.lock() = Some(error.duplicate());
            tokio::spawn(recover(Arc::downgrade(&self)));
        })
    }

    async fn send_and_wait(&self, commands: Vec<Cmd>) -> Results<Value> {
        let mut batch = Pipeline::with_capacity(commands.len() + 1);
        for command in commands {
            batch.add_command(command);
        }
        batch.cmd("WAIT").arg(self.replicas).arg(LONGEST_WAIT_MS);
        let replies = self.connection.send_together(batch, self.slot).await;
        let (replies, Value::Int(answered)) = replies.map_err(StoreError::unavailable)? else {
            return Err(unexpected_reply());
        };
        let needed = self.replicas;
        if !usize::try_from(answered).is_ok_and(|answered| answered >= needed) {
            return Err(StoreError::unavailable(format!(
                "{answered} Redis replicas answered, and `wait_for_replicas` needs {needed}"
            )));
        }
        Ok(replies.into_iter().map(Ok).collect())
    }
}

fn size(command: &Cmd) -> usize {
    let size = |argument: Arg<&[u8]>| match argument {
        Arg::Simple(bytes) => bytes.len(),
        _ => 0,
    };
    command.args_iter().map(size).sum()
}

/// Commands fail with the driver's errors, which the store then wraps again.
fn io_error(error: StoreError) -> io::Error {
    io::Error::other(error.into_cause())
}

async fn recover(link: Weak<Link>) {
    while let Some(link) = link.upgrade() {
        let trouble = link.send_and_wait(Vec::new()).await.err();
        let is_over = trouble.is_none();
        *link.trouble.lock() = trouble;
        if is_over {
            return;
        }
        tokio::time::sleep(RECOVERY_PAUSE).await;
    }
}
