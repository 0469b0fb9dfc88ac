//! All of a network's links, and whose turn it is to send, to give an event, or to time out.
//!
//! Every change to a link goes through [`LinkTable::update`], which puts the link in the queues that it
//! then belongs in. So no call has to look at links that are idle.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use tidings_protocol::wire::{LinkId, NetEvent};

use super::link::Link;
use super::socket::QuicSocket;
use crate::turn_queues::TurnQueues;

/// The most links to nodes, and the most links to clients, that have a turn in one call of [`LinkTable::send`].
const MAX_LINKS_PER_SEND: usize = 128;

/// A link, and its place in the table's queues.
struct Slot {
    link: Link,
    /// The position of the link's socket among the network's sockets.
    socket_index: usize,
    /// The link's entry in `timers`, if it has one.
    timer: Option<Instant>,
    is_in_send_queue: bool,
    is_in_event_queue: bool,
}

/// The QUIC links of one network, by id.
#[derive(Default)]
pub struct LinkTable {
    slots: BTreeMap<LinkId, Box<Slot>>,
    /// The accepted links whose handshakes have not finished.
    half_open: BTreeSet<LinkId>,
    /// The links that may have packets to send.
    send_queues: TurnQueues,
    /// The links that may have events for the core.
    event_queues: TurnQueues,

    /// No link's deadline is earlier than its entry here.
    timers: BTreeSet<(Instant, LinkId)>,
}

impl LinkTable {
    /// Adds a link that uses the socket at `socket_index`, and queues it to send its first packets.
    pub fn insert(&mut self, id: LinkId, link: Link, socket_index: usize, now: Instant) {
        let slot = Slot {
            link,
            socket_index,
            timer: None,
            is_in_send_queue: false,
            is_in_event_queue: false,
        };
        self.slots.insert(id, Box::new(slot));
        self.update(id, |link| link.handle_quic_events(now));
    }

    /// Like [`insert`](Self::insert), and counts the link as half open until its handshake is done.
    pub fn insert_accepted(&mut self, id: LinkId, link: Link, socket_index: usize, now: Instant) {
        self.half_open.insert(id);
        self.insert(id, link, socket_index, now);
    }

    /// How many accepted links have yet to finish their handshakes.
    pub fn half_open_count(&self) -> usize {
        self.half_open.len()
    }

    /// Runs `change` on a link, if the link still exists, and queues it for sending and for any events.
    pub fn update<T>(&mut self, id: LinkId, change: impl FnOnce(&mut Link) -> T) -> Option<T> {
        let slot = self.slots.get_mut(&id)?;
        let result = change(&mut slot.link);
        if !slot.is_in_send_queue {
            slot.is_in_send_queue = true;
            self.send_queues.queue(slot.link.is_to_node()).push_back(id);
        }
        if !slot.is_in_event_queue && slot.link.has_events() {
            slot.is_in_event_queue = true;
            self.event_queues.queue(slot.link.is_to_node()).push_back(id);
        }
        Some(result)
    }

    /// Whether any link may have packets to send.
    pub fn wants_to_send(&self) -> bool {
        !self.send_queues.is_empty()
    }

    /// Gives a bounded number of the waiting links one turn each at sending. `nodes_first` says whether
    /// links to nodes go before links to clients.
    pub fn send(&mut self, sockets: &mut [QuicSocket], nodes_first: bool, now: Instant) {
        for is_to_node in [nodes_first, !nodes_first] {
            let count = self.send_queues.queue(is_to_node).len().min(MAX_LINKS_PER_SEND);
            for _ in 0..count {
                let id = self.send_queues.queue(is_to_node).pop_front().expect("it was counted");
                self.send_for(id, sockets, now);
            }
        }
    }

    /// Sends one link's packets, and then sets its timer, or drops the link if it is finished.
    fn send_for(&mut self, id: LinkId, sockets: &mut [QuicSocket], now: Instant) {
        let Some(slot) = self.slots.get_mut(&id) else { return };
        if !self.half_open.is_empty() && !slot.link.is_handshaking() {
            self.half_open.remove(&id);
        }
        slot.is_in_send_queue = slot.link.send_packets(&mut sockets[slot.socket_index], now);
        if slot.is_in_send_queue {
            self.send_queues.queue(slot.link.is_to_node()).push_back(id);
        }
        let is_finished = slot.link.is_finished();
        // A timer that is too early is left as it is, since an early timeout does no harm.
        let earlier_deadline = slot
            .link
            .deadline()
            .filter(|&deadline| slot.timer.is_none_or(|timer| deadline < timer));
        if is_finished || earlier_deadline.is_some() {
            if let Some(old) = std::mem::replace(&mut slot.timer, earlier_deadline) {
                self.timers.remove(&(old, id));
            }
            if let Some(deadline) = earlier_deadline {
                self.timers.insert((deadline, id));
            }
        }
        if is_finished {
            self.slots.remove(&id);
        }
    }

    /// When [`handle_timeouts`](Self::handle_timeouts) must next be called.
    pub fn deadline(&self) -> Option<Instant> {
        self.timers.first().map(|&(deadline, _)| deadline)
    }

    /// Runs the timeouts of each link whose timer has expired.
    pub fn handle_timeouts(&mut self, now: Instant) {
        while let Some(&(deadline, id)) = self.timers.first()
            && deadline <= now
        {
            self.timers.pop_first();
            if let Some(slot) = self.slots.get_mut(&id) {
                slot.timer = None;
            }
            self.update(id, |link| link.handle_timeout(now));
        }
    }

    /// The next event of any link. Links to nodes and links to clients take turns.
    pub fn poll_event(&mut self, now: Instant) -> Option<NetEvent> {
        while let Some(id) = self.event_queues.pop_alternating() {
            let Some(slot) = self.slots.get_mut(&id) else { continue };
            slot.is_in_event_queue = false;
            if let Some(event) = self.update(id, |link| link.poll_event(now)).flatten() {
                return Some(event);
            }
        }
        None
    }

    /// Closes and drops every link. Each other end is told once, so it may miss the news.
    pub fn close_all(&mut self, reason: &str, sockets: &mut [QuicSocket], now: Instant) {
        for id in Vec::from_iter(self.slots.keys().copied()) {
            self.update(id, |link| link.close(reason, now));
            self.send_for(id, sockets, now);
        }
        self.slots.clear();
    }
}
