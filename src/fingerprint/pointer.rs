//! RFC 6901 pointers into a JSON body.

use std::fmt;

use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

/// A pointer to something inside a document.
#[derive(Clone, Debug)]
pub(crate) struct Pointer(Vec<String>);

impl Pointer {
    /// Panics if `text` is malformed, which is a mistake in the application's set-up.
    #[track_caller]
    pub(crate) fn new(text: &str) -> Self {
        assert!(
            text.starts_with('/'),
            "the JSON pointer {text:?} must start with a slash, as in \"/meta/id\""
        );
        assert!(
            text.split('~').skip(1).all(|it| it.starts_with(['0', '1'])),
            "the JSON pointer {text:?} must spell a tilde as ~0 and a slash in a name as ~1"
        );
        let steps = text.split('/').skip(1);
        Self(
            steps
                .map(|it| it.replace("~1", "/").replace("~0", "~"))
                .collect(),
        )
    }

    /// The text of each value here: several if members repeat. `None` if `body` is not JSON, yet
    /// a lenient parser, one that takes `NaN` or comments, might find a value here.
    ///
    /// A key that is missed means a second run, so this reads whatever serde_json can for a
    /// handler: any depth, damaged strings in other members, and bytes after the document.
    pub(crate) fn values<'a>(&self, body: &'a str) -> Option<Vec<&'a str>> {
        let mut found = Vec::new();
        let search = Search {
            steps: &self.0,
            found: &mut found,
        };
        let document = skip_byte_order_mark(body.as_bytes());
        let may_occur = |step: &String| step.parse::<usize>().is_ok() || body.contains(step);
        match search.deserialize(&mut serde_json::Deserializer::from_slice(document)) {
            Ok(()) => Some(found),
            // No parser accepts a document that is cut short.
            Err(error) if !error.is_eof() && self.0.iter().all(may_occur) => None,
            Err(_) => Some(Vec::new()),
        }
    }
}

impl fmt::Display for Pointer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut steps = (self.0.iter()).map(|step| step.replace('~', "~0").replace('/', "~1"));
        steps.try_for_each(|step| write!(f, "/{step}"))
    }
}

pub(super) fn skip_byte_order_mark(body: &[u8]) -> &[u8] {
    body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body)
}

fn is_index(step: &[u8], index: usize) -> bool {
    step == itoa::Buffer::new().format(index).as_bytes()
}

/// Pointers, merged so that a parser can follow all of them on its way down.
#[derive(Clone, Debug, Default)]
pub(super) struct PointerTree {
    /// Each step is spelled like a member's name in canonical JSON.
    branches: Vec<(String, PointerTree)>,
    is_target: bool,
}

impl PointerTree {
    pub(super) fn insert(&mut self, pointer: &Pointer) {
        let mut tree = self;
        for step in &pointer.0 {
            let step = step.replace('\\', "\\\\").replace('"', "\\\"");
            let known = tree.branches.iter().position(|(other, _)| *other == step);
            let index = known.unwrap_or_else(|| {
                tree.branches.push((step, Self::default()));
                tree.branches.len() - 1
            });
            tree = &mut tree.branches[index].1;
        }
        tree.is_target = true;
    }

    pub(super) fn is_target(&self) -> bool {
        self.is_target
    }

    pub(super) fn has_branches(&self) -> bool {
        !self.branches.is_empty()
    }

    pub(super) fn member(&self, name: &[u8]) -> Option<&Self> {
        self.branch(|step| step == name)
    }

    pub(super) fn element(&self, index: usize) -> Option<&Self> {
        self.branch(|step| is_index(step, index))
    }

    fn branch(&self, wanted: impl Fn(&[u8]) -> bool) -> Option<&Self> {
        let (_, tree) = self.branches.iter().find(|it| wanted(it.0.as_bytes()))?;
        Some(tree)
    }
}

/// Collects what `steps` lead to. `serde_json::Value` would drop repeats and round long integers.
struct Search<'s, 'de> {
    steps: &'s [String],
    found: &'s mut Vec<&'de str>,
}

impl<'de> Search<'_, 'de> {
    fn deeper(&mut self) -> Search<'_, 'de> {
        Search {
            steps: &self.steps[1..],
            found: self.found,
        }
    }
}

impl<'de> DeserializeSeed<'de> for Search<'_, 'de> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        if self.steps.is_empty() {
            let value: &RawValue = de::Deserialize::deserialize(parser)?;
            self.found.push(value.get());
            Ok(())
        } else {
            parser.deserialize_any(self)
        }
    }
}

/// A pointer finds nothing inside a scalar.
macro_rules! skip {
    ($($visit:ident($($scalar:ty)?)),*) => {
        $(fn $visit<E>(self $(, _: $scalar)?) -> Result<(), E> {
            Ok(())
        })*
    };
}

impl<'de> Visitor<'de> for Search<'_, 'de> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any JSON value")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> Result<(), A::Error> {
        while let Some(name) = members.next_key::<String>()? {
            if name == self.steps[0] {
                members.next_value_seed(self.deeper())?;
            } else {
                members.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut elements: A) -> Result<(), A::Error> {
        for index in 0.. {
            let more = if is_index(self.steps[0].as_bytes(), index) {
                elements.next_element_seed(self.deeper())?.is_some()
            } else {
                elements.next_element::<IgnoredAny>()?.is_some()
            };
            if !more {
                break;
            }
        }
        Ok(())
    }

    skip! { visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str) }
}
