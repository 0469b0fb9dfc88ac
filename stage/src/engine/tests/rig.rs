//! Runs a pipeline with no processes and no cluster, under a seeded schedule.
//!
//! Answers come in any order, and the stage may stop after any step. It then goes on from nothing but what
//! its steps have stored.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use serde_json::Value;
use tidings_client::{Bytes, Step, Timestamp};

use crate::engine::jobs::Jobs;
use crate::engine::pipeline::Pipeline;
use crate::keyed::Keys;
use crate::measurements::Counts;
use crate::outcome::Verdict;
use crate::plan::{Log, Plan, Protocol};
use crate::policies::Destination;
use crate::program::{Request, line_protocol};
use crate::samples::{Input, Output, OutputKind};
use crate::template::TopicTemplate;

pub const SECOND: u64 = 1_000_000_000;

/// A stage with the key `k` that reads `in/#`. Its small limits make many small steps.
pub fn keyed_plan() -> Plan {
    Plan {
        patterns: vec!["in/#".into()],
        destinations: vec![Destination::new(TopicTemplate::plain("out"))],
        protocol: Protocol::Json,
        key: Some("k".into()),
        max_line_bytes: 8 << 10,
        ..Plan::new("s", vec!["program".into()], Log::new(|_| {}))
    }
}

/// An input whose source stamp is `source` nanoseconds.
pub fn input_at(source: u64, topic: &str, payload: &Value) -> Input {
    let mut input = Input::new(topic, payload.to_string());
    input.details.source = Some(Timestamp(source));
    input
}

/// What the cluster has.
#[derive(Default)]
pub struct Stored {
    pub outputs: Vec<Output>,
    pub keys: BTreeMap<String, Bytes>,
    pub state: Option<Vec<u8>>,
    pub counts: Counts,
    /// How many steps there were, and how many keys they changed in all.
    pub steps: usize,
    pub key_changes: usize,
}

impl Stored {
    /// The payloads of the outputs of one kind.
    pub fn payloads(&self, kind: OutputKind) -> Vec<String> {
        let outputs = self.outputs.iter().filter(|output| output.kind == kind);
        outputs.map(|output| String::from_utf8(output.payload.clone()).unwrap()).collect()
    }

    pub fn results(&self) -> Vec<String> {
        self.payloads(OutputKind::Result(0))
    }
}

/// One partition of a stage.
pub struct Rig {
    plan: Arc<Plan>,
    pipeline: Pipeline,
    jobs: Jobs,
    /// The jobs that the program has been sent, with their lines.
    in_flight: Vec<(u64, Vec<u8>)>,
    pub now: Instant,
    pub stored: Stored,
}

impl Rig {
    pub fn new(plan: Plan) -> Self {
        let (plan, now) = (Arc::new(plan), Instant::now());
        let pipeline = Pipeline::new(plan.clone(), None, Keys::default(), now).unwrap();
        let (jobs, stored) = (Jobs::default(), Stored::default());
        Self { plan, pipeline, jobs, in_flight: Vec::new(), now, stored }
    }

    /// Forgets all that has not been stored.
    pub fn restart(&mut self) {
        let mut keys = Keys::default();
        for (name, value) in &self.stored.keys {
            keys.apply(name, Some(value.clone())).unwrap();
        }
        self.pipeline =
            Pipeline::new(self.plan.clone(), self.stored.state.clone(), keys, self.now).unwrap();
        self.jobs.clear();
        self.in_flight.clear();
    }

    pub fn pipeline(&mut self) -> &mut Pipeline {
        &mut self.pipeline
    }

    pub fn has_room(&self) -> bool {
        self.pipeline.has_room(&self.jobs)
    }

    pub fn push(&mut self, input: Input) {
        self.pipeline.push(input, &mut self.jobs).unwrap();
    }

    /// Sends the program one more job, if there is any. Two jobs of one key are never in flight.
    pub fn send(&mut self) -> bool {
        self.pipeline.advance(&mut self.jobs, self.now).unwrap();
        self.pipeline.refill(&mut self.jobs, self.now).unwrap();
        let Some((Request::Job(id), line)) = self.jobs.take_next() else { return false };
        let line = line.to_vec();
        let key = &self.jobs.origin(id).key;
        let is_second = |(other, _): &(u64, _)| self.jobs.origin(*other).key == *key;
        assert!(!self.plan.has_key_state() || !self.in_flight.iter().any(is_second));
        self.in_flight.push((id, line));
        true
    }

