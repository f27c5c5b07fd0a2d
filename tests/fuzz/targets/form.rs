//! Forms and queries that match read the same to `form_urlencoded`, and its respelling matches.
#![no_main]

use tower_idempotency_fuzz::{
    FingerprintRules, KeySource, find_key, fingerprint, neighbours, parse_keys, post,
};

fn fields(form: &[u8]) -> Vec<(String, String)> {
    let mut fields: Vec<_> = form_urlencoded::parse(form).into_owned().collect();
    fields.sort_by(|a, b| a.0.cmp(&b.0));
    fields
}

libfuzzer_sys::fuzz_target!(|form: &[u8]| {
    let head = post("/", b"application/x-www-form-urlencoded").unwrap();
    let rules = FingerprintRules::new();
    let original = fingerprint(&rules, &head, form);
    let matches = |other: &[u8]| fingerprint(&rules, &head, other) == original;
    let read = fields(form);
    for other in neighbours(form, b"&=+% 20aF") {
        assert!(!matches(&other) || fields(&other) == read);
    }

    let respelled = form_urlencoded::Serializer::new(String::new())
        .extend_pairs(&read)
        .finish();
    let mut raw_fields = form.split(|&byte| byte == b'&');
    // Sorting is no respelling of an array.
    let lossless = !respelled.contains("%EF%BF%BD")
        && !respelled.contains("%5B%5D")
        && raw_fields.all(|field| field.is_empty() || field.contains(&b'='));
    assert!(!lossless || matches(respelled.as_bytes()));

    let keys = read.iter().filter(|(name, _)| name == "k");
    let key = parse_keys(keys.map(|(_, value)| value.as_bytes()));
    let is_trimmed = form.starts_with("\u{feff}".as_bytes()) || matches!(form, [.., b'\r' | b'\n']);
    assert!(is_trimmed || find_key(&KeySource::form_field("k"), &head, form) == key);

    let query = |query: &str| post(&format!("/?{query}"), b"");
    if let Ok(text) = str::from_utf8(form)
        && !text.contains('#')
        && let (Some(original), Some(respelled)) = (query(text), query(&respelled))
    {
        assert_eq!(find_key(&KeySource::query("k"), &original, b""), key);
        let [a, b] = [original, respelled].map(|it| fingerprint(&rules, &it, b""));
        assert!(!lossless || a == b);
    }
});
