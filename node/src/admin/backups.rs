//! Owns the backups that clients are taking from this node. A client asks for one part at a time, and
//! each part is one piece of a lane's state, or one page of its history.
//!
//! A backup is of the moment at which it began, so no segment may be rewritten while one is open.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tidings_broker::history::RangeTombstones;
use tidings_broker::history::keys::only_retained;
use tidings_broker::lane::{Entry, Page, StoredBatch, encode_lost_span};
use tidings_broker::{Broker, FIRST_NODE_TOKEN, IoContext};
use tidings_protocol::format::encode;
use tidings_protocol::planted::Bug;
use tidings_protocol::wire::{BackupPart, ControlResponse, LinkId, Refusal, RequestId};
use tidings_protocol::{
    ClusterIdentity, LaneId, Moment, NodeId, PublisherId, Record, Retention, Settings, Stamp,
    Timestamp,
};
use tidings_replication::ScanQuery;

use super::backup_format::{AuthorityKind, BackupFrame, BackupHeader};
use crate::base::{Replicas, Requester};
use crate::node_io::NodeIo;
use tidings_protocol::ClusterMap;

/// Compaction waits for a backup, so one whose client is silent for this long is given up.
const LEASE: Duration = Duration::from_secs(30);
/// How long a backup's client may be silent while the node is short of room, and so publishers are
/// waiting for compaction.
const SHORT_LEASE: Duration = Duration::from_secs(5);
const MAX_BACKUPS: usize = 4;
/// The most bytes of a lane's state in one part.
const STATE_PART_BYTES: usize = 1 << 20;
/// A backup holds a copy of the lanes' states until it has sent them. No other backup begins while more
/// bytes than this are held.
const MAX_HELD_STATE_BYTES: usize = 64 << 20;

/// A lane, and the time after which a page of it begins.
type PageStart = (LaneId, Timestamp);

const FIRST_PAGE: PageStart = (LaneId(0), Timestamp::START);

/// One lane as it was when a backup began.
struct LaneSnapshot {
    head: Timestamp,
    /// The parts of the lane's encoded state that have yet to be sent. They share one buffer, which is
    /// freed with the last of them.
    unsent_state: VecDeque<Bytes>,
    range_tombstones: Arc<RangeTombstones>,
}

/// One client's backup in progress.
struct Backup {
    number: u64,
    lanes: Vec<LaneSnapshot>,
    /// Purged samples are left out, except for current retained values. So if there are purges, a
    /// first pass over the lanes finds the latest retained sample of each purged topic.
    is_first_pass: bool,
    /// The result of the first pass, keyed by a hash of the topic.
    latest_retained: BTreeMap<PublisherId, Stamp>,
    /// The size of the lanes' logs and states, for the client's progress bar.
    total_bytes: u64,
    /// How many entries and `StatePart` frames have been sent.
    entries_sent: u64,
    /// The only part that the client may ask for next. `None` once the last has been sent.
    next_part: Option<BackupPart>,
    /// The number that identifies the history scan in progress, and the request that waits for it.
    scan: Option<(u64, RequestId)>,
    /// When the client was last sent a part. `NEVER` while the next part is being read.
    responded_at: Moment,
}

/// The backups in progress, at most one for each link.
#[derive(Default)]
pub struct Backups {
    open: BTreeMap<LinkId, Backup>,
    /// Numbers both the backups and their scans.
    serial: u64,
}

impl Backups {
    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// Takes a snapshot of every lane, and returns the backup's first part, which is its header.
    /// Every lane on this node must have reached `intact_through`.
    pub fn begin(
        &mut self,
        link: LinkId,
        intact_through: Timestamp,
        (cluster_identity, map): (&ClusterIdentity, &ClusterMap),
        replicas: &Replicas,
        now: Moment,
    ) -> Result<ControlResponse, Refusal> {
        if self.open.len() >= MAX_BACKUPS {
            return Err(Refusal::Refused(format!("{MAX_BACKUPS} backups are in progress")));
        }
        let held = self.open.values().map(|backup| unsent_state_bytes(&backup.lanes));
        if held.sum::<usize>() > MAX_HELD_STATE_BYTES {
            return Err(Refusal::Refused(
                "another backup is in progress, and two would take too much memory; try again once it has ended".into(),
            ));
        }
        let lanes = Vec::from_iter(replicas.broker.lanes().iter().map(|lane| LaneSnapshot {
            head: lane.head(),
            unsent_state: split_state(encode(lane.state()).into()),
            range_tombstones: lane.state().range_tombstones.clone(),
        }));
        debug_assert!(lanes.iter().all(|lane| lane.head >= intact_through));
        let header = BackupHeader {
            cluster: cluster_identity.cluster,
            lanes: cluster_identity.lanes,
            epochs: cluster_identity.epochs.clone(),
            intact_through,
            latest: lanes.iter().map(|lane| lane.head).fold(intact_through, Timestamp::max),
            rules: replicas.coordinator.rules().clone(),
            settings: Settings::clone(replicas.coordinator.settings()),
            authority: AuthorityKind::of(&map.authorities.current),
        };
        let mut bytes = Vec::new();
        BackupFrame::header(map.feature_level, &header).append_to(&mut bytes);
        self.serial += 1;
        let mut backup = Backup {
            number: self.serial,
            is_first_pass: lanes.iter().any(|lane| lane.range_tombstones.purges().next().is_some()),
            total_bytes: replicas.broker.stored_bytes() + unsent_state_bytes(&lanes) as u64,
            lanes,
            latest_retained: BTreeMap::new(),
            entries_sent: 0,
            next_part: None,
            scan: None,
            responded_at: now,
        };
        let response = backup.make_part(bytes, Some(FIRST_PAGE));
        self.open.insert(link, backup);
        Ok(response)
    }

