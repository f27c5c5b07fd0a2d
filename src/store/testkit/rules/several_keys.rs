//! The rules that need more than one key.

use std::collections::{HashMap, HashSet};

use super::*;
use crate::store::{Cursor, Row, Scan, StorageKey, Written};

pub(in super::super) fn checks() -> Vec<Check> {
    checks![
        a_write_that_is_made_is_acknowledged,
        every_bit_of_a_key_counts,
        pages_are_small_and_miss_nothing_while_rows_go,
    ]
}

/// Any one of them may have been sent twice, and have found itself.
async fn a_write_that_is_made_is_acknowledged(kit: Kit) -> Verdict {
    for _ in 0..20 {
        let key = kit.key_after(&[]).await?;
        if key.send(&key.fit(start())).await? == Written::Yes {
            return Ok(());
        }
    }
    Err("the answer should be `Yes`".into())
}

/// A column of text would end at a NUL, or ignore case or a trailing space.
async fn every_bit_of_a_key_counts(kit: Kit) -> Verdict {
    let mut bytes: [u8; 32] = rand::random();
    let mut keys = Vec::new();
    for ends in [*b"\0\0", *b"\0 ", *b"a ", *b"A ", *b"a\xfe", *b"a\xff"] {
        [bytes[0], bytes[31]] = ends;
        let mut key = kit.key_at(StorageKey::from_bytes(bytes));
        key.put(start_with_entry()).await?;
        keys.push(key);
    }
    for key in keys {
        key.is_stored().await?;
    }
    Ok(())
}

async fn pages_are_small_and_miss_nothing_while_rows_go(kit: Kit) -> Verdict {
    let mut keys = Vec::new();
    for _ in 0..60 {
        keys.push(kit.key_after(&[start]).await?);
    }
    let found = kit.walk(Scan::All, 7, &keys).await?;
    keys.retain(|key| !found.contains_key(&key.id));
    let fault = format!("{} of 60 rows were on no page", keys.len());
    ensure(keys.is_empty(), fault)
}

type Found = HashMap<StorageKey, Row>;

impl Kit {
    /// Follows a scan to its end. Those of `going` that it meets expire on the way.
    pub(in super::super) async fn walk(
        &self,
        scan: Scan,
        limit: usize,
        going: &[Key],
    ) -> Verdict<Found> {
        let (mut found, mut cursors, mut cursor) = (Found::new(), HashSet::new(), None);
        loop {
            let page = self.scan(scan, cursor.as_ref(), limit).await?;
            let rows: Found = page.rows.into_iter().collect();
            let mut met = going.to_vec();
            met.retain(|key| rows.contains_key(&key.id));
            let is_small = met.len() < going.len().max(limit);
            ensure(is_small, "a page should hold about `limit` rows")?;
            for mut key in met {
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
}
