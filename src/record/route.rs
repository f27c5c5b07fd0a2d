//! Where a request went.

use std::{net::Ipv4Addr, num::NonZeroU16};

use bytes::Bytes;

/// In bytes. A path can be as long as its client likes.
const LONGEST: usize = 200;

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Route {
    pub(super) name: Name,
    /// 16 bits of a CRC-32 of the method and the very path.
    pub(super) target: Option<NonZeroU16>,
    pub(super) host: Option<Host>,
}

/// The tags are fields of a record's head.
#[derive(Clone, PartialEq, Eq, prost::Oneof)]
pub(super) enum Name {
    /// Such as `POST /orders/{id}`.
    #[prost(bytes = "bytes", tag = "4")]
    Pattern(Bytes),
    /// Such as `POST /orders/7`. The text of a record of format 1 or 2 may be either, and counts as this.
    #[prost(bytes = "bytes", tag = "19")]
    Path(Bytes),
    /// What is left of a path that must not be kept, such as `POST`.
    #[prost(bytes = "bytes", tag = "20")]
    Method(Bytes),
    /// The CRC-32 of the text, which is all that a record of format 1 or 2 itself has.
    #[prost(fixed32, tag = "18")]
    Checksum(u32),
}

/// The CRC-32 of a host's name, in lower case and without a final dot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Host(pub(super) u32);

impl Host {
    /// `None` for an address or `localhost`, which any service may be reached at.
    pub(crate) fn named_by(authority: &str) -> Option<Self> {
        let (name, port) = authority.split_once(':').unwrap_or((authority, ""));
        let name = name.strip_suffix('.').unwrap_or(name);
        let is_address = port.contains(':') || name.parse::<Ipv4Addr>().is_ok();
        if is_address || name.is_empty() || name.eq_ignore_ascii_case("localhost") {
            return None;
        }
        Some(Self(crc32fast::hash(name.to_ascii_lowercase().as_bytes())))
    }
}

impl Route {
    /// `pattern` is the route that `path` matched, if that is known.
    pub(crate) fn new(method: &str, pattern: Option<&str>, path: &str, host: Option<Host>) -> Self {
        let mut text = [method, " ", pattern.unwrap_or(path)].concat();
        if text.len() > LONGEST {
            text.truncate(text.floor_char_boundary(LONGEST - '…'.len_utf8()));
            text.push('…');
        }
        let mut target = crc32fast::Hasher::new();
        target.update(method.as_bytes());
        target.update(path.as_bytes());
        Self {
            name: match pattern {
                Some(_) => Name::Pattern(text.into()),
                None => Name::Path(text.into()),
            },
            target: NonZeroU16::new(target.finalize() as u16),
            host,
        }
    }

    pub(crate) fn text(&self) -> Option<String> {
        Some(String::from_utf8_lossy(self.name.text()?).into_owned())
    }

    /// The text without a path, which may hold a secret and has any number of values.
    pub(crate) fn text_without_path(&self) -> Option<String> {
        self.clone().without_path()?.text()
    }

    /// Whether the two requests had the same method and path, if the routes can tell. It errs once
    /// in 65,536 times.
    pub(crate) fn has_same_target(&self, other: &Self) -> Option<bool> {
        if let Some((own, others)) = self.target.zip(other.target) {
            return Some(own == others);
        }
        let differs = match self.name {
            Name::Method(_) => self.name.method() != other.name.method(),
            _ => self.name.checksum() != other.name.checksum(),
        };
        differs.then_some(false)
    }

    /// For an encrypted record. A path can hold a secret, and a short one could be guessed from a
    /// checksum.
    pub(super) fn without_path(self) -> Option<Self> {
        let name = match self.name {
            Name::Pattern(_) => self.name,
            _ => Name::Method(Bytes::copy_from_slice(self.name.method()?)),
        };
        Some(Self {
            name,
            target: None,
            host: self.host,
        })
    }

    pub(super) fn erased(self) -> Option<Self> {
        Self { host: None, ..self }.without_path()
    }

    /// The same, at `host` if it names none.
    pub(super) fn or_at(self, host: Option<Host>) -> Self {
        let host = self.host.or(host);
        Self { host, ..self }
    }
}

impl Name {
    fn text(&self) -> Option<&Bytes> {
        match self {
            Self::Pattern(text) | Self::Path(text) | Self::Method(text) => Some(text),
            Self::Checksum(_) => None,
        }
    }

    fn method(&self) -> Option<&[u8]> {
        self.text()?.split(|byte| *byte == b' ').next()
    }

    fn checksum(&self) -> u32 {
        match self {
            Self::Pattern(text) | Self::Path(text) | Self::Method(text) => crc32fast::hash(text),
            Self::Checksum(checksum) => *checksum,
        }
    }
}
