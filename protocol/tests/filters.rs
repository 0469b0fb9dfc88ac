//! The filter language, as `docs/filters.md` states it.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tidings_filter::{Filter, TooCostly};
use tidings_protocol::{encode_attributes, *};

const PAYLOAD: &str = r#"{"n": 3, "big": 9007199254740993, "word": "it's", "digits": "4.50",
    "nothing": null, "tags": ["a", "b"], "odd name": 1, "geo": {"in": 2}, "shadowed": 1,
    "yes": true, "rate": "100%"}"#;

fn matches(filter: &str, payload: &str) -> bool {
    evaluate(filter, payload).unwrap()
}

fn evaluate(filter: &str, payload: &str) -> Result<bool, TooCostly> {
    let limits = Limits::default();
    let flow = Flow::new(Reliability::ExactlyOnce, None, Priority::NORMAL).unwrap();
    let batch = Batch {
        publisher: PublisherId(255),
        flow,
        sequence: 1,
        count: 1,
        origin: Timestamp::START,
        body: Default::default(),
    };
    let mut attributes = Attributes::default();
    attributes.insert("shadowed", 2);
    attributes.insert("a.b", "dotted");
    let attributes = &encode_attributes(&attributes, &limits).unwrap();
    let payload = payload.as_bytes();
    let record = Record {
        topic: "t/1",
        attributes,
        expires_after_us: None,
        retention: Default::default(),
        payload,
    };
    let parsed = Filter::parse(filter, &limits).unwrap_or_else(|error| panic!("{filter}: {error}"));
    parsed.matches(&batch.filter_input(record))
}

/// The filter's value on `PAYLOAD`, where `None` is NULL: neither it nor its negation matches.
fn truth(filter: &str) -> Option<bool> {
    match (matches(filter, PAYLOAD), matches(&format!("NOT ({filter})"), PAYLOAD)) {
        (false, false) => None,
        (plain, negated) => Some(plain && !negated),
    }
}

fn error(filter: &str) -> String {
    Filter::parse(filter, &Limits::default()).unwrap_err().to_string()
}

#[test]
fn a_filter_puts_a_key_in_the_partition_that_the_library_does() {
    for (field, key) in [("n", "3"), ("word", "it's"), ("yes", "true"), ("$topic", "t/1")] {
        let filter = format!("partition({field}, 1000) = {}", partition_of(key, 1000));
        assert_eq!(truth(&filter), Some(true), "{filter}");
    }
    assert_eq!(truth("partition(missing, 8) = 0 AND partition(tags, 8) = 0"), Some(true));
    assert_eq!(
        ["0", "-1", "1.5", "word"].map(|count| truth(&format!("partition(n, {count}) = 0"))),
        [None; 4]
    );
}

#[test]
fn similar_keys_spread_evenly_and_never_change_their_partition() {
    let mut sizes = [0; 8];
    for number in 0..8000 {
        sizes[partition_of(&format!("customer-{number}"), 8) as usize] += 1;
    }
    assert!(sizes.iter().all(|size| (900..1100).contains(size)), "{sizes:?}");
    assert_eq!(["", "a", "acme"].map(|key| partition_of(key, 1000)), [342, 315, 574]);
}

#[test]
fn each_operator_and_literal_evaluates_as_documented() {
    for filter in [
        "n = 3.0 and n == 3 AnD n != 4",
        "n / 2 = 1.5 AND 1 + 2 * n = 7 AND 10 - n - 2 = 5 AND -n = -3 AND .5 = 5e-1",
        "big > 9007199254740992.0 AND big / 1 = 9007199254740993",
        "word = 'it''s' AND word = \"it's\" AND 'Z' < 'a' AND 'z' < 'é'",
        "digits = 4.5 AND digits <> '4.5' AND digits * 2 = 9",
        "nothing IS NULL AND missing IS NULL AND N IS NULL AND tags IS NOT NULL",
        "tags[1] = 'b' AND tags[2] IS NULL AND `odd name` = 1 AND geo.in = 2",
        "shadowed = 2 AND a.b = 'dotted'",
        "$topic = 't/1' AND $priority = 4 AND $publisher LIKE '%0ff'",
        "n IN (1, -2, 3) AND n NOT IN ('a') AND n NOT BETWEEN 4 AND 5",
        "rate LIKE '1__!%' ESCAPE '!' AND word NOT LIKE 'IT%'",
        "yes AND (missing = 1 OR TRUE)",
        "-9223372036854775808 + 1 = -9223372036854775807",
        "distance_km(0, 0, 0, 180) BETWEEN 20015.08 AND 20015.09",
    ] {
        assert_eq!(truth(filter), Some(true), "{filter}");
    }
}

#[test]
fn unlike_types_compare_as_false() {
    for filter in ["word = 1", "word <> 1", "yes = 1", "tags = 'a'", "n LIKE '3'", "'nan' <> 1"] {
        assert_eq!(truth(filter), Some(false), "{filter}");
    }
}

