use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fmt::Debug,
};

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use serde::Deserialize;
use serde_json::{Value, json};

use super::*;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Unit;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Wrapped(Option<()>);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Variants {
    Plain,
    One(Option<()>),
    Two((), Option<Unit>),
    Named { left: Option<Option<u8>> },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind")]
enum Tagged {
    Paid { receipt: Option<()>, cents: u64 },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Untagged {
    Small(u8),
    Large(u64),
}

#[track_caller]
fn assert_is_kept<T: Serialize + DeserializeOwned + PartialEq + Debug>(value: T) {
    let (stored, read) = keep(&value, Vec::new()).expect("it can be kept");
    assert_eq!((&read, decode(&stored).as_ref()), (&value, Some(&value)));
    assert_eq!(json(&stored.into()), serde_json::to_vec(&value).unwrap());
}

#[test]
fn a_some_around_what_json_makes_null_is_kept_wherever_it_stands() {
    assert_is_kept(Some(()));
    assert_is_kept([None, Some(None), Some(Some(())), None]);
    assert_is_kept(((), Some(Unit), Some(Value::Null), Unit, Some(7)));
    assert_is_kept([None, Some(Wrapped(None)), Some(Wrapped(Some(())))]);
    assert_is_kept(Ok::<_, String>(Some(())));
    assert_is_kept(BTreeMap::from([(1, None), (2, Some(()))]));
    assert_is_kept((json!({ "a": [null, 1.5, "\0"] }), Some(()), u128::MAX));
    let (receipt, cents) = (Some(()), 5);
    assert_is_kept(Tagged::Paid { receipt, cents });
    assert_is_kept([
        Variants::Plain,
        Variants::One(Some(())),
        Variants::Two((), Some(Unit)),
        Variants::Named { left: Some(None) },
        Variants::Named { left: None },
    ]);
}

#[test]
fn every_finite_float_is_kept() {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
    assert_is_kept([
        245.44444444444446,
        f64::MAX,
        f64::MIN_POSITIVE,
        -0.0,
        5e-324,
    ]);
    for _ in 0..2000 {
        let floats = (f64::from_bits(rng.random()), f32::from_bits(rng.random()));
        if floats.0.is_finite() && floats.1.is_finite() {
            assert_is_kept(floats);
            assert_is_kept((floats, Some(())));
        }
    }
}

#[test]
fn a_collection_is_kept_in_whatever_order_it_iterates() {
    assert_is_kept(HashSet::<u8>::from_iter(0..50));
    let pairs = (0..50).map(|n| (n, (n % 3 == 0).then_some(())));
    assert_is_kept(HashMap::<u8, _>::from_iter(pairs));
}

#[test]
fn a_value_that_would_come_back_as_another_is_refused() {
    assert!(keep(&Some(f64::NAN), Vec::new()).is_none());
    assert!(keep(&[f32::INFINITY], Vec::new()).is_none());
    assert!(keep(&HashMap::from([((1, 2), 3)]), Vec::new()).is_none());
    assert!(keep(&Untagged::Large(5), Vec::new()).is_none());
    assert_is_kept(Untagged::Small(5));
}

#[test]
fn a_field_that_a_deploy_removed_shifts_no_other() {
    #[derive(Serialize, Deserialize)]
    struct Before {
        gone: [Option<()>; 2],
        none: Option<()>,
        some: Option<()>,
    }
    #[derive(Deserialize)]
    struct After {
        none: Option<()>,
        some: Option<()>,
    }
    let (gone, none, some) = ([Some(()), None], None, Some(()));
    let (stored, _) = keep(&Before { gone, none, some }, Vec::new()).unwrap();
    let read: After = decode(&stored).unwrap();
    assert_eq!((read.none, read.some), (none, some));
}

#[test]
fn the_stored_bytes_never_change() {
    let (stored, _) = keep(&(None::<u8>, Some(()), ()), Vec::new()).unwrap();
    assert_eq!(stored, b"[null,null,null]\0\0\x01");
}
