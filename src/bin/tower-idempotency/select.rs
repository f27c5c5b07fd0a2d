//! Finds the records that a command is about.

use std::{collections::HashMap, num::NonZeroUsize};

use tower::BoxError;
use tower_idempotency::store::{Caller, Filter, ScopedKey, StorageKey, StoreError, StoreErrorKind};

use crate::{
    admin::Admin,
    args::{Filters, OneRecord},
    namespaces, output,
    progress::Progress,
    row::{Row, State},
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
    only(&search(admin, &named.filters, None).await?)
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
pub(crate) async fn search(
    admin: &Admin,
    filters: &Filters,
    limit: Option<NonZeroUsize>,
) -> Result<Vec<Row>, StoreError> {
    let address = address(filters);
    let caller = caller(filters, &address);
    if let (Some(namespace), Some(caller), Some(key)) = (&filters.namespace, caller, &filters.key) {
        let row = look_up(admin, ScopedKey::new(namespace, caller, key), filters).await?;
        return Ok(Vec::from_iter(row));
    }
    scan(admin, filters, caller, limit).await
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
    let row = get(admin, key.storage_key()).await?;
    Ok(row.filter(|row| filters.allow(row.state)))
}

async fn scan(
    admin: &Admin,
    filters: &Filters,
    caller: Option<Caller<'_>>,
    limit: Option<NonZeroUsize>,
) -> Result<Vec<Row>, StoreError> {
    let filter = store_filter(filters, caller);
    let limit = limit.map_or(usize::MAX, NonZeroUsize::get);
    // Nobody can tell whose an unreadable record is, so no filter by name selects one.
    let wants_unreadable = filters.allow(State::Unreadable)
        && (caller.is_none() && filters.key.is_none() && filters.namespace.is_none());

    // A store may list a record twice.
    let mut rows = HashMap::new();
    let mut left_out = 0;
    let mut cursor = None;
    let mut progress = Progress::new(match filters.key {
        Some(_) => "--key with a scope and --namespace ('' by default) goes straight to its record",
        None => "`list --limit` stops early, and --state abandoned skips the completed records",
    });
    loop {
        let page = admin.list(&filter, cursor.as_ref()).await?;
        let mut found: Vec<_> = page.entries.iter().map(Row::new).collect();
        if wants_unreadable {
            found.extend(page.unreadable.into_iter().map(Row::unreadable));
        } else {
            left_out += page.unreadable.len();
        }
        found.retain(|row| filters.allow(row.state));
        rows.extend(found.into_iter().map(|row| (row.id, row)));
        match page.next.filter(|_| rows.len() < limit) {
            Some(next) => progress.reached(cursor.insert(next), rows.len()),
            None => break,
        }
    }
    if left_out > 0 {
        output::note(format_args!(
            "warning: unreadable records were left out ({left_out}); see `list --state unreadable`"
        ));
    }

    let mut rows: Vec<_> = rows.into_values().collect();
    rows.sort_unstable_by_key(|row| (row.claim(), row.id));
    rows.truncate(limit);
    Ok(rows)
}

fn store_filter(filters: &Filters, caller: Option<Caller<'_>>) -> Filter {
    let mut filter = Filter::new();
    if let Some(namespace) = &filters.namespace {
        filter = filter.with_namespace(namespace);
    }
    if let Some(caller) = caller {
        filter = filter.with_caller(caller);
    }
    if let Some(key) = &filters.key {
        filter = filter.with_key(key).with_page_size(LARGE_PAGE);
    }
    if let [state] = filters.states[..]
        && let Some(state) = state.in_store()
    {
        filter = filter.with_state(state);
    }
    filter
}
