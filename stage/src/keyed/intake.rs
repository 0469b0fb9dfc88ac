//! Where inputs wait for their turn: first for the slowest sender, and then in the queue.
//!
//! A cursor says only how far a stage has come in the order of arrival. So a stage that takes its
//! inputs in another order **holds** them: it acknowledges each one on arrival, and stores it as a key
//! until it is done. What needs no turn and has no effect, such as a shed input, overtakes the rest.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use tidings_client::{Error, Timestamp};
use tidings_filter::Filter;
use tidings_protocol::Limits;

use super::entry::{Arrival, Entry};
use super::queue::InputQueue;
use super::store::{Keys, RecordKind};
use super::upstreams::{Merge, Reports};
use crate::fields::Fields;
use crate::outcome::{Fate, Outcome};
use crate::plan::Plan;
use crate::policies::InputEdge;
use crate::routing;
use crate::samples::Input;

/// No further input is taken while this many outcomes wait to be passed on.
const MAX_DONE: usize = 1024;

/// The inputs that have come and have not had their turn.
pub struct Intake {
    plan: Arc<Plan>,
    fields: Fields,
    /// The parsed filter of each of the plan's edges.
    edge_filters: Vec<Option<Filter>>,
    /// The outcomes that go ahead of every waiting input.
    done: VecDeque<Outcome>,
    reports: Reports,
    merge: Merge,
    queue: InputQueue,
    /// The last mark that was put in the queue.
    marked: Timestamp,
    next_id: u64,
}

impl Intake {
    /// Whether a stage needs an intake. Any other makes a job of each input as it comes.
    pub fn is_needed(plan: &Plan) -> bool {
        plan.is_keyed()
            || plan.partitions > 1
            || plan.queue.is_some()
            || plan.reports_progress()
            || !plan.edges.is_empty()
            || !plan.upstreams.is_empty()
    }

    /// Begins with the inputs that are held in `keys`.
    pub fn new(plan: Arc<Plan>, keys: &mut Keys, now: Instant) -> Result<Self, Error> {
        let parse = |edge: &InputEdge| {
            let filter = edge.filter.as_ref().map(|text| Filter::parse(text, &Limits::CEILING));
            filter.transpose().map_err(|error| Error::Invalid(error.to_string()))
        };
        let mut intake = Self {
            fields: Fields::new(&plan)?,
            edge_filters: plan.edges.iter().map(parse).collect::<Result<_, _>>()?,
            done: VecDeque::new(),
            reports: Reports::new(&plan),
            merge: Merge::default(),
            queue: InputQueue::new(plan.queue),
            marked: Timestamp::START,
            next_id: 0,
            plan,
        };
        for (id, held) in keys.take(RecordKind::Queue)? {
            intake.next_id = id + 1;
            intake.place(id, Entry::restore(id, held, &intake.fields, &intake.plan, now));
        }
        Ok(intake)
    }

    pub fn has_room(&self) -> bool {
        self.done.len() < MAX_DONE && self.queue.has_room()
    }

    /// Whether nothing is left to pass on, except inputs that wait for a sender.
    pub fn is_idle(&self) -> bool {
        let through = self.reports.through();
        self.done.is_empty()
            && self.queue.is_empty()
            && !self.merge.has_due(through)
            && through <= self.marked
    }

    /// How many inputs wait.
    pub fn len(&self) -> usize {
        self.queue.len() + self.merge.len()
    }

    /// When the oldest input in the queue was stored.
    pub fn oldest_time(&self) -> Option<Instant> {
        self.queue.oldest().map(|entry| entry.input.time)
    }

    pub fn push(&mut self, input: Input) {
        if let Some(stamp) = input.details.stamp {
            if self.is_out_of_bounds(&input, stamp.time()) {
                return self.skip(input);
            }
            if self.plan.reports_progress() || !self.plan.upstreams.is_empty() {
                self.reports.note_read(stamp.time(), &self.plan);
            }
        }
        if let Some((partition, through)) = input.progress() {
            self.reports.note_report(&input.topic, partition, through, &self.plan);
            return self.skip(input);
        }
        let reading = self.fields.read(&input);
        if !reading.is_own && reading.time.is_none() {
            return self.skip(input);
        }
        let mut entry = Entry::new(input, reading);
        let id = self.next_id;
        self.next_id += 1;
        if self.plan.holds_inputs() {
            if entry.input.bytes() > self.plan.max_line_bytes {
                let limit = self.plan.max_line_bytes;
                let reason = format!("an input that waits for its turn may have {limit} bytes");
                let (input, mut outcome) = entry.finish(&self.plan);
                routing::add_dead_letter(&mut outcome, input, &reason, 0, &self.plan);
                self.done.push_back(outcome);
                return;
            }
            self.done.push_back(entry.hold(id));
        }
        self.place(id, entry);
    }

