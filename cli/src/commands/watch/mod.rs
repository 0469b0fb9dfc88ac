//! The commands that look at a running cluster and change nothing.

mod clients;
mod dashboard;
mod explain;
mod keyed_lanes;
mod lanes;
mod screen;
mod stages;
mod top;
mod topics;

pub use clients::Clients;
pub use dashboard::Dashboard;
pub use explain::Explain;
pub use lanes::Lanes;
pub use stages::Stages;
pub use top::Top;
pub use topics::Topics;
