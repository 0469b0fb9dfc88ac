//! The cores keep their promises in random scenarios.

use tidings_sim::explore::{draw_plain, try_seed};
use tidings_sim::simulate;

fn explore(seeds: impl IntoIterator<Item = u64>) {
    let failures: Vec<_> = seeds.into_iter().filter_map(|seed| try_seed(seed).err()).collect();
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn random_scenarios_keep_every_guarantee() {
    explore(1..=100);
}

#[test]
fn more_random_scenarios_keep_every_guarantee() {
    explore(101..=200);
}

#[test]
fn seeds_that_once_failed_pass() {
    let slow_disk_outlasting_its_fault = 919;
    let stale_heartbeats_holding_back_the_clock = 6525;
    let expiry_during_a_subscribers_crash = 7070;
    for seed in [
        slow_disk_outlasting_its_fault,
        stale_heartbeats_holding_back_the_clock,
        expiry_during_a_subscribers_crash,
    ] {
        assert_eq!(simulate(&draw_plain(seed), seed).violations, []);
    }
}

#[test]
fn history_seeds_that_once_failed_pass() {
    let (pins_under_an_exception, expiry_before_a_permit, a_cut_that_only_a_follower_needs) =
        (73, 288, 589);
    let (waiting_for_room_in_vain, two_drafts_with_one_name, old_cuts_over_new_files) =
        (1549, 1928, 6138);
    let counts_after_a_convoy_disbands = 754;
    explore([
        counts_after_a_convoy_disbands,
        pins_under_an_exception,
        expiry_before_a_permit,
        a_cut_that_only_a_follower_needs,
        waiting_for_room_in_vain,
        two_drafts_with_one_name,
        old_cuts_over_new_files,
    ]);
}

#[test]
fn membership_seeds_that_once_failed_pass() {
    let learners_that_were_still_being_probed = [674, 1214];
    explore(learners_that_were_still_being_probed);
    let a_new_store_that_knew_nobody_to_repair_from = [4350];
    explore(a_new_store_that_knew_nobody_to_repair_from);
    let upkeep_that_never_paused_for_replicas_to_be_discarded = [5544];
    explore(upkeep_that_never_paused_for_replicas_to_be_discarded);
    let a_drain_that_was_held_up_until_after_its_resume = [2164];
    explore(a_drain_that_was_held_up_until_after_its_resume);
    let (a_voter_that_was_forgotten, a_removal_while_the_spare_was_down) = (103_742, 104_742);
    explore([a_voter_that_was_forgotten, a_removal_while_the_spare_was_down]);
    let a_removal_while_the_spare_was_drained = [204_598];
    explore(a_removal_while_the_spare_was_drained);
}

#[test]
fn mqtt_seeds_that_once_failed_pass() {
    let (resent_after_a_refusal, resent_from_before_a_subscription) = (71, 343);
    let (refused_only_when_resent, a_cut_off_broker_that_opened_a_session_twice) = (2975, 3507);
    explore([
        resent_after_a_refusal,
        resent_from_before_a_subscription,
        refused_only_when_resent,
        a_cut_off_broker_that_opened_a_session_twice,
    ]);
    let a_will_that_fell_due_as_the_run_was_ending = [301_945];
    explore(a_will_that_fell_due_as_the_run_was_ending);
}

#[test]
fn a_busy_key_is_drawn_no_faster_than_a_far_member_can_take_it() {
    explore([409_998]);
}

#[test]
fn superseded_samples_go_though_a_newer_one_expired_first() {
    explore([501_459, 502_803]);
}

#[test]
fn a_frame_on_a_spare_link_to_a_removed_node_does_no_harm() {
    explore([601_588]);
}

#[test]
fn a_new_holder_of_a_name_hears_of_a_mismatch_too() {
    explore([8981]);
}

#[test]
fn a_node_that_has_missed_a_new_right_does_not_deny_a_subscription() {
    explore([100_302]);
}

#[test]
fn a_repair_begins_though_a_new_leader_replaced_the_tail() {
    explore([100_875]);
}

#[test]
fn a_lane_without_a_majority_leaves_few_segments_to_fetch() {
    explore([106_753]);
}

#[test]
fn a_log_cut_short_during_power_loss_does_not_outvote_a_whole_one() {
    explore([104_921, 208_351]);
    let two_that_lagged_and_lost_sight_of_the_leader_as_they_fetched_its_log = [509_619];
    explore(two_that_lagged_and_lost_sight_of_the_leader_as_they_fetched_its_log);
}
