//! The result of a step or a job as it is stored. It comes back equal, or not at all.
//!
//! ```text
//! value = json
//!       | json 0 somes      a byte for each `null`, in order: how many `Some` were around it
//! ```
//!
//! JSON alone writes `Some(())` and `Some(None)` as it does `None`.

mod nulls;
mod shape;

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use self::shape::Shape;

/// No JSON text has this byte.
const SEPARATOR: u8 = 0;

/// Appends `value` to `out`, if it reads back the same. It also gives the value as it was read.
pub(crate) fn keep<T: Serialize + DeserializeOwned>(
    value: &T,
    out: Vec<u8>,
) -> Option<(Vec<u8>, T)> {
    let (shape, start) = (Shape::of(value)?, out.len());
    let out = write(value, &shape, out)?;
    let read = decode(&out[start..])?;
    (Shape::of(&read)?.digest == shape.digest).then_some((out, read))
}

/// Appends a value that is not of the type that will read it.
pub(crate) fn encode(value: &(impl Serialize + ?Sized), out: Vec<u8>) -> Option<Vec<u8>> {
    write(value, &Shape::of(value)?, out)
}

fn write(value: &(impl Serialize + ?Sized), shape: &Shape, mut out: Vec<u8>) -> Option<Vec<u8>> {
    serde_json::to_writer(&mut out, value).ok()?;
    if let Some(last) = shape.somes.iter().rposition(|somes| *somes > 0) {
        out.push(SEPARATOR);
        out.extend_from_slice(&shape.somes[..=last]);
    }
    Some(out)
}

/// The parser's own error is left out, since it quotes the value.
pub(crate) fn decode<T: DeserializeOwned>(stored: &[u8]) -> Option<T> {
    let Some(end) = memchr::memchr(SEPARATOR, stored) else {
        return serde_json::from_slice(stored).ok();
    };
    let mut json = serde_json::Deserializer::from_slice(&stored[..end]);
    let value = nulls::deserialize(&mut json, &stored[end + 1..]).ok()?;
    json.end().ok().map(|()| value)
}

/// What an operator is shown.
pub(crate) fn json(stored: &Bytes) -> Bytes {
    stored.slice(..memchr::memchr(SEPARATOR, stored).unwrap_or(stored.len()))
}

#[cfg(test)]
mod tests;
