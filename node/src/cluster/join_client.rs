//! The state machine of a node that is not yet a member. It sends its join request to each address from
//! its join token (the cluster's invitation) in turn, until one responds. It does no I/O: the runtime and
//! the simulator drive it.

use std::time::Duration;

use tidings_auth::JoinToken;
use tidings_protocol::wire::{
    Hello, Identity, JoinApproval, JoinRequest, JoinResponse, LinkEvent, LinkId, Links, NetAction,
    NetEvent, Stream, ToBroker, decode,
};
use tidings_protocol::{Address, Limits, Moment, Now};

/// How long each address has to respond.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Why a node could not join a cluster.
#[derive(Debug, thiserror::Error)]
pub enum JoinError {
    /// A member refused the request, for this reason.
    #[error("the cluster refuses this node: {0}")]
    Refused(String),
    /// No address gave a response. The text lists each address with what went wrong there.
    #[error("no node of the token let this one join ({0})")]
    Unreachable(String),
}

/// Asks a running cluster to admit this node.
///
/// Call [`handle_net`](Self::handle_net), then [`advance`](Self::advance), then drain
/// [`poll_net`](Self::poll_net). Do so again by the [`deadline`](Self::deadline).
pub struct JoinClient {
    request: JoinRequest,
    token: JoinToken,
    addresses: Vec<Address>,
    /// What went wrong at each address that has been tried. Its length is the index of the next.
    failures: Vec<String>,
    links: Links,
    /// The link to the address that is being tried, and when that attempt times out.
    attempt: Option<(LinkId, Moment)>,
}

impl JoinClient {
    /// The token's members are tried in order.
    pub fn new(request: JoinRequest, token: JoinToken) -> Self {
        let links = Links::new(&Limits::default());
        Self {
            request,
            addresses: token.addresses(),
            token,
            failures: Vec::new(),
            links,
            attempt: None,
        }
    }

    /// Queues a network event for the next [`advance`](Self::advance).
    pub fn handle_net(&mut self, event: NetEvent) {
        self.links.handle(event);
    }

    /// The next dial, write or close for the network to perform.
    pub fn poll_net(&mut self) -> Option<NetAction> {
        self.links.poll_action()
    }

    /// The latest moment at which [`advance`](Self::advance) must next be called.
    pub fn deadline(&self) -> Moment {
        self.attempt.map_or(Moment(0), |(_, timeout_at)| timeout_at)
    }

    /// Handles the queued events and the timeout. Returns the outcome once there is one.
    pub fn advance(&mut self, now: Now) -> Option<Result<JoinApproval, JoinError>> {
        if let Some((link, timeout_at)) = self.attempt
            && now.moment >= timeout_at
        {
            self.links.close(link, "its coordinator did not answer");
        }
        while let Some(event) = self.links.poll_event() {
            match event {
                LinkEvent::Opened { link, identity, .. } => {
                    if !matches!(identity, Identity::Node(claim) if self.token.pins(claim.key)) {
                        self.links.close(link, "it is none of the nodes that the token names");
                        continue;
                    }
                    let mut request = self.request.clone();
                    request.candidate.wall = now.wall;
                    self.links.send(link, Stream::Control, ToBroker::Join(request.into()));
                }
                LinkEvent::Frame { link, frame } => match decode(&frame) {
                    Ok(JoinResponse::Admitted(approval)) => return Some(Ok(*approval)),
                    Ok(JoinResponse::Refused(reason)) => {
                        return Some(Err(JoinError::Refused(reason)));
                    }
                    Err(_) => self.links.close(link, "its answer is malformed"),
                },
                LinkEvent::Closed { reason, .. } => {
                    let address = &self.addresses[self.failures.len()];
                    let reason = reason.trim_start_matches(Hello::DENIED);
                    self.failures.push(format!("{address}: {reason}"));
                    self.attempt = None;
                }
                LinkEvent::Room { .. } => {}
            }
        }
        let Some(address) = self.addresses.get(self.failures.len()) else {
            return Some(Err(JoinError::Unreachable(self.failures.join("; "))));
        };
        if self.attempt.is_none() {
            self.attempt = Some((self.links.dial(address.clone()), now.moment + TIMEOUT));
        }
        None
    }
}
