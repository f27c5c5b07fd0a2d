//! A call that nobody polls holds no connection and no lock.

use futures_util::FutureExt;

use super::*;
use crate::store::Scan;

pub(in super::super) fn checks() -> Vec<Check> {
    checks![
        a_dropped_call_holds_up_no_other,
        a_parked_call_holds_up_no_other,
    ]
}

/// More than a usual pool has connections.
const KEYS: usize = 32;
/// How often calls are polled, in turn. Most stores take their connection at the first.
const POLLS: [usize; 8] = [1, 1, 2, 3, 4, 5, 6, 8];

async fn a_dropped_call_holds_up_no_other(kit: Kit) -> Verdict {
    goes_on(kit, true).await
}

async fn a_parked_call_holds_up_no_other(kit: Kit) -> Verdict {
    goes_on(kit, false).await
}

async fn goes_on(kit: Kit, drops_calls: bool) -> Verdict {
    let mut keys = Vec::new();
    for index in 0..KEYS {
        let key = kit.key_after(&[start_with_entry]).await?;
        let first = if index < KEYS / 2 { step } else { take_over };
        keys.push((key.fit(first()), key));
    }

    // Each call is left at another point on its way.
    let (store, sent, mut calls) = (&kit.store, kit.now(), Vec::new());
    for ((first, key), &polls) in keys.iter().zip(POLLS.iter().cycle()) {
        let write = store.write(&key.id, key.version, first);
        calls.push((polls, write.map(drop).boxed()));
        calls.push((polls, store.read(&key.id).map(drop).boxed()));
        calls.push((polls, store.scan(Scan::All, None, 1).map(drop).boxed()));
    }
    for round in 0..POLLS.len() {
        calls.retain_mut(|(polls, call)| round >= *polls || call.now_or_never().is_none());
        sleep(5 * MOMENT).await;
    }
    if drops_calls {
        calls.clear();
    }

    // Each key must take a rival write, unless the first has landed whole.
    for (first, key) in &keys {
        let rival = key.fit(step());
        let has_won = has_landed(&rival, &key.send(&rival).await?);
        let winner = if has_won { &rival } else { first };
        key.clone().has_taken(winner, sent).await?;
    }
    kit.scan(Scan::All, None, 1).await.map(drop)
}
