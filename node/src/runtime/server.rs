//! The event loop of a running node. One task gives the node its events and turns, and passes the node's
//! outputs to the network, the sockets and the worker threads.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::pin::Pin;
use std::time::Duration;

use tidings_auth::Credential;
use tidings_broker::CPU_COST_PER_TURN;
use tidings_broker::history::HistoryConfig;
use tidings_gateway::GatewayConfig;
use tidings_gateway::net::Sockets;
use tidings_protocol::access::ListenerKind;
use tidings_protocol::memory::MemoryBudget;
use tidings_protocol::{
    Address, ClusterMap, CurrentAuthority, FeatureLevels, Limits, Moment, Roles, TransportChoice,
};
use tidings_replication::{LogSizes, Timing, make_room_to_start};
use tidings_transport::{Clock, Network, resolve_to_listen};
use tokio::time::Sleep;

use super::certificate_reloader::{CertificateReloader, ReloaderHandle};
use super::crypto_pool::CryptoPool;
use super::disk_threads::DiskThreads;
use super::host_boot::NewHostBoot;
use super::listeners::{cannot_listen, dashboard_url, open_listeners, public_addresses};
use super::maintenance_thread::MaintenanceThread;
use super::memory_limit::default_memory_limit;
use crate::base::{NodeConfig, ReplicaFailure};
use crate::data_dir::{Directory, Error, Identity, ListenerConfig};
use crate::node::Node;

/// The most network events, and the most socket events, that are drained between two turns, so that a
/// flood cannot hold up the node's timers.
const NET_EVENTS_PER_TURN: usize = 32;
const SOCKET_EVENTS_PER_TURN: usize = 256;
/// A stopping node waits this long at most to hand over its clients and leaderships.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(10);

/// What an operator may change from one start of a node to the next.
#[derive(Clone, Debug)]
pub struct RuntimeSettings {
    /// The address to bind for UDP and TCP, for clients and nodes. Port 0 takes any free port.
    pub listen: Address,
    /// Where other nodes reach the node, if not at the address that it listens on.
    pub advertise: Option<Address>,
    /// Where clients reach the node, if not where other nodes do.
    pub advertise_client: Option<Address>,
    /// Further addresses at which to look for members, in case they have all moved.
    pub peers: Vec<Address>,
    /// The transports by which the node dials its peers.
    pub transport: TransportChoice,
    /// The file that `limits`, `timing` and `history` came from, which is remembered for the next start.
    pub config_file: Option<PathBuf>,
    /// The zone that the node is in, if the cluster has zones.
    pub zone: Option<String>,
    /// The roles that the coordinator may give the node.
    pub roles: Roles,
    /// The `[limits]` settings. A default memory limit is worked out from the machine at the start.
    pub limits: Limits,
    /// The heartbeat interval, and the timeouts of failure detection and elections.
    pub timing: Timing,
    /// The `[history]` settings: how long samples are kept, and in how much space.
    pub history: HistoryConfig,
    /// The MQTT and HTTP listeners to open.
    pub listeners: ListenerConfig,
    /// The MQTT settings. The listeners' addresses in it are filled in once they are bound.
    pub gateway: GatewayConfig,
    /// The user of an MQTT or HTTP client that shows no credential. `None` refuses such clients.
    pub guest: Option<String>,
    /// How long each certificate lasts that the node issues to itself.
    pub certificate_lifetime: Duration,
}

/// A node that has recovered its files and is listening. It must be used within a tokio runtime.
pub struct Server {
    node: Node,
    network: Network,
    sockets: Sockets,
    disks: DiskThreads,
    maintenance: MaintenanceThread,
    crypto: CryptoPool,
    certificates: ReloaderHandle,
    clock: Clock,
    address: Address,
    client_address: Address,
    directory: Directory,
    identity: Identity,
    /// Set if the host has restarted, until that has been recorded in the data directory.
    new_host_boot: Option<NewHostBoot>,
}

