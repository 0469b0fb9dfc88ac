//! Carries out a request that need wait no longer. It owns the backups and traces (reads of history for
//! `tidings explain`) that such requests start, since those go on to read history over many turns.

use tidings_broker::lane::Page;
use tidings_broker::{Broker, IoContext};
use tidings_protocol::wire::{BackupPart, ControlRequest, ControlResponse, LinkId, Refusal};
use tidings_protocol::{ClusterIdentity, Moment, NodeId};

use super::request::DeferredRequest;
use crate::admin::{Backups, Tracer, lane_queries, settings_queries};
use crate::auth::Credentials;
use crate::base::{Replicas, Requester};
use crate::node_io::NodeIo;

/// Serves each [`DeferredRequest`] from what this node knows at that moment.
pub struct Executor {
    cluster_identity: ClusterIdentity,
    backups: Backups,
    tracer: Tracer,
}

impl Executor {
    pub fn new(cluster_identity: ClusterIdentity) -> Self {
        Self { cluster_identity, backups: Backups::default(), tracer: Tracer::default() }
    }

    /// Passes `request` to the broker, responds to it, or starts the work that will respond.
    pub fn execute(
        &mut self,
        link: LinkId,
        mut request: DeferredRequest,
        credentials: &Credentials,
        replicas: &mut Replicas,
        io: &mut NodeIo,
    ) {
        if let Err(refusal) = request.resolve_channel(replicas.coordinator.settings()) {
            request.refuse(link, refusal, io);
            return;
        }
        match request {
            DeferredRequest::Subscribe(request) => {
                replicas.broker.handle_subscribe(link, *request, &credentials.grant(link), io)
            }
            DeferredRequest::Group(request) => {
                replicas.broker.handle_group_request(link, *request, credentials.grant(link), io)
            }
            DeferredRequest::ReadSettings(id, request) => {
                settings_queries::respond((link, id), request, &replicas.coordinator, io)
            }
            DeferredRequest::ReadLanes(id, request) => {
                self.read_lanes((link, id), request, &mut replicas.broker, io)
            }
            DeferredRequest::EndMqttSession { id, client_id, holder: None } => {
                let refusal = Refusal::Invalid(format!("there is no MQTT session {client_id:?}"));
                io.respond((link, id), Err(refusal));
            }
            DeferredRequest::EndMqttSession { id, .. } | DeferredRequest::Purge { id, .. } => {
                io.respond((link, id), Ok(ControlResponse::Done))
            }
            DeferredRequest::BeginBackup(id, time) => {
                let first_part = self.backups.begin(
                    link,
                    time,
                    (&self.cluster_identity, io.map()),
                    replicas,
                    io.now(),
                );
                io.respond((link, id), first_part);
            }
        }
    }

    /// Serves a control request from the lanes' state. A trace responds later, once its history has been
    /// read.
    fn read_lanes(
        &mut self,
        requester: Requester,
        request: ControlRequest,
        broker: &mut Broker,
        io: &mut NodeIo,
    ) {
        let response = match request {
            ControlRequest::Groups { from } => lane_queries::consumer_groups_page(from, broker),
            ControlRequest::Publishers { from } => lane_queries::publishers_page(from, broker),
            ControlRequest::MqttSessions { from } => lane_queries::mqtt_sessions_page(from, broker),
            ControlRequest::MqttSession { client } => {
                lane_queries::mqtt_session_progress(&client, broker)
            }
            ControlRequest::GroupSample { name, stamp, flow } => {
                lane_queries::group_sample_state(&name, stamp, flow, broker)
            }
            ControlRequest::Now => lane_queries::latest_time(io.time(), broker),
            ControlRequest::Trace(trace) => {
                if let Err(refusal) = self.tracer.begin(requester, trace, broker, io) {
                    io.respond(requester, Err(refusal));
                }
                return;
            }
            _ => unreachable!("the router defers no other request as a read of the lanes"),
        };
        io.respond(requester, Ok(response));
    }

    /// Starts to read the next part of a backup. The response follows once the part has been read.
    pub fn continue_backup(
        &mut self,
        requester: Requester,
        part: BackupPart,
        broker: &mut Broker,
        io: &mut NodeIo,
    ) -> Result<(), Refusal> {
        self.backups.read_next_part(requester, part, broker, io)
    }

    /// Takes the result of the history scan that `token` identifies, if a backup or a trace started that
    /// scan.
    pub fn handle_page(&mut self, token: u64, page: &Result<Page, String>, io: &mut NodeIo) {
        self.backups.handle_page(token, page, io);
        self.tracer.handle_page(token, page, io);
    }

    pub fn handle_lost_client(&mut self, link: LinkId) {
        self.backups.handle_lost_client(link);
    }

    /// Ends the backups that clients were taking through the broker `peer`.
    pub fn handle_lost_peer(&mut self, peer: NodeId) {
        self.backups.handle_lost_peer(peer);
    }

    /// Forgets the backups that have finished or whose clients are silent, sooner if `is_short_of_room`.
    pub fn expire_backups(&mut self, is_short_of_room: bool, now: Moment) {
        self.backups.expire(is_short_of_room, now);
    }

    pub fn is_backup_open(&self) -> bool {
        !self.backups.is_empty()
    }
}
