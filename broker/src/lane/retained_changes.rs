//! Keeps retained wills, and the retained outputs of steps, in real-time order with other retained writes.
//!
//! These are published by their lane's leader, so they wait here for the read-index rounds that a
//! client's retained batch waits for at its broker. See `ingress/retained.rs`.
//!
//! A *will* is the message that MQTT publishes for a client whose connection is lost. The rounds,
//! one for each other lane, give the highest stamp that those lanes have committed. The entry is
//! stamped above that, so that it replaces every retained value that was written before it.

use tidings_protocol::access::STATE_PREFIX;
use tidings_protocol::{LaneId, Stamp, Timestamp};

use crate::log::Content;
use crate::read_index::{OtherLaneRounds, ReadIndex};

/// The changes that publish a retained sample. There is at most one for each MQTT session and each group.
#[derive(Debug, Default)]
pub struct RetainedChanges {
    /// Each change with its rounds, once those have been requested.
    waiting: Vec<(Option<OtherLaneRounds>, Content)>,
    /// Each change with the time that its stamp must exceed.
    ready: Vec<(Content, Timestamp)>,
}

impl RetainedChanges {
    /// Keeps the change if it publishes a retained sample, and otherwise gives it back. A stage's keys do
    /// not count, since no other lane has their topics.
    pub fn hold_if_retained(&mut self, content: Content) -> Option<Content> {
        let has_retained = content.batches().any(|(_, batch)| {
            let records = batch.records().map(|(record, _)| record);
            let mut published =
                records.take_while(|record| !record.topic.starts_with(STATE_PREFIX));
            published.any(|record| record.retention.may_be_current())
        });
        if !has_retained {
            return Some(content);
        }
        self.waiting.push((None, content));
        None
    }

    /// Requests a read-index round of the other lanes for each new change, and makes ready the
    /// changes whose rounds are complete. Returns whether any change became ready.
    pub fn advance(&mut self, own_lane: LaneId, read_index: &mut ReadIndex) -> bool {
        let ready_before = self.ready.len();
        for (rounds, content) in std::mem::take(&mut self.waiting) {
            let rounds = rounds.unwrap_or_else(|| OtherLaneRounds::request(own_lane, read_index));
            if rounds.are_complete(read_index) {
                let floor = rounds.highest_stamp(read_index).map_or(Timestamp::START, Stamp::time);
                self.ready.push((content, floor));
            } else {
                self.waiting.push((Some(rounds), content));
            }
        }
        self.ready.len() > ready_before
    }

    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    /// The changes that may be proposed, each with the time that its stamp must exceed.
    pub fn take_ready(&mut self) -> Vec<(Content, Timestamp)> {
        std::mem::take(&mut self.ready)
    }
}
