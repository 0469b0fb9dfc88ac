//! The part of maintenance that waits for the disk: it scrubs (reads files back to find damage), and has
//! the cleaner trim and compact history, one task at a time. The runtime runs it on a thread of its own,
//! and the simulator on simulated disks.

use tidings_broker::history::{AgeClock, CatalogStore, Cleaner, CleanerInput, CleanerReport};
use tidings_protocol::Timestamp;
use tidings_replication::{Archive, Disk, Scrub, maintain_reserve};

use crate::base::RaftGroup;

/// How much of each group's log an ordinary task scrubs.
const SCRUB_BYTES: u64 = 1 << 20;
/// How much a task scrubs when a status poll is waiting for it.
const URGENT_SCRUB_BYTES: u64 = 16 << 20;
/// How much a task scrubs until the whole log has been read once since the node started.
const FIRST_PASS_SCRUB_BYTES: u64 = 16 << 20;

/// One round of work for a [`MaintenanceWorker`], from
/// [`Node::poll_maintenance_task`](crate::Node::poll_maintenance_task).
#[derive(Debug)]
pub struct MaintenanceTask {
    /// The segments of each group's log, or `None` for a group whose files are being changed.
    pub(super) archives: Vec<Option<Archive>>,
    /// What the cleaner needs to trim and compact the lanes. `None` skips the cleaner.
    pub(super) cleaner_input: Option<CleanerInput>,
    /// Whether a status poll is waiting for the scrub.
    pub(super) is_scrub_urgent: bool,
    /// Whether the lanes may have been discarded since the last task.
    pub(super) forget_lanes: bool,
    /// The setting `history.least-free`.
    pub(super) least_free_bytes: u64,
    /// Whether a write has found no room, so that part of the reserve file, which sets disk space aside
    /// for this case, should be given up.
    pub(super) needs_reserve: bool,
    /// A reading of the [`AgeClock`] that is to be saved.
    pub(super) age_to_save: Option<Timestamp>,
}

/// What a [`MaintenanceTask`] found, for
/// [`Node::handle_maintenance_outcome`](crate::Node::handle_maintenance_outcome).
#[derive(Debug)]
pub struct MaintenanceOutcome {
    pub(super) free_bytes: u64,
    /// The files in which the scrub found damage.
    pub(super) damaged: Vec<(RaftGroup, String)>,
    /// `None` if the cleaner did not run.
    pub(super) cleaner_output: Option<CleanerReport>,
    /// Whether every group's files have been read since the node started.
    pub(super) has_scrubbed_all: bool,
}

/// Runs a node's maintenance tasks, and remembers from one to the next how far it has come.
pub struct MaintenanceWorker {
    cleaner: Cleaner,
    /// One for each group, in the order of [`RaftGroup::all`].
    scrubbers: Vec<Scrub>,
}

impl MaintenanceWorker {
    /// Makes a worker for a cluster with this many lanes. `catalog` is a scratch key-value store, in
    /// which compaction keeps the stamps of each topic's last values.
    pub fn new(lanes: u8, catalog: Box<dyn CatalogStore>) -> Self {
        Self {
            cleaner: Cleaner::new(lanes, catalog),
            scrubbers: RaftGroup::all(lanes).map(|_| Scrub::default()).collect(),
        }
    }

    /// Runs one task to its end. `disks` has one for each group, in the order of [`RaftGroup::all`].
    pub fn run(&mut self, task: MaintenanceTask, disks: &mut [impl Disk]) -> MaintenanceOutcome {
        if task.forget_lanes {
            self.cleaner.forget();
            self.scrubbers[1..].fill_with(Scrub::default);
        }
        // The reserve file and the age clock are kept beside the coordinator's log.
        let free_bytes = maintain_reserve(&mut disks[0], task.least_free_bytes, task.needs_reserve)
            .inspect_err(|error| tracing::warn!("cannot keep room in reserve: {error}"))
            .unwrap_or(0);
        // If the reading is not saved, history merely ages later after the next start.
        if let Some(history_age) = task.age_to_save
            && let Err(error) = AgeClock::save(history_age, &mut disks[0])
        {
            tracing::debug!("cannot save the clock by which history ages: {error}");
        }
        let damaged = self.scrub(&task, disks);
        let cleaner_output =
            task.cleaner_input.map(|input| self.cleaner.run(&input, &mut disks[1..]));
        MaintenanceOutcome {
            free_bytes,
            damaged,
            cleaner_output,
            has_scrubbed_all: self.scrubbers.iter().all(|scrubber| scrubber.passes > 0),
        }
    }

    /// Verifies the next stretch of each group's log, and returns the files that are damaged.
    fn scrub(
        &mut self,
        task: &MaintenanceTask,
        disks: &mut [impl Disk],
    ) -> Vec<(RaftGroup, String)> {
        let mut damaged = Vec::new();
        let scrubbers = self.scrubbers.iter_mut().zip(disks);
        for (group, (scrubber, disk)) in RaftGroup::all(u8::MAX).zip(scrubbers) {
            let Some(archive) = &task.archives[group.index()] else { continue };
            let budget = if task.is_scrub_urgent {
                URGENT_SCRUB_BYTES
            } else if scrubber.passes == 0 {
                FIRST_PASS_SCRUB_BYTES
            } else {
                SCRUB_BYTES
            };
            for file in scrubber.run(archive, disk, budget) {
                damaged.push((group, file));
            }
        }
        damaged
    }
}
