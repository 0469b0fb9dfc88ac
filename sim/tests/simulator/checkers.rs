//! Each QoS checker can fail. A run passes as it was, and is caught once its record is altered,
//! mostly so that it seems to have requested something that it did not get.

use std::cmp::Reverse;

use tidings_client::{Order, Priority, Reliability, SkipReason};
use tidings_sim::check::{Rule, check};
use tidings_sim::history::History;
use tidings_sim::scenario::{Scenario, Span, Subscriber};
use tidings_sim::simulate;

/// It takes a quarter of what is published.
const SLOW: &str = "work = '40ms'";

#[track_caller]
fn catches(rule: Rule, (publisher, subscriber): (&str, &str), alter: impl FnOnce(&mut History)) {
    let text = format!("duration = '4s'\n[[publisher]]\n{publisher}\n[[subscriber]]\n{subscriber}");
    let scenario = Scenario::parse(&text).unwrap();
    let mut run = simulate(&scenario, 1);
    assert_eq!(run.violations, []);
    alter(&mut run.history);
    let found = check(&run.history, &scenario, None);
    assert!(found.iter().any(|violation| violation.rule == rule), "{found:?}");
}

fn requests(option: impl FnOnce(&mut Subscriber)) -> impl FnOnce(&mut History) {
    |history| option(&mut history.readings[0].wants)
}

fn millis(milliseconds: u64) -> Option<Span> {
    Some(Span::millis(milliseconds))
}

#[test]
fn ignoring_freshness_is_caught() {
    catches(Rule::Stale, ("", SLOW), requests(|wants| wants.freshness = millis(100)));
}

#[test]
fn ignoring_min_interval_or_latest_only_is_caught() {
    catches(Rule::Conflation, ("", ""), requests(|wants| wants.min_interval = millis(100)));
    catches(Rule::Conflation, ("", SLOW), requests(|wants| wants.latest_only = true));
}

#[test]
fn losing_a_topics_last_sample_to_conflation_is_caught() {
    catches(Rule::Lost, ("", "min-interval = '100ms'"), |history| {
        history.readings[0].deliveries.pop();
        history.readings[0].executed.pop();
    });
}

#[test]
fn a_missing_or_early_deadline_event_is_caught() {
    catches(Rule::Deadline, ("rate = 1", ""), requests(|wants| wants.deadline = millis(200)));
    let watched = ("rate = 1", "deadline = '200ms'");
    catches(Rule::Deadline, watched, requests(|wants| wants.deadline = millis(900)));
}

#[test]
fn a_missing_or_false_budget_event_is_caught() {
    catches(Rule::Budget, ("", SLOW), requests(|wants| wants.latency_budget = millis(150)));
    catches(Rule::Budget, ("", "latency-budget = '1s'"), |history| {
        history.readings[0].budget_was_broken = true;
    });
}

#[test]
fn granting_other_than_the_weaker_qos_is_caught() {
    let weaker = Some(Reliability::AtLeastOnce);
    catches(Rule::Granted, ("", ""), requests(|wants| wants.reliability = weaker));
}

#[test]
fn a_mismatch_that_either_end_misses_or_that_is_false_is_caught() {
    let short = ("order = 'none'", "order = 'total'");
    catches(Rule::Mismatch, short, |history| history.speakers[0].mismatches.clear());
    catches(Rule::Mismatch, short, |history| history.readings[0].mismatches.clear());
    catches(Rule::Mismatch, short, requests(|wants| wants.order = Some(Order::None)));
    catches(Rule::Unwanted, short, requests(|wants| wants.strict = true));
}

#[test]
fn ignoring_priority_or_starving_the_low_one_is_caught() {
    let mixed = ("priorities = [0, 9]", SLOW);
    let serve_by = |key: fn(usize, Priority) -> Reverse<usize>| {
        move |history: &mut History| {
            let deliveries = &mut history.readings[0].deliveries;
            let mut ids = Vec::from_iter(deliveries.iter().flat_map(|delivery| delivery.id));
            ids.sort_by_key(|&id| key(id, history.published[id].priority));
            deliveries.iter_mut().zip(ids).for_each(|(delivery, id)| delivery.id = Some(id));
        }
    };
    catches(Rule::Priority, mixed, serve_by(|id, _| Reverse(usize::MAX - id)));
    catches(Rule::Starved, mixed, serve_by(|_, priority| Reverse(priority.level().into())));
}

#[test]
fn a_missing_or_inflated_count_of_skipped_samples_is_caught() {
    let conflated = ("", "min-interval = '100ms'");
    catches(Rule::SilentSkip, conflated, |history| history.readings[0].skipped.clear());
    catches(Rule::WrongCount, conflated, |history| {
        *history.readings[0].skipped.get_mut(&SkipReason::Conflated).unwrap() += 1;
    });
}

#[test]
fn refusing_a_names_only_holder_is_caught() {
    catches(Rule::Refused, ("name = 'n'", ""), |history| history.published[0].was_refused = true);
}
