//! The settings of one stage, which `tidings run` makes from its flags and an agent from an
//! operator of a graph.

use std::ffi::OsString;
use std::fmt;
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tidings_client::{Client, Priority};
use tidings_filter::KeyField;
use tidings_protocol::Limits;

use crate::cpu_gate::CpuGate;
use crate::policies::{
    Consistency, Destination, InputEdge, ProcessingCap, Queue, QueueOrder, TimeWindow, Upstream,
};

/// The most partitions that a stage may have.
pub const MAX_PARTITIONS: u32 = 256;
/// Half of the default of the setting `limits.payload-bytes`.
const DEFAULT_MAX_LINE_BYTES: usize = 4 << 20;
/// The most sliding windows that one input may be in.
const MAX_WINDOWS_PER_INPUT: u128 = 100_000;

/// What the lines that a program reads and writes hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    /// The program reads a bare payload, and answers with one payload or an empty line.
    Lines,
    /// The program reads a JSON object, and answers with a JSON list of outputs.
    Json,
}

/// What a stage reads, runs and publishes. Begin with [`Plan::new`], and end with [`Plan::check`].
#[derive(Clone, Debug)]
pub struct Plan {
    /// The name of the stage as a whole, whatever its partitions.
    pub name: String,
    /// The patterns of the input topics. There is at least one, unless the stage runs offline.
    pub patterns: Vec<String>,
    /// Where each output goes, unless it names a topic of its own.
    pub destinations: Vec<Destination>,
    /// The protocol that the programs of all paths speak.
    pub protocol: Protocol,
    /// The field whose value gives an input its own state, join and window.
    pub key: Option<String>,
    /// Into how many partitions the inputs are split: by key, or with no key by stamp.
    pub partitions: u32,
    /// The partition that one engine works on, from 0. `run_live` sets it for each of its engines.
    pub partition: u32,
    /// Whether the program gets the latest value of each topic in place of one payload.
    pub join: bool,
    /// How many of the last payloads or joined rows the program gets as a list. `None` for no
    /// window by count.
    pub window: Option<usize>,
    /// The windows in time, which the program gets as they close.
    pub time_window: Option<TimeWindow>,
    /// The field that holds an input's event time. With `None`, time is the stamp.
    pub time_field: Option<String>,
    /// How far time must have passed a window's end, or a timer, before that is due.
    pub lateness: Duration,
    /// An event time that is further ahead of its input's stamp moves the time only to that stamp.
    pub max_ahead: Duration,
    /// How often the program is asked for its state. `None` if it has no state of its own.
    pub checkpoint_every: Option<Duration>,
    /// When state is saved.
    pub consistency: Consistency,
    /// The longest that the program may take over one input.
    pub cap: Option<ProcessingCap>,
    /// The queue in which inputs wait for a worker. With `None` they wait in order, and none is shed.
    pub queue: Option<Queue>,
    /// The edges of a graph that lead to this operator. They are empty for a stage on its own.
    pub edges: Vec<InputEdge>,
    /// The edges whose senders report their progress. See [`Upstream`].
    pub upstreams: Vec<Upstream>,
    /// Whether an earlier plan of the stage may have left inputs stored as keys, which this one must finish.
    pub inherits_held_inputs: bool,
    /// The processors that the stage shares with others. A worker needs a turn for each round.
    pub cpu_gate: Option<CpuGate>,
    /// The stage's priority at the `cpu_gate`.
    pub priority: Priority,
    /// Whether a copy on standby runs its program too, and discards the outputs.
    pub hot: bool,
    /// A program that gives no answer for this long has failed.
    pub stall_timeout: Duration,
    /// How often an input may fail before it becomes a dead letter.
    pub max_attempts: u32,
    /// The alternative programs, each with its arguments: the main one, and then its fallbacks.
    pub paths: Vec<Vec<OsString>>,
    /// Variables that are added to the environment of the programs.
    pub environment: Vec<(OsString, OsString)>,
    /// The folder in which the programs run. With `None` it is that of this process.
    pub directory: Option<PathBuf>,
    /// The longest that an input should wait for its outputs to be stored. With `None` the stage
    /// keeps to one worker.
    pub sla: Option<Duration>,
    /// The most processes that the stage runs at once to keep its SLA.
    pub max_workers: usize,
    /// The longest line that a program may write. The stage's state may have half as many bytes.
    pub max_line_bytes: usize,
    /// The client whose cluster's limits and rights the outputs must keep to. `None` when offline.
    pub client: Option<Client>,
    /// Shows a message to the operator.
    pub log: Log,
}

/// Where a stage's messages for the operator go.
#[derive(Clone)]
pub struct Log(Arc<dyn Fn(&str) + Send + Sync>);

impl Log {
    /// A log that passes each message to `show`.
    pub fn new(show: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self(Arc::new(show))
    }
}

impl Deref for Log {
    type Target = dyn Fn(&str) + Send + Sync;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

impl fmt::Debug for Log {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Log")
    }
}

