//! [`RequestRouter`] checks each request of a signed-in client against the client's rights, and passes
//! it to the part that serves it. The node calls it for native clients, for the gateway's clients, and
//! for the clients whose requests other brokers proxy here.

use std::sync::Arc;
use std::time::Duration;

use tidings_broker::{CheckedWrites, IoContext, ListenerQuery, Source};
use tidings_coordinator::ConfigRequest;
use tidings_protocol::access::{ADMINISTRATOR, Grant, Role, UserChange};
use tidings_protocol::keyed::{authorize_write, decode_batch};
use tidings_protocol::topic::Pattern;
use tidings_protocol::wire::{
    BackupPart, ControlRequest, ControlResponse, GroupOperation, GroupRequest, LinkId, Publish,
    Refusal, Stream, Subscribe, ToBroker, ToClient,
};
use tidings_protocol::{Limits, Moment, NodeId, Setting};

use super::deferred::DeferredRequests;
use super::executor::Executor;
use super::proxy::ProxiedRequests;
use super::request::{DeferredRequest, lanes_have_moved};
use crate::admin::{EventRecorder, Monitoring, changes};
use crate::auth::{PublishDecision, check_permission};
use crate::base::{NodeConfig, Replicas, Requester};
use crate::clients::Clients;
use crate::maintenance::Maintenance;
use crate::mesh::PeerMessage;
use crate::node_io::NodeIo;

/// The parts of the node that requests are routed to, lent to the router for one call.
pub struct RequestContext<'a> {
    pub replicas: &'a mut Replicas,
    pub clients: &'a mut Clients,
    pub monitoring: &'a mut Monitoring,
    pub events: &'a mut EventRecorder,
    pub maintenance: &'a mut Maintenance,
    pub io: &'a mut NodeIo,
}

/// Routes requests, and holds those that cannot be served yet.
pub struct RequestRouter {
    limits: Limits,
    deferred: DeferredRequests,
    executor: Executor,
    proxied: ProxiedRequests,
}

impl RequestRouter {
    pub fn new(config: &NodeConfig) -> Self {
        Self {
            limits: config.limits,
            deferred: DeferredRequests::new(),
            executor: Executor::new(config.cluster_identity.clone()),
            proxied: ProxiedRequests::default(),
        }
    }

