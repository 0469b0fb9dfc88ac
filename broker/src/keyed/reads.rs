//! Serves reads of keys and schedules from one replica, whether or not it leads.
//!
//! A read first waits for a read-index round, after which the applied indexes have all that was committed
//! before the read came. It may then wait for its record to come from the log. Any state from the round
//! until the response would be a linearizable answer, so the read keeps to the row that it found first.

use std::collections::{BTreeMap, VecDeque};

use std::time::Duration;

use bytes::Bytes;
use tidings_protocol::access::BUCKET_PREFIX;
use tidings_protocol::keyed::{ReadQuery, ReadResponse, ScheduleInfo, StoredValue};
use tidings_protocol::wire::{LinkId, Refusal};
use tidings_protocol::{LaneId, Moment, NodeId, Records, Stamp, Timestamp};
use tidings_replication::ReadIndexRound;

use super::firing::decode_schedule;
use super::listing::{Listing, may_see_schedule};
use super::loader::RecordLoader;
use super::value_cache::ValueCache;
use crate::log::{Row, TableId, Tables};
use crate::message::{ReadReply, RoutedRead};

/// While the waiting reads take this much memory, further ones are told to retry.
const MAX_WAITING_BYTES: usize = 16 << 20;
/// Listings take one step in this time, so that they leave the node to other work in between.
const LISTING_INTERVAL: Duration = Duration::from_millis(1);

/// The reads that wait at one replica.
#[derive(Debug)]
pub struct Reads {
    lane: LaneId,
    /// The reads that wait for their read-index rounds, oldest first.
    unconfirmed: VecDeque<(ReadIndexRound, RoutedRead)>,
    /// The reads that wait for the record of the row that they found, by the record's time.
    loading: BTreeMap<Timestamp, Vec<(Row, RoutedRead)>>,
    /// The listings that are under way, which take turns.
    listings: VecDeque<(Listing, RoutedRead)>,
    next_listing_at: Moment,
    /// The weight of each connection's waiting reads.
    weights: BTreeMap<(NodeId, LinkId), usize>,
    waiting_bytes: usize,
    cache: ValueCache,
    /// At most one for each read that was taken.
    replies: VecDeque<ReadReply>,
}

impl Reads {
    pub fn new(lane: LaneId) -> Self {
        Self {
            lane,
            unconfirmed: VecDeque::new(),
            loading: BTreeMap::new(),
            listings: VecDeque::new(),
            next_listing_at: Moment(0),
            weights: BTreeMap::new(),
            waiting_bytes: 0,
            cache: ValueCache::default(),
            replies: VecDeque::new(),
        }
    }

    pub fn poll_reply(&mut self) -> Option<ReadReply> {
        self.replies.pop_front()
    }

    /// Takes a read, which waits for `round`. If too many wait, it is told to retry.
    pub fn enqueue(&mut self, read: RoutedRead, round: ReadIndexRound) {
        let weight = self.weights.entry(read.reader()).or_default();
        *weight += read.query.weight();
        self.waiting_bytes += read.query.memory_bytes();
        if *weight > ReadQuery::MAX_IN_FLIGHT || self.waiting_bytes > MAX_WAITING_BYTES {
            self.reply(read, ReadResponse::Retry);
        } else {
            self.unconfirmed.push_back((round, read));
        }
    }

    fn reply(&mut self, read: RoutedRead, response: ReadResponse) {
        let weight = self.weights.get_mut(&read.reader()).expect("a waiting read has been counted");
        *weight -= read.query.weight();
        if *weight == 0 {
            self.weights.remove(&read.reader());
        }
        self.waiting_bytes -= read.query.memory_bytes();
        self.replies.push_back(ReadReply { connection: read.connection, id: read.id, response });
    }

