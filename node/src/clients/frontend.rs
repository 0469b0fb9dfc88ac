//! [`Clients`] follows each connection from its first frame to its close, and routes between the
//! parts that deal with connections: authentication, the table of native clients, the status, the
//! balancer and the gateway. The node and the request router call it.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tidings_broker::{Broker, IoContext, UsersCertainty};
use tidings_gateway::{Gateway, Request, SignIn, SocketAction, SocketEvent, SocketId, TurnInputs};
use tidings_protocol::access::{Grant, ListenerKind, LoginAttempt, Protocol, VerifiedCredential};
use tidings_protocol::memory::{EVICTION_REASON, Holder, Purpose};
use tidings_protocol::reports::client_info;
use tidings_protocol::vitals::ClientInfo;
use tidings_protocol::wire::{
    Hello, Identity, LinkId, Refusal, Stream, ToBroker, ToClient, Welcome, decode,
};
use tidings_protocol::{
    Address, Batch, BrokerInfo, FeatureLevels, LogLimiter, Moment, NodeId, Rules, Transport,
};

use super::balancer::Balancer;
use super::connections::Connections;
use super::peer_listeners::PeerListeners;
use super::roots::TrustedRoots;
use super::status::StatusTracker;
use crate::auth::{
    AuthenticationResult, CredentialChange, Credentials, PendingAuthentications, PublishDecision,
    SignedIn,
};
use crate::base::{NodeConfig, Replicas};
use crate::node_io::NodeIo;

/// A native client's id is cut to the length that an MQTT client id may have.
const MAX_CLIENT_ID_BYTES: usize = 1024;

/// All clients of a node, of every protocol.
pub struct Clients {
    pending: PendingAuthentications,
    credentials: Credentials,
    native: Connections,
    status: StatusTracker,
    balancer: Balancer,
    gateway: Gateway,
    peer_listeners: PeerListeners,
    welcome_template: Welcome,
    roots: TrustedRoots,
    feature_levels: FeatureLevels,
    refusal_log: LogLimiter,
}

impl Clients {
    pub fn new(config: &NodeConfig, now: Moment) -> Self {
        Self {
            pending: PendingAuthentications::new(config.guest.clone()),
            credentials: Credentials::default(),
            native: Connections::default(),
            status: StatusTracker::new(&config.timing, now),
            balancer: Balancer::new(now),
            gateway: Gateway::new(
                config.gateway.clone(),
                config.welcome_template(),
                config.memory.clone(),
                config.history.name_expiry.unwrap_or(Duration::MAX),
                config.incarnation,
                now,
            ),
            peer_listeners: PeerListeners::default(),
            welcome_template: config.welcome_template(),
            roots: TrustedRoots::new(config.format_1_authority.clone()),
            feature_levels: config.feature_levels,
            refusal_log: LogLimiter::default(),
        }
    }

    pub fn deadline(&self) -> Moment {
        if self.credentials.is_reviewing() {
            return Moment(0);
        }
        self.status.deadline().min(self.pending.deadline()).min(self.gateway.deadline())
    }

    /// How many clients use this broker, not counting those that keep it on standby.
    pub fn count(&self) -> u32 {
        self.native.attached_count() + self.gateway.client_count()
    }

    /// Whether the broker takes clients and can serve them.
    pub fn is_serving(&self) -> bool {
        self.status.current().serving
    }

    /// Closes the broker to clients, so that they move to others.
    pub fn begin_stopping(&mut self) {
        self.status.begin_stopping();
    }

    pub fn is_stopping(&self) -> bool {
        self.status.is_stopping()
    }

    /// The clients that have signed in, with their grants.
    pub fn credentials(&self) -> &Credentials {
        &self.credentials
    }

    /// The signed-in connections that use this broker, rather than keeping it on standby.
    pub fn active(&self) -> impl Iterator<Item = (LinkId, &SignedIn)> {
        self.credentials.connections().filter(|&(link, client)| {
            client.protocol != Protocol::Native
                || self.native.get(link).is_some_and(|native| native.is_attached())
        })
    }

