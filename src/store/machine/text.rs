//! A text in a row that has no record.
//!
//! It is padded with zeros and kept as the row's settled owners, so every version takes the row for
//! a released key: it lists nothing, and deletes it when it expires.

use super::row::{Micros, Row};
use crate::store::Owner;

pub(super) fn write<'a>(mut row: Row<'a>, text: &str, expires_at: Micros) -> Row<'a> {
    // Two texts under one key leave none, rather than one that is wrong for some records.
    let is_contested = !row.settled.is_empty() && read(&row).as_deref() != Some(text);
    let mut bytes = if is_contested {
        vec![0]
    } else {
        text.as_bytes().to_vec()
    };
    bytes.resize(bytes.len().next_multiple_of(size_of::<Owner>()), 0);
    row.settled = Owner::list(&bytes).unwrap_or_default();
    row.expires_at = row.expires_at.max(expires_at);
    row
}

pub(super) fn read(row: &Row<'_>) -> Option<String> {
    let bytes = row.settled.iter().flat_map(Owner::as_bytes).copied();
    let text = String::from_utf8(bytes.take_while(|byte| *byte != 0).collect());
    text.ok().filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_is_read_back_until_another_is_written_under_its_key() {
        let row = write(Row::default(), "POST /a/route/of/some/length", 7);
        assert_eq!(read(&row).unwrap(), "POST /a/route/of/some/length");
        let row = write(write(row, "POST /another", 5), "POST /another", 5);
        assert_eq!((read(&row), row.expires_at), (None, 7));
    }
}
