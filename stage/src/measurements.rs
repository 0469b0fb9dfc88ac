//! What a stage counts and times, for `graph show` and for the planner.

use std::time::Duration;

/// What has happened to inputs. Each step has its own counts, which add up.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Counts {
    /// The inputs of this partition that are done, whatever became of them.
    pub inputs: u64,
    /// Those inputs by their index in the plan's `edges`. Missing entries are 0.
    pub inputs_by_edge: Vec<u64>,
    /// The outputs that the program has given, each counted once however many destinations it has.
    pub outputs: u64,
    /// What was published to each of the plan's `destinations`. Missing entries are 0.
    pub outputs_by_destination: Vec<u64>,
    /// The inputs that a full queue has dropped.
    pub shed: u64,
    /// The inputs that came after their windows had closed.
    pub late: u64,
    /// The inputs that missed their edge's deadline, by the edge's index. Missing entries are 0.
    pub expired_by_edge: Vec<u64>,
    /// The inputs, windows and timers that took longer than the processing cap.
    pub capped: u64,
    /// The dead letters.
    pub dead_letters: u64,
}

impl Counts {
    /// Adds the counts of a later step, or of another partition.
    pub fn add(&mut self, other: &Self) {
        self.inputs += other.inputs;
        self.outputs += other.outputs;
        self.shed += other.shed;
        self.late += other.late;
        self.capped += other.capped;
        self.dead_letters += other.dead_letters;
        for (totals, counts) in [
            (&mut self.inputs_by_edge, &other.inputs_by_edge),
            (&mut self.outputs_by_destination, &other.outputs_by_destination),
            (&mut self.expired_by_edge, &other.expired_by_edge),
        ] {
            for (index, &count) in counts.iter().enumerate() {
                add_at(totals, index, count);
            }
        }
    }
}

/// Adds to one entry of a list of counts, which grows as far as it must.
pub fn add_at(counts: &mut Vec<u64>, index: usize, count: u64) {
    if counts.len() <= index {
        counts.resize(index + 1, 0);
    }
    counts[index] += count;
}

/// How hard an engine is working.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    /// The time that all workers together have spent on requests, since the engine was made.
    pub busy: Duration,
    /// The time for which jobs have waited at the `CpuGate`, since the engine was made.
    pub gate_wait: Duration,
    /// The age of the oldest input that is not done.
    pub lag: Duration,
    /// How many inputs wait in the queue.
    pub queued: usize,
    /// How many inputs are acknowledged, and kept as keys until they are done.
    pub held: usize,
    /// How many keys have a state, timers, rows or an open window.
    pub keys: usize,
    /// How many workers run.
    pub workers: usize,
}
