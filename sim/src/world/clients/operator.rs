//! The operator: an administrator's program on the production client core. It adds the scenario's
//! users, changes the cluster's members when the engine says so, and runs the scenario's actions.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tidings_client_core::{Core, Error, ResponseSlot};
use tidings_protocol::access::{
    CredentialSource, Effect, Issuer, Quota, Rights, Role, UserChange, VerifiedCredential,
};
use tidings_protocol::wire::{ClusterChange, ControlRequest, ControlResponse, invitation_digest};
use tidings_protocol::{MemberState, Moment, Setting};

use super::actions::{ActionRunner, RETRY_DELAY};
use crate::history::RunRecord;
use crate::scenario::{Policy, Scenario};
use crate::world::network::join_secret_of;
use crate::world::scheduler::HostId;

/// The serial number of every user that the operator adds, which the user's certificate must match.
const USER_SERIAL: u64 = 1;

/// The credential that a node would read from the certificate of a user whom the operator has added.
pub fn credential_of(user: String) -> VerifiedCredential {
    let source = CredentialSource::Issued { serial: USER_SERIAL, issuer: Issuer::Format1 };
    VerifiedCredential::non_expiring(user, source)
}

/// The settings that the operator makes first, in order.
///
/// Each table of subscribers with denied topics has a user, and so has each table of publishers with
/// a quota. Those publishers may not set the policies, so then the operator does. Keyed clients that
/// make schedules as a user have one for their name.
pub fn operator_settings(scenario: &Scenario, policies: &[Policy]) -> VecDeque<Setting> {
    let mut settings = VecDeque::new();
    let mut add_user = |user: String, changes: [UserChange; 2]| {
        let added =
            UserChange::Add { serial: USER_SERIAL, role: Role::Client, password_hash: None };
        for change in [added].into_iter().chain(changes) {
            settings.push_back(Setting::User(user.clone(), change));
        }
    };
    let read_rights =
        |patterns: &[String]| patterns.iter().fold(Rights::default(), Rights::subscribe);
    for subscriber in &scenario.subscribers {
        if let Some(user) = scenario.user_of(subscriber) {
            let deny = UserChange::Rights(Effect::Deny, read_rights(&subscriber.denied));
            let allowed = read_rights(&subscriber.patterns).subscribe("$idle/#");
            add_user(user, [deny, UserChange::Rights(Effect::Allow, allowed)]);
        }
    }
    for spec in &scenario.publishers {
        if let Some(user) = scenario.limited_user_of(spec) {
            let allowed = spec.topics.iter().fold(Rights::default(), Rights::publish);
            let limit = UserChange::Quotas(vec![Quota::Rate(spec.quota)]);
            add_user(user, [UserChange::Rights(Effect::Allow, allowed), limit]);
        }
    }
    let schedulers =
        scenario.keyed_clients.iter().filter_map(|spec| Some((spec.user_name()?, spec)));
    for (user, spec) in BTreeMap::from_iter(schedulers) {
        let allowed = Rights::default().publish("$keyed/#");
        let readable = Rights::default().subscribe(spec.fired_pattern());
        add_user(user, [allowed, readable].map(|rights| UserChange::Rights(Effect::Allow, rights)));
    }
    if scenario.publishers.iter().any(|spec| spec.quota.is_some()) {
        settings.extend(policies.iter().map(|policy| Setting::Policy(policy.into())));
    }
    settings
}

/// The membership changes that one node still needs, which are requested one at a time.
#[derive(Default)]
struct MembershipQueue {
    changes: VecDeque<ClusterChange>,
    /// The request for the first change, while it is in flight.
    reply: Option<ResponseSlot>,
    retry_at: Duration,
    /// Whether the node has yet to join. Until then only its invitation is requested.
    awaits_join: bool,
}

impl MembershipQueue {
    /// Handles the response to the first change, if it has come. Returns whether the response is
    /// the node's invitation.
    fn poll_response(&mut self, now: Duration) -> bool {
        let Some(reply) = self.reply.take_if(|reply| reply.initialized()) else { return false };
        let change = self.changes.front_mut().expect("a change stays queued until its response");
        let mut is_invited = false;
        let is_finished = match (reply.get().expect("the reply is initialized"), change) {
            // A change of state must name the count of earlier changes, so the request is repeated
            // with the count that the coordinator gives.
            (
                Ok(ControlResponse::Conflict(changes)),
                ClusterChange::SetState { expected_changes: after, .. },
            ) => {
                *after = *changes;
                false
            }
            (Ok(_), ClusterChange::Invite { .. }) => {
                is_invited = true;
                true
            }
            // A drain is rightly refused while it would cost a majority.
            (Ok(_), _) | (_, ClusterChange::SetState { state: MemberState::Drained, .. }) => true,
            (Err(error), _) => {
                self.retry_at = now + RETRY_DELAY;
                // A node that is already gone needs no further change.
                error.to_string().contains("has no node named")
            }
        };
        if is_finished {
            self.changes.pop_front();
        }
        is_invited
    }

