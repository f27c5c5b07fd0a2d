//! Walks the keys under the prefix, one primary after another.

use std::{collections::HashSet, ops::RangeInclusive};

use futures_util::future::join_all;
use redis::{FromRedisValue, RedisResult, Value, cluster_routing::Slot};

use super::{
    error::{store_error, unexpected_reply},
    operations::Records,
    script,
    shards::{self, Shards},
};
use crate::store::{
    Cursor, Entry, Filter, KeyState, Page, ScopedKey, StorageKey, StoreError, machine::layout,
    swap::CompareAndSwap,
};

/// How much of a value is read to match it against a filter. A longer key costs a whole read.
const PREVIEW: i32 = 1024;

/// More would hold up the server's other clients.
const LARGEST_STEP: usize = 1000;

#[derive(Default)]
struct Position {
    /// A checksum of the [`Shards`] that the other two fields refer to.
    topology: u32,
    primary: usize,
    scan: u64,
}

impl Position {
    fn parse(cursor: &Cursor) -> Option<Self> {
        let mut fields = cursor.as_str().splitn(3, '-');
        Some(Self {
            topology: fields.next()?.parse().ok()?,
            primary: fields.next()?.parse().ok()?,
            scan: fields.next()?.parse().ok()?,
        })
    }

    fn to_cursor(&self) -> Cursor {
        Cursor::new(format!("{}-{}-{}", self.topology, self.primary, self.scan))
    }
}

impl Records {
    pub(super) async fn get(&self, key: &StorageKey) -> Result<Option<Entry>, StoreError> {
        let (snapshot, now) = self.read(key).await?;
        Self::decode(&snapshot)?.entry(now)
    }

    pub(super) async fn list(
        &self,
        filter: &Filter,
        cursor: Option<&Cursor>,
        is_cluster: bool,
    ) -> Result<Page, StoreError> {
        let (keys, next) = self.scan(cursor, filter.page_size(), is_cluster).await?;
        let entries = join_all(keys.iter().map(|key| self.get_if_wanted(key, filter))).await;
        let mut page = Page::new(Vec::new(), next);
        for (key, found) in keys.into_iter().zip(entries) {
            page.add(filter, key, found)?;
        }
        Ok(page)
    }

    /// Transfers no response that the filter would leave out.
    async fn get_if_wanted(
        &self,
        key: &StorageKey,
        filter: &Filter,
    ) -> Result<Option<Entry>, StoreError> {
        let start = self.read_to(key, PREVIEW).await?.value;
        if let Some(record) = layout::decode_start(&start)
            && record.response.is_some()
            && !filter.matches(
                &ScopedKey::from_bytes(record.scoped_key)?,
                KeyState::Completed,
            )
        {
            return Ok(None);
        }
        self.get(key).await
    }

    /// About `count` more keys, and where to go on.
    async fn scan(
        &self,
        cursor: Option<&Cursor>,
        count: usize,
        is_cluster: bool,
    ) -> Result<(Vec<StorageKey>, Option<Cursor>), StoreError> {
        let foreign = || StoreError::unavailable("the cursor is not from a Redis store");
        let position = cursor.map_or(Some(Position::default()), Position::parse);
        let mut position = position.ok_or_else(foreign)?;

        let shards = self.shards(is_cluster).await?;
        let topology = crc32fast::hash(format!("{shards:?}").as_bytes());
        if position.topology != topology {
            // Records may have moved to a primary that was already scanned.
            position = Position {
                topology,
                ..Position::default()
            };
        }
        let slots = shards.values().nth(position.primary);
        let route = slots.map_or_else(|| self.numbered(0), |slots| self.name_within(slots));

        let (scan, pattern) = (position.scan.to_string(), self.pattern());
        let count = count.min(LARGEST_STEP).to_string();
        let arguments = [scan.as_bytes(), pattern.as_bytes(), count.as_bytes()];
        let (scan, names): (u64, Vec<Vec<u8>>) =
            ask(script::SCAN.run(&self.connection, route.as_bytes(), &arguments)).await?;

        position.scan = scan;
        position.primary = position.primary.saturating_add(usize::from(scan == 0));
        let keys = names.iter().filter_map(|name| {
            StorageKey::from_hex(str::from_utf8(name.get(self.prefix.len()..)?).ok()?)
        });
        let next = (scan != 0 || position.primary < shards.len()).then(|| position.to_cursor());
        Ok((keys.collect(), next))
    }

    /// Matches this prefix's keys, and not those of a longer prefix.
    fn pattern(&self) -> String {
        let literal = self.prefix.chars().flat_map(|character| ['\\', character]);
        literal.chain(['?'; 64]).collect()
    }

    /// Empty if one server holds every record.
    async fn shards(&self, is_cluster: bool) -> Result<Shards, StoreError> {
        let has_hash_tag = Slot::for_key(self.numbered(0)) == Slot::for_key(self.numbered(1));
        if !is_cluster || has_hash_tag {
            return Ok(Shards::new());
        }
        shards::read(&self.connection).await
    }

    /// The name of a key in one of these slots, which routes a script to their primary.
    fn name_within(&self, ranges: &[RangeInclusive<u16>]) -> String {
        let slots: HashSet<_> = shards::slots(ranges).collect();
        let mut names = (0..1_000_000).map(|number| self.numbered(number));
        (names.find(|name| slots.contains(&Slot::for_key(name))))
            .unwrap_or_else(|| self.numbered(0))
    }

    fn numbered(&self, number: u32) -> String {
        format!("{}{number}", self.prefix)
    }
}

async fn ask<T: FromRedisValue>(
    command: impl Future<Output = RedisResult<Value>>,
) -> Result<T, StoreError> {
    redis::from_redis_value(command.await.map_err(store_error)?).map_err(|_| unexpected_reply())
}
