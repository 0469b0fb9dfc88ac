//! Gathers one node's metrics from its parts, for the dashboard, `/metrics` and the command line.
//! It holds no state.

use std::collections::BTreeSet;
use std::time::Duration;

use tidings_broker::{Broker, ConsumerGroup, IoContext, StorageStatus};
use tidings_protocol::Member;
use tidings_protocol::vitals::{Laggard, LaneVitals, LinkVitals, StageVitals, Vitals};

use super::conditions::conditions;
use super::consumer_lag::{LagReport, consumer_groups_led};
use super::keyed_vitals::{
    awaiting_retry, index_limits, index_sizes, keyed_totals, schedule_overdue,
};
use crate::base::{NodeConfig, Replicas};
use crate::clients::Clients;
use crate::maintenance::Maintenance;
use crate::node_io::NodeIo;

/// The most subscribers that a node lists as being behind.
const MAX_LAGGARDS: usize = 20;
const MAX_STAGES: usize = 1024;
/// A subscriber that is less behind than this is merely busy, and is not listed.
const MIN_LAG: Duration = Duration::from_secs(1);

/// All of this node's metrics except the time left on its certificates.
pub fn collect_metrics(
    config: &NodeConfig,
    lags: &LagReport,
    replicas: &mut Replicas,
    maintenance: &Maintenance,
    clients: &Clients,
    io: &NodeIo,
) -> Vitals {
    let mut vitals = Vitals::default();
    vitals.release = env!("CARGO_PKG_VERSION").into();
    vitals.dashboard = config.dashboard.clone();
    vitals.serving = clients.is_serving();
    vitals.ready = clients.is_serving() && !maintenance.is_lagging(io);
    vitals.conditions = conditions(replicas, maintenance, io);
    vitals.coordinator = replicas.coordinator_leader().map(|id| io.map().name(id));
    vitals.links = io.map().members.iter().filter_map(|peer| link_metrics(peer, io)).collect();
    vitals.memory_held_bytes = io.memory().held_bytes() as u64;
    vitals.memory_limit_bytes = io.memory().limit() as u64;

    vitals.stored_bytes = replicas.stored_bytes();
    let broker = &replicas.broker;
    vitals.keep_seconds = config.history.keep.as_secs();
    vitals.limit_bytes = config.history.limit.map(|limit| limit.0);
    vitals.free_bytes = maintenance.space().free_bytes();
    vitals.full = matches!(broker.storage_status, StorageStatus::Full(_));
    let backlog = maintenance.space().large_backlog(broker.stored_bytes());
    vitals.largest_backlog = backlog.map(|backlog| (backlog.title.clone(), backlog.bytes));
    vitals.lanes = lane_metrics(broker, io);
    vitals.index_limits = index_limits(&config.limits);

    vitals.clients = clients.count();
    for (_, client) in clients.credentials().connections() {
        *vitals.connections.entry(client.protocol).or_default() += 1;
    }
    vitals.subscriptions = broker.subscription_count() as u64;
    vitals.stages = stage_metrics(lags, broker);
    vitals.laggards = laggards(lags, broker, clients, io);
    vitals.lags_known = lags.is_complete;
    vitals.recent = io.meters.rates().clone();
    vitals.totals = io.meters.totals(&broker.counters);
    vitals.totals.keyed = keyed_totals(&broker.counters.keyed);
    vitals
}

fn lane_metrics(broker: &Broker, io: &NodeIo) -> Vec<LaneVitals> {
    let mut all = Vec::new();
    for (index, (lane, leader)) in broker.lanes().iter().zip(broker.leaders()).enumerate() {
        let mut vitals = LaneVitals::default();
        vitals.leader = leader.map(|id| io.map().name(id));
        vitals.head = lane.head();
        vitals.stored_bytes = lane.replica.stored_bytes();
        vitals.stored = broker.counters.stored[index];
        vitals.stored_per_second = io.meters.stored_per_second(index);
        vitals.indexes = index_sizes(lane.state());
        if let Some(state) = lane.leader_state() {
            vitals.schedule_overdue_seconds = schedule_overdue(state, io.time()).as_secs_f64();
            vitals.awaiting_retry = awaiting_retry(state);
        }
        all.push(vitals);
    }
    all
}

/// The state of this node's peer session with `member`. `None` if `member` is this node.
fn link_metrics(member: &Member, io: &NodeIo) -> Option<LinkVitals> {
    let id = member.id;
    if id == io.me() {
        return None;
    }
    let relayed = io.mesh.relayed_peers().find(|&(peer, _)| peer == id);
    let suspicions = io.mesh.liveness().suspicion_counts().find(|&(peer, _)| peer == id);
    let mut link = LinkVitals::default();
    link.to = member.name.clone();
    link.up = io.mesh.heartbeat_if_reachable(id).is_some();
    link.via = relayed.map(|(_, relay)| io.map().name(relay));
    link.round_trip_ms = io.mesh.session_cost(id, io.now()).map(|cost| cost.as_secs_f64() * 1e3);
    link.times_suspected = suspicions.map_or(0, |(_, count)| count);
    Some(link)
}

/// The stages whose home lanes this node leads. A stage is a consumer group that reports activity.
fn stage_metrics(lags: &LagReport, broker: &Broker) -> Vec<StageVitals> {
    let of_stage = |(name, group): (&String, &ConsumerGroup)| {
        let mut activity = group.step_state.activity.clone()?;
        let (has_holder, standbys) = broker.group_coordinator.membership(name, group);
        let mut stage = StageVitals::default();
        stage.name = name.clone();
        stage.keys = activity.take_keys();
        stage.active = has_holder.then_some(activity);
        stage.standbys = standbys as u32;
        stage.lag_seconds = lags.by_name.get(name).map(Duration::as_secs_f64);
        Some(stage)
    };
    consumer_groups_led(broker).flatten().filter_map(of_stage).take(MAX_STAGES).collect()
}

/// The consumer groups and clients that are furthest behind, worst first. A client with several slow
/// subscriptions is listed once.
fn laggards(lags: &LagReport, broker: &Broker, clients: &Clients, io: &NodeIo) -> Vec<Laggard> {
    // Each candidate is its lag, whether it is a client, and its name.
    let groups = lags.by_name.iter().map(|(name, &lag)| (lag, false, name.as_str()));
    let slow_clients = broker.lagging_subscriptions().filter_map(|(link, read_through)| {
        let client_id = clients.credentials().get(link)?.client_id.as_deref()?;
        Some((io.time() - read_through, true, client_id))
    });
    let mut candidates =
        Vec::from_iter(groups.chain(slow_clients).filter(|&(lag, ..)| lag >= MIN_LAG));
    candidates.sort_unstable_by(|a, b| b.cmp(a));
    let mut listed = BTreeSet::new();
    let mut laggards = Vec::new();
    for (lag, is_client, name) in candidates {
        if laggards.len() == MAX_LAGGARDS {
            break;
        }
        if listed.insert((is_client, name)) {
            let mut laggard = Laggard::default();
            laggard.name = name.to_owned();
            laggard.client = is_client;
            laggard.lag_seconds = lag.as_secs_f64();
            laggards.push(laggard);
        }
    }
    laggards
}
