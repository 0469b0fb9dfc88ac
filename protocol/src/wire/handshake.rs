//! The first messages between a client and a broker, and the status that the broker keeps up to
//! date afterwards.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::access::{Grant, Secret};
use crate::model::any_limits;
use crate::{
    BrokerInfo, ClusterId, Epoch, FeatureLevels, LaneId, Limits, NodeId, Rules, Timestamp,
};

/// The protocol version. Both ends agree on it in the TLS handshake, before any frame.
pub const VERSION: u8 = 2;

/// A client's first message on a link.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    /// The feature levels that the client speaks.
    pub feature_levels: FeatureLevels,
    /// The cluster that the client means to reach, if it knows. A broker of another closes the link.
    pub cluster: Option<ClusterId>,
    /// The client's zone, by which brokers are ranked for it.
    pub zone: Option<String>,
    /// The name of the broker that the user chose. That broker is ranked first, and does not ask
    /// the client to move.
    pub broker: Option<String>,
    /// The id by which operators know the client, at every broker.
    pub client: String,
    /// The password or token of a client that has no certificate.
    pub secret: Option<Secret>,
    /// True if the client reads samples only to count them for an operator. Metrics leave such a
    /// client out.
    pub is_inspecting: bool,
}

impl Hello {
    /// The prefix of the reason for closing a link, if no broker would accept the client.
    pub const DENIED: &str = "denied: ";
    /// The prefix of the reason for closing a link, if this broker cannot accept the client just
    /// now.
    pub const REFUSED: &str = "refused: ";
    /// The reason for closing a dialled link, if the node that answers belongs to another cluster.
    pub const WRONG_CLUSTER: &str = "it belongs to another cluster";
}

/// A broker's response to [`Hello`], with what the client needs to start publishing and
/// subscribing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Welcome {
    /// The cluster that the broker belongs to.
    pub cluster: ClusterId,
    /// The broker's node id.
    pub node: NodeId,
    /// The broker's name.
    pub name: String,
    /// The names of all members, up or not. Sent only if [`Hello::broker`] names no member.
    pub members: Option<Vec<String>>,
    /// The number of lanes in the cluster.
    pub lanes: u8,
    /// One epoch for each time that the cluster was rebuilt, oldest first.
    pub epochs: Vec<Epoch>,
    /// The lane that a new publisher should take.
    pub lane: LaneId,
    /// The broker's limits, so that the client can refuse what exceeds them before sending.
    #[serde(with = "any_limits")]
    pub limits: Limits,
    /// The certificates of the roots by which the client is to verify brokers from now on, in PEM.
    pub authorities: Arc<str>,
    /// The cluster's time when the message was sent.
    pub time: Timestamp,
    /// The broker's present status.
    pub status: BrokerStatus,
    /// The QoS rules that the client must apply to what it publishes.
    pub rules: Rules,
    /// What the client's user may do.
    pub grant: Arc<Grant>,
    /// The live brokers, best first, as `Locate` would give them.
    pub brokers: Vec<BrokerInfo>,
}

/// What a broker tells its clients about itself and the other brokers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerStatus {
    /// False while the broker is cut off from the majority, cannot follow its lanes, or is closed.
    pub serving: bool,
    /// True if the node takes no clients, because it is stopping, drained, removed or only a coordinator.
    pub is_closed: bool,
    /// False until the broker has heard enough clocks to know the cluster's time.
    pub knows_time: bool,
    /// The nodes that the broker's failure detector takes for dead.
    pub suspects: Vec<NodeId>,
    /// How many clients are connected. A change in this field alone is not announced.
    pub client_count: u32,
}
