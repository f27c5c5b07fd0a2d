//! Plays a list of actions on a new key and on its model.

use std::time::Duration;

use tokio::time::sleep;

use super::{
    kit::{Kit, Verdict},
    model::{MOMENT, SLACK},
};
use crate::store::{Row, Scan, Version, Write};

/// Every answer is compared with the model, and so is a read after each write or wait.
#[derive(Clone)]
pub(super) enum Action {
    /// A write at the key's version.
    Put(Write),
    /// A write that expects the key to be absent, though it is not.
    PutAsNew(Write),
    /// A write that expects a version which the key does not have.
    PutAt(Version, Write),
    /// Every `Put` so far, sent again.
    Resend,
    Wait(Duration),
    /// The row expires, and nothing reads it, since a store might tidy up then.
    Expire,
    /// The scan must give the row, unless the key is absent.
    Walk(Scan),
}

pub(super) async fn play(kit: Kit, script: Vec<Action>) -> Verdict {
    let (mut key, mut sent) = (kit.key_after(&[]).await?, Vec::new());
    for action in script {
        match action {
            Action::Put(write) => sent.push((key.version, key.put(write).await?)),
            Action::PutAsNew(write) => key.refuses_as_new(write).await?,
            Action::PutAt(version, write) => key.refuses(Some(version), &key.fit(write)).await?,
            Action::Resend => {
                for (expected, write) in &sent {
                    key.refuses(*expected, write).await?;
                }
            }
            Action::Wait(time) => {
                sleep(time).await;
                key.is_stored().await?;
            }
            Action::Expire => {
                key.expire().await?;
                sleep(MOMENT + SLACK).await;
            }
            Action::Walk(scan) => {
                let asked = kit.now();
                let mut found = kit.walk(scan, 100, &[]).await?.remove(&key.id);
                if let Some(row) = &mut found
                    && row.head.len() >= Row::PREVIEW
                    && key.head.starts_with(&row.head)
                {
                    row.head = key.head.clone();
                }
                key.is(found.as_ref(), asked)?;
            }
        }
    }
    Ok(())
}
