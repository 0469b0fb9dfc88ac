//! [`ReadBuffer`]: what a partition has read and its engine has not yet been given, in order.
//!
//! An input of an at-most-once edge waits here until a step has acknowledged it, and all that is behind
//! it waits too.

use std::collections::VecDeque;
use std::time::Duration;

use tidings_client::{Error, Sample, Timestamp};

use crate::engine::Engine;
use crate::plan::Plan;
use crate::policies::Consistency;
use crate::samples::Input;

/// Nothing further is read while this many arrivals wait, or they have this many bytes.
const MAX_ARRIVALS: usize = 1024;
const MAX_BYTES: usize = 1 << 20;
/// The most at-most-once inputs that one step acknowledges ahead. A failure loses those not yet done.
const MAX_EARLY_ACKS: usize = 64;
/// The unacknowledged inputs in the engines of all partitions of a copy take about this much at most.
const MAX_BYTES_IN_ENGINES: usize = 64 << 20;
/// What an input is taken to occupy besides its payload.
const INPUT_OVERHEAD_BYTES: usize = 512;

#[derive(Clone, Copy, PartialEq)]
enum Clearance {
    Ready,
    NeedsAck,
    AckInFlight,
}

#[expect(clippy::large_enum_variant, reason = "marks are rare")]
enum Arrival {
    Input(Input, Clearance),
    /// Every input that is stamped up to this time has come.
    Mark(Timestamp),
}

impl Arrival {
    fn clearance(&self) -> Clearance {
        match self {
            Self::Input(_, clearance) => *clearance,
            Self::Mark(_) => Clearance::Ready,
        }
    }
}

pub struct ReadBuffer {
    arrivals: VecDeque<Arrival>,
    bytes: usize,
    /// The inputs that the engine has been given, and that no step has acknowledged.
    bytes_in_engine: usize,
    max_bytes_in_engine: usize,
    has_at_most_once_edge: bool,
}

impl ReadBuffer {
    pub fn new(plan: &Plan) -> Self {
        // One engine bounds itself. A queue must see its inputs to order or shed them, and a snapshot
        // acknowledges many at once.
        let is_bounded = plan.partitions > 1
            && plan.queue.is_none()
            && !matches!(plan.consistency, Consistency::Snapshot(_));
        let share = MAX_BYTES_IN_ENGINES / plan.partitions as usize;
        Self {
            arrivals: VecDeque::new(),
            bytes: 0,
            bytes_in_engine: 0,
            max_bytes_in_engine: if is_bounded { share } else { usize::MAX },
            has_at_most_once_edge: plan.edges.iter().any(|edge| edge.is_at_most_once),
        }
    }

    pub fn has_room(&self) -> bool {
        self.arrivals.len() < MAX_ARRIVALS && self.bytes < MAX_BYTES
    }

    pub fn is_empty(&self) -> bool {
        self.arrivals.is_empty()
    }

    /// Whether some inputs may be acknowledged before they are done, so that stopping would lose them.
    pub fn acknowledges_early(&self) -> bool {
        self.has_at_most_once_edge
    }

    /// The age of the oldest input, if that is first in line.
    pub fn lag(&self) -> Duration {
        match self.arrivals.front() {
            Some(Arrival::Input(input, _)) => input.time.elapsed(),
            _ => Duration::ZERO,
        }
    }

    pub fn push(&mut self, input: Input, plan: &Plan) {
        let needs_ack = self.has_at_most_once_edge
            && input.sample.as_ref().is_some_and(|sample| !sample.is_standby())
            && input.details.stamp.is_some()
            && input.progress().is_none()
            && plan.edge_of(&input.topic).is_some_and(|edge| plan.edges[edge].is_at_most_once);
        let clearance = if needs_ack { Clearance::NeedsAck } else { Clearance::Ready };
        self.bytes += input.payload.len();
        self.arrivals.push_back(Arrival::Input(input, clearance));
    }

    pub fn push_mark(&mut self, time: Timestamp) {
        self.arrivals.push_back(Arrival::Mark(time));
    }

    /// Forgets everything, as the engine does when it begins.
    pub fn clear(&mut self) {
        self.arrivals.clear();
        self.bytes = 0;
        self.bytes_in_engine = 0;
    }

    /// Forgets all that another copy can read again, because it is behind the last early acknowledgement.
    pub fn keep_only_acknowledged(&mut self) {
        while let Some(last) = self.arrivals.back()
            && !matches!(last, Arrival::Input(Input { sample: None, .. }, _))
        {
            self.arrivals.pop_back();
        }
    }

    /// Gives the engine what is ready, as far as it has room.
    pub fn feed(&mut self, engine: &mut Engine) -> Result<(), Error> {
        while self.arrivals.front().is_some_and(|first| first.clearance() == Clearance::Ready)
            && engine.has_room()
            && (self.bytes_in_engine < self.max_bytes_in_engine || engine.is_idle())
        {
            match self.arrivals.pop_front().expect("there is a first") {
                Arrival::Input(input, _) => {
                    self.bytes -= input.payload.len();
                    self.bytes_in_engine += input.sample.as_ref().map_or(0, bytes_of);
                    engine.push(input)?;
                }
                Arrival::Mark(time) => engine.push_mark(time),
            }
        }
        Ok(())
    }

    /// Notes the inputs that the engine has put in a step.
    pub fn note_done(&mut self, acks: &[Sample]) {
        self.bytes_in_engine = self.bytes_in_engine.saturating_sub(acks.iter().map(bytes_of).sum());
    }

    /// The at-most-once inputs to acknowledge in the next step. There are none while the engine has
    /// others waiting, unless it is the engine's job to hold inputs.
    pub fn take_early_acks(&mut self, engine: &Engine, plan: &Plan) -> Vec<Sample> {
        let is_due = self.arrivals.front().map(Arrival::clearance) == Some(Clearance::NeedsAck)
            && (plan.queue.is_some() || plan.holds_inputs() || engine.load().queued == 0);
        if !is_due {
            return Vec::new();
        }
        let mut acks = Vec::new();
        for arrival in &mut self.arrivals {
            if acks.len() < MAX_EARLY_ACKS
                && let Arrival::Input(input, clearance @ Clearance::NeedsAck) = arrival
            {
                *clearance = Clearance::AckInFlight;
                acks.extend(input.sample.take());
            }
        }
        acks
    }

    /// Lets the inputs go on that the last step has acknowledged.
    pub fn note_step_stored(&mut self) {
        if self.has_at_most_once_edge {
            for arrival in &mut self.arrivals {
                if let Arrival::Input(_, clearance @ Clearance::AckInFlight) = arrival {
                    *clearance = Clearance::Ready;
                }
            }
        }
    }
}

fn bytes_of(sample: &Sample) -> usize {
    INPUT_OVERHEAD_BYTES + sample.payload().len()
}
