//! The cores keep their promises in written scenarios, and reports say what happened.

use tidings_protocol::Order;
use tidings_sim::explore::draw;
use tidings_sim::history::PublishOutcome;
use tidings_sim::report::{ScenarioReport, page};
use tidings_sim::scenario::{Scenario, Variant};
use tidings_sim::simulate;
use tidings_sim::timeline::ClusterEvent;

use crate::{built_in, run_and_report};

/// Asserts that in a built-in scenario every sample is acknowledged, and reaches every subscriber
/// once.
pub fn loses_nothing(name: &str, runs: u64) -> ScenarioReport {
    let report = run_and_report(built_in(name), runs);
    let summary = &report.summary;
    let subscribers = report.scenario.each_subscriber().count() as u64;
    assert!(summary.passed && summary.published > 0, "{summary:?}");
    assert_eq!(
        (summary.acknowledged, summary.delivered),
        (summary.published, subscribers * summary.published)
    );
    report
}

#[test]
fn power_loss_on_all_nodes_loses_nothing_that_was_acknowledged() {
    loses_nothing("power-loss", 10);
}

#[test]
fn a_sample_whose_append_failed_is_stored_once_when_it_is_resent() {
    let slowest = loses_nothing("failed-write", 10).summary.latency_ms.unwrap().max;
    assert!(slowest > 400.0, "the node never stopped: {slowest}");
}

#[test]
fn a_node_whose_files_are_damaged_or_lost_is_repaired_and_nothing_is_lost() {
    loses_nothing("damaged-disk", 10);
}

#[test]
fn full_disks_refuse_publishes_serve_reads_and_recover_by_themselves() {
    let run = run_and_report(built_in("full-disk"), 1).plotted_run;
    let published = &run.history.published;
    let late_reader = &run.history.subscriptions[1];
    assert_eq!(run.violations, []);
    assert!(published.iter().filter(|sample| sample.was_refused).count() > 200);
    assert!(matches!(published.last().unwrap().outcome, PublishOutcome::Stored(_)));
    assert_eq!(late_reader.deliveries[0].at.as_secs(), 3);
}

#[test]
fn a_dead_members_work_goes_to_another_within_a_second() {
    let summary = run_and_report(built_in("worker-crash"), 3).summary;
    assert!(summary.passed && summary.latency_ms.unwrap().max < 1000.0, "{summary:?}");
}

#[test]
fn restarting_each_node_in_turn_leaves_no_gap_and_no_repeat() {
    loses_nothing("rolling-restart", 2);
}

#[test]
fn a_node_that_is_stopped_gracefully_hands_over_sooner_than_a_crash_is_noticed() {
    loses_nothing("rolling-upgrade", 2);
}

#[test]
fn publishers_that_respond_to_each_other_through_a_crash_give_one_sequence() {
    let run = run_and_report(built_in("total-order"), 2).plotted_run;
    assert_eq!(run.violations, []);
    let totals =
        run.history.subscriptions.iter().filter(|r| r.subscriber.order == Some(Order::Total));
    let sequences = Vec::from_iter(totals.take(6).map(|subscription| &subscription.executed));
    assert_eq!(sequences[0].len(), run.history.published.len());
    assert!(sequences == [sequences[0]; 6]);
}

#[test]
fn a_clock_that_too_few_nodes_are_up_to_outvote_ends_no_lifespan_early_or_late() {
    let base = include_str!("../../regressions/wrong-clock-while-a-node-is-down.toml");
    for kind in ["clock-back", "clock-forward"] {
        for by in ["300ms", "5s", "1h"] {
            let step = format!(
                "[[fault]]\nat = '1s'\nfor = '2500ms'\ntargets = ['n3']\nkind = '{kind}'\nby = '{by}'"
            );
            let scenario = Scenario::parse(&format!("{base}{step}")).unwrap();
            assert_eq!(simulate(&scenario, 1).violations, [], "{kind} by {by}");
        }
    }
}

