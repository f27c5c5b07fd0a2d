//! Prints text that clients chose, without letting it control the terminal.

use std::{
    fmt::Display,
    io::{self, ErrorKind, Write},
    mem,
    ops::ControlFlow,
};

use comfy_table::{Table, presets::NOTHING};
use serde::Serialize;
use tower::BoxError;

#[derive(Clone, Copy)]
pub(crate) enum Format {
    Text,
    Json,
}

/// Prints a command's result, as `value` in JSON or as what `text` makes.
pub(crate) fn print(
    format: Format,
    value: &impl Serialize,
    text: impl FnOnce() -> String,
) -> Result<(), BoxError> {
    let output = match format {
        Format::Text => text(),
        Format::Json => json(value)?,
    };
    Ok(write(&output).map(drop)?)
}

/// Prints text that is escaped already. It breaks once a reader such as `head` has all that it wants.
pub(crate) fn write(text: &str) -> io::Result<ControlFlow<()>> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(ControlFlow::Break(())),
        result => result.map(ControlFlow::Continue),
    }
}

/// Prints a line for the operator, apart from the result.
pub(crate) fn note(message: impl Display) {
    // There is nowhere to report that this failed.
    let _ = writeln!(io::stderr(), "{}", escape(&message.to_string()));
}

/// Aligns the cells in columns, and escapes each.
pub(crate) fn columns<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    // The last cell can be very long, and the table would pad every line to it, or wrap it. So it
    // takes the place of this mark afterwards. No escaped text holds the mark.
    const MARK: &str = "\u{1}";

    let (mut table, mut last_cells) = (Table::new(), Vec::new());
    table.load_style(NOTHING);
    for row in rows {
        let mut cells = row.map(|cell| escape(&cell));
        last_cells.push(mem::replace(&mut cells[N - 1], MARK.into()));
        table.add_row(cells);
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    let aligned = table.trim_fmt();
    let lines = aligned.split(MARK).zip(&last_cells);
    String::from_iter(lines.flat_map(|(start, last)| [start, last])) + "\n"
}

/// Spells out every character that is not printable, line breaks included.
pub(crate) fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if is_printable(character) {
            escaped.push(character);
        } else {
            escaped.extend(character.escape_debug());
        }
    }
    escaped
}

/// The text of `bytes`, with `\xNN` for each byte that is not UTF-8.
pub(crate) fn decode(bytes: &[u8]) -> String {
    (bytes.utf8_chunks())
        .map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii()))
        .collect()
}

/// serde_json leaves DEL, the C1 controls and the marks that reorder text unescaped.
pub(crate) fn json(value: &impl Serialize) -> serde_json::Result<String> {
    let mut escaped = String::new();
    for character in serde_json::to_string_pretty(value)?.chars() {
        if character == '\n' || is_printable(character) {
            escaped.push(character);
        } else {
            let mut units = [0; 2];
            let units = character.encode_utf16(&mut units).iter();
            escaped.extend(units.map(|unit| format!("\\u{unit:04x}")));
        }
    }
    Ok(escaped + "\n")
}

fn is_printable(character: char) -> bool {
    matches!(character, ' '..='~') || character.escape_debug().len() == 1
}
