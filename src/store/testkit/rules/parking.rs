//! A call that nobody polls holds no connection and no lock.

use futures_util::{FutureExt, future::BoxFuture};
use tokio::time::sleep;

use super::*;
use crate::store::{Scan, Write};

pub(in super::super) const RULES: &[Rule] = rules![
    a_dropped_call_holds_up_no_other,
    a_parked_call_holds_up_no_other,
];

/// More than a usual pool has connections.
const KEYS: usize = 32;
/// How often calls are polled, in turn. Most stores take their connection at the first.
const POLLS: [usize; 8] = [1, 1, 2, 3, 4, 5, 6, 8];

/// Keys, each with a write that may or may not land.
async fn prepare(kit: &Kit) -> Verdict<Vec<(Key, Write)>> {
    let mut keys = Vec::new();
    for index in 0..KEYS {
        let key = kit.key_after(&[StartWithEntry]).await?;
        let write = key.write(if index < KEYS / 2 { Step } else { TakeOver });
        keys.push((key, write));
    }
    Ok(keys)
}

/// Starts calls, and stops polling each at another point on its way.
async fn park<'a>(kit: &'a Kit, keys: &'a [(Key, Write)]) -> Vec<(usize, BoxFuture<'a, ()>)> {
    let (store, mut calls) = (&kit.store, Vec::new());
    for (index, (key, write)) in keys.iter().enumerate() {
        let polls = POLLS[index % POLLS.len()];
        let sent = store.write(&key.id, key.version, write);
        calls.push((polls, sent.map(drop).boxed()));
        calls.push((polls, store.read(&key.id).map(drop).boxed()));
        calls.push((polls, store.scan(Scan::All, None, 1).map(drop).boxed()));
    }
    for round in 0..POLLS.len() {
        calls.retain_mut(|(polls, call)| round >= *polls || call.now_or_never().is_none());
        sleep(5 * MOMENT).await;
    }
    calls
}

/// Each key must take a rival write, unless the first has landed whole.
async fn go_on(kit: &Kit, keys: &[(Key, Write)]) -> Verdict {
    for (key, first) in keys {
        let (mut key, rival) = (key.clone(), key.write(Step));
        let has_won = has_landed(&rival, &key.send(&rival).await?);
        key.expect(if has_won { &rival } else { first }, kit.now());
        key.is_stored().await?;
    }
    kit.scan(Scan::All, None, 1).await.map(drop)
}

async fn a_parked_call_holds_up_no_other(kit: Kit) -> Verdict {
    let keys = prepare(&kit).await?;
    let _parked = park(&kit, &keys).await;
    go_on(&kit, &keys).await
}

async fn a_dropped_call_holds_up_no_other(kit: Kit) -> Verdict {
    let keys = prepare(&kit).await?;
    drop(park(&kit, &keys).await);
    go_on(&kit, &keys).await
}
