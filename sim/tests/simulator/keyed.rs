//! Buckets, ids, conditions, schedules and retries keep their promises in the built-in scenarios, and their
//! checkers object once the record of a good run is altered.

use std::time::Duration;

use tidings_protocol::Stamp;
use tidings_sim::check::{Rule, check};
use tidings_sim::history::{
    Caller, Content, KeyedOutcome, KeyedRecord, KeyedRequest, Operation, ReaderLog, ReaderStart,
    RunRecord, Sighting, StepKind,
};
use tidings_sim::scenario::Scenario;
use tidings_sim::simulate;

use crate::built_in;

/// Runs a built-in scenario, which must pass.
fn history_of(name: &str) -> RunRecord {
    let run = simulate(&built_in(name), 1);
    assert_eq!(run.violations, []);
    run.history
}

fn sightings(record: &KeyedRecord) -> impl Iterator<Item = &Sighting> {
    record.readers.iter().flat_map(|reader| &reader.sightings)
}

#[test]
fn contending_clients_meet_every_kind_of_outcome_and_stay_linearizable() {
    use KeyedOutcome::*;
    let record = history_of("bucket-failover").keyed;
    let has =
        |is_it: fn(&KeyedOutcome) -> bool| record.operations.iter().any(|one| is_it(&one.outcome));
    assert!(has(|outcome| matches!(outcome, Duplicate(_))));
    assert!(has(|outcome| matches!(outcome, IdReused(_))));
    assert!(has(|outcome| matches!(outcome, ConditionFailed(..))));
    assert!(has(|outcome| matches!(outcome, Value(Some(_)))));
    assert!(has(|outcome| *outcome == Unknown));
    for removal in [Content::Deleted, Content::Expired] {
        assert!(sightings(&record).any(|sighting| sighting.content == removal));
    }
}

#[test]
fn schedules_count_what_an_outage_made_them_miss_and_become_dead_letters_without_the_right() {
    let record = history_of("schedule-outage").keyed;
    let has_missed = |sighting: &Sighting| matches!(&sighting.content, Content::Fired(firing) if firing.missed > Some(0));
    assert!(sightings(&record).any(has_missed));
    assert!(sightings(&record).any(|sighting| sighting.topic == "$dead/$schedules"));
    assert!(
        record
            .readers
            .iter()
            .any(|reader| reader.caller.is_restored() && !reader.sightings.is_empty())
    );
}

#[test]
fn a_group_backs_off_through_a_failover_and_gets_its_dead_letters_back() {
    let history = history_of("retry-backoff");
    let members = &history.subscriptions[..2];
    assert!(members.iter().any(|member| !member.redriven.is_empty()));
    let mut refusals = members.iter().flat_map(|member| &member.refusals);
    assert!(refusals.any(|refusal| refusal.wait.is_none() && refusal.confirmed_at.is_some()));
}

/// Asserts that three seconds of these tables pass, and break the rule once `alter` has changed the history.
#[track_caller]
fn catches_in(rule: Rule, tables: &str, alter: impl FnOnce(&mut RunRecord)) {
    let scenario =
        Scenario::parse(&format!("duration = '3s'\n[[publisher]]\nrate = 20\n{tables}")).unwrap();
    let mut run = simulate(&scenario, 1);
    assert_eq!(run.violations, []);
    alter(&mut run.history);
    let found = check(&run.history, &scenario, None);
    assert!(found.iter().any(|violation| violation.rule == rule), "{found:?}");
}

/// Like [`catches_in`], for two keyed clients with this workload.
#[track_caller]
fn catches(rule: Rule, workload: &str, alter: impl FnOnce(&mut KeyedRecord)) {
    let watch = workload == "bucket";
    let table = format!(
        "[[keyed]]\ncount = 2\nrate = 40\ndelay = '200ms'\nwatch = {watch}\nworkload = '{workload}'"
    );
    catches_in(rule, &table, |history| alter(&mut history.keyed));
}

/// The last operation of a scenario's own client that passes `is_it`.
fn last_operation(record: &mut KeyedRecord, is_it: impl Fn(&Operation) -> bool) -> &mut Operation {
    record.operations.iter_mut().rfind(|one| one.caller == Caller::Client && is_it(one)).unwrap()
}

fn reader(record: &mut KeyedRecord, caller: Caller, start: ReaderStart) -> &mut ReaderLog {
    record
        .readers
        .iter_mut()
        .find(|reader| (reader.caller, reader.start) == (caller, start))
        .unwrap()
}

