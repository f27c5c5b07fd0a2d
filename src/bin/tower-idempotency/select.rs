//! Finds the records that a command is about.

use std::{collections::HashSet, num::NonZeroUsize};

use tower::BoxError;
use tower_idempotency::store::{
    Caller, Cursor, Filter, ScopedKey, StorageKey, StoreError, StoreErrorKind, Waiting,
};

use crate::{
    admin::Admin,
    args::{Filters, OneRecord},
    namespaces, output,
    progress::Progress,
    row::{Row, State},
    time::Time,
};

pub(crate) const NO_RECORD: &str = "no record matches; it may have expired";

/// For a walk that few records match. A page holds the responses of those that do.
const LARGE_PAGE: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();

pub(crate) async fn get(admin: &Admin, id: StorageKey) -> Result<Option<Row>, StoreError> {
    match admin.get(&id).await {
        Ok(entry) => Ok(entry.as_ref().map(Row::new)),
        Err(error) if error.kind() == StoreErrorKind::Unreadable => Ok(Some(Row::unreadable(id))),
        Err(error) => Err(error),
    }
}

/// The ID of the one record that the operator named.
pub(crate) async fn one(admin: &Admin, named: &OneRecord) -> Result<StorageKey, BoxError> {
    if let Some(id) = named.id {
        return Ok(id);
    }
    only(&search(admin, &named.filters).await?)
}

/// The same, but in a large store it tries the common namespaces before it walks. It can then miss
/// that a rare one has the key too, so it is not for a command that changes the record.
pub(crate) async fn one_to_show(admin: &Admin, named: &OneRecord) -> Result<StorageKey, BoxError> {
    let (filters, address) = (&named.filters, address(&named.filters));
    if let (None, Some(caller), Some(key)) =
        (&filters.namespace, caller(filters, &address), &filters.key)
        && let Some(namespaces) = namespaces::common(admin).await?
    {
        let mut rows = Vec::new();
        for namespace in &namespaces {
            rows.extend(look_up(admin, ScopedKey::new(namespace, caller, key), filters).await?);
        }
        if !rows.is_empty() {
            output::note(format_args!(
                "looked only in the common namespaces, {namespaces:?}; `list` looks in all"
            ));
            return only(&rows);
        }
    }
    one(admin, named).await
}

fn only(rows: &[Row]) -> Result<StorageKey, BoxError> {
    match rows {
        [] => Err(NO_RECORD.into()),
        [row] => Ok(row.id),
        rows => {
            let advice = "add --user, --ip, --global or --namespace, or take an ID from `list`";
            Err(format!("{} records have this key; {advice}", rows.len()).into())
        }
    }
}

/// The records that pass `filters`, oldest first.
pub(crate) async fn search(admin: &Admin, filters: &Filters) -> Result<Vec<Row>, StoreError> {
    let (mut walk, mut rows) = (Walk::new(admin, filters), Vec::new());
    while !walk.has_ended() {
        rows.extend(walk.next_page().await?);
    }
    walk.warn_of_unreadable();
    sort(&mut rows);
    Ok(rows)
}

/// Puts the oldest first, and drops the copies of a record that a store has listed twice.
pub(crate) fn sort(rows: &mut Vec<Row>) {
    let mut ids = HashSet::new();
    rows.retain(|row| ids.insert(row.id));
    rows.sort_unstable_by_key(|row| (row.claim(), row.id));
}

fn address(filters: &Filters) -> Option<String> {
    filters.ip.map(|ip| ip.to_canonical().to_string())
}

fn caller<'a>(filters: &'a Filters, address: &'a Option<String>) -> Option<Caller<'a>> {
    (filters.user.as_deref().map(Caller::User))
        .or(address.as_deref().map(Caller::Ip))
        .or(filters.global.then_some(Caller::Global))
        .or(filters.job.then_some(Caller::Job))
}

async fn look_up(
    admin: &Admin,
    key: ScopedKey,
    filters: &Filters,
) -> Result<Option<Row>, StoreError> {
    let row = match admin.get(&key.storage_key()).await {
        Ok(Some(entry)) if store_filter(filters).admits(&entry)? => Some(Row::new(&entry)),
        Ok(_) => None,
        Err(error) if error.kind() == StoreErrorKind::Unreadable => {
            (!needs_contents(filters)).then(|| Row::unreadable(key.storage_key()))
        }
        Err(error) => return Err(error),
    };
    Ok(row.filter(|row| filters.allow(row)))
}

