//! Shows that each rule which no planted bug breaks can fail too. A run passes as it is, and is
//! caught once its history is altered, mostly so that it seems to have requested something that it
//! did not get.

use std::cmp::Reverse;

use tidings_protocol::wire::SkipReason;
use tidings_protocol::{Order, Priority, Reliability};
use tidings_sim::check::{Rule, check};
use tidings_sim::history::{DeadLetter, PublishOutcome, Purpose, RunRecord};
use tidings_sim::scenario::{Policy, Scenario, Span, Subscriber};
use tidings_sim::simulate;

/// A subscriber that executes samples at a quarter of the rate at which they are published.
const SLOW: &str = "work = '40ms'";

/// Runs a publisher and a subscriber with the given keys, and asserts that the run passes but
/// breaks the rule once `alter` has changed its history.
#[track_caller]
fn catches(rule: Rule, (publisher, subscriber): (&str, &str), alter: impl FnOnce(&mut RunRecord)) {
    let text = format!("duration = '4s'\n[[publisher]]\n{publisher}\n[[subscriber]]\n{subscriber}");
    let scenario = Scenario::parse(&text).unwrap();
    let mut run = simulate(&scenario, 1);
    assert_eq!(run.violations, []);
    alter(&mut run.history);
    let found = check(&run.history, &scenario, None);
    assert!(found.iter().any(|violation| violation.rule == rule), "{found:?}");
}

/// An alteration that changes what the first subscriber is recorded as having requested.
fn requests(option: impl FnOnce(&mut Subscriber)) -> impl FnOnce(&mut RunRecord) {
    |history| option(&mut history.subscriptions[0].subscriber)
}

fn millis(milliseconds: u64) -> Option<Span> {
    Some(Span::millis(milliseconds))
}

#[test]
fn ignoring_freshness_is_caught() {
    catches(Rule::Stale, ("", SLOW), requests(|subscriber| subscriber.freshness = millis(100)));
}

#[test]
fn ignoring_min_interval_or_latest_only_is_caught() {
    catches(
        Rule::Conflation,
        ("", ""),
        requests(|subscriber| subscriber.min_interval = millis(100)),
    );
    catches(Rule::Conflation, ("", SLOW), requests(|subscriber| subscriber.latest_only = true));
}

#[test]
fn losing_a_topics_last_sample_to_conflation_is_caught() {
    catches(Rule::Lost, ("", "min-interval = '100ms'"), |history| {
        history.subscriptions[0].deliveries.pop();
        history.subscriptions[0].executed.pop();
    });
}

#[test]
fn a_missing_or_early_deadline_event_is_caught() {
    catches(
        Rule::Deadline,
        ("rate = 1", ""),
        requests(|subscriber| subscriber.deadline = millis(200)),
    );
    let watched = ("rate = 1", "deadline = '200ms'");
    catches(Rule::Deadline, watched, requests(|subscriber| subscriber.deadline = millis(900)));
}

#[test]
fn a_missing_or_false_budget_event_is_caught() {
    catches(
        Rule::Budget,
        ("", SLOW),
        requests(|subscriber| subscriber.latency_budget = millis(150)),
    );
    catches(Rule::Budget, ("", "latency-budget = '1s'"), |history| {
        history.subscriptions[0].budget_was_broken = true;
    });
}

#[test]
fn granting_other_than_the_weaker_qos_is_caught() {
    let weaker = Some(Reliability::AtLeastOnce);
    catches(Rule::Granted, ("", ""), requests(|subscriber| subscriber.reliability = weaker));
}

#[test]
fn a_mismatch_that_either_end_misses_or_that_is_false_is_caught() {
    let short = ("order = 'none'", "order = 'total'");
    catches(Rule::Mismatch, short, |history| history.publishers[0].mismatches.clear());
    catches(Rule::Mismatch, short, |history| history.subscriptions[0].mismatches.clear());
    catches(Rule::Mismatch, short, requests(|subscriber| subscriber.order = Some(Order::None)));
    catches(Rule::Unwanted, short, requests(|subscriber| subscriber.strict = true));
}

#[test]
fn ignoring_priority_or_starving_the_low_one_is_caught() {
    let mixed = ("priorities = [0, 9]", SLOW);
    let serve_by = |key: fn(usize, Priority) -> Reverse<usize>| {
        move |history: &mut RunRecord| {
            let deliveries = &mut history.subscriptions[0].deliveries;
            let mut ids = Vec::from_iter(deliveries.iter().flat_map(|delivery| delivery.id));
            ids.sort_by_key(|&id| key(id, history.published[id].priority));
            for (delivery, id) in deliveries.iter_mut().zip(ids) {
                delivery.id = Some(id);
            }
        }
    };
    catches(Rule::Priority, mixed, serve_by(|id, _| Reverse(usize::MAX - id)));
    catches(Rule::Starved, mixed, serve_by(|_, priority| Reverse(priority.level().into())));
}

