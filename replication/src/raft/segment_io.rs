//! A replica's work on its segments outside the Raft protocol. It reads blocks for scans, followers
//! and peers, notices damage in what it reads, and runs the [`Transfer`] that fetches a snapshot or
//! repairs a segment.
//!
//! Only the [`Replica`](super::Replica) calls it, and lends it the log each time.
//!
//! A *scan* is the state machine's read of history. A *pull* is one replica's request for another's
//! snapshot or history.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use raft::eraftpb::Entry;
use tidings_protocol::{Moment, NodeId, Timestamp};

use super::message::Content;
use super::output::{Output, OutputQueue, Places};
use super::pull::{PullRequest, PullResponse};
use super::transfer::{NextStep, Transfer};
use crate::disk::{DiskJob, is_data_loss};
use crate::log::{Block, Log, ScanQuery, SearchResult, Segment, Snapshot, commands};

/// A transfer asks for nothing more while this many blocks wait to be written, so the disk sets its pace.
const MAX_UNWRITTEN_BLOCKS: usize = 4;

/// Why a block is being read.
#[derive(Debug, PartialEq)]
enum Purpose {
    /// The state machine's scan wants the block.
    Scan { token: u64, query: ScanQuery },
    /// Raft wants to send the block's entries to followers.
    Followers,
    /// A peer's request `id` asks for the history in `(after, through]`.
    Pull { peer: NodeId, id: u64, after: u64, through: u64 },
    /// The repair's step `id` wants what is intact of a damaged block.
    Salvage { id: u64 },
    /// The log has been discarded since the read began.
    Cancelled,
}

#[derive(Debug)]
struct PendingRead {
    file: String,
    block: Block,
    purpose: Purpose,
}

/// The reads and the transfer that one replica has in progress.
#[derive(Debug)]
pub struct SegmentIo {
    /// How long a peer has to respond to a pull request.
    pull_timeout: Duration,
    /// The last id given to a read, a pull request or a transfer's files. It starts at random in each process.
    last_id: u64,
    /// The reads in progress, by id. Callers bound their scans, and each peer and follower has one at a time.
    reads: BTreeMap<u64, PendingRead>,
    /// The tokens and queries of scans that wait for a repair or a write, or until the replica has applied
    /// the removals that its history already reflects.
    deferred_scans: Vec<(u64, ScanQuery)>,
    transfer: Option<Transfer>,
    outputs: OutputQueue,
}

impl SegmentIo {
    /// `boot` is a random number that differs each time the node starts. Ids count on from it, so that a
    /// response to an earlier process's request is not taken for a new one.
    pub fn new(pull_timeout: Duration, boot: u64) -> Self {
        Self {
            pull_timeout,
            last_id: boot >> 1,
            reads: BTreeMap::new(),
            deferred_scans: Vec::new(),
            transfer: None,
            outputs: OutputQueue::new(),
        }
    }

    pub fn has_outputs(&self) -> bool {
        !self.outputs.is_empty()
    }

    pub fn take_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// A new incarnation, the varying part of a Raft id, for a replica that discards its log. It is odd, so
    /// never the 0 of a founding member, and differs from the last one drawn.
    pub fn draw_incarnation(&mut self) -> u32 {
        self.last_id += 2;
        self.last_id as u32 | 1
    }

    /// Queues the disk job that reads a block, and remembers its purpose for `handle_read`.
    fn start_read(&mut self, segment: &Segment, block: &Block, purpose: Purpose) {
        let id = self.next_id();
        let file = segment.extent.file.clone();
        self.outputs.push_back(Output::Disk(DiskJob::Read {
            id,
            file: file.clone(),
            offset: block.offset,
            length: block.length as usize,
        }));
        self.reads.insert(id, PendingRead { file, block: block.clone(), purpose });
    }

