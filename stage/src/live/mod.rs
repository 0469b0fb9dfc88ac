//! Runs one copy of a stage on a cluster. Each partition is a standby group of its own, and a stage
//! without partitions has just partition 0.
//!
//! | Part | Owns |
//! | --- | --- |
//! | `copies` | The tasks of a copy's partitions, from its start to its end. |
//! | `partition` | One membership and its engine, through the changes of its role. |
//! | `control`, `duty` | What an agent asks for, and what follows from that or from the copy's rank. |
//! | `membership` | How a copy joins a partition's group. |
//! | `layout`, `founding` | The settings that all partitions share, and making their groups. |
//! | `follower`, `read_buffer`, `commit`, `meter` | A partition's keys, arrivals, steps and measurements. |
//! | `groups` | Resetting and deleting a stage as a whole. |

mod commit;
mod control;
mod copies;
mod duty;
mod follower;
mod founding;
mod groups;
mod layout;
mod membership;
mod meter;
mod partition;
mod read_buffer;

pub use control::{Assignment, Control, Measurements, PartitionMeasurements, Role};
pub use copies::{run_controlled, run_live};
pub use groups::StageGroups;
pub use membership::Source;
