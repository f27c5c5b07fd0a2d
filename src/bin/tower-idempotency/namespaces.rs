//! Finds out which namespaces a large store has, without walking it.

use std::{collections::BTreeSet, num::NonZeroUsize};

use tower_idempotency::store::{Filter, StoreError};

use crate::admin::Admin;

const PAGE: NonZeroUsize = NonZeroUsize::new(100).unwrap();
const PAGES: usize = 5;

/// The default namespace, and those of the first records. A store lists in the order of a hash, so these
/// are a fair sample. It is `None` for a store that is small enough to walk.
pub(crate) async fn common(admin: &Admin) -> Result<Option<BTreeSet<String>>, StoreError> {
    let (filter, mut cursor) = (Filter::new().with_page_size(PAGE), None);
    let mut namespaces = BTreeSet::from([String::new()]);
    for _ in 0..PAGES {
        let page = admin.list(&filter, cursor.as_ref()).await?;
        namespaces.extend(page.entries.iter().map(|it| it.key.namespace().to_owned()));
        cursor = page.next;
        if cursor.is_none() {
            return Ok(None);
        }
    }
    Ok(Some(namespaces))
}
