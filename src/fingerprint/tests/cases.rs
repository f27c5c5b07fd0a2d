use std::{collections::HashMap, fmt::Debug};

use http::HeaderName;

use super::*;

/// The spellings in one group must all match, and no two groups may.
#[track_caller]
fn assert_groups<T: Debug>(groups: &[&[T]], fingerprint: impl Fn(&T) -> Fingerprints) {
    let fingerprint = |it| -> Fingerprint { fingerprint(it).current };
    let mut seen = HashMap::new();
    for group in groups {
        let first = fingerprint(&group[0]);
        for other in *group {
            assert_eq!(fingerprint(other), first, "{other:?} and {:?}", group[0]);
        }
        if let Some(other) = seen.insert(first, &group[0]) {
            panic!("{other:?} matches {:?}", group[0]);
        }
    }
}

#[test]
fn method_path_and_query_count_but_not_the_host_or_the_querys_spelling() {
    let groups: &[&[&str]] = &[
        &["POST /a", "POST /a?", "POST http://example.com/a"],
        &["PUT /a"],
        &["POST /a/"],
        &["POST /A"],
        &["POST /a?x=1&y=a+b", "POST /a?y=%61%20b&&%78=1&"],
        &["POST /a?x=1&y=a%2Bb", "POST /a?x=1&y=a%2bb"],
        &["POST /a?x=1%26y=a+b"],
        &["POST /a?x=1&x=2"],
        &["POST /a?x=2&x=1"],
        &["POST /a?x"],
        &["POST /a?x="],
        &["POST /a?x%3D"],
        &["POST /a?x=%FF"],
        &["POST /a?x=%FE"],
        &["POST /a%3Ab%7E", "POST /a%3ab~", "POST /%61%3Ab%7e"],
        &["POST /a:b~"],
        &["POST /a%2Fb", "POST /a%2fb"],
        &["POST /a/b"],
        &["POST /a/../b"],
        &["POST /b"],
        &["POST /%3A"],
        &["POST /%%33A"],
        &["POST /%253A"],
        &["POST /%3"],
        &[
            "POST /a?i[][id]=1&i[][n]=2&i[][id]=3&z",
            "POST /a?i%5B%5D[id]=1&z&i[][n]=2&i[][id]=3",
        ],
        &["POST /a?i[][id]=1&i[][id]=3&i[][n]=2&z"],
        &["POST /a?i[]=a&i[0]=b"],
        &["POST /a?i[0]=b&i[]=a"],
        &["POST /a?i[1]=a&i[0]=b", "POST /a?i[0]=b&i[1]=a"],
        &[
            "POST /a?u[t][]=1&u[n]=x&v[]=2",
            "POST /a?v[]=2&u[n]=x&u[t][]=1",
        ],
        &["POST /a?u[0][]=1&u[]=2&u[0][]=3"],
        &["POST /a?u[0][]=1&u[0][]=3&u[]=2"],
    ];
    assert_groups(groups, |it| {
        fingerprint(&FingerprintRules::new(), it, &[], b"")
    });
}

#[test]
fn media_types_match_by_meaning_unless_parsers_disagree() {
    let groups: &[&[&str]] = &[
        &[JSON, "Application/JSON", "application/json;"],
        &["a/b", "a/b;charset=UTF-8", "a/b ;\tCharset=\"utf-8\""],
        &["a/b; charset=latin1", "a/b; charset=LATIN1"],
        &["a/b; v=x; w=2", "a/b;W=\"2\";charset=utf-8;v=x"],
        &["a/b; v=X; w=2"],
        &["a/b; v=\"x; w=2\""],
        &["a/b; v=1; v=2"],
        &["a/b; v=2; v=1"],
        &["a/b; v=\"\\x\""],
        &["a/b; v=x"],
        &["a/b v=x"],
        &["a/b; boundary=1"],
        &["a/b; boundary=2"],
        // The body is not multipart, so the boundary is part of what it means.
        &["multipart/mixed; boundary=1"],
        &["multipart/mixed; boundary=2"],
        &[""],
    ];
    assert_groups(groups, |media_type| post(media_type, "{}"));
}

