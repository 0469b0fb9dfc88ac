//! The engine, which turns inputs into outcomes by giving them to worker processes.
//!
//! | Part | Owns |
//! | --- | --- |
//! | `supervisor` | The workers: it starts, watches and replaces them, and routes between the rest. |
//! | `dispatcher` | What each worker is asked, and what its answers mean. |
//! | `pipeline` | The way from an input to its job, and from a job's verdict to a step. |
//! | `jobs`, `job` | The requests for the program, and which of them are to blame for failures. |
//! | `state`, `rows`, `checkpoints` | The stage's saved state, and when a program is asked for its own. |
//! | `paths`, `breaker`, `probe` | Which of the stage's alternative programs is in use. |
//! | `scaler` | How many workers there should be. |
//! | `gate` | The workers' turns at processors that the stage shares. |
//! | `stop` | What ends the stage. |

mod breaker;
mod checkpoints;
mod dispatcher;
mod gate;
mod job;
mod jobs;
mod paths;
mod pipeline;
mod probe;
mod rows;
mod scaler;
mod state;
mod stop;
mod supervisor;
#[cfg(test)]
mod tests;

pub use supervisor::Engine;
