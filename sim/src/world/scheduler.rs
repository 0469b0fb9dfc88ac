//! Simulated time, and the queue of future events. Time moves only when the engine takes an event.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use tidings_protocol::wire::Stream;

/// The index of a node or a client among all hosts. Nodes come first.
pub type HostId = usize;

/// One end of a simulated connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionEnd {
    /// The connection's index in the network.
    pub connection: usize,
    /// 0 for the host that dialled, or 1 for the listener.
    pub side: usize,
}

impl ConnectionEnd {
    /// The opposite end of the same connection.
    pub fn other(self) -> Self {
        Self { side: 1 - self.side, ..self }
    }
}

/// Something that is due at a simulated time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Event {
    /// The host takes a turn, unless an earlier turn has superseded this one.
    Turn(HostId),
    /// The host starts for the first time.
    Boot(HostId),
    Packet(Packet),
    /// A node's disk job with this number ends.
    Disk(HostId, u64),
    /// The scenario's fault with this index begins.
    FaultBegins(usize),
    FaultEnds(usize),
    /// The impostors of the fault with this index dial the members.
    ImpostorsDial(usize),
}

/// An arrival or a timer in the network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Packet {
    /// The dialler's attempt with this number arrives.
    Dial(ConnectionEnd, u32),
    /// The dialler learns that it is connected.
    Accepted(ConnectionEnd),
    /// What this end wrote to the stream arrives. By TCP, one stream stands for all.
    Data(ConnectionEnd, Stream),
    /// This end sends again what could not be delivered.
    Retransmit(ConnectionEnd),
    /// This end's notice that it has closed arrives at the other end.
    Close(ConnectionEnd),
    /// This end gives up on the connection.
    Timeout(ConnectionEnd),
}

/// The clock and the event queue. Events with the same time happen in the order scheduled.
#[derive(Debug, Default)]
pub struct Scheduler {
    now: Duration,
    /// How many events have been scheduled.
    sequence: u64,
    /// The future events, soonest first, each as its time in nanoseconds, its sequence number and the
    /// event.
    events: BinaryHeap<Reverse<(u64, u64, Event)>>,
}

impl Scheduler {
    pub fn starting_at(now: Duration) -> Self {
        Self { now, ..Self::default() }
    }

    /// True time: the simulator's own clock, which counts from the start of the run and which no fault
    /// affects.
    pub fn now(&self) -> Duration {
        self.now
    }

    /// Queues the event for `at`, or for now if that time has passed.
    pub fn schedule(&mut self, at: Duration, event: Event) {
        self.sequence += 1;
        self.events.push(Reverse((at.max(self.now).as_nanos() as u64, self.sequence, event)));
    }

    pub fn schedule_packet(&mut self, wait: Duration, packet: Packet) {
        self.schedule(self.now + wait, Event::Packet(packet));
    }

    /// Moves time on to the next event and returns it, or moves time to `limit` if that comes first.
    pub fn next_before(&mut self, limit: Duration) -> Option<Event> {
        let next_at = self.events.peek().map(|Reverse((at, ..))| Duration::from_nanos(*at));
        let Some(at) = next_at.filter(|&at| at < limit) else {
            self.now = limit;
            return None;
        };
        self.now = at;
        self.events.pop().map(|Reverse((.., event))| event)
    }
}
