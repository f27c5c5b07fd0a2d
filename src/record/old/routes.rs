//! The route of an old record.
//!
//! Its tag is `rt`, a CRC-32 of the route's text, and the 16 bits of its target. The text is in a
//! marker of its own, padded with zeros, under the SHA-256 of the tag's first six bytes.

use std::{num::NonZeroU16, sync::Arc};

use bytes::{Buf, Bytes};
use hashbrown::HashMap;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use super::{Extent, Old, parse};
use crate::{
    record::{
        found::Found,
        route::{Name, Route},
    },
    store::{StorageKey, Store, StoreError},
};

const MARK: &[u8] = b"rt";

pub(super) fn in_tag(tag: &[u8]) -> Option<Route> {
    let mut tag = tag.strip_prefix(MARK)?;
    Some(Route {
        name: Name::Checksum(tag.try_get_u32().ok()?),
        target: NonZeroU16::new(tag.try_get_u16().ok()?),
    })
}

/// The texts that have been looked up so far.
#[derive(Default)]
pub(crate) struct RouteNames(Mutex<HashMap<u32, Option<Bytes>>>);

impl RouteNames {
    /// Gives an old record the text of its route, if the store still has that.
    pub(crate) async fn fill_in(
        &self,
        store: &(impl Store + ?Sized),
        mut found: Found,
    ) -> Result<Found, StoreError> {
        let Ok(Some(record)) = &mut found.record else {
            return Ok(found);
        };
        let Some(Name::Checksum(checksum)) = record.route.as_ref().map(|it| it.name.clone()) else {
            return Ok(found);
        };
        let known = self.0.lock().get(&checksum).cloned();
        let text = match known {
            Some(text) => text,
            None => look_up(store, checksum).await?,
        };
        self.0.lock().insert(checksum, text.clone());
        if let Some((route, text)) = Arc::make_mut(record).route.as_mut().zip(text) {
            route.name = Name::Text(text);
        }
        Ok(found)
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
