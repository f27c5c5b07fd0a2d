//! The application's encryption keys. No error repeats any of their text.

use std::{env, fs, path::Path};

use tower::BoxError;
use tower_idempotency::Keyring;

/// No flag takes the keys themselves, since `ps` would show them.
const VARIABLE: &str = "TOWER_IDEMPOTENCY_KEYRING";

/// The keys of the variable and of the file together.
pub(crate) fn read(file: Option<&Path>) -> Result<Option<Keyring>, BoxError> {
    let variable = env::var_os(VARIABLE).unwrap_or_default();
    let mut keys = parse(VARIABLE, &variable.to_string_lossy())?;
    if let Some(path) = file {
        let bytes =
            fs::read(path).map_err(|error| format!("cannot read --keyring-file: {error}"))?;
        keys.extend(parse("--keyring-file", &String::from_utf8_lossy(&bytes))?);
    }
    let mut keys = keys.into_iter();
    let first = keys.next().map(Keyring::decrypt_only);
    Ok(first.map(|keyring| keys.fold(keyring, Keyring::or_decrypt_with)))
}

fn parse(source: &str, text: &str) -> Result<Vec<[u8; 32]>, String> {
    let words = text.split(|it: char| it.is_whitespace() || matches!(it, ',' | '\u{feff}'));
    let key = |(word, number): (&str, u32)| {
        hex::FromHex::from_hex(word)
            .map_err(|_| format!("key {number} of {source} is not 64 hexadecimal digits"))
    };
    (words.filter(|word| !word.is_empty()).zip(1..).map(key)).collect()
}
