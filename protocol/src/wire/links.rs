//! A core's side of its connections: framing, priority between streams, and bounded backlogs.
//!
//! Nodes and clients each keep one [`Links`] between their logic and their network. It turns
//! [`NetEvent`]s into whole frames, and messages into [`NetAction`]s, with at most one write
//! outstanding on each stream. A `Lease` counts a client's buffers against the node's memory budget.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;

use bytes::Bytes;

use super::{Deframer, Message, NetAction, NetEvent, Outgoing, Stream};
use crate::access::Identity;
use crate::memory::{ALLOWANCE_BYTES, Holder, Lease, MemoryBudget, Purpose};
use crate::model::LinkId;
use crate::{Address, Limits, Priority, PriorityScheduler, Transport};

/// The most that one write carries, and so the longest that an urgent sample waits behind others.
const MAX_WRITE_BYTES: usize = 128 << 10;
/// A stream with this much waiting has no room, and senders that can wait must do so.
const HIGH_WATER_BYTES: usize = 2 << 20;
/// A stream with this much waiting closes its link. Only senders that cannot wait reach this bound.
const OVERFLOW_BYTES: usize = 128 << 20;

/// The largest frame from a client that has not signed in. It has room for a long token.
const UNAUTHENTICATED_FRAME_BYTES: usize = 16 << 10;

/// What happened on a link, in whole frames.
#[derive(Debug)]
pub enum LinkEvent {
    /// A dialled or accepted link has finished its handshake.
    Opened {
        /// The new link.
        link: LinkId,
        /// Who the other end has proved to be.
        identity: Identity,
        /// The other end's address.
        address: SocketAddr,
        /// What carries the link.
        transport: Transport,
    },
    /// A whole frame has arrived.
    Frame {
        /// The link that the frame came by.
        link: LinkId,
        /// The bytes to pass to [`decode`](super::decode).
        frame: Bytes,
    },
    /// A stream that had no room has some again.
    Room {
        /// The link that the stream belongs to.
        link: LinkId,
    },
    /// Given once for every link, whichever end closed it, and for every dial that failed.
    Closed {
        /// The link that has closed.
        link: LinkId,
        /// Why, in words for a log or a user.
        reason: String,
    },
}

/// The buffers of one connection.
#[derive(Debug, Default)]
struct Link {
    /// The largest frame that the other end may send, in bytes.
    frame_limit: usize,
    /// Indexed by [`Stream::number`].
    streams: [StreamState; Stream::COUNT],
    scheduler: PriorityScheduler,
    /// Whether the link is in [`Links::dirty`].
    is_dirty: bool,
    /// The bytes that wait on all the link's streams.
    outgoing_bytes: usize,
    /// For an authenticated client, the lease on the bytes that wait to be written.
    sending: Option<Lease>,
    /// For an authenticated client, the lease on the frames that have begun to arrive.
    receiving: Option<Lease>,
    /// All bytes that have ever arrived on the link.
    arrived_bytes: usize,
}

/// The buffers of one stream, in both directions.
#[derive(Debug, Default)]
struct StreamState {
    incoming: Deframer,
    outgoing: Outgoing,
    /// Whether the network has yet to confirm a write on this stream.
    is_writing: bool,
}

/// All the links of one core. Feed it with [`handle`](Self::handle), and then drain both `poll_`
/// methods. Only that draining bounds its queues of events and actions.
#[derive(Debug, Default)]
pub struct Links {
    links: BTreeMap<LinkId, Box<Link>>,
    last_dialled_id: u64,
    client_frame_limit: usize,
    /// The links that may have something to write, each once, in the order in which they were sent
    /// to.
    dirty: VecDeque<LinkId>,
    events: VecDeque<LinkEvent>,
    actions: VecDeque<NetAction>,
}

impl Links {
    /// `limits` bound the frames of clients. The frames of nodes are bounded by the highest
    /// possible limits, since nodes need not be configured alike.
    pub fn new(limits: &Limits) -> Self {
        Self { client_frame_limit: limits.frame_bytes(), ..Self::default() }
    }

    /// Starts to connect. [`LinkEvent::Opened`] or [`LinkEvent::Closed`] follows, with the returned
    /// id.
    pub fn dial(&mut self, address: Address) -> LinkId {
        self.last_dialled_id += 1;
        let link = LinkId::Dialled(self.last_dialled_id);
        self.links.insert(link, Box::default());
        self.actions.push_back(NetAction::Dial { link, address });
        link
    }