fn is_value(operation: &Operation) -> bool {
    matches!(operation.outcome, KeyedOutcome::Value(Some((_, None))))
}

/// Whether the operation is a stored write whose first step is a put, and that passes `is_it`.
fn is_stored_put(
    operation: &Operation,
    is_it: impl Fn(&[(String, Option<Stamp>)], usize) -> bool,
) -> bool {
    matches!((&operation.request, &operation.outcome), (KeyedRequest::Write(write), KeyedOutcome::Stored(_))
        if matches!(write.steps[0].kind, StepKind::Put { .. }) && is_it(&write.conditions, write.steps.len()))
}

#[test]
fn a_stale_read_is_caught_although_its_revision_and_value_agree() {
    catches(Rule::Linearizable, "bucket", |record| {
        let first = record.operations.iter().find(|one| is_value(one)).unwrap().clone();
        last_operation(record, |one| one.request == first.request).outcome = first.outcome;
    });
}

#[test]
fn a_read_that_misses_an_acknowledged_write_is_caught() {
    catches(Rule::Linearizable, "bucket", |record| {
        for operation in record.operations.iter_mut().filter(|one| is_value(one)) {
            operation.outcome = KeyedOutcome::Value(None);
        }
    });
}

#[test]
fn a_second_winner_of_one_condition_is_caught() {
    catches(Rule::Linearizable, "bucket", |record| {
        let is_swap = |one: &Operation| {
            is_stored_put(one, |conditions, _| matches!(conditions, [(_, Some(_))]))
        };
        let first = record.operations.iter().find(|one| is_swap(one)).unwrap().request.clone();
        let (KeyedRequest::Write(first), KeyedRequest::Write(last)) =
            (first, &mut last_operation(record, is_swap).request)
        else {
            unreachable!("both are writes")
        };
        last.conditions = first.conditions;
    });
}

#[test]
fn a_write_that_appears_after_it_was_refused_is_caught() {
    for outcome in [KeyedOutcome::Withdrawn, KeyedOutcome::ConditionFailed(0, None)] {
        catches(Rule::Unwanted, "bucket", |record| {
            last_operation(record, |one| is_stored_put(one, |_, _| true)).outcome = outcome;
        });
    }
}

#[test]
fn half_a_transaction_is_caught_even_if_its_outcome_is_unknown() {
    catches(Rule::Atomic, "bucket", |record| {
        let operation = last_operation(record, |one| is_stored_put(one, |_, steps| steps > 1));
        let KeyedOutcome::Stored(first) =
            std::mem::replace(&mut operation.outcome, KeyedOutcome::Unknown)
        else {
            unreachable!("the write was stored")
        };
        for reader in &mut record.readers {
            reader.sightings.retain(|sighting| sighting.stamp != first);
        }
    });
}

#[test]
fn a_key_that_expires_early_or_never_is_caught() {
    catches(Rule::Ttl, "bucket", |record| {
        for operation in record.operations.iter_mut().filter(|one| one.request.is_write()) {
            let KeyedRequest::Write(write) = &mut operation.request else { continue };
            for step in &mut write.steps {
                if let StepKind::Put { ttl: Some(ttl) } = &mut step.kind {
                    *ttl += Duration::from_millis(50);
                }
            }
        }
        record.operations.retain(|one| !matches!(one.request, KeyedRequest::Get(_)));
    });
    catches(Rule::Ttl, "bucket", |record| {
        let lasting = last_operation(record, |one| {
            matches!(one.outcome, KeyedOutcome::Value(Some((_, Some(_)))))
        });
        let audit = Operation { caller: Caller::Audit, ..lasting.clone() };
        record.operations.push(audit);
    });
}

#[test]
fn a_watch_that_misses_a_deletion_an_expiry_or_a_present_value_is_caught() {
    for removal in [Content::Deleted, Content::Expired] {
        catches(Rule::Watch, "bucket", |record| {
            let watch = reader(record, Caller::Client, ReaderStart::Values);
            watch.sightings.retain(|sighting| sighting.content != removal);
        });
    }
    catches(Rule::Watch, "bucket", |record| {
        reader(record, Caller::Audit, ReaderStart::Values).sightings.clear();
    });
}

