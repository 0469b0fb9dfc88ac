//! Internal to Tidings: the coordinator, a Raft group that knows the nodes, places replicas on
//! them, and holds the cluster's settings and events. This crate also ranks brokers for clients.
//!
//! Every node follows the coordinator's log, and up to three vote. No sample passes through it.

mod assignment;
mod changes;
mod coordinator;
mod event_log;
mod format1;
mod invitations;
mod message;
mod placement;
mod registry;
mod rotation;
mod settings;
mod state;
mod stop_checks;
mod stored;

pub use crate::assignment::{Assignment, hand_offs};
pub use crate::changes::ConfigRequest;
pub use crate::coordinator::{Coordinator, CoordinatorOutput};
pub use crate::event_log::{EventLog, Observation, ObservationSubject};
pub use crate::message::{CoordinatorMessage, Entry};
pub use crate::placement::{
    Presence, coordinator_target_members, founding_map, lane_target_members, plan_replica_set,
};
pub use crate::registry::{MAX_MEMBERS, Registry};
pub use crate::stop_checks::{check_enough_replicas_remain, check_majority};
pub use crate::stored::{founding_state, replay_settings};
