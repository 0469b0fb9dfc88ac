//! Internal to Tidings: a Raft group over a checksummed segment log, the failure detector, and
//! cluster time.
//!
//! Only [`FileDisk`] touches the operating system. The rest are state machines.

mod clock;
mod detector;
mod disk;
mod file_disk;
mod log;
mod replica;
mod timing;

pub use clock::ClusterClock;
pub use detector::Detector;
pub use disk::{Change, Disk, DiskDone, DiskJob, StorageError};
pub use file_disk::FileDisk;
pub use log::{LogSizes, Summary};
pub use replica::{Output, RaftMessage, Replica, ReplicaConfig, Round};
pub use timing::Timing;