    /// Answers a scan from the index or the cache, or starts a read for it, or defers it.
    pub fn scan(&mut self, token: u64, query: ScanQuery, log: &Log) {
        if !log.history().is_trusted() {
            self.deferred_scans.push((token, query));
            return;
        }
        let (segment, block) = match log.archive().search(&query) {
            SearchResult::Found(segment, block) => (segment, block),
            SearchResult::NothingThrough(time) => return self.finish_empty_scan(token, time),
        };
        if log.history().is_growing_without_match(block, &query) {
            self.finish_empty_scan(token, query.time_past(block));
        } else if let Some(entries) = log.cached_block(block) {
            self.finish_scan(token, entries, (&segment.extent.file, block), &query);
        } else if log.history().is_damaged(segment) || !log.is_readable(segment) {
            self.deferred_scans.push((token, query));
        } else {
            self.start_read(segment, block, Purpose::Scan { token, query });
        }
    }

    /// Answers a scan that wants nothing up to the time `through`.
    fn finish_empty_scan(&mut self, token: u64, through: Timestamp) {
        self.outputs.push_back(Output::Scanned {
            token,
            entries: Vec::new(),
            through,
            places: None,
        });
    }

    /// Answers a scan with the commands among `entries`, which are all those of `block` in `file`.
    fn finish_scan(
        &mut self,
        token: u64,
        entries: Vec<Entry>,
        (file, block): (&str, &Block),
        query: &ScanQuery,
    ) {
        let places = block.command_ends(&entries).map(|ends| Places { file: file.into(), ends });
        let entries = commands(entries).map(|(_, data)| data).collect();
        self.outputs.push_back(Output::Scanned {
            token,
            entries,
            through: query.time_past(block),
            places,
        });
    }

    /// Passes on the ranges that were read for the state machine.
    pub fn handle_ranges(&mut self, ranges: Vec<Bytes>) {
        self.outputs.push_back(Output::RangesRead(ranges));
    }

    /// Tries each deferred scan again.
    pub fn retry_scans(&mut self, log: &Log) {
        for (token, query) in std::mem::take(&mut self.deferred_scans) {
            self.scan(token, query, log);
        }
    }

    /// Reads the block of an entry that Raft wants to send, unless it is damaged or being read for that already.
    pub fn read_for_followers(&mut self, index: u64, log: &Log) {
        let mut blocks = log.archive().blocks_from(|position| position.index < index);
        let Some((segment, block)) = blocks.next() else { return };
        let is_same_read = |read: &PendingRead| {
            read.purpose == Purpose::Followers && read.block.last == block.last
        };
        if !log.history().is_damaged(segment) && !self.reads.values().any(is_same_read) {
            self.start_read(segment, block, Purpose::Followers);
        }
    }

    /// Serves a peer's request. One that cannot be served now is ignored, and the peer then asks elsewhere.
    pub fn handle_pull_request(&mut self, peer: NodeId, id: u64, request: PullRequest, log: &Log) {
        match request {
            PullRequest::Snapshot { min_index, partial_index, offset } => {
                if log.last_snapshot().applied >= min_index {
                    let response = PullResponse::snapshot_chunk(partial_index, offset, log);
                    self.respond(peer, id, response);
                }
            }
            PullRequest::History { after, through } => {
                self.serve_history(peer, id, after, through, log);
            }
        }
    }

    /// Serves a peer's request for the first commands in `(after, through]`.
    fn serve_history(&mut self, peer: NodeId, id: u64, after: u64, through: u64, log: &Log) {
        let is_for_peer = |read: &PendingRead| match read.purpose {
            Purpose::Pull { peer: reader, .. } => reader == peer,
            _ => false,
        };
        if log.applied() <= after || self.reads.values().any(is_for_peer) {
            return;
        }
        match log.archive().block_after(after) {
            Some((segment, _)) if !log.is_readable(segment) => {}
            Some((segment, block)) if block.after.index <= after => {
                self.start_read(segment, block, Purpose::Pull { peer, id, after, through });
            }
            // Every entry before the next block has been removed.
            next => {
                let reached = next.map_or(log.applied(), |(_, block)| block.after.index);
                let response = PullResponse::history(Vec::new(), reached.min(through), log);
                self.respond(peer, id, response);
            }
        }
    }

