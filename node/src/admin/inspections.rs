//! Owns the inspections in progress. An inspection puts an operator's request for metrics or clients
//! to every node, and gathers their reports into one response. [`Monitoring`](super::Monitoring)
//! calls it, and makes this node's own report.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tidings_broker::IoContext;
use tidings_protocol::access::Grant;
use tidings_protocol::health::merge_health;
use tidings_protocol::reports::node_overview;
use tidings_protocol::vitals::{ClientInfo, Overview};
use tidings_protocol::wire::{
    ControlResponse, Inspection, LinkId, NodeReport, Refusal, Stream, SubscriptionReport, ToClient,
};
use tidings_protocol::{ClusterId, Moment, NodeId, Timestamp};

use super::outages::outages;
use crate::base::{NodeConfig, Replicas, Requester};
use crate::mesh::PeerMessage;
use crate::node_io::NodeIo;

/// Further inspections are refused while this many that began on this node are open.
const MAX_OPEN: usize = 64;
/// How many of the latest events an overview, the response to a request for metrics, has.
const EVENTS_SHOWN: usize = 100;
/// How long an inspected client has to respond.
const CLIENT_TIMEOUT: Duration = Duration::from_millis(750);
/// How long a node has to report, which leaves it time to wait for a client.
const NODE_TIMEOUT: Duration = CLIENT_TIMEOUT.saturating_mul(2);

/// Identifies an inspection across the cluster.
#[derive(Clone, Copy)]
pub struct InspectionId {
    /// The node that the operator asked, which gathers the reports.
    pub origin: NodeId,
    pub number: u64,
}

/// An inspection that began on this node, and waits for reports.
struct OpenInspection {
    requester: Requester,
    /// Whether the operator asked for metrics, rather than for clients.
    is_overview: bool,
    awaited: BTreeSet<NodeId>,
    reports: BTreeMap<NodeId, NodeReport>,
    deadline: Moment,
}

/// A request to one of this node's clients to describe its subscriptions.
struct ClientQuery {
    inspection: InspectionId,
    link: LinkId,
    client: ClientInfo,
    grant: Box<Grant>,
    deadline: Moment,
}

/// The inspections that this node gathers reports for, and the clients that it waits for.
pub struct Inspections {
    cluster: ClusterId,
    /// Added to inspection numbers, so that a report from before a restart matches none.
    incarnation: u64,
    /// Counts both inspections and client queries.
    last_serial: u64,
    open: BTreeMap<u64, OpenInspection>,
    /// The questions that clients have yet to answer, by id. They are bounded by the inspections that
    /// each node may have open. The first has the earliest deadline.
    client_queries: BTreeMap<u64, ClientQuery>,
}

impl Inspections {
    pub fn new(config: &NodeConfig) -> Self {
        Self {
            cluster: config.cluster_identity.cluster,
            incarnation: config.incarnation,
            last_serial: 0,
            open: BTreeMap::new(),
            client_queries: BTreeMap::new(),
        }
    }

    /// Sends `inspection` to the peers that are up. The caller must then make this node's own report.
    pub fn begin(
        &mut self,
        requester: Requester,
        inspection: &Inspection,
        io: &mut NodeIo,
    ) -> Result<InspectionId, Refusal> {
        if self.open.len() >= MAX_OPEN {
            return Err(Refusal::Refused(format!("{MAX_OPEN} inspections are in progress")));
        }
        self.last_serial += 1;
        let number = self.last_serial.wrapping_add(self.incarnation);
        let mut awaited = BTreeSet::new();
        if *inspection != Inspection::OwnVitals {
            awaited.extend(io.mesh.liveness().trusted().map(|(peer, _)| peer));
        }
        for &peer in &awaited {
            let message = PeerMessage::Inspect(number, inspection.clone().into());
            io.send_to_node(peer, Stream::Control, message);
        }
        awaited.insert(io.me());
        let open = OpenInspection {
            requester,
            is_overview: matches!(inspection, Inspection::Vitals | Inspection::OwnVitals),
            awaited,
            reports: BTreeMap::new(),
            deadline: io.now() + NODE_TIMEOUT,
        };
        self.open.insert(number, open);
        Ok(InspectionId { origin: io.me(), number })
    }

    /// Asks the client on `link` to describe its subscriptions. This node's report is sent once the
    /// client has responded or timed out.
    pub fn ask_client(
        &mut self,
        inspection: InspectionId,
        link: LinkId,
        (client, grant): (ClientInfo, Box<Grant>),
        topic: String,
        io: &mut NodeIo,
    ) {
        self.last_serial += 1;
        let id = self.last_serial;
        let deadline = io.now() + CLIENT_TIMEOUT;
        self.client_queries.insert(id, ClientQuery { inspection, link, client, grant, deadline });
        io.send_client(link, Stream::Control, ToClient::ReportSubscriptions { id, topic });
    }

