//! Listing and forgetting.

use std::{
    collections::HashSet,
    num::NonZeroUsize,
    time::{Duration, SystemTime},
};

use tokio::time::{Instant, sleep};

use super::{
    data::odd_keys,
    race::{duel, rounds},
    *,
};
use crate::store::{
    Caller, Claim, Cursor, Entry, Filter, Forget, KeyState, Page, Record, ScopedKey,
};

pub(super) type AdminKit = Kit<dyn Administered>;

pub(in super::super) const RULES: &[&Rule<dyn Administered>] = rules![
    get_and_list_show_the_record_in_each_state,
    an_entry_tells_the_first_claim_and_the_expiry,
    a_released_key_has_no_entry,
    an_expired_key_has_no_entry,
    each_filter_matches_exactly,
    odd_text_is_listed_unchanged,
    pages_are_small_and_miss_nothing_while_keys_are_forgotten,
    a_forgotten_key_is_new,
    forget_spares_a_record_in_another_state,
    forgetting_an_abandoned_key_never_deletes_a_racing_response,
];

pub(super) const STATES: [KeyState; 3] =
    [KeyState::Running, KeyState::Abandoned, KeyState::Completed];

impl AdminKit {
    pub(super) async fn get(&self) -> Verdict<Option<Entry>> {
        let key = self.key.storage_key();
        self.call("get".into(), || self.store.get(&key)).await
    }

    pub(super) async fn entry(&self) -> Verdict<Entry> {
        self.get().await?.ok_or("the record was not found".into())
    }

    pub(super) async fn forget(&self, when: Forget) -> Verdict<bool> {
        let (call, key) = (format!("forget({when:?})"), self.key.storage_key());
        self.call(call, || self.store.forget(&key, when)).await
    }

    async fn page(&self, filter: &Filter, cursor: Option<&Cursor>) -> Verdict<Page> {
        let call = format!("list({filter:?}, {cursor:?})");
        self.call(call, || self.store.list(filter, cursor)).await
    }

    /// Follows a listing to its end, and forgets what each page holds if asked to.
    pub(super) async fn pages(
        &self,
        filter: &Filter,
        forget: Option<Forget>,
    ) -> Verdict<Vec<Page>> {
        let mut pages = Vec::new();
        let mut cursors = HashSet::new();
        let mut cursor = None;
        loop {
            let page = self.page(filter, cursor.as_ref()).await?;
            if let Some(when) = forget {
                for entry in &page.entries {
                    self.at(entry.key.clone()).forget(when).await?;
                }
            }
            // As text, which is how a cursor passes between two runs of a tool.
            let next = page.next.as_ref().map(|next| next.as_str().to_owned());
            pages.push(page);
            let Some(next) = next else { return Ok(pages) };
            ensure(cursors.insert(next.clone()), "the listing goes in circles")?;
            cursor = Some(Cursor::new(next));
        }
    }

    async fn lists(&self, filter: &Filter, expected: &[ScopedKey]) -> Verdict {
        same_keys(&self.pages(filter, None).await?, expected)
    }

    pub(super) fn in_namespace(&self) -> Filter {
        Filter::new().with_namespace(self.key.namespace())
    }

    /// Gives the key a record in `state`, and returns the record.
    pub(super) async fn fill(&self, state: KeyState) -> Verdict<Record> {
        let first = self.acquired(self.lapsing_owner(), 1).await?;
        self.bring_to(state, first).await
    }

    /// The same for a key that `first` has abandoned.
    pub(super) async fn bring_to(&self, state: KeyState, first: Claim) -> Verdict<Record> {
        match state {
            KeyState::Running => {
                (self.renews(&first.with_lease(LONG_LEASE)).await).map(|()| running(1))
            }
            KeyState::Abandoned => Ok(abandoned(1)),
            KeyState::Completed => self.completes(&first).await.map(|()| completed(1)),
        }
    }

