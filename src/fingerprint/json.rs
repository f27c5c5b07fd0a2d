//! Canonical JSON in one pass: no white space, members sorted, escapes resolved, numbers untouched.
//!
//! `serde_json::Value` would round numbers, drop duplicate members, and change with the Cargo
//! features of other crates. Most of a document is canonical already, so the parser only moves over
//! it, and copies a whole run when it meets something that has to change.

use std::{cmp::Ordering, ops::Range};

use sha2::{Digest, Sha256};

use super::pointer::{PointerTree, skip_byte_order_mark};

const MAX_DEPTH: usize = 128;

/// A longer object is replaced by its digest, so that sorting its ancestors does not move it again.
const MAX_INLINE_OBJECT: usize = 1024;

/// Appends the canonical form to `out`. Gives `None`, with `out` half written, if `body` is
/// invalid, too deep or has duplicate members.
pub(super) fn canonicalize(body: &[u8], ignored: &PointerTree, out: &mut Vec<u8>) -> Option<()> {
    let mut input = skip_byte_order_mark(body);
    while let [rest @ .., b' ' | b'\t' | b'\n' | b'\r'] = input {
        input = rest;
    }
    if !input.is_ascii() && str::from_utf8(input).is_err() {
        return None;
    }
    out.reserve(input.len());
    let mut parser = Parser {
        input,
        copied: 0,
        out,
        members: Vec::with_capacity(16),
    };
    let end = parser.value(0, 0, ignored.has_branches().then_some(ignored))?;
    parser.copy_to(end);
    (end == input.len()).then_some(())
}

/// Where a member is in the output, from the opening quote of its name to the end of its value.
struct Member {
    /// The first eight bytes of the name, which settle most comparisons.
    prefix: u64,
    start: usize,
    name_end: usize,
    end: usize,
}

impl Member {
    fn name(&self) -> Range<usize> {
        self.start + 1..self.name_end
    }

    fn compare(&self, other: &Self, out: &[u8]) -> Ordering {
        (self.prefix.cmp(&other.prefix)).then_with(|| out[self.name()].cmp(&out[other.name()]))
    }
}

/// Each method takes the position in `input` to start at, and gives the position after its work.
struct Parser<'a> {
    input: &'a [u8],
    /// The input before this position has been copied to `out`, or dropped.
    copied: usize,
    out: &'a mut Vec<u8>,
    /// The members of the objects that are open, outermost first.
    members: Vec<Member>,
}

impl Parser<'_> {
    #[inline(always)]
    fn value(&mut self, at: usize, depth: usize, ignored: Option<&PointerTree>) -> Option<usize> {
        let (at, first) = self.token(at)?;
        let literal = |text: &[u8]| self.input[at..].starts_with(text).then(|| at + text.len());
        match first {
            b'"' => self.string(at + 1),
            b'{' if depth < MAX_DEPTH => self.object(at + 1, depth + 1, ignored),
            b'[' if depth < MAX_DEPTH => self.array(at + 1, depth + 1, ignored),
            b't' => literal(b"true"),
            b'f' => literal(b"false"),
            b'n' => literal(b"null"),
            _ => number_end(self.input, at),
        }
    }

    fn array(&mut self, at: usize, depth: usize, ignored: Option<&PointerTree>) -> Option<usize> {
        let (mut at, mut next) = self.token(at)?;
        if next == b']' {
            return Some(at + 1);
        }
        for index in 0.. {
            let ignored = ignored.and_then(|tree| tree.element(index));
            let start = self.offset(at);
            at = self.value(at, depth, ignored)?;
            if ignored.is_some_and(PointerTree::is_target) {
                // A placeholder, so that no other element can take this one's place.
                self.copy_to(at);
                self.out.truncate(start);
                self.out.push(b'_');
            }
            (at, next) = self.token(at)?;
            match next {
                b',' => at += 1,
                b']' => break,
                _ => return None,
            }
        }
        Some(at + 1)
    }

    fn object(&mut self, at: usize, depth: usize, ignored: Option<&PointerTree>) -> Option<usize> {
        let opening = self.offset(at) - 1;
        let first_member = self.members.len();
        let (mut at, mut next) = self.token(at)?;
        if next == b'}' {
            return Some(at + 1);
        }
        loop {
            let start = self.offset(at);
            at = self.string((next == b'"').then_some(at + 1)?)?;
            let name_end = self.offset(at) - 1;
            let ignored = ignored.and_then(|tree| {
                self.copy_to(at);
                tree.member(&self.out[start + 1..name_end])
            });
            let (colon, b':') = self.token(at)? else {
                return None;
            };
            at = self.value(colon + 1, depth, ignored)?;
            self.members.push(Member {
                prefix: 0,
                start,
                name_end,
                end: self.offset(at),
            });
            (at, next) = self.token(at)?;
            match next {
                b',' => (at, next) = self.token(at + 1)?,
                b'}' => break,
                _ => return None,
            }
        }
        self.copy_to(at + 1);
        arrange(
            self.out,
            opening,
            &mut self.members[first_member..],
            ignored,
        )?;
        self.members.truncate(first_member);
        Some(at + 1)
    }

    #[inline(always)]
    fn string(&mut self, mut at: usize) -> Option<usize> {
        loop {
            at = plain_text_end(self.input, at);
            match self.input.get(at)? {
                b'"' => return Some(at + 1),
                b'\\' => at = self.escape(at)?,
                _ => return None,
            }
        }
    }

    fn escape(&mut self, at: usize) -> Option<usize> {
        let (character, length) = unescape(&self.input[at..])?;
        self.copy_to(at);
        if matches!(character, '"' | '\\') {
            self.out.push(b'\\');
        }
        self.out.extend(character.encode_utf8(&mut [0; 4]).bytes());
        self.copied = at + length;
        Some(self.copied)
    }

    /// Drops white space, and gives the position and value of the byte after it.
    #[inline(always)]
    fn token(&mut self, at: usize) -> Option<(usize, u8)> {
        match *self.input.get(at)? {
            byte @ b'!'.. => Some((at, byte)),
            _ => self.drop_white_space(at),
        }
    }

    fn drop_white_space(&mut self, mut at: usize) -> Option<(usize, u8)> {
        self.copy_to(at);
        while matches!(self.input.get(at)?, b' ' | b'\t' | b'\n' | b'\r') {
            at += 1;
        }
        self.copied = at;
        Some((at, self.input[at]))
    }

    /// Where in the output the input at `at` will be.
    fn offset(&self, at: usize) -> usize {
        self.out.len() + at - self.copied
    }

    fn copy_to(&mut self, at: usize) {
        self.out.extend_from_slice(&self.input[self.copied..at]);
        self.copied = at;
    }
}

