//! The native protocol: frames on the streams of a link, and the messages of a client's session.

mod frame;
mod links;
mod net;
mod question;
mod session;

pub use frame::{Deframer, FrameError, Message, Outgoing, decode};
pub use links::{LinkEvent, Links};
pub use net::{Identity, LinkId, NetAction, NetEvent, Stream};
pub use question::{Answer, NameClaim, Question, QuestionId};
pub use session::{
    GapReason, Notice, Outcome, Publish, Refusal, SkipReason, Standing, Start, Subscribe, ToBroker,
    ToClient, Until, Welcome, parse_interest,
};

/// The protocol version. Both ends agree on it in the TLS handshake, before any frame.
pub const VERSION: u8 = 1;
