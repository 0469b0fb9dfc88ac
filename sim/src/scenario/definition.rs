//! A whole scenario with its fault schedule, and the facts that follow from its tables.
//!
//! Nodes are known by their index from 0, which is one less than the number in their name.

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidings_node::LogSizes;
use tidings_protocol::{REPLICAS, Roles};

use super::{
    Action, ClientSettings, FaultKind, HttpClient, KeyedClient, KeyedStage, Link, Machine,
    MqttClientSpec, Network, NodeSettings, Policy, Publisher, QosRule, Span, Subscriber, Variant,
};

/// The sizes that `small-logs` selects.
const SMALL_LOGS: LogSizes = LogSizes {
    segment_bytes: 16 << 10,
    block_bytes: 1 << 10,
    cache_bytes: 2 << 10,
    checkpoint_bytes: 6 << 10,
};

/// A cluster, a workload and a schedule of faults. Times count from time zero, when publishing
/// begins.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Scenario {
    /// One line for `tidings sim list` and for reports.
    pub description: String,
    /// How long the publishers publish.
    pub duration: Span,
    /// How many times to run the scenario, with consecutive seeds.
    pub runs: u64,
    /// How many nodes there are, counting those that join later. They are named from `n1`.
    pub nodes: usize,
    /// If above zero, the first so many nodes are only coordinators, and the rest only brokers.
    pub coordinators: usize,
    /// The zones, to which nodes are assigned round-robin.
    pub zones: Vec<String>,
    /// Whether nodes advertise host names, which follow them when they move, rather than IP addresses.
    pub host_names: bool,
    /// Whether publishing and faults wait until the lanes have leaders and every client has connected.
    pub warm_up: bool,
    /// Whether segments, caches and checkpoints are tiny, so that a short run exercises them all.
    pub small_logs: bool,
    /// A `serve --config` file, which the caller reads into `node`.
    pub node_config: Option<PathBuf>,
    /// The configuration of every node.
    pub node: NodeSettings,
    /// The failover settings of every native client.
    pub client: ClientSettings,
    /// The delay and loss of paths that have no entry in `links`.
    pub network: Network,
    /// The paths between zones. The last entry for a pair of zones applies.
    #[serde(rename = "link")]
    pub links: Vec<Link>,
    /// The speed of every node.
    pub machine: Machine,
    /// A rule that overrides the QoS of publish calls.
    pub qos_rule: Option<QosRule>,
    /// The history policies.
    #[serde(rename = "policy")]
    pub policies: Vec<Policy>,
    /// The publisher tables, each of which may stand for several clients.
    #[serde(rename = "publisher")]
    pub publishers: Vec<Publisher>,
    /// The subscriber tables, each of which may stand for several clients.
    #[serde(rename = "subscriber")]
    pub subscribers: Vec<Subscriber>,
    /// The tables of MQTT clients.
    #[serde(rename = "mqtt")]
    pub devices: Vec<MqttClientSpec>,
    /// The tables of HTTP clients.
    #[serde(rename = "http")]
    pub http_clients: Vec<HttpClient>,
    /// The tables of clients that use buckets, ids, conditions and schedules.
    #[serde(rename = "keyed")]
    pub keyed_clients: Vec<KeyedClient>,
    /// The keyed stages.
    #[serde(rename = "stage")]
    pub stages: Vec<KeyedStage>,
    /// What the operator does, in order.
    #[serde(rename = "action")]
    pub actions: Vec<Action>,
    /// The fault schedule. Faults may overlap.
    #[serde(rename = "fault")]
    pub faults: Vec<Fault>,
    /// Bounds that the runs must keep besides the guarantees.
    pub expect: Expectations,
    /// Copies of the scenario with some keys changed. If there are any, they are run in place of the
    /// scenario itself.
    #[serde(rename = "variant")]
    pub variants: Vec<Variant>,
}

impl Default for Scenario {
    fn default() -> Self {
        Self {
            description: String::new(),
            duration: Span::millis(10_000),
            runs: 1,
            nodes: 3,
            coordinators: 0,
            zones: Vec::new(),
            host_names: false,
            warm_up: true,
            small_logs: false,
            node_config: None,
            node: NodeSettings::default(),
            client: ClientSettings::default(),
            network: Network::default(),
            links: Vec::new(),
            machine: Machine::default(),
            qos_rule: None,
            policies: Vec::new(),
            publishers: Vec::new(),
            subscribers: Vec::new(),
            devices: Vec::new(),
            http_clients: Vec::new(),
            keyed_clients: Vec::new(),
            stages: Vec::new(),
            actions: Vec::new(),
            faults: Vec::new(),
            expect: Expectations::default(),
            variants: Vec::new(),
        }
    }
}