    async fn fill_keys(&self, count: usize) -> Verdict<Vec<ScopedKey>> {
        let mut keys = Vec::new();
        for _ in 0..count {
            let kit = self.at_new_key();
            kit.fill(KeyState::Abandoned).await?;
            keys.push(kit.key);
        }
        Ok(keys)
    }

    async fn shows_nothing(&self) -> Verdict {
        ensure(self.get().await?.is_none(), "`get` found a record")?;
        self.lists(&self.in_namespace(), &[]).await?;
        for when in STATES.map(Forget::If).into_iter().chain([Forget::Always]) {
            same(self.forget(when).await?, false)?;
        }
        Ok(())
    }
}

fn same_keys(pages: &[Page], expected: &[ScopedKey]) -> Verdict {
    let entries = pages.iter().flat_map(|page| &page.entries);
    let listed: HashSet<_> = entries.map(|entry| &entry.key).collect();
    let expected: HashSet<_> = expected.iter().collect();
    match listed.symmetric_difference(&expected).next() {
        Some(key) if listed.contains(key) => Err(format!("{key:?} should not be listed")),
        Some(key) => Err(format!("{key:?} was not listed")),
        None => Ok(()),
    }
}

fn is_near(time: SystemTime, expected: SystemTime, margin: Duration, what: &str) -> Verdict {
    let gap = (time.duration_since(expected)).unwrap_or_else(|early| early.duration());
    ensure(gap <= margin, format!("{what} is off by {gap:?}"))
}

async fn get_and_list_show_the_record_in_each_state(kit: AdminKit) -> Verdict {
    for state in STATES {
        let kit = kit.at_new_key();
        let record = kit.fill(state).await?;
        let filter = kit.in_namespace().with_state(state);
        let pages = kit.pages(&filter, None).await?;
        same_keys(&pages, std::slice::from_ref(&kit.key))?;
        let got = kit.entry().await?;
        for entry in pages.iter().flat_map(|page| &page.entries).chain([&got]) {
            same((&entry.key, &entry.record), (&kit.key, &record))?;
        }
        kit.holds(record).await?;
    }
    Ok(())
}

async fn an_entry_tells_the_first_claim_and_the_expiry(kit: AdminKit) -> Verdict {
    let started = Instant::now();
    let margin = || started.elapsed() + SLACK;
    kit.fill(KeyState::Abandoned).await?;
    let claimed_at = kit.entry().await?.claimed_at;
    let day = Duration::from_secs(24 * 60 * 60);
    is_near(claimed_at, SystemTime::now(), day, "`claimed_at`")?;
    sleep(2 * SLACK).await;
    let second = kit.acquired(kit.successor(), 2).await?;
    let expiry = claimed_at + LONG_LEASE + LONG_TTL;
    is_near(
        kit.entry().await?.expires_at,
        expiry,
        margin(),
        "the expiry",
    )?;
    kit.completes(&second).await?;
    let entry = kit.entry().await?;
    is_near(
        entry.expires_at,
        claimed_at + LONG_TTL,
        margin(),
        "the expiry",
    )?;
    is_near(entry.claimed_at, claimed_at, SLACK, "`claimed_at`")?;
    same(entry.record, completed(2))
}

async fn a_released_key_has_no_entry(kit: AdminKit) -> Verdict {
    kit.shows_nothing().await?;
    let first = kit.acquired(kit.owner(), 1).await?;
    kit.release(&first).await?;
    kit.shows_nothing().await
}

async fn an_expired_key_has_no_entry(kit: AdminKit) -> Verdict {
    let ttl = Duration::from_millis(1);
    let written = Written::by(kit.completes(&kit.timed_owner(LONG_LEASE, ttl))).await?;
    written.outlive(ttl).await;
    kit.shows_nothing().await
}

