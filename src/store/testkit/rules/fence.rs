//! What a handler's own transaction adds to its row, and who waits for it.

use super::*;

pub(in super::super) fn checks() -> Vec<Check> {
    checks![
        a_commit_adds_the_entry_and_keeps_the_version,
        an_entry_is_seen_only_once_it_has_committed,
        the_fence_admits_only_the_holder,
        the_fence_admits_an_id_once,
        an_id_goes_with_its_entry,
        a_write_that_missed_an_entry_is_a_conflict,
        a_write_that_counts_entries_or_changes_the_holder_waits,
        a_write_that_relies_on_an_entry_needs_it,
        renewals_and_appends_neither_wait_nor_fail_the_transaction,
    ]
}

async fn a_commit_adds_the_entry_and_keeps_the_version(kit: Kit) -> Verdict {
    let mut key = kit.key_after(&[start]).await?;
    for (id, write) in [(1, step()), (2, take_over()), (0, complete())] {
        key.add(&key.entry(id)).await?;
        key.refuses_as_new(start()).await?;
        key.put(write).await?;
    }
    Ok(())
}

async fn an_entry_is_seen_only_once_it_has_committed(kit: Kit) -> Verdict {
    let mut key = kit.key_after(&[start_with_entry]).await?;
    let entry = key.entry(0);
    let open = kit.begin(&entry).await?.pass().await?;
    key.is_stored().await?;
    let fault = "`committed` should give the entry once it has committed, and no other";
    ensure(kit.committed(&entry).await?.is_none(), fault)?;
    open.roll_back().await?;
    key.is_stored().await?;
    ensure(kit.committed(&entry).await?.is_none(), fault)?;
    key.add(&entry).await?;
    key.put(take_over()).await?;
    ensure(kit.committed(&key.entry(1)).await?.is_none(), fault)?;
    ensure(kit.committed(&entry).await? == Some(entry.bytes), fault)
}

async fn the_fence_admits_only_the_holder(kit: Kit) -> Verdict {
    let of_no_row = kit.key_after(&[]).await?.entry(0);
    kit.begin(&of_no_row).await?.meets_refusal().await?;
    for kind in [take_over, complete, erase, free] {
        let mut key = kit.key_after(&[start]).await?;
        let former = key.entry(0);
        let begun_before = kit.begin(&former).await?;
        key.put(kind()).await?;
        begun_before.meets_refusal().await?;
        kit.begin(&former).await?.meets_refusal().await?;
    }
    Ok(())
}

async fn the_fence_admits_an_id_once(kit: Kit) -> Verdict {
    let mut key = kit.key_after(&[start]).await?;
    let entry = key.entry(0);
    let first = kit.begin(&entry).await?.pass().await?;
    let racing = spawn(kit.begin(&entry).await?.meets_refusal());
    sleep(SLACK).await;
    first.commit().await?;
    racing.await?;
    key.entries.push(entry.bytes);
    key.put(take_over()).await?;
    kit.begin(&key.entry(0)).await?.meets_refusal().await?;
    key.is_stored().await
}

/// A step has the same id in the next record of its key, and in every other key's.
async fn an_id_goes_with_its_entry(kit: Kit) -> Verdict {
    let mut other = kit.key_after(&[start]).await?;
    other.add(&other.entry(0)).await?;
    let mut key = kit.key_after(&[]).await?;
    for expires in [false, true, false] {
        key.put(start()).await?;
        let entry = key.entry(0);
        let fault = "`committed` should not give an entry of another record";
        ensure(kit.committed(&entry).await?.is_none(), fault)?;
        key.add(&entry).await?;
        if expires {
            key.expire().await?;
            sleep(SLACK).await;
        }
    }
    key.is_stored().await
}

async fn a_write_that_missed_an_entry_is_a_conflict(kit: Kit) -> Verdict {
    let mut key = kit.key_after(&[start_with_entry]).await?;
    let writes = [take_over, erase, free, start].map(|kind| key.fit(kind()));
    key.add(&key.entry(0)).await?;
    for write in &writes {
        key.refuses(key.version, write).await?;
    }
    Ok(())
}

async fn a_write_that_counts_entries_or_changes_the_holder_waits(kit: Kit) -> Verdict {
    for (write, entries_seen, commits) in [
        (take_over(), Some(1), true),
        (renew(), Some(1), true),
        (erase(), Some(1), false),
        (take_over(), None, true),
        (complete(), None, true),
    ] {
        let mut key = kit.key_after(&[start_with_entry]).await?;
        let (entry, mut write) = (key.entry(0), key.fit(write));
        write.entries_seen = entries_seen;
        let open = kit.begin(&entry).await?.pass().await?;
        let (writer, copy, sent) = (key.clone(), write.clone(), kit.now());
        let waiting = tokio::spawn(async move { writer.send(&copy).await });
        sleep(SLACK).await;
        // Neither the transaction nor the write that waits may hold up anybody else.
        kit.key_after(&[start, step, take_over]).await?;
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
            key.is_conflict(&written, sent)?;
            key.is_stored().await?;
        } else {
            key.has_taken(&write, sent).await?;
        }
    }
    Ok(())
}

async fn a_write_that_relies_on_an_entry_needs_it(kit: Kit) -> Verdict {
    let mut key = kit.key_after(&[start_with_entry]).await?;
    let mut write = complete();
    write.least_entries = 2;
    key.refuses(key.version, &write).await?;
    write.least_entries = 1;
    key.put(write).await.map(drop)
}

async fn renewals_and_appends_neither_wait_nor_fail_the_transaction(kit: Kit) -> Verdict {
    let mut key = kit.key_after(&[start_with_entry, short_lived_step]).await?;
    let entry = key.entry(0);
    let open = kit.begin(&entry).await?;
    key.put(renew()).await?;
    key.put(step()).await?;
    // By the transaction's snapshot, the row has expired then.
    sleep(SHORT + SLACK).await;
    let open = open.pass().await?;
    key.put(renew()).await?;
    key.put(step()).await?;
    open.commit().await?;
    // The two that were added at the same time may be in either order.
    let (_, stored) = kit.read(key.id).await?.unzip();
    let is_last = stored.unwrap_or_default().last() == Some(&entry.bytes);
    key.entries.insert(3 + usize::from(is_last), entry.bytes);
    key.put(step()).await.map(drop)
}
