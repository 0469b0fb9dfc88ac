//! The batches that wait at a leader to be proposed, and which of them goes next.

use std::collections::VecDeque;

use tidings_protocol::{Batch, PerPriority, PriorityScheduler, PrioritySet};

use super::pipeline::Pipeline;
use crate::message::RoutedPublish;

/// While this much of one priority waits, further batches are rejected, and their publishers send
/// them again.
const MAX_WAITING_BYTES: usize = 8 << 20;

/// A queue of batches for each priority.
#[derive(Debug, Default)]
pub struct PublishQueue {
    waiting: PerPriority<VecDeque<RoutedPublish>>,
    waiting_bytes: PerPriority<usize>,
    scheduler: PriorityScheduler,
    /// Whether the leader's log is being synced. Small batches are then held back, as they would
    /// wait for the next sync anyway, and so reach the followers in one message.
    is_syncing: bool,
}

impl PublishQueue {
    /// Queues a batch under its priority. Returns the request if that queue is full, and otherwise
    /// `None`.
    pub fn try_push(&mut self, request: RoutedPublish) -> Option<RoutedPublish> {
        let priority = request.publish.batch.flow.priority;
        if self.waiting_bytes[priority] >= MAX_WAITING_BYTES {
            return Some(request);
        }
        self.waiting_bytes[priority] += request.memory_bytes();
        self.waiting[priority].push_back(request);
        None
    }

    pub fn set_syncing(&mut self, is_syncing: bool) {
        self.is_syncing = is_syncing;
    }

    /// Whether [`pop`](Self::pop) would return a batch.
    pub fn has_ready(&self, pipeline: &Pipeline) -> bool {
        !self.ready_priorities(pipeline).is_empty()
    }

    /// The next batch, of the priorities that the pipeline has room for.
    pub fn pop(&mut self, pipeline: &Pipeline) -> Option<RoutedPublish> {
        let priority = self.scheduler.pick(self.ready_priorities(pipeline))?;
        let request = self.waiting[priority].pop_front().expect("the priority was waiting");
        self.waiting_bytes[priority] -= request.memory_bytes();
        Some(request)
    }

    /// The priorities that have a batch waiting and room in the pipeline. The set is empty while
    /// small batches are held back for a sync.
    fn ready_priorities(&self, pipeline: &Pipeline) -> PrioritySet {
        if self.is_syncing && self.waiting_bytes.0.iter().sum::<usize>() < Batch::FULL_BYTES {
            return PrioritySet::default();
        }
        pipeline.admitted(self.waiting.keys_where(|queue| !queue.is_empty()))
    }
}
