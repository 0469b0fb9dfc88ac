//! The published comparison of load-adaptive replicas (LAAR) with static replicas and with none.
//!
//! It runs the production planner and rate monitor on a model of hosts and queues, and no brokers. A
//! seed decides the graph, its hosts and every arrival.

mod cluster;
mod comparison;
mod deployment;
mod input;
mod plot;
mod trial;

pub use comparison::{Comparison, Range, StrategySummary};
pub use deployment::{Shape, random_deployment};
pub use plot::cost_plot;
pub use trial::{Measured, Strategy, Trial, compare_on};
