//! What to simulate, as written in a TOML file. `docs/simulator.md` describes each key.

mod actions;
mod clients;
mod devices;
mod fault;
mod history;
mod http;
mod members;
mod variant;

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidings_node::{EFFORT_PER_ENTRY, EFFORT_PER_TURN, HistoryConfig, Timing};
use tidings_protocol::Limits;

pub use self::actions::{Action, ActionKind};
pub use self::clients::{ClientSettings, Publisher, QosRule, Subscriber};
pub use self::devices::{Device, MqttVersion};
pub use self::fault::{Fault, Kind};
pub use self::history::{Membership, Policy};
pub use self::http::HttpClient;
pub use self::variant::Variant;

macro_rules! built_in {
    ($($name:literal),+) => {
        /// The name and text of each scenario that is built in.
        pub const BUILT_IN: &[(&str, &str)] =
            &[$(($name, include_str!(concat!("../../scenarios/", $name, ".toml")))),+];
    };
}

built_in!(
    "steady",
    "broker-crash",
    "broker-freeze",
    "rolling-restart",
    "rolling-upgrade",
    "power-loss",
    "cluster-restarts",
    "failed-write",
    "zone-partition",
    "clock-step",
    "total-order",
    "damaged-disk",
    "full-disk",
    "worker-crash",
    "mqtt-sessions",
    "grow-and-shrink",
    "replace-node",
    "link-cut",
    "coordinators-down",
    "fifty-brokers",
    "detection-timeout",
    "client-count",
    "failover-path"
);

/// A span that files write as `250ms`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Span(pub Duration);

impl Span {
    pub const fn millis(milliseconds: u64) -> Self {
        Self(Duration::from_millis(milliseconds))
    }

    pub const fn micros(microseconds: u64) -> Self {
        Self(Duration::from_micros(microseconds))
    }
}

impl TryFrom<String> for Span {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match humantime::parse_duration(&text) {
            Ok(span) if span <= Duration::from_secs(86_400) => Ok(Self(span)),
            Ok(_) => Err("a duration is at most 1d".into()),
            Err(error) => Err(format!("{error}; a duration looks like 250ms or 10s")),
        }
    }
}

impl From<Span> for String {
    fn from(span: Span) -> Self {
        humantime::format_duration(span.0).to_string()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Scenario {
    pub description: String,
    /// How long the publishers publish.
    pub duration: Span,
    /// How many times to run it, with consecutive seeds.
    pub runs: u64,
    pub nodes: usize,
    /// The first so many are only coordinators, and the rest then only brokers.
    pub coordinators: usize,
    /// Nodes take these in turn.
    pub zones: Vec<String>,
    /// Whether time zero waits until the lanes have their usual leaders.
    pub warm_up: bool,
    /// Tiny segments, caches and checkpoints, so that a short run uses them all.
    pub small_logs: bool,
    /// A `serve --config` file, which the caller reads into `node`.
    pub node_config: Option<PathBuf>,
    pub node: NodeSettings,
    pub client: ClientSettings,
    pub network: Network,
    #[serde(rename = "link")]
    pub links: Vec<Link>,
    pub machine: Machine,
    pub qos_rule: Option<QosRule>,
    #[serde(rename = "policy")]
    pub policies: Vec<Policy>,
    #[serde(rename = "publisher")]
    pub publishers: Vec<Publisher>,
    #[serde(rename = "subscriber")]
    pub subscribers: Vec<Subscriber>,
    #[serde(rename = "mqtt")]
    pub devices: Vec<Device>,
    #[serde(rename = "http")]
    pub http_clients: Vec<HttpClient>,
    #[serde(rename = "action")]
    pub actions: Vec<Action>,
    #[serde(rename = "fault")]
    pub faults: Vec<Fault>,
    pub expect: Expectations,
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
            actions: Vec::new(),
            faults: Vec::new(),
            expect: Expectations::default(),
            variants: Vec::new(),
        }
    }
}

/// The keys of a node's configuration that bear on its behaviour.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NodeSettings {
    pub lanes: u8,
    pub limits: Limits,
    pub failover: Timing,
    pub history: HistoryConfig,
}

impl Default for NodeSettings {
    fn default() -> Self {
        Self {
            lanes: 6,
            limits: Limits::default(),
            failover: Timing::default(),
            history: HistoryConfig::default(),
        }
    }
}

/// Every path that no [`Link`] describes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Network {
    /// One way.
    pub delay: Span,
    /// Up to this much is added at random.
    pub jitter: Span,
    /// The chance that a write must be sent again.
    pub loss: f64,
}

impl Default for Network {
    fn default() -> Self {
        Self { delay: Span::micros(100), jitter: Span::micros(50), loss: 0.0 }
    }
}

/// The path between two zones.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Link {
    pub between: [String; 2],
    pub delay: Option<Span>,
    pub jitter: Option<Span>,
    pub loss: Option<f64>,
}

/// How long a node takes over things.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Machine {
    pub sync: Span,
    /// Processor time for each message that it receives or sends.
    pub message: Span,
    pub handshake: Span,
    /// Processor time for applying one log entry. Matching takes as long as the broker itself estimates.
    pub apply: Span,
    /// How many entries' worth of work it does in one turn, before it looks at its links again.
    pub slice: u32,
    /// The nodes' wall clocks are spread evenly over this span.
    pub clock_skew: Span,
}

