//! Sends concurrent commands to one server together.
//!
//! The driver writes a command as soon as it has one. With several workers that is nearly a system call
//! for each, here and in the server.

use std::io;

use redis::{Arg, Cmd, Pipeline, RedisResult, Value, aio::MultiplexedConnection};
use tokio::runtime::Handle;

use crate::store::{
    StoreError,
    batcher::{Batcher, Limits},
};

const BATCHES: Limits = Limits {
    // They share a connection, and the engine limits how many calls there are. While the server is slow
    // each call is a batch.
    batches_at_once: usize::MAX,
    // With more, this process and the server take turns where they could work at once.
    calls_per_batch: 16,
    drops_unwanted: true,
};

pub(super) struct Pipelines(Batcher<Cmd, RedisResult<Value>>);

impl Pipelines {
    /// Call it in the runtime that drives `connection`.
    pub(super) fn new(connection: MultiplexedConnection) -> Self {
        let batcher = Batcher::new(BATCHES, move |commands| {
            let replies = send_together(connection.clone(), commands);
            async { Ok(replies.await.into_iter().map(Ok).collect()) }
        });
        Self(batcher.on(Handle::current()))
    }

    pub(super) async fn send(&self, command: &Cmd) -> RedisResult<Value> {
        let reply = self.0.submit(command.clone(), size(command)).await;
        reply.map_err(io_error)?
    }
}

async fn send_together(
    mut connection: MultiplexedConnection,
    commands: Vec<Cmd>,
) -> Vec<RedisResult<Value>> {
    let count = commands.len();
    match (connection.send_packed_commands(&pipeline(commands), 0, count)).await {
        Ok(replies) => replies.into_iter().map(Ok).collect(),
        Err(error) => vec![Err(error); count],
    }
}

pub(super) fn pipeline(commands: Vec<Cmd>) -> Pipeline {
    let mut pipeline = Pipeline::with_capacity(commands.len());
    for command in commands {
        pipeline.add_command(command);
    }
    pipeline
}

pub(super) fn size(command: &Cmd) -> usize {
    let size = |argument: Arg<&[u8]>| match argument {
        Arg::Simple(bytes) => bytes.len(),
        _ => 0,
    };
    command.args_iter().map(size).sum()
}

/// Commands fail with the driver's errors, which the store then wraps again.
pub(super) fn io_error(error: StoreError) -> io::Error {
    io::Error::other(error.into_cause())
}