impl Server {
    /// Binds the listeners, recovers the node from `directory`, and starts the worker threads.
    /// Nothing is served until [`run`](Self::run) is called.
    pub fn start(
        directory: Directory,
        mut identity: Identity,
        mut settings: RuntimeSettings,
    ) -> Result<Self, Error> {
        // If the disk is full, free some of the reserve file, which is beside the coordinator's log. An
        // error is ignored, since the writes that follow will report the cause.
        make_room_to_start(&mut directory.disks(0)[0], settings.history.least_free.0).ok();
        if settings.limits.memory == Limits::MEMORY_AUTO {
            settings.limits.memory = default_memory_limit();
        }
        let memory = MemoryBudget::new(settings.limits.memory);
        directory.remove_temporary_files()?;
        let for_nodes = settings.advertise.as_ref().unwrap_or(&settings.listen);
        let for_clients = settings.advertise_client.as_ref().unwrap_or(for_nodes);
        let hosts = settings.listeners.all_hosts([for_clients, for_nodes]);
        let mut as_started = identity.clone();
        as_started.listeners = settings.listeners.clone();
        let reloader = CertificateReloader::new(
            as_started,
            (for_clients.host(), hosts.clone()),
            settings.certificate_lifetime,
        )?;
        let mut network = Network::new(reloader.network_keys(), settings.transport);
        let secret = identity.key.derive_secret("network");
        let bound = resolve_to_listen(&settings.listen)
            .and_then(|resolved| {
                network.listen(resolved, &secret, settings.listeners.proxies.clone())
            })
            .map_err(cannot_listen(&settings.listen))?;
        settings.listen = settings.listen.with_port(bound.port());
        let keys = reloader.listener_keys();
        let sockets = open_listeners(&settings.listeners, hosts, keys, &settings.limits, &memory)?;
        remember_settings(&directory, &mut identity, &settings)?;
        if identity.map.authorities.current == CurrentAuthority::Format1 {
            tracing::warn!(
                "every node still holds the root key; `tidings cluster rotate-authority` replaces it"
            );
        }

        let clock = Clock::start();
        let new_host_boot = NewHostBoot::detect(directory.path());
        let config = node_config(&identity, settings, &sockets, memory, new_host_boot.is_some());
        let address = config.address.clone();
        let client_address = config.client_address.clone().unwrap_or_else(|| address.clone());
        let lanes = identity.cluster_identity.lanes;
        directory.make_folders(lanes)?;
        let node = Node::open(config, &mut directory.disks(lanes), clock.now())
            .map_err(|failure| directory.blame_folder(failure))?;
        Ok(Self {
            node,
            network,
            sockets,
            disks: DiskThreads::start(directory.disks(lanes), directory.disks(lanes)),
            maintenance: MaintenanceThread::start(
                directory.disks(lanes),
                directory.catalog_folder(),
            ),
            crypto: reloader.start_crypto_pool(),
            certificates: reloader.spawn(),
            clock,
            address,
            client_address,
            directory,
            identity,
            new_host_boot,
        })
    }

    /// Returns a function that has the node read its certificates and keys again at once.
    pub fn reloader(&self) -> impl Fn() + use<> {
        let certificates = self.certificates.clone();
        move || certificates.reload_now()
    }

    /// Where other nodes reach the node.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Where native clients reach the node.
    pub fn client_address(&self) -> &Address {
        &self.client_address
    }

    /// The credential of the built-in administrator, for the node's `context.toml`.
    pub fn administrator(&self) -> Credential {
        self.certificates.installed.borrow().administrator.clone()
    }

    /// The bound address of each MQTT and HTTP listener.
    pub fn listeners(&self) -> &BTreeMap<ListenerKind, SocketAddr> {
        &self.sockets.addresses
    }

    /// Serves until `stop` is ready or the node is removed, and calls `on_change` whenever the cluster map or
    /// the [administrator's credential](Self::administrator) has changed.
    ///
    /// Once `leave` is ready, the node hands over its work and then stops. Nothing that was acknowledged
    /// depends on such an orderly stop.
    pub async fn run(
        mut self,
        leave: impl Future<Output = ()>,
        stop: impl Future<Output = ()>,
        mut on_change: impl FnMut(&ClusterMap, &Credential),
    ) -> Result<(), Error> {
        let serve_then_hand_over = async {
            tokio::select! {
                ended = self.serve(&mut on_change) => return ended,
                () = leave => self.node.begin_stopping(),
            }
            let handover = tokio::time::timeout(HANDOVER_TIMEOUT, self.serve(&mut on_change));
            handover.await.unwrap_or_else(|_| {
                tracing::warn!("stopping, though not all has been handed over");
                Ok(())
            })
        };
        let ended = tokio::select! {
            ended = serve_then_hand_over => ended.map_err(|failure| self.directory.blame_folder(failure)),
            () = stop => Ok(()),
        };
        self.network.exchange();
        self.network.close("the node is stopping");
        self.disks.finish();
        self.maintenance.finish();
        ended
    }

    /// Gives the node turns until it has been removed or has handed over. It is safe to cancel.
    async fn serve(
        &mut self,
        mut on_change: impl FnMut(&ClusterMap, &Credential),
    ) -> Result<(), ReplicaFailure> {
        let mut timer = std::pin::pin!(tokio::time::sleep_until(self.clock.instant(Moment(0))));
        loop {
            let now = self.clock.now();
            if self.certificates.installed.has_changed().is_ok_and(|has_changed| has_changed) {
                let installed = self.certificates.installed.borrow_and_update().clone();
                self.node.set_certificates(installed.first_expiry, installed.external_roots);
                on_change(&self.identity.map, &installed.administrator);
            }
            self.node.advance(now)?;
            self.dispatch_outputs();
            if let Some(map) = self.node.poll_map() {
                self.identity.map = (*map).clone();
                if let Err(error) = self.directory.write_identity(&self.identity) {
                    tracing::warn!("the members have changed, and that cannot be saved: {error}");
                }
                self.certificates.set_authorities(&map.authorities);
                on_change(&map, &self.administrator());
            }
            if let Some(boot) = self.new_host_boot.take_if(|_| self.node.knows_every_leader()) {
                boot.record();
            }
            if self.node.is_removed() || self.node.has_handed_over() {
                return Ok(());
            }
            let deadline = self.node.deadline();
            if deadline <= now.moment {
                // The node has more to do at once, but packets must still move and other tasks must run.
                self.network.exchange();
                tokio::task::yield_now().await;
            } else {
                self.wait_for_event(deadline, timer.as_mut()).await;
            }
            self.take_ready_events();
        }
    }

