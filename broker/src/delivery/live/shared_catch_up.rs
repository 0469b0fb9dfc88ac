//! Lets the subscriptions of one link fall behind together.
//!
//! A link that is full for a moment holds up all its subscriptions. Were each then to read history
//! by itself, the work would be subscriptions times samples, and they would never catch up. So the
//! link's track is *held* at a time and gets nothing from the tail. Pages from that time on are
//! then played to the link through the live matcher, until it is back at the lane's head.
//!
//! The time at which a track is held is its *hold*. A *read* is the fetching and playing of one page,
//! and is known by the token of its scan.

use std::collections::{BTreeMap, VecDeque};

use tidings_protocol::planted::Bug;
use tidings_protocol::wire::{LinkId, Stream};
use tidings_protocol::{LaneId, Order, Position, PriorityScheduler, Stamp, Timestamp, Track};

use crate::delivery::registry::SubscriptionCounts;
use crate::io_context::IoContext;
use crate::log::{Page, StoredBatch};

/// A link with fewer subscriptions is better served by their own readers, which skip blocks.
pub const MIN_SUBSCRIPTIONS: usize = 8;
/// The most shared catch-ups that read at once. Each holds at most one page, and the rest wait.
const MAX_READS: usize = 8;

/// Identifies a shared catch-up: one track of one lane, for all the subscriptions of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkTrack {
    pub link: LinkId,
    pub track: Track,
    pub lane: LaneId,
}

impl LinkTrack {
    fn has_room(self, io: &dyn IoContext) -> bool {
        io.client_has_room(self.link, Stream::Samples(self.track.priority()))
    }
}

/// A shared catch-up's reading of one page.
#[derive(Debug)]
struct PageRead {
    id: LinkTrack,
    /// How far the read has come. It starts again if the hold is moved back from here.
    position: Timestamp,
    /// Once the scan has ended: the batches that are left, and how far the page reaches.
    page: Option<(VecDeque<StoredBatch>, Timestamp)>,
}

/// What a read should do next.
pub enum NextBatch {
    /// Offer this batch to the link. `before` is where to resume if the link does not take all of
    /// it.
    Offer { link: LinkId, stored: StoredBatch, before: Timestamp },
    /// End the read, and resume from this time, or with `None` rejoin the tail.
    End { resume_from: Option<Timestamp> },
}

/// The shared catch-ups of all links.
#[derive(Debug)]
pub struct SharedCatchUps {
    lane_count: usize,
    /// For each link with a held track, the time through which each track has been offered. That is
    /// `END` for a track which is not held.
    holds: BTreeMap<LinkId, Position>,
    /// The held tracks that are not reading, each once.
    waiting: VecDeque<LinkTrack>,
    scheduler: PriorityScheduler,
    /// By the token of their scans.
    reads: BTreeMap<u64, PageRead>,
}

impl SharedCatchUps {
    pub fn new(lane_count: usize) -> Self {
        Self {
            lane_count,
            holds: BTreeMap::new(),
            waiting: VecDeque::new(),
            scheduler: PriorityScheduler::default(),
            reads: BTreeMap::new(),
        }
    }

    /// Where the tracks of `link` are held. `None` if it is in no shared catch-up.
    pub fn held_position(&self, link: LinkId) -> Option<&Position> {
        self.holds.get(&link)
    }

    /// The time through which the held track has been offered samples. `None` if the track is not held.
    fn held_at(&self, LinkTrack { link, track, lane }: LinkTrack) -> Option<Timestamp> {
        self.holds.get(&link).map(|holds| holds[lane][track]).filter(|&time| time < Timestamp::END)
    }

    /// Whether the tail's batch at `stamp` must be kept from the track, because the track is held. If
    /// the link is full and has many subscriptions, this call begins the hold.
    pub fn holds_back(
        &mut self,
        id: LinkTrack,
        stamp: Stamp,
        registry: &SubscriptionCounts,
        io: &dyn IoContext,
    ) -> bool {
        if self.held_at(id).is_some() {
            return true;
        }
        let must_hold = !id.has_room(io) && registry.count_of(id.link) >= MIN_SUBSCRIPTIONS;
        if must_hold {
            self.hold(id, stamp.time().previous());
        }
        must_hold
    }

    /// Holds the track at `time`, unless it is already held further back.
    pub fn hold(&mut self, id: LinkTrack, time: Timestamp) {
        let held = self.held_at(id);
        if held.is_none() {
            self.waiting.push_back(id);
        }
        let none_held = || Position::from_floors(vec![Timestamp::END; self.lane_count]);
        let holds = self.holds.entry(id.link).or_insert_with(none_held);
        holds[id.lane][id.track] = held.map_or(time, |held| held.min(time));
    }

