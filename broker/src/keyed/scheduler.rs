//! A leader's view of the schedules that are due soon, with their records read ahead from the log.
//!
//! Schedules that are due together may lie all over the log. So the scheduler asks for several seconds'
//! worth at once, and each block is read once for all of them.
//!
//! The *horizon* is a place in the order of due times and names. Every pending schedule before it is
//! among the *upcoming* ones, which may also include some that have since been replaced or cancelled.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use tidings_protocol::planted::Bug;
use tidings_protocol::{LaneId, Stamp, Timestamp};

use super::entry_builder::EntryBuilder;
use super::firing::{Attempt, CatchUp, Firing, decode_schedule};
use super::loader::RecordLoader;
use crate::log::{Row, TableId, Tables};
use crate::read_index::{OtherLaneRounds, ReadIndex};

/// More is read ahead once a schedule beyond the horizon is due this soon.
const MIN_LOOKAHEAD: Duration = Duration::from_secs(2);
const MAX_LOOKAHEAD: Duration = Duration::from_secs(10);
/// The horizon moves no further once the upcoming schedules take this much memory.
const MAX_UPCOMING_BYTES: usize = 4 << 20;
/// The approximate memory that an upcoming schedule takes besides its record.
const OVERHEAD_BYTES: usize = 300;
/// A schedule that had to wait is tried again after this long.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// A due time and a schedule's name.
type Place = (Timestamp, Box<[u8]>);

#[derive(Debug)]
struct Upcoming {
    row: Row,
    catch_up: Option<CatchUp>,
    /// A schedule that had to wait is passed over until this time.
    retry_at: Timestamp,
}

#[derive(Debug)]
enum ScheduleRecord {
    Loading,
    Loaded(Bytes),
    /// The log no longer has the record, because it was replaced or damaged.
    Missing,
}

/// How far the other lanes' highest stamp is known, above which a retained sample must be stamped. See
/// `ingress/retained.rs`. The time is the one through which due schedules may rely on the result.
#[derive(Debug, Default)]
enum RetainedFloor {
    #[default]
    Unneeded,
    Wanted(Timestamp),
    Waiting(Timestamp, OtherLaneRounds),
}

/// One leader's upcoming schedules.
#[derive(Debug, Default)]
pub struct Scheduler {
    horizon: Place,
    upcoming: BTreeMap<Place, Upcoming>,
    /// The record of each upcoming schedule, by its time.
    records: BTreeMap<Timestamp, ScheduleRecord>,
    bytes: usize,
    next_floor: RetainedFloor,
    /// Retained schedules that were stored and due by this time may fire, above `floor`.
    floor_covers: Timestamp,
    floor: Timestamp,
}

fn memory_bytes(row: Row) -> usize {
    OVERHEAD_BYTES + row.record_bytes as usize
}

impl Scheduler {
    /// The time that the next entry of fired schedules must be later than.
    pub fn floor(&self) -> Timestamp {
        self.floor
    }

    /// Takes a schedule that the lane has just applied, with its encoded record.
    pub fn handle_applied(&mut self, name: &str, row: Row, record: &[u8]) {
        let place = (row.deadline.expect("a schedule has a due time"), name.as_bytes().into());
        if place >= self.horizon {
            return;
        }
        self.insert(place, row, ScheduleRecord::Loaded(Bytes::copy_from_slice(record)));
        while self.bytes > 2 * MAX_UPCOMING_BYTES && self.upcoming.len() > 1 {
            let (last, _) = self.upcoming.last_key_value().expect("there are upcoming schedules");
            self.horizon = last.clone();
            self.remove(&self.horizon.clone());
        }
    }

    /// Takes a record that was read from the log. Returns whether a schedule waited for it.
    pub fn handle_loaded(&mut self, time: Timestamp, record: Option<&Bytes>) -> bool {
        let Some(state @ ScheduleRecord::Loading) = self.records.get_mut(&time) else {
            return false;
        };
        *state = record.cloned().map_or(ScheduleRecord::Missing, ScheduleRecord::Loaded);
        true
    }

    fn insert(&mut self, place: Place, row: Row, record: ScheduleRecord) {
        self.remove(&place);
        self.upcoming.insert(place, Upcoming { row, catch_up: None, retry_at: Timestamp::START });
        self.records.insert(row.time, record);
        self.bytes += memory_bytes(row);
    }

    fn remove(&mut self, place: &Place) {
        if let Some(Upcoming { row, .. }) = self.upcoming.remove(place) {
            self.records.remove(&row.time);
            self.bytes -= memory_bytes(row);
        }
    }

