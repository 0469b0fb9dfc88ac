//! What valid files mean.

use std::time::Duration;

use tidings_filter::{Filter, FilterInput, SampleView};
use tidings_protocol::Limits;
use tidings_protocol::topic::Pattern;

use super::{names, read, with_operator};
use crate::{
    Consistency, Delivery, Edge, Graph, Options, Protocol, Queue, QueueOrder, Rate, TimeWindow,
    WhenFull, Wiring,
};

const QUAKES: &str = r#"name = "quakes"
completeness = 0.6

[source.feed]
topics = ["quakes/#"]
rates = [{ per-second = 4, share = 0.8 }, { per-second = 8, share = 0.2 }]

[operator.energy]
use = "energy"          # from the agents' repository, or another graph as a composite
in = ["feed"]
cost = "100ms"          # of processor time for each input
selectivity = 1.0       # outputs for each input
replicas = 2

[sink.out]
in = ["energy"]
topic = "energy"
priority = 7
"#;

/// Two branches, written from the sinks back.
const BRANCHES: &str = "[sink.high]\nin = 'c'\ntopic = 'high'\npriority = 8
[sink.low]\nin = 'b'\ntopic = 'low'\npriority = 1
[operator.c]\nuse = 'p'\nin = 'a'\ntumble = '1m'
[operator.b]\nuse = 'p'\nin = 'a'
[operator.a]\nuse = 'p'\nin = 's'\npartitions = 3
[source.s]\ntopics = 'in/#'\n";

fn graph(text: &str) -> Graph {
    read(&[("g.toml", text)]).unwrap()
}

#[test]
fn a_graph_is_read_the_same_however_it_was_saved() {
    let quakes = graph(QUAKES);
    assert_eq!((quakes.name.as_str(), quakes.completeness), ("quakes", Some(0.6)));
    let rates = [Rate { per_second: 4.0, share: 0.8 }, Rate { per_second: 8.0, share: 0.2 }];
    assert_eq!(quakes.sources[0].rates, rates);
    let energy = &quakes.operators[0];
    assert_eq!((energy.cost, energy.selectivity), (Some(Duration::from_millis(100)), Some(1.0)));
    assert_eq!((energy.replicas, energy.priority.level()), (2, 7));
    assert_eq!(graph(&format!("\u{feff}{}", QUAKES.trim_end().replace('\n', "\r\n"))), quakes);
}

