//! Each call is one atomic step.

use futures_util::future::{try_join, try_join_all};

use super::*;
use crate::store::{Write, Written};

pub(in super::super) const RULES: &[Rule] = rules![
    one_of_many_writes_of_an_absent_key_wins,
    one_of_many_writes_of_an_expired_key_wins,
    one_of_many_writes_at_a_version_wins,
    racing_copies_of_a_write_land_once,
    a_read_sees_a_head_with_its_own_entries,
];

const RACERS: usize = 8;

impl Key {
    async fn race(&self, writes: &[Write]) -> Verdict<Vec<Written>> {
        let mut racers = Vec::new();
        for write in writes {
            let (key, write) = (self.clone(), write.clone());
            racers.push(start(async move { key.send(&write).await }));
        }
        try_join_all(racers).await
    }

    /// Races writes of these kinds in turn. Every loser must be given the winner's row.
    async fn has_one_winner(&mut self, kinds: &[Kind]) -> Verdict {
        let kinds = kinds.iter().cycle().take(RACERS);
        let writes: Vec<_> = kinds.map(|&kind| self.write(kind)).collect();
        let sent = self.kit.now();
        let answers = writes.iter().zip(self.race(&writes).await?);
        let (won, lost): (Vec<_>, Vec<_>) = answers.partition(|it| has_landed(it.0, &it.1));
        let [(winner, _)] = won[..] else {
            return Err(format!("{} of {RACERS} writes won, not 1", won.len()));
        };
        self.expect(winner, sent);
        (lost.iter()).try_for_each(|(_, written)| self.is_conflict(written))?;
        self.is_stored().await
    }
}

async fn one_of_many_writes_of_an_absent_key_wins(kit: Kit) -> Verdict {
    for kind in FIRST {
        for kinds in [&[kind][..], &[kind, Start], &[kind, StartWithEntry]] {
            kit.absent_key().has_one_winner(kinds).await?;
        }
    }
    Ok(())
}

async fn one_of_many_writes_of_an_expired_key_wins(kit: Kit) -> Verdict {
    for (mut key, kind, _) in kit.expired_keys().await? {
        key.has_one_winner(&[kind, Start]).await?;
    }
    Ok(())
}

async fn one_of_many_writes_at_a_version_wins(kit: Kit) -> Verdict {
    let mut key = kit.key_after(&[Start]).await?;
    for kind in every_kind() {
        for kinds in [&[kind][..], &[kind, Step, TakeOver]] {
            key.has_one_winner(kinds).await?;
        }
    }
    Ok(())
}

async fn racing_copies_of_a_write_land_once(kit: Kit) -> Verdict {
    let mut key = kit.absent_key();
    for kind in [StartWithEntry, Step, TakeOver, Step, Complete] {
        let (write, sent) = (key.write(kind), kit.now());
        let mut answers = key.race(&vec![write.clone(); RACERS]).await?;
        answers.retain(|written| *written == Written::Yes);
        ensure(answers.len() <= 1, "only one copy should get `Yes`")?;
        key.expect(&write, sent);
        key.is_stored().await?;
    }
    Ok(())
}

/// Each head is as long as its row has entries.
async fn a_read_sees_a_head_with_its_own_entries(kit: Kit) -> Verdict {
    let mut key = kit.absent_key();
    key.put_with(Start, |it| it.head = noise(0)).await?;
    let id = key.id;
    let writer = start(async move {
        for count in 1..=30 {
            key.put_with(Step, |it| it.head = noise(count)).await?;
        }
        Ok(())
    });
    let reader = async {
        for _ in 0..60 {
            let (row, entries) = kit.read(id).await?.ok_or("the row should be there")?;
            let is_whole = [row.entries, entries.len()] == [row.head.len(); 2];
            ensure(is_whole, "the head and the entries are of different writes")?;
        }
        Ok(())
    };
    try_join(writer, reader).await.map(drop)
}