// The nodes.
impl Scenario {
    /// The names `n1`, `n2` and so on, in order of index.
    pub fn node_names(&self) -> impl Iterator<Item = String> + use<> {
        (1..=self.nodes).map(|number| format!("n{number}"))
    }

    /// The zone of the node with this index. `None` if the scenario has no zones.
    pub fn zone_of_node(&self, node: usize) -> Option<&String> {
        self.zones.get(node % self.zones.len().max(1))
    }

    /// The indices of the nodes that are in `names`, or whose zone is.
    pub fn nodes_named(&self, names: &[String]) -> Vec<usize> {
        let is_named = |(node, name): &(usize, String)| {
            names.contains(name)
                || self.zone_of_node(*node).is_some_and(|zone| names.contains(zone))
        };
        self.node_names().enumerate().filter(is_named).map(|(node, _)| node).collect()
    }

    /// Whether `name` is a node's name, such as `n1`.
    pub(crate) fn is_node_name(&self, name: &str) -> bool {
        self.node_names().any(|node| node == name)
    }

    /// The indices of the nodes that a fault of this kind targets.
    pub(crate) fn nodes_with_fault(&self, kind: FaultKind) -> BTreeSet<usize> {
        self.faults
            .iter()
            .filter(|fault| fault.kind == kind)
            .flat_map(|fault| self.nodes_named(&fault.targets))
            .collect()
    }

    /// How many nodes are members from the start. They have the lowest indices, and the rest join later.
    pub fn founders(&self) -> usize {
        self.nodes - self.nodes_with_fault(FaultKind::Join).len()
    }

    /// The indices of the nodes that are members from start to end.
    pub fn constant_nodes(&self) -> Vec<usize> {
        let removed = self.nodes_with_fault(FaultKind::Remove);
        (0..self.founders()).filter(|node| !removed.contains(node)).collect()
    }

    /// Whether nodes move, and none of `nodes` is a member at one IP address from start to end. Whoever knows
    /// only the first addresses of those nodes may then lose the cluster.
    pub(crate) fn moves_away_from(&self, mut nodes: impl Iterator<Item = usize>) -> bool {
        let moved = self.nodes_with_fault(FaultKind::Move);
        if moved.is_empty() {
            return false;
        }
        let constant = self.constant_nodes();
        nodes.all(|node| moved.contains(&node) || !constant.contains(&node))
    }

    /// Whether the node with this index is a broker, a coordinator or both.
    pub fn roles_of_node(&self, node: usize) -> Roles {
        match self.coordinators {
            0 => Roles::Both,
            count if node < count => Roles::Coordinator,
            _ => Roles::Broker,
        }
    }

    /// Whether the nodes that are members from start to end include three brokers and three coordinators.
    pub fn always_has_three_replicas(&self) -> bool {
        let nodes = self.constant_nodes();
        let count_other_than =
            |roles| nodes.iter().filter(|&&node| self.roles_of_node(node) != roles).count();
        count_other_than(Roles::Broker).min(count_other_than(Roles::Coordinator)) >= REPLICAS
    }

    /// The sizes of segments, blocks, caches and checkpoints that every node uses.
    pub fn log_sizes(&self) -> LogSizes {
        if self.small_logs { SMALL_LOGS } else { LogSizes::default() }
    }
}

// The clients.
impl Scenario {
    /// Each publisher client's name, from `p1`, with its table.
    pub fn each_publisher(&self) -> impl Iterator<Item = (String, &Publisher)> {
        let all = self.publishers.iter().flat_map(|table| std::iter::repeat_n(table, table.count));
        (1..).map(|number| format!("p{number}")).zip(all)
    }

    /// Each subscriber client's name, from `s1`, with its table.
    pub fn each_subscriber(&self) -> impl Iterator<Item = (String, &Subscriber)> {
        let all = self.subscribers.iter().flat_map(|table| std::iter::repeat_n(table, table.count));
        (1..).map(|number| format!("s{number}")).zip(all)
    }

    /// The table of each MQTT client, repeated `count` times.
    pub fn each_device(&self) -> impl Iterator<Item = &MqttClientSpec> {
        self.devices.iter().flat_map(|device| std::iter::repeat_n(device, device.count))
    }

    /// The table of each HTTP client, repeated `count` times.
    pub fn each_http_client(&self) -> impl Iterator<Item = &HttpClient> {
        self.http_clients.iter().flat_map(|client| std::iter::repeat_n(client, client.count))
    }