#[test]
fn every_option_and_policy_is_read_and_survives_being_stored() {
    let graph = graph(&with_operator(
        "in = [{ from = 's', delivery = 'at-most-once', deadline = '2s', fallback = 'slow' }]
        protocol = 'json'\nfilter = 'x > 1'\nkey = 'geo.city'\npartitions = 8\nslide = '1m/10s'
        time = 'at'\nlateness = '5s'\nstall-timeout = '3s'\nmax-attempts = 2\nsla = '4s'\nmax-workers = 6
        processing-cap = '1s'\ndefault = { z = 1, a = ['b'] }\nconsistency = 'snapshot'\nsnapshot-every = '2s'
        queue = { size = 9, when-full = 'drop-oldest' }\nlabels = { gpu = true }
        parameters = { a = 1, b = 2.0, c = '3', d = false }",
    ));
    let (operator, seconds) = (&graph.operators[0], Duration::from_secs);
    let expected = Options {
        protocol: Some(Protocol::Json),
        filter: Some("x > 1".into()),
        key: Some("geo.city".into()),
        partitions: 8,
        time_window: Some(TimeWindow::Slide { length: seconds(60), step: seconds(10) }),
        time: Some("at".into()),
        lateness: seconds(5),
        stall_timeout: seconds(3),
        max_attempts: 2,
        sla: Some(seconds(4)),
        max_workers: 6,
        processing_cap: Some(seconds(1)),
        default_output: Some(r#"{"z":1,"a":["b"]}"#.into()),
        consistency: Consistency::Snapshot(seconds(2)),
        queue: Some(Queue { size: 9, order: QueueOrder::Fifo, when_full: WhenFull::DropOldest }),
        ..Options::default()
    };
    assert_eq!(operator.options, expected);
    let (deadline, fallback) = (Some(seconds(2)), Some("slow".into()));
    assert_eq!(
        operator.inputs,
        [Edge { from: "s".into(), delivery: Delivery::AtMostOnce, deadline, fallback }]
    );
    assert_eq!((graph.name.as_str(), operator.labels["gpu"].as_str()), ("g", "true"));
    assert_eq!(
        serde_json::from_str::<Graph>(&serde_json::to_string(&graph).unwrap()).unwrap(),
        graph
    );
}

#[test]
fn operators_follow_their_inputs_and_have_the_highest_priority_that_they_feed() {
    let graph = graph(BRANCHES);
    assert_eq!(names(&graph), ["a", "c", "b"]);
    assert_eq!(Vec::from_iter(graph.operators.iter().map(|it| it.priority.level())), [8, 8, 1]);
}

#[test]
fn progress_is_reported_only_towards_an_operator_that_goes_by_time() {
    let graph = graph(BRANCHES);
    let wirings = Vec::from_iter(graph.operators.iter().map(|it| Wiring::of(&graph, it)));
    let outlets =
        Vec::from_iter(wirings[0].outlets.iter().map(|it| (it.topic.as_str(), it.needs_progress)));
    assert_eq!(outlets, [("$graphs/g/a/c", true), ("$graphs/g/a/b", false)]);
    assert_eq!(Vec::from_iter(wirings.iter().map(|it| it.gets_progress)), [false, true, false]);
    assert_eq!(wirings[1].inlets[0].upstream_partitions, Some(3));
}

#[test]
fn a_digest_changes_only_for_the_operators_that_must_restart() {
    let digests = |text: &str| {
        let graph = graph(text);
        Vec::from_iter(graph.operators.iter().map(|it| graph.digest(it)))
    };
    let changed = |from, to| {
        let pairs = digests(BRANCHES).into_iter().zip(digests(&BRANCHES.replace(from, to)));
        Vec::from_iter(pairs.map(|(before, after)| before != after))
    };
    assert_eq!(changed("'1m'", "'2m'"), [false, true, false]);
    assert_eq!(changed("topic = 'low'", "topic = 'other'"), [false, false, true]);
    assert_eq!(changed("partitions = 3", "partitions = 3\ncost = '1s'\nreplicas = 2"), [false; 3]);
}

#[test]
fn a_pass_through_stands_before_a_sink_whose_edge_needs_an_operator() {
    let text = with_operator("in = 's'")
        .replace("in = 'a'", "in = ['s', { from = 'a', deadline = '1s' }]");
    let graph = graph(&text);
    assert_eq!(names(&graph), ["a", "to:out"]);
    assert_eq!((graph.operators[1].uses.as_ref(), graph.operators[1].inputs.len()), (None, 2));
    assert_eq!(graph.sinks[0].inputs, [Edge::new("to:out")]);
}

#[test]
fn only_a_stateless_operator_with_an_sla_gets_partitions_unasked() {
    let partitions =
        |keys| graph(&with_operator(&format!("in = 's'\n{keys}"))).operators[0].options.partitions;
    assert_eq!(
        ["", "sla = '1s'", "sla = '1s'\npartitions = 1", "sla = '1s'\nwindow = 2"].map(partitions),
        [1, 4, 1, 1]
    );
}

#[test]
fn a_sink_may_feed_a_source_that_does_not_lead_back_to_it() {
    let more =
        "in = 's'\n[source.t]\ntopics = ['out', '$dead/g.a']\n[sink.a]\nin = 't'\ntopic = 'end'";
    assert_eq!(names(&graph(&with_operator(more))), ["a", "to:a"]);
}

#[test]
fn a_source_filter_applies_to_the_topics_of_that_source_alone() {
    let limits = Limits::default();
    for pattern in ["a/#", "a/+", "+/b", "a/+/c", "a/+/#", "a_b/it's", "+"] {
        let text = format!(
            "[source.s]\ntopics = \"{pattern}\"\nfilter = 'n = 1'\n[source.t]\ntopics = '$other/#'\nfilter = 'n = 2'
            [sink.out]\nin = ['s', 't']\ntopic = 'x/y/z/out'"
        );
        let graph = graph(&text);
        let filter = Wiring::of(&graph, &graph.operators[0]).filter.unwrap();
        let filter = Filter::parse(&filter, &limits).unwrap();
        for topic in
            ["a", "a/b", "a/b/c", "a/b/b/c", "ab", "a_b/it's", "axb/it's", "$other/b", "$other"]
        {
            let passes = |payload: &str| {
                let sample = SampleView {
                    topic,
                    priority: 4,
                    publisher: &"",
                    attributes: &[],
                    payload: payload.as_bytes(),
                };
                filter.matches(&FilterInput::new(sample)).unwrap()
            };
            let matches = Pattern::parse(pattern, &limits).unwrap().matches(topic);
            assert_eq!(passes(r#"{"n":1}"#), matches, "{pattern} on {topic}");
            assert_eq!(passes(r#"{"n":2}"#), topic.starts_with('$'), "{pattern} on {topic}");
        }
    }
}