    /// What an operator is shown of one connection.
    pub fn describe(
        &self,
        (link, client): (LinkId, &SignedIn),
        broker: &Broker,
        io: &NodeIo,
    ) -> ClientInfo {
        let id = client.client_id.as_deref().unwrap_or_default();
        let subscriptions = self
            .gateway
            .subscription_count(link)
            .unwrap_or_else(|| broker.subscription_count_of(link));
        client_info(
            [id, &client.grant.user, &io.own_name()],
            (client.protocol, client.transport, client.address),
            client.authority,
            client.since,
            subscriptions as u32,
        )
    }

    /// Takes a new link that is not a node's. The link then waits for its first frame.
    pub fn handle_opened(
        &mut self,
        link: LinkId,
        identity: Identity,
        (transport, address): (Transport, SocketAddr),
        now: Moment,
    ) {
        let login = LoginAttempt { identity, secret: None, address, transport, listener: None };
        let sign_in = SignIn { login, protocol: Protocol::Native, client: None, stream: None };
        self.pending.insert(link, sign_in, now);
    }

    /// Whether `link` has yet to be admitted or refused.
    pub fn is_pending(&self, link: LinkId) -> bool {
        self.pending.contains(link)
    }

    /// Stops authenticating `link`, which has closed or has turned out not to be a client's.
    pub fn remove_pending(&mut self, link: LinkId) {
        self.pending.remove(link);
    }

