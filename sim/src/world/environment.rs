//! The I/O context of a turn: all that lies outside any one host. The engine owns it, and lends it
//! to one host at a time.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use tidings_protocol::wire::{NetAction, NetEvent};

use super::network::Network;
use super::observer::Observer;
use super::scheduler::{HostId, Scheduler};
use crate::history::RunRecord;
use crate::scenario::Scenario;

/// The time, network, randomness and records that all hosts of a run share.
pub struct Environment<'a> {
    pub scenario: &'a Scenario,
    pub scheduler: Scheduler,
    pub network: Network<'a>,
    /// The source of every draw but the network's.
    pub random: Rng,
    pub history: RunRecord,
    pub observer: Observer,
    /// The true time of the scenario's time zero. It is far in the future until the warm-up ends.
    pub time_zero: Duration,
}

impl Environment<'_> {
    /// True time: the simulator's own clock, which counts from the start of the run and which no fault
    /// affects.
    pub fn now(&self) -> Duration {
        self.scheduler.now()
    }

    /// The time since time zero, when publishing begins. It stands at zero until then.
    pub fn scenario_time(&self) -> Duration {
        self.now().saturating_sub(self.time_zero)
    }

    /// The span of true time in which clients publish.
    pub fn publishing_span(&self) -> Range<Duration> {
        self.time_zero..self.time_zero + self.scenario.duration.0
    }

    /// Carries out a host's network action. Returns the response, if there is one at once.
    pub fn perform(&mut self, host: HostId, action: NetAction) -> Option<NetEvent> {
        self.network.perform(host, action, &mut self.scheduler)
    }
}
