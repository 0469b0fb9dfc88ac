//! What goes into a stage and what comes out, and how much room each takes in a step.

use std::time::Instant;

use serde::{Deserialize, Serialize};
use tidings_client::{
    Attributes, Bytes, Client, Priority, PublisherId, Reliability, Sample, Stamp, Timestamp,
};

use tidings_filter::{FilterInput, SampleView};
use tidings_protocol::{Limits, encode_attributes};

use crate::measurements::Counts;

/// The attribute that says which path made an output.
pub const PATH_ATTRIBUTE: &str = "tidings-path";
/// The attribute with the key for which an output was made.
pub const KEY_ATTRIBUTE: &str = "tidings-key";
/// The attribute with the start of the window from which an output was made.
pub const WINDOW_START_ATTRIBUTE: &str = "tidings-window-start";
/// The attribute with the end of that window.
pub const WINDOW_END_ATTRIBUTE: &str = "tidings-window-end";
/// The attribute of an output on an edge, with the time of the source sample that caused it.
pub const SOURCE_ATTRIBUTE: &str = "tidings-source";
/// The attribute that makes a sample on an edge a report of progress. Its value is the source stamp's
/// time through which the sender is complete. A filter on an operator's inputs must let these pass.
pub const PROGRESS_ATTRIBUTE: &str = "tidings-progress";
/// The attribute that says which partition of the sender a report of progress is from.
pub const PARTITION_ATTRIBUTE: &str = "tidings-partition";
/// What the topic of each edge of a graph begins with.
pub const EDGE_PREFIX: &str = "$graphs/";

/// The bytes that an output is taken to occupy besides its topic, payload and attributes.
pub const OUTPUT_OVERHEAD_BYTES: usize = 128;
/// The bytes that an attribute is taken to occupy besides its name and any text.
const ATTRIBUTE_OVERHEAD_BYTES: usize = 16;

/// One input of a stage.
#[derive(Debug)]
pub struct Input {
    /// The topic that the input was published on, or is taken to have been.
    pub topic: String,
    /// The bytes that the program is given, unless a join or window takes their place.
    pub payload: Vec<u8>,
    /// What else is known of the input.
    pub details: Details,
    /// When the input was stored, or else when it arrived. The wait that the stage's SLA limits
    /// counts from here, and so does a deadline.
    pub time: Instant,
    /// The sample to acknowledge. `None` for a line of a file, or if it is acknowledged already.
    pub sample: Option<Sample>,
}

/// What a sample has besides its topic and payload.
///
/// It is stored with an input that waits as a key, so its names must not change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Details {
    /// The sample's attributes.
    pub attributes: Attributes,
    /// `None` for a best-effort sample, and for a line of a file that was not recorded.
    pub stamp: Option<Stamp>,
    /// When the source sample that caused this one was stored. For a sample that did not come over an edge,
    /// it is the time of its own stamp, or of its arrival if it is best-effort.
    pub source: Option<Timestamp>,
    /// The sample's publisher and sequence number.
    pub publisher: Option<(PublisherId, u64)>,
    /// The priority, which outputs inherit.
    pub priority: Priority,
    /// The end of the sample's lifespan, which outputs inherit.
    pub expiry: Option<Timestamp>,
    /// Whether this is a dead letter that an operator has given back to one partition.
    pub is_redriven: bool,
}

impl Details {
    /// Whether the sample came from a cluster that has not stored it.
    pub(crate) fn is_best_effort(&self) -> bool {
        self.stamp.is_none() && self.publisher.is_some()
    }
}

impl Input {
    /// An input that comes from no cluster.
    pub fn new(topic: impl Into<String>, payload: impl Into<Vec<u8>>) -> Self {
        Self {
            topic: topic.into(),
            payload: payload.into(),
            details: Details::default(),
            time: Instant::now(),
            sample: None,
        }
    }

    /// Makes an input of a sample, with its stamp's cluster time turned into this host's clock.
    pub fn from_sample(sample: Sample, client: &Client) -> Self {
        let stamp = sample.stamp();
        let age = stamp.zip(client.time_if_known()).map(|(stamp, time)| time - stamp.time());
        let now = Instant::now();
        let (attributes, source) = split_source(sample.topic(), sample.attributes());
        Self {
            topic: sample.topic().to_owned(),
            payload: sample.payload().to_vec(),
            details: Details {
                attributes,
                stamp,
                source: source.or(stamp.map(Stamp::time)).or_else(|| client.time_if_known()),
                publisher: Some((sample.publisher(), sample.sequence())),
                priority: sample.priority(),
                expiry: sample.expiry(),
                is_redriven: sample.is_redriven(),
            },
            time: age.and_then(|age| now.checked_sub(age)).unwrap_or(now),
            sample: Some(sample),
        }
    }

    /// The input that an output is for the next operator, when a graph runs with no cluster.
    pub fn from_output(output: Output) -> Self {
        let (attributes, source) = split_source(&output.topic, output.attributes);
        let details =
            Details { attributes, source, priority: output.priority, ..Details::default() };
        Self { details, ..Self::new(output.topic, output.payload) }
    }