    /// Routes one message of a native client or of the gateway. An error is a protocol violation.
    pub fn handle_request(
        &mut self,
        link: LinkId,
        request: ToBroker,
        cx: &mut RequestContext<'_>,
    ) -> Result<(), &'static str> {
        match request {
            ToBroker::Publish(publish) => handle_publish(link, publish, cx)?,
            ToBroker::Write(publish) => handle_writes(link, publish, &self.limits, cx)?,
            ToBroker::Read { id, query } => {
                cx.replicas.broker.handle_read((link, id), query, &cx.clients.grant(link), cx.io)
            }
            ToBroker::Subscribe(request) => {
                // This node resolves a channel only in the first scope. Elsewhere a client could pair a
                // channel that it may read with patterns of its own choice.
                if request.extra_scopes.iter().any(|scope| scope.channel.is_some()) {
                    return Err("only a first scope names a channel");
                }
                self.submit(link, DeferredRequest::Subscribe(Box::new(request)), cx);
            }
            ToBroker::GroupRequest(request) => self.handle_group_request(link, request, cx),
            ToBroker::Credit { id, priority, bytes } => {
                self.deferred.handle_credit(link, id, priority, bytes);
                cx.replicas.broker.handle_credit(link, id, priority, bytes);
            }
            ToBroker::AwaitTime { id, time } => {
                cx.replicas.broker.handle_await_time(link, id, time, cx.io)
            }
            ToBroker::Unsubscribe { id } => {
                self.deferred.cancel(link, id);
                cx.replicas.broker.handle_unsubscribe(link, id);
            }
            ToBroker::Request { id, request } => {
                self.handle_control_request((link, id), request, cx.clients.grant(link), cx)
            }
            ToBroker::SubscriptionReports { id, reports } => {
                cx.monitoring.handle_subscription_reports(link, id, reports, cx.replicas, cx.io)
            }
            ToBroker::Retract { id } => cx.replicas.broker.handle_retract(link, id, cx.io),
            _ => return Err("it sent a message out of turn"),
        }
        Ok(())
    }

    /// Subscribes on behalf of an MQTT session. The gateway has already resolved the session's channels
    /// and counted its subscriptions against the user's quota, so neither is done again.
    pub fn handle_mqtt_subscribe(
        &self,
        link: LinkId,
        request: Subscribe,
        cx: &mut RequestContext<'_>,
    ) {
        let mut grant = cx.clients.grant(link);
        if grant.quotas.subscriptions.is_some() {
            Arc::make_mut(&mut grant).quotas.subscriptions = None;
        }
        cx.replicas.broker.handle_subscribe(link, request, &grant, cx.io);
    }

    /// Routes a request to a durable subscription or group. A step's outputs and keys count toward
    /// its user's publish rate, and a seek, a redrive or a deletion is for administrators only.
    fn handle_group_request(
        &mut self,
        link: LinkId,
        request: Box<GroupRequest>,
        cx: &mut RequestContext<'_>,
    ) {
        let admin_action = match &request.operation {
            GroupOperation::Step(step) => {
                let records = step.count() + u64::from(step.keys.count());
                let samples = records.try_into().unwrap_or(u32::MAX);
                if !cx.clients.try_spend_rate(link, samples, cx.io.now()) {
                    // The client sends the step again, so dropping it makes it wait for the rate.
                    return;
                }
                None
            }
            GroupOperation::Seek { .. } => Some("move the cursor of"),
            GroupOperation::Delete { .. } => Some("delete"),
            GroupOperation::Redrive { .. } => Some("redrive the dead letters of"),
            _ => None,
        };
        if let Some(action) = admin_action {
            let grant = cx.clients.grant(link);
            if let Err(refusal) = grant.require(Role::Administrator) {
                DeferredRequest::Group(request).refuse(link, refusal, cx.io);
                return;
            }
            if cx.clients.note_group_admin_caller(link, request.caller) {
                let message = format!("asked to {action} the subscription {:?}", request.name);
                cx.events.record_action(&grant.user, message, cx.io);
            }
        }
        self.submit(link, DeferredRequest::Group(request), cx);
    }

    /// Carries out a subscribe or a group request at once, unless it might fare better with newer
    /// settings. Either way it replaces any waiting request about the same subscription.
    fn submit(&mut self, link: LinkId, mut request: DeferredRequest, cx: &mut RequestContext<'_>) {
        if let Some(id) = request.subscription() {
            self.deferred.cancel(link, id);
        }
        if request
            .may_need_newer_settings(cx.replicas.coordinator.settings(), &cx.clients.grant(link))
        {
            self.defer(link, request, cx);
        } else {
            self.executor.execute(link, request, cx.clients.credentials(), cx.replicas, cx.io);
        }
    }

    /// Queues `request` until this node has caught up. Returns false if the queue was full, in which case
    /// the client has been sent a refusal.
    fn defer(
        &mut self,
        link: LinkId,
        request: DeferredRequest,
        cx: &mut RequestContext<'_>,
    ) -> bool {
        self.deferred.push(link, request, cx.replicas, cx.io)
    }

    /// Checks and routes a control request. The requester gets a response now or later.
    pub fn handle_control_request(
        &mut self,
        requester: Requester,
        request: ControlRequest,
        grant: Arc<Grant>,
        cx: &mut RequestContext<'_>,
    ) {
        let (link, _) = requester;
        let routed = if let Err(refusal) = check_permission(link, &request, &grant) {
            Err(refusal)
        } else if !needs_every_lane(&request) || cx.replicas.broker.source() == Source::Own {
            self.serve_here(requester, request, &grant.user, cx)
        } else if matches!(link, LinkId::Proxied { .. }) {
            // A request is never proxied twice.
            Err(lanes_have_moved())
        } else {
            self.proxied.insert(requester, request, grant)
        };
        if let Err(refusal) = routed {
            cx.io.respond(requester, Err(refusal));
        }
    }

    /// Starts to serve a permitted control request on this node. The caller sends any refusal.
    fn serve_here(
        &mut self,
        requester: Requester,
        request: ControlRequest,
        user: &str,
        cx: &mut RequestContext<'_>,
    ) -> Result<(), Refusal> {
        let (link, id) = requester;
        let RequestContext { replicas, clients, monitoring, events, maintenance, io } = cx;
        let deferred = match request {
            ControlRequest::Advertise(advert) => {
                return replicas.broker.handle_listener_query(
                    requester,
                    ListenerQuery::Advert(advert),
                    *io,
                );
            }
            ControlRequest::Probe { topic } => {
                return replicas.broker.handle_listener_query(
                    requester,
                    ListenerQuery::Probe(topic),
                    *io,
                );
            }
            ControlRequest::Claim(claim) => {
                return replicas.broker.handle_claim(requester, claim, user, *io);
            }
            ControlRequest::Status => {
                return monitoring.begin_status_poll(requester, replicas, maintenance, io);
            }
            ControlRequest::Inspect(what) => {
                return monitoring.begin_inspection(
                    requester,
                    what,
                    replicas,
                    maintenance,
                    clients,
                    io,
                );
            }
            ControlRequest::ChangeCluster(change) => {
                let proposed = changes::change_cluster(requester, change, user, replicas, io);
                return proposed.map_err(Refusal::Refused);
            }
            ControlRequest::Configure(setting) => {
                return self.configure(requester, setting, user, cx);
            }
            ControlRequest::Backup(part @ BackupPart::Next { .. }) => {
                return self.executor.continue_backup(requester, part, &mut replicas.broker, io);
            }
            ControlRequest::Backup(BackupPart::Begin) => {
                events.record_action(user, "began a backup", io);
                DeferredRequest::BeginBackup(id, io.time())
            }
            ControlRequest::EndMqttSession { client: client_id } => {
                let message = format!("asked to delete the MQTT session {client_id:?}");
                events.record_action(user, message, io);
                DeferredRequest::EndMqttSession { id, client_id, holder: None }
            }
            ControlRequest::Issue { user: ref subject, valid_for, ref public_key, .. } => {
                record_issue(user, subject, valid_for, public_key.is_some(), cx);
                // A user's request for its own credential needs no more than its sign-in, and matters
                // most when the majority is lost. So it does not wait for a read-index.
                if subject == user {
                    let request = DeferredRequest::ReadSettings(id, request);
                    self.executor.execute(
                        link,
                        request,
                        cx.clients.credentials(),
                        cx.replicas,
                        cx.io,
                    );
                    return Ok(());
                }
                DeferredRequest::ReadSettings(id, request)
            }
            ControlRequest::Unknown(_) => unreachable!("nobody is permitted an unknown request"),
            ControlRequest::Settings
            | ControlRequest::Users { .. }
            | ControlRequest::Invitations
            | ControlRequest::Authorities
            | ControlRequest::Grant { .. }
            | ControlRequest::Events { .. } => DeferredRequest::ReadSettings(id, request),
            ControlRequest::Groups { .. }
            | ControlRequest::Publishers { .. }
            | ControlRequest::Now
            | ControlRequest::MqttSessions { .. }
            | ControlRequest::MqttSession { .. }
            | ControlRequest::GroupSample { .. }
            | ControlRequest::Trace(_) => DeferredRequest::ReadLanes(id, request),
        };
        self.defer(link, deferred, cx);
        Ok(())
    }

    /// Proposes a change of the settings. A purge is also deferred, since its response must wait for
    /// every lane to carry it out.
    fn configure(
        &mut self,
        requester: Requester,
        mut setting: Setting,
        user: &str,
        cx: &mut RequestContext<'_>,
    ) -> Result<(), Refusal> {
        cx.io.map().require_feature_level(setting.feature_level()).map_err(Refusal::Refused)?;

        setting.validate(&self.limits)?;
        if let Setting::User(_, UserChange::Revoke(time)) = &mut setting {
            *time = cx.io.clock.median_wall();
        }
        if let Setting::Purge(ref pattern, through) = setting {
            changes::prepare_purge(through, cx.replicas, cx.io)?;
            let pattern = Pattern::parse(pattern, &self.limits).expect("the setting was validated");
            let (link, id) = requester;
            let purge = DeferredRequest::Purge { id, pattern, through, is_committed: false };
            if !self.defer(link, purge, cx) {
                // The queue has sent the refusal.
                return Ok(());
            }
        }
        let change = ConfigRequest::Setting(setting);
        if let Err(reason) = changes::propose(requester, change, user, cx.replicas, cx.io) {
            self.deferred.handle_decision(requester, Err(Refusal::Refused(reason)), cx.io);
        }
        Ok(())
    }

    /// Takes the coordinator's decision on a change that a client asked for.
    pub fn handle_decision(
        &mut self,
        requester: Requester,
        decision: Result<(), Refusal>,
        io: &mut NodeIo,
    ) {
        self.deferred.handle_decision(requester, decision, io);
    }

    /// Sends the unsent proxied requests to the store from which this broker's feed comes. If this node
    /// has meanwhile become a store, it serves them itself.
    pub fn forward_proxied(&mut self, cx: &mut RequestContext<'_>) {
        let me = cx.io.me();
        let Some(source) = cx.io.source_node(&cx.replicas.broker) else { return };
        // The feed may come from a broker that is not a store. Its heartbeat then names the store that
        // feeds it, whereas a store's heartbeat names the store itself.
        let store = if source == me {
            Some(me)
        } else {
            cx.io.mesh.heartbeat_if_reachable(source).and_then(|heartbeat| heartbeat.source)
        };
        let Some(store) =
            store.filter(|&id| id == me || cx.io.mesh.heartbeat_if_reachable(id).is_some())
        else {
            return;
        };
        for (requester, request, grant) in self.proxied.assign_unsent(store) {
            if store != me {
                let message = PeerMessage::ProxiedRequest(requester, request.into(), grant);
                cx.io.send_to_node(store, Stream::Control, message);
            } else if self.proxied.complete(requester, me) {
                self.handle_control_request(requester, request, grant, cx);
            }
        }
    }

    /// Passes a store's response to the client, if the client still waits for that store.
    pub fn handle_proxied_response(
        &mut self,
        store: NodeId,
        requester: Requester,
        response: Result<ControlResponse, Refusal>,
        io: &mut NodeIo,
    ) {
        if self.proxied.complete(requester, store) {
            io.respond(requester, response);
        }
    }

    /// Marks the requests that were proxied to `peer`, which seems to have failed, to be sent again.
    pub fn handle_suspected_peer(&mut self, peer: NodeId) {
        self.proxied.give_up_on(peer);
    }

    /// Ends the backups that clients were taking through `peer`, and marks the requests that were proxied
    /// to `peer` to be sent again.
    pub fn handle_lost_peer(&mut self, peer: NodeId) {
        self.executor.handle_lost_peer(peer);
        self.proxied.give_up_on(peer);
    }

    /// Drops every request of a client whose connection has ended.
    pub fn handle_lost_client(&mut self, link: LinkId) {
        self.proxied.handle_lost_client(link);
        self.deferred.handle_lost_client(link);
        self.executor.handle_lost_client(link);
    }

    /// Forgets the backups that have finished or been abandoned. The wait for a silent client is shorter
    /// if `is_short_of_room`, since an open backup holds up compaction.
    pub fn expire_backups(&mut self, is_short_of_room: bool, now: Moment) {
        self.executor.expire_backups(is_short_of_room, now);
    }

    /// Whether a backup is reading the lanes' files, which must then not be rewritten.
    pub fn is_backup_open(&self) -> bool {
        self.executor.is_backup_open()
    }

    pub fn deadline(&self) -> Moment {
        self.deferred.deadline()
    }

    /// Delivers the pages of history that the broker has read, and carries out the deferred requests
    /// that are ready. Called in every turn, after the broker has run.
    pub fn advance(&mut self, cx: &mut RequestContext<'_>) {
        for (token, page) in std::mem::take(&mut cx.replicas.broker.pages) {
            self.executor.handle_page(token, &page, cx.io);
            cx.monitoring.handle_page(token, &page, &cx.replicas.broker, cx.io);
        }
        self.deferred.advance(&mut self.executor, cx.clients.credentials(), cx.replicas, cx.io);
    }
}