#[test]
fn a_stepped_clock_causes_no_failover_and_no_expiry() {
    let run = loses_nothing("clock-step", 2).plotted_run;
    let is_failover_event = |(at, what): &(std::time::Duration, ClusterEvent)| {
        !at.is_zero() && !matches!(what, ClusterEvent::FaultBegan { .. })
    };
    assert!(!run.timeline.events.iter().any(is_failover_event));
    let stamp = |sample: &tidings_sim::history::PublishedSample| match sample.outcome {
        PublishOutcome::Stored(stamp) => stamp.time(),
        other => panic!("{other:?}"),
    };
    let span = stamp(run.history.published.last().unwrap()) - stamp(&run.history.published[0]);
    assert_eq!(span.as_secs_f64().round(), 6.0);
}

#[test]
fn the_parts_of_a_failover_add_up_and_follow_the_settings() {
    for name in ["broker-crash", "broker-freeze", "zone-partition"] {
        let summary = loses_nothing(name, 1).summary;
        let parts = [summary.detection_ms, summary.election_ms, summary.resume_ms]
            .map(|ms| ms.unwrap().max);
        assert!(
            (parts.iter().sum::<f64>() - summary.failover_ms.unwrap().max).abs() < 0.1,
            "{summary:?}"
        );
        assert!((110.0..160.0).contains(&parts[0]), "{name}: {parts:?}");
    }
    let slow = built_in("broker-crash")
        .with(&Variant::sweep("node.failover.suspect-after=800ms").unwrap()[0]);
    let summary = run_and_report(slow.unwrap(), 1).summary;
    assert!(summary.violations[0].detail.contains("median failover"), "{summary:?}");
}

#[test]
fn many_clients_that_fail_over_do_not_make_the_survivors_suspect_each_other() {
    let many_clients =
        built_in("client-count").with(&Variant::sweep("subscriber.0.count=1000").unwrap()[0]);
    let summary = run_and_report(many_clients.unwrap(), 1).summary;
    assert!(summary.passed && summary.false_suspicions == Some(0), "{summary:?}");
}

/// A scenario of three seconds, with the given keys and tables.
fn scenario(text: &str) -> Scenario {
    Scenario::parse(&format!("duration = '3s'\n{text}")).unwrap()
}

#[test]
fn best_effort_samples_cross_only_the_links_behind_which_they_are_wanted() {
    let text = "nodes = 5
        publisher = [{ broker = 'n1', reliability = 'best-effort', topics = ['a/b'], size = 1000 }]
        subscriber = [
            { broker = 'n2', patterns = ['a/b'], count = 20 },
            { broker = 'n3', patterns = ['a/+'], percent = 10 },
            { broker = 'n4', patterns = ['a/c', 'b/#'] },
        ]";
    let summary = run_and_report(scenario(text), 3).summary;
    let from_first = summary.link_bytes_per_second.iter().filter(|link| link.from == "n1");
    let tenths_of_a_copy = Vec::from_iter(from_first.map(|link| (link.samples + 5300) / 10_600));
    assert!(summary.passed && tenths_of_a_copy == [10, 1, 0, 0], "{summary:?}");
}

#[test]
fn a_node_with_a_recurring_pause_stops_causing_failovers_while_a_steady_one_is_caught_fast() {
    let pauses = (1..=8).map(|second| {
        format!("{{ at = '{second}s', kind = 'freeze', targets = ['n1'], for = '250ms' }}, ")
    });
    let text = format!(
        "duration = '10s'\nfault = [{}{{ at = '9500ms', kind = 'crash', targets = ['n2'] }}]\n[[publisher]]\n[[subscriber]]",
        pauses.collect::<String>()
    );
    let run = simulate(&Scenario::parse(&text).unwrap(), 1);
    let suspected = |wanted| {
        let of_wanted = run.timeline.events.iter().filter(move |(_, what)| matches!(what, ClusterEvent::Suspected { node, by: 2, .. } if *node == wanted));
        Vec::from_iter(of_wanted.map(|(at, _)| at.as_millis() / 200 * 200))
    };
    assert_eq!((run.violations.len(), suspected(0), suspected(1)), (0, vec![1000], vec![9600]));
}

