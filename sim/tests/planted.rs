//! Each planted bug is caught within 200 seeds, by the checker that should catch it.
#![cfg(debug_assertions)]

use tidings_protocol::planted::Bug;
use tidings_sim::check::Rule;
use tidings_sim::explore::{Failure, draw, try_seed};
use tidings_sim::scenario::Scenario;
use tidings_sim::simulate;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Plants the bug, and returns the first of 200 seeds that breaks the rule. The search starts at a
/// `likely` seed, which only saves time, and wraps around.
fn catch(bug: Bug, rule: Rule, likely: u64) -> Failure {
    bug.plant();
    let breaks_rule = |failure: &Failure| failure.violations.iter().any(|found| found.rule == rule);
    let failure =
        (likely..=200).chain(1..likely).filter_map(|seed| try_seed(seed).err()).find(breaks_rule);
    let failure = failure.expect("the bug got through");
    println!("{bug:?}: seed {}", failure.seed);
    failure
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
    acknowledging_before_the_sync_loses_samples: AcknowledgeBeforeSync breaks Lost at 19,
    no_duplicate_check_repeats_samples: NoDuplicateCheck breaks Repeated at 2,
    no_gap_check_stalls_a_publisher: NoGapCheck breaks Stalled at 24,
    resuming_one_sample_late_breaks_cursors: ResumeLate breaks Cursor at 1,
    an_unfenced_replica_delivers_from_before_the_request: NoReadFencing breaks Unwanted at 81,
    believing_progress_early_breaks_cursors: EarlyProgress breaks Cursor at 1,
    a_cursor_that_runs_ahead_breaks_execution_timestamps: CursorAhead breaks ExecutionTimestamp at 196,
    withdrawing_a_sent_sample_delivers_what_was_not_stored: WithdrawSent breaks Unwanted at 11,
    ignoring_lifespans_delivers_expired_samples: NoExpiry breaks Expired at 1,
    an_unfiltered_replay_delivers_what_was_not_asked_for: UnfilteredReplay breaks Unwanted at 3,
    a_replay_with_no_topic_acl_delivers_what_is_denied: ReplayIgnoresAcl breaks Unwanted at 30,
    without_marks_ordered_samples_stall: NoMarks breaks Stalled at 1,
    stamping_without_the_causal_past_puts_effects_first: NoCausalWait breaks Causal at 50,
    not_waiting_for_other_lanes_puts_effects_first: NoWatermark breaks Causal at 15,
    not_waiting_for_other_lanes_breaks_the_one_sequence: NoWatermark breaks Total at 15,
    ignoring_pins_removes_what_a_consumer_group_needs: NoPins breaks RemovedEarly at 43,
    a_gap_that_is_not_told_is_a_loss: SilentGap breaks Lost at 3,
    working_on_one_key_at_once_breaks_its_order: NoKeyOrder breaks KeyOrder at 59,
    an_unfenced_holder_is_never_told: NoHolderFencing breaks Fencing at 24,
    unchecked_history_serves_damage: NoChecksums breaks Unwanted at 161,
    a_feed_that_is_thinned_by_old_interest_loses_samples: StaleInterest breaks Lost at 142,
    an_unfenced_publisher_name_has_two_holders: NoNameFencing breaks Fencing at 2,
    unrecorded_packet_ids_store_qos_2_twice: NoPacketIds breaks Repeated at 8,
    sending_before_the_mqtt_session_is_saved_repeats_qos_2: SendBeforeSave breaks Repeated at 8,
    an_mqtt_session_that_nobody_closes_keeps_its_will: NoOrphans breaks Will at 8,
    a_step_that_is_stored_twice_repeats_its_outputs: RepeatedStep breaks Repeated at 75,
    leading_before_the_log_is_applied_repeats_outputs: LeadBeforeApplied breaks Repeated at 7,
    a_replica_that_answers_at_once_gives_stale_values: StaleKeyReads breaks Linearizable at 33,
    ignoring_uncommitted_writes_lets_two_win_one_condition: NoPendingWrites breaks Linearizable at 11,
    ignoring_uncommitted_writes_stores_an_id_twice: NoPendingWrites breaks Duplicate at 10,
    a_leader_that_forgets_ids_stores_them_again: ForgottenIds breaks Duplicate at 10,
    a_schedule_that_stays_pending_fires_again: RepeatedSchedule breaks Schedule at 10,
    firing_before_the_due_time_is_early: EarlySchedule breaks Early at 10,
    retrying_at_once_cuts_the_back_off_short: EarlyRetry breaks Backoff at 16,
    taking_over_before_the_keys_are_current_breaks_a_stage: StaleKeys breaks KeyedState at 4,
    keys_that_outlive_a_reset_count_inputs_twice: KeysSurviveReset breaks KeyedState at 4,
}

