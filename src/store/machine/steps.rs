//! How version 2 of a record, the resumable one, holds its steps: in front of its scoped key.
//!
//! ```text
//! field = u32 *(u32 name u32 value) scoped-key    the count first; numbers are big-endian
//! ```

use std::borrow::Cow;

use bytes::{Buf, BufMut};

use super::row::{Row, Step};
use crate::store::ScopedKey;

/// The field that holds the scoped key, and the steps if the record is resumable.
pub(crate) fn pack<'a>(scoped_key: &'a [u8], steps: Option<&[Step<'_>]>) -> Cow<'a, [u8]> {
    let Some(steps) = steps else {
        return scoped_key.into();
    };
    let mut field = Vec::new();
    field.put_u32(steps.len() as u32);
    for part in steps.iter().flat_map(|step| [step.name, step.value]) {
        field.put_u32(part.len() as u32);
        field.put_slice(part);
    }
    field.put_slice(scoped_key);
    field.into()
}

/// Takes the steps out of the scoped key of a record of version 2.
pub(crate) fn unpack(row: &mut Row<'_>) -> Option<()> {
    let field = &mut row.record.as_mut()?.scoped_key;
    let count = field.try_get_u32().ok()?;
    let mut next = || {
        let length = field.try_get_u32().ok()?;
        field.split_off(..length as usize)
    };
    let steps = (0..count).map(|_| {
        Some(Step {
            name: next()?,
            value: next()?,
        })
    });
    row.steps = Some(steps.collect::<Option<_>>()?);
    // A count that is too low would hide steps. It leaves them in front of the key.
    ScopedKey::from_bytes(row.record?.scoped_key).ok().map(drop)
}