    /// Whether a sample that is stamped at `time` is too early or too late for one of its edges, and counts
    /// on no other.
    fn is_out_of_bounds(&self, input: &Input, time: Timestamp) -> bool {
        let edges = &self.plan.edges;
        let counts = |(edge, filter): (&InputEdge, &Option<Filter>)| {
            // The broker has ended the subscription at any sample on which a filter fails.
            let passes =
                |it: &Filter| input.as_filter_input(|input| it.matches(input).unwrap_or(true));
            edge.has_time(time)
                && edge.has_topic(&input.topic)
                && filter.as_ref().is_none_or(passes)
        };
        edges.iter().any(|edge| !edge.has_time(time) && edge.has_topic(&input.topic))
            && !edges.iter().zip(&self.edge_filters).any(counts)
    }

    /// Acknowledges a sample that is no input of this partition.
    fn skip(&mut self, input: Input) {
        self.done.push_back(Outcome { ack: input.sample, ..Outcome::default() });
    }

    fn place(&mut self, id: u64, entry: Entry) {
        if self.plan.merges_upstreams() {
            self.merge.push(id, entry);
        } else {
            self.enqueue(entry);
        }
    }

    fn enqueue(&mut self, entry: Entry) {
        for shed in self.queue.push(entry) {
            let (_, mut outcome) = shed.finish(&self.plan);
            outcome.set_fate(Fate::Shed);
            self.done.push_back(outcome);
        }
    }

    /// Records that the subscription has given every input that is stamped up to `through`.
    pub fn push_mark(&mut self, through: Timestamp) {
        self.reports.note_read(through, &self.plan);
    }

    /// Records that no input is to come, on any edge, whose source stamp is at most `through`.
    pub fn push_progress(&mut self, through: Timestamp) {
        self.reports.note_all(through);
    }

    /// Moves the inputs for which every sender is complete to the queue, and a mark after them. Call
    /// it after each run of pushes and pops.
    pub fn advance(&mut self) {
        let through = self.reports.through();
        while self.merge.has_due(through) {
            if !self.has_room() {
                return;
            }
            let entry = self.merge.pop().expect("an input is due");
            self.enqueue(entry);
        }
        if through > self.marked {
            self.marked = through;
            self.queue.push_mark(through);
        }
    }

    /// Takes what is next. An input that needs a worker leaves only if `may_start`.
    pub fn pop(&mut self, may_start: bool, now: Instant) -> Option<Arrival> {
        if let Some(outcome) = self.done.pop_front() {
            return Some(Arrival::Done(outcome));
        }
        if let Some(through) = self.queue.pop_mark() {
            return Some(Arrival::Mark(through));
        }
        let oldest = self.queue.oldest()?;
        let entry = if !oldest.reading.is_own || self.missed_edge(oldest, now).is_some() {
            self.queue.pop_oldest()?
        } else if may_start {
            self.queue.pop()?
        } else {
            return None;
        };
        let Some(edge) = self.missed_edge(&entry, now) else { return Some(Arrival::Input(entry)) };
        let (input, mut outcome) = entry.finish(&self.plan);
        routing::add_expired(&mut outcome, input, edge.fallback.as_deref(), &self.plan);
        Some(Arrival::Done(outcome))
    }

    /// The edge of one of this partition's inputs, if the input has missed that edge's deadline.
    fn missed_edge(&self, entry: &Entry, now: Instant) -> Option<&InputEdge> {
        if !entry.reading.is_own || !self.plan.is_on_demand() {
            return None;
        }
        let edge = &self.plan.edges[self.plan.edge_of(&entry.input.topic)?];
        (now.saturating_duration_since(entry.input.time) > edge.deadline?).then_some(edge)
    }
}
