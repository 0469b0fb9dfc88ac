//! What operators monitor: each node's metrics, the connected clients, and the cluster's event log.
//!
//! The field names of these types are also their JSON keys.

mod activity;
mod client_info;
mod event;
mod keyed;
mod latencies;
mod node;
mod overview;
mod rfc3339;

pub use activity::Activity;
pub use client_info::ClientInfo;
pub use event::{ClusterEvent, EventKind};
pub use keyed::{IndexSizes, KeyedTotals};
pub use latencies::Latencies;
pub use node::{Laggard, LaneVitals, LinkVitals, Rates, StageVitals, Totals, Vitals};
pub use overview::{NodeOverview, Outage, Overview};
