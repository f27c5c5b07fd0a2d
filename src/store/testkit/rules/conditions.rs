//! A write is made if the key is as expected, and otherwise changes nothing.

use super::*;
use crate::store::{StorageKey, Version, Written};

pub(in super::super) const RULES: &[Rule] = rules![
    a_write_at_the_expected_version_is_made,
    a_write_that_is_made_is_acknowledged,
    a_write_at_another_version_is_answered_with_the_row,
    a_write_that_expects_a_row_never_makes_one,
    a_late_or_repeated_write_is_a_conflict,
    every_bit_of_a_version_counts,
    every_bit_of_a_key_counts,
];

async fn a_write_at_the_expected_version_is_made(kit: Kit) -> Verdict {
    for first in FIRST {
        for second in every_kind() {
            let mut key = kit.key_after(&[first]).await?;
            key.is_stored().await?;
            key.put(second).await?;
            key.is_stored().await?;
        }
    }
    Ok(())
}

/// Any one of them may have been sent twice, and have found itself.
async fn a_write_that_is_made_is_acknowledged(kit: Kit) -> Verdict {
    for _ in 0..20 {
        let key = kit.absent_key();
        if key.send(&key.write(Start)).await? == Written::Yes {
            return Ok(());
        }
    }
    Err("the answer should be `Yes`".into())
}

async fn a_write_at_another_version_is_answered_with_the_row(kit: Kit) -> Verdict {
    for first in FIRST {
        let key = kit.key_after(&[first]).await?;
        for kind in FIRST {
            key.refuses(None, &kit.absent_key().write(kind)).await?;
        }
        for kind in every_kind() {
            (key.refuses(Some(Version::random()), &key.write(kind))).await?;
        }
    }
    Ok(())
}

async fn a_write_that_expects_a_row_never_makes_one(kit: Kit) -> Verdict {
    let (other, key) = (kit.key_after(&[Start]).await?, kit.absent_key());
    for kind in every_kind() {
        key.refuses(other.version, &other.write(kind)).await?;
    }
    Ok(())
}

async fn a_late_or_repeated_write_is_a_conflict(kit: Kit) -> Verdict {
    let (mut key, mut sent) = (kit.absent_key(), Vec::new());
    for kind in [StartWithEntry, Step, Renew, Free, Start, Complete, Erase] {
        let write = key.write(kind);
        sent.push((key.version, write.clone()));
        key.put_with(kind, |it| *it = write).await?;
        for (expected, write) in &sent {
            key.refuses(*expected, write).await?;
        }
    }
    Ok(())
}

/// A signed column or a floating-point number would lose some.
async fn every_bit_of_a_version_counts(kit: Kit) -> Verdict {
    let mut key = kit.absent_key();
    for number in [0, 1 << 63, u64::MAX] {
        (key.put_with(Complete, |it| it.version = Version(number))).await?;
        for near in [number ^ 1, number ^ (1 << 63)] {
            key.refuses(Some(Version(near)), &key.write(Complete))
                .await?;
        }
    }
    key.put(Complete).await
}

/// A column of text would end at a NUL, or ignore case or a trailing space.
async fn every_bit_of_a_key_counts(kit: Kit) -> Verdict {
    let mut bytes: [u8; 32] = rand::random();
    let mut keys = Vec::new();
    for ends in [*b"\0\0", *b"\0 ", *b"a ", *b"A ", *b"a\xfe", *b"a\xff"] {
        [bytes[0], bytes[31]] = ends;
        let mut key = kit.key_at(StorageKey::from_bytes(bytes));
        key.put(StartWithEntry).await?;
        keys.push(key);
    }
    for key in keys {
        key.is_stored().await?;
    }
    Ok(())
}