/// Whether a filter asks for what only a record that can be read tells, even if its key is known.
fn needs_contents(filters: &Filters) -> bool {
    (filters.route.is_some() || filters.step_key.is_some())
        || (filters.since.is_some() || filters.before.is_some())
}

/// The records that pass some filters, a page at a time.
pub(crate) struct Walk<'a> {
    admin: &'a Admin,
    filters: &'a Filters,
    cursor: Option<Cursor>,
    has_ended: bool,
    found: usize,
    left_out: usize,
    progress: Progress,
}

impl<'a> Walk<'a> {
    pub(crate) fn new(admin: &'a Admin, filters: &'a Filters) -> Self {
        let advice = match filters.key {
            _ if waiting(filters).is_some() => None,
            Some(_) => Some(
                "--key with a scope and --namespace ('' by default) goes straight to its record",
            ),
            None => Some("`list --limit` stops early, and --state suspended,held needs no walk"),
        };
        Self {
            admin,
            filters,
            cursor: None,
            has_ended: false,
            found: 0,
            left_out: 0,
            progress: Progress::new(advice),
        }
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.has_ended
    }

    pub(crate) async fn next_page(&mut self) -> Result<Vec<Row>, StoreError> {
        let (admin, filters, address) = (self.admin, self.filters, address(self.filters));
        let names = (&filters.namespace, caller(filters, &address), &filters.key);
        if let (Some(namespace), Some(caller), Some(key)) = names {
            self.has_ended = true;
            let row = look_up(admin, ScopedKey::new(namespace, caller, key), filters).await?;
            return Ok(Vec::from_iter(row));
        }
        let page = admin
            .list(&store_filter(filters), self.cursor.as_ref())
            .await?;
        let mut rows = Vec::from_iter(page.entries.iter().map(Row::new));
        // Nobody can tell whose an unreadable record is, so no filter by name selects one.
        let wants_unreadable = matches!(names, (None, None, None))
            && !needs_contents(filters)
            && (filters.states.is_empty() || filters.states.contains(&State::Unreadable));
        if wants_unreadable {
            rows.extend(page.unreadable.into_iter().map(Row::unreadable));
        } else {
            self.left_out += page.unreadable.len();
        }
        rows.retain(|row| filters.allow(row));
        self.found += rows.len();
        match page.next {
            Some(next) => self.progress.reached(self.cursor.insert(next), self.found),
            None => self.has_ended = true,
        }
        Ok(rows)
    }

    pub(crate) fn warn_of_unreadable(&self) {
        let advice = match self.filters.step_key {
            Some(_) => "the steps of an encrypted one need its key",
            None => "see `list --state unreadable`",
        };
        if let left_out @ 1.. = self.left_out {
            output::note(format_args!(
                "warning: unreadable records were left out ({left_out}); {advice}"
            ));
        }
    }
}

/// The states, if the store can find them all without a walk.
fn waiting(filters: &Filters) -> Option<Vec<Waiting>> {
    let waiting = filters.states.iter().map(|state| state.as_waiting());
    Option::<Vec<_>>::from_iter(waiting).filter(|waiting| !waiting.is_empty())
}

fn store_filter(filters: &Filters) -> Filter {
    let mut filter = Filter::new();
    if let Some(namespace) = &filters.namespace {
        filter = filter.with_namespace(namespace);
    }
    if let Some(caller) = caller(filters, &address(filters)) {
        filter = filter.with_caller(caller);
    }
    if let Some(key) = &filters.key {
        filter = filter.with_key(key).with_page_size(LARGE_PAGE);
    }
    if let Some(route) = &filters.route {
        filter = filter.with_route(route);
    }
    if let Some(Time(since)) = filters.since {
        filter = filter.with_since(since);
    }
    if let Some(Time(before)) = filters.before {
        filter = filter.with_before(before);
    }
    if let Some(key) = &filters.step_key {
        filter = filter.with_step_key(key);
    }
    if let Some(waiting) = waiting(filters) {
        filter = filter.with_waiting(waiting);
    }
    if let [state] = filters.states[..]
        && let Some(state) = state.in_store()
    {
        filter = filter.with_state(state);
    }
    filter
}
