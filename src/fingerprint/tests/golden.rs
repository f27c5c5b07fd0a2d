//! Stored records depend on these values, so they never change. They were computed from the
//! encoding in `docs/formats.md` by a separate program.

use http::HeaderName;

use super::*;
use crate::store::{Caller, ScopedKey};

const DOCUMENT: &str = r##"{"b": [1.50, -0, 1E3, true, null], "ab": "\u00e9\n\"\\\/", "a b": {"z": {}, "y": []}, "a": 0, "\"": 1, "#": 2}"##;
const UPLOAD: &str = "--b\r\nX-Note: 1\r\nContent-Type: Text/Plain; charset=UTF-8\r\n\
    Content-Disposition: form-data; name=\"f\"; filename=a.txt\r\n\r\nhello\r\n--b--";

#[track_caller]
fn pin(fingerprints: Fingerprints, expected: &str) {
    assert_eq!(hex::encode(fingerprints.first.as_bytes()), expected);
    assert_eq!(
        hex::encode(fingerprints.current.as_bytes()),
        format!("02{}", &expected[2..])
    );
}

#[test]
fn fingerprints_that_both_versions_share_never_change() {
    let plain = FingerprintRules::new();
    let versioned = FingerprintRules::new().header(HeaderName::from_static("v"));
    let partial = FingerprintRules::new()
        .ignore_json_member("/ab")
        .ignore_json_member("/b/1");
    let compressed = [("content-type", JSON), ("content-encoding", "gzip")];
    let around_object_of =
        |bytes: usize| format!(r#"{{"b":{{"a":"{}"}},"a":1}}"#, "x".repeat(bytes - 8));

    pin(
        fingerprint(&plain, "PUT /a%20b?z=1&a=%FF+x&z&a=", &[], b""),
        "01377c8f017899409357bb81005260e44d1f9ef1c2baed5e763845414c217df108",
    );
    pin(
        post(JSON, DOCUMENT),
        "012448ec8c60916aa65dbdd3a8e81d0661666aef03ebbdb599bd547088b20be15b",
    );
    pin(
        post(JSON, around_object_of(1024)),
        "016e6cb9362c527147cba10c73e41210ea389fcbb49a06bf02cabb39721e615cff",
    );
    pin(
        post(JSON, around_object_of(1025)),
        "0125d88c0ff06981edc8725cb7405a75a02139d5e60626bf5c6fbb7b8bfb098ea2",
    );
    pin(
        post(JSON, r#"{"a":1,"a":2}"#),
        "01e49e2a2e81cc05428116ca588c9163fd16dee8108c50d2046cd952dc22726f74",
    );
    pin(
        post(FORM, "b=2&a=%31&b=1"),
        "017a3003fa00ea3fb20e384866edffc663c709b1f2c0a6d6989a45ee54b5eb2522",
    );
    pin(
        post(MULTIPART, format!("before\r\n{UPLOAD}\r\nafter")),
        "01d73f6323eb7cb6c6a59373210d4ccdcb22ab173ac1f2a990ea836d3b123137f2",
    );
    pin(
        post(MULTIPART, "--b"),
        "01b6b27b968b143dafb4a90d56b161aba60ea2d1e62b2669fe1421cfeaa3568e84",
    );
    pin(
        post("Text/CSV; Header=\"Yes\"; charset=Latin1", [0xff; 20_000]),
        "0163f2cb6b3b019789335fdbf13f0ac9ccb5247e30f32c7c459d4df036ad6da18f",
    );
    pin(
        post("text/csv; oops", "a"),
        "018d403d995138bd78c289644873497557cad84a003184c5bc00d9d4f45acc01f5",
    );
    pin(
        fingerprint(&plain, "POST /", &compressed, b"{}"),
        "017aa6d3ba30b350514876868914d47cb2be0031cbd109f5327581a4cc1571dee4",
    );
    pin(
        fingerprint(&versioned, "POST /", &[("v", "2"), ("v", "1")], b""),
        "01c23cd7f2c5bc169d5ea2f687abd62ac8efdc25a8e60c69bf57c2e256a1ffdd74",
    );
    pin(
        post_with(&partial, JSON, DOCUMENT),
        "01dd0e73ade47c0417bbab699497d3557149485958de05cd33e0c03c018833ec3e",
    );
    pin(
        post_with(&FingerprintRules::new().ignore_body(), JSON, DOCUMENT),
        "0133f83a51710b4826b60faf5ef0d6cafdb2f48e60ca54a09cacf1e8419d48012d",
    );
}

#[test]
fn fingerprints_in_which_the_versions_differ_never_change() {
    let target = "POST /a%3ab%7E?i[][id]=1&i[][n]=2&i[][id]=3";
    let both = fingerprint(&FingerprintRules::new(), target, &[], b"");
    assert_eq!(
        [both.first, both.current].map(|it| hex::encode(it.as_bytes())),
        [
            "01d2bd8071179fe6f7e0c9c61c27f6e219ce6e1719ec771ad8ee651655d2ac8507",
            "0202126ada93fc985d11c7c85e7eaf98829d87478f668196ab75b9a452d179a8ca"
        ]
    );
}

#[test]
fn storage_keys_never_change() {
    let stored_at = |namespace, caller, key| {
        ScopedKey::new(namespace, caller, key)
            .storage_key()
            .to_string()
    };
    assert_eq!(
        stored_at("", Caller::User("alice"), "abc"),
        "204a242168bb79a041e01315da8a3b90b4045e41ef3c081f601e374c789090a4"
    );
    assert_eq!(
        stored_at("", Caller::Global, "abc"),
        "996883fb1518d1c445517e7423df96d5a4b996e7fb9a88197e79740d3c868df9"
    );
    assert_eq!(
        stored_at("café", Caller::Ip("2001:db8::1"), "a:b c"),
        "fda9279995272d714063b30f2c711027453ec37eced76cfc575356d13539708d"
    );
}
