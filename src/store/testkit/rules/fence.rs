//! What a handler's own transaction adds to its row, and who waits for it.

use tokio::{task::JoinHandle, time::sleep};

use super::{super::transaction::FenceKit, *};
use crate::store::{FencedEntry, Holder, Write, Written};

pub(in super::super) const RULES: &[Rule<FenceKit>] = rules![
    a_commit_adds_the_entry_and_keeps_the_version,
    an_entry_is_seen_only_once_it_has_committed,
    the_fence_admits_only_the_holder,
    the_fence_admits_an_id_once,
    an_id_goes_with_its_entry,
    a_write_that_missed_an_entry_is_a_conflict,
    a_write_that_counts_entries_waits_for_the_transaction,
    a_write_that_changes_the_holder_waits_for_the_transaction,
    renewals_and_appends_neither_wait_nor_fail_the_transaction,
    a_snapshot_from_before_the_holder_changed_cannot_pass,
];

impl Key {
    /// Starts a write that must not end yet, and must not hold up another key's.
    async fn waits(&self, write: &Write) -> Verdict<JoinHandle<Verdict<Written>>> {
        let (key, write) = (self.clone(), write.clone());
        let waiting = tokio::spawn(async move { key.send(&write).await });
        sleep(SLACK).await;
        self.kit.key_after(&[Start, Step, TakeOver]).await?;
        self.is_stored().await?;
        let fault = "the write should wait for the transaction";
        ensure(!waiting.is_finished(), fault).map(|()| waiting)
    }
}

async fn answer(waiting: JoinHandle<Verdict<Written>>) -> Verdict<Written> {
    waiting.await.map_err(|panic| panic.to_string())?
}

async fn a_commit_adds_the_entry_and_keeps_the_version(fence: FenceKit) -> Verdict {
    let mut key = fence.kit.key_after(&[Start]).await?;
    for kind in [Step, TakeOver, Complete] {
        let entry = key.fenced_entry();
        fence.adds(&mut key, &entry).await?;
        key.refuses(None, &fence.kit.absent_key().write(Start))
            .await?;
        key.put(kind).await?;
    }
    key.is_stored().await
}

async fn an_entry_is_seen_only_once_it_has_committed(fence: FenceKit) -> Verdict {
    let mut key = fence.kit.key_after(&[StartWithEntry]).await?;
    let entry = key.fenced_entry();
    let open = fence.passed(&entry).await?;
    key.is_stored().await?;
    let fault = "`committed` should give the entry once it has committed, and no other";
    ensure(fence.committed(&entry).await?.is_none(), fault)?;
    open.roll_back().await?;
    key.is_stored().await?;
    ensure(fence.committed(&entry).await?.is_none(), fault)?;
    fence.adds(&mut key, &entry).await?;
    key.put(TakeOver).await?;
    ensure(fence.committed(&key.fenced_entry()).await?.is_none(), fault)?;
    ensure(fence.committed(&entry).await? == Some(entry.bytes), fault)
}

async fn the_fence_admits_only_the_holder(fence: FenceKit) -> Verdict {
    fence
        .refuses(&fence.kit.absent_key().fenced_entry())
        .await?;
    let mut key = fence.kit.key_after(&[Start]).await?;
    let mut entry = key.fenced_entry();
    entry.holder = Holder(entry.holder.0 ^ 1);
    fence.refuses(&entry).await?;
    for kind in [TakeOver, Complete] {
        let former = key.fenced_entry();
        key.put(kind).await?;
        fence.refuses(&former).await?;
    }
    fence.refuses(&key.fenced_entry()).await?;
    key.put(Start).await?;
    key.expire().await?;
    sleep(SLACK).await;
    fence.refuses(&key.fenced_entry()).await
}

async fn the_fence_admits_an_id_once(fence: FenceKit) -> Verdict {
    let mut key = fence.kit.key_after(&[Start]).await?;
    let entry = key.fenced_entry();
    let (first, second) = (fence.passed(&entry).await?, fence.begin(key.id).await?);
    let copy = entry.clone();
    let racing = start(async move { second.is_refused(&copy).await });
    sleep(SLACK).await;
    first.commit().await?;
    racing.await?;
    key.entries.push(entry.bytes);
    key.put(TakeOver).await?;
    let id = entry.id;
    fence
        .refuses(&FencedEntry {
            id,
            ..key.fenced_entry()
        })
        .await?;
    key.is_stored().await
}