#[test]
fn json_matches_by_value_and_numbers_by_their_text() {
    let groups: &[&[&str]] = &[
        &[
            r#"{"a":1,"b":[]}"#,
            "\u{feff} {\"b\" : [ ],\r\n\t\"\\u0061\":1}\n",
        ],
        &[r#""é/😀\n""#, r#""\u00E9\/\ud83d\ude00\u000a""#],
        &[r#"["a","b"]"#],
        &[r#"["b","a"]"#],
        &[r#"["a\",\"b"]"#, r#"["a\u0022,\u0022b"]"#],
        &[r#""\n""#],
        &["\"\n\""],
        &[r#""\\n""#],
        &["1", " 1 "],
        &["1\x0c"],
        &["\"1\""],
        &["1.0"],
        &["1e0"],
        &["1E0"],
        &["[12]"],
        &["[1 2]"],
        &["18446744073709551616"],
        &["18446744073709551617"],
        &["0.1"],
        &["0.10000000000000000001"],
        &[r#""\ud800""#],
        &[r#""\ud801""#],
        &[r#""\ufffd""#],
        &[r#"{"a":2}"#],
        &[r#"{"a":1,"a":2}"#],
        &[r#"{"a":1,"\u0061":2}"#],
        &[r#"{"a":2,"a":1}"#],
        &[r#"{"a":1,"a\u0000":2}"#, r#"{"a\u0000":2,"a":1}"#],
    ];
    assert_groups(groups, |body| post(JSON, body));
    assert_groups(groups, |body| post("application/vnd.api+JSON", body));
}

#[test]
fn every_byte_counts_in_json_that_is_invalid_or_too_deep() {
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    let ignores_space = |body: &[u8]| post(JSON, body) == post(JSON, [body, b" "].concat());
    let invalid = r#"{ [1,] {"a":1,} {"a"} {a:1} {"a":1] 01 1. .5 1e - +1 tru NaN {}{} "a "\x" "\u+123" "\udc00\ud800""#;
    for body in invalid
        .split(' ')
        .chain(["", &nested(129), &nested(1 << 20)])
    {
        assert!(!ignores_space(body.as_bytes()), "{body}");
    }
    assert!(!ignores_space(b"\"\xff\""));
    assert!(ignores_space(nested(128).as_bytes()));
}

#[test]
fn json_in_another_charset_is_canonical_only_while_it_is_ascii() {
    let groups: &[&[&str]] = &[&[r#""\u00e9""#, r#" "\u00E9""#], &[r#""é""#]];
    assert_groups(groups, |it| {
        post("application/json; charset=iso-8859-1", it)
    });
}

#[test]
fn every_byte_counts_unless_one_media_type_says_how_to_read_the_body() {
    let json = ("content-type", JSON);
    let send = |headers: &[_], body| fingerprint(&FingerprintRules::new(), "POST /", headers, body);
    let groups: &[&[&[_]]] = &[
        &[&[json], &[json, ("content-encoding", "Identity")]],
        &[&[json, ("content-encoding", "gzip")]],
        &[&[json, ("content-encoding", "br")]],
        &[&[json, json]],
        &[&[json, ("content-type", FORM)]],
        &[&[("content-type", "text/plain")]],
        &[&[]],
    ];
    assert_groups(groups, |headers| send(headers, b"{}"));
    for group in &groups[1..] {
        assert_ne!(send(group[0], b"{}"), send(group[0], b"{ }"), "{group:?}");
    }
}

#[test]
fn every_header_of_a_part_counts_but_not_its_spelling() {
    let groups: &[&[&str]] = &[
        &["form-data; name=\"a\"", "Form-Data;name=a"],
        &["form-data; NAME=a"],
        &[
            "form-data; name=a; filename=f",
            "form-data; filename=\"f\"; name=a",
        ],
        &["form-data; name=a; filename=\"\""],
        &["form-data; name=a; filename=f; filename*=UTF-8''g"],
        &["form-data; name=a; filename*=UTF-8''g; filename=f"],
        &["form-data; name=a; filename=\"x name=b\""],
        &["form-data; filename=\"x name=b\"; name=a"],
        &["form-data; name=a\r\nContent-Transfer-Encoding: base64"],
        &[
            "form-data; name=a\r\nContent-Type: a/b",
            "form-data; name=a\r\ncontent-type:A/B; charset=utf-8",
        ],
        &["form-data; name=a\r\nContent-Type: multipart/mixed; boundary=1"],
        &["form-data; name=a\r\nContent-Type: multipart/mixed; boundary=2"],
    ];
    assert_groups(groups, |head| {
        let body = |b| format!("--{b}\r\nContent-Disposition: {head}\r\n\r\nx\r\n--{b}--\r\n");
        let other = post("multipart/form-data; boundary=--=_c", body("--=_c"));
        assert_eq!(post(MULTIPART, body("b")), other, "{head}");
        other
    });
}

#[test]
fn multipart_framing_is_ignored_only_where_it_is_unambiguous() {
    let groups: &[&[&str]] = &[
        &[
            "--b\r\nA: 1\r\n\r\nx\r\n--b--",
            "\r\n--b \r\na:1\r\n\r\nx\r\n--b-- \r\n",
        ],
        &["--b\r\nA: 1\r\n\r\nx\r\n\r\n--b--"],
        &["--b\r\nA: 1\r\n\r\nx\n--b--"],
        &["--b\r\nA: 1\n\nx\r\n--b--"],
        &["--b\r\nA: 1\r\n\r\nx\r\n--b"],
        &["--b\r\nA: 1\r\n\r\nx\r\n--b--x"],
        &["--b\r\nA: 1\r\n\r\nx\r\n--b--\r\nepilogue"],
        &["preamble\r\n--b\r\nA: 1\r\n\r\nx\r\n--b--"],
        &["--b--", "--b--\r\n"],
    ];
    assert_groups(groups, |body| post(MULTIPART, body));
}

#[test]
fn an_ignored_member_may_be_anything_and_an_ignored_element_keeps_its_place() {
    let rules = ["/t", "/m/t", "/l/0", "/l/1/t", "/a~1~0\"", "/l/02"]
        .into_iter()
        .fold(
            FingerprintRules::new(),
            FingerprintRules::ignore_json_member,
        );
    let groups: &[&[&str]] = &[
        &[
            "{}",
            r#"{"t":1}"#,
            r#"{"\u0074": {"b":1,"a":2}, "a/~\"":0}"#,
        ],
        &[r#"{"m":{},"z":1}"#, r#"{"z":1,"t":0,"m":{"t":[1]}}"#],
        &[r#"{"z":{"t":1}}"#],
        &[r#"{"z":{"t":2}}"#],
        &[r#"{"l":[]}"#],
        &[r#"{"l":[1]}"#, r#"{"l":[ "\n" ]}"#],
        &[r#"{"l":[1,{},3]}"#, r#"{"l":[2,{"t":1},3]}"#],
        &[r#"{"l":[1,{},4]}"#],
        &[r#"{"t":1,"t":2}"#],
        &[r#"{"t":}"#],
    ];
    assert_groups(groups, |body| post_with(&rules, JSON, body));
    assert_eq!(post_with(&rules, JSON, "{}"), post(JSON, "{}"));
}

#[test]
fn only_added_headers_count() {
    let [a, b] = ["a", "b"].map(HeaderName::from_static);
    let rules = FingerprintRules::new().header(a.clone()).header(b.clone());
    let reordered = FingerprintRules::new()
        .header(b.clone())
        .header(a)
        .header(b);
    let groups: &[&[&[_]]] = &[
        &[&[], &[("c", "1")]],
        &[&[("a", "")]],
        &[&[("a", "1")]],
        &[&[("b", "1")]],
        &[&[("a", "1"), ("b", "2")], &[("b", "2"), ("a", "1")]],
        &[&[("a", "1"), ("a", "2")]],
        &[&[("a", "2"), ("a", "1")]],
    ];
    assert_groups(groups, |headers| {
        let first = fingerprint(&rules, "POST /", headers, b"");
        assert_eq!(first, fingerprint(&reordered, "POST /", headers, b""));
        first
    });
}
