//! The coordinator of all consumer groups whose lanes this broker leads. It routes requests,
//! applied changes and timers to each group's [`GroupState`], and expires groups that nobody uses.
//!
//! A `GroupState` exists only while its group is in use and this broker is its lane's ready leader.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tidings_protocol::planted::Bug;
use tidings_protocol::wire::{GroupRequest, Stream, home_lane};
use tidings_protocol::{LaneId, Moment, NodeId, Priority, SubscriptionId, Timestamp};

use super::context::{Caller, GroupContext, GroupOutput, HEARTBEATS_PER_TIMEOUT, max_unsaved_use};
use super::state::GroupState;
use crate::config::BrokerConfig;
use crate::io_context::IoContext;
use crate::lane::Lane;
use crate::log::{ConsumerGroup, ConsumerGroups, GroupChange};

/// No work is given out while this much waits for any peer.
const MAX_PEER_BACKLOG_BYTES: usize = 16 << 20;
/// A timer for a retry is at least this long, since cluster time may run slower than this host's.
const MIN_RETRY_TIMER: Duration = Duration::from_millis(1);
/// An expired group is removed after this many times its expiry.
const EXPIRIES_REMEMBERED: u32 = 8;

/// Coordinates the consumer groups of the lanes that this broker leads.
pub struct GroupCoordinator {
    config: BrokerConfig,
    /// For each lane, when its leader or term last changed.
    leader_since: Vec<Moment>,
    /// For each lane, a time after which it has stored no sample.
    last_stored: Vec<Timestamp>,
    /// The groups that are in use, by name.
    active: BTreeMap<String, GroupState>,
    /// The names of the active groups that need advancing.
    dirty: BTreeSet<String>,
    /// The name of the group behind each subscription on `LinkId::Groups`.
    subscriptions: BTreeMap<SubscriptionId, String>,
    last_subscription_id: u64,
    /// The groups of MQTT shared subscriptions that have no member, each with the time at which it
    /// was first found so.
    deserted: BTreeMap<String, Timestamp>,
    /// When members' timeouts are next checked.
    tick_at: Moment,
    /// The groups that have a retry due before then, and when.
    retry_timers: BTreeMap<String, Moment>,
    /// When unused groups are next looked for.
    sweep_at: Moment,
    /// Whether the links to all other nodes can take more work for members.
    peers_have_room: bool,
    /// What the next `advance` returns.
    outputs: Vec<GroupOutput>,
}

impl GroupCoordinator {
    /// `heads` has the present head of each lane.
    pub(crate) fn new(config: BrokerConfig, heads: Vec<Timestamp>) -> Self {
        Self {
            config,
            leader_since: vec![Moment::NEVER; heads.len()],
            last_stored: heads,
            active: BTreeMap::new(),
            dirty: BTreeSet::new(),
            subscriptions: BTreeMap::new(),
            last_subscription_id: 0,
            deserted: BTreeMap::new(),
            tick_at: Moment::NEVER,
            retry_timers: BTreeMap::new(),
            sweep_at: Moment::default(),
            peers_have_room: true,
            outputs: Vec::new(),
        }
    }

