//! What an operator sees of the keys in a fixture, and can do with them.

use std::collections::BTreeMap;

use tower_idempotency::{
    ErrorCode::ResponseErased,
    OnAbandoned,
    store::{Filter, Forget, KeyState, StoreAdmin},
};

use crate::{
    cases::{Case, RESOLUTION, Retry},
    fixture::{Fixture, is_readable},
    notes::{Listed, Opened, list, unlocked},
    shop::{Call, storage_key},
};

const STATES: [KeyState; 3] = [KeyState::Running, KeyState::Abandoned, KeyState::Completed];

/// So released keys, expired ones and the rows that name routes are not listed.
pub(crate) async fn listing_is_what_the_writer_listed(fixture: Fixture) {
    expect_listing(&fixture, None).await;
    for state in STATES {
        expect_listing(&fixture, Some(state)).await;
    }
}

async fn expect_listing(fixture: &Fixture, state: Option<KeyState>) {
    let filter = state.into_iter().fold(Filter::new(), Filter::with_state);
    let entries = list(&fixture.shop.store, filter).await;
    let is_wanted = |listed: &Listed| state.is_none_or(|it| format!("{it:?}") == listed.state);
    let wanted = fixture.records().filter(|(_, listed)| is_wanted(listed));
    let wanted = BTreeMap::from_iter(wanted.map(|(case, listed)| (case.key, (case, listed))));
    assert_eq!(
        Vec::from_iter(entries.keys()),
        Vec::from_iter(wanted.keys())
    );
    for (entry, (case, listed)) in entries.into_values().zip(wanted.into_values()) {
        assert_eq!(Listed::of(&entry), listed, "{}", case.key);
        if is_readable(&case) {
            let opened = Some(Opened::of(&unlocked(entry)).unwrap());
            assert_eq!(opened, fixture.note(&case).opened, "{}", case.key);
        }
    }
}

pub(crate) async fn each_record_is_what_the_writer_saw(fixture: Fixture) {
    for case in &fixture.cases {
        let (entry, note) = (fixture.entry(case).await, fixture.note(case));
        assert_eq!(entry.as_ref().map(Listed::of), note.listed, "{}", case.key);
        let Some(entry) = entry else { continue };
        let downstream_key = unlocked(entry.clone()).downstream_key();
        // It is derived from the request's digest, which a build without the keyring cannot open.
        let is_gone = (entry.record.is_erased() || !is_readable(case)) && downstream_key.is_empty();
        assert!(
            is_gone || downstream_key == note.starts[0].downstream_key,
            "{}",
            case.key
        );
        let holds_nothing = Opened {
            response: None,
            steps: Vec::new(),
        };
        let needs_key = case.is_encrypted() && note.opened != Some(holds_nothing);
        assert_eq!(Opened::of(&entry).is_err(), needs_key, "{}", case.key);
        if is_readable(case) {
            assert_eq!(
                Some(fixture.opened(case).await),
                note.opened,
                "{}",
                case.key
            );
        }
    }
}

pub(crate) async fn only_what_is_abandoned_can_be_resolved(fixture: Fixture) {
    for (case, old) in fixture.readable_records() {
        let entry = unlocked(fixture.entry(&case).await.unwrap());
        let steps = fixture.opened(&case).await.steps;
        let is_resolved = fixture.shop.resolve(&entry).await.unwrap();
        assert_eq!(is_resolved, old.state == "Abandoned", "{}", case.key);
        let new = fixture.listed(&case).await;
        if !is_resolved {
            assert_eq!(new, old, "{}", case.key);
            continue;
        }
        // It has its TTL again, from now.
        assert!(new.expires_at > old.expires_at, "{}", case.key);
        let expected = Listed {
            state: "Completed".to_owned(),
            expires_at: new.expires_at,
            ..old
        };
        assert_eq!(new, expected, "{}", case.key);
        assert_eq!(fixture.opened(&case).await.steps, steps, "{}", case.key);
        fixture
            .expect(Call::retry(case), Retry::Replays(RESOLUTION))
            .await;
    }
}

