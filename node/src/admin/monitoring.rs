//! [`Monitoring`] serves the requests that look at every node: status polls, which ask for its health,
//! and inspections, which ask for its metrics or clients. It gathers this node's own figures for them,
//! and routes peers' reports to the request that waits. The node and the request router call it.

use std::sync::Arc;

use tidings_broker::lane::Page;
use tidings_broker::{Broker, IoContext};
use tidings_protocol::vitals::Vitals;
use tidings_protocol::wire::{Inspection, LinkId, NodeReport, Refusal, SubscriptionReport};
use tidings_protocol::{Moment, NodeId, Timestamp};

use super::conditions::conditions;
use super::consumer_lag::ConsumerLag;
use super::inspections::{InspectionId, Inspections};
use super::metrics::collect_metrics;
use super::status_poll::StatusPolls;
use crate::base::{NodeConfig, Replicas, Requester};
use crate::clients::Clients;
use crate::maintenance::Maintenance;
use crate::mesh::StatusReport;
use crate::node_io::NodeIo;

/// The most clients that one node lists for an inspection. The rest are only counted.
const MAX_LISTED_CLIENTS: usize = 5000;

/// A node's part in cluster-wide status, metrics and client listings.
pub struct Monitoring {
    config: Arc<NodeConfig>,
    status_polls: StatusPolls,
    inspections: Inspections,
    consumer_lag: ConsumerLag,
    /// When the first of the node's certificates expires. The simulator has no certificates.
    certificates_expire: Option<Timestamp>,
}

impl Monitoring {
    pub fn new(config: Arc<NodeConfig>) -> Self {
        Self {
            status_polls: StatusPolls::new(&config),
            inspections: Inspections::new(&config),
            consumer_lag: ConsumerLag::default(),
            certificates_expire: None,
            config,
        }
    }

    pub fn set_certificate_expiry(&mut self, expires: Timestamp) {
        self.certificates_expire = Some(expires);
    }

    pub fn deadline(&self) -> Moment {
        self.status_polls.deadline()
    }

    /// Asks every node that is up for its status. `requester` gets the summary once all have reported, or
    /// on a timeout.
    pub fn begin_status_poll(
        &mut self,
        requester: Requester,
        replicas: &mut Replicas,
        maintenance: &mut Maintenance,
        io: &mut NodeIo,
    ) -> Result<(), Refusal> {
        self.status_polls.begin(requester, replicas, maintenance, io)
    }

    /// Begins this node's report for the status poll `id` of the node `from`.
    pub fn handle_status_request(
        &mut self,
        from: NodeId,
        id: u64,
        replicas: &mut Replicas,
        maintenance: &mut Maintenance,
        io: &NodeIo,
    ) {
        self.status_polls.begin_own_report(from, id, replicas, maintenance, io);
    }

    pub fn handle_status_report(&mut self, from: NodeId, id: u64, report: StatusReport) {
        self.status_polls.handle_report(from, id, report);
    }

    /// Sends the status reports and responses that are ready. Called in every turn.
    pub fn advance(
        &mut self,
        replicas: &mut Replicas,
        maintenance: &Maintenance,
        clients: &Clients,
        io: &mut NodeIo,
    ) {
        if !self.status_polls.is_idle() {
            let conditions = conditions(replicas, maintenance, io);
            self.status_polls.advance(clients.count(), &conditions, replicas, maintenance, io);
        }
    }

    /// Puts an operator's inspection to every node that is up, including this one.
    pub fn begin_inspection(
        &mut self,
        requester: Requester,
        inspection: Inspection,
        replicas: &mut Replicas,
        maintenance: &Maintenance,
        clients: &Clients,
        io: &mut NodeIo,
    ) -> Result<(), Refusal> {
        let id = self.inspections.begin(requester, &inspection, io)?;
        self.inspect_self(id, inspection, replicas, maintenance, clients, io);
        Ok(())
    }

    /// Makes this node's report for an inspection, and sends it to the node that asked. A report on one
    /// client is sent later, once that client has described its subscriptions.
    pub fn inspect_self(
        &mut self,
        id: InspectionId,
        inspection: Inspection,
        replicas: &mut Replicas,
        maintenance: &Maintenance,
        clients: &Clients,
        io: &mut NodeIo,
    ) {
        let report = match inspection {
            Inspection::Vitals | Inspection::OwnVitals => {
                NodeReport::Vitals(self.metrics(replicas, maintenance, clients, io).into())
            }
            Inspection::Clients { user } => {
                list_clients(user.as_deref(), clients, &replicas.broker, io)
            }
            Inspection::Client { id: client_id, topic } => {
                let newest = clients
                    .active()
                    .filter(|(_, client)| client.client_id.as_deref() == Some(&client_id))
                    .max_by_key(|(_, client)| client.since);
                if let Some((link, client)) = newest {
                    let info = clients.describe((link, client), &replicas.broker, io);
                    let grant = Box::new(client.grant.as_ref().clone());
                    self.inspections.ask_client(id, link, (info, grant), topic, io);
                    return;
                }
                NodeReport::Nothing
            }
        };
        self.inspections.send_report(id, report, replicas, io);
    }

    fn metrics(
        &mut self,
        replicas: &mut Replicas,
        maintenance: &Maintenance,
        clients: &Clients,
        io: &NodeIo,
    ) -> Vitals {
        let lags = self.consumer_lag.report(&replicas.broker, io);
        let mut vitals = collect_metrics(&self.config, &lags, replicas, maintenance, clients, io);
        vitals.certificate_remaining_seconds =
            self.certificates_expire.map(|expires| (expires - io.time()).as_secs());
        vitals
    }

    /// Takes a peer's report for this node's inspection `number`.
    pub fn handle_inspection_report(
        &mut self,
        from: NodeId,
        number: u64,
        report: NodeReport,
        replicas: &Replicas,
        io: &mut NodeIo,
    ) {
        self.inspections.handle_report(from, number, report, replicas, io);
    }

    /// Takes a client's description of its subscriptions, in answer to this node's question number
    /// `query`.
    pub fn handle_subscription_reports(
        &mut self,
        link: LinkId,
        query: u64,
        reports: Vec<SubscriptionReport>,
        replicas: &Replicas,
        io: &mut NodeIo,
    ) {
        self.inspections.handle_client_response(link, query, reports, replicas, io);
    }

    /// Takes a page of history, if it was read to measure a consumer's lag.
    pub fn handle_page(
        &mut self,
        token: u64,
        page: &Result<Page, String>,
        broker: &Broker,
        io: &NodeIo,
    ) {
        self.consumer_lag.handle_page(token, page, broker, io);
    }

    /// Ends overdue inspections, and takes the next measurements. Called at each heartbeat.
    pub fn review(&mut self, replicas: &mut Replicas, io: &mut NodeIo) {
        self.inspections.finish_overdue(replicas, io);
        io.meters.update_rates(&replicas.broker.counters, io.clock.now());
        self.consumer_lag.scan_next(&mut replicas.broker, io);
    }
}

/// Lists the clients that use this broker, either all of them or those of one `user`.
fn list_clients(user: Option<&str>, clients: &Clients, broker: &Broker, io: &NodeIo) -> NodeReport {
    let mut matching =
        clients.active().filter(|(_, client)| user.is_none_or(|user| user == client.grant.user));
    let listed = matching.by_ref().take(MAX_LISTED_CLIENTS);
    let listed = listed.map(|client| clients.describe(client, broker, io)).collect();
    NodeReport::Clients(listed, matching.count() as u32)
}
