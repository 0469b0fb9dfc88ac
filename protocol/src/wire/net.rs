//! The interface between a core (a state machine that does no I/O) and its network. The transport
//! crate is one implementation of the network, and the simulator is another.

use std::net::SocketAddr;

use bytes::Bytes;

use crate::access::Identity;
use crate::model::LinkId;
use crate::{Address, Priority, Transport};

/// The start of the reason for which a dial fails, if nothing at the address has answered.
pub const NO_ANSWER: &str = "no answer";

/// One of a link's streams. Each stream is reliable and ordered, and any may overtake another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stream {
    /// The samples of one priority.
    Samples(Priority),
    /// Raft messages, feeds and other bulk traffic between nodes.
    Replication,
    /// All other messages, which are small and urgent.
    Control,
}

impl Stream {
    /// The number of streams on a link.
    pub const COUNT: usize = 12;

    /// The stream's first byte, which is also its rank: a higher number is sent sooner.
    pub fn number(self) -> u8 {
        match self {
            Self::Samples(priority) => priority.level(),
            Self::Replication => 10,
            Self::Control => 11,
        }
    }

    /// The reverse of [`number`](Self::number). `None` if there is no such stream.
    pub fn from_number(number: u8) -> Option<Self> {
        match number {
            10 => Some(Self::Replication),
            11 => Some(Self::Control),
            level => Priority::try_from(level).ok().map(Self::Samples),
        }
    }
}

/// What a core asks of its network. The events named here are variants of [`NetEvent`].
#[derive(Debug)]
pub enum NetAction {
    /// Connects to an address. `Opened` or `Closed` follows.
    Dial {
        /// The `LinkId::Dialled` that the core has chosen for the link.
        link: LinkId,
        /// Where to connect to.
        address: Address,
    },
    /// Writes bytes to a stream. `Written` follows, and until then the stream gets no other write.
    Write {
        /// The link to write to.
        link: LinkId,
        /// The stream within that link.
        stream: Stream,
        /// The bytes in order, which may start or end within a frame.
        chunks: Vec<Bytes>,
    },
    /// Closes a link. No event follows.
    Close {
        /// The link to close.
        link: LinkId,
        /// Passed to the other end, if that can be reached.
        reason: String,
    },
}

/// What a network tells its core.
#[derive(Debug)]
pub enum NetEvent {
    /// A dialled or accepted link has finished its handshake.
    Opened {
        /// The id from `Dial`, or a new `LinkId::Accepted` if the network accepted the link.
        link: LinkId,
        /// Who the other end has proved to be.
        identity: Identity,
        /// The other end's address.
        address: SocketAddr,
        /// What carries the link.
        transport: Transport,
    },
    /// Bytes have arrived.
    Received {
        /// The link that the bytes came by.
        link: LinkId,
        /// The stream within that link.
        stream: Stream,
        /// The bytes in order, which may start or end within a frame.
        chunks: Vec<Bytes>,
    },
    /// The network has taken a write into its own bounded buffer, so the stream may be written
    /// again.
    Written {
        /// The link that was written to.
        link: LinkId,
        /// The stream within that link.
        stream: Stream,
    },
    /// The other end has closed the link, the link has failed, or a dial has.
    Closed {
        /// The link that is gone.
        link: LinkId,
        /// Why, in words for a log or a user.
        reason: String,
    },
}
