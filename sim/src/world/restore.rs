//! Restores the operator's backup onto a new node, and replays all of its history.

use std::time::Duration;

use super::engine::Engine;
use super::host::Role;
use crate::check::{Rule, Violation};
use crate::history::Purpose;
use crate::scenario::{ActionKind, Scenario, Subscriber};

const LOOK_EVERY: Duration = Duration::from_millis(50);
const PATIENCE: Duration = Duration::from_secs(30);

impl Engine<'_> {
    /// The restored node runs beside the cluster, on a network of its own. Does nothing if no backup was taken.
    pub fn replay_backup(&mut self) -> Result<(), Violation> {
        let Some(as_of) = self.history.begun(ActionKind::Backup).find_map(|action| action.began_at)
        else {
            return Ok(());
        };
        let scenario =
            Scenario { nodes: 1, warm_up: false, node: self.scenario.node, ..Scenario::default() };
        let mut restored = Engine::new(&scenario, self.random.u64(..), self.agenda.now);
        let Role::Server(server) = &mut restored.hosts[0].role else {
            unreachable!("nodes come first")
        };
        let backup = &self.operator().expect("it took the backup").actions.backup;
        server.restore(backup, self.agenda.now).map_err(|error| Violation {
            rule: Rule::Backup,
            detail: format!("the backup could not be restored: {error:?}"),
        })?;

        let wants = Subscriber {
            patterns: self.history.all_patterns(),
            since_start: true,
            ..Subscriber::default()
        };
        let reading = self.history.add_reading(
            "the replay of the backup".into(),
            wants,
            Purpose::Restored { as_of },
        );
        restored.zero = self.zero;
        std::mem::swap(&mut restored.history, &mut self.history);
        restored.add_reader(reading, self.agenda.now);
        let (mut played, limit) = (Ok(()), self.now() + PATIENCE);
        while played.is_ok()
            && restored.history.readings[reading].ended.is_none()
            && restored.now() < limit
        {
            played = restored.run_until(restored.now() + LOOK_EVERY);
        }
        std::mem::swap(&mut restored.history, &mut self.history);
        played.and_then(|()| self.run_until(restored.now()))
    }
}
