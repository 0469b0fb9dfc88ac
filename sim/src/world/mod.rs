//! One simulated run: faults while the publishers publish, then healing, then the audits.

mod actions;
mod agenda;
mod device;
mod disk;
mod engine;
mod host;
mod http_client;
mod member;
mod members;
mod mqtt3;
mod network;
mod observer;
mod operator;
mod paths;
mod publisher;
mod restore;
mod server;
mod sockets;
mod solo;
mod stage;
mod subscriber;
mod turns;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use self::engine::Engine;
pub use self::solo::play_packets;
use crate::check::{Rule, Violation, check, is_incomplete};
use crate::history::History;
use crate::scenario::{ActionKind, Scenario};
use crate::timeline::Timeline;

/// How often a run that is waiting looks whether it may go on.
const LOOK_EVERY: Duration = Duration::from_millis(50);
/// How long a run goes on once nothing is missing, to catch repeats.
const LINGER: Duration = Duration::from_millis(300);

/// Compaction waits this long for a backup whose client has gone to another broker.
const BACKUP_LEASE: Duration = Duration::from_secs(30);

/// A replica reports samples that only it held once their publishers have had 5 s to send them again.
const TRUNCATION_REPORT: Duration = Duration::from_secs(6);

/// What came of one scenario and one seed.
#[derive(Debug)]
pub struct Run {
    pub seed: u64,
    pub history: History,
    pub timeline: Timeline,
    pub violations: Vec<Violation>,
    /// Of every event. A live run has none.
    pub trace_hash: Option<u64>,
}

pub fn simulate(scenario: &Scenario, seed: u64) -> Run {
    let mut engine = Engine::new(scenario, seed, Duration::ZERO);
    let played =
        catch_unwind(AssertUnwindSafe(|| play(&mut engine, scenario))).unwrap_or_else(|panic| {
            let text = panic
                .downcast_ref::<String>()
                .map(String::as_str)
                .or(panic.downcast_ref::<&str>().copied());
            Err(Violation {
                rule: Rule::Crashed,
                detail: format!("a panic: {}", text.unwrap_or_default()),
            })
        });
    let (history, timeline, trace_hash) = engine.finish();
    let violations = check(&history, scenario, played.err());
    Run { seed, history, timeline, violations, trace_hash: Some(trace_hash) }
}

fn play(engine: &mut Engine<'_>, scenario: &Scenario) -> Result<(), Violation> {
    engine.warm_up()?;
    engine.run_until(Duration::ZERO)?;
    engine.note_traffic();
    // A node that is down sends no heartbeats, so they are counted before any fault if possible.
    engine.run_until(if scenario.warm_up { Duration::ZERO } else { scenario.duration.0 })?;
    engine.note_heartbeat_rate();
    engine.run_until(scenario.duration.0)?;
    engine.note_traffic();

    let has_backup = scenario.actions.iter().any(|action| action.kind == ActionKind::Backup);
    let trimming_time =
        scenario.trimming_time() + if has_backup { BACKUP_LEASE } else { Duration::ZERO };
    let bound = engine.history.patience(scenario)
        + if scenario.trims() { trimming_time } else { Duration::ZERO };
    let wait = |engine: &mut Engine<'_>, is_done: &dyn Fn(&Engine<'_>) -> bool| {
        while !is_done(engine) && engine.now() < scenario.duration.0 + bound {
            engine.run_until(engine.now() + LOOK_EVERY)?;
        }
        Ok(is_done(engine))
    };
    let stalled = |what: &str| Violation {
        rule: Rule::Stalled,
        detail: format!("{what} {bound:?} after the publishing ended"),
    };
    if !wait(engine, &|engine| engine.publishers_have_settled())? {
        return Err(stalled("a publisher still lacked an outcome"));
    }
    if !wait(engine, &|engine| engine.unrest().is_none())? {
        return Err(stalled(&engine.unrest().unwrap_or_default()));
    }
    if scenario.may_lose_log_end() {
        engine.run_until(engine.now() + TRUNCATION_REPORT)?;
    }
    engine.replay_backup()?;
    if scenario.trims() {
        engine.history.note_audited();
        if !wait(engine, &|engine| !is_incomplete(&engine.history, scenario))? {
            return Ok(());
        }
        engine.run_until(engine.now() + trimming_time)?;
    }
    let audits = engine.start_audits();
    if !wait(engine, &|engine| {
        engine.history.readings[audits.clone()].iter().all(|audit| audit.ended.is_some())
    })? {
        let open = engine.history.readings[audits].iter().find(|audit| audit.ended.is_none());
        return Err(stalled(&format!("{} had not ended", open.map_or("", |audit| &audit.name))));
    }
    // A will can fall due while the run lingers. Whatever is missing after this, the checkers name.
    let is_complete = |engine: &Engine<'_>| !is_incomplete(&engine.history, scenario);
    while wait(engine, &is_complete)? {
        engine.run_until(engine.now() + LINGER)?;
        if is_complete(engine) {
            break;
        }
    }
    Ok(())
}
