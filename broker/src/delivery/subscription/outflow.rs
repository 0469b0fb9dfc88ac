//! What is sent to one subscription's client: runs of samples within its window, counts of what QoS
//! held back, gaps, and progress.
//!
//! Runs, counts and gaps of one priority share a stream, so the client learns of what it missed
//! before it gets anything later.
//!
//! The *window* is flow control: how many bytes the client may have been sent and not yet consumed. The
//! client frees bytes by sending *credit*.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use tidings_protocol::wire::{Gap, LinkId, Notice, SkipReason, Stream, Subscribe, ToClient};
use tidings_protocol::{
    Batch, Mismatch, PerPriority, Position, Priority, PublisherId, Requested, Run, Shortfall,
    Stamp, Timestamp, Track,
};

use crate::delivery::decoded_batch::DecodedBatch;
use crate::delivery::key::SubscriptionKey;
use crate::io_context::IoContext;

/// Past this many, the mismatches that were reported are forgotten, and may be reported again.
const MAX_REPORTED_MISMATCHES: usize = 1024;

/// The sending side of one subscription.
#[derive(Debug)]
pub struct Outflow {
    key: SubscriptionKey,
    qos: Requested,
    /// The client's window, which each priority has to itself.
    window_bytes: u64,
    /// What has been sent and not yet credited back.
    held_bytes: PerPriority<u64>,
    /// How many messages each priority's stream has carried. A progress report travels on another
    /// stream, and is valid only once the client has received them all.
    sent_messages: PerPriority<u64>,
    /// The counts of skipped samples that are not yet reported.
    skipped: BTreeMap<(Priority, SkipReason), u64>,
    /// The mismatches that the subscriber has been told of.
    reported_mismatches: BTreeSet<(PublisherId, Shortfall)>,
    /// The mismatches that samples have shown, until they are taken for their publishers.
    mismatches: Vec<Mismatch>,
    last_delivery: Timestamp,
}

impl Outflow {
    pub fn new(key: SubscriptionKey, request: &Subscribe) -> Self {
        Self {
            key,
            qos: request.qos,
            window_bytes: request.window_bytes.into(),
            held_bytes: PerPriority(request.held_bytes.0.map(u64::from)),
            sent_messages: PerPriority::default(),
            skipped: BTreeMap::new(),
            reported_mismatches: BTreeSet::new(),
            mismatches: Vec::new(),
            last_delivery: Timestamp::default(),
        }
    }

    pub fn qos(&self) -> &Requested {
        &self.qos
    }

    /// The time of the latest stored sample that was sent.
    pub fn last_delivery(&self) -> Timestamp {
        self.last_delivery
    }

    /// The client has consumed `bytes`, which frees that much of the priority's window.
    pub fn handle_credit(&mut self, priority: Priority, bytes: u32) {
        self.held_bytes[priority] = self.held_bytes[priority].saturating_sub(bytes.into());
    }

    /// Whether more may be sent at this priority: the client's unconsumed bytes are below `windows`
    /// times its window, its link has room, and the subscription is not waiting for memory.
    pub fn has_room(&self, priority: Priority, windows: u64, io: &dyn IoContext) -> bool {
        self.held_bytes[priority] < windows * self.window_bytes
            && io.client_has_room(self.key.link, Stream::Samples(priority))
            && !io.memory().is_waiting(self.key.sending_account())
    }

    /// Whether there is memory to send this many bytes. If not, [`has_room`](Self::has_room) is
    /// false until there is.
    pub fn request_memory(&self, bytes: usize, io: &dyn IoContext) -> bool {
        io.memory().request(self.key.sending_account(), bytes)
    }

    /// Whether a batch of `bytes` may leave the subscription's ordered buffer. If memory forbids that, the
    /// subscription waits for memory.
    pub fn may_release_ordered(&self, bytes: usize, io: &dyn IoContext) -> bool {
        let priority = Track::ORDERED.priority();
        if self.key.link == LinkId::Groups {
            // The buffer and the group's backlog both count as read-ahead, so the move takes no more memory.
            // If the group had to wait for more, it would wait for what its own buffer holds.
            self.held_bytes[priority] < self.window_bytes && self.request_memory(0, io)
        } else {
            self.has_room(priority, 1, io) && self.request_memory(bytes, io)
        }
    }