/// Checks a batch against its user's rights and rate, and passes it to the broker. A denied batch goes
/// to the broker too, since it still uses up its sequence numbers. An error is a protocol violation.
fn handle_publish(
    link: LinkId,
    publish: Publish,
    cx: &mut RequestContext<'_>,
) -> Result<(), &'static str> {
    let batch = &publish.batch;
    let authorize = |grant: &Grant| grant.check_batch(batch);
    match cx.clients.check_publish(link, (batch, batch.count), authorize, cx.io.now())? {
        PublishDecision::Admit { denial } => {
            cx.replicas.broker.handle_publish(link, publish, denial, cx.io)?
        }
        PublishDecision::Resend => ask_to_resend(link, &publish, cx.io),
    }
    Ok(())
}

/// Like [`handle_publish`], for a batch of keyed writes. Each action counts as a sample toward the rate.
fn handle_writes(
    link: LinkId,
    publish: Publish,
    limits: &Limits,
    cx: &mut RequestContext<'_>,
) -> Result<(), &'static str> {
    let writes =
        decode_batch(&publish.batch, publish.lane, cx.replicas.broker.lanes().len() as u8)?;
    let actions = writes.iter().map(|write| write.actions.len() as u32).sum();
    let authorize =
        |grant: &Grant| writes.iter().try_for_each(|write| authorize_write(write, grant));
    match cx.clients.check_publish(link, (&publish.batch, actions), authorize, cx.io.now())? {
        PublishDecision::Admit { denial } => {
            let checked = CheckedWrites::of(&writes, limits, cx.replicas.coordinator.settings());
            cx.replicas.broker.handle_writes(link, publish, checked, denial, cx.io);
        }
        PublishDecision::Resend => ask_to_resend(link, &publish, cx.io),
    }
    Ok(())
}

