//! The phases of one run: the warm-up in which clients connect, publishing under faults, recovery, and then
//! the audits, which are subscriptions that read the stored samples again so that they can be checked.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use super::engine::Engine;
use super::restore::replay_backup;
use crate::check::{Rule, Violation, check, is_incomplete};
use crate::history::RunRecord;
use crate::scenario::{ActionKind, Scenario};
use crate::timeline::Timeline;

/// How long a run goes on once nothing is missing, so that late repeats are caught.
const LINGER: Duration = Duration::from_millis(300);

/// Compaction waits this long for a backup whose client has gone to another broker.
const BACKUP_LEASE: Duration = Duration::from_secs(30);

/// How long a run waits for the gap that follows a truncated log. A replica reports samples that
/// only it held once their publishers have had 5 s to send them again.
const TRUNCATION_REPORT: Duration = Duration::from_secs(6);

/// The result of running one scenario with one seed.
#[derive(Debug)]
pub struct Run {
    /// The seed that repeats this run.
    pub seed: u64,
    /// What the clients did and saw.
    pub history: RunRecord,
    /// What happened inside the cluster.
    pub timeline: Timeline,
    /// The first breach of each rule that was broken. Empty if the run passed.
    pub violations: Vec<Violation>,
    /// A hash of every event, by which two runs can be compared. A live run has none.
    pub trace_hash: Option<u64>,
}

/// Runs a valid scenario and checks every guarantee. A panic in the cores becomes a violation.
pub fn simulate(scenario: &Scenario, seed: u64) -> Run {
    let mut engine = Engine::new(scenario, seed, Duration::ZERO);
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        publish(&mut engine, scenario)?;
        recover_and_audit(&mut engine, scenario)
    }));
    let outcome = outcome.unwrap_or_else(|panic| {
        let formatted = panic.downcast_ref::<String>().map(String::as_str);
        let text = formatted.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
        Err(Violation { rule: Rule::Crashed, detail: format!("a panic: {text}") })
    });
    let (history, timeline, trace_hash) = engine.finish();
    let violations = check(&history, scenario, outcome.err());
    Run { seed, history, timeline, violations, trace_hash: Some(trace_hash) }
}

/// Runs a valid scenario that has only native clients, and returns examples of the frames that were sent.
/// Panics if the run is cut short.
pub fn sample_frames(scenario: &Scenario, seed: u64) -> Vec<Vec<u8>> {
    let mut engine = Engine::new(scenario, seed, Duration::ZERO);
    engine.begin_sampling_frames();
    publish(&mut engine, scenario).expect("the run is sound");
    engine.into_frame_samples()
}

/// Runs the warm-up, and then the time in which clients publish and faults occur.
fn publish(engine: &mut Engine<'_>, scenario: &Scenario) -> Result<(), Violation> {
    if scenario.warm_up {
        engine.warm_up()?;
    }
    engine.schedule_faults();
    engine.run_until(Duration::ZERO)?;
    // This resets the counters, so that the second call leaves out the warm-up's traffic.
    engine.record_traffic();
    // A node that is down sends no heartbeats, so they are counted before any fault if possible.
    engine.run_until(if scenario.warm_up { Duration::ZERO } else { scenario.duration.0 })?;
    engine.record_heartbeat_rate();
    engine.run_until(scenario.duration.0)?;
    engine.record_traffic();
    Ok(())
}

/// Waits for the cluster to recover, and then reads history again so that it can be checked.
fn recover_and_audit(engine: &mut Engine<'_>, scenario: &Scenario) -> Result<(), Violation> {
    let has_backup = scenario.actions.iter().any(|action| action.kind == ActionKind::Backup);
    let trimming_time =
        scenario.trimming_time() + if has_backup { BACKUP_LEASE } else { Duration::ZERO };
    let timeout = engine.history().recovery_timeout(scenario)
        + if scenario.trims() { trimming_time } else { Duration::ZERO };
    let deadline = scenario.duration.0 + timeout;
    let stalled = |what: &str| Violation {
        rule: Rule::Stalled,
        detail: format!("{what} {timeout:?} after the publishing ended"),
    };
    let is_complete = |engine: &Engine<'_>| !is_incomplete(engine.history(), scenario);

    if !engine.wait_for(deadline, Engine::publishers_have_settled)? {
        return Err(stalled("a publisher or keyed client still lacked an outcome"));
    }
    if !engine.wait_for(deadline, |engine| engine.why_not_converged().is_none())? {
        return Err(stalled(&engine.why_not_converged().unwrap_or_default()));
    }
    if scenario.may_lose_log_end() {
        engine.run_until(engine.now() + TRUNCATION_REPORT)?;
    }
    replay_backup(engine, scenario)?;
    if scenario.trims() {
        // History is trimmed only once the subscribers have it, so the audits wait for both.
        engine.history_mut().mark_audit_point();
        if !engine.wait_for(deadline, is_complete)? {
            return Ok(());
        }
        engine.run_until(engine.now() + trimming_time)?;
    }

    let audits = engine.start_audits();
    let open_audit = |engine: &Engine<'_>| {
        audits.clone().find(|&audit| engine.history().subscriptions[audit].ended.is_none())
    };
    engine.wait_for(deadline, |engine| open_audit(engine).is_none())?;
    if let Some(audit) = open_audit(engine) {
        return Err(stalled(&format!(
            "{} had not ended",
            engine.history().subscriptions[audit].name
        )));
    }
    if !engine.wait_for(deadline, Engine::publishers_have_settled)? {
        return Err(stalled("an audit of the keyed topics had not ended"));
    }
    // A will can fall due while the run lingers. The checkers report whatever is missing after this.
    while engine.wait_for(deadline, is_complete)? {
        engine.run_until(engine.now() + LINGER)?;
        if is_complete(engine) {
            break;
        }
    }
    Ok(())
}