    fn respond(&mut self, peer: NodeId, id: u64, response: PullResponse) {
        self.outputs.push_back(Output::send(peer, Content::PullResponse { id, response }));
    }

    /// Gives the transfer the response to its request `id`. Returns false for a response that no replica
    /// would give. One that comes too late is ignored.
    pub fn handle_pull_response(&mut self, id: u64, response: PullResponse) -> bool {
        self.transfer_waiting_for(id).is_none_or(|transfer| transfer.handle_response(response))
    }

    fn transfer_waiting_for(&mut self, id: u64) -> Option<&mut Transfer> {
        self.transfer.as_mut().filter(|transfer| transfer.is_waiting_for(id))
    }

    /// Takes the result of a read, reports any damage to the log, and serves the read's purpose. Returns
    /// the block's entries if it was read for followers, and is intact.
    pub fn handle_read(
        &mut self,
        id: u64,
        result: io::Result<Bytes>,
        log: &mut Log,
    ) -> Option<Vec<Entry>> {
        let PendingRead { file, block, purpose } =
            self.reads.remove(&id).expect("the read was asked for");
        let bytes = match result {
            Ok(bytes) => bytes,
            Err(error) if is_data_loss(&error) => Bytes::new(),
            Err(error) => {
                tracing::warn!("cannot read {file} just now: {error}");
                self.retry_read_later(purpose);
                return None;
            }
        };
        let decoded = block.decode(log.layout().record_format(), bytes.clone());
        let is_replaced = log.archive().position_of(&file).is_none();
        if !decoded.is_intact && purpose != Purpose::Cancelled {
            log.handle_damage(&file);
        }
        match purpose {
            Purpose::Scan { token, query } if decoded.is_intact => {
                self.finish_scan(token, decoded.entries, (&file, &block), &query);
            }
            Purpose::Scan { token, query } => self.scan(token, query, log),
            Purpose::Followers => return decoded.is_intact.then_some(decoded.entries),
            // The file was removed during the read, and its entries are now in another.
            Purpose::Pull { peer, id, after, through } if !decoded.is_intact && is_replaced => {
                self.serve_history(peer, id, after, through, log);
            }
            Purpose::Pull { peer, id, after, through } => {
                let response =
                    PullResponse::history_from_block(&block, decoded, after, through, log);
                self.respond(peer, id, response);
            }
            Purpose::Salvage { id } => {
                if let Some(transfer) = self.transfer_waiting_for(id) {
                    transfer.salvage_block(&block, bytes, log.layout());
                }
            }
            Purpose::Cancelled => {}
        }
        None
    }

    /// Deals with a read that failed for a passing reason, such as a lack of file descriptors.
    fn retry_read_later(&mut self, purpose: Purpose) {
        match purpose {
            Purpose::Scan { token, query } => self.deferred_scans.push((token, query)),
            Purpose::Salvage { .. } => {
                if let Some(transfer) = &mut self.transfer {
                    transfer.turn_to_next_peer();
                }
            }
            // Raft and the peer ask again by themselves.
            Purpose::Followers | Purpose::Pull { .. } | Purpose::Cancelled => {}
        }
    }

    /// Whether a snapshot transfer or a repair is in progress.
    pub fn is_transferring(&self) -> bool {
        self.transfer.is_some()
    }

    /// Fetches a snapshot, because the leader's log begins after entry `base`, which this replica lacks.
    /// A repair gives way to that, and a snapshot transfer that is in progress goes on.
    pub fn fetch_snapshot(&mut self, leader: NodeId, base: u64, peers: &[NodeId], log: &mut Log) {
        if let Some(transfer) = &mut self.transfer
            && !transfer.is_repair()
        {
            transfer.add_peer(leader);
            return;
        }
        self.abandon_transfer(log);
        let others = peers.iter().copied().filter(|&peer| peer != leader);
        let leader_first = [leader].into_iter().chain(others).collect();
        self.transfer = Some(Transfer::snapshot(base, leader_first, self.next_id(), log));
    }