    /// Sends or starts to read `part`, which must be the one that the last response named.
    pub fn read_next_part(
        &mut self,
        (link, id): Requester,
        part: BackupPart,
        broker: &mut Broker,
        io: &mut NodeIo,
    ) -> Result<(), Refusal> {
        let backup = self.open.get_mut(&link);
        let backup =
            backup.filter(|backup| backup.next_part == Some(part) && backup.scan.is_none());
        let (Some(backup), BackupPart::Next { lane, after, state_sent, .. }) = (backup, part)
        else {
            return Err(Refusal::Failed(
                "the backup was interrupted, by the loss of its broker or by a long pause; take it again".into(),
            ));
        };
        if let Some(response) = backup.next_state_part(lane, state_sent) {
            backup.responded_at = io.now();
            io.respond((link, id), Ok(response));
            return Ok(());
        }
        self.serial += 1;
        let token = FIRST_NODE_TOKEN + self.serial;
        backup.scan = Some((token, id));
        backup.responded_at = Moment::NEVER;
        let keys = backup.is_first_pass.then(|| only_retained(None));
        broker.scan(token, lane, ScanQuery { track: None, keys, from: after, backward: false });
        Ok(())
    }

    pub fn handle_lost_client(&mut self, link: LinkId) {
        self.open.remove(&link);
    }

    /// Ends the backups that clients were taking through the broker `peer`.
    pub fn handle_lost_peer(&mut self, peer: NodeId) {
        self.open
            .retain(|&link, _| !matches!(link, LinkId::Proxied { broker, .. } if broker == peer));
    }

    /// Sends the part that waits for the scan `token`, if there is one.
    pub fn handle_page(&mut self, token: u64, page: &Result<Page, String>, io: &mut NodeIo) {
        for (&link, backup) in &mut self.open {
            if let Some((_, id)) = backup.scan.take_if(|(awaited, _)| *awaited == token) {
                let response = match page {
                    Ok(page) => Ok(backup.part_from_page(page)),
                    Err(error) => Err(Refusal::Failed(format!("history cannot be read: {error}"))),
                };
                io.respond((link, id), response);
                backup.responded_at = io.now();
            }
        }
    }

    /// Forgets the backups that have finished, and those whose clients have been silent for too long.
    /// That time is shorter if `is_short_of_room`, since an open backup holds up compaction.
    pub fn expire(&mut self, is_short_of_room: bool, now: Moment) {
        let lease = if is_short_of_room { SHORT_LEASE } else { LEASE };
        self.open
            .retain(|_, backup| backup.next_part.is_some() && now - backup.responded_at < lease);
    }
}

fn split_state(state: Bytes) -> VecDeque<Bytes> {
    state.chunks(STATE_PART_BYTES).map(|part| state.slice_ref(part)).collect()
}

fn unsent_state_bytes(lanes: &[LaneSnapshot]) -> usize {
    lanes.iter().flat_map(|lane| &lane.unsent_state).map(Bytes::len).sum()
}

impl Backup {
    /// The next part of the state of `lane`, of which `state_sent` bytes have gone. `None` if only the last
    /// part is left, which goes with the lane's first page.
    fn next_state_part(&mut self, lane: LaneId, state_sent: u64) -> Option<ControlResponse> {
        let unsent = &mut self.lanes[lane.index()].unsent_state;
        if self.is_first_pass || unsent.len() <= 1 {
            return None;
        }
        let part = unsent.pop_front()?;
        let state_sent = state_sent + part.len() as u64;
        let mut bytes = Vec::new();
        BackupFrame::StatePart(part).append_to(&mut bytes);
        self.entries_sent += 1;
        self.next_part = Some(BackupPart::Next {
            backup: self.number,
            lane,
            after: Timestamp::START,
            state_sent,
        });
        Some(self.response(bytes))
    }