impl Plan {
    /// A stateless stage with the defaults of `tidings run`, and with no inputs or destinations yet.
    /// With an empty `command` it runs no program, and each input is its own output.
    pub fn new(name: impl Into<String>, command: Vec<OsString>, log: Log) -> Self {
        Self {
            name: name.into(),
            patterns: Vec::new(),
            destinations: Vec::new(),
            protocol: Protocol::Lines,
            key: None,
            partitions: 1,
            partition: 0,
            join: false,
            window: None,
            time_window: None,
            time_field: None,
            lateness: Duration::ZERO,
            max_ahead: tidings_graph::DEFAULT_MAX_AHEAD,
            checkpoint_every: None,
            consistency: Consistency::Strong,
            cap: None,
            queue: None,
            edges: Vec::new(),
            upstreams: Vec::new(),
            inherits_held_inputs: false,
            cpu_gate: None,
            priority: Priority::NORMAL,
            hot: false,
            stall_timeout: Duration::from_secs(10),
            max_attempts: 5,
            paths: vec![command],
            environment: Vec::new(),
            directory: None,
            sla: None,
            max_workers: 1,
            max_line_bytes: DEFAULT_MAX_LINE_BYTES,
            client: None,
            log,
        }
    }

    /// Refuses settings that cannot work together. The error names them as the flags of
    /// `tidings run`.
    pub fn check(&self) -> Result<(), String> {
        for (flag, field) in [("--key", &self.key), ("--time", &self.time_field)] {
            if let Some(field) = field
                && let Err(error) = KeyField::parse(field, &Limits::CEILING)
            {
                return Err(format!(
                    "bad {flag} {field:?}, which is a field as a filter names it: {error}"
                ));
            }
        }
        let has_checkpoints = self.has_checkpoints();
        let has_time = self.time_window.is_some() || self.has_key_state();
        let (size, step) = match self.time_window {
            Some(TimeWindow::Slide { size, step }) => (size, step),
            Some(TimeWindow::Tumble(size) | TimeWindow::Session(size)) => (size, size),
            None => (Duration::MAX, Duration::MAX),
        };
        let problems = [
            (
                has_checkpoints && self.protocol != Protocol::Json,
                "--checkpoint-every needs --protocol json",
            ),
            (
                has_checkpoints && self.max_workers > 1,
                "a program that has state sees every input, so it has one worker",
            ),
            (
                has_checkpoints && self.sla.is_some() && self.sla <= self.checkpoint_every,
                "outputs wait for a checkpoint, so --sla must be longer than --checkpoint-every",
            ),
            (
                [Some(self.stall_timeout), self.sla].contains(&Some(Duration::ZERO)),
                "--stall-timeout and --sla must be above zero",
            ),
            (
                has_checkpoints && self.is_keyed(),
                "--checkpoint-every does not go with --key or a window in time; with --key and --protocol json, the program answers with each key's state",
            ),
            (
                !(1..=MAX_PARTITIONS).contains(&self.partitions),
                "--partitions must be from 1 to 256",
            ),
            (
                self.partitions > 1 && self.key.is_none() && self.has_state_of_inputs(),
                "--partitions splits the keys, so a stage with a join, a window or checkpoints needs --key for it",
            ),
            (
                self.time_window.is_some() && self.has_rows(),
                "--join and --window do not go with --tumble, --slide or --session",
            ),
            (size.is_zero() || step.is_zero(), "a window's length and step must be above zero"),
            (
                step > size,
                "the step of --slide is longer than its windows, so some inputs would be in none; write it as LENGTH/STEP",
            ),
            (
                size.as_nanos() / step.as_nanos().max(1) > MAX_WINDOWS_PER_INPUT,
                "--slide would put each input in over 100,000 windows; give it a longer step",
            ),
            (
                !has_time && (self.time_field.is_some() || !self.lateness.is_zero()),
                "--time and --lateness need --tumble, --slide or --session, or else the timers of --key with --protocol json",
            ),
            (
                self.time_window.is_some() && self.reorders_inputs(),
                "a window in time takes its inputs in order, so its queue must be fifo",
            ),
            (self.queue.is_some_and(|queue| queue.size == 0), "a queue's size must be above zero"),
            (
                self.cap.as_ref().is_some_and(|cap| cap.limit.is_zero()),
                "a processing cap must be above zero",
            ),
            (
                self.cap.as_ref().is_some_and(|cap| cap.limit >= self.stall_timeout),
                "a processing cap must be shorter than --stall-timeout",
            ),
            (
                !self.has_program() && (self.has_state_of_inputs() || self.key.is_some()),
                "a key, a join, a window or checkpoints need a program",
            ),
        ];
        match problems.into_iter().find(|(applies, _)| *applies) {
            Some((_, problem)) => Err(problem.into()),
            None => Ok(()),
        }
    }

    /// Whether the stage saves state with its steps.
    pub fn is_stateful(&self) -> bool {
        self.has_state_of_inputs() || self.has_keyed_state()
    }

