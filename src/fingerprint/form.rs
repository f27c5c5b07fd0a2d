//! Queries and `application/x-www-form-urlencoded` bodies.

use std::{borrow::Cow, ops::Range};

use super::{encoder::Encoder, pointer::skip_byte_order_mark};

/// The value of each field called `name`, in order.
pub(crate) fn values<'a>(form: &'a [u8], name: &str) -> impl Iterator<Item = Cow<'a, [u8]>> {
    fields(form)
        .filter(move |(other, _)| *decode(other) == *name.as_bytes())
        .map(|(_, value)| decode(value.unwrap_or_default()))
}

/// The form without what an editor or a shell adds around the field `name`: a byte order mark if that
/// comes first, and line ends if it comes last. Around any other field they change what a handler reads.
pub(crate) fn trimmed_around<'a>(mut form: &'a [u8], name: &str) -> &'a [u8] {
    let is_named = |field: Option<&[u8]>| field.is_some_and(|it| values(it, name).next().is_some());
    let is_separator = |byte: &u8| *byte == b'&';
    if is_named(skip_byte_order_mark(form).split(is_separator).next()) {
        form = skip_byte_order_mark(form);
    }
    if matches!(form, [.., b'\r' | b'\n']) && is_named(form.rsplit(is_separator).next()) {
        while let [rest @ .., b'\r' | b'\n'] = form {
            form = rest;
        }
    }
    form
}

pub(super) fn encode(form: &[u8], encoder: &mut Encoder) {
    if form.is_empty() {
        return encoder.count(0);
    }
    let field = |(place, (name, value))| Field {
        name: decode(name),
        place,
        value,
    };
    let mut fields: Vec<_> = fields(form).enumerate().map(field).collect();
    // A stable sort, since the order of one name's repeats counts.
    fields.sort_by(|a, b| a.name.cmp(&b.name));
    for array in arrays(&fields) {
        let array = &mut fields[array];
        if !array.is_sorted_by_key(|field| field.place) && encoder.departs_from_first_version() {
            array.sort_unstable_by_key(|field| field.place);
        }
    }
    encoder.count(fields.len());
    for Field { name, value, .. } in fields {
        encoder.field(&name);
        // Some parsers read `a` as a flag and `a=` as empty text.
        encoder.list(value.map(decode).as_slice());
    }
}

struct Field<'a> {
    name: Cow<'a, [u8]>,
    place: usize,
    value: Option<&'a [u8]>,
}

/// Where the fields of each array are, among fields that are sorted by name. Rails and PHP give `a[]`
/// the next index of `a`, so the order of all that starts with `a[` counts.
fn arrays(sorted: &[Field<'_>]) -> Vec<Range<usize>> {
    let mut arrays: Vec<Range<usize>> = Vec::new();
    for (index, Field { name, .. }) in sorted.iter().enumerate() {
        let Some(open) = name.windows(2).position(|pair| pair == b"[]") else {
            continue;
        };
        let prefix = &name[..=open];
        let is_in_array = |field: &Field<'_>| field.name.starts_with(prefix);
        let start = sorted[..index].partition_point(|field| !is_in_array(field));
        let end = index + sorted[index..].partition_point(is_in_array);
        // Two arrays are apart, or one is in the other.
        while arrays
            .pop_if(|last| start <= last.start && last.end <= end)
            .is_some()
        {}
        if arrays.last().is_none_or(|last| last.end < end) {
            arrays.push(start..end);
        }
    }
    arrays
}

fn fields(form: &[u8]) -> impl Iterator<Item = (&[u8], Option<&[u8]>)> {
    form.split(|&byte| byte == b'&')
        .filter(|field| !field.is_empty())
        .map(|field| match field.iter().position(|&byte| byte == b'=') {
            Some(equals) => (&field[..equals], Some(&field[equals + 1..])),
            None => (field, None),
        })
}

/// Decodes to bytes: as text, `%FE` and `%FF` would both become the replacement character.
fn decode(text: &[u8]) -> Cow<'_, [u8]> {
    if !text.contains(&b'+') {
        return percent_encoding::percent_decode(text).into();
    }
    let mut decoded = Vec::with_capacity(text.len() + 1);
    for word in text.split(|&byte| byte == b'+') {
        decoded.extend(percent_encoding::percent_decode(word));
        decoded.push(b' ');
    }
    decoded.pop();
    Cow::Owned(decoded)
}
