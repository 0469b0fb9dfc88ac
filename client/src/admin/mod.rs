//! The methods of `Client` that operate a cluster, in a file for each subject.
//!
//! Each call waits for as long as the coordinator or a lane has no leader. Each is safe to cancel,
//! though a change may then still be made.

mod authority;
mod backup;
mod contexts;
mod feature_level;
mod groups;
mod monitoring;
mod mqtt_sessions;
mod nodes;
mod publishers;
mod settings;
mod users;

pub use authority::Rotation;
pub use backup::Backup;
pub use groups::{SeekTo, SubscriptionInfo, SubscriptionKind};
pub use monitoring::Clients;
pub use mqtt_sessions::MqttSessionInfo;
pub use nodes::invitation_id;
pub use publishers::PublisherInfo;