    /// Takes a client's response to the query `id`. A response on any other link is ignored.
    pub fn handle_client_response(
        &mut self,
        link: LinkId,
        id: u64,
        mut subscriptions: Vec<SubscriptionReport>,
        replicas: &Replicas,
        io: &mut NodeIo,
    ) {
        if self.client_queries.get(&id).is_some_and(|query| query.link == link)
            && let Some(query) = self.client_queries.remove(&id)
        {
            subscriptions.truncate(SubscriptionReport::MAX);
            let report = NodeReport::Client(query.client, Some(subscriptions), query.grant);
            self.send_report(query.inspection, report, replicas, io);
        }
    }

    /// Delivers this node's report to the inspection's origin, which may be this node.
    pub fn send_report(
        &mut self,
        InspectionId { origin, number }: InspectionId,
        report: NodeReport,
        replicas: &Replicas,
        io: &mut NodeIo,
    ) {
        if origin == io.me() {
            self.handle_report(origin, number, report, replicas, io);
        } else {
            // On the control stream, a long list would hold up heartbeats.
            let message = PeerMessage::InspectionReport(number, report.into());
            io.send_to_node(origin, Stream::Replication, message);
        }
    }

    /// Takes a node's report, and responds to the operator if that was the last one awaited.
    pub fn handle_report(
        &mut self,
        from: NodeId,
        number: u64,
        report: NodeReport,
        replicas: &Replicas,
        io: &mut NodeIo,
    ) {
        let Some(open) = self.open.get_mut(&number) else { return };
        open.awaited.remove(&from);
        open.reports.insert(from, report);
        if open.awaited.is_empty() {
            self.finish(number, replicas, io);
        }
    }

    /// Stops waiting for clients that have timed out, and for nodes that have timed out or are down.
    pub fn finish_overdue(&mut self, replicas: &Replicas, io: &mut NodeIo) {
        let now = io.now();
        while let Some(oldest) = self.client_queries.first_entry()
            && now >= oldest.get().deadline
        {
            let ClientQuery { inspection, client, grant, .. } = oldest.remove();
            self.send_report(inspection, NodeReport::Client(client, None, grant), replicas, io);
        }
        let is_overdue = |open: &OpenInspection| {
            now >= open.deadline || !open.awaited.iter().any(|&id| io.mesh.liveness().is_up(id))
        };
        let overdue = self.open.iter().filter(|(_, open)| is_overdue(open));
        for number in Vec::from_iter(overdue.map(|(&number, _)| number)) {
            self.finish(number, replicas, io);
        }
    }

    /// Responds to the operator with the reports that have come.
    fn finish(&mut self, number: u64, replicas: &Replicas, io: &mut NodeIo) {
        let Some(OpenInspection { requester, is_overview, reports, .. }) =
            self.open.remove(&number)
        else {
            return;
        };
        let response = if is_overview {
            ControlResponse::Overview(self.overview(reports, replicas, io).into())
        } else {
            let silent = io.map().members.iter().filter(|member| !reports.contains_key(&member.id));
            let silent_names = silent.map(|member| member.name.clone()).collect();
            ControlResponse::NodeReports(reports.into_values().collect(), silent_names)
        };
        io.respond(requester, Ok(response));
    }

    /// Combines the nodes' metrics with the latest events and outages.
    fn overview(
        &self,
        mut reports: BTreeMap<NodeId, NodeReport>,
        replicas: &Replicas,
        io: &NodeIo,
    ) -> Overview {
        let event_log = replicas.coordinator.event_log();
        let mut overview = Overview::default();
        overview.cluster = self.cluster.to_string();
        overview.reported_by = io.own_name();
        overview.time = io.time();
        for member in &io.map().members {
            let vitals = match reports.remove(&member.id) {
                Some(NodeReport::Vitals(vitals)) => Some(*vitals),
                _ => None,
            };
            overview.nodes.push(node_overview(member, vitals));
        }
        overview.events = event_log.since(Timestamp::START, EVENTS_SHOWN);
        let conditions_by_node = overview
            .nodes
            .iter()
            .map(|node| (&*node.name, node.vitals.as_ref().map(|vitals| &vitals.conditions[..])));
        overview.health = merge_health(&overview.reported_by, conditions_by_node);
        overview.outages = outages(event_log, io);
        overview
    }
}
