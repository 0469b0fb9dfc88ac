//! Internal to Tidings: a Raft group over a checksummed segment log, the failure detector, and
//! cluster time.
//!
//! A [`Replica`] is one member of a Raft group. Its caller, a lane or the coordinator, is the
//! *state machine* of the Raft paper, and the entries that the caller proposes are *commands*. The
//! applied part of the log is also the *history* that subscribers read.
//!
//! Only [`FileDisk`] touches the operating system. Everything else takes the time and the results
//! of disk jobs as arguments, so the simulator can replay it exactly.
//!
//! `Bug::X.is_planted()` marks a deliberate bug that a test can switch on, to prove that the simulator
//! catches it. It is always false in a release build.

mod cluster_clock;
mod disk;
mod failure_detector;
mod log;
mod members;
mod raft;
mod timing;

pub use crate::cluster_clock::ClusterClock;
pub use crate::disk::{
    DAMAGED_FILE_PREFIX, Disk, DiskDone, DiskJob, FileChange, FileDisk, FileRange, StorageError,
    apply_all, maintain_reserve, make_room_to_start,
};
pub use crate::failure_detector::FailureDetector;
pub use crate::log::{
    AGE_FILE, Archive, Block, EntrySummary, Extent, FILES_VERSION, KeyFilter, Layout, LogPosition,
    LogSizes, Salvage, SalvagedItem, ScanQuery, Scrub, Segment, SegmentBuilder, create_log,
};
pub use crate::members::TargetMembers;
pub use crate::raft::{Output, Places, RaftMessage, ReadIndexRound, Replica, ReplicaConfig};
pub use crate::timing::Timing;