    /// Serves the oldest read, if its round is no later than `reached`. `time` is cluster time. Returns
    /// whether there was such a read.
    pub fn serve_next(
        &mut self,
        reached: ReadIndexRound,
        tables: &Tables,
        time: Timestamp,
        loader: &mut RecordLoader,
    ) -> bool {
        if self.unconfirmed.front().is_none_or(|&(round, _)| round > reached) {
            return false;
        }
        let (_, read) = self.unconfirmed.pop_front().expect("a read is confirmed");
        let response = match (&read.query, find_row(&read, tables)) {
            (ReadQuery::Keys { .. } | ReadQuery::Schedules { .. }, _) => {
                self.listings.push_back((Listing::new(), read));
                return true;
            }
            (ReadQuery::Key(_), None) => ReadResponse::Value(None),
            (ReadQuery::Schedule(_), None) => ReadResponse::Schedule(None),
            // The key is absent only once its expiry is committed, or a slower clock could bring it back.
            (ReadQuery::Key(_), Some(row)) if row.is_due(time) => ReadResponse::Retry,
            (_, Some(row)) => match self.cache.get(row.time) {
                Some(record) => self.response_from(&read, row, &record),
                None => {
                    let waiting = self.loading.entry(row.time).or_default();
                    match read.query {
                        _ if !waiting.is_empty() => {}
                        ReadQuery::Key(_) => loader.request_key(row.time),
                        _ => loader.request(row.time),
                    }
                    waiting.push((row, read));
                    return true;
                }
            },
        };
        self.reply(read, response);
        true
    }

    /// When the next step of a listing is due.
    pub fn deadline(&self) -> Moment {
        if self.listings.is_empty() { Moment::NEVER } else { self.next_listing_at }
    }

    /// Takes one step of the next listing, if that is due. Returns whether it did.
    pub fn advance_listing(&mut self, tables: &Tables, now: Moment) -> bool {
        if now < self.deadline() {
            return false;
        }
        self.next_listing_at = now + LISTING_INTERVAL;
        let (mut listing, read) = self.listings.pop_front().expect("a listing is under way");
        match listing.step(&read, tables) {
            Some(response) => self.reply(read, response),
            None => self.listings.push_back((listing, read)),
        }
        true
    }

    /// Answers the reads that wait for the record with this time. `None` if the log does not have it.
    pub fn handle_loaded(&mut self, time: Timestamp, record: Option<&Bytes>, tables: &Tables) {
        let Some(reads) = self.loading.remove(&time) else { return };
        if let Some(record) = record {
            self.cache.insert(time, record.clone());
        }
        for (row, read) in reads {
            let response = match record {
                Some(record) => self.response_from(&read, row, record),
                None if find_row(&read, tables) == Some(row) => damaged(),
                // The record was replaced, and compacted away, while the read waited.
                None => ReadResponse::Retry,
            };
            self.reply(read, response);
        }
    }

    /// The response to a read of one key or schedule, from its encoded record.
    fn response_from(&self, read: &RoutedRead, row: Row, encoded: &Bytes) -> ReadResponse {
        if let ReadQuery::Schedule(name) = &read.query {
            let Some((schedule, sample)) = decode_schedule(encoded) else { return damaged() };
            return ReadResponse::Schedule(Some(Box::new(ScheduleInfo {
                name: name.clone(),
                priority: sample.flow.priority,
                payload_bytes: sample.payload.len() as u64,
                topic: sample.topic.into_owned(),
                due: schedule.due,
                cron: schedule.cron,
                user: schedule.principal.user,
            })));
        }
        let Some((record, _)) = Records(encoded).next() else { return damaged() };
        ReadResponse::Value(Some(StoredValue {
            revision: Stamp::new(row.time, self.lane),
            expires: row.deadline,
            attributes: encoded.slice_ref(record.attributes),
            value: encoded.slice_ref(record.payload),
        }))
    }
}

fn damaged() -> ReadResponse {
    let problem = "every copy of it is damaged; write it again, or restore a backup";
    ReadResponse::Refused(Refusal::Failed(problem.into()))
}

/// The row of the one key or schedule that `read` asks for, if it exists and the reader may see it.
fn find_row(read: &RoutedRead, tables: &Tables) -> Option<Row> {
    match &read.query {
        ReadQuery::Key(topic) => {
            tables[TableId::Keys].get(topic.strip_prefix(BUCKET_PREFIX)?.as_bytes())
        }
        ReadQuery::Schedule(name) => tables[TableId::Schedules]
            .get(name.as_bytes())
            .filter(|&row| may_see_schedule(&read.access, row)),
        ReadQuery::Keys { .. } | ReadQuery::Schedules { .. } => None,
    }
}
