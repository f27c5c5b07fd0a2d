//! Finds the rows of a queue without walking the store.
//!
//! A script touches one key, so the index is written apart from the rows and only says where to
//! look. A writer adds its row's member, and a scan removes the members whose rows have left.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::try_join};
use tokio::time::Instant;

use super::{RedisStore, error::parse, keyspace::Keyspace, script};
use crate::store::{
    Cursor, Purpose, Queue, Queued, Row, Rows, StorageKey, StoreError, Version, Write, Written,
};

/// A scan leaves a member that is younger than this, since its row may be on its way.
const GRACE: Duration = Duration::from_secs(10);

impl RedisStore {
    /// Writes a row and adds it to the index, both at once.
    pub(super) async fn write_queued(
        &self,
        key: &StorageKey,
        expected: Option<Version>,
        write: &Write,
        queue: Queue,
    ) -> Result<Written, StoreError> {
        let (start, add) = (Instant::now(), || self.add_to_index(key, write, queue));
        // Any other answer needs nothing of the index, and does not wait for it.
        let written = self.write_row(key, expected, write);
        let written = written.map(|answer| match answer {
            Ok(Written::Yes) => Ok(()),
            other => Err(other),
        });
        match try_join(written, add().map(Ok)).await {
            Ok(((), added)) => added?,
            Err(other) => return other,
        }
        if start.elapsed() > GRACE / 2 {
            add().await?;
        }
        Ok(Written::Yes)
    }

    async fn add_to_index(
        &self,
        key: &StorageKey,
        write: &Write,
        queue: Queue,
    ) -> Result<(), StoreError> {
        let (index, member) = (self.keyspace.index(), format!("{}{key}", stem(queue)));
        let script = match write.purpose {
            Purpose::Start => &script::INDEX,
            _ => &script::INDEX_WHEN_FULL,
        };
        let arguments = [b"add", member.as_bytes()];
        let add =
            async |connection: Arc<_>| parse(script.run(&connection, &index, &arguments).await);
        let Some(primaries) = self.awaited_by(write) else {
            return add(Arc::clone(&self.keyspace.connection)).await;
        };
        let mut route = primaries.route(&index)?;
        loop {
            let added = add(route.connection()).await;
            if let Some(added) = route.end_or_follow(added) {
                return added;
            }
        }
    }
}

impl Keyspace {
    /// No listing takes it for a row, since it does not end in a storage key.
    fn index(&self) -> Vec<u8> {
        format!("{}queues", self.prefix).into()
    }

    /// The rows that are due in the queue `due_in`, or else those of every queue.
    pub(super) async fn scan_queues(
        &self,
        due_in: Option<Queue>,
        after: Option<&Cursor>,
        count: usize,
    ) -> Result<Rows, StoreError> {
        let (index, count) = (self.index(), count.to_string());
        let pattern = due_in.map(stem).unwrap_or_default() + "*";
        let arguments = ["scan", after.map_or("0", Cursor::as_str), &pattern, &count];
        let arguments = arguments.map(str::as_bytes);
        let reply = script::INDEX.run(&self.connection, &index, &arguments);
        let (now, (next, members)): (u64, (String, Vec<(String, f64)>)) = parse(reply.await)?;

        let members: Vec<_> = (members.iter())
            .filter_map(|(member, _)| Some((member, StorageKey::from_hex(member.get(16..)?)?)))
            .collect();
        let previews = self.previews(members.iter().map(|(_, key)| key)).await?;
        let settled = now.saturating_sub(GRACE.as_secs()).to_string();
        let (mut rows, mut prune) = (Vec::new(), vec![b"prune", settled.as_bytes()]);
        for ((member, key), found) in members.into_iter().zip(previews) {
            match found.and_then(|found| Some((found.stored.queue()?, found.into_row()))) {
                Some((queued, row)) if member.starts_with(&stem(queued.queue)) => {
                    if due_in.is_none() || is_due(&row, queued) {
                        rows.push((key, row));
                    }
                }
                _ => prune.push(member.as_bytes()),
            }
        }
        if prune.len() > 2 {
            // What is left is only slower to scan, and an operator's user need not be able to write.
            let _ = script::INDEX.run(&self.connection, &index, &prune).await;
        }
        let next = (next != "0").then(|| Cursor::new(next));
        Ok(Rows { rows, next })
    }
}

/// How the members of a queue start. The storage key follows.
fn stem(queue: Queue) -> String {
    format!("{:016x}", queue.0)
}

fn is_due(row: &Row, queued: Queued) -> bool {
    let waited = (row.times).and_then(|times| times.now.duration_since(times.lease_ends?).ok());
    waited.is_some_and(|waited| waited >= queued.delay)
}
