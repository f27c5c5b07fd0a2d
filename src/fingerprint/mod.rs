//! Decides whether two requests are the same, and reads the bodies that a key can be in.
//!
//! The encoding is a stored format, laid out in `docs/formats.md`: any change to it needs a new
//! version. Wherever parsers could disagree about a request, every byte counts.

mod encoder;
pub(crate) mod form;
mod json;
mod media_type;
pub(crate) mod multipart;
pub(crate) mod path;
mod pointer;
mod rules;
#[cfg(test)]
mod tests;

pub(crate) use media_type::{Format, is_compressed};
pub(crate) use pointer::Pointer;
pub use rules::FingerprintRules;
pub(crate) use rules::is_quick_to_parse;