    /// When the horizon must next move. Never, while there is too little room to make that worth while.
    pub fn read_ahead_at(&self, tables: &Tables) -> Timestamp {
        let (due, name) = &self.horizon;
        match tables[TableId::Schedules].deadlines_from(*due, name).next() {
            Some((due, _)) if self.bytes <= MAX_UPCOMING_BYTES / 2 => due - MIN_LOOKAHEAD,
            _ => Timestamp::END,
        }
    }

    /// Moves the horizon if that is due, and asks for the records of the schedules that it passes.
    pub fn read_ahead(&mut self, tables: &Tables, time: Timestamp, loader: &mut RecordLoader) {
        if time < self.read_ahead_at(tables) {
            return;
        }
        let table = &tables[TableId::Schedules];
        let (first_due, first_name) =
            std::mem::replace(&mut self.horizon, (time + MAX_LOOKAHEAD, [].into()));
        for (due, name) in table.deadlines_from(first_due, &first_name) {
            if due >= self.horizon.0 {
                break;
            }
            if self.bytes >= MAX_UPCOMING_BYTES {
                self.horizon = (due, name.into());
                break;
            }
            let row = table.get(name).expect("a deadline has its row");
            self.insert((due, name.into()), row, ScheduleRecord::Loading);
            loader.request(row.time);
        }
    }

    /// Fires the upcoming schedules that are due by `time`, as far as the pass's budget goes. Returns when
    /// the next pass is needed, if nothing happens meanwhile.
    pub fn fire_due(
        &mut self,
        firing: &mut Firing<'_>,
        time: Timestamp,
        entry: &mut EntryBuilder<'_>,
    ) -> Timestamp {
        let early = if Bug::EarlySchedule.is_planted() {
            Duration::from_millis(20)
        } else {
            Duration::ZERO
        };
        let mut next_pass = Timestamp::END;
        let mut finished = Vec::new();
        for (place @ (due, name), upcoming) in &mut self.upcoming {
            if *due - early > time || firing.is_full(entry) {
                next_pass = next_pass.min(*due - early);
                break;
            }
            if time < upcoming.retry_at {
                next_pass = next_pass.min(upcoming.retry_at);
                continue;
            }
            if entry.row(TableId::Schedules, name) != Some(upcoming.row) {
                finished.push(place.clone());
                continue;
            }
            let name = str::from_utf8(name).expect("a schedule's name is text");
            let schedule = match &self.records[&upcoming.row.time] {
                // Later schedules wait too, so that a lane fires its schedules in the order of their due times.
                ScheduleRecord::Loading => break,
                ScheduleRecord::Loaded(record) => decode_schedule(record),
                ScheduleRecord::Missing => None,
            };
            let attempt = match schedule {
                Some((_, sample))
                    if sample.is_retained && self.floor_covers < upcoming.row.time.max(*due) =>
                {
                    if time < upcoming.row.time {
                        // A floor that was asked for now would not cover a schedule stamped later.
                        next_pass = next_pass.min(upcoming.row.time);
                    } else if matches!(self.next_floor, RetainedFloor::Unneeded) {
                        self.next_floor = RetainedFloor::Wanted(time + early);
                    }
                    continue;
                }
                Some(schedule) => firing.fire(name, schedule, &mut upcoming.catch_up, entry),
                None => {
                    tracing::error!(
                        "the schedule {name:?} is lost, since every copy of it is damaged"
                    );
                    entry.push_schedule(name, None);
                    Attempt::Done
                }
            };
            match attempt {
                Attempt::Done => finished.push(place.clone()),
                Attempt::Postponed => {
                    upcoming.retry_at = time + RETRY_INTERVAL;
                    next_pass = next_pass.min(upcoming.retry_at);
                }
                Attempt::Unfinished => next_pass = time,
            }
        }
        for place in finished {
            self.remove(&place);
        }
        next_pass
    }

    /// Asks the other lanes for their highest stamps if a retained schedule is due. Returns whether the
    /// answers have come, so that it can fire.
    pub fn advance_floor(&mut self, own_lane: LaneId, read_index: &mut ReadIndex) -> bool {
        if let RetainedFloor::Wanted(covers) = self.next_floor {
            self.next_floor =
                RetainedFloor::Waiting(covers, OtherLaneRounds::request(own_lane, read_index));
        }
        let RetainedFloor::Waiting(covers, rounds) = &self.next_floor else { return false };
        if !rounds.are_complete(read_index) {
            return false;
        }
        self.floor_covers = *covers;
        self.floor = rounds.highest_stamp(read_index).map_or(Timestamp::START, Stamp::time);
        self.next_floor = RetainedFloor::Unneeded;
        true
    }
}
