//! One confirmed subscription: where each of its tracks stands, and what its client can take.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use tidings_protocol::planted::Bug;
use tidings_protocol::wire::{SkipReason, Stream, Subscribe, ToClient};
use tidings_protocol::{
    Batch, LaneId, PerPriority, Position, Priority, PrioritySet, Reliability, Run, Stamp, Timestamp,
};

use super::Key;
use super::matcher::{Interest, Samples};
use crate::Outlet;

/// A track is *live* while the shared tail of its lane serves it, and *behind* while it must read
/// history. A track that is behind holds nothing in memory.
#[derive(Debug)]
pub struct Subscription {
    key: Key,
    pub interest: Arc<Interest>,
    reliability: Reliability,
    /// Nothing at or before this is to be sent. A live track is also past its lane's head.
    sent: Position,
    /// For each lane, the priorities that are behind.
    behind: Vec<PrioritySet>,
    /// For each lane, the last time wanted.
    until: Option<Vec<Timestamp>>,
    window_bytes: u64,
    /// What the client holds, or is about to.
    held_bytes: PerPriority<u64>,
    runs: PerPriority<u64>,
    /// Not yet reported.
    skipped: BTreeMap<(Priority, SkipReason), u64>,
    /// The latest stored sample that was sent.
    pub last_delivery: Timestamp,
}

impl Subscription {
    pub fn new(
        key: Key,
        interest: Arc<Interest>,
        request: &Subscribe,
        start: Position,
        until: Option<Vec<Timestamp>>,
        heads: &[Timestamp],
    ) -> Self {
        let behind = |(lane, &head): (LaneId, &Timestamp)| start[lane].those(|&time| time < head);
        Self {
            key,
            interest,
            reliability: request.reliability,
            behind: LaneId::all(start.lanes()).zip(heads).map(behind).collect(),
            sent: start,
            until,
            window_bytes: request.window_bytes.into(),
            held_bytes: PerPriority(request.held_bytes.0.map(u64::from)),
            runs: PerPriority::default(),
            skipped: BTreeMap::new(),
            last_delivery: Timestamp::START,
        }
    }

    pub fn credit(&mut self, priority: Priority, bytes: u32) {
        self.held_bytes[priority] = self.held_bytes[priority].saturating_sub(bytes.into());
    }

    pub fn can_take(&self, priority: Priority, out: &dyn Outlet) -> bool {
        self.held_bytes[priority] < self.window_bytes
            && out.client_has_room(self.key.link, Stream::Samples(priority))
    }

    pub fn is_behind(&self, lane: LaneId, priority: Priority) -> bool {
        self.behind[lane.index()].contains(priority)
    }

    /// The priorities that are behind in any lane.
    pub fn priorities_behind(&self) -> PrioritySet {
        self.behind.iter().flat_map(|priorities| priorities.iter()).collect()
    }

    pub fn sent_through(&self, lane: LaneId, priority: Priority) -> Timestamp {
        self.sent[lane][priority]
    }

    /// The last time wanted from the lane.
    pub fn until(&self, lane: LaneId) -> Timestamp {
        self.until.as_ref().map_or(Timestamp::END, |until| until[lane.index()])
    }

    pub fn has_end(&self) -> bool {
        self.until.is_some()
    }

    /// Notes how far a reader has come. The track rejoins the tail if nothing lies between.
    pub fn read_through(
        &mut self,
        lane: LaneId,
        priority: Priority,
        time: Timestamp,
        head: Timestamp,
    ) {
        self.sent.raise(lane, priority, time);
        let is_behind = self.sent[lane][priority] < head.min(self.until(lane));
        self.behind[lane.index()].set(priority, is_behind);
    }

    /// Offers samples from a lane's tail. Returns true if the track falls behind instead.
    pub fn offer_live(
        &mut self,
        samples: &Samples<'_>,
        stamp: Stamp,
        picked: &[u32],
        out: &mut dyn Outlet,
    ) -> bool {
        let (lane, priority) = (stamp.lane(), samples.batch.flow.priority);
        if self.is_behind(lane, priority) {
            return false;
        }
        let picked = self.within_span(stamp, priority, picked);
        if self.can_take(priority, out) {
            self.send(samples, Some(stamp), picked, out);
        } else if self.reliability == Reliability::BestEffort {
            self.skip(priority, SkipReason::QueueFull, picked.len());
        } else if !picked.is_empty() {
            self.sent.raise(lane, priority, stamp.time().previous());
            self.behind[lane.index()].set(priority, true);
            return true;
        }
        false
    }

