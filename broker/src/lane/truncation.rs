//! Finds samples that were lost because the nodes restarted without the only one that held them.
//!
//! After power loss, a log that has lost its end looks like one whose last write was torn. If that
//! replica and one that lags elect a leader while the third is away, the third later has to discard
//! what only it holds. The leader notes such an election in the log (`Content::MissedVoters`).
//! The returning replica cannot tell whether its discarded batches had been acknowledged, so it
//! reports each that no publisher has sent again.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use tidings_protocol::planted::Bug;
use tidings_protocol::wire::GapReason;
use tidings_protocol::{Batch, Flow, Moment, PublisherId, Timestamp};
use tidings_replication::ReadIndexRound;

use crate::log::{Entry, LaneState, RangeTombstone, RangeTombstoneId};

/// Publishers get this long to reconnect and resend what was never acknowledged.
const RESEND_TIME: Duration = Duration::from_secs(5);
const REPORT_INTERVAL: Duration = Duration::from_millis(500);

/// What a replica has discarded of one flow.
#[derive(Debug)]
struct DiscardedFlow {
    /// The times of the flow's first and last discarded batches.
    first: Timestamp,
    last: Timestamp,
    /// The last batch, without its body.
    batch: Batch,
}

/// One replica's discarded batches, until it is known that they are stored again or reported as
/// lost.
#[derive(Debug)]
pub struct DiscardedBatches {
    flows: BTreeMap<(PublisherId, Flow), DiscardedFlow>,
    /// The lane's head when the first batch was discarded.
    head: Timestamp,
    /// The read-index round after which the state shows what the new leader made of the log.
    caught_up: ReadIndexRound,
    report_at: Moment,
}

impl DiscardedBatches {
    /// `head` is the lane's head at the time when the first batch is discarded.
    pub fn new(head: Timestamp) -> Self {
        Self {
            flows: BTreeMap::new(),
            head,
            caught_up: ReadIndexRound::default(),
            report_at: Moment::NEVER,
        }
    }

    /// Records entries that the replica has just dropped from its log, and puts off the report so
    /// that their publishers can resend them. The report also waits for the read-index round
    /// `caught_up`.
    pub fn add(&mut self, entries: &[Bytes], caught_up: ReadIndexRound, now: Moment) {
        self.caught_up = caught_up;
        self.report_at = now + RESEND_TIME;
        for entry in entries.iter().filter_map(|bytes| Entry::decode(bytes).ok()) {
            if let Some(batch) = entry.content.accepted_batch() {
                let key = (batch.publisher, batch.flow);
                let first =
                    self.flows.get(&key).map_or(entry.time, |flow| flow.first.min(entry.time));
                let batch = Batch { body: Bytes::new(), ..*batch };
                self.flows.insert(key, DiscardedFlow { first, last: entry.time, batch });
            }
        }
    }

    /// Whether to call [`report`](Self::report), given the latest complete read-index round.
    pub fn is_due(&self, reached: ReadIndexRound, now: Moment) -> bool {
        reached >= self.caught_up && now >= self.report_at
    }

    /// The tombstone that gives readers a gap for the loss. `None` if nothing acknowledged can have
    /// been lost, or the log has that tombstone by now.
    pub fn report(&mut self, state: &LaneState, now: Moment) -> Option<RangeTombstone> {
        self.report_at = now + REPORT_INTERVAL;
        // The lane's head at an election that missed a voter. A complete election discards nothing
        // acknowledged.
        let head_at_election =
            *state.heads_at_partial_elections.iter().find(|&&head| head >= self.head)?;
        let is_stored_again = |batch: &Batch| {
            state.publishers.next_sequence(batch).is_some_and(|next| next >= batch.next_sequence())
        };
        let lost = self
            .flows
            .values()
            .filter(|flow| flow.last > head_at_election && !is_stored_again(&flow.batch));
        let spans = lost.map(|flow| (flow.first.max(head_at_election.plus(1)), flow.last));
        let (from, through) = spans.reduce(|all, next| (all.0.min(next.0), all.1.max(next.1)))?;
        let id = RangeTombstoneId { pattern: None, reason: GapReason::Truncated, is_forced: false };
        let tombstone = RangeTombstone { id, from, through, spared: Vec::new() };
        (state.range_tombstones.would_change(&tombstone) && !Bug::SilentTruncation.is_planted())
            .then_some(tombstone)
    }
}
