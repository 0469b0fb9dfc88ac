//! Internal to Tidings: the types that clients, brokers and coordinators share.
//!
//! Nothing here does I/O. Applications use `tidings-client`, which re-exports what they need.
//!
//! Each folder uses only those before it: `model` (samples, topics, QoS, stamps and cursors),
//! [`access`] (users and their rights), [`keyed`] (ids, conditions, buckets and schedules), `cluster`
//! (members, settings and health) and [`wire`] (messages and their framing). [`format1`] reads what the
//! first format stored, [`memory`] is a node's memory budget, and [`planted`] lists the bugs that tests
//! can switch on.

pub mod access;
mod cluster;
pub mod format1;
pub mod keyed;
pub mod memory;
mod model;
pub mod planted;
pub mod wire;

pub use cluster::{
    Authorities, AuthorityKeys, BrokerInfo, Build, Channel, ClusterIdentity, ClusterMap,
    CurrentAuthority, IssuingAuthority, Member, MemberState, NODE_ADMINISTRATOR_PREFIX, Placement,
    Policy, QosRule, REMOVED, REPLICAS, ReplicaSet, Roles, Rules, Setting, Settings, Signers,
    apply_rule, bind_channel, health, reports, status, vitals,
};
pub use model::{
    AckTracker, Address, Advert, Attributes, AuthorityId, Batch, ClusterId, Cursor, CursorError,
    CursorToken, Epoch, FIRST_FEATURE_LEVEL, FeatureLevels, Flow, LaneId, LimitError, Limits,
    LogLimiter, Mismatch, Moment, NodeId, NodePublicKey, Now, Order, PerPriority, PerTrack, Pick,
    Position, Priority, PriorityScheduler, PrioritySet, PublisherId, QosError, Record, Records,
    Reliability, Requested, Retention, Run, SLOT_NANOSECONDS, Selection, Shortfall, Stamp,
    StampError, SubscriptionId, Timestamp, Track, TrackSet, Transport, TransportChoice,
    decode_attributes, described, digest, encode_attributes, format, spelling, topic,
};
pub use tidings_filter::{Params, Value, partition_of};
