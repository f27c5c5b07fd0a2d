//! What goes in comes out, byte for byte.

use std::time::Duration;

use bytes::Bytes;

use super::*;
use crate::store::{
    Caller, Fingerprint, Ownership, Record, ScopedKey, StorageKey, StoreError, StoreErrorKind,
};

pub(in super::super) const RULES: &[&Rule] = rules![
    an_empty_response_is_still_a_response,
    a_binary_response_comes_back_unchanged,
    a_response_of_over_a_mebibyte_comes_back_unchanged,
    a_fingerprint_of_any_version_comes_back_unchanged,
    keys_and_scopes_with_odd_text_are_kept_apart,
    the_longest_lease_and_ttl_do_not_overflow,
];

/// Keys that a careless encoding, escape or collation would break or confuse with one another.
pub(super) fn odd_keys(namespace: &str) -> Vec<ScopedKey> {
    let long = "k".repeat(4000);
    let texts = [
        "",
        "a",
        "A",
        "a ",
        "a\0",
        "a\0b",
        "a:1:b",
        "'; DROP TABLE records; --",
        "\"]] \\ \r\n",
        "%_*?[a]{b}$1",
        "\u{e9}\u{1f4b3}",
        "e\u{301}\u{1f4b3}",
        &long,
    ];
    let mut keys = vec![
        ScopedKey::new(namespace, Caller::Global, "key"),
        ScopedKey::new(namespace, Caller::Ip("::1"), "key"),
        ScopedKey::new(namespace, Caller::User("::1"), "key"),
    ];
    for text in texts {
        let odd_namespace = format!("{namespace}{text}");
        keys.extend([
            ScopedKey::new(namespace, Caller::User("user"), text),
            ScopedKey::new(namespace, Caller::User(text), "key"),
            ScopedKey::new(&odd_namespace, Caller::Global, "other"),
        ]);
    }
    keys
}

/// The largest body that is stored by default, and room for its headers.
pub(super) fn over_a_mebibyte() -> Bytes {
    let mut bytes = vec![0; (1 << 20) + (64 << 10)];
    rand::fill(&mut bytes[..]);
    bytes.into()
}

async fn round_trip(kit: &Kit, fingerprint: Fingerprint, response: Bytes) -> Verdict {
    let kit = kit.at_new_key();
    let first = kit.acquired(kit.owner_with(fingerprint), 1).await?;
    kit.holds(Record::running(fingerprint, 1)).await?;
    let written = kit.complete(&first, response.clone()).await?;
    same(written, Ownership::Held)?;
    kit.holds(Record::completed(fingerprint, 1, response)).await
}

async fn an_empty_response_is_still_a_response(kit: Kit) -> Verdict {
    round_trip(&kit, fingerprint(), Bytes::new()).await
}

async fn a_binary_response_comes_back_unchanged(kit: Kit) -> Verdict {
    let every_byte = (0..=255).chain([b' ', 0, 0]).collect();
    round_trip(&kit, fingerprint(), every_byte).await?;
    round_trip(&kit, fingerprint(), Bytes::from_static(b"007")).await
}

async fn a_response_of_over_a_mebibyte_comes_back_unchanged(kit: Kit) -> Verdict {
    round_trip(&kit, fingerprint(), over_a_mebibyte()).await
}

async fn a_fingerprint_of_any_version_comes_back_unchanged(kit: Kit) -> Verdict {
    for byte in [0, b' ', b'0', 255] {
        round_trip(&kit, Fingerprint::new(byte, [byte; 32]), RESPONSE).await?;
    }
    Ok(())
}

async fn keys_and_scopes_with_odd_text_are_kept_apart(kit: Kit) -> Verdict {
    let keys = odd_keys(kit.key.namespace());
    let kits: Vec<_> = keys.into_iter().map(|key| kit.at(key)).collect();
    let response = |kit: &Kit| Bytes::from(kit.key.storage_key().to_string());
    for kit in &kits {
        let first = kit.acquired(kit.owner(), 1).await?;
        same(kit.complete(&first, response(kit)).await?, Ownership::Held)?;
    }
    for kit in &kits {
        (kit.holds(Record::completed(fingerprint(), 1, response(kit)))).await?;
    }
    Ok(())
}

async fn the_longest_lease_and_ttl_do_not_overflow(kit: Kit) -> Verdict {
    // The takeover at the end keeps the record from staying for a century.
    let longest = kit.timed_owner(Duration::MAX, Duration::MAX);
    kit.acquires(&longest, 1).await?;
    kit.holds(running(1)).await?;
    kit.renews(&longest.with_lease(Duration::ZERO)).await?;
    kit.holds(abandoned(1)).await?;
    let second = kit.acquired(kit.successor(), 2).await?;
    kit.completes(&second).await
}

pub(in super::super) async fn unreadable_record(
    kit: &Kit,
    damage: impl AsyncFnOnce(StorageKey),
) -> Verdict {
    let first = kit.acquired(kit.lapsing_owner(), 1).await?;
    damage(*first.storage_key()).await;
    let (store, successor) = (&kit.store, kit.successor());
    for claim in [&successor, &first] {
        is_unreadable(kit.try_call("claim".into(), || store.claim(claim)).await?)?;
    }
    let renewed = kit.try_call("renew".into(), || store.renew(&first));
    is_unreadable(renewed.await?)?;
    let completed = kit.try_call("complete".into(), || store.complete(&first, RESPONSE));
    is_unreadable(completed.await?)?;
    let released = kit.try_call("release".into(), || store.release(&first));
    is_unreadable(released.await?)?;
    if store.keeps_steps() {
        let first = first.resumable();
        let record = || store.record_step(&first, step("a"));
        is_unreadable(kit.try_call("record_step".into(), record).await?)?;
        let suspended = kit.try_call("suspend".into(), || store.suspend(&first));
        is_unreadable(suspended.await?)?;
    }
    is_unreadable((kit.try_call("claim".into(), || store.claim(&successor))).await?)
}

fn is_unreadable<T>(answer: Result<T, StoreError>) -> Verdict {
    let kind = answer.err().map(|error| error.kind());
    same(kind, Some(StoreErrorKind::Unreadable))
}
