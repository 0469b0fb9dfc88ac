//! The cluster as a whole: the members and settings that the coordinator commits, and the status,
//! health and metrics that nodes report to operators.

mod authorities;
mod channel;
pub mod health;
mod map;
mod policy;
mod qos_rule;
pub mod reports;
mod settings;
mod signers;
pub mod status;
pub mod vitals;

pub use authorities::{Authorities, AuthorityKeys, CurrentAuthority, IssuingAuthority};
pub use channel::{Channel, bind_channel};
pub use map::{
    BrokerInfo, Build, ClusterIdentity, ClusterMap, Member, MemberState, Placement, REPLICAS,
    ReplicaSet, Roles,
};
pub use policy::Policy;
pub use qos_rule::{QosRule, Rules, apply_rule};
pub use settings::{Setting, Settings};
pub use signers::{NODE_ADMINISTRATOR_PREFIX, REMOVED, Signers};