    /// Passes everything that the node's last turn produced to the threads and sockets.
    fn dispatch_outputs(&mut self) {
        while let Some((group, job)) = self.node.poll_disk() {
            self.disks.submit(group, job);
        }
        if let Some(task) = self.node.poll_maintenance_task() {
            self.maintenance.submit(task);
        }
        while let Some(job) = self.node.poll_crypto_job() {
            if let Some(refusal) = self.crypto.submit(job) {
                self.node.handle_crypto_outcome(refusal);
            }
        }
        while let Some(action) = self.node.poll_net() {
            if let Some(event) = self.network.perform(action) {
                self.node.handle_net(event);
            }
        }
        while let Some((socket, action)) = self.node.poll_socket() {
            self.sockets.perform(socket, action);
        }
        self.sockets.end_turn();
    }

    /// Waits until `deadline`, or for one event, which it gives to the node.
    async fn wait_for_event(&mut self, deadline: Moment, mut timer: Pin<&mut Sleep>) {
        let deadline = self.clock.instant(deadline);
        if timer.deadline() != deadline {
            timer.as_mut().reset(deadline);
        }
        tokio::select! {
            biased;
            event = self.network.next() => self.node.handle_net(event),
            (group, done) = self.disks.next() => self.node.handle_disk(group, done),
            outcome = self.maintenance.next() => self.node.handle_maintenance_outcome(outcome),
            outcome = self.crypto.next() => self.node.handle_crypto_outcome(outcome),
            event = self.sockets.next() => self.node.handle_socket(event),
            () = timer => {}
        }
    }

    /// Gives the node the events that are ready now, so that one turn handles them together.
    fn take_ready_events(&mut self) {
        for _ in 0..NET_EVENTS_PER_TURN {
            let Some(event) = self.network.try_next() else { break };
            self.node.handle_net(event);
        }
        for _ in 0..SOCKET_EVENTS_PER_TURN {
            let Some(event) = self.sockets.try_next() else { break };
            self.node.handle_socket(event);
        }
        if let Some(outcome) = self.maintenance.try_next() {
            self.node.handle_maintenance_outcome(outcome);
        }
        while let Some(outcome) = self.crypto.try_next() {
            self.node.handle_crypto_outcome(outcome);
        }
        while let Some((group, done)) = self.disks.try_next() {
            self.node.handle_disk(group, done);
        }
    }
}

/// Saves in `node.toml` the settings that the next start reuses, if they have changed or the file has
/// an earlier format. That one atomic write is the whole migration from format 1.
fn remember_settings(
    directory: &Directory,
    identity: &mut Identity,

    settings: &RuntimeSettings,
) -> Result<(), Error> {
    let is_unchanged = identity.listen == settings.listen
        && identity.advertise_client == settings.advertise_client
        && identity.advertise == settings.advertise
        && identity.config_file == settings.config_file
        && identity.listeners == settings.listeners;
    if is_unchanged && !identity.is_of_earlier_format() {
        return Ok(());
    }
    identity.listen = settings.listen.clone();
    identity.advertise = settings.advertise.clone();
    identity.advertise_client = settings.advertise_client.clone();
    identity.config_file = settings.config_file.clone();
    identity.listeners = settings.listeners.clone();
    directory.write_identity(identity)
}

/// The configuration for this start, which draws a new incarnation.
fn node_config(
    identity: &Identity,
    settings: RuntimeSettings,
    sockets: &Sockets,
    memory: MemoryBudget,
    may_have_lost_power: bool,
) -> NodeConfig {
    let address = settings.advertise.unwrap_or(settings.listen);
    let for_clients = settings.advertise_client.as_ref().unwrap_or(&address);
    let listeners = public_addresses(&settings.listeners, for_clients, sockets);
    NodeConfig {
        cluster_identity: identity.cluster_identity.clone(),
        map: identity.map.clone().into(),
        key: identity.key.clone(),
        format_1_authority: identity.format_1_authority.clone(),
        feature_levels: FeatureLevels::OWN,
        client_address: settings.advertise_client,
        peers: settings.peers,
        me: identity.id,
        address,
        dashboard: dashboard_url(&settings.listeners, &listeners),
        zone: settings.zone,
        roles: settings.roles,
        limits: settings.limits,
        memory,
        timing: settings.timing,
        history: settings.history,
        gateway: GatewayConfig { listeners, ..settings.gateway },
        guest: settings.guest,
        sizes: LogSizes::default(),
        cpu_cost_per_turn: CPU_COST_PER_TURN,
        incarnation: tidings_auth::random() as u64,
        may_have_lost_power,
    }
}