    /// Turns a scanned page into the next part. The parts of the first pass have no bytes.
    fn part_from_page(&mut self, page: &Page) -> ControlResponse {
        let Some(BackupPart::Next { lane, after, .. }) = self.next_part else {
            unreachable!("a scan is started only for the next part")
        };
        let next = self.page_after(lane, page);
        if self.is_first_pass {
            self.note_retained_samples(lane, page);
            self.is_first_pass = next.is_some();
            return self.make_part(Vec::new(), next.or(Some(FIRST_PAGE)));
        }
        let mut bytes = Vec::new();
        if let Some(end_of_state) = self.lanes[lane.index()].unsent_state.pop_front() {
            BackupFrame::Lane(end_of_state).append_to(&mut bytes);
        }
        let entries = self.entries_in(page, (lane, after));
        self.entries_sent += entries.len() as u64;
        BackupFrame::Entries(entries).append_to(&mut bytes);
        if next.is_none() {
            BackupFrame::End(self.entries_sent).append_to(&mut bytes);
        }
        self.make_part(bytes, next)
    }

    /// The encoded entries for the page's batches, and for the spans of time that damage has destroyed,
    /// up to the snapshot's head and in the order of their times.
    fn entries_in(&self, page: &Page, (lane, after): PageStart) -> Vec<Bytes> {
        let head = self.lanes[lane.index()].head;
        let is_last_lane = lane.index() + 1 == self.lanes.len();
        let mut by_time = BTreeMap::new();
        for stored in &page.batches {
            if stored.stamp.time() > after
                && let Some(entry) = self.entry_without_purged(stored)
                && entry.time <= head
                && !(Bug::PartialBackup.is_planted() && is_last_lane)
            {
                by_time.insert(entry.time, entry.encode());
            }
        }
        for &(from, to) in &page.losses {
            let from = from.max(after.plus(1));
            let to = to.min(head);
            if from <= to {
                by_time.insert(from, encode_lost_span(from, to));
            }
        }
        by_time.into_values().collect()
    }

    /// Where the page that follows `page` begins. `None` after the last page of the last lane.
    fn page_after(&self, lane: LaneId, page: &Page) -> Option<PageStart> {
        if page.through < self.lanes[lane.index()].head {
            Some((lane, page.through))
        } else if lane.index() + 1 < self.lanes.len() {
            Some((LaneId(lane.0 + 1), Timestamp::START))
        } else {
            None
        }
    }

    /// Records the latest retained sample of each purged topic in `page`.
    fn note_retained_samples(&mut self, lane: LaneId, page: &Page) {
        let LaneSnapshot { head, range_tombstones, .. } = &self.lanes[lane.index()];
        for (stamp, record, _) in page.batches.iter().flat_map(StoredBatch::samples) {
            if stamp.time() <= *head
                && record.retention.may_be_current()
                && range_tombstones.is_purged(record.topic, Timestamp::START)
            {
                let topic_hash = PublisherId::named(record.topic);
                let latest = self.latest_retained.entry(topic_hash).or_insert(stamp);
                *latest = stamp.max(*latest);
            }
        }
    }

    /// The entry for what purges have left of a batch, or `None` if they have left nothing.
    fn entry_without_purged(&self, stored: &StoredBatch) -> Option<Entry> {
        let tombstones = &self.lanes[stored.stamp.lane().index()].range_tombstones;
        let first = stored.stamp.time();
        if !tombstones.purges().any(|(_, through)| first <= through) {
            return Some(Entry::from_kept_range(
                stored,
                (first, stored.last_time()),
                stored.batch.body.clone(),
            ));
        }
        let is_latest_retained = |topic, stamp| {
            self.latest_retained
                .get(&PublisherId::named(topic))
                .is_none_or(|&latest| latest == stamp)
        };
        let mut kept = Vec::new();
        for (stamp, record, _) in stored.samples() {
            if !tombstones.is_purged(record.topic, stamp.time()) {
                kept.push((stamp.time(), record));
            } else if record.retention.may_be_current() && is_latest_retained(record.topic, stamp) {
                kept.push((stamp.time(), Record { retention: Retention::OnlyCurrent, ..record }));
            }
        }
        Entry::from_kept_samples(stored, &kept)
    }

    /// Wraps `bytes` in a response, and records which part the client may ask for after it.
    fn make_part(&mut self, bytes: Vec<u8>, next: Option<PageStart>) -> ControlResponse {
        self.next_part = next.map(|(lane, after)| BackupPart::Next {
            backup: self.number,
            lane,
            after,
            state_sent: 0,
        });
        self.response(bytes)
    }

    fn response(&self, bytes: Vec<u8>) -> ControlResponse {
        ControlResponse::Backup {
            bytes: bytes.into(),
            total_bytes: self.total_bytes,
            next: self.next_part,
        }
    }
}