    /// Sends samples that a reader found.
    pub fn send_stored(
        &mut self,
        samples: &Samples<'_>,
        stamp: Stamp,
        picked: &[u32],
        out: &mut dyn Outlet,
    ) {
        let picked = self.within_span(stamp, samples.batch.flow.priority, picked);
        self.send(samples, Some(stamp), picked, out);
    }

    /// They cannot wait on disk, so they get as much room again as the window.
    pub fn offer_best_effort(
        &mut self,
        samples: &Samples<'_>,
        picked: &[u32],
        out: &mut dyn Outlet,
    ) {
        let priority = samples.batch.flow.priority;
        if out.time() > self.until(LaneId(0)) {
            return;
        }
        if self.held_bytes[priority] < 2 * self.window_bytes
            && out.client_has_room(self.key.link, Stream::Samples(priority))
        {
            self.send(samples, None, picked, out);
        } else {
            self.skip(priority, SkipReason::QueueFull, picked.len());
        }
    }

    /// A subscription may begin or end within a batch.
    fn within_span<'a>(&self, first: Stamp, priority: Priority, picked: &'a [u32]) -> &'a [u32] {
        let through = |time| picked.partition_point(|&place| first.time().plus(place) <= time);
        let end = through(self.until(first.lane()));
        let sent = self.sent[first.lane()][priority].plus(Bug::ResumeLate.is_planted().into());
        &picked[through(sent).min(end)..end]
    }

    fn send(
        &mut self,
        samples: &Samples<'_>,
        stamp: Option<Stamp>,
        picked: &[u32],
        out: &mut dyn Outlet,
    ) {
        let (batch, mut living) = (samples.batch, Cow::Borrowed(picked));
        let record = |place: u32| samples.records[place as usize];
        if samples.can_expire {
            living.to_mut().retain(|&place| !record(place).0.has_expired(batch.origin, out.time()));
            self.skip(batch.flow.priority, SkipReason::Expired, picked.len() - living.len());
        }
        let Some(&last) = living.last() else { return };
        let run = if living.len() == batch.count as usize {
            Run { batch: batch.clone(), stamp, picked: None }
        } else {
            let body = living.iter().map(|&place| record(place).1).collect::<Vec<_>>().concat();
            let batch = Batch { body: body.into(), ..*batch };
            Run { batch, stamp, picked: Some(living.into_owned()) }
        };
        if let Some(stamp) = stamp {
            self.last_delivery = self.last_delivery.max(stamp.time().plus(last));
        }
        self.report_skipped(out);
        let (priority, Key { link, id }) = (batch.flow.priority, self.key);
        self.held_bytes[priority] += u64::from(run.cost());
        self.runs[priority] += 1;
        out.send_client(link, Stream::Samples(priority), ToClient::Deliver { id, run });
    }

    fn skip(&mut self, priority: Priority, reason: SkipReason, count: usize) {
        if count > 0 {
            *self.skipped.entry((priority, reason)).or_default() += count as u64;
        }
    }

    /// A count goes ahead of anything that moves the client past those samples, so that no
    /// failover can lose it.
    fn report_skipped(&mut self, out: &mut dyn Outlet) {
        let Key { link, id } = self.key;
        while let Some(((priority, reason), count)) = self.skipped.pop_first() {
            self.runs[priority] += 1;
            let skipped = ToClient::Skipped { id, priority, reason, count };
            out.send_client(link, Stream::Samples(priority), skipped);
        }
    }

    pub fn has_skipped(&self) -> bool {
        !self.skipped.is_empty()
    }

    /// Tells the client what was skipped and how far every track has come, and returns that.
    pub fn report(&mut self, heads: &[Timestamp], out: &mut dyn Outlet) -> Report {
        self.report_skipped(out);
        let (mut position, mut complete) = (self.sent.clone(), true);
        for (lane, priority) in position.tracks() {
            let until = self.until(lane);
            if !self.is_behind(lane, priority) {
                position.raise(lane, priority, heads[lane.index()].min(until));
            }
            complete &= position[lane][priority] >= until;
        }
        let settled = position.through().time() >= self.last_delivery
            && self.priorities_behind().is_empty()
            && !self.has_end();
        let Key { link, id } = self.key;
        let progress = ToClient::Progress { id, position, runs: self.runs, complete };
        out.send_client(link, Stream::Control, progress);
        match (complete, settled) {
            (true, _) => Report::Complete,
            (false, true) => Report::Settled,
            (false, false) => Report::Moving,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Report {
    /// It has been sent all that it asked for.
    Complete,
    /// Its position is past its last delivery in every lane.
    Settled,
    Moving,
}
