//! The programs of a keyed stage: its copies, which also publish its inputs, and an auditor, which resets the
//! stage and reads what is stored.
//!
//! Times count from when publishing began, except for each `moment`, which is the client core's monotonic
//! clock.

mod auditor;
mod copy;
mod member;
mod program;

pub use self::program::StageProgram;
