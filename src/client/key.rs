use std::{fmt, str::FromStr};

use http::{HeaderMap, HeaderName, HeaderValue};
use uuid::Builder;

use crate::{
    protocol::key::{self, InvalidKey},
    random,
};

/// An idempotency key, as it is spelled in the header.
///
/// A client that must survive its own restart makes the key first, saves it with the request, and
/// sends both again after the restart.
///
/// ```
/// use tower_idempotency::{IDEMPOTENCY_KEY, client::Key};
///
/// let saved = Key::generate().to_string();
///
/// let key: Key = saved.parse()?;
/// let request = http::Request::post("/payments").header(IDEMPOTENCY_KEY, &key).body(())?;
/// assert_eq!(request.headers()[IDEMPOTENCY_KEY], saved);
/// # Ok::<(), tower::BoxError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key(HeaderValue);

/// Why some text is not a [`Key`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the key {0}")]
pub struct ParseKeyError(InvalidKey);

impl Key {
    /// A new random key: a version 4 UUID.
    ///
    /// # Panics
    ///
    /// If the operating system supplies no randomness.
    #[must_use]
    pub fn generate() -> Self {
        let uuid = Builder::from_random_bytes(random::bytes())
            .into_uuid()
            .to_string();
        Self(uuid.try_into().expect("a UUID is printable ASCII"))
    }

    /// The key's text, which parses back to the same key.
    #[must_use]
    pub fn as_str(&self) -> &str {
        // Every constructor checks that the value is printable ASCII.
        self.0.to_str().unwrap_or_default()
    }

    /// The same key as an RFC 9651 string.
    pub(super) fn quoted(self) -> Self {
        let quoted = key::quote(self.as_str()).and_then(|text| text.try_into().ok());
        quoted.map_or(self, Self)
    }

    /// The key that the caller put in the header `name`, if any.
    pub(super) fn from_headers(
        headers: &HeaderMap,
        name: &HeaderName,
    ) -> Result<Option<Self>, ParseKeyError> {
        let values = headers.get_all(name).iter().map(HeaderValue::as_bytes);
        key::parse_all(values).map_err(ParseKeyError)?;
        Ok(headers.get(name).cloned().map(Self))
    }
}

impl FromStr for Key {
    type Err = ParseKeyError;

    /// Accepts 1 to 255 printable ASCII characters, bare or as a quoted string.
    fn from_str(text: &str) -> Result<Self, ParseKeyError> {
        key::parse(text.as_bytes()).map_err(ParseKeyError)?;
        HeaderValue::from_str(text.trim_ascii())
            .map(Self)
            .map_err(|_| ParseKeyError(InvalidKey::NotPrintable))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl From<Key> for HeaderValue {
    fn from(key: Key) -> Self {
        key.0
    }
}

impl From<&Key> for HeaderValue {
    fn from(key: &Key) -> Self {
        key.0.clone()
    }
}