#[test]
fn missing_names_overflow_and_division_by_zero_are_null() {
    for filter in [
        "missing = 1",
        "nothing IN (1)",
        "missing LIKE '%'",
        "missing = 1 AND TRUE",
        "n / 0 = 1",
        "n / 0.0 = 1",
        "9223372036854775807 + 1 > 0",
        "1e308 * 10 > 0",
        "word + 1 = 1",
    ] {
        assert_eq!(truth(filter), None, "{filter}");
    }
}

#[test]
fn a_payload_that_is_not_json_has_no_fields() {
    assert!(matches("n IS NULL AND shadowed = 2", "n = 3"));
    assert!(matches("n IS NULL", &format!("{{\"n\": 1, \"deep\": {}", "[".repeat(100_000))));
}

#[test]
fn an_error_gives_the_column_and_what_was_expected() {
    for (filter, message) in [
        ("mag >", "at column 6: expected a name or a value, found the end of the filter"),
        ("é = 'open", "at column 5: expected a closing '"),
        ("a = 1 && b", "at column 7: expected AND, found '&'"),
        ("a + 1", "at column 6: expected a comparison, found the end of the filter"),
        ("a = 1 b", "at column 7: expected AND, OR or the end of the filter, found 'b'"),
        ("a < 5km", "at column 5: expected a decimal number that fits 64 bits, found '5km'"),
        ("a = NULL", "at column 5: a comparison with NULL is never true; use IS [NOT] NULL"),
        ("abs(a) > 1", "at column 1: expected the function distance_km or partition, found 'abs'"),
        ("partition(a) = 1", "at column 1: partition takes two values: a key and a count"),
    ] {
        assert_eq!(error(filter), message);
    }
}

#[test]
fn nesting_is_limited_and_long_chains_are_not() {
    let nested = |depth| format!("{}yes{}", "(".repeat(depth), ")".repeat(depth));
    assert!(matches(&nested(64), PAYLOAD));
    for filter in [nested(65), "NOT ".repeat(9_000), "- ".repeat(9_000)] {
        assert!(error(&filter).contains("limits.filter-depth"));
    }
    assert!(matches(&format!("0{} = 30000", "+1".repeat(30_000)), PAYLOAD));
    assert!(error(&" ".repeat(65_537)).contains("limits.filter-bytes"));
}

#[test]
fn like_does_not_backtrack() {
    assert!(!matches(&format!("'{}' LIKE '{}b%'", "a".repeat(5_000), "%a".repeat(500)), ""));
}

fn naive_like(pattern: &[char], text: &[char]) -> bool {
    match pattern {
        [] => text.is_empty(),
        ['%', rest @ ..] => (0..=text.len()).any(|skip| naive_like(rest, &text[skip..])),
        [c, rest @ ..] => {
            text.first().is_some_and(|t| *c == '_' || c == t) && naive_like(rest, &text[1..])
        }
    }
}

#[test]
fn a_filter_gives_up_rather_than_read_a_large_sample_over_and_over() {
    let payload = format!("\u{feff}{{\"s\": \"{}\", \"k\\u0065y\": [[1]]}}", "a".repeat(1 << 20));
    assert!(matches("s LIKE '%a' AND s NOT LIKE '%b%' AND key[0][0] = 1", &payload));
    let wide = format!("s LIKE '%{}b%'", "_".repeat(1000));
    let many = "s LIKE '%b%' OR ".repeat(1000) + "FALSE";
    assert_eq!([evaluate(&wide, &payload), evaluate(&many, &payload)], [Err(TooCostly); 2]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn like_agrees_with_a_naive_matcher(pattern in "[aé%_]{0,7}", text in "[aé]{0,7}") {
        let chars = |text: &str| text.chars().collect::<Vec<_>>();
        let expected = naive_like(&chars(&pattern), &chars(&text));
        prop_assert_eq!(matches(&format!("'{text}' LIKE '{pattern}'"), ""), expected);
    }

    #[test]
    fn any_text_is_refused_with_a_column_inside_it_or_has_one_truth(
        text in prop_oneof![
            any::<Vec<u8>>().prop_map(|bytes| String::from_utf8_lossy(&bytes).into_owned()),
            "((n|tags|1|1e|'a'|`|NOT|AND|IN|IS|NULL|LIKE|BETWEEN|distance_km|[-+*/().,<=\\[\\]]) ?){0,9}",
        ]
    ) {
        match Filter::parse(&text, &Limits::default()) {
            Ok(_) => {
                let negated = format!("NOT ({text})");
                prop_assert!(!(matches(&text, PAYLOAD) && matches(&negated, PAYLOAD)));
            }
            Err(tidings_filter::FilterError::Syntax { column, .. }) => {
                prop_assert!((1..=text.chars().count() + 1).contains(&column));
            }
            Err(error) => prop_assert!(false, "{}", error),
        }
    }
}
