//! Measures the lag of each consumer group, that is each durable subscription or group, whose home
//! lane this node leads. The lag is the age of the oldest sample that waits for the consumer group.
//! [`Monitoring`](super::Monitoring) calls it.
//!
//! A cursor alone cannot show the lag, since it also stands still while nothing matches. So history is
//! read, one page at each heartbeat, and only while someone has lately asked for this node's metrics.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::time::Duration;

use tidings_broker::history::keys_of;
use tidings_broker::lane::Page;
use tidings_broker::{Broker, ConsumerGroup, FIRST_NODE_TOKEN, IoContext};
use tidings_protocol::{LaneId, Limits, Moment, Stamp, Timestamp, Track};
use tidings_replication::ScanQuery;

use crate::node_io::NodeIo;

/// The start of this module's scan tokens, the numbers that match a scan of history to its result.
/// Backups and traces use other ranges.
const FIRST_TOKEN: u64 = FIRST_NODE_TOKEN + (1 << 61);
/// Measuring goes on for this long after the last request for metrics.
const MEASURE_FOR: Duration = Duration::from_secs(300);
/// A scan is given up after this long, since it may be lost when the broker's source changes.
const SCAN_TIMEOUT: Duration = Duration::from_secs(5);
/// The most consumer groups that one heartbeat looks through for something to scan.
const MAX_GROUPS_PER_HEARTBEAT: usize = 64;
/// The estimated nanoseconds that one page may cost in matching patterns and evaluating a filter.
const MAX_CPU_COST: usize = 500_000;
const CPU_COST_PER_PATTERN: usize = 20;
const CPU_COST_PER_FILTERED_BYTE: usize = 4;

/// The lags that are known so far.
pub struct LagReport {
    /// The lag of each consumer group that has been measured in every lane.
    pub by_name: BTreeMap<String, Duration>,
    /// Whether that is every consumer group whose home lane this node leads.
    pub is_complete: bool,
}

/// The oldest sample of a lane that was waiting for a consumer group when the lane was last read.
#[derive(Clone, Copy)]
struct WaitingSample {
    stamp: Stamp,
    track: Track,
    age_when_found: Duration,
}

/// What is known of one consumer group's backlog in one lane.
#[derive(Clone, Copy, Default)]
struct LaneLag {
    /// No sample that is stamped at this time or earlier is waiting.
    clear_through: Timestamp,
    oldest: Option<WaitingSample>,
    /// Whether the lane has been read to its head, or to the oldest sample that waits.
    is_measured: bool,
}

/// The measurements of one consumer group.
struct GroupLag {
    /// The version of the consumer group that was measured. A seek or a change of options makes a new
    /// one.
    generation: u64,
    lanes: Vec<LaneLag>,
}

/// Goes round the consumer groups and their lanes, with one scan in progress at most.
#[derive(Default)]
pub struct ConsumerLag {
    by_name: BTreeMap<String, GroupLag>,
    measure_until: Moment,
    /// The consumer group that is being measured.
    current_name: String,
    /// The next lane to look at for that group. A scan in progress is of the lane before this one.
    next_lane: u8,
    scan_serial: u64,
    /// When the scan in progress is given up. This is in the past if there is none.
    scan_deadline: Moment,
    /// The head of the lane that is being scanned, as of the scan's start.
    head_at_scan: Timestamp,
}

/// For each lane that this node leads, the consumer groups that live in it, by name.
pub fn consumer_groups_led(
    broker: &Broker,
) -> impl Iterator<Item = &BTreeMap<String, ConsumerGroup>> {
    broker.lanes().iter().filter_map(|lane| Some(&lane.leader_state()?.groups.all))
}

/// The consumer group called `name`, if this node leads its lane and it has not expired.
fn find_group<'a>(broker: &'a Broker, name: &str) -> Option<&'a ConsumerGroup> {
    consumer_groups_led(broker)
        .find_map(|groups| groups.get(name))
        .filter(|group| !group.is_expired)
}

impl ConsumerLag {
    /// Returns the lags that are known, and keeps the measuring going for a while.
    pub fn report(&mut self, broker: &Broker, io: &NodeIo) -> LagReport {
        if io.now() >= self.measure_until {
            // Nothing has been read for a while, so the measurements are stale.
            self.by_name.clear();
        }
        self.measure_until = io.now() + MEASURE_FOR;
        let mut by_name = BTreeMap::new();
        self.by_name.retain(|name, lag| {
            find_group(broker, name).is_some_and(|group| group.generation == lag.generation)
        });
        for (name, lag) in &self.by_name {
            if let Some(group) = find_group(broker, name)
                && lag.lanes.iter().all(|lane| lane.is_measured)
            {
                by_name.insert(name.clone(), lag.oldest_age(group, io.time()));
            }
        }
        let groups = consumer_groups_led(broker).flat_map(BTreeMap::values);
        let is_complete = groups.filter(|group| !group.is_expired).count() == by_name.len();
        LagReport { by_name, is_complete }
    }

