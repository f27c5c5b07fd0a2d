//! Keeps a response from a retry that asks for another form of it, as `Vary` keeps it from a cache.
//!
//! The digest is stored, so neither its input nor the list of headers that do not count ever changes.

use http::{
    HeaderMap, HeaderName,
    header::{ACCEPT_ENCODING, AsHeaderName, CONTENT_ENCODING, VARY},
};
use sha2::{Digest, Sha256};

/// A response's header that names its encodings, and a request's that names those it can read.
static ENCODINGS: [(HeaderName, HeaderName); 2] = [
    (CONTENT_ENCODING, ACCEPT_ENCODING),
    (
        HeaderName::from_static("grpc-encoding"),
        HeaderName::from_static("grpc-accept-encoding"),
    ),
];

/// What the first request asked for, as far as its response depends on that.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Variant {
    /// Of the headers that `Vary` names. It is zeros if none of them counts.
    pub(super) digest: [u8; 16],
    /// The response is encoded, in a way that the request accepted. A handler that ignores what its
    /// client accepts must still be replayed to that client.
    pub(super) was_encoding_accepted: bool,
}

impl Variant {
    /// `None` if the response suits every retry.
    pub(super) fn of(request: &HeaderMap, response: &HeaderMap) -> Option<Self> {
        let digest = digest(request, response);
        let was_encoding_accepted = can_read(request, response) == Some(true);
        (digest.is_some() || was_encoding_accepted).then(|| Self {
            digest: digest.unwrap_or_default(),
            was_encoding_accepted,
        })
    }

    /// Why `response` is not for `retry`, in words for its client.
    pub(super) fn mismatch(&self, retry: &HeaderMap, response: &HeaderMap) -> Option<&'static str> {
        if digest(retry, response).unwrap_or_default() != self.digest {
            return Some(
                "A header that the response varies by, such as Accept, differs from the first request's.",
            );
        }
        (self.was_encoding_accepted && can_read(retry, response) == Some(false)).then_some(
            "The first request's response has an encoding that this one does not accept.",
        )
    }
}

fn digest(request: &HeaderMap, response: &HeaderMap) -> Option<[u8; 16]> {
    let names = items(response, VARY).filter_map(|name| str::from_utf8(name).ok());
    let mut names = names
        .map(str::to_ascii_lowercase)
        .filter(|name| counts(name))
        .peekable();
    names.peek()?;
    let mut hasher = Sha256::new();
    for name in names {
        // No value holds a line end. Lines that a proxy has joined, and spaces, make no difference.
        for item in items(request, &name) {
            parameters(item).for_each(|parameter| hasher.update([parameter, b";"].concat()));
            hasher.update(b"\r");
        }
        hasher.update(b"\n");
    }
    hasher.finalize().first_chunk().copied()
}

fn counts(name: &str) -> bool {
    // A retry may come with a renewed credential, and the scope says whose it is.
    let is_credential = matches!(
        name,
        "authorization" | "proxy-authorization" | "cookie" | "x-api-key"
    );
    let is_for_cors = name == "origin" || name.starts_with("access-control-request-");
    let is_compared_by_meaning = matches!(
        name,
        "host" | "content-type" | "content-length" | "idempotency-key"
    ) || ENCODINGS.iter().any(|(_, accepted)| accepted == name);
    !(name == "*" || is_credential || is_for_cors || is_compared_by_meaning)
}

/// `None` if the response is not encoded. A client that names no encoding seldom reads any.
fn can_read(request: &HeaderMap, response: &HeaderMap) -> Option<bool> {
    let each = ENCODINGS.iter().flat_map(|(used, accepted)| {
        let encodings = items(response, used).filter(|it| !it.eq_ignore_ascii_case(b"identity"));
        encodings.map(move |encoding| {
            let weight = |name| is_wanted(items(request, accepted), name);
            weight(encoding).or_else(|| weight(b"*")).unwrap_or(false)
        })
    });
    each.reduce(|all, this| all && this)
}

/// `None` if the list does not have `name`, and `false` if it has it with `q=0`.
fn is_wanted<'a>(list: impl Iterator<Item = &'a [u8]>, name: &[u8]) -> Option<bool> {
    let is_zero_weight = |parameter: &[u8]| match parameter {
        [b'q' | b'Q', b'=', weight @ ..] => weight.iter().all(|digit| b"0.".contains(digit)),
        _ => false,
    };
    list.map(parameters).find_map(|mut item| {
        (item.next()?.eq_ignore_ascii_case(name)).then(|| !item.any(is_zero_weight))
    })
}

fn items(headers: &HeaderMap, name: impl AsHeaderName) -> impl Iterator<Item = &[u8]> {
    (headers.get_all(name).into_iter())
        .flat_map(|line| line.as_bytes().split(|byte| *byte == b','))
        .map(<[u8]>::trim_ascii)
        .filter(|item| !item.is_empty())
}

fn parameters(item: &[u8]) -> impl Iterator<Item = &[u8]> {
    item.split(|byte| *byte == b';').map(<[u8]>::trim_ascii)
}
