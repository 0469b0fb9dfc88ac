//! The options of an operator's stage, and the policies of operators and edges.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidings_protocol::Reliability;

/// How far an event time may be ahead of its input's stamp, and still move a stage's time.
pub const DEFAULT_MAX_AHEAD: Duration = Duration::from_secs(24 * 3600);

/// What the flags of `tidings run` say of a stage, and the operator's policies.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Options {
    /// The protocol that the graph names. With `None`, the definition decides.
    pub protocol: Option<Protocol>,
    /// The operator takes only the inputs of which this is true.
    pub filter: Option<String>,
    /// The field whose every value has its own state, join and window.
    pub key: Option<String>,
    /// Into how many parts the keys are split or, with no key, the stamps.
    pub partitions: u32,
    /// Whether the program gets the latest value of each topic.
    pub join: bool,
    /// How many of the last inputs the program gets as a list.
    pub window: Option<u32>,
    /// The windows in time that the program gets.
    pub time_window: Option<TimeWindow>,
    /// The field that holds an input's time. With `None`, time is the stamp.
    pub time: Option<String>,
    /// How far time must have passed a window's end for the window to close.
    #[serde(with = "humantime_serde")]
    pub lateness: Duration,
    /// An event time that is further ahead of its input's stamp moves the time only to that stamp.
    #[serde(with = "humantime_serde")]
    pub max_ahead: Duration,
    /// How often the program is asked for its own state.
    #[serde(with = "humantime_serde")]
    pub checkpoint_every: Option<Duration>,
    /// A program that gives no answer for this long has failed.
    #[serde(with = "humantime_serde")]
    pub stall_timeout: Duration,
    /// How often an input may fail before it becomes a dead letter.
    pub max_attempts: u32,
    /// The longest that an input should wait for its outputs to be stored.
    #[serde(with = "humantime_serde")]
    pub sla: Option<Duration>,
    /// The most processes that one partition runs to keep the SLA.
    pub max_workers: u32,
    /// An input that takes longer than this yields `default_output`.
    #[serde(with = "humantime_serde")]
    pub processing_cap: Option<Duration>,
    /// The payload of the output for a capped input. With `None` such an input has no output.
    pub default_output: Option<String>,
    /// When the operator's state is stored.
    pub consistency: Consistency,
    /// The bound on waiting inputs. With `None` they wait in the cluster, in order.
    pub queue: Option<Queue>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            protocol: None,
            filter: None,
            key: None,
            partitions: 1,
            join: false,
            window: None,
            time_window: None,
            time: None,
            lateness: Duration::ZERO,
            max_ahead: DEFAULT_MAX_AHEAD,
            checkpoint_every: None,
            stall_timeout: Duration::from_secs(10),
            max_attempts: 5,
            sla: None,
            max_workers: 1,
            processing_cap: None,
            default_output: None,
            consistency: Consistency::Strong,
            queue: None,
        }
    }
}

impl Options {
    /// Whether an input's outputs may depend on earlier inputs.
    pub fn is_stateful(&self) -> bool {
        self.key.is_some()
            || self.join
            || self.window.is_some()
            || self.time_window.is_some()
            || self.checkpoint_every.is_some()
    }

    /// Whether the operator's stage may acknowledge inputs early, and keep them as keys until their turn.
    pub fn may_hold_inputs(&self) -> bool {
        self.is_stateful() || self.queue.is_some_and(|queue| queue.order != QueueOrder::Fifo)
    }
}

/// What the lines that a program reads and writes hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Protocol {
    /// Bare payloads.
    #[default]
    Lines,
    /// Whole samples in, and lists of outputs out.
    Json,
}

/// How inputs are gathered into windows in time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TimeWindow {
    /// Windows of this length, one after another.
    Tumble(#[serde(with = "humantime_serde")] Duration),
    /// Windows that overlap.
    Slide {
        /// The length of a window.
        #[serde(with = "humantime_serde")]
        length: Duration,
        /// The time from one window's start to the next one's.
        #[serde(with = "humantime_serde")]
        step: Duration,
    },
    /// A window that ends once there has been no input for this long.
    Session(#[serde(with = "humantime_serde")] Duration),
}

/// When an operator's state is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Consistency {
    /// With every step.
    Strong,
    /// At this interval.
    Snapshot(#[serde(with = "humantime_serde")] Duration),
    /// So seldom that a failure may lose state.
    Lazy,
}

/// The inputs that wait for an operator's program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Queue {
    /// The most inputs that wait.
    pub size: u32,
    /// Which input is taken next.
    pub order: QueueOrder,
    /// What happens to one input more.
    pub when_full: WhenFull,
}

/// Which of the waiting inputs is taken next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum QueueOrder {
    /// The oldest.
    Fifo,
    /// The newest.
    Lifo,
    /// The oldest of those with the highest priority.
    Priority,
}

/// What a full queue does with a further input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum WhenFull {
    /// The input waits in the cluster.
    Block,
    /// The oldest input is shed, and counted.
    DropOldest,
    /// The new input is shed, and counted.
    DropNewest,
}

/// How hard an edge tries to deliver a sample.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Delivery {
    /// The sample is not stored.
    BestEffort,
    /// The sample is stored, but no program is given it a second time after a failure.
    AtMostOnce,
    /// The sample is stored, and may be repeated.
    AtLeastOnce,
    /// The sample is stored, and yields its outputs once.
    #[default]
    ExactlyOnce,
}

impl Delivery {
    /// The reliability with which the edge's samples are published.
    pub fn reliability(self) -> Reliability {
        match self {
            Self::BestEffort => Reliability::BestEffort,
            Self::AtLeastOnce => Reliability::AtLeastOnce,
            Self::AtMostOnce | Self::ExactlyOnce => Reliability::ExactlyOnce,
        }
    }
}
