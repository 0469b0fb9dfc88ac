//! Membership of a durable subscription or group, whose cursor the cluster keeps.
//!
//! A `GroupMember` speaks to the group coordinator, which is the leader of the group's home lane.
//! Once it has joined it is a `Holder`, a standby, or a `GroupWorker`.

mod heartbeats;
mod holder;
mod join;
mod key_changes;
mod known_group;
mod member;
mod step;
mod worker;

pub use key_changes::KeyChanges;
pub use known_group::StoredKeys;
pub use member::{GroupMember, MEMBER_ID_BITS};
pub use step::{StepDraft, StepHeader, StepOutput};
