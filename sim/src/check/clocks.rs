//! How far cluster time may diverge from true time (the run's own clock, which no fault affects) when all
//! wall clocks step together. The checkers widen their tolerances by this much. Wrong clocks on a minority
//! of nodes must not move cluster time, so they widen nothing, even while too few nodes are up to outvote them.

use std::time::Duration;

use crate::scenario::Scenario;

/// A clock that falls by less than this looks like a late heartbeat, so cluster time slowly follows
/// the fall.
const SMALL_STEP: Duration = Duration::from_secs(30);
/// While cluster time is ahead of the clocks, it runs slow by one part in this many.
const SLEW: u32 = 100;

/// The most that cluster time may gain or lose on true time between any two moments of a run.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ClockSlip {
    /// How much more than true time cluster time may advance.
    pub gain: Duration,
    /// How much less than true time cluster time may advance.
    pub loss: Duration,
    /// How far the clock that gives stored samples their age may be behind cluster time when a run ends.
    pub age_lag: Duration,
}

impl ClockSlip {
    /// The allowances for a run of the scenario that lasted until `ended_at`.
    pub fn of(scenario: &Scenario, ended_at: Duration) -> Self {
        let faults = scenario.faults.iter().filter(|fault| fault.steps_every_clock(scenario));
        let steps = Vec::from_iter(faults.filter_map(|fault| Some(fault.by?.0)));
        if steps.is_empty() {
            return Self::default();
        }
        // Each fault steps the clocks both ways: once as it begins, and once as it ends.
        let followed: Duration = steps.iter().filter(|&&step| step < SMALL_STEP).sum();
        // Nodes that restart behind their logs go on from the last stamp, which loses the time since then.
        let has_outage = scenario.faults.iter().any(|fault| fault.kind.is_outage());
        let downtime = if has_outage { scenario.duration.0 } else { Duration::ZERO };
        let gain = steps.iter().sum();
        Self { gain, loss: followed + downtime + ended_at / SLEW, age_lag: gain }
    }
}
