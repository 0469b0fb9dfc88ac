//! The threads that run a node's disk jobs: a writer for each Raft group, so that the groups' syncs
//! overlap, and one reader for all.

use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::{self, JoinHandle};

use tidings_replication::{DiskDone, DiskJob, FileDisk};
use tokio::sync::mpsc;

use crate::base::RaftGroup;

/// More jobs than a node can have outstanding for each group, so that nobody waits on a channel.
const JOBS_PER_GROUP: usize = 32;

/// The event loop's handle on the disk threads.
pub struct DiskThreads {
    /// In the order of [`RaftGroup::all`].
    writers: Vec<SyncSender<(RaftGroup, DiskJob)>>,
    reader: SyncSender<(RaftGroup, DiskJob)>,
    results: mpsc::Receiver<(RaftGroup, DiskDone)>,
    threads: Vec<JoinHandle<()>>,
}

impl DiskThreads {
    /// Starts the threads. Each list has a disk for each group, in the order of [`RaftGroup::all`].
    pub fn start(for_writing: Vec<FileDisk>, mut for_reading: Vec<FileDisk>) -> Self {
        let capacity = JOBS_PER_GROUP * for_writing.len();
        let (report, results) = mpsc::channel(capacity);
        let (reader, thread) =
            spawn(report.clone(), move |group, job| job.run(&mut for_reading[group.index()]));
        let mut threads = vec![thread];
        let mut writers = Vec::new();
        for mut disk in for_writing {
            let (writer, thread) = spawn(report.clone(), move |_, job| job.run(&mut disk));
            writers.push(writer);
            threads.push(thread);
        }
        Self { writers, reader, results, threads }
    }

    /// Passes a write to its group's writer thread, or a read to the one reader thread.
    pub fn submit(&self, group: RaftGroup, job: DiskJob) {
        let thread = match job {
            DiskJob::Write(_) => &self.writers[group.index()],
            DiskJob::Read { .. } | DiskJob::ReadRanges(_) => &self.reader,
        };
        thread.send((group, job)).expect("disk threads outlive their node");
    }

    /// Waits for the next result. It is safe to cancel.
    pub async fn next(&mut self) -> (RaftGroup, DiskDone) {
        self.results.recv().await.expect("disk threads outlive their node")
    }

    pub fn try_next(&mut self) -> Option<(RaftGroup, DiskDone)> {
        self.results.try_recv().ok()
    }

    /// Waits for the jobs in progress, so that none outlasts the lock on the directory.
    pub fn finish(self) {
        drop((self.writers, self.reader, self.results));
        for thread in self.threads {
            thread.join().expect("disk jobs do not panic");
        }
    }
}

/// Starts a thread that calls `run` for each job, until either of its channels is closed. Returns the
/// thread's job queue, which is as long as `report`'s.
fn spawn(
    report: mpsc::Sender<(RaftGroup, DiskDone)>,
    mut run: impl FnMut(RaftGroup, DiskJob) -> DiskDone + Send + 'static,
) -> (SyncSender<(RaftGroup, DiskJob)>, JoinHandle<()>) {
    let (jobs, queue) = sync_channel(report.max_capacity());
    let thread = thread::spawn(move || {
        for (group, job) in queue {
            if report.blocking_send((group, run(group, job))).is_err() {
                return;
            }
        }
    });
    (jobs, thread)
}
