//! Each call is one atomic step.

use futures_util::future::{try_join, try_join_all};

use super::*;
use crate::store::{Write, Written};

pub(in super::super) fn checks() -> Vec<Check> {
    checks![
        one_of_many_writes_of_an_absent_key_wins,
        one_of_many_writes_of_an_expired_key_wins,
        one_of_many_writes_at_a_version_wins,
        racing_copies_of_a_write_land_once,
        a_read_sees_a_head_with_its_own_entries,
    ]
}

const RACERS: usize = 8;

impl Key {
    async fn race(&self, writes: &[Write]) -> Verdict<Vec<Written>> {
        let mut racers = Vec::new();
        for write in writes {
            let (key, write) = (self.clone(), write.clone());
            racers.push(spawn(async move { key.send(&write).await }));
        }
        try_join_all(racers).await
    }

    /// Races writes of these kinds in turn. Every loser must be given the winner's row.
    async fn has_one_winner(&mut self, kinds: &[Kind]) -> Verdict {
        let kinds = kinds.iter().cycle().take(RACERS);
        let writes: Vec<_> = kinds.map(|kind| self.fit(kind())).collect();
        let sent = self.kit.now();
        let answers = writes.iter().zip(self.race(&writes).await?);
        let (won, lost): (Vec<_>, Vec<_>) = answers.partition(|it| has_landed(it.0, &it.1));
        let [(winner, _)] = won[..] else {
            return Err(format!("{} of {RACERS} writes won, not 1", won.len()).into());
        };
        self.has_taken(winner, sent).await?;
        (lost.iter()).try_for_each(|(_, written)| self.is_conflict(written, sent))
    }
}

async fn one_of_many_writes_of_an_absent_key_wins(kit: Kit) -> Verdict {
    for kind in FIRST {
        for kinds in [&[kind][..], &[kind, start], &[kind, start_with_entry]] {
            kit.key_after(&[]).await?.has_one_winner(kinds).await?;
        }
    }
    Ok(())
}

async fn one_of_many_writes_of_an_expired_key_wins(kit: Kit) -> Verdict {
    for kind in FIRST {
        let mut key = kit.key_after(&[start_with_entry]).await?;
        key.expire().await?;
        sleep(SLACK).await;
        key.has_one_winner(&[kind, start]).await?;
    }
    Ok(())
}

async fn one_of_many_writes_at_a_version_wins(kit: Kit) -> Verdict {
    let mut key = kit.key_after(&[start]).await?;
    for kind in every_kind() {
        key.has_one_winner(&[kind]).await?;
        key.has_one_winner(&[kind, step, take_over]).await?;
    }
    Ok(())
}

async fn racing_copies_of_a_write_land_once(kit: Kit) -> Verdict {
    let mut key = kit.key_after(&[]).await?;
    for kind in [start_with_entry, step, take_over, step, complete] {
        let (write, sent) = (key.fit(kind()), kit.now());
        let mut answers = key.race(&vec![write.clone(); RACERS]).await?;
        answers.retain(|written| *written == Written::Yes);
        ensure(answers.len() <= 1, "only one copy should get `Yes`")?;
        key.has_taken(&write, sent).await?;
    }
    Ok(())
}

/// Each head is as long as its row has entries.
async fn a_read_sees_a_head_with_its_own_entries(kit: Kit) -> Verdict {
    let mut key = kit.key_after(&[|| with_head(noise(0), start())]).await?;
    let id = key.id;
    let writer = spawn(async move {
        for count in 1..=30 {
            key.put(with_head(noise(count), step())).await?;
        }
        Ok(())
    });
    let reader = async {
        for _ in 0..90 {
            let (row, entries) = kit.read(id).await?.ok_or("the row should be there")?;
            let is_whole = [row.entries, entries.len()] == [row.head.len(); 2];
            ensure(is_whole, "the head and the entries are of different writes")?;
        }
        Ok(())
    };
    try_join(writer, reader).await.map(drop)
}