    /// Each keyed client's name, from `k1`, with its table.
    pub fn each_keyed_client(&self) -> impl Iterator<Item = (String, &KeyedClient)> {
        let all =
            self.keyed_clients.iter().flat_map(|table| std::iter::repeat_n(table, table.count));
        (1..).map(|number| format!("k{number}")).zip(all)
    }

    /// The table of the keyed client with this name, such as `k1`.
    pub fn keyed_client_named(&self, client: &str) -> Option<&KeyedClient> {
        self.each_keyed_client().find(|(name, _)| name == client).map(|(_, table)| table)
    }

    /// The name of each copy of a keyed stage, from `c1`, with the stage's index and the copy's within it.
    pub fn each_stage_copy(&self) -> impl Iterator<Item = (String, (usize, usize))> {
        let stages = self.stages.iter().enumerate();
        let all =
            stages.flat_map(|(stage, table)| (0..table.copies).map(move |copy| (stage, copy)));
        (1..).map(|number| format!("c{number}")).zip(all)
    }

    /// The names of all publishers, subscribers, keyed clients and copies of stages, in that order.
    pub(crate) fn client_names(&self) -> impl Iterator<Item = String> {
        let publishers = self.each_publisher().map(|(name, _)| name);
        let keyed_clients = self.each_keyed_client().map(|(name, _)| name);
        let copies = self.each_stage_copy().map(|(name, _)| name);
        publishers
            .chain(self.each_subscriber().map(|(name, _)| name))
            .chain(keyed_clients)
            .chain(copies)
    }

    /// Whether any native client is placed in the zone.
    pub(super) fn has_client_in(&self, zone: &String) -> bool {
        self.publishers.iter().any(|table| table.zone.as_ref() == Some(zone))
            || self.subscribers.iter().any(|table| table.zone.as_ref() == Some(zone))
            || self.keyed_clients.iter().any(|table| table.zone.as_ref() == Some(zone))
    }

    /// Whether the publisher has a name that no other claims, and the scenario has no QoS rule. Such a
    /// publisher numbers its samples, and resumes after a crash.
    pub fn owns_name(&self, publisher: &Publisher) -> bool {
        let namesakes = self.each_publisher().filter(|(_, other)| other.name == publisher.name);
        publisher.name.is_some() && namesakes.count() == 1 && self.qos_rule.is_none()
    }

    /// The user that a table of publishers signs in as, if it has a quota.
    pub fn limited_user_of(&self, spec: &Publisher) -> Option<String> {
        spec.quota?;
        self.publishers
            .iter()
            .position(|table| table == spec)
            .map(|index| format!("writer-{index}"))
    }

    /// The user that a table of subscribers signs in as. Only a table with `denied` topics has one.
    pub fn user_of(&self, subscriber: &Subscriber) -> Option<String> {
        let is_same = |table: &Subscriber| {
            (&table.patterns, &table.denied) == (&subscriber.patterns, &subscriber.denied)
        };
        let index = self.subscribers.iter().position(is_same)?;
        (!subscriber.denied.is_empty()).then(|| format!("reader-{index}"))
    }

    /// The user of the subscriber or keyed client with this name, such as `s1`.
    pub fn user_named(&self, client: &str) -> Option<String> {
        match self.each_subscriber().find(|(name, _)| name == client) {
            Some((_, subscriber)) => self.user_of(subscriber),
            None => self.keyed_client_named(client)?.user_name(),
        }
    }
}

// What a run may lose, and how long it may take.
impl Scenario {
    /// How long everything may take to arrive once faults and publishing have stopped.
    pub fn recovery_bound(&self) -> Duration {
        let usual = Duration::from_secs(20) + 4 * self.node.failover.election_timeout();
        self.expect.recovery.map_or(usual, |span| span.0)
    }

    /// Whether a policy, the storage limit or a short `keep` may remove stored samples during a run.
    pub fn trims(&self) -> bool {
        let history = self.node.history;
        !self.policies.is_empty()
            || history.limit.is_some()
            || history.keep < Duration::from_secs(3600)
    }