#[test]
fn a_link_with_many_subscriptions_that_fills_catches_up_with_no_gap_and_no_repeat() {
    let text = "fault = [{ at = '200ms', kind = 'freeze', targets = ['s1'], for = '900ms' }, { at = '1110ms', kind = 'crash', targets = ['n1'] }]
        publisher = [{ count = 2, size = '100KiB', priorities = [4, 4, 4, 9] }]
        subscriber = [{ count = 2, broker = 'n1', window = '64MiB', idle-subscriptions = 8 }]";
    let summary = run_and_report(scenario(text), 2).summary;
    assert!(summary.passed && summary.delivered == 2 * summary.published, "{summary:?}");
}

#[test]
fn time_zero_waits_for_distant_clients_and_the_end_for_slow_ones() {
    let summary = run_and_report(
        scenario("network.delay = '300ms'\n[[publisher]]\n[[subscriber]]\nwork = '200ms'"),
        2,
    )
    .summary;
    assert!(summary.passed && summary.delivered == 600, "{summary:?}");
}

#[test]
fn recovery_counts_from_the_end_of_the_last_fault() {
    let text = "fault = [{ at = '100ms', kind = 'power-loss', targets = ['n1', 'n2', 'n3'], for = '1s' }]\n[[publisher]]\n[[subscriber]]";
    let summary = |bound| {
        run_and_report(scenario(&format!("expect.recovery = '{bound}'\n{text}")), 1).summary
    };
    assert!(summary("10ms").violations[0].detail.contains("no fault in force"));
    assert!(summary("3s").passed && summary("3s").detection_ms.is_none());
}

#[test]
fn a_clients_own_fault_is_not_taken_for_a_failover() {
    let text = "fault = [{ at = '1s', kind = 'crash', targets = ['n1'] }, { at = '500ms', kind = 'freeze', targets = ['s1'], for = '2s' }]\n[[publisher]]\n[[subscriber]]";
    let summary = run_and_report(scenario(text), 1).summary;
    assert_eq!((summary.failover_ms, summary.failovers_not_measured), (None, 1));
}

#[test]
fn a_bad_scenario_gets_its_line_and_the_reason() {
    let cases = [
        ("nodes = 3\nnode = 4", "line 2: invalid type"),
        ("[[publisher]]\nrates = 1", "line 2: unknown field `rates`"),
        (
            "[[publisher]]\n\n[[publisher]]\nbroker = 'n4'",
            "line 4: publisher.1.broker: the nodes are n1 to n3",
        ),
        (
            "[[publisher]]\n[[fault]]\nat = '1s'\nkind = 'delay'\ntargets = ['n1']",
            "line 2: fault.0.by: delay needs `by`",
        ),
        (
            "[[publisher]]\n[[variant]]\nlabel = 'x'\nset.nodes = 0",
            "line 4: variant.0.set: x: nodes: must be",
        ),
    ];
    for (text, expected) in cases {
        let problem = Scenario::parse(text).unwrap_err();
        assert!(problem.starts_with(expected), "{problem}");
    }
}

#[test]
fn a_drawn_scenario_is_valid_and_reads_back_from_its_text() {
    for scenario in (1..100).map(draw) {
        assert_eq!(Scenario::parse(&scenario.to_toml()), Ok(scenario));
    }
}

#[test]
fn a_report_keeps_the_users_text_as_text() {
    let mut scenario = built_in("failed-write");
    scenario.description = "<script>".into();
    scenario.zones = vec!["<script>".into()];
    scenario.faults[0].targets = scenario.zones.clone();
    let mut report = run_and_report(scenario, 1);
    report.summary.variant = Some("<script>".into());
    let html = page("<script>", &[report]);
    assert!(html.contains("&lt;script&gt;") && !html.contains("<script"));
}

#[test]
fn a_report_has_a_key_for_each_of_many_nodes() {
    let mut scenario = built_in("broker-crash");
    scenario.nodes = 12;
    let html = page("many", &[run_and_report(scenario, 1)]);
    assert_eq!(html.matches("<span class=key").count(), 12);
}

#[test]
fn with_no_fault_every_post_is_acknowledged() {
    let scenario = Scenario::parse("duration = '2s'\n[[publisher]]\n[[http]]").unwrap();
    let run = simulate(&scenario, 1);
    assert_eq!(run.violations, []);
    assert!(run.history.publishers.len() > 30);
    assert!(
        run.history.published.iter().all(|sample| matches!(
            sample.outcome,
            tidings_sim::history::PublishOutcome::Stored(_)
        ))
    );
}