#[test]
fn a_missing_or_inflated_count_of_skipped_samples_is_caught() {
    let conflated = ("", "min-interval = '100ms'");
    catches(Rule::SilentSkip, conflated, |history| history.subscriptions[0].skipped.clear());
    catches(Rule::WrongCount, conflated, |history| {
        *history.subscriptions[0].skipped.get_mut(&SkipReason::Conflated).unwrap() += 1;
    });
}

#[test]
fn refusing_the_only_holder_of_a_publisher_name_is_caught() {
    catches(Rule::Refused, ("name = 'n'", ""), |history| history.published[0].was_refused = true);
}

#[test]
fn swapping_two_samples_of_a_flow_is_caught() {
    catches(Rule::OutOfOrder, ("", ""), |history| history.subscriptions[0].deliveries.swap(3, 4));
}

#[test]
fn a_sample_with_two_stamps_or_a_stamp_with_two_samples_is_caught() {
    catches(Rule::Stamp, ("", ""), |history| {
        let deliveries = &mut history.subscriptions[0].deliveries;
        deliveries[3].stamp = deliveries[4].stamp;
    });
    catches(Rule::Stamp, ("", ""), |history| {
        history.published[3].outcome = history.published[4].outcome
    });
}

#[test]
fn a_sample_in_doubt_that_only_some_brokers_have_is_caught() {
    catches(Rule::ReplicasDiffer, ("", ""), |history| {
        history.published[3].outcome = PublishOutcome::Unknown;
        let replay = history
            .subscriptions
            .iter_mut()
            .find(|subscription| matches!(subscription.purpose, Purpose::Replay));
        replay.unwrap().executed.retain(|&id| id != 3);
    });
}

#[test]
fn keeping_more_than_a_policy_allows_is_caught() {
    let kept =
        "[node.history]\ngrace = '50ms'\nupkeep = '50ms'\n[[policy]]\npattern = '#'\nall = true";
    let limits = [
        Policy { keep: millis(100), ..Policy::default() },
        Policy { last: Some(1), ..Policy::default() },
        Policy { max_bytes: Some(1000), ..Policy::default() },
    ];
    for policy in limits {
        catches(Rule::KeptTooLong, ("rate = 10", kept), |history| {
            history.policies[0] = Policy { pattern: "#".into(), ..policy }
        });
    }
}

#[test]
fn an_attempt_or_a_dead_letter_too_many_is_caught() {
    let group = ("", "member = { group = 'g' }");
    catches(Rule::Attempts, group, |history| {
        let again = history.subscriptions[0].deliveries[0];
        history.subscriptions[0].deliveries.push(again);
    });
    catches(Rule::Attempts, group, |history| {
        history.dead_letters.push(DeadLetter {
            group: "g".into(),
            id: Some(0),
            count: None,
            at: Span::millis(0).0,
        })
    });
}

#[test]
fn a_breach_of_mqtt_that_a_client_noted_is_caught() {
    catches(Rule::Mqtt, ("", "[[mqtt]]"), |history| {
        history.devices[0].protocol_errors.push("its session was gone".into())
    });
}

#[test]
fn a_repeat_or_a_swap_at_qos_1_that_no_resend_explains_is_caught() {
    let device = ("", "[[mqtt]]\nqos = 1\nversion = '3.1.1'");
    catches(Rule::Repeated, device, |history| {
        let again = history.devices[0].received[3];
        history.devices[0].received.push(again);
    });
    // The first copy came after the subscription and no disk was full, so the resend is no excuse.
    catches(Rule::OutOfOrder, device, |history| {
        history.devices[0].received.swap(3, 4);
        for sent in &mut history.devices[0].sent {
            sent.transmissions = 2;
        }
    });
}

#[test]
fn a_revoked_user_that_goes_on_receiving_is_caught() {
    let revoked = "denied = ['secret']\n[[action]]\nat = '3900ms'\nkind = 'revoke'\ntarget = 's1'";
    catches(Rule::Revoked, ("", revoked), |history| {
        history.actions[0].ended_at = Some(Span::millis(100).0)
    });
}

#[test]
fn a_stages_state_that_skips_or_repeats_a_count_is_caught() {
    let stage = ("", "member = { standby = 's', steps = true }");
    catches(Rule::Cursor, stage, |history| {
        history.dead_letters[3].count = history.dead_letters[2].count
    });
    catches(Rule::Cursor, stage, |history| history.dead_letters[3].count = Some(10_000));
}

#[test]
fn an_old_sample_after_a_seek_to_now_or_a_deletion_is_caught() {
    for kind in ["seek-to-now", "delete"] {
        let moved = format!(
            "member = {{ durable = 'd' }}\n[[action]]\nat = '1s'\nkind = '{kind}'\ntarget = 'd'"
        );
        catches(Rule::Seek, ("", &moved), |history| {
            let subscription = &mut history.subscriptions[0];
            subscription.deliveries[0].incarnation = subscription.incarnation;
            subscription.incarnations.last_entry().unwrap().get_mut().requested_at =
                history.actions[0].ended_at.unwrap();
        });
    }
}