impl Default for Machine {
    fn default() -> Self {
        Self {
            sync: Span::millis(1),
            message: Span::micros(5),
            handshake: Span::micros(500),
            apply: Span::micros(1),
            slice: (EFFORT_PER_TURN / EFFORT_PER_ENTRY) as u32,
            clock_skew: Span::default(),
        }
    }
}

/// What must hold besides the guarantees.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Expectations {
    pub failover_median: Option<Span>,
    pub failover_worst: Option<Span>,
    pub false_suspicions: Option<u64>,
    /// How soon everything must be acknowledged and delivered once faults and publishing stop.
    pub recovery: Option<Span>,
}

/// What is wrong, and at which key, such as `fault.0.at`.
#[derive(Debug)]
struct Problem {
    key: String,
    reason: String,
}

fn require(holds: bool, key: impl ToString, reason: impl ToString) -> Result<(), Problem> {
    if holds { Ok(()) } else { Err(Problem { key: key.to_string(), reason: reason.to_string() }) }
}

impl Scenario {
    /// An error gives the line and the reason.
    pub fn parse(text: &str) -> Result<Self, String> {
        let line = |offset: usize| 1 + text[..offset].matches('\n').count();
        let scenario: Self = toml::from_str(text).map_err(|error| {
            format!("line {}: {}", line(error.span().unwrap_or_default().start), error.message())
        })?;
        let located = |Problem { key, reason }| {
            format!("line {}: {key}: {reason}", line(offset_of(text, &key)))
        };
        let has_table = text.parse().is_ok_and(|table: toml::Table| table.contains_key("node"));
        let is_alone = scenario.node_config.is_none() || !has_table;
        require(is_alone, "node-config", "cannot be combined with a [node] table")
            .map_err(located)?;
        scenario.validate().map_err(located)?;
        for (n, variant) in scenario.variants.iter().enumerate() {
            let problem = |reason| located(Problem { key: format!("variant.{n}.set"), reason });
            scenario.with(variant).map_err(problem)?;
        }
        Ok(scenario)
    }

    pub fn to_toml(&self) -> String {
        toml::to_string(self).expect("a scenario is a TOML table")
    }

    pub fn node_names(&self) -> impl Iterator<Item = String> + use<> {
        (1..=self.nodes).map(|number| format!("n{number}"))
    }

    pub fn zone_of_node(&self, node: usize) -> Option<&String> {
        self.zones.get(node % self.zones.len().max(1))
    }

    /// The nodes, from 0, that are named or are in a named zone.
    pub fn nodes_named(&self, names: &[String]) -> Vec<usize> {
        let is_named = |(node, name): &(usize, String)| {
            names.contains(name)
                || self.zone_of_node(*node).is_some_and(|zone| names.contains(zone))
        };
        self.node_names().enumerate().filter(is_named).map(|(node, _)| node).collect()
    }

    /// How long everything may take to arrive once faults and publishing have stopped.
    pub fn recovery_bound(&self) -> Duration {
        let usual = Duration::from_secs(20) + 4 * self.node.failover.election_timeout();
        self.expect.recovery.map_or(usual, |span| span.0)
    }

    fn validate(&self) -> Result<(), Problem> {
        require((1..=63).contains(&self.nodes), "nodes", "must be from 1 to 63")?;
        require((1..=10_000).contains(&self.runs), "runs", "must be from 1 to 10,000")?;
        require(!self.duration.0.is_zero(), "duration", "must be above zero")?;
        require((1..=64).contains(&self.node.lanes), "node.lanes", "must be from 1 to 64")?;
        self.node.limits.validate().or_else(|reason| require(false, "node.limits", reason))?;
        self.node.failover.validate().or_else(|reason| require(false, "node.failover", reason))?;
        let is_plain = |zone: &String| {
            zone.strip_prefix(['n', 'p', 's']).is_none_or(|rest| rest.parse::<u32>().is_err())
        };
        require(
            self.zones.iter().all(is_plain),
            "zones",
            "cannot be named like a node or a client",
        )?;
        let is_chance = |loss: f64| (0.0..=0.9).contains(&loss);
        require(is_chance(self.network.loss), "network.loss", "must be from 0 to 0.9")?;
        for (n, link) in self.links.iter().enumerate() {
            for zone in &link.between {
                require(
                    self.has_zone(zone),
                    format!("link.{n}.between"),
                    format!("there is no zone {zone:?}"),
                )?;
            }
            require(
                link.loss.is_none_or(is_chance),
                format!("link.{n}.loss"),
                "must be from 0 to 0.9",
            )?;
        }
        require(self.machine.slice > 0, "machine.slice", "must be above zero")?;
        clients::validate(self)?;
        http::validate(self)?;
        devices::validate(self)?;
        history::validate(self)?;
        actions::validate(self)?;
        members::validate(self)?;
        fault::validate(self)
    }

    fn has_zone(&self, zone: &String) -> bool {
        self.zones.contains(zone) || self.placements().any(|placed| placed.zone == Some(zone))
    }
}

/// Where the key, or the nearest table around it, stands in the text.
fn offset_of(text: &str, key: &str) -> usize {
    let Ok(root) = toml::de::DeTable::parse(text) else { return 0 };
    let mut value = toml::Spanned::new(0..0, toml::de::DeValue::Table(root.into_inner()));
    for step in key.split('.') {
        let inner =
            step.parse::<usize>().map_or(value.get_ref().get(step), |n| value.get_ref().get(n));
        let Some(inner) = inner else { break };
        value = inner.clone();
    }
    value.span().start
}
