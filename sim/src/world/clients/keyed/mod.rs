//! The programs that use buckets, ids, conditions and schedules through the production client core.
//!
//! A `workload` draws operations at random, and an `audit` reads everything again at the end. Both make
//! their operations through `calls`, and subscribe through a `reader`. Times count from when publishing
//! began, except for each `moment`, which is the client core's monotonic clock.

mod audit;
mod calls;
mod program;
mod reader;
mod workload;

pub use self::program::KeyedProgram;
