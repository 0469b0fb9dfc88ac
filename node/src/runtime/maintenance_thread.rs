//! The thread on which a node's maintenance worker runs, and the sled database that holds the worker's
//! catalog, which is compaction's scratch index of each topic's retained and last values.

use std::path::PathBuf;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::{self, JoinHandle};
use std::{fs, io};

use tidings_broker::history::CatalogStore;
use tidings_replication::FileDisk;
use tokio::sync::mpsc;

use crate::maintenance::{MaintenanceOutcome, MaintenanceTask, MaintenanceWorker};

const CATALOG_CACHE_BYTES: u64 = 4 << 20;
/// Beside a busy event loop on one processor, the thread then gets about a sixth of the time.
#[cfg(target_os = "linux")]
const NICENESS: i32 = 7;

/// The catalog on disk: for each topic, the stamps of its retained and last values. It is never
/// read after a restart, since sled does not sync.
struct SledCatalog {
    folder: PathBuf,
    /// Opened only once a topic needs it.
    database: Option<sled::Db>,
}

impl CatalogStore for SledCatalog {
    fn get(&mut self, topic: &str) -> io::Result<Option<Vec<u8>>> {
        let Some(database) = &self.database else { return Ok(None) };
        Ok(database.get(topic)?.map(|value| value.to_vec()))
    }

    fn set(&mut self, topic: &str, value: Option<Vec<u8>>) -> io::Result<()> {
        let database = match &mut self.database {
            Some(database) => database,
            unopened => {
                let config = sled::Config::new()
                    .path(&self.folder)
                    .cache_capacity(CATALOG_CACHE_BYTES)
                    .mode(sled::Mode::LowSpace)
                    .temporary(true);
                unopened.insert(config.open()?)
            }
        };
        match value {
            Some(value) => database.insert(topic, value)?,
            None => database.remove(topic)?,
        };
        Ok(())
    }

    fn clear(&mut self) -> io::Result<()> {
        self.database = None;
        match fs::remove_dir_all(&self.folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }
}

/// The event loop's handle on the thread. A node has at most one task outstanding, so the channels never
/// fill.
pub struct MaintenanceThread {
    tasks: SyncSender<MaintenanceTask>,
    outcomes: mpsc::Receiver<MaintenanceOutcome>,
    thread: JoinHandle<()>,
}

impl MaintenanceThread {
    /// Starts the thread. `disks` has the coordinator's disk, and then each lane's.
    pub fn start(mut disks: Vec<FileDisk>, catalog_folder: PathBuf) -> Self {
        let (tasks, queue) = sync_channel(1);
        let (report, outcomes) = mpsc::channel(1);
        let thread = thread::spawn(move || {
            // Clients come first when processors are short, as after a restart, when the catalog is rebuilt.
            // Only Linux gives each thread a priority of its own.
            #[cfg(target_os = "linux")]
            if let Err(error) = rustix::process::nice(NICENESS) {
                tracing::debug!("maintenance runs at the usual priority: {error}");
            }
            let lanes = disks.len() as u8 - 1;
            let catalog = SledCatalog { folder: catalog_folder, database: None };
            let mut worker = MaintenanceWorker::new(lanes, Box::new(catalog));
            for task in queue {
                if report.blocking_send(worker.run(task, &mut disks)).is_err() {
                    return;
                }
            }
        });
        Self { tasks, outcomes, thread }
    }

    pub fn submit(&self, task: MaintenanceTask) {
        self.tasks.send(task).expect("the maintenance thread outlives its node");
    }

    /// Waits for the outcome of the task in progress. It is safe to cancel.
    pub async fn next(&mut self) -> MaintenanceOutcome {
        self.outcomes.recv().await.expect("maintenance tasks do not panic")
    }

    pub fn try_next(&mut self) -> Option<MaintenanceOutcome> {
        self.outcomes.try_recv().ok()
    }

    /// Waits for the task in progress, so that it does not outlast the lock on the directory.
    pub fn finish(self) {
        drop((self.tasks, self.outcomes));
        self.thread.join().expect("maintenance tasks do not panic");
    }
}
