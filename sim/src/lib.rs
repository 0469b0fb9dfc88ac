//! Internal to Tidings: runs the production node and client cores on a simulated clock, network and
//! disk, injects faults, and checks what the clients saw.
//!
//! A scenario and a seed decide everything, so any run can be repeated exactly.
//!
//! A run's `RunRecord` is the record of what its clients did and saw. It is not the cluster's history, which
//! is the stored samples. A "live run" plays a scenario on real processes and is checked in the same way.

pub mod check;
pub mod explore;
pub mod history;
pub mod laar;
mod pattern;
pub mod report;
pub mod scenario;
pub mod timeline;
mod world;

pub use world::{Run, play_packets, sample_frames, simulate};
