//! A Redis Stream with a consumer group, as a queue that redelivers.

use std::time::Duration;

use redis::{
    AsyncConnectionConfig, AsyncTypedCommands, Client, RedisResult,
    aio::MultiplexedConnection,
    streams::{StreamAutoClaimOptions, StreamId, StreamReadOptions},
};

use crate::names::{DEAD_LETTERS, EVENT_ID, GROUP, PAYLOAD, REASON, STREAM};

/// One delivery of a stream entry.
pub(crate) struct Message {
    /// New for each publication, so it is of no use as a key.
    entry_id: String,
    /// The producer's id, which it repeats when it publishes twice.
    pub(crate) event_id: String,
    pub(crate) payload: Vec<u8>,
}

/// One consumer's end of the queue. It has its own connection, because a read blocks that.
pub(crate) struct Queue {
    redis: MultiplexedConnection,
    consumer: String,
    visibility_timeout: Duration,
    /// How far the search for overdue entries has come.
    cursor: String,
}

impl Queue {
    /// A message that is not acknowledged within `visibility_timeout` is delivered again.
    pub(crate) async fn join(
        url: &str,
        consumer: &str,
        visibility_timeout: Duration,
    ) -> RedisResult<Self> {
        let timeout = Some(Duration::from_secs(30));
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(timeout)
            .set_response_timeout(timeout);
        let mut redis = Client::open(url)?
            .get_multiplexed_async_connection_with_config(&config)
            .await?;
        match redis.xgroup_create_mkstream(STREAM, GROUP, 0).await {
            Err(error) if error.code() != Some("BUSYGROUP") => Err(error),
            _ => Ok(Self {
                redis,
                consumer: consumer.to_owned(),
                visibility_timeout,
                cursor: "0-0".to_owned(),
            }),
        }
    }

    /// An overdue message, or else a new one, or `None` after a short wait.
    pub(crate) async fn receive(&mut self) -> RedisResult<Option<Message>> {
        let entry = match self.claim_overdue().await? {
            Some(entry) => Some(entry),
            None => self.read_new().await?,
        };
        Ok(entry.map(|entry| Message {
            // An empty key is refused as `key_invalid`, so an entry with no id is dead-lettered.
            event_id: entry.get(EVENT_ID).unwrap_or_default(),
            payload: entry.get(PAYLOAD).unwrap_or_default(),
            entry_id: entry.id,
        }))
    }

    /// How often `message` has been delivered, or 0 once another consumer has acknowledged it.
    pub(crate) async fn deliveries(&mut self, message: &Message) -> RedisResult<usize> {
        let id = &message.entry_id;
        let pending = self.redis.xpending_count(STREAM, GROUP, id, id, 1).await?;
        Ok(pending.ids.first().map_or(0, |it| it.times_delivered))
    }

    pub(crate) async fn acknowledge(&mut self, message: &Message) -> RedisResult<()> {
        let ids = [&message.entry_id];
        self.redis.xack(STREAM, GROUP, &ids).await.map(drop)
    }

    /// Copies and acknowledges in one transaction, so that a crash cannot lose the message.
    pub(crate) async fn dead_letter(&mut self, message: &Message, reason: &str) -> RedisResult<()> {
        let fields = [
            (EVENT_ID, message.event_id.as_bytes()),
            (PAYLOAD, &message.payload),
            (REASON, reason.as_bytes()),
        ];
        redis::pipe()
            .atomic()
            .xadd(DEAD_LETTERS, "*", &fields)
            .xack(STREAM, GROUP, &[&message.entry_id])
            .exec_async(&mut self.redis)
            .await
    }

    async fn claim_overdue(&mut self) -> RedisResult<Option<StreamId>> {
        let idle = self.visibility_timeout.as_millis();
        let one = StreamAutoClaimOptions::default().count(1);
        let mut reply = (self.redis)
            .xautoclaim_options(STREAM, GROUP, &self.consumer, idle, &self.cursor, one)
            .await?;
        self.cursor = reply.next_stream_id;
        Ok(reply.claimed.pop())
    }

    async fn read_new(&mut self) -> RedisResult<Option<StreamId>> {
        let one = StreamReadOptions::default()
            .group(GROUP, &self.consumer)
            .count(1)
            .block(200);
        let reply = self.redis.xread_options(&[STREAM], &[">"], &one).await?;
        Ok(reply.and_then(|mut reply| reply.keys.pop()?.ids.pop()))
    }
}
