//! The bounded queue in which inputs wait for a worker, with its order and what it sheds.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use tidings_client::{Priority, Timestamp};

use super::entry::Entry;
use crate::policies::{Queue, QueueOrder, WhenFull};

/// The queue of a stage that sets none. It only keeps the engine fed.
const DEFAULT_QUEUE: Queue =
    Queue { size: 1024, order: QueueOrder::Fifo, when_full: WhenFull::Wait };
/// A queue is full too once its inputs have this many bytes.
const MAX_BYTES: usize = 64 << 20;
/// Beyond this many marks, a new one takes the place of the last. That only delays progress.
const MAX_MARKS: usize = 1024;

/// Inputs by their numbers of arrival, and the marks that have come between them.
pub struct InputQueue {
    settings: Queue,
    entries: BTreeMap<u64, Entry>,
    /// The entries, most urgent first. It is kept only for a queue by priority.
    by_priority: BTreeSet<(Reverse<Priority>, u64)>,
    /// Each mark with the number of the first input after it.
    marks: VecDeque<(u64, Timestamp)>,
    next_number: u64,
    bytes: usize,
}

impl InputQueue {
    pub fn new(settings: Option<Queue>) -> Self {
        Self {
            settings: settings.unwrap_or(DEFAULT_QUEUE),
            entries: BTreeMap::new(),
            by_priority: BTreeSet::new(),
            marks: VecDeque::new(),
            next_number: 0,
            bytes: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.marks.is_empty()
    }

    /// Whether another input may be pushed. A queue that sheds takes any.
    pub fn has_room(&self) -> bool {
        self.settings.when_full != WhenFull::Wait || !self.is_full()
    }

    fn is_full(&self) -> bool {
        self.entries.len() >= self.settings.size || self.bytes >= MAX_BYTES
    }

    pub fn oldest(&self) -> Option<&Entry> {
        self.entries.values().next()
    }

    /// Adds an input, and returns those that are shed for it, which may be itself.
    pub fn push(&mut self, entry: Entry) -> Vec<Entry> {
        let number = self.next_number;
        self.next_number += 1;
        self.bytes += entry.input.bytes();
        if self.settings.order == QueueOrder::Priority {
            self.by_priority.insert((Reverse(entry.input.details.priority), number));
        }
        self.entries.insert(number, entry);
        let mut shed = Vec::new();
        while (self.len() > self.settings.size || (self.bytes > MAX_BYTES && self.len() > 1))
            && let Some(victim) = self.victim()
        {
            shed.extend(self.remove(victim));
        }
        shed
    }

    /// The number of the input that a full queue sheds. `None` if it waits instead.
    fn victim(&self) -> Option<u64> {
        match (self.settings.when_full, self.by_priority.last()) {
            (WhenFull::Wait, _) => None,
            (WhenFull::DropOldest, None) => self.entries.keys().next().copied(),
            (WhenFull::DropNewest, None) => self.entries.keys().next_back().copied(),
            (WhenFull::DropOldest, Some(&(lowest, _))) => {
                self.by_priority.range((lowest, 0)..).next().map(|&(_, number)| number)
            }
            (WhenFull::DropNewest, Some(&(_, number))) => Some(number),
        }
    }

    fn remove(&mut self, number: u64) -> Option<Entry> {
        let entry = self.entries.remove(&number)?;
        self.by_priority.remove(&(Reverse(entry.input.details.priority), number));
        self.bytes -= entry.input.bytes();
        Some(entry)
    }

    /// Takes the input whose turn it is.
    pub fn pop(&mut self) -> Option<Entry> {
        let number = match self.settings.order {
            QueueOrder::Fifo => self.entries.keys().next(),
            QueueOrder::Lifo => self.entries.keys().next_back(),
            QueueOrder::Priority => self.by_priority.first().map(|(_, number)| number),
        };
        self.remove(*number?)
    }

    pub fn pop_oldest(&mut self) -> Option<Entry> {
        self.remove(*self.entries.keys().next()?)
    }

    /// Adds a mark, which leaves only after every input that is in the queue now.
    pub fn push_mark(&mut self, through: Timestamp) {
        let follows_mark = self.marks.back().is_some_and(|&(next, _)| next == self.next_number);
        if follows_mark || self.marks.len() >= MAX_MARKS {
            self.marks.pop_back();
        }
        self.marks.push_back((self.next_number, through));
    }

    /// Takes the first mark, if the inputs before it have all left.
    pub fn pop_mark(&mut self) -> Option<Timestamp> {
        let &(next, through) = self.marks.front()?;
        if self.entries.keys().next().is_some_and(|&oldest| oldest < next) {
            return None;
        }
        self.marks.pop_front();
        Some(through)
    }
}
