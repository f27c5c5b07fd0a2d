//! `Content-Type`, and the `value; name=parameter` syntax that it shares with `Content-Disposition`.

use http::{
    HeaderMap,
    header::{CONTENT_ENCODING, CONTENT_TYPE},
};

use super::encoder::{Encoder, Tag};

const JSON: &[u8] = b"application/json";
const FORM: &[u8] = b"application/x-www-form-urlencoded";

/// A kind of body that we can look into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Json,
    Form,
    Multipart,
}

impl Format {
    /// What a handler would take the body for: it goes by the first `Content-Type`, and may not
    /// mind a malformed parameter.
    pub(crate) fn of(headers: &HeaderMap) -> Option<Self> {
        let value = headers.get(CONTENT_TYPE)?.as_bytes();
        Self::named(take_while(&mut value.trim_ascii(), is_essence))
    }

    fn named(essence: &[u8]) -> Option<Self> {
        let is =
            |part: Option<&[u8]>, name| part.is_some_and(|part| part.eq_ignore_ascii_case(name));
        if essence == JSON || is(Some(essence), JSON) {
            Some(Self::Json)
        } else if is(Some(essence), FORM) {
            Some(Self::Form)
        } else if is(essence.get(..10), b"multipart/") {
            Some(Self::Multipart)
        } else {
            is(essence.get(essence.len().saturating_sub(5)..), b"+json").then_some(Self::Json)
        }
    }
}

/// Whether the body has a content coding other than `identity`.
pub(crate) fn is_compressed(headers: &HeaderMap) -> bool {
    headers
        .get_all(CONTENT_ENCODING)
        .iter()
        .any(|coding| !coding.is_empty() && !coding.as_bytes().eq_ignore_ascii_case(b"identity"))
}

/// A well-formed media type, or a disposition.
pub(super) struct MediaType<'a> {
    essence: &'a [u8],
    /// Sorted by name, without `charset=utf-8`.
    parameters: Vec<Parameter<'a>>,
    boundary: Option<&'a [u8]>,
}

impl<'a> MediaType<'a> {
    /// The request's media type, with its multipart boundary set apart, if it has exactly one.
    pub(super) fn of(headers: &'a HeaderMap) -> Option<Self> {
        let mut values = headers.get_all(CONTENT_TYPE).iter();
        let (Some(value), None) = (values.next(), values.next()) else {
            return None;
        };
        let mut media_type = Self::parse(value.as_bytes())?;
        let boundary = media_type
            .parameters
            .iter()
            .position(|parameter| parameter.is(b"boundary") && !parameter.value.is_empty())
            .filter(|_| media_type.format() == Some(Format::Multipart));
        media_type.boundary = boundary.map(|index| media_type.parameters.remove(index).value);
        Some(media_type)
    }

    /// Gives `None` for a value that parsers read in different ways: one that is malformed, has
    /// a backslash or repeats a parameter.
    pub(super) fn parse(value: &'a [u8]) -> Option<Self> {
        let mut parsed = Self {
            essence: value,
            parameters: Vec::new(),
            boundary: None,
        };
        if value == JSON {
            return Some(parsed);
        }
        let (essence, parameters) = split(value);
        if essence.is_empty() || value.contains(&b'\\') {
            return None;
        }
        parsed.essence = essence;
        parsed.parameters = parameters.collect::<Option<_>>()?;
        let parameters = &mut parsed.parameters;
        parameters.sort_unstable_by(|a, b| lowercase(a.name).cmp(lowercase(b.name)));
        if parameters.windows(2).any(|pair| pair[0].is(pair[1].name)) {
            return None;
        }
        parameters.retain(|it| !(it.is(b"charset") && it.value.eq_ignore_ascii_case(b"utf-8")));
        Some(parsed)
    }

    pub(super) fn format(&self) -> Option<Format> {
        Format::named(self.essence)
    }

    pub(super) fn boundary(&self) -> Option<&'a [u8]> {
        self.boundary
    }

    pub(super) fn has_other_charset(&self) -> bool {
        self.parameters.iter().any(|it| it.is(b"charset"))
    }

    pub(super) fn encode(&self, encoder: &mut Encoder) {
        encoder.tag(Tag::ParsedValue);
        encoder.lowercase_field(self.essence);
        encoder.count(self.parameters.len());
        for parameter in &self.parameters {
            encoder.lowercase_field(parameter.name);
            if parameter.is(b"charset") {
                encoder.lowercase_field(parameter.value);
            } else {
                encoder.field(parameter.value);
            }
        }
    }
}

pub(super) struct Parameter<'a> {
    pub(super) name: &'a [u8],
    /// Without its quotes, but with any backslashes.
    pub(super) value: &'a [u8],
}

impl Parameter<'_> {
    pub(super) fn is(&self, name: &[u8]) -> bool {
        self.name.eq_ignore_ascii_case(name)
    }
}

/// What stands before the parameters, and each of them. A malformed one is `None`, and the last.
pub(super) fn split(value: &[u8]) -> (&[u8], impl Iterator<Item = Option<Parameter<'_>>>) {
    let mut rest = value.trim_ascii();
    let essence = take_while(&mut rest, is_essence);
    let parameters = std::iter::from_fn(move || {
        let gap = take_while(&mut rest, |byte| matches!(byte, b';' | b' ' | b'\t'));
        if rest.is_empty() {
            return None;
        }
        let parameter = take_parameter(&mut rest).filter(|_| gap.contains(&b';'));
        if parameter.is_none() {
            rest = &[];
        }
        Some(parameter)
    });
    (essence, parameters)
}

fn take_parameter<'a>(rest: &mut &'a [u8]) -> Option<Parameter<'a>> {
    let name = take_while(rest, is_token);
    *rest = rest.strip_prefix(b"=").filter(|_| !name.is_empty())?;
    let value = if let Some(quoted) = rest.strip_prefix(b"\"") {
        *rest = quoted;
        let mut escaped = false;
        let value = take_while(rest, |byte| {
            let inside = escaped || byte != b'"';
            escaped = !escaped && byte == b'\\';
            inside
        });
        *rest = rest.strip_prefix(b"\"")?;
        value
    } else {
        // Clients leave boundaries such as `----=_Part_1` unquoted.
        let value = take_while(rest, |byte| is_token(byte) || b"=/:?".contains(&byte));
        (!value.is_empty()).then_some(value)?
    };
    Some(Parameter { name, value })
}

fn take_while<'a>(rest: &mut &'a [u8], mut wanted: impl FnMut(u8) -> bool) -> &'a [u8] {
    let end = rest.iter().position(|&byte| !wanted(byte));
    let taken;
    (taken, *rest) = rest.split_at(end.unwrap_or(rest.len()));
    taken
}

pub(super) fn lowercase(name: &[u8]) -> impl Iterator<Item = u8> {
    name.iter().map(u8::to_ascii_lowercase)
}

fn is_essence(byte: u8) -> bool {
    byte == b'/' || is_token(byte)
}

fn is_token(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-+._!#$%&'*^`|~".contains(&byte)
}
