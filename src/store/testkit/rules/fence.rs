//! What a handler's own transaction adds to its row, and who waits for it.

use tokio::time::sleep;

use super::{super::transaction::FenceKit, *};

pub(in super::super) const RULES: &[Rule<FenceKit>] = rules![
    a_commit_adds_the_entry_and_keeps_the_version,
    an_entry_is_seen_only_once_it_has_committed,
    the_fence_admits_only_the_holder,
    the_fence_admits_an_id_once,
    an_id_goes_with_its_entry,
    a_write_that_missed_an_entry_is_a_conflict,
    a_write_that_counts_entries_or_changes_the_holder_waits,
    renewals_and_appends_neither_wait_nor_fail_the_transaction,
];

async fn a_commit_adds_the_entry_and_keeps_the_version(fence: FenceKit) -> Verdict {
    let mut key = fence.kit.key_after(&[Start]).await?;
    for (id, kind) in [(1, Step), (2, TakeOver), (0, Complete)] {
        let entry = key.entry(id);
        fence.adds(&mut key, &entry).await?;
        key.refuses_a_claim().await?;
        key.put(kind).await?;
    }
    key.is_stored().await
}

async fn an_entry_is_seen_only_once_it_has_committed(fence: FenceKit) -> Verdict {
    let mut key = fence.kit.key_after(&[StartWithEntry]).await?;
    let entry = key.entry(0);
    let open = fence.passed(&entry).await?;
    key.is_stored().await?;
    let fault = "`committed` should give the entry once it has committed, and no other";
    ensure(fence.committed(&entry).await?.is_none(), fault)?;
    open.roll_back().await?;
    key.is_stored().await?;
    ensure(fence.committed(&entry).await?.is_none(), fault)?;
    fence.adds(&mut key, &entry).await?;
    key.put(TakeOver).await?;
    ensure(fence.committed(&key.entry(1)).await?.is_none(), fault)?;
    ensure(fence.committed(&entry).await? == Some(entry.bytes), fault)
}

async fn the_fence_admits_only_the_holder(fence: FenceKit) -> Verdict {
    fence.refuses(&fence.kit.absent_key().entry(0)).await?;
    for kind in [TakeOver, Complete, Erase, Free] {
        let mut key = fence.kit.key_after(&[Start]).await?;
        let (former, begun_before) = (key.entry(0), fence.begin(key.id).await?);
        key.put(kind).await?;
        begun_before.meets_refusal(&former).await?;
        fence.refuses(&former).await?;
    }
    Ok(())
}

async fn the_fence_admits_an_id_once(fence: FenceKit) -> Verdict {
    let mut key = fence.kit.key_after(&[Start]).await?;
    let entry = key.entry(0);
    let (first, second) = (fence.passed(&entry).await?, fence.begin(key.id).await?);
    let copy = entry.clone();
    let racing = start(async move { second.meets_refusal(&copy).await });
    sleep(SLACK).await;
    first.commit().await?;
    racing.await?;
    key.entries.push(entry.bytes);
    key.put(TakeOver).await?;
    fence.refuses(&key.entry(0)).await?;
    key.is_stored().await
}

/// A step has the same id in the next record of its key, and in every other key's.
async fn an_id_goes_with_its_entry(fence: FenceKit) -> Verdict {
    let mut other = fence.kit.key_after(&[Start]).await?;
    let first = other.entry(0);
    fence.adds(&mut other, &first).await?;
    let mut key = fence.kit.absent_key();
    for expires in [false, true, false] {
        key.put(Start).await?;
        let entry = key.entry(0);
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
    let (before, entry) = (key.clone(), key.entry(0));
    fence.adds(&mut key, &entry).await?;
    for kind in [TakeOver, Erase, Free, Start] {
        key.refuses(key.version, &before.write(kind)).await?;
    }
    Ok(())
}

async fn a_write_that_counts_entries_or_changes_the_holder_waits(fence: FenceKit) -> Verdict {
    for (kind, entries_seen, commits) in [
        (TakeOver, Some(1), true),
        (Renew, Some(1), true),
        (Erase, Some(1), false),
        (TakeOver, None, true),
        (Complete, None, true),
    ] {
        let mut key = fence.kit.key_after(&[StartWithEntry]).await?;
        let (entry, mut write) = (key.entry(0), key.write(kind));
        write.entries_seen = entries_seen;
        let open = fence.passed(&entry).await?;
        let (writer, sent) = (key.clone(), write.clone());
        let waiting = tokio::spawn(async move { writer.send(&sent).await });
        sleep(SLACK).await;
        // Neither the transaction nor the write that waits may hold up anybody else.
        fence.kit.key_after(&[Start, Step, TakeOver]).await?;
        key.is_stored().await?;
        ensure(!waiting.is_finished(), "the write should wait")?;
        if commits {
            open.commit().await?;
            key.entries.push(entry.bytes);
        } else {
            open.roll_back().await?;
        }
        let written = waiting.await.map_err(|panic| panic.to_string())??;
        if commits && entries_seen.is_some() {
            key.is_conflict(&written)?;
        } else {
            key.expect(&write, fence.kit.now());
        }
        key.is_stored().await?;
    }
    Ok(())
}

async fn renewals_and_appends_neither_wait_nor_fail_the_transaction(fence: FenceKit) -> Verdict {
    let mut key = fence.kit.short_lived_key().await?;
    let (entry, open) = (key.entry(0), fence.begin(key.id).await?);
    if !key.put_in_time(Renew).await? {
        return Ok(());
    }
    key.put(Step).await?;
    // By the transaction's snapshot, the row has expired then.
    sleep(SHORT + SLACK).await;
    let open = open.pass(&entry).await?;
    key.put(Renew).await?;
    key.put(Step).await?;
    open.commit().await?;
    // The two that were added at the same time may be in either order.
    let (_, stored) = fence.kit.read(key.id).await?.unzip();
    let is_last = stored.unwrap_or_default().last() == Some(&entry.bytes);
    key.entries.insert(3 + usize::from(is_last), entry.bytes);
    key.put(Step).await?;
    key.is_stored().await
}