    /// Lets a client that has signed in send frames of any size within the limits, and counts its buffers
    /// against `memory`.
    pub fn mark_authenticated(&mut self, link: LinkId, memory: &MemoryBudget) {
        if let Some(state) = self.links.get_mut(&link) {
            state.frame_limit = self.client_frame_limit;
            state.sending = Some(memory.lease((Holder::Client(link), Purpose::Sending)));
            state.receiving = Some(memory.lease((Holder::Client(link), Purpose::Receiving)));
        }
    }

    /// Closes a link, and discards what waits on it. Does nothing if the link has already closed.
    pub fn close(&mut self, link: LinkId, reason: impl Into<String>) {
        if self.links.remove(&link).is_some() {
            let reason = reason.into();
            self.actions.push_back(NetAction::Close { link, reason: reason.clone() });
            self.events.push_back(LinkEvent::Closed { link, reason });
        }
    }

    /// Queues a message on a link that has opened. If the link has closed, the message is dropped
    /// as a message in flight would be, and the core gets [`LinkEvent::Closed`].
    pub fn send(&mut self, link: LinkId, stream: Stream, message: impl Message) {
        let Some(state) = self.links.get_mut(&link) else { return };
        let outgoing = &mut state.stream(stream).outgoing;
        if outgoing.bytes() >= OVERFLOW_BYTES {
            self.close(link, "the other end does not read what it is sent");
            return;
        }
        let before = outgoing.bytes();
        outgoing.push(message);
        let added = outgoing.bytes() - before;
        state.set_outgoing_bytes(state.outgoing_bytes + added);
        if !state.is_dirty {
            state.is_dirty = true;
            self.dirty.push_back(link);
        }
    }

    /// Whether the link is open and the stream's backlog is short enough to send more. When a long backlog
    /// has shrunk, the core gets [`LinkEvent::Room`].
    pub fn has_room(&self, link: LinkId, stream: Stream) -> bool {
        self.backlog_bytes(link, stream).is_some_and(|bytes| bytes < HIGH_WATER_BYTES)
    }

    /// How many bytes wait to be written to the stream. `None` if the link has closed.
    pub fn backlog_bytes(&self, link: LinkId, stream: Stream) -> Option<usize> {
        Some(self.links.get(&link)?.streams[usize::from(stream.number())].outgoing.bytes())
    }

    /// Takes one event from the network. Events about links that have closed are ignored.
    pub fn handle(&mut self, event: NetEvent) {
        match event {
            NetEvent::Opened { link, identity, address, transport } => {
                // `dial` has already added a dialled link.
                if matches!(link, LinkId::Accepted(_)) {
                    self.links.insert(link, Box::default());
                }
                let Some(state) = self.links.get_mut(&link) else { return };
                state.frame_limit = match identity {
                    Identity::Node(_) | Identity::Broker => Limits::CEILING.frame_bytes(),
                    _ => UNAUTHENTICATED_FRAME_BYTES,
                };
                self.events.push_back(LinkEvent::Opened { link, identity, address, transport });
            }
            NetEvent::Received { link, stream, chunks } => self.receive(link, stream, &chunks),
            NetEvent::Written { link, stream } => {
                if let Some(state) = self.links.get_mut(&link) {
                    state.stream(stream).is_writing = false;
                    if !state.is_dirty {
                        state.is_dirty = true;
                        self.dirty.push_back(link);
                    }
                }
            }
            NetEvent::Closed { link, reason } => {
                if self.links.remove(&link).is_some() {
                    self.events.push_back(LinkEvent::Closed { link, reason });
                }
            }
        }
    }

