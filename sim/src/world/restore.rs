//! Restores the operator's backup onto a new node, and replays all of that node's history.

use std::time::Duration;

use super::engine::Engine;
use crate::check::Violation;
use crate::history::{Caller, Purpose};
use crate::scenario::{ActionKind, Scenario, Subscriber};

const REPLAY_TIMEOUT: Duration = Duration::from_secs(30);

/// Replays the backup from a restored node, and records that as a subscription in the engine's history for
/// the checkers. Does nothing if no backup was taken.
///
/// The restored node runs in an engine of its own, so that it shares no network with the cluster.
pub fn replay_backup(engine: &mut Engine<'_>, scenario: &Scenario) -> Result<(), Violation> {
    let Some(as_of) =
        engine.history().begun_actions(ActionKind::Backup).find_map(|action| action.began_at)
    else {
        return Ok(());
    };
    let one_node =
        Scenario { nodes: 1, warm_up: false, node: scenario.node, ..Scenario::default() };
    let mut restored = engine.restore_backup(&one_node)?;

    let history = engine.history_mut();
    let subscriber =
        Subscriber { patterns: history.all_patterns(), since_start: true, ..Subscriber::default() };
    let replay = history.add_subscription(
        "the replay of the backup".into(),
        subscriber,
        Purpose::Restored { as_of },
    );
    // The second engine borrows the history, and gives it back even if the replay fails.
    std::mem::swap(restored.history_mut(), history);
    restored.start_subscriber(replay);
    restored.start_keyed_audit(None, Caller::Restored { as_of }, scenario);
    let outcome = restored.wait_for(engine.now() + REPLAY_TIMEOUT, |restored| {
        restored.history().subscriptions[replay].ended.is_some()
            && restored.publishers_have_settled()
    });
    std::mem::swap(restored.history_mut(), engine.history_mut());
    outcome?;
    engine.run_until(restored.now())
}
