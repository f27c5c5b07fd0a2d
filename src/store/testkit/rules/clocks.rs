//! Leases and rows end when they should, and no sooner.
//!
//! Any call may be delayed past a short expiry, so a rule sets it in its last write, or gives up when
//! it can no longer prove that the row was there.

use std::time::Duration;

use tokio::time::sleep;

use super::*;
use crate::store::{Expiry, Lease, Row, Written};

pub(in super::super) const RULES: &[Rule] = rules![
    a_row_expires_on_time_however_often_it_is_used,
    a_later_expiry_keeps_the_row_and_its_entries,
    each_write_sets_or_keeps_the_times,
    a_conflict_gives_the_times_or_none_and_changes_none,
    a_lease_of_zero_has_ended_and_leaves_the_row,
    an_expired_row_is_absent_and_leaves_nothing_to_the_next,
    two_hundred_years_do_not_overflow,
];

impl Key {
    async fn is_on_time(&self) -> Verdict<Row> {
        let asked = self.kit.now();
        let (row, _) = (self.kit.read(self.id).await?).ok_or("the row should be there")?;
        self.has_times(&row, asked).map(|()| row)
    }
}

async fn a_row_expires_on_time_however_often_it_is_used(kit: Kit) -> Verdict {
    let mut key = kit.short_lived_key().await?;
    if !key.put_in_time(Step).await? {
        return Ok(());
    }
    let overdue = kit.now() + SHORT + SLACK;
    loop {
        let asked = kit.now();
        if kit.read(key.id).await?.is_none() {
            return ensure(!key.must_be_there(), "the row has expired early");
        }
        ensure(asked < overdue, "the row should have expired")?;
        sleep(SLACK / 3).await;
    }
}

async fn a_later_expiry_keeps_the_row_and_its_entries(kit: Kit) -> Verdict {
    let mut keys = Vec::new();
    for kind in [Renew, TakeOver, Complete] {
        let mut key = kit.short_lived_key().await?;
        if key.put_in_time(kind).await? {
            keys.push(key);
        }
    }
    sleep(SHORT + SLACK).await;
    for key in keys {
        key.is_stored().await?;
    }
    Ok(())
}

async fn each_write_sets_or_keeps_the_times(kit: Kit) -> Verdict {
    let mut keys = Vec::new();
    for first in [Start, StartWithEntry, Complete] {
        for second in every_kind() {
            let key = kit.key_after(&[first]).await?;
            key.is_on_time().await?;
            keys.push((key, second));
        }
    }
    // Long enough to tell a time that was kept from one that was set again.
    sleep(SHORT).await;
    for (mut key, second) in keys {
        key.put(second).await?;
        key.is_on_time().await?;
    }
    Ok(())
}

async fn a_conflict_gives_the_times_or_none_and_changes_none(kit: Kit) -> Verdict {
    let key = kit.key_after(&[Start]).await?;
    sleep(SHORT).await;
    let asked = kit.now();
    let written = kit
        .write(key.id, None, &kit.absent_key().write(Start))
        .await?;
    if let Written::Conflict(Some(row @ Row { times: Some(_), .. })) = written {
        key.has_times(&row, asked)?;
    }
    key.is_on_time().await.map(drop)
}

async fn a_lease_of_zero_has_ended_and_leaves_the_row(kit: Kit) -> Verdict {
    let mut key = kit.absent_key();
    for kind in [Start, Renew, Step] {
        (key.put_with(kind, |it| it.lease = Lease::For(Duration::ZERO))).await?;
        let times = key.is_on_time().await?.times;
        let has_ended = times.is_some_and(|it| it.lease_ends <= Some(it.now));
        ensure(has_ended, "`lease_ends` should not be after `now`")?;
    }
    sleep(SLACK).await;
    key.is_on_time().await.map(drop)
}

async fn an_expired_row_is_absent_and_leaves_nothing_to_the_next(kit: Kit) -> Verdict {
    let keys = kit.expired_keys().await?;
    // Long enough to tell when the next record began.
    sleep(2 * SLACK).await;
    for (mut key, kind, last_version) in keys {
        key.refuses(Some(last_version), &key.write(Renew)).await?;
        key.put(kind).await?;
        key.is_on_time().await?;
        key.put(Step).await?;
        key.is_stored().await?;
    }
    Ok(())
}

async fn two_hundred_years_do_not_overflow(kit: Kit) -> Verdict {
    let long = Duration::from_hours(200 * 365 * 24);
    let mut key = kit.absent_key();
    for kind in [Start, Renew] {
        let longest = (Lease::For(long), Expiry::In(long));
        (key.put_with(kind, |it| (it.lease, it.expiry) = longest)).await?;
        key.is_on_time().await?;
    }
    Ok(())
}