/// Makes the object that runs from `opening` to the end of `out` canonical. Its values already are.
fn arrange(
    out: &mut Vec<u8>,
    opening: usize,
    members: &mut [Member],
    ignored: Option<&PointerTree>,
) -> Option<()> {
    for member in members.iter_mut() {
        member.prefix = prefix(&out[member.name().start..], member.name().len());
    }
    let ascending = |members: &[Member]| members.is_sorted_by(|a, b| a.compare(b, out).is_lt());
    if ignored.is_some() || !ascending(members) {
        members.sort_unstable_by(|a, b| a.compare(b, out));
        ascending(members).then_some(())?;

        let unsorted_end = out.len();
        for member in members {
            let rule = ignored.and_then(|tree| tree.member(&out[member.name()]));
            if !rule.is_some_and(PointerTree::is_target) {
                out.extend_from_within(member.start..member.end);
                out.push(b',');
            }
        }
        out.truncate(unsorted_end.max(out.len() - 1));
        out.drain(opening + 1..unsorted_end);
        out.push(b'}');
    }
    if out.len() - opening > MAX_INLINE_OBJECT {
        let digest = Sha256::digest(&out[opening..]);
        out.truncate(opening);
        out.push(b'#');
        out.extend_from_slice(&digest);
    }
    Some(())
}

/// The first `length` bytes of `text`, cut or padded to eight, as a number that sorts as they do.
fn prefix(text: &[u8], length: usize) -> u64 {
    let word = text
        .first_chunk()
        .copied()
        .unwrap_or_else(|| std::array::from_fn(|index| text.get(index).copied().unwrap_or(0)));
    let beyond = u64::MAX.unbounded_shr(8 * length.min(8) as u32);
    u64::from_be_bytes(word) & !beyond
}

/// The position of the first quote, backslash or control character, sought eight bytes at a time.
#[inline(always)]
fn plain_text_end(input: &[u8], mut at: usize) -> usize {
    const ONES: u64 = u64::MAX / 0xff;
    // Sets the top bit of the first byte under `limit`, and of no byte before it.
    let under = |word: u64, limit: u64| word.wrapping_sub(ONES * limit) & !word & (ONES << 7);
    while let Some(&chunk) = input.get(at..).and_then(<[u8]>::first_chunk) {
        let word = u64::from_le_bytes(chunk);
        let equal = |byte: u8| under(word ^ (ONES * u64::from(byte)), 1);
        let found = equal(b'"') | equal(b'\\') | under(word, 0x20);
        if found != 0 {
            return at + found.trailing_zeros() as usize / 8;
        }
        at += 8;
    }
    while !matches!(input.get(at), None | Some(b'"' | b'\\' | ..0x20)) {
        at += 1;
    }
    at
}

/// The character that the escape at the start of `text` stands for, and the escape's length.
/// A lone surrogate stands for none.
fn unescape(text: &[u8]) -> Option<(char, usize)> {
    let unit = |at: usize| {
        let mut unit = [0; 2];
        hex::decode_to_slice(text.get(at..at + 6)?.strip_prefix(b"\\u")?, &mut unit).ok()?;
        Some(u16::from_be_bytes(unit))
    };
    let character = match *text.get(1)? {
        byte @ (b'"' | b'\\' | b'/') => char::from(byte),
        b'b' => '\x08',
        b'f' => '\x0c',
        b'n' => '\n',
        b'r' => '\r',
        b't' => '\t',
        _ => {
            let character = char::decode_utf16([0, 6].into_iter().map_while(unit)).next()?;
            return character.ok().map(|it| (it, 6 * it.len_utf16()));
        }
    };
    Some((character, 2))
}

#[inline(always)]
fn number_end(input: &[u8], mut at: usize) -> Option<usize> {
    let digits_end = |start: usize| {
        let mut end = start;
        while input.get(end).is_some_and(u8::is_ascii_digit) {
            end += 1;
        }
        (end > start).then_some(end)
    };
    at += usize::from(input.get(at) == Some(&b'-'));
    at = match input.get(at)? {
        b'0' => at + 1,
        _ => digits_end(at)?,
    };
    if input.get(at) == Some(&b'.') {
        at = digits_end(at + 1)?;
    }
    if matches!(input.get(at), Some(b'e' | b'E')) {
        let signed = matches!(input.get(at + 1), Some(b'+' | b'-'));
        at = digits_end(at + 1 + usize::from(signed))?;
    }
    Some(at)
}
