//! A path, whatever the style of its percent-encoding (RFC 3986, 6.2.2.1 and 6.2.2.2).
//!
//! Dot segments stay, since routers give them to the handler as they are.

use std::borrow::Cow;

pub(crate) fn normalized(path: &str) -> Cow<'_, str> {
    // Decoding around a stray `%` could make an escape that the client never sent.
    decode_unreserved(path).map_or(path.into(), Cow::Owned)
}

fn decode_unreserved(path: &str) -> Option<String> {
    let (start, escapes) = path.split_once('%')?;
    let mut normal = String::with_capacity(path.len());
    normal.push_str(start);
    for escape in escapes.split('%') {
        let (digits, rest) = escape.split_at_checked(2)?;
        let [byte]: [u8; 1] = hex::FromHex::from_hex(digits).ok()?;
        if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
            normal.push(byte.into());
        } else {
            normal.push('%');
            normal.extend(digits.chars().map(|digit| digit.to_ascii_uppercase()));
        }
        normal.push_str(rest);
    }
    Some(normal)
}
