//! Owns the requests of new nodes that ask this node to let them join. It checks each request's token,
//! proposes the admission to the coordinator, and sends the response. The node calls it.

use std::collections::VecDeque;
use std::time::Duration;

use tidings_broker::IoContext;
use tidings_coordinator::ConfigRequest;
use tidings_protocol::reports::cluster_event;
use tidings_protocol::vitals::EventKind;
use tidings_protocol::wire::{
    ClusterChange, JoinApproval, JoinRequest, JoinResponse, LinkId, RequestId, Stream,
    invitation_digest,
};
use tidings_protocol::{CurrentAuthority, Moment};

use crate::base::{NodeConfig, ReadIndex, Replicas};
use crate::node_io::NodeIo;

/// Anyone may connect, so the oldest link is closed to keep the requests to this many.
const MAX_PENDING: usize = 32;
/// How long a joining node's link may stay open.
const TIMEOUT: Duration = Duration::from_secs(30);

struct PendingJoin {
    link: LinkId,
    deadline: Moment,
    request: JoinRequest,
    /// The request's token may be newer than this node's coordinator replica, so the request waits
    /// for this read-index. `None` once the request has been proposed or refused.
    read_index: Option<ReadIndex>,
}

/// The join requests whose links are still open, oldest first.
#[derive(Default)]
pub struct JoinRequests(VecDeque<PendingJoin>);

impl JoinRequests {
    /// Queues a request, and starts to catch up with the coordinator's log so that the token can be
    /// checked. Drops the oldest request if there are too many.
    pub fn insert(
        &mut self,
        link: LinkId,
        request: JoinRequest,
        replicas: &mut Replicas,
        io: &mut NodeIo,
    ) {
        let read_index = Some(replicas.coordinator_read_index());
        self.0.push_back(PendingJoin { link, deadline: io.now() + TIMEOUT, request, read_index });
        if self.0.len() > MAX_PENDING
            && let Some(oldest) = self.0.pop_front()
        {
            io.links.close(oldest.link, "too many nodes are asking to join");
        }
    }

    /// Whether `link` is that of a node that is asking to join.
    pub fn owns(&self, link: LinkId) -> bool {
        self.0.iter().any(|pending| pending.link == link)
    }

    pub fn handle_closed(&mut self, link: LinkId) {
        self.0.retain(|pending| pending.link != link);
    }

    /// Closes the links that have timed out, and proposes each request whose read-index has passed.
    /// There is no deadline for this, since heartbeats give the node turns often enough.
    pub fn advance(&mut self, replicas: &mut Replicas, io: &mut NodeIo) {
        for pending in &mut self.0 {
            if io.now() >= pending.deadline {
                io.links.close(pending.link, "the coordinator has no leader");
            }
            if let Some(read_index) = &pending.read_index
                && replicas.has_reached(read_index)
                && io.knows_time()
                && let Some(proposed) = pending.propose(replicas, io)
            {
                pending.read_index = None;
                if let Err(reason) = proposed {
                    refuse(pending.link, reason, io);
                }
            }
        }
    }

    /// Sends the new node on `link` the coordinator's decision on its request.
    pub fn handle_decision(
        &self,
        link: LinkId,
        decision: Result<(), String>,
        config: &NodeConfig,
        replicas: &Replicas,
        io: &mut NodeIo,
    ) {
        match decision {
            Ok(()) => {
                let approval = self.approval(link, config, replicas);
                let approval = approval.expect("the coordinator has admitted the node");
                io.links.send(link, Stream::Control, JoinResponse::Admitted(approval.into()));
            }
            Err(reason) => refuse(link, reason, io),
        }
    }

    /// What the admitted node on `link` needs in order to start: its id, the map and an endorsement of its key.
    fn approval(
        &self,
        link: LinkId,
        config: &NodeConfig,
        replicas: &Replicas,
    ) -> Option<JoinApproval> {
        let request = &self.0.iter().find(|pending| pending.link == link)?.request;
        let registry = replicas.coordinator.registry()?;
        let id = registry.member_admitted_with(invitation_digest(request.secret))?.id;
        let cluster = config.cluster_identity.cluster;
        let is_from_format_1 = registry.map.authorities.current == CurrentAuthority::Format1;
        Some(JoinApproval {
            id,
            cluster_identity: config.cluster_identity.clone(),
            map: registry.map.clone(),
            endorsements: config
                .key
                .endorse(cluster, config.me, (id, request.candidate.key?))
                .into(),
            format_1_authority: config.format_1_authority.clone().filter(|_| is_from_format_1),
        })
    }
}

impl PendingJoin {
    /// Proposes the admission to the coordinator, or gives the reason to refuse it. Returns `None`
    /// if this node's coordinator replica does not have the members yet.
    fn propose(&self, replicas: &mut Replicas, io: &NodeIo) -> Option<Result<(), String>> {
        // The change is tried on a copy first, so that a wrong token writes nothing to the log.
        let mut trial = replicas.coordinator.registry()?.clone();
        let JoinRequest { secret, candidate } = &self.request;
        if candidate.key.is_none() {
            return Some(Err("the node has no key".into()));
        }
        let invitation = invitation_digest(*secret);
        let change = ClusterChange::Admit { invitation, candidate: candidate.clone() };
        let time = io.clock.median_wall();
        if let Err(reason) = trial.apply(&change, time) {
            return Some(Err(reason));
        }
        let admitted = trial.member_admitted_with(invitation);
        let name = admitted.map(|member| member.name.clone()).unwrap_or_default();
        let message = format!("{name} has joined, at {}", candidate.address);
        let event = cluster_event(time, EventKind::Action, name, message);
        let proposal = ConfigRequest::Cluster(change, time);
        Some(replicas.coordinator.configure(self.link, RequestId(0), proposal, Some(event)))
    }
}

fn refuse(link: LinkId, reason: String, io: &mut NodeIo) {
    tracing::warn!("a node was not allowed to join: {}", reason.escape_debug());
    io.links.send(link, Stream::Control, JoinResponse::Refused(reason));
}
