//! Makes one subscription's selection: finds each topic's retained value or last samples, by
//! walking all lanes backward in stamp order.
//!
//! That search is a *walk*. A topic's *quota* is how many of its samples are wanted: one retained
//! value, or the last N samples.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use tidings_protocol::keyed::SCHEDULE_PREFIX;
use tidings_protocol::topic::Pattern;
use tidings_protocol::{
    LaneId, LimitError, Limits, Order, Pick, PublisherId, Retention, Selection, Stamp, Timestamp,
    Track,
};
use tidings_replication::ScanQuery;

use crate::delivery::budget::TurnBudget;
use crate::delivery::interest::Interest;
use crate::delivery::subscription::Picks;
use crate::log::{Page, RangeTombstones, StoredBatch, keys};

/// A walk of a changelog may see this many times `limits.picks` of topics, since it also meets the keys
/// that were removed lately.
const CHANGELOG_TOPICS_PER_PICK: usize = 4;

/// What is left of the walk's page of one lane.
#[derive(Debug, Default)]
struct LanePage {
    is_scanning: bool,
    /// The latest first.
    batches: VecDeque<StoredBatch>,
    range_tombstones: Arc<RangeTombstones>,
    /// What is left to scan is stamped at this time or before.
    unscanned_through: Timestamp,
}

/// What a walk has seen of one topic.
#[derive(Debug, Default)]
struct TopicSeen {
    /// How many samples have counted toward the topic's quota.
    count: u32,
    /// Whether a sample that is or was retained has been seen, so that no older one is current.
    has_retained: bool,
}

/// One selection in progress. It holds a page of each lane, and a count for each topic that it has
/// seen.
#[derive(Debug)]
pub struct Walk {
    interest: Arc<Interest>,
    order: Order,
    pick: Pick,
    lanes: Vec<LanePage>,
    /// By a hash of the topic.
    topics: BTreeMap<u128, TopicSeen>,
    /// If all patterns are exact topics, how many of them have not met their quota. The walk ends
    /// early at 0.
    unfinished_topics: Option<usize>,
    /// Whether the walk loads the keys of a stage.
    is_of_changelog: bool,
    picks: Picks,
}

/// What came of one step of a walk.
pub enum WalkStep {
    /// The walk has looked at one batch.
    Moved,
    /// The walk needs this page.
    Scan(LaneId, ScanQuery),
    /// The page that the walk needs has not come yet.
    Waiting,
    Done,
}

impl Walk {
    /// A walk for the `selection` of the topics in `interest`. `order` is the subscriber's, and decides
    /// the track of each chosen sample.
    pub fn new(
        interest: Arc<Interest>,
        order: Order,
        selection: Selection,
        heads: &[Timestamp],
    ) -> Self {
        // A walk for retained values starts at the heads, so that a value which has been replaced
        // since `as_of` is not picked. What replaced it follows anyway, and compaction may have
        // left only an older one.
        let starts = if selection.pick == Pick::Retained { heads } else { &selection.as_of };
        // A changelog is walked back from `as_of`, so that the picks are the keys of one step. Compaction
        // keeps the values that were replaced after the horizon. If the horizon passes `as_of`, the reader
        // gets a gap.
        let changelog_lane = interest.changelog_lane(heads.len());
        let start_of = |lane: LaneId| match changelog_lane {
            Some(home) if home == lane => selection.as_of[lane.index()],
            Some(_) => Timestamp::START,
            None => starts[lane.index()],
        };
        let lanes = LaneId::all(heads.len() as u8)
            .map(|lane| LanePage { unscanned_through: start_of(lane), ..LanePage::default() })
            .collect();
        let patterns = interest.patterns();
        let unfinished_topics = patterns.iter().all(Pattern::is_exact).then_some(patterns.len());
        Self {
            interest,
            order,
            pick: selection.pick,
            lanes,
            topics: BTreeMap::new(),
            unfinished_topics,
            is_of_changelog: changelog_lane.is_some(),
            picks: Picks::new(selection.as_of, heads.len()),
        }
    }

    pub fn patterns(&self) -> &[Pattern] {
        self.interest.patterns()
    }

    /// Whether a page has been requested from any lane, and has not come yet.
    pub fn is_scanning(&self) -> bool {
        self.lanes.iter().any(|page| page.is_scanning)
    }

    /// The stamps of the chosen samples, once the walk is done.
    pub fn into_picks(mut self) -> Picks {
        self.picks.sort();
        self.picks
    }