/// A step has the same id in the next record of its key, and in every other key's.
async fn an_id_goes_with_its_entry(fence: FenceKit) -> Verdict {
    let mut other = fence.kit.key_after(&[Start]).await?;
    let first = other.fenced_entry();
    fence.adds(&mut other, &first).await?;
    let mut key = fence.kit.absent_key();
    for expires in [false, true, false] {
        key.put(Start).await?;
        let id = first.id;
        let entry = FencedEntry {
            id,
            ..key.fenced_entry()
        };
        let fault = "`committed` should not give an entry of another record";
        ensure(fence.committed(&entry).await?.is_none(), fault)?;
        fence.adds(&mut key, &entry).await?;
        if expires {
            key.expire().await?;
            sleep(SLACK).await;
            key = fence.kit.key_at(key.id);
        }
    }
    key.is_stored().await
}

async fn a_write_that_missed_an_entry_is_a_conflict(fence: FenceKit) -> Verdict {
    let mut key = fence.kit.key_after(&[StartWithEntry]).await?;
    let (before, entry) = (key.clone(), key.fenced_entry());
    fence.adds(&mut key, &entry).await?;
    for kind in [TakeOver, Erase, Free, Start] {
        key.refuses(key.version, &before.write(kind)).await?;
    }
    Ok(())
}

async fn a_write_that_counts_entries_waits_for_the_transaction(fence: FenceKit) -> Verdict {
    for (kind, commits) in [(TakeOver, true), (Renew, true), (Erase, false)] {
        let mut key = fence.kit.key_after(&[StartWithEntry]).await?;
        let (entry, mut write) = (key.fenced_entry(), key.write(kind));
        write.entries_seen = Some(1);
        let open = fence.passed(&entry).await?;
        let waiting = key.waits(&write).await?;
        if commits {
            open.commit().await?;
            key.entries.push(entry.bytes);
            key.is_conflict(&answer(waiting).await?)?;
        } else {
            open.roll_back().await?;
            answer(waiting).await?;
            key.expect(&write, fence.kit.now());
        }
        key.is_stored().await?;
    }
    Ok(())
}

async fn a_write_that_changes_the_holder_waits_for_the_transaction(fence: FenceKit) -> Verdict {
    for kind in [TakeOver, Complete] {
        let mut key = fence.kit.key_after(&[Start]).await?;
        let (entry, mut write) = (key.fenced_entry(), key.write(kind));
        write.entries_seen = None;
        let open = fence.passed(&entry).await?;
        let waiting = key.waits(&write).await?;
        open.commit().await?;
        answer(waiting).await?;
        key.entries.push(entry.bytes);
        key.expect(&write, fence.kit.now());
        key.is_stored().await?;
    }
    Ok(())
}

async fn renewals_and_appends_neither_wait_nor_fail_the_transaction(fence: FenceKit) -> Verdict {
    let mut key = fence.kit.key_after(&[Start]).await?;
    let (entry, open) = (key.fenced_entry(), fence.begin(key.id).await?);
    key.put(Renew).await?;
    key.put(Step).await?;
    let open = open.pass(&entry).await?;
    key.put(Renew).await?;
    key.put(Step).await?;
    open.commit().await?;
    // The two that were added at the same time may be in either order.
    let (_, stored) = fence.kit.read(key.id).await?.unzip();
    let is_last = stored.unwrap_or_default().last() == Some(&entry.bytes);
    key.entries.insert(1 + usize::from(is_last), entry.bytes);
    key.put(Step).await?;
    key.is_stored().await
}

async fn a_snapshot_from_before_the_holder_changed_cannot_pass(fence: FenceKit) -> Verdict {
    for kind in [TakeOver, Complete, Erase, Free] {
        let mut key = fence.kit.key_after(&[Start]).await?;
        let (entry, open) = (key.fenced_entry(), fence.begin(key.id).await?);
        key.put(kind).await?;
        open.is_refused(&entry).await?;
    }
    Ok(())
}
