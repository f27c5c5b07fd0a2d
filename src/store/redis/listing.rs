//! Walks the keys under the prefix, one primary after another.

use std::collections::HashSet;

use futures_util::future::try_join_all;
use redis::cluster_routing::Slot;

use super::{
    error::parse,
    keyspace::{Extent, Found, Keyspace},
    script,
    shards::{self, Shard, Shards},
};
use crate::store::{Cursor, Row, Rows, Scan, StorageKey, StoreError};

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

impl Keyspace {
    pub(super) async fn scan(
        &self,
        scan: Scan,
        after: Option<&Cursor>,
        limit: usize,
        is_cluster: bool,
    ) -> Result<Rows, StoreError> {
        let count = limit.clamp(1, LARGEST_STEP);
        let mut page = match scan {
            Scan::Queued => self.scan_queues(None, after, count).await?,
            Scan::Due(queue) => self.scan_queues(Some(queue), after, count).await?,
            Scan::All | Scan::Leased => {
                let (keys, next) = self.walk(after, count, is_cluster).await?;
                let previews = self.previews(&keys).await?;
                let is_wanted = |found: &Found| scan == Scan::All || found.stored.may_have_lease();
                let rows = (keys.into_iter().zip(previews))
                    .filter_map(|(key, found)| Some((key, found.filter(is_wanted)?.into_row())))
                    .collect();
                Rows { rows, next }
            }
        };
        for (_, row) in &mut page.rows {
            row.head.truncate(Row::PREVIEW);
        }
        Ok(page)
    }

    pub(super) async fn previews(
        &self,
        keys: impl IntoIterator<Item = &StorageKey>,
    ) -> Result<Vec<Option<Found>>, StoreError> {
        let mut reads = Vec::new();
        for key in keys {
            reads.push(self.read(key, Extent::Preview));
        }
        try_join_all(reads).await
    }

    /// About `count` more keys, and where to go on.
    async fn walk(
        &self,
        cursor: Option<&Cursor>,
        count: usize,
        is_cluster: bool,
    ) -> Result<(Vec<StorageKey>, Option<Cursor>), StoreError> {
        let foreign = || StoreError::unavailable("the cursor is not from a Redis store");
        let position = cursor.map_or(Some(Position::default()), Position::parse);
        let mut position = position.ok_or_else(foreign)?;

        let shards = self.shards(is_cluster).await?;
        let ranges: Vec<_> = shards.iter().map(|(id, it)| (id, &it.ranges)).collect();
        let topology = crc32fast::hash(format!("{ranges:?}").as_bytes());
        if position.topology != topology {
            // Records may have moved to a primary that was already scanned.
            position = Position {
                topology,
                ..Position::default()
            };
        }
        let shard = shards.values().nth(position.primary);
        let route = shard.map_or_else(|| self.numbered(0), |shard| self.name_within(shard));

        let (scan, pattern) = (position.scan.to_string(), self.pattern());
        let count = count.to_string();
        let arguments = [scan.as_bytes(), pattern.as_bytes(), count.as_bytes()];
        let reply = script::SCAN.run(&self.connection, route.as_bytes(), &arguments);
        let (scan, names): (u64, Vec<Vec<u8>>) = parse(reply.await)?;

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
        (shards::read(&self.connection).await).map_err(StoreError::unavailable)
    }

    /// The name of a key in this shard, which routes a script to its primary.
    fn name_within(&self, shard: &Shard) -> String {
        let slots: HashSet<_> = shard.slots().collect();
        let mut names = (0..1_000_000).map(|number| self.numbered(number));
        (names.find(|name| slots.contains(&Slot::for_key(name))))
            .unwrap_or_else(|| self.numbered(0))
    }

    fn numbered(&self, number: u32) -> String {
        format!("{}{number}", self.prefix)
    }
}