pub(crate) async fn erasing_needs_no_keyring_and_leaves_no_result(fixture: Fixture) {
    // Every result and response in clear has one of these in it.
    let results = [" in 1", " in 2", RESOLUTION].map(hex::encode);
    let has_result = |rows: &str| results.iter().any(|result| rows.contains(result));
    assert!(has_result(&fixture.site.rows().await));

    let erased = fixture.shop.store.erase_all(&Filter::new()).await.unwrap();
    let expected = fixture.records().filter(|(_, listed)| !listed.is_erased);
    assert_eq!(erased, expected.count() as u64);

    let rows = fixture.site.rows().await;
    for (case, old) in fixture.records() {
        // An old format does not tell a route's pattern from a path, which must go.
        let route = fixture.listed(&case).await.route;
        assert!(route == old.route || route.as_deref() == Some("POST"));
        let expected = Listed {
            route,
            state: "Completed".to_owned(),
            is_erased: true,
            entries: None,
            ..old
        };
        assert_eq!(fixture.listed(&case).await, expected, "{}", case.key);
        let left = rows_of(&rows, &case);
        assert!(
            !left.is_empty() && !has_result(&left),
            "{}: {left}",
            case.key
        );
        let rerun = Call {
            on_abandoned: OnAbandoned::Rerun,
            ..Call::retry(case)
        };
        fixture.expect(rerun, Retry::Refused(ResponseErased)).await;
    }
}

pub(crate) async fn forgotten_key_starts_from_nothing(fixture: Fixture) {
    for (case, listed) in fixture.records() {
        let (store, key) = (&fixture.shop.store, storage_key(&case));
        let seen = fixture.entry(&case).await.unwrap().seen();
        let is_half_done =
            listed.state != "Completed" && listed.entries.as_ref().is_some_and(|it| !it.is_empty());
        for state in STATES {
            let is_forgotten = store.forget(&key, Forget::If(state)).await.unwrap();
            assert_eq!(
                is_forgotten,
                format!("{state:?}") == listed.state && !is_half_done,
                "{}",
                case.key
            );
        }
        let is_forgotten = store.forget(&key, Forget::IfUnchanged(seen)).await.unwrap();
        assert_eq!(is_forgotten, is_half_done, "{}", case.key);
        assert!(fixture.entry(&case).await.is_none(), "{}", case.key);
        fixture.expect(Call::retry(case), case.first_run()).await;
        let new = fixture.listed(&case).await;
        assert!(new.claimed_at > listed.claimed_at, "{}", case.key);
    }
}

#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub(crate) async fn purge_deletes_what_has_expired_and_nothing_else(mut fixture: Fixture) {
    use std::time::Duration;

    let expired = Vec::from_iter(fixture.cases.iter().filter(|case| case.has_expired()));
    let left = |rows: String| Vec::from_iter(expired.iter().map(|case| rows_of(&rows, case)));
    let before = left(fixture.site.rows().await);
    assert!(before.iter().any(|rows| !rows.is_empty()));

    // A store starts to purge at its first claim.
    fixture.shop.store = fixture.site.connect(Duration::from_millis(50)).await;
    let running = fixture.cases[0];
    fixture.expect(Call::retry(running), running.retry).await;
    let purged = tokio::time::timeout(Duration::from_secs(60), async {
        while !left(fixture.site.rows().await).concat().is_empty() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    });
    assert!(
        purged.await.is_ok(),
        "{:#?}",
        left(fixture.site.rows().await)
    );
    expect_listing(&fixture, None).await;
}

/// The lines of [`Site::rows`](crate::sites::Site::rows) that belong to the case.
fn rows_of(rows: &str, case: &Case) -> String {
    let key = storage_key(case).to_string();
    rows.lines().filter(|row| row.contains(&key)).collect()
}
