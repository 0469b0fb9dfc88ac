//! Each planted bug is caught within 200 seeds, by the checker that should catch it.
#![cfg(debug_assertions)]

use tidings_protocol::planted::Bug;
use tidings_sim::check::Rule;
use tidings_sim::explore::{Failure, draw, try_seed};
use tidings_sim::simulate;

/// The search starts at a `likely` seed, which only saves time, and goes round.
fn catch(bug: Bug, rule: Rule, likely: u64) -> Failure {
    bug.plant();
    let breaks_rule = |failure: &Failure| failure.violations.iter().any(|found| found.rule == rule);
    let failure =
        (likely..=200).chain(1..likely).filter_map(|seed| try_seed(seed).err()).find(breaks_rule);
    failure
        .inspect(|failure| println!("{bug:?}: seed {}", failure.seed))
        .expect("the bug got through")
}

macro_rules! caught {
    ($($test:ident: $bug:ident breaks $rule:ident at $seed:literal,)+) => {
        $(#[test]
        fn $test() {
            catch(Bug::$bug, Rule::$rule, $seed);
        })+
    };
}

caught! {
    acknowledging_before_the_sync_loses_samples: AcknowledgeBeforeSync breaks Lost at 5,
    no_duplicate_check_repeats_samples: NoDuplicateCheck breaks Repeated at 2,
    no_gap_check_stalls_a_publisher: NoGapCheck breaks Stalled at 23,
    resuming_one_sample_late_breaks_cursors: ResumeLate breaks Cursor at 1,
    an_unfenced_replica_delivers_from_before_the_request: NoReadFencing breaks Unwanted at 78,
    believing_progress_early_breaks_cursors: EarlyProgress breaks Cursor at 1,
    a_cursor_that_runs_ahead_breaks_execution_timestamps: CursorAhead breaks ExecutionTimestamp at 31,
    withdrawing_a_sent_sample_delivers_what_was_not_stored: WithdrawSent breaks Unwanted at 3,
    ignoring_lifespans_delivers_expired_samples: NoExpiry breaks Expired at 1,
    an_unfiltered_replay_delivers_what_was_not_asked_for: UnfilteredReplay breaks Unwanted at 3,
    an_unscreened_replay_delivers_what_is_denied: UnscreenedReplay breaks Unwanted at 24,
    without_marks_ordered_samples_stall: NoMarks breaks Stalled at 1,
    stamping_without_the_causal_past_puts_effects_first: NoCausalWait breaks Causal at 50,
    not_waiting_for_other_lanes_puts_effects_first: NoWatermark breaks Causal at 15,
    not_waiting_for_other_lanes_breaks_the_one_sequence: NoWatermark breaks Total at 15,
    ignoring_pins_removes_what_a_name_needs: NoPins breaks RemovedEarly at 43,
    a_gap_that_is_not_told_is_a_loss: SilentGap breaks Lost at 3,
    dropping_a_tombstone_early_brings_an_older_value_back: EarlyTombstone breaks Selection at 8,
    working_on_one_key_at_once_breaks_its_order: NoKeyOrder breaks KeyOrder at 59,
    an_unfenced_holder_is_never_told: NoHolderFencing breaks Fencing at 19,
    unchecked_history_serves_damage: NoChecksums breaks Unwanted at 61,
    a_feed_that_is_thinned_by_old_interest_loses_samples: StaleInterest breaks Lost at 64,
    an_unfenced_name_has_two_holders: NoNameFencing breaks Fencing at 2,
    unrecorded_packet_ids_store_qos_2_twice: NoPacketIds breaks Repeated at 8,
    sending_before_the_session_is_saved_repeats_qos_2: SendBeforeSave breaks Repeated at 8,
    a_session_that_nobody_closes_keeps_its_will: NoOrphans breaks Will at 8,
    a_step_that_is_stored_twice_repeats_its_outputs: RepeatedStep breaks Repeated at 8,
}

#[test]
fn a_failure_shrinks_to_fewer_faults_that_still_fail() {
    let failure = catch(Bug::NoDuplicateCheck, Rule::Repeated, 2);
    let shrunken = failure.shrink();
    assert!(shrunken.faults.len() < draw(failure.seed).faults.len());
    assert!(!simulate(&shrunken, failure.seed).violations.is_empty());
}