    /// Whether the stage's subscription must be in total order. A stage with state needs that so that every
    /// copy sees the same sequence. Any operator of a graph may come to need it when the graph is changed,
    /// and changing a subscription's order would repeat inputs.
    pub fn needs_total_order(&self) -> bool {
        self.is_stateful() || !self.edges.is_empty()
    }

    /// Whether the stage's steps store keys, which the next holder must load before it begins.
    pub fn has_keyed_state(&self) -> bool {
        self.is_keyed() || self.holds_inputs() || self.inherits_held_inputs
    }

    /// Whether a partition must be given the inputs of all partitions, for their event times or for
    /// the reports of progress among them. The engine skips those that are not its own.
    pub fn reads_all_partitions(&self) -> bool {
        self.time_field.is_some() || !self.upstreams.is_empty()
    }

    /// Whether the stage tells an operator downstream of its progress.
    pub fn reports_progress(&self) -> bool {
        self.destinations.iter().any(|destination| destination.reports_progress)
    }

    /// Whether some inputs come from where no sender reports its progress. For those, the stage is complete
    /// as far as it has read.
    pub(crate) fn reads_sources(&self) -> bool {
        let is_upstream = |pattern: &String| {
            self.upstreams.iter().any(|edge| edge.topic == *pattern && edge.ended_at.is_none())
        };
        self.upstreams.is_empty() || !self.patterns.iter().all(is_upstream)
    }

    /// Whether the stage has a key or windows in time.
    pub(crate) fn is_keyed(&self) -> bool {
        self.key.is_some() || self.time_window.is_some()
    }

    /// Whether the program may answer with a key's state and timers.
    pub(crate) fn has_key_state(&self) -> bool {
        self.key.is_some() && self.protocol == Protocol::Json
    }

    fn has_state_of_inputs(&self) -> bool {
        self.has_rows() || self.has_checkpoints() || self.time_window.is_some()
    }

    /// Whether inputs wait until they can be taken in the order of their source stamps.
    pub(crate) fn merges_upstreams(&self) -> bool {
        !self.upstreams.is_empty() && (self.has_state_of_inputs() || self.has_key_state())
    }

    fn reorders_inputs(&self) -> bool {
        self.queue.is_some_and(|queue| queue.order != QueueOrder::Fifo)
    }

    /// Whether inputs are taken in another order than they come in. A cursor cannot say which of
    /// them are done, so those that wait are stored as keys.
    pub(crate) fn holds_inputs(&self) -> bool {
        self.merges_upstreams() || self.reorders_inputs()
    }

    /// Whether the stage keeps a join or a window by count for its program.
    pub(crate) fn has_rows(&self) -> bool {
        self.join || self.window.is_some()
    }

    /// Whether the program has state of its own.
    pub(crate) fn has_checkpoints(&self) -> bool {
        self.checkpoint_every.is_some()
    }

    /// Whether inputs leave the queue only when a worker is ready for them. That gives the queue's size
    /// and order, and the deadlines, their meaning.
    pub(crate) fn is_on_demand(&self) -> bool {
        self.queue.is_some() || self.edges.iter().any(|edge| edge.deadline.is_some())
    }

    /// Whether the topic of any destination has a field.
    pub(crate) fn has_templates(&self) -> bool {
        self.destinations.iter().any(|destination| destination.topic.as_plain().is_none())
    }

    /// The topic of the first destination that has no field.
    pub(crate) fn first_plain_topic(&self) -> Option<&str> {
        self.destinations.iter().find_map(|destination| destination.topic.as_plain())
    }

    pub(crate) fn has_program(&self) -> bool {
        !self.paths[0].is_empty()
    }

    pub(crate) fn has_fallback(&self) -> bool {
        self.paths.len() > 1
    }

    /// The most bytes that a checkpoint or a key's state may have, and likewise a join and window
    /// together.
    pub(crate) fn max_state_bytes(&self) -> usize {
        self.max_line_bytes / 2
    }

    /// The most bytes that the payloads of one window in time may have.
    pub(crate) fn max_window_bytes(&self) -> usize {
        8 * self.max_line_bytes
    }

    /// Whether `topic` is one of the stage's inputs, so that it would read what it published there.
    pub fn reads(&self, topic: &str) -> bool {
        self.patterns.iter().any(|pattern| tidings_client::matches(pattern, topic))
    }

    /// The index in `edges` of the edge on which an input with this topic has come.
    pub fn edge_of(&self, topic: &str) -> Option<usize> {
        self.edges.iter().position(|edge| edge.has_topic(topic))
    }

    /// The topic of the inputs that the stage gives up on.
    pub fn dead_topic(&self) -> String {
        format!("$dead/{}", self.name)
    }

    /// The topic of the inputs that come after their windows have closed.
    pub fn late_topic(&self) -> String {
        format!("$late/{}", self.name)
    }
}

/// What operators call the path with this index in [`Plan::paths`].
pub fn path_name(path: usize) -> String {
    if path == 0 { "main".into() } else { format!("fallback-{path}") }
}
