//! What the nodes sent each other.

use serde::Serialize;

use crate::scenario::Scenario;
use crate::timeline::Traffic;

/// Bytes a second, in one direction.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct LinkTraffic {
    pub from: String,
    pub to: String,
    pub control: u64,
    pub replication: u64,
    /// Best-effort ones, and those on their way to a lane's leader or a group's member.
    pub samples: u64,
}

impl LinkTraffic {
    pub const COLUMNS: [&str; 4] = ["Bytes a second", "Control", "Replication", "Samples"];

    /// `total` is of all the runs.
    pub(super) fn all(total: &Traffic, scenario: &Scenario, runs: f64) -> Vec<Self> {
        let names: Vec<_> = scenario.node_names().collect();
        let link = |(&(from, to), bytes): (&(usize, usize), &[u64; 3])| {
            let [control, replication, samples] = bytes.map(|bytes| {
                (bytes as f64 / runs / scenario.duration.0.as_secs_f64()).ceil() as u64
            });
            Self { from: names[from].clone(), to: names[to].clone(), control, replication, samples }
        };
        total.iter().map(link).collect()
    }

    pub fn total(&self) -> u64 {
        self.control + self.replication + self.samples
    }

    pub fn row(&self) -> [String; 4] {
        [
            format!("{} to {}", self.from, self.to),
            self.control.to_string(),
            self.replication.to_string(),
            self.samples.to_string(),
        ]
    }
}
