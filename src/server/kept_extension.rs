//! Extensions that are stored as JSON under a name.

use std::{
    any::type_name,
    fmt::{self, Write},
};

use http::Extensions;
use serde::{Serialize, de::DeserializeOwned};

/// serde's errors are left out, since they may quote the value.
type Json = Result<Vec<u8>, ()>;

#[derive(Clone, Debug)]
pub(super) struct KeptExtension {
    pub(super) name: String,
    pub(super) type_name: &'static str,
    /// `None` if there is none.
    pub(super) save: fn(&Extensions) -> Option<Json>,
    pub(super) restore: fn(&[u8], &mut Extensions) -> Result<(), ()>,
}

impl KeptExtension {
    #[track_caller]
    pub(super) fn new<T: Serialize + DeserializeOwned + Clone + Send + Sync + 'static>(
        name: &str,
    ) -> Self {
        assert!(
            (1..=255).contains(&name.len()),
            "an extension's name has 1 to 255 bytes"
        );
        Self {
            name: name.to_owned(),
            type_name: type_name::<T>(),
            save: |extensions| Some(serde_json::to_vec(extensions.get::<T>()?).map_err(drop)),
            restore: |json, extensions| {
                extensions.insert(serde_json::from_slice::<T>(json).map_err(drop)?);
                Ok(())
            },
        }
    }
}

/// Shows `see` the name of each extension's type, which is all that tells of a type that this crate
/// cannot spell.
pub(super) fn for_each_type_name(extensions: &Extensions, see: impl FnMut(&str)) {
    struct Names<F>(F);

    impl<F: FnMut(&str)> Write for Names<F> {
        fn write_str(&mut self, piece: &str) -> fmt::Result {
            if !matches!(piece, "{" | ", " | "}") {
                self.0(piece);
            }
            Ok(())
        }
    }

    let _ = write!(Names(see), "{extensions:?}");
}
