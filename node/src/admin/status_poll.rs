//! Owns the status polls in progress, which serve `cluster status` and `cluster health`.
//! [`Monitoring`](super::Monitoring) calls it.
//!
//! The node that the operator asked polls all the others. Before it reports, each node runs a read-index
//! in every group, to show that it holds what was committed, and scrubs its newest files, that is, reads
//! them back to find damage.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tidings_broker::IoContext;
use tidings_protocol::health::Condition;
use tidings_protocol::wire::{ControlResponse, Refusal, Stream};
use tidings_protocol::{ClusterIdentity, Moment, NodeId};

use super::cluster_status::summarize;
use crate::base::{NodeConfig, RaftGroup, ReadIndex, Replicas, Requester};
use crate::maintenance::Maintenance;
use crate::mesh::{PeerMessage, StatusReport};
use crate::node_io::NodeIo;

/// Further polls are refused while this many that began on this node are open.
const MAX_POLLS: usize = 64;

/// A report that this node owes, and that waits for its read-index and its scrub.
#[derive(Debug)]
struct PendingReport {
    /// The node that runs the poll, which may be this one.
    poller: NodeId,
    poll_id: u64,
    read_index: ReadIndex,
    /// The number of the maintenance task that looks for fresh damage.
    scrub_task: u64,
    deadline: Moment,
}

/// An operator's request, which waits for the nodes' reports.
#[derive(Debug)]
struct Poll {
    requester: Requester,
    awaited: BTreeSet<NodeId>,
    reports: BTreeMap<NodeId, StatusReport>,
    deadline: Moment,
}

/// The polls that this node runs, and the reports that it owes.
#[derive(Debug)]
pub struct StatusPolls {
    cluster_identity: ClusterIdentity,
    /// How long a node waits before it reports what it has. A poll waits twice as long.
    report_timeout: Duration,
    /// Poll ids start from a different point in each incarnation.
    last_id: u64,
    polls: BTreeMap<u64, Poll>,
    /// The reports that this node owes. They are bounded by the polls that each node may have open.
    pending_reports: Vec<PendingReport>,
}

impl StatusPolls {
    pub fn new(config: &NodeConfig) -> Self {
        Self {
            cluster_identity: config.cluster_identity.clone(),
            report_timeout: config.timing.election_timeout() / 2,
            last_id: config.incarnation >> 1,
            polls: BTreeMap::new(),
            pending_reports: Vec::new(),
        }
    }

    /// Asks every node that is up for a report, including this one.
    pub fn begin(
        &mut self,
        requester: Requester,
        replicas: &mut Replicas,
        maintenance: &mut Maintenance,
        io: &mut NodeIo,
    ) -> Result<(), Refusal> {
        if self.polls.len() >= MAX_POLLS {
            return Err(Refusal::Refused(format!("{MAX_POLLS} status polls are in progress")));
        }
        self.last_id += 1;
        let id = self.last_id;
        let mut awaited = BTreeSet::from_iter(io.mesh.liveness().trusted().map(|(peer, _)| peer));
        for &peer in &awaited {
            io.send_to_node(peer, Stream::Control, PeerMessage::StatusRequest { id });
        }
        awaited.insert(io.me());
        let deadline = io.now() + 2 * self.report_timeout;
        self.polls.insert(id, Poll { requester, awaited, reports: BTreeMap::new(), deadline });
        self.begin_own_report(io.me(), id, replicas, maintenance, io);
        Ok(())
    }

    /// Starts the read-index and the scrub that this node's report to `poller` waits for.
    pub fn begin_own_report(
        &mut self,
        poller: NodeId,
        poll_id: u64,
        replicas: &mut Replicas,
        maintenance: &mut Maintenance,
        io: &NodeIo,
    ) {
        let is_store = io.is_target_store();
        self.pending_reports.push(PendingReport {
            poller,
            poll_id,
            read_index: replicas.read_index(|group| is_store || group == RaftGroup::Coordinator),
            scrub_task: maintenance.request_scrub(),
            deadline: io.now() + self.report_timeout,
        });
    }

    pub fn handle_report(&mut self, from: NodeId, poll_id: u64, report: StatusReport) {
        if let Some(poll) = self.polls.get_mut(&poll_id) {
            poll.awaited.remove(&from);
            poll.reports.insert(from, report);
        }
    }

    /// Whether this node runs no poll and owes no report.
    pub fn is_idle(&self) -> bool {
        self.polls.is_empty() && self.pending_reports.is_empty()
    }

    pub fn deadline(&self) -> Moment {
        let of_reports = self.pending_reports.iter().map(|report| report.deadline);
        let of_polls = self.polls.values().map(|poll| poll.deadline);
        of_reports.chain(of_polls).fold(Moment::NEVER, Moment::min)
    }

    /// Sends each report, and then responds to each poll, that is complete or has timed out.
    pub fn advance(
        &mut self,
        client_count: u32,
        conditions: &[Condition],
        replicas: &mut Replicas,
        maintenance: &Maintenance,
        io: &mut NodeIo,
    ) {
        for pending in std::mem::take(&mut self.pending_reports) {
            let is_ready = replicas.has_reached(&pending.read_index)
                && maintenance.has_finished(pending.scrub_task);
            if !is_ready && io.now() < pending.deadline {
                self.pending_reports.push(pending);
                continue;
            }
            let report = own_report(&pending.read_index, client_count, conditions, replicas, io);
            if pending.poller == io.me() {
                self.handle_report(pending.poller, pending.poll_id, report);
            } else {
                let message =
                    PeerMessage::StatusReport { id: pending.poll_id, report: report.into() };
                io.send_to_node(pending.poller, Stream::Control, message);
            }
        }
        for (id, poll) in std::mem::take(&mut self.polls) {
            if poll.awaited.is_empty() || io.now() >= poll.deadline {
                let status = summarize(io.me(), &self.cluster_identity, io.map(), &poll.reports);
                io.respond(poll.requester, Ok(ControlResponse::Status(status)));
            } else {
                self.polls.insert(id, poll);
            }
        }
    }
}

/// This node's report. A group counts as caught up if it has reached `read_index`.
fn own_report(
    read_index: &ReadIndex,
    client_count: u32,
    conditions: &[Condition],
    replicas: &mut Replicas,
    io: &NodeIo,
) -> StatusReport {
    let caught_up = Vec::from_iter(replicas.reached_by_group(read_index));
    StatusReport {
        clients: client_count,
        subscriptions: replicas.broker.subscription_count() as u64,
        stored_bytes: replicas.stored_bytes(),
        suspects: io.mesh.liveness().suspects().collect(),
        suspicion_counts: io.mesh.liveness().suspicion_counts().collect(),
        links: io.mesh.transports().collect(),
        relayed_peers: io.mesh.relayed_peers().collect(),
        source: io.source_node(&replicas.broker),
        map_version: io.map().version,
        groups: replicas.iter_mut().map(|replica| replica.leader()).zip(caught_up).collect(),
        conditions: conditions.to_vec(),
    }
}