/// Asserts that the scenario passes as it is, and breaks the rule within 200 seeds once the bug is
/// planted. The search starts at the seed on the scenario's first line, if there is one.
fn catch_in(scenario: &str, bug: Bug, rule: Rule) {
    let likely = scenario.lines().next().and_then(|line| line.split_once("--seed "));
    let likely = likely.map_or(1, |(_, seed)| seed.parse().unwrap());
    let scenario = Scenario::parse(scenario).unwrap();
    assert_eq!(simulate(&scenario, likely).violations, []);
    bug.plant();
    let breaks_rule =
        |&seed: &u64| simulate(&scenario, seed).violations.iter().any(|found| found.rule == rule);
    let seed = (likely..likely + 200).find(breaks_rule).expect("the bug got through");
    println!("{bug:?}: seed {seed}");
}

macro_rules! regressions {
    ($($test:ident: $file:literal with $bug:ident breaks $rule:ident,)+) => {
        $(#[test]
        fn $test() {
            catch_in(include_str!(concat!("../regressions/", $file, ".toml")), Bug::$bug, Rule::$rule);
        })+
    };
}

regressions! {
    without_a_unanimous_pre_vote_a_short_log_wins: "truncated-log-in-election" with NoUnanimousPreVote breaks Lost,
    a_truncation_that_is_not_told_is_a_loss: "truncated-log-after-roll-call" with SilentTruncation breaks Lost,
    doubting_a_log_after_a_mere_kill_gives_a_false_gap: "late-leader-after-kill" with EveryRestartInDoubt breaks Unwanted,
    joining_a_catch_up_within_a_page_loses_samples: "late-joiner-of-catch-up" with LateJoinerSkips breaks Lost,
    leaving_before_the_successor_is_ready_costs_the_majority: "removal-with-drained-spare" with NoSuccessor breaks Stalled,
    forgetting_a_voter_costs_the_majority: "removal-of-unsettled-voter" with ForgottenVoter breaks Stalled,
    a_segment_that_is_never_sealed_is_never_repaired: "repair-after-replaced-tail" with LostSegmentRoll breaks Stalled,
    maintenance_that_never_pauses_keeps_old_replicas: "former-store-on-slow-disk" with NoMaintenancePause breaks Stalled,
    following_late_heartbeats_loses_samples: "late-heartbeat-then-silence" with LateHeartbeat breaks Lost,
    a_lead_that_outlives_its_cause_expires_samples_early: "lead-from-one-wrong-clock" with LeadOutlivesRise breaks Lost,
    following_a_clock_that_nobody_can_outvote_loses_samples: "wrong-clock-while-a-node-is-down" with FollowsLoneClock breaks Lost,
    a_report_with_an_earlier_ones_number_hides_a_gap: "gap-report-of-a-new-coordinator" with ReusedLossNumbers breaks Lost,
    a_new_store_that_asks_nobody_gives_history_up: "damage-on-new-store" with NoRepairPeers breaks RemovedEarly,
    replaying_from_a_lagging_replica_gives_purged_samples: "replay-before-a-purge" with UnfencedReplay breaks Purged,
    ids_that_age_with_a_jump_of_the_clocks_are_stored_again: "id-as-the-clocks-jump" with AgeFollowsJumps breaks Duplicate,
    a_restart_with_no_saved_age_does_not_follow_a_jump: "restart-of-a-new-node-after-a-jump" with AgeFollowsJumps breaks Duplicate,
    dropping_a_tombstone_early_brings_an_older_value_back: "cleared-value-and-new-store" with EarlyTombstone breaks Selection,
}

/// Two seconds of one publisher, with the given keys and tables.
fn with_publisher(rest: &str) -> String {
    format!("duration = '2s'\n[[publisher]]\n{rest}")
}

fn action(kind: &str, target: &str) -> String {
    format!("[[action]]\nat = '1s'\nkind = '{kind}'\ntarget = '{target}'\n")
}

#[test]
fn a_follower_that_reads_on_past_compacted_keys_is_caught() {
    let scenario = include_str!("../scenarios/keyed-stage.toml");
    catch_in(scenario, Bug::SilentChangelogGap, Rule::KeyedState);
}

#[test]
fn a_member_that_links_to_a_copy_of_a_removed_node_is_caught() {
    catch_in(include_str!("../scenarios/impostor.toml"), Bug::AnyNodeKey, Rule::Impostor);
}

#[test]
fn a_node_that_goes_on_dialling_an_old_address_is_caught() {
    let moves = "[[fault]]\nat = '500ms'\nkind = 'move'\ntargets = ['n1', 'n2']\nfor = '200ms'";
    catch_in(&with_publisher(moves), Bug::StaleAddress, Rule::Stalled);
}

#[test]
fn a_new_leader_that_forgets_the_waiting_retries_is_caught() {
    catch_in(include_str!("../scenarios/retry-backoff.toml"), Bug::ForgottenRetries, Rule::Backoff);
}

#[test]
fn redriving_a_dead_letter_twice_is_caught() {
    catch_in(include_str!("../scenarios/retry-backoff.toml"), Bug::RepeatedRedrive, Rule::Redrive);
}