    /// Starts the next scan, unless one is in progress or nobody wants the lags. Called at each heartbeat.
    pub fn scan_next(&mut self, broker: &mut Broker, io: &NodeIo) {
        if io.now() >= self.measure_until || io.now() < self.scan_deadline {
            return;
        }
        for _ in 0..MAX_GROUPS_PER_HEARTBEAT {
            if let Some((lane, query)) = self.next_query(broker) {
                self.scan_serial += 1;
                self.scan_deadline = io.now() + SCAN_TIMEOUT;
                broker.scan(FIRST_TOKEN + self.scan_serial, lane, query);
                return;
            }
            let later = (Bound::Excluded(&self.current_name), Bound::Unbounded);
            let next_name = consumer_groups_led(broker)
                .filter_map(|groups| groups.range::<String, _>(later).next())
                .map(|(name, _)| name)
                .min();
            // After the last name, the next heartbeat starts again from the first.
            self.current_name = next_name.cloned().unwrap_or_default();
            self.next_lane = 0;
            if next_name.is_none() {
                return;
            }
        }
    }

    /// Moves on to the current group's next lane in which a sample may be waiting, and returns the
    /// query that reads it. Returns `None` if the group has no more such lanes.
    fn next_query(&mut self, broker: &Broker) -> Option<(LaneId, ScanQuery)> {
        let group = find_group(broker, &self.current_name)?;
        let lane_count = broker.lanes().len();
        let lag = self.by_name.entry(self.current_name.clone()).or_insert_with(|| GroupLag {
            generation: group.generation,
            lanes: vec![LaneLag::default(); lane_count],
        });
        for lane in (self.next_lane..lane_count as u8).map(LaneId) {
            let head = broker.lanes()[lane.index()].head();
            let lag = &mut lag.lanes[lane.index()];
            lag.clear_through = lag.clear_through.max(group.cursor.position.floor(lane));
            if lag.clear_through >= head {
                lag.oldest = None;
                lag.is_measured = true;
                continue;
            }
            self.next_lane = lane.0 + 1;
            self.head_at_scan = head;
            let (patterns, _) = group.spec.scope.parse(&Limits::CEILING).ok()?;
            let keys = keys_of(&patterns);
            return Some((
                lane,
                ScanQuery { track: None, keys, from: lag.clear_through, backward: false },
            ));
        }
        None
    }

    /// Takes the result of the scan in progress. A page with any other token is ignored.
    pub fn handle_page(
        &mut self,
        token: u64,
        page: &Result<Page, String>,
        broker: &Broker,
        io: &NodeIo,
    ) {
        if token != FIRST_TOKEN + self.scan_serial {
            return;
        }
        self.scan_deadline = Moment(0);
        if let Ok(page) = page
            && let Some(group) = find_group(broker, &self.current_name)
            && let Some(lag) = self.by_name.get_mut(&self.current_name)
            && let Some(scanned_lane) = self.next_lane.checked_sub(1)
            && let Some(lag) = lag.lanes.get_mut(usize::from(scanned_lane))
        {
            lag.read_page(page, group, self.head_at_scan, io.time());
        }
    }
}

impl GroupLag {
    /// The age of the oldest waiting sample of any lane, or zero if none waits.
    fn oldest_age(&self, group: &ConsumerGroup, time: Timestamp) -> Duration {
        // If the sample has been acknowledged since, its age when it was found is used until a scan finds
        // the next.
        let age = |sample: WaitingSample| {
            if group.cursor.is_done(sample.stamp, sample.track) {
                sample.age_when_found
            } else {
                time - sample.stamp.time()
            }
        };
        self.lanes.iter().filter_map(|lane| lane.oldest).map(age).max().unwrap_or_default()
    }
}

impl LaneLag {
    /// Reads `page` up to the first sample that waits for `group`, or until the CPU budget is spent.
    fn read_page(
        &mut self,
        page: &Page,
        group: &ConsumerGroup,
        head_at_scan: Timestamp,
        time: Timestamp,
    ) {
        let Ok((patterns, filter)) = group.spec.scope.parse(&Limits::CEILING) else { return };
        let mut cpu_cost = 0;
        for stored in &page.batches {
            let batch = &stored.batch;
            let track = Track::of(batch.flow, group.spec.order);
            for (stamp, record, _) in stored.samples() {
                if stamp.time() <= self.clear_through {
                    continue;
                }
                let mut is_waiting = record.is_history()
                    && !group.cursor.is_done(stamp, track)
                    && patterns.iter().any(|pattern| pattern.matches(record.topic))
                    && !record.has_expired(batch.origin, time)
                    && !page.range_tombstones.removes(record.topic, stamp.time());
                if is_waiting && let Some(filter) = &filter {
                    is_waiting =
                        filter.evaluate(&batch.filter_input(record), &mut cpu_cost) != Ok(false);
                    cpu_cost += CPU_COST_PER_FILTERED_BYTE * record.payload.len();
                }
                cpu_cost += CPU_COST_PER_PATTERN * patterns.len();
                if is_waiting {
                    let age_when_found = time - stamp.time();
                    self.clear_through = stamp.time().previous();
                    self.oldest = Some(WaitingSample { stamp, track, age_when_found });
                    self.is_measured = true;
                    return;
                }
                if cpu_cost >= MAX_CPU_COST {
                    self.clear_through = stamp.time();
                    self.oldest = None;
                    return;
                }
            }
        }
        self.clear_through = self.clear_through.max(page.through);
        self.oldest = None;
        self.is_measured |= self.clear_through >= head_at_scan;
    }
}
