//! How far a stage's senders are complete, and the inputs that wait for the slowest of them.
//!
//! Reports are not saved. Every sender goes on reporting while it runs, so a new holder soon has them.

use std::collections::BTreeMap;

use tidings_client::Timestamp;

use super::entry::Entry;
use crate::plan::Plan;
use crate::samples::KEY_ATTRIBUTE;
use crate::time::Time;

/// Beyond this many waiting inputs or bytes, the first ones go on without waiting. What the slowest
/// sender gives later may then be late.
const MAX_WAITING: usize = 1_000_000;
const MAX_WAITING_BYTES: usize = 1 << 30;

/// The source stamp's time through which each stream of inputs is complete.
pub struct Reports {
    /// For each of the plan's upstreams, the last report of each partition.
    edges: Vec<Vec<Timestamp>>,
    /// For inputs that come straight from sources, how far the subscription has read.
    sources: Option<Timestamp>,
}

impl Reports {
    pub fn new(plan: &Plan) -> Self {
        let none_yet = |partitions: u32| vec![Timestamp::START; partitions as usize];
        Self {
            edges: plan.upstreams.iter().map(|edge| none_yet(edge.partitions)).collect(),
            sources: plan.reads_sources().then_some(Timestamp::START),
        }
    }

    /// Takes a report from the edge `topic`. One that no upstream should send is of an earlier version
    /// of the graph, and says nothing about the present one.
    pub fn note_report(&mut self, topic: &str, partition: u32, through: Timestamp, plan: &Plan) {
        if let Some(index) = plan.upstreams.iter().position(|edge| edge.topic == topic)
            && let Some(last) = self.edges[index].get_mut(partition as usize)
        {
            *last = through.max(*last);
        }
    }

    /// Records that the subscription has given every input that is stamped up to `through`.
    pub fn note_read(&mut self, through: Timestamp, plan: &Plan) {
        self.sources = self.sources.map(|last| last.max(through));
        for (reports, edge) in self.edges.iter_mut().zip(&plan.upstreams) {
            if edge.ended_at.is_some_and(|end| end <= through) {
                reports.fill(Timestamp::END);
            }
        }
    }

    /// Records that every stream is complete up to `through`.
    pub fn note_all(&mut self, through: Timestamp) {
        for last in self.edges.iter_mut().flatten().chain(&mut self.sources) {
            *last = through.max(*last);
        }
    }

    /// The least of the reports.
    pub fn through(&self) -> Timestamp {
        self.edges.iter().flatten().chain(&self.sources).copied().min().unwrap_or_default()
    }
}

/// The sort key of a waiting input. The order of arrival only breaks ties among the outputs of one key of
/// one sender.
///
/// The inputs that one source sample has caused go by their event times, so that none of them makes
/// another late.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct MergeOrder {
    source: Timestamp,
    time: Option<Time>,
    topic: String,
    senders_key: Option<String>,
    id: u64,
}

/// Puts the inputs of several streams into the order of their source stamps.
#[derive(Default)]
pub struct Merge {
    waiting: BTreeMap<MergeOrder, Entry>,
    bytes: usize,
}

impl Merge {
    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    /// Adds an input. A later one has a higher `id`.
    pub fn push(&mut self, id: u64, entry: Entry) {
        let input = &entry.input;
        let place = MergeOrder {
            source: input.details.source.unwrap_or_default(),
            time: entry.reading.time,
            topic: input.topic.clone(),
            senders_key: input.details.attributes.text(KEY_ATTRIBUTE).map(Into::into),
            id,
        };
        self.bytes += input.bytes();
        self.waiting.insert(place, entry);
    }

    /// Whether an input may go on, now that every stream is complete up to `through`.
    pub fn has_due(&self, through: Timestamp) -> bool {
        self.waiting.len() > MAX_WAITING
            || self.bytes > MAX_WAITING_BYTES
            || self.waiting.keys().next().is_some_and(|first| first.source <= through)
    }

    /// Takes the first input.
    pub fn pop(&mut self) -> Option<Entry> {
        let (_, entry) = self.waiting.pop_first()?;
        self.bytes -= entry.input.bytes();
        Some(entry)
    }
}