    /// Takes the lane's page, or `None` if its scan failed.
    pub fn handle_page(&mut self, lane: LaneId, page: Option<Page>) {
        let own = &mut self.lanes[lane.index()];
        own.is_scanning = false;
        let Some(Page { batches, through, losses, range_tombstones }) = page else { return };
        let is_unseen = |stored: &StoredBatch| stored.stamp.time() <= own.unscanned_through;
        own.batches = batches.into_iter().rev().filter(is_unseen).collect();
        own.unscanned_through = through;
        own.range_tombstones = range_tombstones;
        for span in losses {
            self.picks.add_loss(lane, span);
        }
    }

    /// Looks at the latest unseen batch of all lanes, or asks for the page that may hold it. Fails
    /// if the selection is too large.
    pub fn step(
        &mut self,
        limits: &Limits,
        now: Timestamp,
        budget: &mut TurnBudget,
    ) -> Result<WalkStep, LimitError> {
        if self.unfinished_topics == Some(0) {
            return Ok(WalkStep::Done);
        }
        let latest_unseen = |(page, lane): (&LanePage, LaneId)| match page.batches.front() {
            Some(stored) => Some(stored.stamp),
            None if page.unscanned_through > Timestamp::START => {
                Some(Stamp::new(page.unscanned_through, lane))
            }
            None => None,
        };
        let latest = self.lanes.iter().zip(LaneId::all(u8::MAX)).filter_map(latest_unseen).max();
        let Some(lane) = latest.map(Stamp::lane) else { return Ok(WalkStep::Done) };
        let page = &mut self.lanes[lane.index()];
        if let Some(stored) = page.batches.pop_front() {
            budget.charge_history(
                500 + (100 + self.interest.topic_cpu_cost()) * stored.batch.count as usize,
            );
            self.pick_from(&stored, now);
            let topics_per_pick = if self.is_of_changelog { CHANGELOG_TOPICS_PER_PICK } else { 1 };
            limits.check_picks(self.picks.count().max(self.topics.len() / topics_per_pick))?;
            return Ok(WalkStep::Moved);
        }
        if page.is_scanning {
            return Ok(WalkStep::Waiting);
        }
        page.is_scanning = true;
        let keys = match self.pick {
            Pick::Retained => Some(keys::only_retained(self.interest.bloom_keys().as_deref())),
            Pick::Last(_) => self.interest.bloom_keys(),
        };
        Ok(WalkStep::Scan(
            lane,
            ScanQuery { track: None, keys, from: page.unscanned_through, backward: true },
        ))
    }

    /// Adds a batch's samples to the picks, last sample first, for each topic that has not met its
    /// quota. `now` is cluster time, by which expired retained values are left out.
    fn pick_from(&mut self, stored: &StoredBatch, now: Timestamp) {
        let lane = stored.stamp.lane();
        let track = Track::of(stored.batch.flow, self.order);
        let tombstones = &self.lanes[lane.index()].range_tombstones;
        // A pending schedule is stored as a retained value, but it is for no subscriber to read.
        let matching = stored.samples().filter(|(_, record, _)| {
            self.interest.matches_topic(record.topic) && !record.topic.starts_with(SCHEDULE_PREFIX)
        });
        for (stamp, record, _) in Vec::from_iter(matching).into_iter().rev() {
            let time = stamp.time();
            let was_retained = record.retention != Retention::None;
            if self.pick == Pick::Retained && !was_retained {
                continue;
            }
            let topic = self.topics.entry(PublisherId::named(record.topic).0).or_default();
            let is_newest_retained = was_retained && !topic.has_retained;
            topic.has_retained |= was_retained;
            let is_current = is_newest_retained
                && record.retention.may_be_current()
                && !record.is_clear()
                && !record.has_expired(stored.batch.origin, now);
            let is_in_span = time <= self.picks.as_of(lane);
            let (quota, is_picked) = match self.pick {
                Pick::Last(quota) => {
                    let is_history =
                        || record.is_history() && !tombstones.removes(record.topic, time);
                    if !is_in_span || !(is_current || is_history()) {
                        continue;
                    }
                    (quota, true)
                }
                // The newest retained sample settles its topic, even if it is not picked.
                Pick::Retained => (1, is_in_span && is_current),
            };
            if topic.count >= quota {
                continue;
            }
            topic.count += 1;
            if topic.count == quota
                && let Some(unfinished) = &mut self.unfinished_topics
            {
                *unfinished -= 1;
            }
            if is_picked {
                self.picks.add(stamp, track);
            }
        }
    }
}
