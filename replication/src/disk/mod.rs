//! A replica's directory, and the jobs by which a core reads and changes it without doing I/O.
//!
//! A core gives its driver a [`DiskJob`], the driver runs the job on a [`Disk`], and the core gets
//! a [`DiskDone`] back. The simulator supplies a `Disk` of its own in place of [`FileDisk`].

mod change;
mod error;
mod file_disk;
mod job;
mod reserve;

pub use self::change::{DAMAGED_FILE_PREFIX, Disk, FileChange, FileRange};
pub use self::error::StorageError;
pub(crate) use self::error::is_data_loss;
pub use self::file_disk::FileDisk;
pub use self::job::{DiskDone, DiskJob, apply_all};
pub(crate) use self::reserve::RESERVE_FILE;
pub use self::reserve::{maintain_reserve, make_room_to_start};