async fn each_filter_matches_exactly(kit: AdminKit) -> Verdict {
    let (namespace, user, key) = (kit.key.namespace(), &unique(), &unique());
    let longer = |text| format!("{text}+");
    let keys = [
        ScopedKey::new(namespace, Caller::User(user), key),
        ScopedKey::new(&longer(namespace), Caller::User(user), key),
        ScopedKey::new(namespace, Caller::User(&longer(user)), key),
        ScopedKey::new(namespace, Caller::Ip(user), key),
        ScopedKey::new(namespace, Caller::Global, key),
        ScopedKey::new(namespace, Caller::User(user), &longer(key)),
    ];
    for key in &keys {
        kit.at(key.clone()).fill(KeyState::Abandoned).await?;
    }
    let by_user = Filter::new().with_caller(Caller::User(user));
    let filters: [(_, &[usize]); 5] = [
        (kit.in_namespace(), &[0, 2, 3, 4, 5]),
        (by_user.clone(), &[0, 1, 5]),
        (Filter::new().with_key(key), &[0, 1, 2, 3, 4]),
        (kit.in_namespace().with_caller(Caller::Global), &[4]),
        (by_user.with_namespace(namespace).with_key(key), &[0]),
    ];
    for (filter, matches) in filters {
        let expected: Vec<_> = matches.iter().map(|&index| keys[index].clone()).collect();
        kit.lists(&filter, &expected).await?;
    }
    Ok(())
}

async fn odd_text_is_listed_unchanged(kit: AdminKit) -> Verdict {
    let mut keys = odd_keys(kit.key.namespace());
    for key in &keys {
        let kit = kit.at(key.clone());
        kit.fill(KeyState::Abandoned).await?;
        same(kit.entry().await?.key.as_bytes(), key.as_bytes())?;
    }
    keys.retain(|key| key.namespace() == kit.key.namespace());
    kit.lists(&kit.in_namespace(), &keys).await?;
    keys.retain(|key| key.key() == "a\0");
    kit.lists(&kit.in_namespace().with_key("a\0"), &keys).await
}

async fn pages_are_small_and_miss_nothing_while_keys_are_forgotten(kit: AdminKit) -> Verdict {
    let keys = kit.fill_keys(60).await?;
    let page_size = const { NonZeroUsize::new(7).unwrap() };
    let filter = kit.in_namespace().with_page_size(page_size);
    let pages = kit.pages(&filter, Some(Forget::Always)).await?;
    let ignored = pages.iter().any(|page| page.entries.len() >= keys.len());
    ensure(!ignored, "one page holds every record")?;
    same_keys(&pages, &keys)?;
    kit.lists(&kit.in_namespace(), &[]).await
}

async fn a_forgotten_key_is_new(kit: AdminKit) -> Verdict {
    let bystander = kit.fill(KeyState::Completed).await?;
    for state in STATES {
        for when in [Forget::If(state), Forget::Always] {
            let kit = kit.at_new_key();
            kit.fill(state).await?;
            same(kit.forget(when).await?, true)?;
            same(kit.forget(when).await?, false)?;
            kit.is_new().await?;
        }
    }
    kit.holds(bystander).await
}

async fn forget_spares_a_record_in_another_state(kit: AdminKit) -> Verdict {
    for state in STATES {
        let kit = kit.at_new_key();
        let record = kit.fill(state).await?;
        for other in STATES.into_iter().filter(|other| *other != state) {
            same(kit.forget(Forget::If(other)).await?, false)?;
        }
        kit.holds(record).await?;
    }
    Ok(())
}

async fn forgetting_an_abandoned_key_never_deletes_a_racing_response(kit: AdminKit) -> Verdict {
    for (round, kit) in rounds(&kit).into_iter().enumerate() {
        let first = kit.acquired(kit.lapsing_owner(), 1).await?;
        let (operator, owner) = (kit.clone(), kit.clone());
        duel(
            round,
            async move { operator.forget(Forget::If(KeyState::Abandoned)).await },
            async move { owner.completes(&first).await },
        )
        .await?;
        kit.holds(completed(1)).await?;
    }
    Ok(())
}
