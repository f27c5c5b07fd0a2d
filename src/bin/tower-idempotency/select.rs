//! Finds the records that a command is about.

use std::{collections::HashMap, num::NonZeroUsize};

use tower::BoxError;
use tower_idempotency::store::{
    Caller, Filter, ScopedKey, StorageKey, StoreAdmin, StoreError, StoreErrorKind,
};

use crate::{
    args::{Filters, OneRecord},
    output,
    row::{Row, State},
};

pub(crate) const NO_RECORD: &str = "no record matches; it may have expired";

pub(crate) async fn get(store: &dyn StoreAdmin, id: StorageKey) -> Result<Option<Row>, StoreError> {
    match store.get(&id).await {
        Ok(entry) => Ok(entry.as_ref().map(Row::new)),
        Err(error) if error.kind() == StoreErrorKind::Unreadable => Ok(Some(Row::unreadable(id))),
        Err(error) => Err(error),
    }
}

/// The ID of the one record that the operator named.
pub(crate) async fn one(store: &dyn StoreAdmin, named: &OneRecord) -> Result<StorageKey, BoxError> {
    if let Some(id) = named.id {
        return Ok(id);
    }
    match &search(store, &named.filters, None).await?[..] {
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
    store: &dyn StoreAdmin,
    filters: &Filters,
    limit: Option<NonZeroUsize>,
) -> Result<Vec<Row>, StoreError> {
    let address = filters.ip.map(|ip| ip.to_canonical().to_string());
    let caller = (filters.user.as_deref().map(Caller::User))
        .or(address.as_deref().map(Caller::Ip))
        .or(filters.global.then_some(Caller::Global))
        .or(filters.job.then_some(Caller::Job));

    if let (Some(namespace), Some(caller), Some(key)) = (&filters.namespace, caller, &filters.key) {
        let row = get(store, ScopedKey::new(namespace, caller, key).storage_key()).await?;
        return Ok(Vec::from_iter(row.filter(|row| filters.allow(row.state))));
    }
    scan(store, filters, caller, limit).await
}

async fn scan(
    store: &dyn StoreAdmin,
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
    loop {
        let page = store.list(&filter, cursor.as_ref()).await?;
        let mut found: Vec<_> = page.entries.iter().map(Row::new).collect();
        if wants_unreadable {
            found.extend(page.unreadable.into_iter().map(Row::unreadable));
        } else {
            left_out += page.unreadable.len();
        }
        found.retain(|row| filters.allow(row.state));
        rows.extend(found.into_iter().map(|row| (row.id, row)));
        cursor = page.next;
        if cursor.is_none() || rows.len() >= limit {
            break;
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
        filter = filter.with_key(key);
    }
    if let [state] = filters.states[..]
        && let Some(state) = state.in_store()
    {
        filter = filter.with_state(state);
    }
    filter
}
