//! The text of an old record's route. It is in a marker of its own, padded with zeros, under the
//! SHA-256 of the first six bytes of the route's tag.

use std::sync::Arc;

use bytes::Bytes;
use hashbrown::HashMap;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use super::{
    fields::{Extent, MARK, Old},
    head::parse,
};
use crate::{
    record::{contents::Record, route::Name},
    store::{StorageKey, Store, StoreError},
};

/// The texts that have been looked up so far.
#[derive(Default)]
pub(crate) struct RouteNames(Mutex<HashMap<u32, Option<Bytes>>>);

impl RouteNames {
    /// Gives an old record the text of its route, if the store still has that.
    pub(in crate::record) async fn fill_in(
        &self,
        store: &(impl Store + ?Sized),
        record: &mut Arc<Record>,
    ) -> Result<(), StoreError> {
        let Some(Name::Checksum(checksum)) = record.route.as_ref().map(|it| it.name.clone()) else {
            return Ok(());
        };
        let known = self.0.lock().get(&checksum).cloned();
        let text = match known {
            Some(text) => text,
            None => look_up(store, checksum).await?,
        };
        self.0.lock().insert(checksum, text.clone());
        if let Some((route, text)) = Arc::make_mut(record).route.as_mut().zip(text) {
            route.name = Name::Path(text);
        }
        Ok(())
    }
}

async fn look_up(
    store: &(impl Store + ?Sized),
    checksum: u32,
) -> Result<Option<Bytes>, StoreError> {
    let key = Sha256::digest([MARK, &checksum.to_be_bytes()].concat());
    let row = store.read(&StorageKey::from_bytes(key.into())).await?;
    let Some(Ok(Old::Marker(mut text))) =
        row.map(|(row, _)| parse(&row.head, row.times.as_ref(), Extent::Whole))
    else {
        return Ok(None);
    };
    text.truncate(memchr::memchr(0, &text).unwrap_or(text.len()));
    Ok((crc32fast::hash(&text) == checksum).then_some(text))
}