    /// Begins to sign in a native client. An error is a protocol violation.
    pub fn handle_hello(
        &mut self,
        link: LinkId,
        mut hello: Box<Hello>,
        replicas: &mut Replicas,
        io: &mut NodeIo,
    ) -> Result<(), &'static str> {
        if let Err(reason) = self.check_compatible(&hello, io) {
            io.links.close(link, reason);
            return Ok(());
        }
        let end = (0..=MAX_CLIENT_ID_BYTES).rfind(|&end| hello.client.is_char_boundary(end));
        hello.client.truncate(end.unwrap_or(0));
        self.pending.handle_hello(link, hello)?;
        self.advance_sign_ins(replicas, io);
        Ok(())
    }

    /// Checks that a native client means this cluster, and speaks a feature level that suits it. The error
    /// is the reason to close its link with.
    fn check_compatible(&self, hello: &Hello, io: &NodeIo) -> Result<(), String> {
        if hello.cluster.is_some_and(|cluster| cluster != self.welcome_template.cluster) {
            return Err(Hello::WRONG_CLUSTER.to_owned());
        }
        let (theirs, own, level) =
            (hello.feature_levels, self.feature_levels, io.map().feature_level);
        if theirs.newest < own.oldest || theirs.oldest > level {
            return Err(format!(
                "{}the client knows feature level {theirs}, and the cluster is at {level} on a node that knows {own}; upgrade the older one",
                Hello::DENIED
            ));
        }
        Ok(())
    }

    /// Sets the roots from `--node-authority`, which clients are told to trust beside the cluster's own.
    pub fn set_external_roots(&mut self, pem: Option<String>) {
        self.roots.set_external(pem);
    }

    /// Begins to sign in an MQTT or HTTP client.
    pub fn handle_gateway_sign_in(
        &mut self,
        link: LinkId,
        sign_in: SignIn,
        replicas: &mut Replicas,
        io: &mut NodeIo,
    ) {
        self.pending.insert(link, sign_in, io.now());
        self.advance_sign_ins(replicas, io);
    }

    /// Takes the result of checking the password or token of the client on `link`.
    pub fn handle_verified(&mut self, link: LinkId, result: Result<VerifiedCredential, Refusal>) {
        self.pending.handle_verified(link, result);
    }

    /// Brings the grants up to date, and admits or refuses each client whose authentication has finished
    /// or timed out.
    pub fn advance_sign_ins(&mut self, replicas: &mut Replicas, io: &mut NodeIo) {
        let users = replicas.coordinator.settings().users.clone();
        let time = io.time();
        let wall = io.clock.median_wall();
        let users_are_current =
            self.pending.check_users_are_current(replicas) && !replicas.coordinator_is_suspended();
        let certainty = match (users_are_current, self.pending.knows_users()) {
            (true, _) => UsersCertainty::Current,
            (false, true) => UsersCertainty::Stale,
            (false, false) => UsersCertainty::Unknown,
        };
        replicas.broker.set_settings(replicas.coordinator.settings(), certainty);
        if self.roots.update(io.map()) {
            self.native.send_to_all(&ToClient::Authorities(self.roots.pem()), io);
        }
        self.credentials.review_issuers(io.mesh.signers());
        self.credentials.review(&users, !users_are_current, wall);
        self.apply_credential_changes(&mut replicas.broker, io);
        while let Some(result) = self.pending.poll(replicas, io) {
            let AuthenticationResult { link, sign_in, hello, credential } = result;
            let from = sign_in.login.address;
            let protocol = sign_in.protocol;
            let admission = credential.and_then(|credential| {
                self.credentials.sign_in(link, sign_in, credential, &users, time, wall)
            });
            self.apply_credential_changes(&mut replicas.broker, io);
            if let Err(refusal) = &admission {
                io.meters.count_failed_sign_in();
                if let Some(left_out) = self.refusal_log.admit(io.now()) {
                    let reason = refusal.clone().into_reason();
                    tracing::info!(%from, %protocol, "a client was not let in: {reason}{left_out}");
                }
            }
            if link.is_of_gateway() {
                self.gateway.handle_admission(link, admission);
            } else if let Err(refusal) = admission {
                io.links.close(link, close_reason(refusal));
            } else {
                let hello = hello.expect("a native client is examined only after its hello");
                self.admit_native(link, *hello, replicas, io);
            }
        }
    }

    /// Adds a native client that has signed in, and sends its welcome.
    fn admit_native(
        &mut self,
        link: LinkId,
        hello: Hello,
        replicas: &mut Replicas,
        io: &mut NodeIo,
    ) {
        if hello.is_inspecting {
            io.meters.exclude_link(link);
        }
        io.trust_link(link);
        // A client that asked for a broker by an unknown name is told which names there are.
        let map = io.map();
        let chose_unknown =
            hello.broker.as_ref().is_some_and(|name| map.member_named(name).is_none());
        let members =
            chose_unknown.then(|| map.members.iter().map(|member| member.name.clone()).collect());
        self.native.insert(link, hello);
        let welcome = Welcome {
            brokers: self.rank_brokers(link, replicas, io),
            authorities: self.roots.pem(),
            members,
            lane: replicas.broker.suggest_lane(),
            time: io.time(),
            status: self.status.current().clone(),
            rules: replicas.coordinator.rules().clone(),
            grant: self.credentials.grant(link),
            ..self.welcome_template.clone()
        };
        io.send_client(link, Stream::Control, ToClient::Welcome(welcome.into()));
    }

    /// Passes on each new grant, and ends the connections whose credentials no longer count.
    fn apply_credential_changes(&mut self, broker: &mut Broker, io: &mut NodeIo) {
        for (link, change) in self.credentials.take_changes() {
            match change {
                CredentialChange::NewGrant(grant) => {
                    broker.handle_grant(link, &grant, io);
                    if link.is_of_gateway() {
                        self.gateway.handle_admission(link, Ok(grant));
                    } else {
                        io.send_client(link, Stream::Control, ToClient::Grant(grant));
                    }
                }
                CredentialChange::Replaced => {
                    let reason = "a stream that resumed has taken this one's place, since the user has no other connection left";
                    self.gateway.handle_admission(link, Err(Refusal::Failed(reason.into())));
                }
                CredentialChange::Disconnect(reason) if link.is_of_gateway() => {
                    self.gateway.handle_admission(link, Err(Refusal::Denied(reason)));
                }
                // A native client is not told that this is final, since it may have a new credential by now.
                CredentialChange::Disconnect(reason) => io.links.close(link, reason),
            }
        }
    }

    /// Decodes a frame from a signed-in native client, and handles it if it is about the connection
    /// itself. Returns any other message, for the request router. An error is a protocol violation.
    pub fn handle_frame(
        &mut self,
        link: LinkId,
        frame: &Bytes,
        replicas: &Replicas,
        io: &mut NodeIo,
    ) -> Result<Option<ToBroker>, &'static str> {
        let client = self.native.get_mut(link).ok_or("the link is of no known kind")?;
        match decode(frame).map_err(|_| "a frame is malformed")? {
            ToBroker::Attach => {
                self.native.attach(link, io.now());
                self.status.note_arrival(link);
            }
            ToBroker::Watch(primary_broker) => client.primary_broker = Some(primary_broker),
            ToBroker::Ping => {
                let pong = ToClient::Pong {
                    time: io.time(),
                    client_count: self.status.current().client_count,
                };
                io.send_client(link, Stream::Control, pong);
            }
            ToBroker::Locate => {
                let ranking = self.rank_brokers(link, replicas, io);
                io.send_client(link, Stream::Control, ToClient::Brokers(ranking));
            }
            request => return Ok(Some(request)),
        }
        Ok(None)
    }

    /// The brokers that the client on `link` should try, best first. The list is empty while the
    /// simulator has suspended the coordinator, since ranking counts as the coordinator's job.
    fn rank_brokers(&mut self, link: LinkId, replicas: &Replicas, io: &NodeIo) -> Vec<BrokerInfo> {
        if replicas.coordinator_is_suspended() {
            return Vec::new();
        }
        self.balancer.rank(link, &self.native, &self.status, io)
    }

    /// What the client on `link` may do, which is nothing unless it has signed in.
    pub fn grant(&self, link: LinkId) -> Arc<Grant> {
        self.credentials.grant(link)
    }

    /// Checks a batch against its user's rate and, by `authorize`, its rights. Counts its samples toward
    /// that rate. An error is a protocol violation.
    pub fn check_publish(
        &mut self,
        link: LinkId,
        batch_and_samples: (&Batch, u32),
        authorize: impl FnOnce(&Grant) -> Result<(), Refusal>,
        now: Moment,
    ) -> Result<PublishDecision, &'static str> {
        self.credentials.check_publish(link, batch_and_samples, authorize, now)
    }

    /// Counts `samples` toward the publish rate of the user on `link`. Returns false, and counts nothing,
    /// if that user is already over the rate.
    pub fn try_spend_rate(&mut self, link: LinkId, samples: u32, now: Moment) -> bool {
        self.credentials.try_spend_rate(link, samples, now)
    }

    /// Notes the random `caller` id in a native client's request to seek or delete a durable subscription
    /// or group. Returns whether the id is new, so that a request which the client repeats goes into the
    /// event log only once.
    pub fn note_group_admin_caller(&mut self, link: LinkId, caller: u64) -> bool {
        let Some(client) = self.native.get_mut(link) else { return false };
        std::mem::replace(&mut client.last_recorded_caller, caller) != caller
    }

    /// Whether `link` is that of a native client that has signed in.
    pub fn is_native(&self, link: LinkId) -> bool {
        self.native.get(link).is_some()
    }

    /// Forgets a client of any protocol whose connection has ended.
    pub fn remove(&mut self, link: LinkId, io: &mut NodeIo) {
        self.native.remove(link);
        self.pending.remove(link);
        self.credentials.remove(link);
        io.meters.forget_link(link);
        io.memory().forget(Holder::Client(link));
    }

    /// Sends the QoS rules to every native client, if they have changed.
    pub fn send_rules_if_changed(&mut self, rules: &Rules, io: &mut NodeIo) {
        self.native.send_rules_if_changed(rules, io);
    }

    /// Updates the broker's status, and tells the native clients of any change.
    pub fn review_status(&mut self, is_disk_stalled: bool, broker: &Broker, io: &mut NodeIo) {
        let lanes_have_leaders = broker.leaders().all(|leader| leader.is_some());
        self.status.review(is_disk_stalled, lanes_have_leaders, &mut self.native, io);
    }

    /// Tells native clients of new brokers, and moves some elsewhere. Called at each heartbeat.
    pub fn rebalance(&mut self, io: &mut NodeIo) {
        self.balancer.review(&mut self.native, &self.status, io);
    }

    /// Resumes the reading and delivery that were waiting for room in the memory budget.
    pub fn wake_memory_waiters(&mut self, broker: &mut Broker, io: &NodeIo) {
        for account in io.memory().take_woken() {
            match account {
                (Holder::Client(link), Purpose::Receiving) => self.gateway.handle_memory(link),
                (Holder::Client(link), _) => broker.handle_room(link),
                (Holder::Group(_), _) => broker.handle_room(LinkId::Groups),
                (Holder::Upload(_), _) => {}
            }
        }
    }

    /// Disconnects the clients that the memory budget has chosen to drop in order to free memory. A
    /// chosen HTTP upload ends by itself. Called at each heartbeat.
    pub fn evict_for_memory(&mut self, io: &mut NodeIo) {
        for holder in io.memory().review(io.now()) {
            io.meters.count_evicted_client();
            let Holder::Client(link) = holder else { continue };
            tracing::warn!("closing a connection: {EVICTION_REASON}");
            if link.is_of_gateway() {
                self.gateway.handle_admission(link, Err(Refusal::Refused(EVICTION_REASON.into())));
            } else {
                io.links.close(link, EVICTION_REASON);
            }
        }
    }

    pub fn handle_socket(&mut self, event: SocketEvent) {
        self.gateway.handle_socket(event);
    }

    pub fn poll_socket(&mut self) -> Option<(SocketId, SocketAction)> {
        self.gateway.poll_socket()
    }

    /// Records where a peer listens for MQTT and HTTP clients.
    pub fn set_peer_listeners(&mut self, peer: NodeId, all: BTreeMap<ListenerKind, Address>) {
        self.peer_listeners.insert(peer, all);
    }

    pub fn forget_peer_listeners(&mut self, peer: NodeId) {
        self.peer_listeners.remove(peer);
    }

    /// Tells the gateway what it needs to know of the node for this turn. `is_lagging` says that this
    /// node is a store whose replicas are behind or damaged.
    pub fn begin_gateway_turn(&mut self, is_lagging: bool, replicas: &mut Replicas, io: &NodeIo) {
        self.gateway.begin_turn(TurnInputs {
            is_lagging,
            now: io.now(),
            time: io.time(),
            status: self.status.current(),
            rules: replicas.coordinator.rules(),
            settings: replicas.coordinator.settings(),
            suggest_lane: &mut || replicas.broker.suggest_lane(),
            other_listeners: &|| self.peer_listeners.alternatives(io),
        });
    }

    /// Gives the gateway the messages for its clients, and lets it run. The caller must then drain
    /// [`poll_gateway_request`](Self::poll_gateway_request).
    pub fn advance_gateway(&mut self, io: &mut NodeIo) {
        while let Some((link, message, _lease)) = io.poll_for_gateway() {
            self.gateway.handle_message(link, message);
        }
        self.gateway.advance();
    }

    /// The next thing that the gateway asks of the node on behalf of a client.
    pub fn poll_gateway_request(&mut self) -> Option<(LinkId, Request)> {
        self.gateway.poll_request()
    }
}

/// The text with which a refused native client's link is closed. Its prefix tells the client which
/// kind of refusal it was.
fn close_reason(refusal: Refusal) -> String {
    let prefix = match refusal {
        Refusal::Denied(_) => Hello::DENIED,
        Refusal::Refused(_) => Hello::REFUSED,
        _ => "",
    };
    prefix.to_owned() + &refusal.into_reason()
}
