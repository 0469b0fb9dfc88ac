//! One process of a stage's program: starting it, the lines that it reads and writes, and closing
//! it.

mod closing;
mod first_read;
pub mod line_protocol;
mod pipes;
mod quiet_check;
mod worker;

pub use closing::{CloseReason, ClosingWorker};
pub use pipes::{OutputEnd, Report};
pub use worker::{Launcher, Request, Worker};
