//! Gathers outcomes into the next step, and says when that step is due under the stage's consistency.
//!
//! A key that changes several times in a step is stored once, and one that comes and goes within a step
//! is not stored at all.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::time::Instant;

use tidings_client::{Bytes, Timestamp};

use super::record_names::RecordNames;
use super::store::{Keys, RecordKind};
use crate::measurements::add_at;
use crate::outcome::{Change, Fate, Outcome};
use crate::plan::Plan;
use crate::policies::Consistency;
use crate::routing;
use crate::samples::{OUTPUT_OVERHEAD_BYTES, OutputKind, StepContents};

/// A step takes no further outcome once it has this many bytes. An output or key counts as 128 at
/// least, so with the largest outcome on top a step stays within the cluster's 16,384 records.
const TARGET_BYTES: usize = 256 << 10;
/// The same for a snapshot, and for the keys that a lazy stage puts off. They are stored early if they
/// reach it.
const SNAPSHOT_BYTES: usize = 640 << 10;
/// The most inputs in a step, and the most bytes of theirs that it keeps in memory.
const MAX_INPUTS: usize = 65_536;
const MAX_INPUT_BYTES: usize = 32 << 20;

/// Changed keys by name: the latest value of each, and whether it is new since the last step.
#[derive(Default)]
struct ChangedKeys {
    keys: BTreeMap<String, (Option<Bytes>, bool)>,
    bytes: usize,
}

impl ChangedKeys {
    /// Adds a change. `overhead` is what a key takes in a step besides its name and value.
    fn add(&mut self, Change { name, value, is_new }: Change, overhead: usize) {
        let name_bytes = overhead + name.len();
        let size = |value: &Option<Bytes>| name_bytes + value.as_ref().map_or(0, Bytes::len);
        match self.keys.entry(name) {
            Entry::Vacant(entry) => {
                self.bytes += size(&value);
                entry.insert((value, is_new));
            }
            Entry::Occupied(mut entry) => {
                self.bytes -= size(&entry.get().0);
                if value.is_none() && entry.get().1 {
                    entry.remove();
                } else {
                    self.bytes += size(&value);
                    entry.get_mut().0 = value;
                }
            }
        }
    }

    /// Forgets a key's change. Returns whether the key was new, and so has never been stored.
    fn discard(&mut self, name: &str, overhead: usize) -> bool {
        let Some((value, is_new)) = self.keys.remove(name) else { return false };
        self.bytes -= overhead + name.len() + value.map_or(0, |value| value.len());
        is_new
    }

    /// Moves the changes into a step, and brings its count of stored keys up to date.
    fn move_to(&mut self, step: &mut StepContents) {
        for (name, (value, is_new)) in std::mem::take(self).keys {
            step.stored_keys += usize::from(is_new);
            step.stored_keys = step.stored_keys.saturating_sub(usize::from(value.is_none()));
            step.keys.push((name, value));
        }
    }
}

/// The outcomes that have been taken in order, and are not yet in a step.
pub struct PendingStep {
    plan: Arc<Plan>,
    contents: StepContents,
    output_bytes: usize,
    input_bytes: usize,
    keys: ChangedKeys,
    /// The keys that a lazy stage stores only at its interval.
    put_off: ChangedKeys,
    progress: Option<Timestamp>,
    has_outcomes: bool,
    /// How many inputs are held as keys, as of the last outcome.
    held_inputs: usize,
    /// How many keys are stored, as of the last step that was taken.
    stored_keys: usize,
    record_names: RecordNames,
    /// When the state first differed from the one that is saved.
    unsaved_since: Option<Instant>,
}

impl PendingStep {
    pub fn new(plan: Arc<Plan>) -> Self {
        Self {
            plan,
            contents: StepContents::default(),
            output_bytes: 0,
            input_bytes: 0,
            keys: ChangedKeys::default(),
            put_off: ChangedKeys::default(),
            progress: None,
            has_outcomes: false,
            held_inputs: 0,
            stored_keys: 0,
            record_names: RecordNames::default(),
            unsaved_since: None,
        }
    }

    /// Counts the keys that an earlier holder has left.
    pub fn begin_with(&mut self, keys: &Keys) {
        self.held_inputs = keys.held_inputs();
        self.stored_keys = keys.count();
        self.record_names = RecordNames::of(keys);
    }

    pub fn held_inputs(&self) -> usize {
        self.held_inputs
    }

    pub fn has_outcomes(&self) -> bool {
        self.has_outcomes
    }

    /// A program's checkpoints are snapshots already, and a stage with no state has none to make.
    fn consistency(&self) -> Consistency {
        match self.plan.consistency {
            Consistency::Snapshot(_) if self.plan.has_checkpoints() => Consistency::Strong,
            _ if !self.plan.is_stateful() => Consistency::Strong,
            consistency => consistency,
        }
    }

