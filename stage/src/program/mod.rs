//! One process of a stage's program: starting it, the lines that it reads and writes, and closing
//! it.

mod closing;
pub mod line_protocol;
mod quiet_check;
mod worker;

pub use closing::{CloseReason, ClosingWorker};
pub use worker::{Launcher, OutputEnd, Report, Request, Worker};
