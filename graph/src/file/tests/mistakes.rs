//! Each mistake in a graph's file is reported once, on its line.

use super::{assert_refused, read, with_operator};
use crate::limits;

#[test]
fn a_bad_key_or_value_is_named_on_its_line() {
    for (keys, cause) in [
        ("replica = 2", r#"unknown key "replica"; did you mean "replicas"?"#),
        ("max_attempts = 2", r#"did you mean "max-attempts"?"#),
        ("cap = '1s'", r#"did you mean "processing-cap"?"#),
        ("zzz = 1", "expected one of: in, use,"),
        ("command = ['rm']", "a graph never gives a command"),
        ("fallback = 'rm -r /'", "a graph never gives a command"),
        ("out = 'x'", "[sink.NAME]"),
        ("cost = '100'", "a duration looks like 250ms"),
        ("cost = 100", "a duration with its unit"),
        ("cost = 100ms", "with the quotes"),
        ("cost = “1s”", "curly quotes"),
        ("tumble = '0s'", "above zero"),
        ("slide = '1m'", "LENGTH/STEP"),
        ("slide = '10s/1m'", "at most the length"),
        ("slide = '1d/1ms'", "at most 100000 windows"),
        ("replicas = 0", "from 1 to 8"),
        ("partitions = 257", "from 1 to 256"),
        ("window = 99999999999999999999", "too large"),
        ("selectivity = nan", "no number"),
        ("selectivity = -1", "a number from 0"),
        ("filter = 'mag >'", "column 6"),
        ("key = 'a b'", "backticks"),
        ("consistency = 'eventual'", "one of strong, snapshot, lazy"),
        ("queue = { sise = 1 }", r#"did you mean "size"?"#),
        ("queue = 5", "must be a table"),
        ("parameters = { a = [1] }", "text, a number or a boolean"),
        ("in = 's'", "duplicate key"),
    ] {
        assert_refused(
            &[("g.toml", &with_operator(&format!("in = 's'\n{keys}")))],
            "g.toml:9",
            cause,
        );
    }
}

#[test]
fn policies_that_cannot_go_together_are_refused() {
    for (keys, cause) in [
        ("session = '1s'\ntumble = '1s'", "keep one"),
        ("window = 3\ntumble = '1s'", "use two operators"),
        ("time = 'at'", "need tumble, slide or session"),
        ("partitions = 2\nwindow = 3", "needs a key"),
        ("checkpoint-every = '1s'\nkey = 'k'", "cannot go with a key"),
        ("max-workers = 2\nsla = '5s'\ncheckpoint-every = '1s'", "one worker"),
        ("sla = '1s'\ncheckpoint-every = '1s'", "longer than checkpoint-every"),
        ("sla = '1s'\nkey = 'k'\nconsistency = 'snapshot'", "longer than snapshot-every"),
        ("max-workers = 2", "add sla"),
        ("default = 0", "add processing-cap"),
        ("processing-cap = '10s'", "shorter than stall-timeout"),
        ("snapshot-every = '1s'", "needs consistency"),
        ("queue = { order = 'lifo' }\ntumble = '1s'", "fifo"),
    ] {
        assert_refused(
            &[("g.toml", &with_operator(&format!("in = 's'\n{keys}")))],
            "g.toml:9",
            cause,
        );
    }
    let best_effort = with_operator("in = { from = 's', delivery = 'best-effort' }\nkey = 'k'");
    assert_refused(&[("g.toml", &best_effort)], "g.toml:6", "cannot be best-effort");
}

#[test]
fn a_bad_edge_is_named_on_its_line() {
    for (keys, line, cause) in [
        ("in = [\n's',\n'ss',\n]", 10, r#"unknown input "ss"; did you mean "s"?"#),
        ("in = 'out'", 8, "is a sink"),
        ("in = 'in/#'", 8, "put topics in a [source.NAME]"),
        ("in = 's.x'", 8, "is no composite"),
        ("in = ['s', 's']", 8, "twice"),
        ("in = []", 8, "in is missing or empty"),
        ("", 6, "in is missing or empty"),
        ("in = { form = 's' }", 8, r#"did you mean "from"?"#),
        ("in = { from = 's', fallback = 'x' }", 8, "add deadline"),
        ("in = { from = 's', to = 'x' }", 8, "source of a composite"),
        ("in = ['s', 'a']", 8, "a cycle: a -> a"),
        (
            "in = ['s', 'c']\n[operator.b]\nuse = 'p'\nin = 'a'\n[operator.c]\nuse = 'p'\nin = 'b'",
            8,
            "a cycle: a -> b -> c -> a",
        ),
        ("in = 's'\n[operator.b]\nuse = 'p'\nin = 'a'", 9, r#"the operator "b" feeds nothing"#),
        ("in = 's'\n[source.t]\ntopics = 't'", 9, r#"the source "t" feeds nothing"#),
        ("in = { from = 's', deadline = '1s', fallback = 'in/slow' }", 8, "feeds its own source"),
    ] {
        assert_refused(&[("g.toml", &with_operator(keys))], &format!("g.toml:{line}"), cause);
    }
}

#[test]
fn a_bad_source_or_sink_is_named_on_its_line() {
    for (from, to, line, cause) in [
        ("'in/#'", "'in/#/x'", 2, "last level"),
        (
            "'in/#'",
            "'in/#'\nrates = [{ per-second = 1, share = 0.5 }, { per-second = 2, share = 0.4 }]",
            3,
            "add up to 0.9",
        ),
        ("topics", "topic", 2, r#"did you mean "topics"?"#),
        ("'out'", "'in/x'", 5, r#"the sink "out" feeds its own source "s""#),
        ("'out'", "'{kind}/x'", 5, "s -> a -> s"),
        ("'out'", "'out/+'", 5, "wildcard"),
        ("'out'", "'out/{a'", 5, "a field is written"),
        ("'out'", "'$graphs/g/a/b'", 5, "edges of graphs"),
        ("'out'", "'out'\npriority = 10", 6, "from 0 to 9"),
        (
            "in = 'a'",
            "in = { from = 'a', delivery = 'best-effort' }\nretain = true",
            4,
            "cannot be best-effort",
        ),
        ("[sink.out]", "[sink.'o ut']", 3, "is not a name"),
        ("[source.s]", "completeness = 60\n[source.s]", 1, "from 0 to 1"),
        ("use = 'p'", "use = '../p'", 7, "is a path"),
        ("use = 'p'", "use = '/bin/sh'", 7, "is a path"),
    ] {
        let text = with_operator("in = 's'").replace(from, to);
        assert_refused(&[("g.toml", &text)], &format!("g.toml:{line}"), cause);
    }
}

#[test]
fn all_mistakes_are_reported_at_once_up_to_a_limit() {
    let message =
        read(&[("g.toml", &with_operator("in = 'nothing'\ncost = 'x'\nreplica = 1"))]).unwrap_err();
    assert_eq!(
        Vec::from_iter(message.lines().map(|line| line.split(':').nth(1).unwrap())),
        ["8", "9", "10"]
    );
    let keys = String::from_iter((0..100).map(|n| format!("key{n} = 1\n")));
    assert_eq!(
        read(&[("g.toml", &with_operator(&keys))]).unwrap_err().lines().count(),
        limits::MISTAKES
    );
    assert!(read(&[("g.toml", "")]).unwrap_err().contains("add a [source.NAME]"));
}

#[test]
fn a_graph_may_reach_its_limits_but_not_pass_them() {
    let chain = |length: usize| {
        let operators =
            (1..=length).map(|n| format!("[operator.o{n}]\nuse = 'p'\nin = 'o{}'\n", n - 1));
        let text =
            format!("[source.o0]\ntopics = 'in'\n[sink.out]\nin = 'o{length}'\ntopic = 'out'\n");
        read(&[("g.toml", &(text + &String::from_iter(operators)))])
    };
    assert_eq!(chain(limits::OPERATORS).unwrap().operators.len(), limits::OPERATORS);
    assert!(chain(limits::OPERATORS + 1).unwrap_err().contains("at most 1024 operators"));
    assert_refused(
        &[("g.toml", &"#".repeat(limits::FILE_BYTES + 1))],
        "g.toml:1",
        "at most 1048576 bytes",
    );
    assert_refused(&[("g.toml", "n\0a\0m\0e\0")], "g.toml:1", "UTF-16");
}
