//! Any respelling keeps the fingerprint, and any change of value alters it. Alphabets are small and
//! full of delimiters, so that a pair of values is often nearly the same.

use std::{collections::BTreeMap, fmt::Write};

use proptest::{
    collection::{btree_map, vec},
    prelude::*,
    sample::{Index, select},
    test_runner::{Config, RngSeed},
};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};

use super::*;

#[derive(Clone, Debug, PartialEq)]
enum Json {
    Literal(&'static str),
    Text(String),
    Array(Vec<Json>),
    Object(BTreeMap<String, Json>),
}

fn text() -> impl Strategy<Value = String> {
    let long = "x".repeat(400);
    let pieces = [
        "a", "12345678", "\"", "\\", ",", ":", "\n", "\0", "é", "😀", &long,
    ];
    vec(select(pieces.map(String::from).to_vec()), 0..3).prop_map(|pieces| pieces.concat())
}

fn json() -> impl Strategy<Value = Json> {
    let literals = &["null", "true", "false", "0", "-0", "1", "1.0", "1e+2"];
    let leaf = prop_oneof![
        select(literals).prop_map(Json::Literal),
        text().prop_map(Json::Text)
    ];
    leaf.prop_recursive(4, 40, 6, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..6).prop_map(Json::Array),
            btree_map(text(), inner, 0..6).prop_map(Json::Object),
        ]
    })
}

impl Json {
    fn spell(&self, rng: &mut StdRng) -> String {
        let bare = match self {
            Self::Literal(text) => (*text).to_owned(),
            Self::Text(text) => format!(
                "\"{}\"",
                text.chars().map(|it| escape(it, rng)).collect::<String>()
            ),
            Self::Array(items) => {
                let items: Vec<_> = items.iter().map(|item| item.spell(rng)).collect();
                format!("[{}]", items.join(","))
            }
            Self::Object(members) => {
                let mut members: Vec<_> = members
                    .iter()
                    .map(|(name, value)| {
                        Self::Text(name.clone()).spell(rng) + ":" + &value.spell(rng)
                    })
                    .collect();
                members.shuffle(rng);
                format!("{{{}}}", members.join(","))
            }
        };
        let mut space = || ["", "", " ", "\r\n\t"][rng.random_range(0..4)];
        format!("{}{bare}{}", space(), space())
    }

    /// Replaces the value that `path` leads to.
    fn replace(&mut self, path: &[Index], new: Self) {
        let children: Vec<_> = match self {
            Self::Array(items) => items.iter_mut().collect(),
            Self::Object(members) => members.values_mut().collect(),
            _ => Vec::new(),
        };
        let chosen = path.first().filter(|_| !children.is_empty());
        match chosen
            .map(|it| it.index(children.len()))
            .and_then(|it| children.into_iter().nth(it))
        {
            Some(child) => child.replace(&path[1..], new),
            None => *self = new,
        }
    }
}

fn escape(character: char, rng: &mut StdRng) -> String {
    if rng.random_ratio(1, 4) {
        let mut units = [0; 2];
        let units = character.encode_utf16(&mut units).iter();
        units.map(|unit| format!("\\u{unit:04X}")).collect()
    } else {
        let quoted = serde_json::to_string(&character).unwrap();
        quoted[1..quoted.len() - 1].to_owned()
    }
}

/// Each name's values, in order.
type Form = BTreeMap<Vec<u8>, Vec<Vec<u8>>>;

fn form() -> impl Strategy<Value = Form> {
    let bytes = || vec(select(b"a &=+%\xfe\xff".to_vec()), 0..3);
    btree_map(bytes(), vec(bytes(), 1..3), 0..4)
}

fn spell_form(form: &Form, rng: &mut StdRng) -> String {
    let mut names: Vec<_> = (form.iter())
        .flat_map(|(name, values)| values.iter().map(move |_| name))
        .collect();
    names.shuffle(rng);
    let mut rest = form.clone();
    let mut spelled = String::new();
    for name in names {
        let value = rest.get_mut(name).unwrap().remove(0);
        for (bytes, end) in [(name, '='), (&value, '&')] {
            for byte in bytes {
                match (byte, rng.random_range(0..3)) {
                    (b'a', 0) => spelled.push('a'),
                    (b' ', 0) => spelled.push('+'),
                    (_, 1) => write!(spelled, "%{byte:02x}").unwrap(),
                    _ => write!(spelled, "%{byte:02X}").unwrap(),
                }
            }
            spelled.push(end);
        }
    }
    spelled.pop();
    spelled
}

/// Each part's name, file name, media type and content.
type Parts = Vec<[&'static str; 4]>;

fn parts() -> impl Strategy<Value = Parts> {
    let part = [
        select(&["a", "b"]),
        select(&["", "; filename=\"\"", "; filename=\"a\""]),
        select(&["", "\r\nContent-Type: a/b", "\r\nContent-Type: a/c"]),
        select(&["", "a", "\r\n", "\r\n\r\n", "\r\n--", "--"]),
    ];
    vec(part, 0..4)
}

fn post_parts(parts: &Parts, rng: &mut StdRng) -> Fingerprints {
    let boundary = rng.random::<u64>();
    let mut body = String::new();
    for [name, file, media_type, content] in parts {
        let head = format!("Content-Disposition: form-data; name=\"{name}\"{file}{media_type}");
        write!(body, "--{boundary}\r\n{head}\r\n\r\n{content}\r\n").unwrap();
    }
    let media_type = format!("multipart/form-data; boundary={boundary}");
    post(&media_type, format!("{body}--{boundary}--\r\n"))
}

proptest! {
    #![proptest_config(Config { cases: 500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn json_matches_exactly_when_its_value_does(
        value in json(), path in vec(any::<Index>(), 0..5), new in json(), seed: u64,
    ) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let first = post(JSON, value.spell(rng));
        prop_assert_eq!(post(JSON, value.spell(rng)), first);

        let mut other = value.clone();
        other.replace(&path, new);
        prop_assert_eq!(post(JSON, other.spell(rng)) == first, other == value);
    }

    #[test]
    fn a_form_or_query_matches_exactly_when_its_fields_do(form in form(), edit in form(), seed: u64) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut other = form.clone();
        other.extend(edit.into_iter().take(1));
        let as_query = |it| fingerprint(&FingerprintRules::new(), &format!("POST /?{it}"), &[], b"");
        for send in [as_query, |it: String| post(FORM, it)] {
            let first = send(spell_form(&form, rng));
            prop_assert_eq!(send(spell_form(&form, rng)), first);
            prop_assert_eq!(send(spell_form(&other, rng)) == first, other == form);
        }
    }

    #[test]
    fn multipart_matches_exactly_when_its_parts_do(
        parts in parts(), donor in parts(), place: Index, seed: u64,
    ) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let first = post_parts(&parts, rng);
        prop_assert_eq!(post_parts(&parts, rng), first);

        let mut edited = parts.clone();
        if let Some((part, new)) = edited.iter_mut().zip(&donor).next_back() {
            part[place.index(4)] = new[place.index(4)];
        }
        let reversed = parts.iter().rev().copied().collect();
        for other in [edited, reversed, donor] {
            prop_assert_eq!(post_parts(&other, rng) == first, other == parts);
        }
    }
}