    /// Calls `act` on the state of the named group, which is created if need be and is marked
    /// dirty. This broker must be the ready leader of the group's lane.
    fn with_group(
        &mut self,
        name: &str,
        lanes: &[Lane],
        io: &dyn IoContext,
        act: impl FnOnce(&mut GroupState, &ConsumerGroups, &mut GroupContext<'_>),
    ) {
        let lane = home_lane(name, lanes.len() as u8);
        let member_timeout = self.config.history.member_timeout;
        self.deserted.remove(name);
        self.tick_at = self.tick_at.min(io.now() + member_timeout / HEARTBEATS_PER_TIMEOUT);
        let mut context = GroupContext {
            lane,
            lanes,
            now: io.now(),
            time: io.time(),
            config: &self.config.history,
            limits: &self.config.limits,
            epochs: &self.config.epochs,
            last_stored: &self.last_stored,
            knows_members: io.now() >= self.leader_since[lane.index()] + member_timeout,
            peers_have_room: self.peers_have_room,
            memory: io.memory(),
            last_subscription_id: &mut self.last_subscription_id,
            outputs: &mut self.outputs,
        };
        if !self.active.contains_key(name) {
            self.active.insert(name.to_owned(), GroupState::new(name));
        }
        let group = self.active.get_mut(name).expect("the group was just made active");
        let lane_state = match lanes[lane.index()].leader_state() {
            Some(state) => state,
            None if Bug::LeadBeforeApplied.is_planted() => lanes[lane.index()].state(),
            None => unreachable!("only a ready leader decides on a group"),
        };
        let old_subscriptions = group.subscription_ids();
        act(group, &lane_state.groups, &mut context);
        group.update_memory_lease();
        if group.subscription_ids() != old_subscriptions {
            for id in old_subscriptions.into_iter().flatten() {
                self.subscriptions.remove(&id);
            }
            for id in group.subscription_ids().into_iter().flatten() {
                self.subscriptions.insert(id, name.to_owned());
            }
        }
        if !self.dirty.contains(name) {
            self.dirty.insert(name.to_owned());
        }
    }

    /// Passes a client's request to its group. A broker that is not the lane's ready leader, or
    /// does not know cluster time, drops the request, since the client repeats it until it gets a
    /// response.
    pub(crate) fn handle_request(
        &mut self,
        from: Caller,
        request: GroupRequest,
        lanes: &[Lane],
        io: &dyn IoContext,
    ) {
        let lane = &lanes[home_lane(&request.name, lanes.len() as u8).index()];
        if lane.leader_state().is_some() && io.knows_time() {
            self.with_group(&request.name.clone(), lanes, io, |group, groups, context| {
                group.handle_request(from, request, groups, context)
            });
        }
    }

    /// Whether the group's holder is among its present members, and how many other members it has.
    pub fn membership(&self, name: &str, group: &ConsumerGroup) -> (bool, usize) {
        self.active.get(name).map_or((false, 0), |state| state.membership(group))
    }

    /// The lane has stored, or may have stored, samples through `time`.
    pub(crate) fn handle_stored(&mut self, lane: LaneId, time: Timestamp) {
        self.last_stored[lane.index()] = time;
    }

    /// The group's lane has applied a change to it.
    pub(crate) fn handle_change_applied(&mut self, name: &str, lanes: &[Lane], io: &dyn IoContext) {
        if self.active.contains_key(name) {
            self.with_group(name, lanes, io, GroupState::handle_change_applied);
        }
    }

    /// The lane's leader or term has changed, so all that is known of its groups is dropped.
    pub(crate) fn handle_leader_change(&mut self, lane: LaneId, now: Moment) {
        let lane_count = self.leader_since.len() as u8;
        let is_of_lane = |name: &str| home_lane(name, lane_count) == lane;
        self.leader_since[lane.index()] = now;
        self.active.retain(|name, _| !is_of_lane(name));
        self.dirty.retain(|name| !is_of_lane(name));
        self.deserted.retain(|name, _| !is_of_lane(name));
        self.outputs.retain(|output| !matches!(output, GroupOutput::Propose(to, _) if *to == lane));
        for (&id, name) in &self.subscriptions {
            if is_of_lane(name) {
                self.outputs.push(GroupOutput::Unsubscribe(id));
            }
        }
        self.subscriptions.retain(|_, name| !is_of_lane(name));
    }

    /// The peer is suspected or its link is new, so messages to and from its clients may have been
    /// lost.
    pub(crate) fn handle_peer_disruption(&mut self, peer: NodeId, now: Moment) {
        for group in self.active.values_mut() {
            group.handle_peer_disruption(peer, now);
        }
        self.dirty.extend(self.subscriptions.values().cloned());
    }

    pub(crate) fn deadline(&self) -> Moment {
        if self.dirty.is_empty() && self.outputs.is_empty() {
            self.retry_timers.values().copied().fold(self.tick_at.min(self.sweep_at), Moment::min)
        } else {
            Moment(0)
        }
    }

    /// Takes what delivery has sent to shared groups, runs timers, and advances the dirty groups.
    /// Returns everything that groups have asked for since the last call.
    pub(crate) fn advance(&mut self, lanes: &[Lane], io: &mut dyn IoContext) -> Vec<GroupOutput> {
        if !self.subscriptions.is_empty() {
            self.peers_have_room = io.map().members.iter().all(|peer| has_room(peer.id, io));
        }
        while let Some(message) = io.poll_group_link() {
            if let Some(id) = message.subscription()
                && let Some(name) = self.subscriptions.get(&id).cloned()
            {
                self.with_group(&name, lanes, io, |group, groups, context| {
                    group.handle_delivery(message, groups, context)
                });
            }
        }
        if io.now() >= self.tick_at {
            let stalled = io.now() - self.tick_at;
            self.tick_at = Moment::NEVER;
            for name in Vec::from_iter(self.active.keys().cloned()) {
                self.with_group(&name, lanes, io, |group, groups, context| {
                    group.tick(stalled, groups, context)
                });
            }
        }
        if io.now() >= self.sweep_at {
            self.expire_unused_groups(lanes, io);
        }
        self.retry_timers.retain(|name, &mut at| {
            if io.now() >= at && self.active.contains_key(name) {
                self.dirty.insert(name.clone());
            }
            io.now() < at
        });
        while let Some(name) = self.dirty.first().cloned() {
            self.with_group(&name, lanes, io, |group, groups, context| {
                group.advance(groups, context);
                if group.is_idle() {
                    group.stop_dispatching(context);
                }
            });
            self.dirty.remove(&name);
            self.set_retry_timer(&name, io);
            if self.active[&name].is_idle() {
                self.active.remove(&name);
            }
        }
        std::mem::take(&mut self.outputs)
    }

    /// Has an active group advanced when its first retry is due, if the next tick would be too late.
    fn set_retry_timer(&mut self, name: &str, io: &dyn IoContext) {
        let Some(due) = self.active[name].next_due() else { return };
        let at = io.now() + (due - io.time()).max(MIN_RETRY_TIMER);
        if at < self.tick_at {
            self.retry_timers.insert(name.to_owned(), at);
        }
    }

    /// Removes the groups of MQTT shared subscriptions that have had no member since `before`.
    /// `keep_subscribed` gets their names first, and deletes from the set those that must stay.
    /// Call this regularly, since a group counts as deserted from the first call that finds it so.
    pub(crate) fn end_deserted_groups(
        &mut self,
        before: Timestamp,
        keep_subscribed: impl FnOnce(&mut BTreeSet<String>, &[Lane]),
        lanes: &[Lane],
        io: &dyn IoContext,
    ) {
        let names =
            lanes.iter().filter_map(Lane::leader_state).flat_map(|state| &state.mqtt_groups);
        let mut to_remove = BTreeSet::new();
        for name in names.filter(|&name| !self.active.contains_key(name)) {
            let deserted_since = *self.deserted.entry(name.clone()).or_insert(io.time());
            if deserted_since < before {
                to_remove.insert(name.clone());
            }
        }
        if !to_remove.is_empty() {
            keep_subscribed(&mut to_remove, lanes);
        }
        for name in to_remove {
            self.propose(&name, GroupChange::Remove, lanes, io);
        }
    }

    /// Expires the groups that nobody has used, and removes those that expired long ago. A new
    /// leader first gives members time to come back.
    fn expire_unused_groups(&mut self, lanes: &[Lane], io: &dyn IoContext) {
        let Some(expiry) = self.config.history.name_expiry else {
            self.sweep_at = Moment::NEVER;
            return;
        };
        let interval = (expiry / 4).min(Duration::from_secs(60));
        self.sweep_at = io.now() + interval;
        for (lane, leader_since) in lanes.iter().zip(self.leader_since.clone()) {
            let Some(state) = lane.leader_state() else { continue };
            if !io.knows_time() || io.now() < leader_since + 4 * interval {
                continue;
            }
            for (name, group) in &state.groups.all {
                let (max_idle, change) = if group.is_expired {
                    (EXPIRIES_REMEMBERED * expiry, GroupChange::Remove)
                } else {
                    (expiry, GroupChange::Expire)
                };
                // The group's last use may have been a while after the last one that was saved.
                let due = io.age_lag().end_of(group.last_used, max_idle + max_unsaved_use(expiry));
                if io.time() >= due && !self.active.contains_key(name) {
                    self.propose(name, change, lanes, io);
                }
            }
        }
    }

    /// Proposes an expiry or a removal. The group must have no other change pending.
    fn propose(&mut self, name: &str, change: GroupChange, lanes: &[Lane], io: &dyn IoContext) {
        self.with_group(name, lanes, io, |group, _, context| {
            group.propose_and_free_keys(change, context)
        });
    }
}

/// Whether the link to the peer can take more work for members.
fn has_room(peer: NodeId, io: &dyn IoContext) -> bool {
    let backlogs =
        Priority::all().filter_map(|priority| io.peer_backlog(peer, Stream::Samples(priority)));
    backlogs.sum::<usize>() < MAX_PEER_BACKLOG_BYTES
}