    /// Begins to repair the oldest sealed segment that is damaged, if there is one.
    fn begin_repair(&mut self, peers: &[NodeId], log: &Log) {
        let mut sealed = log.archive().sealed_segments().iter();
        if let Some(segment) = sealed.find(|segment| log.history().is_damaged(segment)) {
            let nonce = self.next_id();
            self.transfer = Some(Transfer::repair(&segment.extent, peers.to_vec(), nonce, log));
        }
    }

    /// Takes the transfer a step further, or begins a repair if one is needed. Returns true once a snapshot and
    /// its history have been fetched, and then the caller must finish or abandon the transfer.
    pub fn advance_transfer(&mut self, now: Moment, peers: &[NodeId], log: &mut Log) -> bool {
        if self.transfer.is_none() && !log.history().damaged_files().is_empty() {
            self.begin_repair(peers, log);
        }
        let Some(transfer) = &mut self.transfer else { return false };
        let is_obsolete = if transfer.is_repair() {
            // The peer that was asked may have left the group. The repair then starts again without it.
            transfer.has_timed_out(now) && !transfer.has_peers(peers)
        } else {
            // If more entries have been applied, the fetched history no longer follows on from the log's.
            transfer.starts_after() != log.applied()
        };
        if is_obsolete {
            self.abandon_transfer(log);
            return false;
        }
        if transfer.has_timed_out(now) {
            transfer.turn_to_next_peer();
        }
        let max_unwritten_bytes = MAX_UNWRITTEN_BLOCKS * log.layout().sizes.block_bytes;
        if transfer.is_waiting() || log.tail().queued_bytes() > max_unwritten_bytes {
            return false;
        }
        log.queue_changes(transfer.take_changes());
        let id = self.last_id + 1;
        match transfer.next_step() {
            NextStep::Pull(peer, request) => {
                self.last_id = id;
                transfer.await_result(id, now + self.pull_timeout);
                self.outputs.push_back(Output::send(peer, Content::PullRequest { id, request }));
            }
            NextStep::Salvage { after } => match log.archive().block_after(after) {
                // The next block counts only if it is in the segment under repair.
                Some((segment, block)) if segment.extent.after.index == transfer.starts_after() => {
                    self.last_id = id;
                    transfer.await_result(id, Moment::NEVER);
                    self.start_read(segment, block, Purpose::Salvage { id });
                }
                _ => {
                    transfer.skip_rest_of_segment();
                    return self.advance_transfer(now, peers, log);
                }
            },
            NextStep::Done if transfer.is_repair() => self.finish_transfer(log),
            NextStep::Done => return true,
        }
        false
    }

    /// The snapshot that the transfer has fetched, if it has come whole.
    pub fn fetched_snapshot(&self) -> Option<&Snapshot> {
        self.transfer.as_ref()?.fetched_snapshot()
    }

    /// Puts the result of a transfer that has fetched everything into the log.
    pub fn finish_transfer(&mut self, log: &mut Log) {
        self.transfer.take().expect("a transfer is in progress").finish(log);
    }

    /// Stops any transfer, and removes the files that it has written.
    pub fn abandon_transfer(&mut self, log: &mut Log) {
        if let Some(transfer) = self.transfer.take() {
            log.queue_changes(transfer.abandon());
        }
    }

    /// Drops all work on a log that is about to be discarded.
    pub fn cancel_all(&mut self, log: &mut Log) {
        self.abandon_transfer(log);
        self.deferred_scans.clear();
        for read in self.reads.values_mut() {
            read.purpose = Purpose::Cancelled;
        }
    }
}