#[test]
fn a_repeat_that_is_not_told_the_first_stamp_is_caught() {
    catches(Rule::Duplicate, "ids", |record| {
        let repeat =
            last_operation(record, |one| matches!(one.outcome, KeyedOutcome::Duplicate(_)));
        let KeyedOutcome::Duplicate(first) = repeat.outcome else { unreachable!("it is a repeat") };
        repeat.outcome = KeyedOutcome::Stored(first);
    });
}

#[test]
fn a_write_that_is_stamped_before_its_cause_or_an_earlier_write_is_caught() {
    let is_stored = |one: &Operation| matches!(one.outcome, KeyedOutcome::Stored(_));
    catches(Rule::Causal, "ids", |record| {
        let latest = sightings(record).map(|sighting| sighting.stamp).max();
        last_operation(record, is_stored).causal_past = latest;
    });
    catches(Rule::OutOfOrder, "conditions", |record| record.operations.reverse());
}

#[test]
fn a_schedule_that_vanishes_or_fires_after_its_cancellation_is_caught() {
    catches(Rule::Schedule, "schedules", |record| {
        for reader in &mut record.readers {
            reader.sightings.clear();
        }
    });
    catches(Rule::Schedule, "schedules", |record| {
        let replay = reader(record, Caller::Audit, ReaderStart::History);
        let last = replay.sightings.last().unwrap().clone();
        let Content::Fired(firing) = last.content else { unreachable!("only schedules publish") };
        let in_time = Stamp::new(last.stamp.time().previous(), last.stamp.lane());
        let cancellation =
            last_operation(record, |one| matches!(one.request, KeyedRequest::Cancel(_)));
        cancellation.request = KeyedRequest::Cancel(firing.name);
        cancellation.outcome = KeyedOutcome::Stored(in_time);
    });
}

#[test]
fn a_wrong_count_of_missed_due_times_is_caught() {
    catches(Rule::Schedule, "schedules", |record| {
        for sighting in record.readers.iter_mut().flat_map(|reader| &mut reader.sightings) {
            if let Content::Fired(firing) = &mut sighting.content {
                firing.missed = firing.missed.map(|missed| missed + 1);
            }
        }
    });
}

#[test]
fn a_waiting_sample_that_holds_up_other_keys_is_caught() {
    let group = "topics = ['a', 'b', 'c', 'd', 'e', 'f']\n[[subscriber]]\n\
        member = { group = 'g', keyed = true, refuses = 3, max-attempts = 2, backoff = ['600ms'] }";
    catches_in(Rule::HeldUp, group, |history| {
        let member = &mut history.subscriptions[0];
        let refused_at = member.refusals[0].at;
        for delivery in member.deliveries.iter_mut().filter(|delivery| delivery.at > refused_at) {
            delivery.at = delivery.at.max(refused_at + Duration::from_millis(600));
        }
    });
}

#[test]
fn a_dead_letter_that_a_redrive_leaves_behind_is_caught() {
    let group = "[[subscriber]]\nmember = { group = 'g', refuses = 20 }\n\
        [[action]]\nat = '2s'\nkind = 'redrive'\ntarget = 'g'";
    catches_in(Rule::Redrive, group, |history| history.subscriptions[0].redriven.clear());
}

#[test]
fn a_bad_keyed_table_gets_the_reason() {
    let cases = [
        ("[[keyed]]\nworkload = 'ids'\nwatch = true", "keyed.0.watch: needs the workload bucket"),
        ("[[keyed]]\nuser = true", "keyed.0.user: needs the workload schedules"),
        ("[[keyed]]\n[[keyed]]\nitems = 9", "keyed.1.name: all who share"),
        ("[[keyed]]\nbroker = 'n9'", "keyed.0.broker: the nodes are n1 to n3"),
        ("[[keyed]]\n[[subscriber]]\npatterns = ['$kv/#']", "keyed.0: no other client"),
        ("[[keyed]]\n[[action]]\nat = '1s'\nkind = 'deny'\ntarget = 'k1'", "that has `user`"),
        ("[[action]]\nat = '1s'\nkind = 'redrive'\ntarget = 'g'", "must be a shared group"),
        (
            "[[policy]]\npattern = '#'\nall = true\ndedup = '1s'",
            "policy.0.dedup: is simulated only",
        ),
    ];
    for (tables, reason) in cases {
        let error = Scenario::parse(&format!("[[publisher]]\n{tables}")).unwrap_err();
        assert!(error.contains(reason), "{error}");
    }
}