    /// Has `program` answer the job in flight at `index`. With `None` the job is a dead letter.
    pub fn answer(&mut self, index: usize, program: &impl Fn(&Value) -> Option<Value>) {
        let (id, line) = self.in_flight.remove(index);
        let verdict = match program(&serde_json::from_slice(&line).unwrap()) {
            Some(answer) => {
                let (line, origin) = (answer.to_string(), self.jobs.origin(id));
                line_protocol::parse_answer(line.as_bytes(), origin, "main", &self.plan).unwrap()
            }
            None => Verdict::DeadLetter("it failed".into(), 5),
        };
        self.jobs.record_answer(id, verdict);
    }

    /// Stores the next step, if one is due, and checks it against the cluster's limits.
    pub fn store(&mut self) -> bool {
        self.pipeline.advance(&mut self.jobs, self.now).unwrap();
        self.pipeline.gather(&mut self.jobs, 0, self.now);
        let Some(step) = self.pipeline.take_step(false, self.now) else { return false };
        let key_bytes = step
            .keys
            .iter()
            .map(|(name, value)| Step::key_bytes("s", name, value.as_ref().map_or(0, Bytes::len)));
        let bytes: usize = key_bytes.chain(step.outputs.iter().map(Output::step_bytes)).sum();
        assert!(bytes <= 3 * self.plan.max_line_bytes, "a step has {bytes} bytes");
        assert!(step.outputs.len() + step.keys.len() <= Step::MAX_RECORDS);
        let stored = &mut self.stored;
        stored.steps += 1;
        stored.key_changes += step.keys.len();
        for (name, value) in step.keys {
            match value {
                Some(value) => _ = stored.keys.insert(name, value),
                None => assert!(stored.keys.remove(&name).is_some(), "{name} was never stored"),
            }
        }
        stored.state = step.state.or(stored.state.take());
        stored.outputs.extend(step.outputs);
        stored.counts.add(&step.counts);
        true
    }

    /// Answers and stores all that can be, one job at a time, with no time passing.
    pub fn settle(&mut self, program: &impl Fn(&Value) -> Option<Value>) {
        while self.send() || !self.in_flight.is_empty() || self.store() {
            if !self.in_flight.is_empty() {
                self.answer(0, program);
            }
        }
    }

    /// Takes `count` inputs through the stage under a random schedule.
    ///
    /// Inputs here have no samples to acknowledge, so `cursor` says from what is stored where a new holder
    /// goes on.
    pub fn run(
        &mut self,
        count: usize,
        input: impl Fn(usize) -> Input,
        cursor: impl Fn(&Stored) -> usize,
        program: &impl Fn(&Value) -> Option<Value>,
        rng: &mut Rng,
    ) {
        let mut next = 0;
        let restart_odds = [1, 3, 20, u32::MAX][rng.usize(..4)];
        while next < count || !self.jobs.is_empty() || !self.pipeline.is_idle() {
            self.now += Duration::from_millis(1);
            let burst = rng.usize(1..8);
            match rng.u8(..4) {
                0 => {
                    for _ in 0..burst {
                        if next < count && self.has_room() {
                            self.push(input(next));
                            next += 1;
                        }
                    }
                }
                1 => _ = (0..burst).all(|_| self.send()),
                2 => {
                    for _ in 0..burst.min(self.in_flight.len()) {
                        self.answer(rng.usize(..self.in_flight.len()), program);
                    }
                }
                _ => {
                    if self.store() && rng.u32(..restart_odds) == 0 {
                        self.restart();
                        next = cursor(&self.stored);
                    }
                }
            }
        }
    }

    /// Closes the windows that are left and fires the timers, as at the end of a file.
    pub fn end(&mut self, program: &impl Fn(&Value) -> Option<Value>) {
        while !self.pipeline.is_idle() || !self.pipeline.end() {
            self.now += Duration::from_secs(1);
            self.settle(program);
        }
    }
}

/// The cursor of a stage that holds no inputs and has one partition.
pub fn done_inputs(stored: &Stored) -> usize {
    stored.counts.inputs as usize
}
