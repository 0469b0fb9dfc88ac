//! Internal to Tidings: the broker's core. Lanes store samples, delivery matches and sends them,
//! and the relay carries best-effort samples between brokers.
//!
//! It does no I/O, and reaches clients, peers and disks only through an [`Outlet`].

mod agreement;
mod broker;
mod delivery;
mod lane;
mod message;
mod outlet;
mod past;
mod relay;

pub use agreement::Inquiry;
pub use broker::{Broker, LaneFailure};
pub use lane::summarize;
pub use message::BrokerMessage;
pub use outlet::Outlet;
