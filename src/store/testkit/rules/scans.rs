//! A scan gives at least the rows that it is asked for.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use tokio::time::sleep;

use super::*;
use crate::store::{Cursor, Lease, Queue, Queued, Row, Scan, StorageKey};

pub(in super::super) const RULES: &[Rule] = rules![
    a_scan_gives_each_row_with_its_times_and_a_preview,
    a_scan_gives_no_expired_row,
    pages_are_small_and_miss_nothing_while_rows_go,
    a_scan_finds_every_row_that_is_leased_queued_or_due,
];

const ENDED: Lease = Lease::For(Duration::ZERO);

type Found = HashMap<StorageKey, Row>;

impl Kit {
    /// Follows a scan to its end. Those of `going` that it meets expire on the way.
    async fn walk(&self, scan: Scan, limit: usize, going: &[Key]) -> Verdict<Found> {
        let (mut found, mut cursors, mut cursor) = (Found::new(), HashSet::new(), None);
        loop {
            let page = self.scan(scan, cursor.as_ref(), limit).await?;
            let rows: Found = page.rows.into_iter().collect();
            let met: Vec<_> = going
                .iter()
                .filter(|it| rows.contains_key(&it.id))
                .collect();
            let is_small = met.len() < going.len().max(limit);
            ensure(is_small, "a page should hold about `limit` rows")?;
            for key in met {
                key.expire().await?;
                sleep(MOMENT).await;
            }
            found.extend(rows);
            let Some(next) = page.next else {
                return Ok(found);
            };
            let is_new = cursors.insert(next.as_str().to_owned());
            ensure(is_new, "the scan goes in circles")?;
            // As text, which is how a cursor passes between two runs of a tool.
            cursor = Some(Cursor::new(next.as_str()));
        }
    }

    async fn finds(&self, scan: Scan, keys: &[Key]) -> Verdict {
        let asked = self.now();
        let mut found = self.walk(scan, 100, &[]).await?;
        for key in keys {
            key.is_stored().await?;
            let mut row = (found.remove(&key.id)).ok_or(format!("{scan:?} should give the row"))?;
            if row.head.len() >= Row::PREVIEW && key.head.starts_with(&row.head) {
                row.head = key.head.clone();
            }
            let verdict = key.is(Some(&row)).and(key.has_times(&row, asked));
            verdict.map_err(|fault| format!("in {scan:?}, {fault}"))?;
        }
        Ok(())
    }
}

async fn a_scan_gives_each_row_with_its_times_and_a_preview(kit: Kit) -> Verdict {
    let mut keys = vec![kit.key_after(&[Start, Step, Step, Complete]).await?];
    for kind in [Start, StartWithEntry, Complete] {
        for length in [0, Row::PREVIEW - 1, 3 * Row::PREVIEW] {
            let mut key = kit.absent_key();
            key.put_with(kind, |it| it.head = noise(length)).await?;
            keys.push(key);
        }
    }
    kit.finds(Scan::All, &keys).await
}

async fn a_scan_gives_no_expired_row(kit: Kit) -> Verdict {
    let keys = kit.expired_keys().await?;
    for scan in [Scan::All, Scan::Leased] {
        let found = kit.walk(scan, 100, &[]).await?;
        let gives_one = keys.iter().any(|(key, ..)| found.contains_key(&key.id));
        ensure(!gives_one, format!("{scan:?} gave a row that has expired"))?;
    }
    Ok(())
}

async fn pages_are_small_and_miss_nothing_while_rows_go(kit: Kit) -> Verdict {
    let mut keys = Vec::new();
    for _ in 0..60 {
        keys.push(kit.key_after(&[Start]).await?);
    }
    let found = kit.walk(Scan::All, 7, &keys).await?;
    keys.retain(|key| !found.contains_key(&key.id));
    let fault = format!("{} of 60 rows were on no page", keys.len());
    ensure(keys.is_empty(), fault)
}

async fn a_scan_finds_every_row_that_is_leased_queued_or_due(kit: Kit) -> Verdict {
    let queue = Queue(rand::random::<u64>() | (1 << 63));
    let queued = |queue, delay| Some(Queued { queue, delay });
    let (soon, later) = (queued(queue, SLACK), queued(queue, Duration::from_hours(1)));
    let elsewhere = queued(Queue(!queue.0), SLACK);
    let live = Lease::For(Duration::from_hours(1));
    let mut keys = Vec::new();
    // The first five become due, and all but the last have a lease.
    for writes in [
        &[(Start, ENDED, soon)][..],
        &[(Start, ENDED, None), (Step, Lease::Keep, soon)],
        &[(Start, ENDED, later), (Step, Lease::Keep, soon)],
        &[(Start, ENDED, elsewhere), (TakeOver, ENDED, soon)],
        &[(Start, live, soon), (Renew, ENDED, soon)],
        &[(Start, ENDED, later)],
        &[(Free, Lease::None, None), (Start, live, elsewhere)],
        &[(Start, live, soon), (Complete, Lease::None, soon)],
    ] {
        let mut key = kit.absent_key();
        for &(kind, lease, queue) in writes {
            (key.put_with(kind, |it| (it.lease, it.queue) = (lease, queue))).await?;
        }
        keys.push(key);
    }
    sleep(2 * SLACK).await;
    kit.finds(Scan::Leased, &keys[..7]).await?;
    kit.finds(Scan::Queued, &keys).await?;
    kit.finds(Scan::Due(queue), &keys[..5]).await
}
