//! The parts of a [`Plan`](crate::Plan): windows in time, destinations, edges and policies.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidings_client::{Priority, Reliability, Timestamp};

use crate::template::TopicTemplate;

/// How inputs are grouped by their times. A window includes its start and not its end.
///
/// It is part of a stage's saved state, so its names must not change.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TimeWindow {
    /// Windows of this length, end to end from the Unix epoch.
    Tumble(Duration),
    /// Windows that overlap.
    Slide {
        /// The length of each window.
        size: Duration,
        /// Each multiple of this from the Unix epoch is the start of a window.
        step: Duration,
    },
    /// A window ends once its key has had no input for this long.
    Session(Duration),
}

/// One place to which a stage publishes each output.
#[derive(Clone, Debug, PartialEq)]
pub struct Destination {
    /// The topic. A `{field}` is taken from the output, or else from its key or its input.
    pub topic: TopicTemplate,
    /// Whether an output becomes its topic's current value.
    pub retain: bool,
    /// With `None`, an output has the priority of its input.
    pub priority: Option<Priority>,
    /// How hard the network tries to deliver an output.
    pub reliability: Reliability,
    /// Whether this is an edge of a graph, on which each output carries its source stamp.
    pub is_edge: bool,
    /// Whether the operator at the end of this edge has it among its [`Upstream`]s, and so needs
    /// reports of progress. The topic of such an edge has no field.
    pub reports_progress: bool,
}

impl Destination {
    /// A plain topic or template, with the default QoS.
    pub fn new(topic: TopicTemplate) -> Self {
        Self {
            topic,
            retain: false,
            priority: None,
            reliability: Reliability::default(),
            is_edge: false,
            reports_progress: false,
        }
    }
}

/// One edge of a graph, as the operator at its end sees it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct InputEdge {
    /// The name of the source or operator that the edge comes from.
    pub from: String,
    /// Those of the plan's patterns that belong to this edge.
    pub patterns: Vec<String>,
    /// Whether an input is acknowledged before the program gets it, so that no other copy gets it
    /// again.
    pub is_at_most_once: bool,
    /// An input that was stored longer ago than this when its turn comes is not processed.
    pub deadline: Option<Duration>,
    /// The topic to which such an input goes. With `None` it is dropped. Either way it is counted.
    pub fallback: Option<String>,
    /// The earliest time of a stamp that counts on this edge. An earlier sample is from before the edge
    /// was made or the graph was reset, and is skipped.
    pub since: Option<Timestamp>,
    /// The latest such time, for an edge that has been removed.
    pub until: Option<Timestamp>,
    /// The filter of the edge's source. The subscription has it too, but cannot tell `since` and `until`.
    pub filter: Option<String>,
}

impl InputEdge {
    pub(crate) fn has_topic(&self, topic: &str) -> bool {
        self.patterns.iter().any(|pattern| tidings_client::matches(pattern, topic))
    }

    /// Whether a sample that is stamped at `time` counts on this edge.
    pub(crate) fn has_time(&self, time: Timestamp) -> bool {
        self.since.is_none_or(|since| since <= time) && self.until.is_none_or(|until| time <= until)
    }
}

/// An edge on which each partition of the sender reports the source stamp through which it is
/// complete.
///
/// An operator lists ALL the edges that come to it from operators, or none. It lists them if its
/// results depend on time, or if it must report progress itself. An operator with state then takes
/// its inputs in the order of their source stamps, so a sender that lags makes nothing late.
#[derive(Clone, Debug, PartialEq)]
pub struct Upstream {
    /// The edge's topic, exactly as it is among the plan's patterns.
    pub topic: String,
    /// How many partitions the sender has.
    pub partitions: u32,
    /// When the sender stopped sending on the edge, if that has been removed. No report follows.
    pub ended_at: Option<Timestamp>,
}

/// When a stage saves its state.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Consistency {
    /// With every step.
    #[default]
    Strong,
    /// At this interval, with the outputs and the cursor, which wait for it. Results stay exact.
    Snapshot(Duration),
    /// At this interval, while outputs and the cursor go at once. A failure loses the changes since.
    Lazy(Duration),
}

/// A limit on the time that the program takes over one input.
#[derive(Clone, Debug, PartialEq)]
pub struct ProcessingCap {
    /// A worker that takes longer is replaced, and its input changes no state.
    pub limit: Duration,
    /// The payload that such an input yields. With `None` it yields nothing.
    pub default: Option<Vec<u8>>,
}

/// The queue in which a partition's inputs wait for a worker.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Queue {
    /// The most inputs that wait.
    pub size: usize,
    /// Which input a worker gets next.
    pub order: QueueOrder,
    /// What happens to an input that finds the queue full.
    pub when_full: WhenFull,
}

/// Which of the waiting inputs is next. Outputs are stored in that order too.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum QueueOrder {
    /// The oldest.
    #[default]
    Fifo,
    /// The newest.
    Lifo,
    /// The oldest of those with the highest priority.
    Priority,
}

/// What a full queue does. In a queue by priority, only inputs of the lowest priority are shed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum WhenFull {
    /// Further inputs stay in the cluster until there is room.
    #[default]
    Wait,
    /// The input that has waited longest is shed.
    DropOldest,
    /// The input that has just come is shed.
    DropNewest,
}
