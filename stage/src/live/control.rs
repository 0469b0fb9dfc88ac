//! [`Control`]: the handle by which an agent steers a running copy of a stage, and reads its
//! [`Measurements`].

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

pub use tidings_graph::documents::Role;
use tokio::sync::watch;

use crate::measurements::Counts;

/// What a copy is to do for one partition.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Assignment {
    /// The partition goes to the live copy with the highest preference, and of equals the holder
    /// keeps it. A copy's preference is 0 until it has loaded the partition's keys, so give at least 1.
    pub preference: u8,
    /// Whether the copy runs the program on standby too. Otherwise it only follows the keys.
    pub is_hot: bool,
}

/// What a copy has measured of one partition. Counts and times only rise while the [`Control`] lives.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PartitionMeasurements {
    /// What the copy is doing now.
    pub role: Role,
    /// The sum of the steps that this copy has stored.
    pub counts: Counts,
    /// The time that workers have been busy while the copy was active.
    pub busy: Duration,
    /// The time that workers have been busy while the copy was a hot standby.
    pub standby_busy: Duration,
    /// The time for which jobs have waited at the `CpuGate`.
    pub gate_wait: Duration,
    /// The age of the oldest input that is not done. It is zero unless the copy is active.
    pub lag: Duration,
    /// How many inputs wait for a worker.
    pub queued: usize,
    /// How many inputs are acknowledged, and kept as keys until they are done.
    pub held: usize,
    /// How many workers run.
    pub workers: usize,
}

/// What a copy has measured.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Measurements {
    /// Each partition of which the copy is or has been a member.
    pub partitions: BTreeMap<u32, PartitionMeasurements>,
}

impl Measurements {
    /// The sum of all partitions, with the longest lag, and with the role of the busiest.
    pub fn total(&self) -> PartitionMeasurements {
        let mut total = PartitionMeasurements::default();
        for partition in self.partitions.values() {
            total.role = total.role.max(partition.role);
            total.counts.add(&partition.counts);
            total.busy += partition.busy;
            total.standby_busy += partition.standby_busy;
            total.gate_wait += partition.gate_wait;
            total.lag = total.lag.max(partition.lag);
            total.queued += partition.queued;
            total.held += partition.held;
            total.workers += partition.workers;
        }
        total
    }
}

/// What a copy has been told.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Orders {
    /// With `None`, the copies share the partitions evenly among themselves.
    pub assignments: Option<BTreeMap<u32, Assignment>>,
    pub is_stopping: bool,
}

/// Steers one copy of a stage, and has its measurements. Clones are handles of the same copy.
///
/// With the default, the copy shares the partitions evenly with the others, as `tidings run` does.
#[derive(Clone, Debug, Default)]
pub struct Control {
    orders: watch::Sender<Orders>,
    measurements: Arc<Mutex<Measurements>>,
}

impl Control {
    /// A handle for a copy that begins with these partitions, as for [`assign`](Self::assign).
    pub fn new(assignments: BTreeMap<u32, Assignment>) -> Self {
        let control = Self::default();
        control.assign(assignments);
        control
    }

    /// Says of which partitions the copy is a member from now on. A stage without partitions has the
    /// partition 0.
    ///
    /// The copy goes on with a partition that it holds and that is no longer among these, until another
    /// copy has loaded it and taken it over, or for 30 seconds. Its role is then [`Role::Absent`].
    pub fn assign(&self, assignments: BTreeMap<u32, Assignment>) {
        let assignments = Some(assignments);
        self.orders.send_if_modified(|orders| {
            let is_changed = orders.assignments != assignments;
            orders.assignments = assignments;
            is_changed
        });
    }

    /// Has the copy store its last steps, and leave its groups at once.
    pub fn stop(&self) {
        self.orders.send_modify(|orders| orders.is_stopping = true);
    }

    /// What the copy has measured, as of a quarter of a second ago at most.
    pub fn measurements(&self) -> Measurements {
        self.lock_measurements().clone()
    }

    pub(super) fn watch_orders(&self) -> watch::Receiver<Orders> {
        self.orders.subscribe()
    }

    pub(super) fn record(&self, partition: u32, change: impl FnOnce(&mut PartitionMeasurements)) {
        change(self.lock_measurements().partitions.entry(partition).or_default());
    }

    fn lock_measurements(&self) -> MutexGuard<'_, Measurements> {
        self.measurements.lock().expect("nothing panics under this lock")
    }
}
