//! [`Meter`]: keeps one partition's measurements up to date in its [`Control`].

use std::time::Duration;

use super::control::{Control, Role};
use crate::measurements::{Counts, Load};

/// Dropping it shows the copy as absent from the partition.
pub struct Meter {
    control: Control,
    partition: u32,
    /// The load that was last recorded, of the engine that runs now.
    last: Load,
}

impl Meter {
    pub fn new(control: Control, partition: u32) -> Self {
        let mut meter = Self { control, partition, last: Load::default() };
        meter.record(Role::Loading, None);
        meter
    }

    /// Adds the counts of a step that has been stored.
    pub fn add(&self, counts: &Counts) {
        self.control.record(self.partition, |measured| measured.counts.add(counts));
    }

    /// Records the role, and the load of the engine if there is one. The next engine counts from zero,
    /// so call this with `None` between two.
    pub fn record(&mut self, role: Role, load: Option<Load>) {
        let load = load.unwrap_or_default();
        let last = std::mem::replace(&mut self.last, load);
        self.control.record(self.partition, |measured| {
            let is_active = role == Role::Active;
            let busy = if is_active { &mut measured.busy } else { &mut measured.standby_busy };
            *busy += load.busy.saturating_sub(last.busy);
            measured.gate_wait += load.gate_wait.saturating_sub(last.gate_wait);
            measured.role = role;
            measured.lag = if is_active { load.lag } else { Duration::ZERO };
            measured.queued = load.queued;
            measured.held = load.held;
            measured.workers = load.workers;
        });
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.record(Role::Absent, None);
    }
}
