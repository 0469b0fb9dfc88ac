//! The native protocol: the messages between clients and brokers, and their framing on the streams
//! of a link (a connection by QUIC or TCP, or its stand-in).
//!
//! Messages are encoded with postcard, which names no fields. So the order of fields and variants
//! is part of the format, and must not change within a [`VERSION`]. What later releases may add to
//! is embedded in the [self-describing encoding](crate::described) instead.

mod changelog;
mod cluster_change;
mod control;
mod frame;
mod group;
mod group_spec;
mod handshake;
mod inspection;
mod join;
mod links;
mod listing;
mod message;
mod mqtt_session;
mod net;
mod partition_name;
mod publish;
mod redrive;
mod retry;
mod step;
mod subscribe;

pub use changelog::{ChangedKeys, Changelog, ChangelogRecord};
pub use cluster_change::{
    AuthorityHolders, AuthorityReport, ClusterChange, Invitation, invitation_id, listed_invitation,
};
pub use control::{BackupPart, ControlRequest, ControlResponse, RequestId};
pub use frame::{Deframer, FrameError, Message, Outgoing, decode, encode};
pub use group::{
    GroupOperation, GroupRequest, GroupResponse, GroupSnapshot, HolderReport, Loss,
    MemberHeartbeat, SavedState, StandbyWishes, WorkOutcome, check_member_id,
};
pub use group_spec::{GroupKind, GroupSpec, SharedGroupOptions};
pub use handshake::{BrokerStatus, Hello, VERSION, Welcome};
pub use inspection::{
    GroupSampleState, Inspection, NodeReport, SubscriptionProgress, SubscriptionReport, TracePage,
    TraceRequest, TracedSample,
};
pub use join::{
    Candidate, JoinApproval, JoinRequest, JoinResponse, check_label, invitation_digest,
};
pub use links::{LinkEvent, Links};
pub use listing::{GroupRecord, MqttSessionRecord, PublisherRecord};
pub use message::{ToBroker, ToClient};
pub use mqtt_session::{
    MqttSessionOperation, MqttSessionProgress, MqttSessionRequest, MqttSessionResponse,
    MqttSessionSubscriptions, MqttSessionUpdate, OpenedMqttSession, Will, mqtt_session_lane,
    mqtt_session_publisher,
};
pub use net::{NO_ANSWER, NetAction, NetEvent, Stream};
pub use partition_name::PartitionName;
pub use publish::{FlowSequences, Outcome, Publish, PublisherClaim};
pub use redrive::{Redriven, redriven_record};
pub use retry::{Backoff, Retry, WorkRefusal};
pub use step::{Outputs, Step};
pub use subscribe::{Notice, Start, Subscribe, Until};

pub use crate::access::Identity;
pub use crate::model::{
    Gap, GapReason, LinkId, Refusal, Scope, SkipReason, check_name, home_lane, parse_interest,
};
pub use crate::vitals::Activity;
