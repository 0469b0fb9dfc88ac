//! Internal to Tidings: the broker's core, which the node drives through [`Broker`]. It does no
//! I/O, and reaches clients, peers and disks only through an [`IoContext`].
//!
//! A reliable sample passes through these modules in order:
//!
//! 1. `ingress` admits its batch at the publisher's broker.
//! 2. `lane_router` sends the batch to its lane's leader.
//! 3. [`lane`] detects duplicates, stamps the batch, and commits it with Raft.
//! 4. `feed` brings the committed batch into each broker's view, from a replica or from a peer.
//! 5. `fanout` gives it to `delivery`, which matches it and sends it to subscriptions.
//!
//! Beside that path, `routing` carries best-effort samples, `group` coordinates durable
//! subscriptions and groups, `mqtt_session` coordinates MQTT sessions, `keyed` decides on ids,
//! conditions, buckets and schedules, and [`history`] removes old
//! samples. `log` and `message` hold the data that goes to disks and to peers.

mod advertisements;
mod broker;
mod config;
mod counters;
mod delivery;
mod fanout;
mod feed;
mod group;
pub mod history;
mod ingress;
mod io_context;
mod keyed;
pub mod lane;
mod lane_router;
mod log;
mod message;
mod mqtt_session;
mod position_check;
mod read_index;
mod routing;
mod slots;

pub use broker::Broker;
pub use config::{BrokerConfig, StorageStatus};
pub use counters::SampleCounters;
pub use delivery::{CPU_COST_PER_ENTRY, CPU_COST_PER_TURN, TurnWork};
pub use fanout::FIRST_NODE_TOKEN;
pub use feed::Source;
pub use ingress::CheckedWrites;
pub use io_context::IoContext;
pub use keyed::{UsersCertainty, WriteCounters};
pub use lane_router::LaneFailure;
pub use log::{ConsumerGroup, ConsumerGroups, Incarnation, MqttSession};
pub use message::{BrokerMessage, ListenerQuery};
