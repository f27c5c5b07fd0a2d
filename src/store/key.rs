use std::{
    fmt,
    hash::{Hash, Hasher},
};

use bytes::Bytes;
use sha2::{Digest, Sha256};

use super::StoreError;

/// Whose key it is: what a request's scope resolved to.
#[derive(Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Caller<'a> {
    /// Everyone.
    Global,
    /// The client at this address, as `IpAddr::to_canonical` displays it.
    Ip(&'a str),
    /// The user with this id.
    User(&'a str),
    /// Nobody: the key is a [job's](crate::job), and so never a request's.
    Job,
}

impl<'a> Caller<'a> {
    /// `global`, `ip`, `user` or `job`.
    #[must_use]
    pub fn kind(self) -> &'static str {
        match self {
            Self::Global => "global",
            Self::Ip(_) => "ip",
            Self::User(_) => "user",
            Self::Job => "job",
        }
    }

    /// The address or the user's id; empty for the other scopes.
    #[must_use]
    pub fn value(self) -> &'a str {
        match self {
            Self::Global | Self::Job => "",
            Self::Ip(value) | Self::User(value) => value,
        }
    }

    fn from_fields(kind: &str, value: &'a str) -> Option<Self> {
        [Self::Global, Self::Ip(value), Self::User(value), Self::Job]
            .into_iter()
            .find(|caller| caller.kind() == kind && caller.value() == value)
    }
}

impl fmt::Debug for Caller<'_> {
    // The value is left out: an application may have put a credential there.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.kind())
    }
}

/// A client's key together with its namespace and scope.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ScopedKey {
    /// Namespace, scope kind, scope value and key, each as `<length in bytes>:<text>`.
    encoded: Bytes,
}

impl ScopedKey {
    /// The key `key` of `caller` in `namespace`.
    #[must_use]
    pub fn new(namespace: &str, caller: Caller<'_>, key: &str) -> Self {
        let fields = [namespace, caller.kind(), caller.value(), key];
        let mut encoded = String::with_capacity(fields.iter().map(|field| field.len() + 4).sum());
        for field in fields {
            encoded.push_str(itoa::Buffer::new().format(field.len()));
            encoded.push(':');
            encoded.push_str(field);
        }
        let encoded = encoded.into();
        Self { encoded }
    }

    /// Reads what [`as_bytes`](Self::as_bytes) gave.
    ///
    /// # Errors
    ///
    /// If the bytes are damaged.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, StoreError> {
        str::from_utf8(bytes)
            .ok()
            .and_then(split)
            .map(|(namespace, caller, key)| Self::new(namespace, caller, key))
            .filter(|key| key.as_bytes() == bytes)
            .ok_or_else(|| StoreError::unreadable("the record's key is damaged"))
    }

    /// The stored form: UTF-8 that may hold any character, NUL included.
    #[must_use]
    pub fn as_bytes(&self) -> &[u8] {
        &self.encoded
    }

    pub(crate) fn to_bytes(&self) -> Bytes {
        self.encoded.clone()
    }

    /// The layer's namespace.
    #[must_use]
    pub fn namespace(&self) -> &str {
        self.fields().0
    }

    /// Whose key it is.
    #[must_use]
    pub fn caller(&self) -> Caller<'_> {
        self.fields().1
    }

    /// The key as the client sent it, unquoted.
    #[must_use]
    pub fn key(&self) -> &str {
        self.fields().2
    }

    /// The SHA-256 of the stored form. This derivation never changes.
    #[must_use]
    pub fn storage_key(&self) -> StorageKey {
        StorageKey(Sha256::digest(self.as_bytes()).into())
    }

    fn fields(&self) -> (&str, Caller<'_>, &str) {
        // Only `new` writes the encoding, so it always splits.
        let fields = str::from_utf8(&self.encoded).ok().and_then(split);
        fields.unwrap_or(("", Caller::Global, ""))
    }
}

fn split(mut rest: &str) -> Option<(&str, Caller<'_>, &str)> {
    let mut next = || {
        let (length, tail) = rest.split_at_checked(rest.bytes().position(|byte| byte == b':')?)?;
        let (field, tail) = tail.get(1..)?.split_at_checked(length.parse().ok()?)?;
        rest = tail;
        Some(field)
    };
    Some((next()?, Caller::from_fields(next()?, next()?)?, next()?))
}

impl fmt::Debug for ScopedKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ScopedKey")
            .field("namespace", &self.namespace())
            .field("scope", &self.caller())
            .field("key", &self.key())
            .finish_non_exhaustive()
    }
}

/// Where a record is stored: the hash of its [`ScopedKey`]. It displays as 64 hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct StorageKey([u8; 32]);

impl Hash for StorageKey {
    /// It is a digest already, so half of it will do.
    fn hash<H: Hasher>(&self, state: &mut H) {
        let (_, half) = self.0.split_at(16);
        state.write_u128(half.try_into().map_or(0, u128::from_ne_bytes));
    }
}

impl StorageKey {
    /// A storage key from its stored form.
    #[must_use]
    pub const fn from_bytes(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }

    /// The stored form.
    #[must_use]
    pub const fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }

    /// Reads the displayed form.
    #[must_use]
    pub fn from_hex(digits: &str) -> Option<Self> {
        hex::FromHex::from_hex(digits).ok().map(Self)
    }

    /// Providers have been sent these, so neither this derivation nor the next ever changes. `digest` is
    /// the request's, which formats 1 and 2 left out.
    pub(crate) fn downstream_key(&self, digest: Option<&[u8; 16]>) -> String {
        as_uuid(&digest.map_or(self.0, |digest| {
            Sha256::digest([b"downstream", &self.0[..], digest].concat()).into()
        }))
    }

    pub(crate) fn step_key(&self, digest: &[u8; 16], name: &str) -> String {
        self.named_key(b"step", digest, name)
    }

    pub(crate) fn undo_key(&self, digest: &[u8; 16], name: &str) -> String {
        self.named_key(b"undo", digest, name)
    }

    fn named_key(&self, label: &[u8], digest: &[u8; 16], name: &str) -> String {
        let hash = Sha256::digest([label, &self.0[..], digest, name.as_bytes()].concat());
        as_uuid(&hash.into())
    }
}

fn as_uuid(hash: &[u8; 32]) -> String {
    let first_half = std::array::from_fn(|index| hash[index]);
    uuid::Builder::from_custom_bytes(first_half)
        .into_uuid()
        .to_string()
}

impl fmt::Display for StorageKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for StorageKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "StorageKey({self})")
    }
}