#[test]
fn a_backup_that_lacks_a_lane_is_caught() {
    let scenario = "node.lanes = 1\n".to_owned() + &with_publisher(&action("backup", ""));
    catch_in(&scenario, Bug::PartialBackup, Rule::Backup);
}

#[test]
fn a_purge_that_is_confirmed_early_is_caught() {
    let scenario = with_publisher("[[subscriber]]\nat = '1100ms'\nsince-start = true\n")
        + &action("purge", "#");
    catch_in(&scenario, Bug::EarlyPurge, Rule::Purged);
}

#[test]
fn a_seek_that_does_nothing_is_caught() {
    let scenario = with_publisher("[[subscriber]]\nmember = { durable = 'd' }\n")
        + &action("seek-to-start", "d");
    catch_in(&scenario, Bug::IdleSeek, Rule::Seek);
}

#[test]
fn a_revocation_that_closes_nothing_is_caught() {
    let scenario =
        with_publisher("[[subscriber]]\ndenied = ['secret']\n") + &action("revoke", "s1");
    catch_in(&scenario, Bug::StaleGrants, Rule::Revoked);
}

#[test]
fn a_rate_that_only_the_library_keeps_is_caught() {
    catch_in(
        &with_publisher("count = 3\nbroker = 'n1'\nrate = 40\nquota = 20"),
        Bug::NoRateLimit,
        Rule::Quota,
    );
}

#[test]
fn an_event_stream_that_starts_over_is_caught() {
    let reset = "[[http]]\n[[fault]]\nat = '1s'\nkind = 'reset'\ntargets = ['n1', 'n2', 'n3']";
    catch_in(&with_publisher(reset), Bug::NoLastEventId, Rule::Cursor);
}

#[test]
fn cluster_time_that_stands_still_delivers_expired_samples() {
    let step = "lifespan = '200ms'\n[[subscriber]]\nat = '1900ms'\nsince-start = true\n\
        [[fault]]\nat = '500ms'\nkind = 'clock-back'\ntargets = ['n1', 'n2', 'n3']\nby = '1h'";
    catch_in(&with_publisher(step), Bug::StalledClock, Rule::Expired);
}

#[test]
fn a_failure_shrinks_to_fewer_faults_that_still_fail() {
    let failure = catch(Bug::NoDuplicateCheck, Rule::Repeated, 2);
    let shrunken = failure.shrink();
    assert!(shrunken.faults.len() < draw(failure.seed).faults.len());
    assert!(!simulate(&shrunken, failure.seed).violations.is_empty());
}

#[test]
fn stamping_retained_writes_by_one_lane_lets_an_older_one_win() {
    let step = "count = 3\nretain = true\nrate = 200\n\
        [[fault]]\nat = '1s'\nkind = 'clock-forward'\ntargets = ['n1', 'n2', 'n3']\nby = '500ms'";
    catch_in(&with_publisher(step), Bug::UnorderedRetained, Rule::RetainedOrder);
}

#[test]
fn a_parked_subscription_that_skips_samples_is_caught() {
    let costly = "rate = 500\nburst = 12\n[[subscriber]]\npercent = 90\nidle-terms = 300";
    let scenario = "machine.slice = 1\n".to_owned() + &with_publisher(costly);
    catch_in(&scenario, Bug::ParkedSkips, Rule::Lost);
}

#[test]
fn a_reader_that_is_never_given_memory_again_is_caught() {
    let late = "size = '2kB'\n[[subscriber]]\ncount = 4\nat = '1900ms'\nsince-start = true";
    let scenario = "node.limits.memory = '8KiB'\n".to_owned() + &with_publisher(late);
    catch_in(&scenario, Bug::NoMemoryWakeUp, Rule::Stalled);
}

#[test]
fn evicting_what_a_consumer_group_awaits_is_caught() {
    let absent = "size = '1kB'\n[[subscriber]]\nmember = { durable = 'd' }\n\
        [[fault]]\nat = '200ms'\nkind = 'crash'\ntargets = ['s1']\nfor = '1700ms'";
    let full = "small-logs = true\nnode.history = { limit = '100KiB', upkeep = '60ms', grace = '100ms' }\n";
    catch_in(&(full.to_owned() + &with_publisher(absent)), Bug::EvictsAwaited, Rule::RemovedEarly);
}

#[test]
fn history_that_ages_with_a_jump_of_the_clocks_is_caught() {
    let step = "[[subscriber]]\nat = '1900ms'\nsince-start = true\n\
        [[fault]]\nat = '500ms'\nkind = 'clock-forward'\ntargets = ['n1', 'n2', 'n3']\nby = '1h'";
    let brief =
        "small-logs = true\nnode.history = { keep = '10m', upkeep = '60ms', grace = '100ms' }\n";
    catch_in(&(brief.to_owned() + &with_publisher(step)), Bug::AgeFollowsJumps, Rule::RemovedEarly);
}