    /// Sends the samples at the `picked` indexes of a batch in one message, a run, leaving out
    /// those that QoS withholds. `stamp` is that of the batch, or `None` for a best-effort batch.
    pub fn send(
        &mut self,
        samples: &DecodedBatch<'_>,
        stamp: Option<Stamp>,
        picked: &[u32],
        io: &mut dyn IoContext,
    ) {
        let Some(&first) = picked.first() else { return };
        let batch = samples.batch;
        let record = |index: u32| samples.records[index as usize].0;
        let priority = Track::of(batch.flow, self.qos.order()).priority();
        let time = io.time();
        for shortfall in self.qos.shortfalls(batch.flow) {
            if !self.reported_mismatches.contains(&(batch.publisher, shortfall)) {
                let mismatch =
                    self.report_mismatch(batch.publisher, record(first).topic, shortfall, io);
                self.mismatches.push(mismatch);
            }
        }
        if self.qos.strict && self.qos.shortfalls(batch.flow).next().is_some() {
            self.skip(priority, SkipReason::Withheld, picked.len());
            return;
        }
        if self.qos.freshness.is_some_and(|freshness| time - batch.origin > freshness) {
            self.skip(priority, SkipReason::Stale, picked.len());
            return;
        }
        let mut unexpired = Cow::Borrowed(picked);
        if samples.can_expire {
            unexpired.to_mut().retain(|&index| !record(index).has_expired(batch.origin, time));
            self.skip(priority, SkipReason::Expired, picked.len() - unexpired.len());
        }
        let Some(&last) = unexpired.last() else { return };
        let run = if unexpired.len() == batch.count as usize {
            Run { batch: batch.clone(), stamp, indexes: None }
        } else {
            let encoded = unexpired.iter().map(|&index| samples.records[index as usize].1);
            let batch = Batch { body: Vec::from_iter(encoded).concat().into(), ..*batch };
            Run { batch, stamp, indexes: Some(unexpired.into_owned()) }
        };
        if let Some(stamp) = stamp {
            self.last_delivery = self.last_delivery.max(stamp.time().plus(last));
        }
        self.report_skipped(io);
        self.held_bytes[priority] += u64::from(run.cost());
        self.send_in_stream(priority, ToClient::Deliver { id: self.key.id, run }, io);
    }

    /// Sends a message on the priority's stream, and counts it, so that a progress report can say how
    /// many messages it follows.
    fn send_in_stream(&mut self, priority: Priority, message: ToClient, io: &mut dyn IoContext) {
        self.sent_messages[priority] += 1;
        io.send_client(self.key.link, Stream::Samples(priority), message);
    }

    /// Counts samples that the subscription wanted and will not get.
    pub fn skip(&mut self, priority: Priority, reason: SkipReason, count: usize) {
        if count > 0 {
            *self.skipped.entry((priority, reason)).or_default() += count as u64;
        }
    }

    /// Sends the counts of skipped samples. They go ahead of anything that moves the client past
    /// those samples, so that no failover can lose them.
    fn report_skipped(&mut self, io: &mut dyn IoContext) {
        while let Some(((priority, reason), count)) = self.skipped.pop_first() {
            self.send_in_stream(
                priority,
                ToClient::Skipped { id: self.key.id, priority, reason, count },
                io,
            );
        }
    }

    /// Sends a gap, ahead of whatever follows it in the track.
    pub fn send_gap(&mut self, track: Track, gap: Gap, io: &mut dyn IoContext) {
        let priority = track.priority();
        self.send_in_stream(priority, ToClient::HistoryGap { id: self.key.id, priority, gap }, io);
    }

    /// Tells the client that it has been sent everything through `position`. `complete` ends the
    /// subscription.
    pub fn send_progress(&mut self, position: Position, complete: bool, io: &mut dyn IoContext) {
        self.report_skipped(io);
        let progress =
            ToClient::Progress { id: self.key.id, position, runs: self.sent_messages, complete };
        io.send_client(self.key.link, Stream::Control, progress);
    }

    /// Tells the subscriber of a QoS mismatch, unless it has been told. Returns the mismatch, for
    /// the publisher, in either case.
    pub fn report_mismatch(
        &mut self,
        publisher: PublisherId,
        topic: &str,
        shortfall: Shortfall,
        io: &mut dyn IoContext,
    ) -> Mismatch {
        let mismatch = Mismatch::new(publisher, topic, shortfall, self.qos.strict);
        if self.reported_mismatches.len() >= MAX_REPORTED_MISMATCHES {
            self.reported_mismatches.clear();
        }
        if self.reported_mismatches.insert((publisher, shortfall)) {
            self.key.notify(Notice::Mismatch(mismatch.clone()), io);
        }
        mismatch
    }

    /// The mismatches that samples have shown since the last call, for their publishers.
    pub fn take_mismatches(&mut self) -> Vec<Mismatch> {
        std::mem::take(&mut self.mismatches)
    }

    /// Lets the publisher's mismatches be reported again.
    pub fn forget_mismatches(&mut self, publisher: PublisherId) {
        self.reported_mismatches.retain(|&(other, _)| other != publisher);
    }

    /// Whether skipped samples or mismatches wait for the next progress report.
    pub fn has_unreported_news(&self) -> bool {
        !self.skipped.is_empty() || !self.mismatches.is_empty()
    }
}
