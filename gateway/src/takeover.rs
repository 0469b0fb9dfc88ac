//! Orders the MQTT connections on this gateway that have the same user and client id.
//!
//! Only the earliest of them may open the MQTT session. So what one connection did is saved before the
//! next takes the session over.

use std::collections::BTreeMap;

use tidings_protocol::PublisherId;

use crate::SocketId;

/// A connection's place in the [`TakeoverQueue`].
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Claim {
    /// Stands for the user and the client id together.
    client: PublisherId,
    /// Rises with each claim that the gateway makes.
    number: u64,
}

/// The connections that hold or wait for each MQTT session, oldest first. Each has at most one claim.
#[derive(Default)]
pub struct TakeoverQueue {
    claims: BTreeMap<Claim, SocketId>,
    last_number: u64,
}

impl TakeoverQueue {
    /// Puts a connection behind its client's earlier connections.
    pub fn push(&mut self, client: PublisherId, socket: SocketId) -> Claim {
        self.last_number += 1;
        let claim = Claim { client, number: self.last_number };
        self.claims.insert(claim, socket);
        claim
    }

    /// The same client's connections that came before `claim`.
    pub fn ahead_of(&self, claim: Claim) -> impl Iterator<Item = SocketId> {
        self.claims.range(Claim { number: 0, ..claim }..claim).map(|(_, &socket)| socket)
    }

    /// Whether the client has no earlier connection left, so that this one may open the MQTT session.
    pub fn may_open_session(&self, claim: Claim) -> bool {
        self.ahead_of(claim).next().is_none()
    }

    /// Removes a claim, and returns the connection of the same client that is now first.
    pub fn remove(&mut self, claim: Claim) -> Option<SocketId> {
        let removed = self.claims.remove(&claim);
        debug_assert!(removed.is_some(), "a claim is removed once");
        self.ahead_of(Claim { number: u64::MAX, ..claim }).next()
    }
}
