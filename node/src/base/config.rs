//! What a node is told when it starts, and the configurations of its cores that follow from that.
//! The runtime and the simulator each build a [`NodeConfig`], which then never changes.

use std::sync::Arc;

use tidings_auth::NodeKey;
use tidings_broker::BrokerConfig;
use tidings_broker::history::HistoryConfig;
use tidings_gateway::GatewayConfig;
use tidings_protocol::access::ListenerKind;
use tidings_protocol::memory::MemoryBudget;
use tidings_protocol::wire::{self, Welcome};
use tidings_protocol::{
    Address, AuthorityKeys, Build, ClusterIdentity, ClusterMap, Cursor, FeatureLevels, LaneId,
    Limits, Member, NodeId, Roles,
};
use tidings_replication::{FILES_VERSION, LogSizes, ReplicaConfig, Timing};

use super::formats::{BACKUP_FORMAT, DIRECTORY_FORMAT};
use super::raft_group::RaftGroup;

/// Everything that [`Node::open`](crate::Node::open) needs besides the disks and the time.
#[derive(Clone, Debug)]
pub struct NodeConfig {
    /// What was fixed when the cluster was founded or restored: its id, lanes and epochs.
    pub cluster_identity: ClusterIdentity,
    /// The newest cluster map that the node saved before this start.
    pub map: Arc<ClusterMap>,
    /// The node's own key, with which it endorses the nodes that it admits.
    pub key: NodeKey,
    /// The cluster's authority from format 1, which the node passes to nodes that join until it is replaced.
    pub format_1_authority: Option<AuthorityKeys>,
    /// The feature levels that the node knows.
    pub feature_levels: FeatureLevels,
    /// This node's id in `map`.
    pub me: NodeId,
    /// Where other nodes reach this node.
    pub address: Address,
    /// Where clients reach this node, if not at `address`.
    pub client_address: Option<Address>,
    /// Further addresses at which to look for members, in case they have all moved.
    pub peers: Vec<Address>,
    /// The zone that the operator put this node in, if any.
    pub zone: Option<String>,
    /// The roles that the coordinator may give this node.
    pub roles: Roles,
    /// The `[limits]` settings, which bound what clients may send and hold.
    pub limits: Limits,
    /// A new budget of `limits.memory`, which the node shares with its sockets.
    pub memory: MemoryBudget,
    /// The heartbeat interval, and the timeouts of failure detection and elections.
    pub timing: Timing,
    /// The `[history]` settings: how long samples are kept, and in how much space.
    pub history: HistoryConfig,
    /// The MQTT settings, and the addresses at which clients reach the MQTT and HTTP listeners.
    pub gateway: GatewayConfig,
    /// The user of an MQTT or HTTP client that shows no credential. `None` refuses such clients.
    pub guest: Option<String>,
    /// The URL of the node's dashboard. `None` if the node does not listen for HTTP.
    pub dashboard: Option<String>,
    /// The sizes of log segments, blocks and checkpoints, which the simulator shrinks.
    pub sizes: LogSizes,
    /// The estimated nanoseconds of processor time that the broker may spend on matching in one turn.
    pub cpu_cost_per_turn: usize,
    /// A random number that is different each time the node starts.
    pub incarnation: u64,
    /// Whether the host may have lost power since
    /// [`Node::knows_every_leader`](crate::Node::knows_every_leader) was last true. Only then can a
    /// log have lost its end unnoticed.
    pub may_have_lost_power: bool,
}

impl NodeConfig {
    /// The low half of `incarnation`, which heartbeats and log entries carry so that a restart can be
    /// noticed.
    pub(crate) fn short_incarnation(&self) -> u32 {
        self.incarnation as u32
    }

    /// The configuration of this node's replica of `group`.
    pub(crate) fn for_replica(&self, group: RaftGroup) -> ReplicaConfig {
        ReplicaConfig {
            me: self.me,
            target_members: group.target_members(&self.map),
            is_replaceable: group.can_replace(self.me, &self.map),
            boot: self.incarnation,
            may_have_lost_power: self.may_have_lost_power,
            timing: self.timing,
            layout: group.layout(self.cluster_identity.cluster, self.sizes),
        }
    }

    pub(crate) fn for_broker(&self) -> BrokerConfig {
        BrokerConfig {
            me: self.me,
            boot: self.incarnation,
            is_store: self.map.placement.settled.stores.contains(&self.me),
            epochs: self.cluster_identity.epochs.clone(),
            limits: self.limits,
            history: self.history,
            cpu_cost_per_turn: self.cpu_cost_per_turn,
        }
    }

    /// A welcome for clients with only the fields filled in that never change while the node runs.
    pub(crate) fn welcome_template(&self) -> Welcome {
        Welcome {
            cluster: self.cluster_identity.cluster,
            node: self.me,
            name: self.map.name(self.me),
            members: None,
            lanes: self.cluster_identity.lanes,
            epochs: self.cluster_identity.epochs.clone(),
            lane: LaneId(0),
            limits: self.limits,
            authorities: Default::default(),
            time: Default::default(),
            status: Default::default(),
            rules: Default::default(),
            grant: Default::default(),
            brokers: Vec::new(),
        }
    }

    /// The entry that this node asks the coordinator to record for it in the cluster map.
    pub(crate) fn own_member(&self) -> Member {
        let formats = [
            ("protocol", wire::VERSION),
            ("log", FILES_VERSION),
            ("identity", DIRECTORY_FORMAT),
            ("backup", BACKUP_FORMAT.version),
            ("cursor", Cursor::VERSION),
        ];
        let formats = formats.map(|(format, version)| (format.to_owned(), version)).into();
        let mqtt = [ListenerKind::Mqtt, ListenerKind::MqttTls]
            .iter()
            .find_map(|kind| self.gateway.listeners.get(kind));
        Member {
            key: Some(self.key.public()),
            client_address: self.client_address.clone(),
            administrator: self.map.member(self.me).map_or(1, Member::next_administrator),
            mqtt: mqtt.cloned(),
            zone: self.zone.clone(),
            roles: self.roles,
            build: Some(Build {
                release: env!("CARGO_PKG_VERSION").to_owned(),
                formats,
                feature_levels: self.feature_levels,
            }),
            ..Member::new(self.me, self.map.name(self.me), self.address.clone())
        }
    }
}
