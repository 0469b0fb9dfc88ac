//! What runs say about failover, latency and traffic, as figures and as an HTML page.
//!
//! `tidings sim` adds each run to a [`ReportBuilder`], and prints or plots the resulting [`ScenarioReport`].

mod aggregate;
mod failover;
mod page;
pub(crate) mod plots;
mod summary;
mod traffic;

pub use self::aggregate::{ReportBuilder, ScenarioReport};
pub use self::page::page;
pub use self::plots::sweep_plot;
pub use self::summary::{Percentiles, Summary};
pub use self::traffic::LinkTraffic;