fn ask_to_resend(link: LinkId, publish: &Publish, io: &mut NodeIo) {
    io.send_client(link, Stream::Control, ToClient::Resend { attempt: Some(publish.attempt_id()) });
}

/// Records in the event log that `user` asked for a certificate or token for `subject`, if `subject` can
/// have one.
fn record_issue(
    user: &str,
    subject: &str,
    lifetime: Duration,
    is_certificate: bool,
    cx: &mut RequestContext<'_>,
) {
    if subject == ADMINISTRATOR
        || cx.replicas.coordinator.settings().users.serial_of(subject).is_ok()
    {
        let kind = if is_certificate { "certificate" } else { "token" };
        let ends = cx.io.clock.median_wall() + lifetime;
        let message = format!("asked for a {kind} for {subject:?}, until {ends}");
        cx.events.record_action(user, message, cx.io);
    }
}

/// Whether only a node that has every lane can serve `request`.
fn needs_every_lane(request: &ControlRequest) -> bool {
    matches!(
        request,
        ControlRequest::Groups { .. }
            | ControlRequest::MqttSession { .. }
            | ControlRequest::GroupSample { .. }
            | ControlRequest::Trace(_)
            | ControlRequest::Backup(_)
            | ControlRequest::Publishers { .. }
            | ControlRequest::MqttSessions { .. }
            | ControlRequest::EndMqttSession { .. }
            | ControlRequest::Now
            | ControlRequest::Configure(Setting::Purge(..))
    )
}
