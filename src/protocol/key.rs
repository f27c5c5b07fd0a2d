//! The syntax of a key: bare, or a quoted RFC 9651 string.

use std::borrow::Cow;

const MAX_LENGTH: usize = 255;

/// Why a key was refused, in words for the client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum InvalidKey {
    #[error("is empty")]
    Empty,
    #[error("is longer than {MAX_LENGTH} characters")]
    TooLong,
    #[error("has a character that is not printable ASCII")]
    NotPrintable,
    #[error("starts with a double quote but is not one well-formed quoted string")]
    BadlyQuoted,
    #[error("was sent twice with different values")]
    Conflicting,
    #[error(
        "looks like two different keys joined by a comma; if it is one, put it in double quotes"
    )]
    Joined,
    #[error("must be a JSON string or an integer in plain digits")]
    WrongJsonType,
    #[error("cannot be read from a compressed body")]
    CompressedBody,
    #[error("cannot be read from a malformed multipart body")]
    MalformedMultipart,
    #[error("cannot be read from a body that is not valid JSON")]
    MalformedJson,
}

/// The key that `raw` spells.
pub(crate) fn parse(raw: &[u8]) -> Result<Cow<'_, str>, InvalidKey> {
    let raw = trim(raw);
    // With no early exit, the compiler checks many bytes at once.
    if raw
        .iter()
        .fold(false, |odd, byte| odd | !matches!(byte, b' '..=b'~'))
    {
        return Err(InvalidKey::NotPrintable);
    }
    let text = str::from_utf8(raw).map_err(|_| InvalidKey::NotPrintable)?;
    let key = if text.starts_with('"') {
        Cow::Owned(unquote(text).ok_or(InvalidKey::BadlyQuoted)?)
    } else {
        Cow::Borrowed(text)
    };
    match key.len() {
        0 => Err(InvalidKey::Empty),
        1..=MAX_LENGTH => Ok(key),
        _ => Err(InvalidKey::TooLong),
    }
}

/// The one key that every value spells, if there are any values.
pub(crate) fn parse_all<'a>(
    values: impl IntoIterator<Item = impl Into<Cow<'a, [u8]>>>,
) -> Result<Option<Cow<'a, str>>, InvalidKey> {
    let mut values = values.into_iter().map(Into::into);
    let key = match values.next() {
        None => return Ok(None),
        Some(Cow::Borrowed(raw)) => parse(raw)?,
        Some(Cow::Owned(raw)) => Cow::Owned(parse(&raw)?.into_owned()),
    };
    for other in values {
        if parse(&other)? != key {
            return Err(InvalidKey::Conflicting);
        }
    }
    Ok(Some(key))
}

/// Strips the white space that HTTP allows around a field value, and no other.
pub(super) fn trim(mut raw: &[u8]) -> &[u8] {
    while let [b' ' | b'\t', rest @ ..] | [rest @ .., b' ' | b'\t'] = raw {
        raw = rest;
    }
    raw
}

/// The key that `raw` spells, as a quoted string.
#[cfg(feature = "client")]
pub(crate) fn quote(raw: &str) -> Option<String> {
    let key = parse(raw.as_bytes()).ok()?;
    let string = sfv::StringRef::from_str(&key).ok()?;
    Some(sfv::ItemSerializer::new().bare_item(string).finish())
}

fn unquote(quoted: &str) -> Option<String> {
    let item: sfv::Item = sfv::Parser::new(quoted).parse().ok()?;
    let key = item.bare_item.as_string()?;
    // Ignoring parameters would merge keys that the client may mean to differ.
    item.params.is_empty().then(|| key.as_str().to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bare_and_quoted_spell_the_same_key() {
        for (raw, key) in [
            ("abc", "abc"),
            ("\"abc\"", "abc"),
            (" \t\"abc\"\t ", "abc"),
            ("Ab:c/d+e= f", "Ab:c/d+e= f"),
            (r#"a"b\c"#, r#"a"b\c"#),
            (r#""a\"b\\c""#, r#"a"b\c"#),
            ("\" a \"", " a "),
        ] {
            assert_eq!(parse(raw.as_bytes()).as_deref(), Ok(key), "{raw}");
        }
    }

    #[test]
    fn a_malformed_key_is_refused_with_its_cause() {
        for (raw, cause) in [
            (&b""[..], InvalidKey::Empty),
            (b" \t", InvalidKey::Empty),
            (b"\"\"", InvalidKey::Empty),
            (b"a\tb", InvalidKey::NotPrintable),
            (b"a\n", InvalidKey::NotPrintable),
            (b"a\x7f", InvalidKey::NotPrintable),
            (b"caf\xc3\xa9", InvalidKey::NotPrintable),
            (b"\"a", InvalidKey::BadlyQuoted),
            (b"\"a\"b", InvalidKey::BadlyQuoted),
            (b"\"a\";v=1", InvalidKey::BadlyQuoted),
            (b"\"a\", \"b\"", InvalidKey::BadlyQuoted),
            (b"\"a\\n\"", InvalidKey::BadlyQuoted),
        ] {
            assert_eq!(parse(raw), Err(cause), "{}", raw.escape_ascii());
        }
    }

    #[test]
    fn the_length_limit_applies_to_the_unquoted_key() {
        let quoted = |length| format!("\"{}\"", "\\\\".repeat(length));
        assert_eq!(parse(quoted(255).as_bytes()).unwrap(), "\\".repeat(255));
        assert_eq!(parse(quoted(256).as_bytes()), Err(InvalidKey::TooLong));
        assert_eq!(parse(&[b'k'; 255]).unwrap().len(), 255);
        assert_eq!(parse(&[b'k'; 256]), Err(InvalidKey::TooLong));
    }

    #[test]
    fn repeats_must_spell_one_key() {
        let all = |values: &[&'static str]| parse_all(values.iter().map(|it| it.as_bytes()));
        assert_eq!(all(&[]), Ok(None));
        assert_eq!(all(&["a", "\"a\""]), Ok(Some("a".into())));
        assert_eq!(all(&["a", "a", "A"]), Err(InvalidKey::Conflicting));
        assert_eq!(all(&["a", ""]), Err(InvalidKey::Empty));
    }
}