    /// Takes the next held track to read for, by priority among those whose links have room, with the
    /// time at which it is held. `None` also if too many reads are running. The caller must then call
    /// `start_read`.
    pub fn pop_waiting(&mut self, io: &dyn IoContext) -> Option<(LinkTrack, Timestamp)> {
        if self.reads.len() >= MAX_READS {
            return None;
        }
        let ready = self.waiting.iter().filter(|id| id.has_room(io));
        let priority = self.scheduler.pick(ready.map(|id| id.track.priority()).collect())?;
        let index = self
            .waiting
            .iter()
            .position(|id| id.track.priority() == priority && id.has_room(io))?;
        let id = self.waiting.remove(index)?;
        Some((id, self.held_at(id)?))
    }

    /// Records that a scan with this token reads the track after `from`.
    pub fn start_read(&mut self, token: u64, id: LinkTrack, from: Timestamp) {
        self.reads.insert(token, PageRead { id, position: from, page: None });
    }

    /// The tokens of the running reads.
    pub fn tokens(&self) -> Vec<u64> {
        self.reads.keys().copied().collect()
    }

    /// Takes a read's page, or `None` if its scan failed. Returns the track as an error if the scan
    /// failed, or if samples in the page's span were lost or removed, since each subscription must then
    /// find its own gaps.
    pub fn handle_page(&mut self, token: u64, page: Option<Page>) -> Result<(), LinkTrack> {
        let Some(read) = self.reads.get_mut(&token) else { return Ok(()) };
        let page = page.filter(|page| page.is_whole_after(read.position)).ok_or(read.id)?;
        let is_unread = |stored: &StoredBatch| {
            stored.last_time() > read.position
                && Track::of(stored.batch.flow, Order::None) == read.id.track
        };
        read.page = Some((page.batches.into_iter().filter(is_unread).collect(), page.through));
        Ok(())
    }

    /// What the read should do next. `None` if it waits for its scan, or has ended.
    pub fn next_batch(&self, token: u64, heads: &[Timestamp]) -> Option<NextBatch> {
        let read = self.reads.get(&token)?;
        let (batches, through) = read.page.as_ref()?;
        let held = self.held_at(read.id);
        if held != Some(read.position) {
            // A subscription has joined from further back, or the link has closed.
            return Some(NextBatch::End { resume_from: held });
        }
        let head = heads[read.id.lane.index()];
        let before = batches
            .front()
            .map_or(*through, |next| next.stamp.time().previous())
            .max(read.position);
        Some(match batches.front() {
            // A batch beyond the head is yet to come by the tail.
            Some(next) if next.last_time() <= head => {
                NextBatch::Offer { link: read.id.link, stored: next.clone(), before }
            }
            _ => NextBatch::End { resume_from: (before < head).then_some(before) },
        })
    }

    /// Moves a read and its hold past the first batch of its page, which has been offered. A page
    /// can take several turns, and a subscription that joins between them must then set the hold
    /// back to get that batch.
    pub fn pass_batch(&mut self, token: u64) {
        let read = self.reads.get_mut(&token).expect("the read is running");
        let passed = read
            .page
            .as_mut()
            .and_then(|(batches, _)| batches.pop_front())
            .expect("the read has offered a batch");
        if let Some(holds) = self.holds.get_mut(&read.id.link)
            && !Bug::LateJoinerSkips.is_planted()
        {
            read.position = passed.last_time();
            holds[read.id.lane][read.id.track] = read.position;
        }
    }

    /// Ends a read. Its track stays held at `resume_from` and waits for another read, or with `None`
    /// rejoins the tail.
    pub fn end_read(&mut self, token: u64, resume_from: Option<Timestamp>) {
        let PageRead { id, .. } = self.reads.remove(&token).expect("the read is running");
        let Some(holds) = self.holds.get_mut(&id.link) else { return };
        holds[id.lane][id.track] = resume_from.unwrap_or(Timestamp::END);
        if resume_from.is_some() {
            self.waiting.push_back(id);
        }
        if holds.finished_through().time() == Timestamp::END {
            self.holds.remove(&id.link);
        }
    }

    /// Forgets a closed link. Its running reads end when their pages come.
    pub fn forget_link(&mut self, link: LinkId) {
        self.holds.remove(&link);
        self.waiting.retain(|id| id.link != link);
    }
}