    /// Turns arrived bytes into frame events. Closes the link if a frame is too large for the
    /// link's limit or for the memory budget.
    fn receive(&mut self, link: LinkId, stream: Stream, chunks: &[Bytes]) {
        let Some(state) = self.links.get_mut(&link) else { return };
        let limit = state.frame_limit;
        let arrived_before = state.arrived_bytes;
        state.arrived_bytes += chunks.iter().map(Bytes::len).sum::<usize>();
        if let Some(lease) = &state.receiving {
            lease.note_arrival(arrived_before, state.arrived_bytes);
        }
        let unfinished_before = state.stream(stream).incoming.unfinished_bytes();
        for chunk in chunks {
            let mut input = &chunk[..];
            while !input.is_empty() {
                match state.stream(stream).incoming.next(&mut input, limit) {
                    Ok(Some(frame)) => self.events.push_back(LinkEvent::Frame { link, frame }),
                    Ok(None) => {}
                    Err(error) => {
                        self.close(link, error.to_string());
                        return;
                    }
                }
            }
        }
        let unfinished = state.stream(stream).incoming.unfinished_bytes();
        if unfinished != unfinished_before && !state.count_unfinished(unfinished) {
            self.close(
                link,
                "the node has no memory for a large frame just now (setting limits.memory)",
            );
        }
    }

    /// The next event for the core. Frames that were queued before their link closed are dropped.
    pub fn poll_event(&mut self) -> Option<LinkEvent> {
        loop {
            match self.events.pop_front()? {
                LinkEvent::Frame { link, .. } if !self.links.contains_key(&link) => {}
                event => return Some(event),
            }
        }
    }

    /// Whether [`poll_event`](Self::poll_event) may return an event. Polling actions can add
    /// events.
    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    /// The next action for the network: dials and closes first, and then writes.
    pub fn poll_action(&mut self) -> Option<NetAction> {
        if let Some(action) = self.actions.pop_front() {
            return Some(action);
        }
        while let Some(&link) = self.dirty.front() {
            if let Some(state) = self.links.get_mut(&link)
                && let Some(stream) = state.next_to_write()
            {
                let StreamState { outgoing, is_writing, .. } = state.stream(stream);
                let was_full = outgoing.bytes() >= HIGH_WATER_BYTES;
                let chunks = outgoing.take(MAX_WRITE_BYTES);
                debug_assert!(!*is_writing, "a stream has at most one write outstanding");
                *is_writing = true;
                if was_full && outgoing.bytes() < HIGH_WATER_BYTES {
                    self.events.push_back(LinkEvent::Room { link });
                }
                let taken: usize = chunks.iter().map(Bytes::len).sum();
                debug_assert!(taken <= MAX_WRITE_BYTES, "a write is within its bound");
                state.set_outgoing_bytes(state.outgoing_bytes - taken);
                return Some(NetAction::Write { link, stream, chunks });
            }
            self.dirty.pop_front();
            if let Some(state) = self.links.get_mut(&link) {
                state.is_dirty = false;
            }
        }
        None
    }
}

impl Link {
    fn stream(&mut self, stream: Stream) -> &mut StreamState {
        &mut self.streams[usize::from(stream.number())]
    }

    /// Records how many bytes wait on all streams, and charges them to the memory budget.
    fn set_outgoing_bytes(&mut self, bytes: usize) {
        self.outgoing_bytes = bytes;
        if let Some(lease) = &mut self.sending {
            lease.set_roughly(bytes);
        }
    }

    /// Charges the frames that have begun to arrive to the memory budget. `new_bytes` is the full size of
    /// the newest of them. Returns false if that frame is large and the budget has no room for it. The
    /// caller then closes the link, and the client connects again and repeats the frame.
    fn count_unfinished(&mut self, new_bytes: usize) -> bool {
        let Some(lease) = &mut self.receiving else { return true };
        let bytes = self.streams.iter().map(|stream| stream.incoming.unfinished_bytes()).sum();
        if new_bytes > ALLOWANCE_BYTES {
            return lease.try_set(bytes);
        }
        lease.set_roughly(bytes);
        true
    }

    /// The stream to write next, if any can be written now. Control and replication go first. Only
    /// one stream of samples writes at a time, so that [`PriorityScheduler`] divides a busy link.
    fn next_to_write(&mut self) -> Option<Stream> {
        for stream in [Stream::Control, Stream::Replication] {
            let state = self.stream(stream);
            if !state.is_writing && state.outgoing.bytes() > 0 {
                return Some(stream);
            }
        }
        let samples = |priority: Priority| &self.streams[usize::from(priority.level())];
        if Priority::all().any(|priority| samples(priority).is_writing) {
            return None;
        }
        let waiting = Priority::all().filter(|&priority| samples(priority).outgoing.bytes() > 0);
        self.scheduler.pick(waiting.collect()).map(Stream::Samples)
    }
}
