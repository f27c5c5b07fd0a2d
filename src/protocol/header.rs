//! A key in a header, whose repeated lines any hop may have joined with commas.

use std::{borrow::Cow, ops::Range};

use http::{HeaderMap, HeaderName};

use super::key::{self, InvalidKey, trim};

/// Room for 15 copies of the longest bare key. It bounds the search for repeats.
const LONGEST_LINE: usize = 4 << 10;

/// The one key that every line of the header spells, if there are any lines.
pub(crate) fn find_key<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> Result<Option<Cow<'a, str>>, InvalidKey> {
    let mut found = None;
    for line in headers.get_all(name) {
        let key = key::parse(without_repeats(line.as_bytes())?)?;
        if found.as_ref().is_some_and(|first| *first != key) {
            return Err(InvalidKey::Conflicting);
        }
        found = Some(key);
    }
    Ok(found)
}

/// The first copy in a line that holds one key several times. A bare key may have commas of its
/// own, so a copy may be several items long.
fn without_repeats(line: &[u8]) -> Result<&[u8], InvalidKey> {
    if !line.contains(&b',') {
        return Ok(line);
    }
    if line.len() > LONGEST_LINE {
        return Err(InvalidKey::TooLong);
    }
    let items = items(line);
    let same = |(a, b): (&Range<usize>, &Range<usize>)| {
        let [a, b] = [a, b].map(|item| trim(&line[item.clone()]));
        a == b || key::parse(a).is_ok_and(|a| key::parse(b) == Ok(a))
    };
    let repeats_after = |length: &usize| {
        items.len().is_multiple_of(*length) && items.iter().zip(&items[*length..]).all(same)
    };
    let length = (1..items.len()).find(repeats_after).unwrap_or(items.len());
    // A comma and a space is how hops join lines, so these are more likely two keys than one.
    let follows_space = |item: &Range<usize>| matches!(line.get(item.start), Some(b' ' | b'\t'));
    if items[1..length].iter().any(follows_space) {
        return Err(InvalidKey::Joined);
    }
    Ok(&line[..items[length - 1].end])
}

/// Splits at each comma that is not inside a quoted string.
fn items(line: &[u8]) -> Vec<Range<usize>> {
    let (mut items, mut start) = (Vec::new(), 0);
    let (mut is_blank, mut is_quoted, mut is_escaped) = (true, false, false);
    for (at, byte) in line.iter().enumerate() {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' if is_quoted => is_escaped = true,
            b'"' => is_quoted = is_blank,
            b',' if !is_quoted => {
                items.push(start..at);
                (start, is_blank) = (at + 1, true);
                continue;
            }
            _ => {}
        }
        is_blank &= matches!(byte, b' ' | b'\t');
    }
    items.push(start..line.len());
    items
}
