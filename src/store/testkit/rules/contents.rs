//! Heads and entries come back as they were written.

use bytes::Bytes;

use super::*;

pub(in super::super) const RULES: &[Rule] = rules![
    entries_stay_in_order_through_every_other_write,
    clearing_removes_the_entries_before_any_are_appended,
    empty_and_binary_bytes_come_back_unchanged,
    a_row_holds_two_hundred_entries,
    large_heads_and_entries_come_back_unchanged,
];

/// The largest body that is stored by default, and room for its headers.
const LARGE: usize = (1 << 20) + (64 << 10);

async fn entries_stay_in_order_through_every_other_write(kit: Kit) -> Verdict {
    let mut key = kit.key_after(&[Start]).await?;
    for kind in [Renew, TakeOver, Complete] {
        // One comes twice, and they are not sorted.
        let entries = ["b", "a", "b"].map(Bytes::from).into();
        key.put_with(Step, |it| it.appends = entries).await?;
        key.put(kind).await?;
        key.is_stored().await?;
    }
    Ok(())
}

async fn clearing_removes_the_entries_before_any_are_appended(kit: Kit) -> Verdict {
    let mut key = kit.key_after(&[StartWithEntry]).await?;
    for kind in [Erase, Free, Start, StartWithEntry, Step] {
        key.put(Step).await?;
        key.is_stored().await?;
        key.put_with(kind, |it| it.clears = true).await?;
        key.is_stored().await?;
    }
    Ok(())
}

async fn empty_and_binary_bytes_come_back_unchanged(kit: Kit) -> Verdict {
    let every_byte = (0..=255).chain([b' ', 0, 0]).collect();
    for bytes in [Bytes::new(), every_byte, "007".into(), "\x02'\\".into()] {
        round_trip(&kit, bytes.clone(), vec![bytes; 2]).await?;
    }
    Ok(())
}

async fn a_row_holds_two_hundred_entries(kit: Kit) -> Verdict {
    let mut key = kit.key_after(&[Start]).await?;
    for count in [1; 20].into_iter().chain([170, 10]) {
        let entries = (0..count).map(|_| noise(8)).collect();
        key.put_with(Step, |it| it.appends = entries).await?;
    }
    key.is_stored().await
}

async fn large_heads_and_entries_come_back_unchanged(kit: Kit) -> Verdict {
    let room = kit.store.abilities().max_row_bytes.unwrap_or(usize::MAX);
    let (whole, half) = (LARGE.min(room), LARGE.min(room / 2));
    round_trip(&kit, noise(whole), Vec::new()).await?;
    round_trip(&kit, noise(half), vec![noise(half)]).await
}

/// The head is first that of a row with no entries, which a store may lay out differently.
async fn round_trip(kit: &Kit, head: Bytes, entries: Vec<Bytes>) -> Verdict {
    let mut key = kit.absent_key();
    for (kind, appends) in [(Complete, Vec::new()), (Step, entries)] {
        (key.put_with(kind, |it| (it.head, it.appends) = (head.clone(), appends))).await?;
        key.refuses_a_claim().await?;
    }
    Ok(())
}