    /// The partition and the source stamp's time, if this is a report of progress.
    pub fn progress(&self) -> Option<(u32, Timestamp)> {
        let attributes = &self.details.attributes;
        let through = attributes.text(PROGRESS_ATTRIBUTE)?.parse().ok()?;
        let partition = attributes.text(PARTITION_ATTRIBUTE)?.parse().ok()?;
        self.topic.starts_with(EDGE_PREFIX).then_some((partition, through))
    }

    /// Calls `read` on the input as a filter sees it.
    pub(crate) fn as_filter_input<T>(&self, read: impl FnOnce(&FilterInput<'_>) -> T) -> T {
        let details = &self.details;
        let attributes =
            encode_attributes(&details.attributes, &Limits::CEILING).unwrap_or_default();
        let publisher = details.publisher.map_or(PublisherId(0), |(publisher, _)| publisher);
        read(&FilterInput::new(SampleView {
            topic: &self.topic,
            priority: details.priority.level(),
            publisher: &publisher,
            attributes: &attributes,
            payload: &self.payload,
        }))
    }

    /// About how much memory the input takes.
    pub(crate) fn bytes(&self) -> usize {
        self.topic.len() + self.payload.len() + attribute_bytes(&self.details.attributes)
    }
}

/// Takes the source stamp out of the attributes of a sample on an edge.
fn split_source(topic: &str, attributes: Attributes) -> (Attributes, Option<Timestamp>) {
    if !topic.starts_with(EDGE_PREFIX) {
        return (attributes, None);
    }
    let source = attributes.text(SOURCE_ATTRIBUTE).and_then(|text| text.parse().ok());
    (without(&attributes, SOURCE_ATTRIBUTE), source)
}

/// A copy of `attributes` that lacks the one called `unwanted`.
pub fn without(attributes: &Attributes, unwanted: &str) -> Attributes {
    let mut others = Attributes::default();
    for (name, value) in attributes.iter().filter(|(name, _)| *name != unwanted) {
        others.insert(name, value.clone());
    }
    others
}

/// Why a stage publishes a sample.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OutputKind {
    /// It is a result, for the destination with this index in the plan.
    Result(usize),
    /// It is a result for which the program named a topic.
    Named,
    /// The stage gave up on an input. The attribute `tidings-reason` says why.
    DeadLetter,
    /// An input came after its windows had closed.
    Late,
    /// An input missed its edge's deadline, and goes to the edge's fallback.
    Expired,
    /// It is a report of progress.
    Progress,
}

/// One sample that a stage publishes, with nothing left to decide.
#[derive(Clone, Debug, PartialEq)]
pub struct Output {
    /// Why the sample is published.
    pub kind: OutputKind,
    /// The topic to publish on.
    pub topic: String,
    /// The bytes to publish.
    pub payload: Vec<u8>,
    /// All of the sample's attributes.
    pub attributes: Attributes,
    /// The sample's priority, before the user's limit is applied.
    pub priority: Priority,
    /// The cluster time at which the sample's lifespan ends.
    pub expiry: Option<Timestamp>,
    /// How hard the network tries to deliver the sample.
    pub reliability: Reliability,
    /// Whether the sample becomes its topic's current value.
    pub retain: bool,
}

impl Output {
    /// An output with no attributes and the default QoS.
    pub(crate) fn new(kind: OutputKind, topic: String, payload: Vec<u8>) -> Self {
        Self {
            kind,
            topic,
            payload,
            attributes: Attributes::default(),
            priority: Priority::NORMAL,
            expiry: None,
            reliability: Reliability::default(),
            retain: false,
        }
    }

    /// An upper bound on the bytes that the output takes in a step.
    pub(crate) fn step_bytes(&self) -> usize {
        OUTPUT_OVERHEAD_BYTES
            + self.topic.len()
            + self.payload.len()
            + attribute_bytes(&self.attributes)
    }
}

/// All that one step must store together. It is within the cluster's limits on a step.
#[derive(Debug, Default)]
pub struct StepContents {
    /// The samples to publish, in order.
    pub outputs: Vec<Output>,
    /// The inputs to acknowledge.
    pub acks: Vec<Sample>,
    /// The keys that have changed, each once, with its new value or `None` if it is removed.
    pub keys: Vec<(String, Option<Bytes>)>,
    /// How many keys the partition has once the step is stored.
    pub stored_keys: usize,
    /// The state to save. `None` leaves the saved state as it is.
    pub state: Option<Vec<u8>>,
    /// What the step adds to the stage's measurements.
    pub counts: Counts,
    /// What to tell the operator, if this copy is the one that stores the step.
    pub notes: Vec<String>,
}

/// An upper bound on the bytes that these attributes take in a step.
pub fn attribute_bytes(attributes: &Attributes) -> usize {
    let text_bytes = |name| attributes.text(name).map_or(0, str::len);
    attributes
        .iter()
        .map(|(name, _)| ATTRIBUTE_OVERHEAD_BYTES + name.len() + text_bytes(name))
        .sum()
}
