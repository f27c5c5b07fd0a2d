//! Sends commands to one primary in batches, and answers them once its replicas have their effects.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use redis::{Cmd, ConnectionAddr, RedisResult, Value};

use super::{
    super::{
        connection::Connection,
        error::{unreachable, within},
        node::PATIENCE,
        pipelines::{io_error, pipeline, size},
    },
    link::{Link, Shared},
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

pub(super) struct Primary {
    pub(super) connection: Arc<Connection>,
    /// For a key whose slot is on its way to this primary.
    pub(super) asking: Arc<Connection>,
    waiter: Arc<Waiter>,
}

struct Waiter {
    link: Arc<Link>,
    /// Why the last wait failed, until the replicas answer again.
    trouble: Mutex<Option<StoreError>>,
}

struct Call {
    command: Cmd,
    is_asking: bool,
}

/// Each command's reply, and whether the replicas have what those did.
type Replies = (Vec<Value>, RedisResult<()>);

impl Primary {
    /// In a cluster, `node` is its address and has this many `replicas`.
    pub(super) fn start(
        shared: &Arc<Shared>,
        node: Option<ConnectionAddr>,
        replicas: usize,
    ) -> Arc<Self> {
        let waiter = Arc::new(Waiter {
            link: Link::start(shared, node, replicas),
            trouble: Mutex::default(),
        });
        let runner = Arc::clone(&waiter);
        let run = move |calls| Arc::clone(&runner).run(calls);
        let batcher = Arc::new(Batcher::new(BATCHES, run));
        let [connection, asking] = [false, true].map(|is_asking| {
            let batcher = Arc::clone(&batcher);
            Arc::new(Connection::Custom(Box::new(move |command| {
                let (batcher, size, command) =
                    (Arc::clone(&batcher), size(command), command.clone());
                let reply = async move { batcher.submit(Call { command, is_asking }, size).await };
                Box::pin(async { Ok(reply.await.map_err(io_error)?) })
            })))
        });
        Arc::new(Self {
            connection,
            asking,
            waiter,
        })
    }

    pub(super) fn link(&self) -> &Link {
        &self.waiter.link
    }

    pub(super) fn trouble(&self) -> Option<StoreError> {
        self.waiter.trouble()
    }
}

impl Waiter {
    fn trouble(&self) -> Option<StoreError> {
        self.trouble.lock().as_ref().map(StoreError::duplicate)
    }

    async fn run(self: Arc<Self>, calls: Vec<Call>) -> Results<Value> {
        if let Some(error) = self.trouble() {
            return Err(error);
        }
        let (mut commands, mut are_calls) = (Vec::new(), Vec::new());
        for Call { command, is_asking } in calls {
            if is_asking {
                commands.push(redis::cmd("ASKING"));
                are_calls.push(false);
            }
            commands.push(command);
            are_calls.push(true);
        }
        let (replies, awaited) = self.send_and_wait(commands).await;
        let trouble = awaited.err().map(StoreError::unavailable);
        if let Some(trouble) = &trouble {
            *self.trouble.lock() = Some(trouble.duplicate());
            self.link.shared.moved.notify_one();
            tokio::spawn(recover(Arc::downgrade(&self)));
            if replies.is_empty() {
                return Err(trouble.duplicate());
            }
        }
        let replies = (replies.into_iter().zip(are_calls)).filter(|(_, is_call)| *is_call);
        let answer = |(reply, _)| match (&trouble, reply) {
            // An error, such as a demoted node's redirect, acknowledges nothing.
            (None, reply) | (_, reply @ Value::ServerError(_)) => Ok(reply),
            (Some(trouble), _) => Err(trouble.duplicate()),
        };
        Ok(replies.map(answer).collect())
    }

    /// Sends them once more if the connection has dropped, or the server is no longer the primary.
    async fn send_and_wait(&self, mut commands: Vec<Cmd>) -> Replies {
        let (mut state, mut may_resend) = (self.link.state.lock().await, !commands.is_empty());
        loop {
            let (mut connection, needed) = match self.link.open(&mut state).await {
                Ok(open) => open,
                Err(error) => return (Vec::new(), Err(error)),
            };
            let (count, mut batch) = (commands.len(), pipeline(commands));
            batch.cmd("WAIT").arg(needed).arg(LONGEST_WAIT_MS);
            let sent = within(
                PATIENCE,
                connection.send_packed_commands(&batch, 0, count + 1),
            );
            let (replies, answered) = match sent.await {
                Ok(mut replies) => {
                    let answered = replies.pop().unwrap_or_default().extract_error();
                    (replies, answered)
                }
                Err(error) => (Vec::new(), Err(error)),
            };
            let error = match answered {
                Ok(answered) => return (replies, check_count(&answered, needed)),
                Err(error) => error,
            };
            // A demoted primary refuses `WAIT` with no code of its own, so any failure may mean that.
            state.hang_up();
            let has_redirects = self.link.is_in_cluster() && !replies.is_empty();
            if !may_resend || error.is_timeout() || has_redirects {
                return (replies, Err(error));
            }
            (commands, may_resend) = (batch.cmd_iter().take(count).cloned().collect(), false);
        }
    }
}

fn check_count(answered: &Value, needed: usize) -> RedisResult<()> {
    match redis::from_redis_value_ref::<usize>(answered)? {
        answered if answered >= needed => Ok(()),
        answered => Err(unreachable(format!(
            "{answered} Redis replicas answered, and a write needs {needed} to outlast a failover; \
             `wait_for_replicas=0` gives that up"
        ))),
    }
}

async fn recover(waiter: Weak<Waiter>) {
    while let Some(waiter) = waiter.upgrade() {
        let (_, awaited) = waiter.send_and_wait(Vec::new()).await;
        let is_over = awaited.is_ok();
        *waiter.trouble.lock() = awaited.err().map(StoreError::unavailable);
        if is_over {
            return;
        }
        tokio::time::sleep(RECOVERY_PAUSE).await;
    }
}