    /// Requests the first change, unless that is in flight or must wait.
    fn request_next(&mut self, core: &mut Core, now: Duration) {
        let Some(change) = self.changes.front() else { return };
        let is_possible = !self.awaits_join || matches!(change, ClusterChange::Invite { .. });
        if is_possible && self.reply.is_none() && now >= self.retry_at {
            self.reply = Some(core.start_request(ControlRequest::ChangeCluster(change.clone())).1);
        }
    }
}

/// The operator's outstanding work. Its times count from when publishing began.
#[derive(Default)]
pub struct Operator {
    membership: BTreeMap<HostId, MembershipQueue>,
    /// The settings that are yet to be confirmed, which are requested one at a time.
    settings: VecDeque<Setting>,
    /// The request for the first setting, while it is in flight.
    setting_reply: Option<ResponseSlot>,
    retry_setting_at: Duration,
    /// Nodes whose join tokens are ready, until the engine takes them.
    invited: Vec<HostId>,
    actions: ActionRunner,
}

impl Operator {
    /// `joiners` are the nodes that will join after the cluster is founded. `settings` are made first, in
    /// order.
    pub fn new(joiners: impl Iterator<Item = HostId>, settings: VecDeque<Setting>) -> Self {
        let awaiting_join =
            |node| (node, MembershipQueue { awaits_join: true, ..MembershipQueue::default() });
        Self { settings, membership: joiners.map(awaiting_join).collect(), ..Self::default() }
    }

    /// Queues the node's invitation, ahead of any change that waits for the node to join.
    pub fn invite(&mut self, node: HostId) {
        let change = ClusterChange::Invite {
            invitation: invitation_digest(join_secret_of(node)),
            valid_for: Duration::from_secs(86_400),
        };
        self.membership.entry(node).or_default().changes.push_front(change);
    }

    /// Notes that the node has joined, so that the changes queued for it can be requested.
    pub fn handle_joined(&mut self, node: HostId) {
        self.membership.entry(node).or_default().awaits_join = false;
    }

    /// Queues a drain, resumption or removal of the node.
    pub fn set_state(&mut self, node: HostId, state: MemberState) {
        let change =
            ClusterChange::SetState { name: format!("n{}", node + 1), state, expected_changes: 0 };
        self.membership.entry(node).or_default().changes.push_back(change);
    }

    /// The nodes whose invitations have been confirmed since the last call.
    pub fn take_invited(&mut self) -> Vec<HostId> {
        std::mem::take(&mut self.invited)
    }

    /// Whether all users and policies are committed.
    pub fn has_made_settings(&self) -> bool {
        self.settings.is_empty()
    }

    /// Whether all settings and membership changes are made, and every node has joined.
    pub fn has_made_changes(&self) -> bool {
        self.has_made_settings()
            && self.membership.values().all(|queue| queue.changes.is_empty() && !queue.awaits_join)
    }

    /// Advances the settings and the membership changes. Returns when the next retry is due.
    pub fn make_changes(&mut self, core: &mut Core, now: Duration) -> Option<Duration> {
        self.make_settings(core, now);
        for (&node, queue) in &mut self.membership {
            if queue.poll_response(now) {
                self.invited.push(node);
            }
            queue.request_next(core, now);
        }
        let retries = self.membership.values().map(|queue| queue.retry_at);
        retries.chain([self.retry_setting_at]).filter(|&at| at > now).min()
    }

    /// Requests the settings one at a time, and repeats a failed request after `RETRY_DELAY`.
    fn make_settings(&mut self, core: &mut Core, now: Duration) {
        if let Some(reply) = self.setting_reply.take_if(|reply| reply.initialized()) {
            if reply.get().is_some_and(Result::is_ok) {
                self.settings.pop_front();
            } else {
                self.retry_setting_at = now + RETRY_DELAY;
            }
        }
        if let Some(setting) = self.settings.front()
            && self.setting_reply.is_none()
            && now >= self.retry_setting_at
        {
            self.setting_reply =
                Some(core.start_request(ControlRequest::Configure(setting.clone())).1);
        }
    }

    /// Advances the scenario's actions. Returns when the next action or retry is due.
    pub fn run_actions(
        &mut self,
        core: &mut Core,
        scenario: &Scenario,
        history: &mut RunRecord,
        now: Duration,
        moment: Moment,
    ) -> Option<Duration> {
        self.actions.act(core, scenario, history, now, moment)
    }

    /// Why an action last failed, if any has.
    pub fn last_action_error(&self) -> Option<&Error> {
        self.actions.last_error()
    }

    /// The bytes of the backup, which are complete once its action has ended.
    pub fn backup(&self) -> &[u8] {
        self.actions.backup()
    }
}