    /// How long the MQTT client with the smallest receive maximum needs for every MQTT message of the run.
    /// At QoS 2 each message takes two round trips to the client, and one to save its session.
    pub fn mqtt_backlog_time(&self) -> Duration {
        let Some(window) = self.devices.iter().map(|device| device.receive_maximum).min() else {
            return Duration::ZERO;
        };
        let rate: f64 = self.devices.iter().map(|device| device.rate * device.count as f64).sum();
        let link_delays = self.links.iter().filter_map(|link| Some(link.delay?.0));
        let one_way = link_delays.fold(self.network.delay.0, Duration::max) + self.network.jitter.0;
        (6 * one_way).mul_f64(rate * self.duration.0.as_secs_f64() / f64::from(window.max(1)))
    }

    /// How soon a sample must be gone from history once nothing keeps it there. Idle subscribers report
    /// their progress every 5 s and save it each second, and compaction waits for ten times
    /// `history.grace`. Compaction then rewrites a segment in each maintenance task, which takes four
    /// syncs.
    pub fn trimming_time(&self) -> Duration {
        let history = &self.node.history;
        let published = self.each_publisher().map(|(_, table)| table.rate * table.size.0 as f64);
        let keyed = self.each_keyed_client().map(|(_, table)| table.rate * table.size as f64);
        let bytes_per_second: f64 = published.chain(keyed).sum();
        let segments = bytes_per_second * self.duration.0.as_secs_f64()
            / self.log_sizes().segment_bytes as f64;
        let compaction = 4 * self.machine.sync.0 * segments as u32;
        Duration::from_secs(8) + 12 * history.grace + 20 * history.upkeep + compaction
    }

    /// Whether acknowledged samples may rightly be lost. That needs one node's log to be truncated,
    /// and a node to stay away for longer than restarted replicas wait for it.
    pub fn may_lose_log_end(&self) -> bool {
        let time_away = |node: usize| {
            let outages = self.faults.iter().filter(|fault| {
                fault.kind.is_outage() && self.nodes_named(&fault.targets).contains(&node)
            });
            outages.map(|fault| fault.ends(self) - fault.at.0).sum::<Duration>()
        };
        self.faults.iter().any(|fault| fault.kind == FaultKind::Truncation)
            && (0..self.nodes)
                .any(|node| time_away(node) >= 2 * self.node.failover.election_timeout())
    }

    /// When the last fault ends. Zero if there are no faults.
    pub(crate) fn faults_end(&self) -> Duration {
        self.faults.iter().map(|fault| fault.ends(self)).max().unwrap_or_default()
    }
}

/// A `[[fault]]` table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fault {
    /// When the fault begins.
    pub at: Span,
    /// What the fault does to its targets.
    pub kind: FaultKind,
    /// Names of nodes, clients or zones.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub targets: Vec<String>,
    /// The hosts at the other end of the affected paths. If empty, they are all hosts but the
    /// targets.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub others: Vec<String>,
    /// How long the fault lasts. With `None` it lasts until publishing ends.
    #[serde(rename = "for")]
    pub lasts: Option<Span>,
    /// The size of a delay or of a clock's step.
    pub by: Option<Span>,
    /// The chance of loss, or the fraction by which a clock drifts.
    pub rate: Option<f64>,
}

impl Fault {
    /// Whether `targets` and `others` name only one host, so that no path is affected.
    pub fn is_on_no_path(&self) -> bool {
        !self.others.is_empty()
            && self.targets.iter().chain(&self.others).all(|name| *name == self.others[0])
    }

    /// Whether the fault steps the wall clocks of all nodes together.
    pub fn steps_every_clock(&self, scenario: &Scenario) -> bool {
        matches!(self.kind, FaultKind::ClockForward | FaultKind::ClockBack)
            && scenario.nodes_named(&self.targets).len() == scenario.nodes
    }

    /// When the fault ends. No fault outlasts the publishing.
    pub fn ends(&self, scenario: &Scenario) -> Duration {
        if self.kind.is_instant() {
            return self.at.0;
        }
        self.lasts.map_or(scenario.duration.0, |span| scenario.duration.0.min(self.at.0 + span.0))
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.kind)?;
        for name in &self.targets {
            write!(f, " {name}")?;
        }
        if !self.others.is_empty() {
            write!(f, " / {}", self.others.join(" "))?;
        }
        Ok(())
    }
}

/// The `[expect]` table: what must hold over all runs besides the guarantees.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Expectations {
    /// The bound on the median time from an outage until delivery resumes.
    pub failover_median: Option<Span>,
    /// The bound on the longest time from an outage until delivery resumes.
    pub failover_worst: Option<Span>,
    /// How many times in all a healthy node may be suspected.
    pub false_suspicions: Option<u64>,
    /// How soon everything must be acknowledged and delivered once faults and publishing stop.
    pub recovery: Option<Span>,
}