    /// `bytes`, or less where the cluster's limit on a step calls for that.
    fn limit(&self, bytes: usize) -> usize {
        bytes.min(self.plan.max_line_bytes / 4)
    }

    /// Whether the step must be taken before another outcome is added.
    pub fn is_full(&self) -> bool {
        let is_snapshot = matches!(self.consistency(), Consistency::Snapshot(_));
        let target = if is_snapshot { SNAPSHOT_BYTES } else { TARGET_BYTES };
        self.output_bytes + self.keys.bytes >= self.limit(target)
            || self.put_off.bytes >= self.limit(SNAPSHOT_BYTES)
            || self.contents.acks.len() >= MAX_INPUTS
            || self.input_bytes >= MAX_INPUT_BYTES
    }

    /// Records that the stage's state has changed with no outcome.
    pub fn note_state_changed(&mut self, now: Instant) {
        self.unsaved_since.get_or_insert(now);
    }

    pub fn add(&mut self, outcome: Outcome, now: Instant) {
        self.count(&outcome);
        self.has_outcomes = true;
        self.note_state_changed(now);
        self.progress = self.progress.max(outcome.progress);
        for output in outcome.outputs {
            self.output_bytes += output.step_bytes();
            self.contents.outputs.push(output);
        }
        if let Some(sample) = outcome.ack {
            self.input_bytes += sample.payload().len();
            self.contents.acks.push(sample);
        }
        self.contents.notes.extend(outcome.note);
        for change in outcome.changes {
            self.add_change(change);
        }
    }

    /// Adds a change to the step. A lazy stage delays new values of its state, but not removals or held
    /// inputs: after a failure, those would be repeated or lost.
    fn add_change(&mut self, change: Change) {
        let overhead = OUTPUT_OVERHEAD_BYTES + self.plan.name.len();
        let is_lazy = matches!(self.consistency(), Consistency::Lazy(_));
        let is_held_input = RecordKind::Queue.has_name(&change.name);
        if is_held_input {
            self.held_inputs =
                if change.is_new { self.held_inputs + 1 } else { self.held_inputs - 1 };
        }
        if !is_lazy || is_held_input {
            self.keys.add(change, overhead);
        } else if change.value.is_some() {
            let was_removed = self.keys.keys.contains_key(&change.name);
            self.keys.discard(&change.name, overhead);
            self.put_off.add(Change { is_new: change.is_new && !was_removed, ..change }, overhead);
        } else if !self.put_off.discard(&change.name, overhead) {
            self.keys.add(change, overhead);
        }
    }

    fn count(&mut self, outcome: &Outcome) {
        let counts = &mut self.contents.counts;
        counts.outputs += u64::from(outcome.results);
        counts.capped += u64::from(outcome.is_capped);
        counts.dead_letters += u64::from(outcome.dead_letters);
        for output in &outcome.outputs {
            if let OutputKind::Result(destination) = output.kind {
                add_at(&mut counts.outputs_by_destination, destination, 1);
            }
        }
        let Some((edge, fate)) = outcome.input else { return };
        counts.inputs += 1;
        counts.shed += u64::from(fate == Fate::Shed);
        counts.late += u64::from(fate == Fate::Late);
        if let Some(edge) = edge {
            add_at(&mut counts.inputs_by_edge, edge, 1);
            if fate == Fate::Expired {
                add_at(&mut counts.expired_by_edge, edge, 1);
            }
        }
    }

    /// Takes the step if it is due, or with `flush` if there is anything to store. Also returns whether
    /// the stage's state is to be saved with it.
    pub fn take(&mut self, flush: bool, now: Instant) -> Option<(StepContents, bool)> {
        let since = self.unsaved_since?;
        let is_over = |interval| flush || now.saturating_duration_since(since) >= interval;
        let saves_state = match self.consistency() {
            Consistency::Strong => true,
            Consistency::Snapshot(interval) if is_over(interval) || self.is_full() => true,
            Consistency::Snapshot(_) => return None,
            Consistency::Lazy(interval) => {
                is_over(interval) || self.put_off.bytes >= self.limit(SNAPSHOT_BYTES)
            }
        };
        if !saves_state && !self.has_outcomes {
            return None;
        }
        let mut contents = std::mem::take(&mut self.contents);
        contents.stored_keys = self.stored_keys;
        self.keys.move_to(&mut contents);
        if saves_state {
            self.put_off.move_to(&mut contents);
            self.unsaved_since = None;
        }
        self.stored_keys = contents.stored_keys;
        self.record_names.rename(&mut contents.keys);
        if let Some(through) = self.progress.take() {
            contents.outputs.extend(routing::progress_reports(through, &self.plan));
        }
        (self.output_bytes, self.input_bytes, self.has_outcomes) = (0, 0, false);
        Some((contents, saves_state))
    }
}
