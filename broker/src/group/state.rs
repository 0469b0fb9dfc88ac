//! The coordinator's state for one consumer group that is in use: who its members are, and what to
//! commit next.
//!
//! At most one change to the group is proposed and not yet applied. Admin requests, cursors and
//! steps that come meanwhile wait here. A member is known by its *caller* number, which its client
//! draws at random.
//!
//! An *admin request* is a join, a seek or a deletion. A group's *generation* changes when it is made,
//! updated or moved by a seek, which ends its earlier members. A *snapshot* is the response that
//! tells a member how the committed group stands.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tidings_protocol::planted::Bug;
use tidings_protocol::wire::{
    GroupKind, GroupOperation, GroupRequest, GroupResponse, GroupSnapshot, HolderReport,
    MemberHeartbeat, Refusal, SavedState, StandbyWishes, ToClient,
};
use tidings_protocol::{Batch, Cursor, LaneId, Moment, NodeId, SubscriptionId, Timestamp};

use super::admin_request::{Decision, decide, no_such_group};
use super::context::{Caller, GroupContext, GroupOutput, HEARTBEATS_PER_TIMEOUT, max_unsaved_use};
use super::dispatcher::Dispatcher;
use super::redrive::{Redrive, RedriveAction, redrive_topic};
use super::steps::WaitingStep;
use crate::log::{ConsumerGroup, ConsumerGroups, Content, GroupChange, Route};

/// While this many admin requests wait, further ones are dropped, and their clients repeat them.
const MAX_WAITING_REQUESTS: usize = 64;
/// A shared group's member gets at most this many ranges of the cursor, which it only shows.
const MAX_SHOWN_RANGES: usize = 16;

/// Where responses to a caller go.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Address {
    route: Route,
    id: SubscriptionId,
}

/// A member, as its latest heartbeat describes it.
#[derive(Debug)]
struct Member {
    address: Address,
    /// When this coordinator first heard from the member. Of equally preferred standbys, the
    /// earliest is appointed first.
    joined_at: Moment,
    heard_at: Moment,
    heartbeat_number: u64,
    /// Rises each time that the member fails over to another broker.
    failovers: u32,
    /// The generation of the group that the member joined.
    generation: u64,
    /// The member's fencing number, if it believes that it is the holder.
    fence: Option<u64>,
    is_leaving: bool,
    wishes: StandbyWishes,
}

/// One active group at its coordinator.
#[derive(Debug, Default)]
pub struct GroupState {
    name: String,
    /// Whether a change is proposed and not yet applied.
    has_pending_change: bool,
    /// The admin requests to decide on once that change is applied, one for each caller.
    waiting_requests: Vec<(Caller, GroupRequest)>,
    /// By caller number.
    members: BTreeMap<u64, Member>,
    /// The fencing number, serial and cursor from a holder's latest heartbeat, until they are
    /// saved.
    unsaved_cursor: Option<HolderReport>,
    /// The holder's latest step, until it is proposed.
    unsaved_step: Option<WaitingStep>,
    /// Only for a shared group.
    dispatcher: Option<Dispatcher>,
    /// The redrive in progress, and where its caller is. Other callers repeat theirs until it has ended.
    redrive: Option<(Address, Box<Redrive>)>,
    /// Whether the last change that was proposed was a redrive's.
    was_redrive_last: bool,
}

impl GroupState {
    pub fn new(name: &str) -> Self {
        Self { name: name.to_owned(), ..Self::default() }
    }

    /// Whether the coordinator may drop this state.
    pub fn is_idle(&self) -> bool {
        !self.has_pending_change && self.members.is_empty() && self.redrive.is_none()
    }

    /// The subscriptions with which a shared group reads its samples, and a redrive the dead letters.
    pub fn subscription_ids(&self) -> [Option<SubscriptionId>; 2] {
        [
            self.dispatcher.as_ref().map(Dispatcher::subscription_id),
            self.redrive.as_ref().map(|(_, redrive)| redrive.subscription_id()),
        ]
    }

    /// The cluster time at which a shared group's first waiting retry is due.
    pub fn next_due(&self) -> Option<Timestamp> {
        self.dispatcher.as_ref()?.next_due()
    }

    /// Charges a shared group's backlog to the memory budget. Call this after anything that may
    /// change it.
    pub fn update_memory_lease(&mut self) {
        if let Some(dispatcher) = &mut self.dispatcher {
            dispatcher.update_memory_lease();
        }
    }

    /// Whether the holder is among the members, and how many others there are. Members that are
    /// leaving do not count.
    pub fn membership(&self, group: &ConsumerGroup) -> (bool, usize) {
        let has_holder = self.members.get(&group.holder).is_some_and(|member| !member.is_leaving);
        let staying = self.members.values().filter(|member| !member.is_leaving).count();
        (has_holder, staying - usize::from(has_holder))
    }

    /// Checks the caller's rights, and then acts on a heartbeat, a step, a redrive or an admin
    /// request. Of steps, only the holder's newest is kept, for `advance` to propose.
    pub fn handle_request(
        &mut self,
        from: Caller,
        request: GroupRequest,
        groups: &ConsumerGroups,
        context: &mut GroupContext<'_>,
    ) {
        let address = Address { route: from.route, id: request.id };
        let caller = request.caller;
        let group = groups.all.get(&self.name);
        if let Some(group) = group
            && let Err(refusal) = group.authorize(&request, &from.grant)
        {
            // The client repeats its request, so a denial waits until its broker is sure of the
            // user's rights.
            if from.grant.may_be_stale {
                return;
            }
            if self.members.get(&caller).is_some_and(|member| member.address == address) {
                self.members.remove(&caller);
                if let Some(dispatcher) = &mut self.dispatcher {
                    dispatcher.handle_lost_member(caller, context.time);
                }
            }
            respond(address, caller, GroupResponse::Ended(refusal), context);
            return;
        }
        match request.operation {
            GroupOperation::Heartbeat(heartbeat) => {
                self.handle_heartbeat(address, caller, heartbeat, groups, context)
            }
            GroupOperation::Step(step) => {
                if self.unsaved_step.as_ref().is_none_or(|old| old.is_older_than(&step))
                    && let Some(group) = group.filter(|group| group.holder == caller)
                {
                    self.unsaved_step =
                        Some(WaitingStep::new(step, &self.name, group, &from.grant));
                }
            }
            GroupOperation::Redrive { through, filter } => {
                let asked = (through.position.floor(context.lane), filter.as_deref());
                if let Err(refusal) = self.handle_redrive(address, caller, asked, group, context) {
                    respond(address, caller, GroupResponse::Ended(refusal), context);
                }
            }
            _ => self.handle_admin_request(from, request, groups, context),
        }
    }

    /// Starts a redrive of the dead letters through a time that pass a filter, unless one is running.
    fn handle_redrive(
        &mut self,
        address: Address,
        caller: u64,
        (through, filter): (Timestamp, Option<&str>),
        group: Option<&ConsumerGroup>,
        context: &mut GroupContext<'_>,
    ) -> Result<(), Refusal> {
        match &mut self.redrive {
            Some((known, running)) if running.caller() == caller => *known = address,
            Some(_) => {}
            // The caller has seen more of the lane than this coordinator, which may have been deposed.
            None if through > context.lanes[context.lane.index()].state().head => {}
            None => {
                let group = group.ok_or_else(|| no_such_group(&self.name))?;
                let redrive =
                    Redrive::start(&self.name, group, caller, (through, filter), context)?;
                self.redrive = Some((address, redrive.into()));
            }
        }
        Ok(())
    }

    /// Proposes the redrive's next copies, or responds to its caller once there are no more.
    fn advance_redrive(&mut self, context: &mut GroupContext<'_>) {
        let Some((address, redrive)) = &mut self.redrive else { return };
        match redrive.next_action(&self.name, context) {
            RedriveAction::Propose(change, copies) => self.propose(change, copies, context),
            RedriveAction::Finish(response) => {
                respond(*address, redrive.caller(), response, context);
                self.stop_redrive(context);
            }
            RedriveAction::Wait => {}
        }
    }

    fn stop_redrive(&mut self, context: &mut GroupContext<'_>) {
        if let Some((_, redrive)) = self.redrive.take() {
            context.outputs.push(GroupOutput::Unsubscribe(redrive.subscription_id()));
        }
    }

    /// Decides on a join, seek or deletion. It gets its response at once if it needs no change and
    /// none is pending. Otherwise it waits, and is decided again once the pending change is
    /// applied.
    fn handle_admin_request(
        &mut self,
        from: Caller,
        request: GroupRequest,
        groups: &ConsumerGroups,
        context: &mut GroupContext<'_>,
    ) {
        let address = Address { route: from.route, id: request.id };
        let caller = request.caller;
        if !self.has_pending_change {
            match decide(&request, &from, groups, context) {
                Decision::Propose(change) => match request.operation {
                    GroupOperation::Seek { state: Some(SavedState::Reset), .. }
                        if !Bug::KeysSurviveReset.is_planted() =>
                    {
                        self.propose_and_free_keys(change, context)
                    }
                    GroupOperation::Delete { .. } => self.propose_and_free_keys(change, context),
                    _ => self.propose(change, Vec::new(), context),
                },
                Decision::Respond(response) => {
                    respond(address, caller, response, context);
                    return;
                }
                Decision::Granted => {
                    let snapshot = self.snapshot(caller, &groups.all[&self.name], true, context);
                    respond(address, caller, snapshot, context);
                    return;
                }
            }
        }
        self.waiting_requests.retain(|(_, earlier)| earlier.caller != caller);
        if self.waiting_requests.len() < MAX_WAITING_REQUESTS {
            self.waiting_requests.push((from, request));
        }
    }

    /// Proposes a reset, an expiry or a deletion. The same entry ends the group's changelog, if it has one.
    pub fn propose_and_free_keys(&mut self, change: GroupChange, context: &mut GroupContext<'_>) {
        let end = context.changelog(&self.name).map(|changelog| changelog.end_batch(context.time));
        self.propose(change, Vec::from_iter(end), context);
    }

    /// Proposes a change to the group, with the batches that are stored in the same entry.
    fn propose(
        &mut self,
        change: GroupChange,
        batches: Vec<Batch>,
        context: &mut GroupContext<'_>,
    ) {
        debug_assert!(!self.has_pending_change, "a group has one pending change at most");
        self.has_pending_change = true;
        self.was_redrive_last = matches!(change, GroupChange::Redrive { .. });
        let content = Content::for_group(self.name.clone(), change, batches);
        context.outputs.push(GroupOutput::Propose(context.lane, content));
    }

    /// The committed group as `caller` may see it. `with_cursor` adds the cursor and any stage's
    /// state, which only a caller that has just joined or been appointed needs.
    fn snapshot(
        &self,
        caller: u64,
        group: &ConsumerGroup,
        with_cursor: bool,
        context: &GroupContext<'_>,
    ) -> GroupResponse {
        let is_shared = matches!(group.spec.kind, GroupKind::Shared(_));
        let max_ranges = if is_shared { MAX_SHOWN_RANGES } else { usize::MAX };
        let reads_redriven = with_cursor && group.spec.kind == GroupKind::Standby;
        GroupResponse::Snapshot(Box::new(GroupSnapshot {
            generation: group.generation,
            fence: group.fence,
            holder: group.holder,
            saved_serial: group.saved_serial,
            cursor: with_cursor.then(|| group.cursor.with_max_ranges(max_ranges)),
            redrive_topic: reads_redriven
                .then(|| redrive_topic(&self.name, group, context).ok())
                .flatten(),
            state: if with_cursor { group.step_state.state.clone() } else { None },
            missed_span: if group.holder == caller { group.missed_span } else { None },
            min_valid_ticket: self
                .dispatcher
                .as_ref()
                .map_or(0, |dispatcher| dispatcher.min_valid_ticket(caller)),
            heartbeat_interval: heartbeat_interval(group, context),
            changelog: context.changelog(&self.name).cloned(),
            rank: self.rank_of(caller).filter(|_| context.knows_members),
        }))
    }

    /// For a member with an id, its place among the distinct ids of the members that are not leaving, and
    /// the number of those.
    fn rank_of(&self, caller: u64) -> Option<(u32, u32)> {
        let own = self.members.get(&caller).filter(|member| !member.is_leaving)?;
        let own_id = own.wishes.member_id.as_ref()?;
        let staying = self.members.values().filter(|member| !member.is_leaving);
        let ids =
            BTreeSet::from_iter(staying.filter_map(|member| member.wishes.member_id.as_ref()));
        Some((ids.iter().take_while(|&&id| id < own_id).count() as u32, ids.len() as u32))
    }

    /// Whether some member of a standby group has a preference, so that the group may move among live
    /// members.
    fn has_preferences(&self) -> bool {
        self.members.values().any(|member| member.wishes.preference.is_some())
    }

    /// Sends a member the committed group. A standby group's member gets the cursor too, if its role has
    /// changed or it has asked for that.
    fn send_snapshot(&self, caller: u64, group: &ConsumerGroup, context: &mut GroupContext<'_>) {
        let member = &self.members[&caller];
        let has_new_role = member.fence != (group.holder == caller).then_some(group.fence);
        let with_cursor =
            group.spec.kind == GroupKind::Standby && (has_new_role || member.wishes.needs_cursor);
        let snapshot = self.snapshot(caller, group, with_cursor, context);
        respond(member.address, caller, snapshot, context);
    }

    /// The committed group, or why a member with this generation and fencing number must stop. If it
    /// `may_stand_by`, a standby group's member goes on although the group has a newer holder.
    fn check_not_fenced<'a>(
        &self,
        generation: u64,
        fence: Option<u64>,
        may_stand_by: bool,
        groups: &'a ConsumerGroups,
    ) -> Result<&'a ConsumerGroup, Refusal> {
        let fenced = |what: &str| Err(Refusal::Fenced(format!("fenced: {:?} {what}", self.name)));
        let Some(group) = groups.all.get(&self.name) else { return fenced("has been deleted") };
        if group.is_expired {
            fenced("has expired")
        } else if group.generation != generation {
            fenced("has been updated, moved or made anew")
        } else if fence.is_some_and(|fence| fence != group.fence)
            && !(may_stand_by && group.spec.kind == GroupKind::Standby)
            && !Bug::NoHolderFencing.is_planted()
        {
            fenced("has a newer holder")
        } else {
            Ok(group)
        }
    }

    /// Makes the caller a member, or keeps it one, and responds with a snapshot.
    fn handle_heartbeat(
        &mut self,
        address: Address,
        caller: u64,
        mut heartbeat: MemberHeartbeat,
        groups: &ConsumerGroups,
        context: &mut GroupContext<'_>,
    ) {
        let MemberHeartbeat {
            generation,
            sequence: number,
            connection_epoch: failovers,
            is_leaving,
            ..
        } = heartbeat;
        let holder_cursor = heartbeat.holder.take();
        let wishes = std::mem::take(&mut heartbeat.wishes);
        let fence = holder_cursor.as_ref().map(|report| report.fence);
        if generation.max(fence.unwrap_or(0)) > groups.last_fence {
            // The member knows more than this coordinator, which must have been deposed.
            return;
        }
        let member_count = self.members.len() + usize::from(!self.members.contains_key(&caller));
        let within_limit = context.limits.check_members(member_count).map_err(Refusal::from);
        let may_stand_by = fence.is_some()
            && !is_leaving
            && (wishes.preference.is_some() || self.has_preferences());
        let checked = self.check_not_fenced(generation, fence, may_stand_by, groups);
        let group = match within_limit.and(checked) {
            Ok(group) => group,
            Err(refusal) => {
                respond(address, caller, GroupResponse::Ended(refusal), context);
                return;
            }
        };
        let known = self.members.get(&caller);
        let is_late = known.is_some_and(|member| number < member.heartbeat_number);
        let has_moved =
            known.is_some_and(|member| member.address != address || member.failovers != failovers);
        if !is_late {
            let member = Member {
                address,
                joined_at: known.map_or(context.now, |member| member.joined_at),
                heard_at: context.now,
                heartbeat_number: number,
                failovers,
                generation,
                fence,
                is_leaving,
                wishes,
            };
            self.members.insert(caller, member);
            if holder_cursor.is_some() && (fence == Some(group.fence) || !may_stand_by) {
                self.unsaved_cursor = holder_cursor;
            }
        }
        if let GroupKind::Shared(options) = &group.spec.kind {
            let dispatcher = self
                .dispatcher
                .get_or_insert_with(|| Dispatcher::start(&self.name, group, options, context));
            dispatcher.handle_heartbeat(caller, heartbeat, is_late, group, context);
            if has_moved && !is_late {
                dispatcher.resend(caller);
            }
        }
        self.send_snapshot(caller, group, context);
    }

    /// The pending change has been applied. Members that it fences are ended, the holder and any
    /// former holder hear of it, and the waiting requests are decided.
    pub fn handle_change_applied(
        &mut self,
        groups: &ConsumerGroups,
        context: &mut GroupContext<'_>,
    ) {
        self.has_pending_change = false;
        let has_preferences = self.has_preferences();
        let mut holders = Vec::new();
        for (caller, member) in std::mem::take(&mut self.members) {
            let may_stand_by = has_preferences && !member.is_leaving;
            match self.check_not_fenced(member.generation, member.fence, may_stand_by, groups) {
                Ok(group) => {
                    let holds_or_held = group.holder == caller || member.fence.is_some();
                    if holds_or_held && self.dispatcher.is_none() {
                        holders.push((caller, group));
                    }
                    self.members.insert(caller, member);
                }
                Err(refusal) => {
                    respond(member.address, caller, GroupResponse::Ended(refusal), context)
                }
            }
        }
        // A snapshot ranks its member among all the others, so those must be back first.
        for (caller, group) in holders {
            self.send_snapshot(caller, group, context);
        }
        match (&mut self.dispatcher, groups.all.get(&self.name)) {
            (Some(dispatcher), Some(group))
                if dispatcher.generation() == group.generation && !group.is_expired =>
            {
                dispatcher.handle_saved(group)
            }
            _ => self.stop_dispatching(context),
        }
        // If the group has changed under a redrive, its caller's next repeat is decided afresh.
        if let Some((_, redrive)) = &self.redrive
            && !groups.all.get(&self.name).is_some_and(|group| redrive.is_for(group))
        {
            self.stop_redrive(context);
        }
        for (from, request) in std::mem::take(&mut self.waiting_requests) {
            self.handle_request(from, request, groups, context);
        }
    }

    /// Ends a shared group's subscription and drops its backlog.
    pub fn stop_dispatching(&mut self, context: &mut GroupContext<'_>) {
        if let Some(dispatcher) = self.dispatcher.take() {
            context.outputs.push(GroupOutput::Unsubscribe(dispatcher.subscription_id()));
        }
    }

    /// Takes a message that delivery has sent to the subscription of a shared group or a redrive.
    pub fn handle_delivery(
        &mut self,
        message: ToClient,
        groups: &ConsumerGroups,
        context: &mut GroupContext<'_>,
    ) {
        if let Some((_, redrive)) = &mut self.redrive
            && message.subscription() == Some(redrive.subscription_id())
        {
            redrive.handle_delivery(message);
            return;
        }
        let is_confirmation = matches!(message, ToClient::Subscribed { .. });
        if let Some(dispatcher) = &mut self.dispatcher
            && let Err(refusal) = dispatcher.handle_delivery(message, context)
        {
            for (caller, member) in std::mem::take(&mut self.members) {
                respond(member.address, caller, GroupResponse::Ended(refusal.clone()), context);
            }
            self.stop_dispatching(context);
        }
        if is_confirmation && let Some(group) = groups.all.get(&self.name) {
            for &caller in self.members.keys() {
                self.send_snapshot(caller, group, context);
            }
        }
    }

    /// The members on that peer get a whole timeout to reach the coordinator another way, and are
    /// sent their work again.
    pub fn handle_peer_disruption(&mut self, peer: NodeId, now: Moment) {
        for (&caller, member) in &mut self.members {
            if member.address.route.broker == peer {
                member.heard_at = now;
                if let Some(dispatcher) = &mut self.dispatcher {
                    dispatcher.resend(caller);
                }
            }
        }
    }

    /// Drops silent members and takes back overdue work. `stalled` is how late this call is, which
    /// does not count against members.
    pub fn tick(
        &mut self,
        stalled: Duration,
        groups: &ConsumerGroups,
        context: &mut GroupContext<'_>,
    ) {
        let timeout = match groups.all.get(&self.name) {
            Some(group) => HEARTBEATS_PER_TIMEOUT * heartbeat_interval(group, context),
            None => Duration::ZERO,
        };
        self.members.retain(|&caller, member| {
            member.heard_at = context.now.min(member.heard_at + stalled);
            let is_alive = context.now < member.heard_at + timeout;
            if !is_alive && let Some(dispatcher) = &mut self.dispatcher {
                dispatcher.handle_lost_member(caller, context.time);
            }
            is_alive
        });
        if let Some(dispatcher) = &mut self.dispatcher {
            dispatcher.tick(context);
        }
    }

    /// Proposes the next change, if none is pending: a step, else a save, else a new holder. A
    /// redrive takes turns with those. Then gives out a shared group's work.
    pub fn advance(&mut self, groups: &ConsumerGroups, context: &mut GroupContext<'_>) {
        let Some(group) = groups.all.get(&self.name) else { return };
        if !self.has_pending_change && !self.was_redrive_last {
            self.advance_redrive(context);
        }
        if !self.has_pending_change {
            self.propose_step(group, context);
        }
        if !self.has_pending_change {
            self.propose_save(group, context);
        }
        if !self.has_pending_change
            && group.spec.kind == GroupKind::Standby
            && context.knows_members
            && let Some(successor) = self.standby_to_appoint(group)
        {
            self.propose(GroupChange::Put(group.passed_to(successor).into()), Vec::new(), context);
        }
        if !self.has_pending_change {
            self.advance_redrive(context);
        }
        let Some(dispatcher) = &mut self.dispatcher else { return };
        if context.knows_members {
            dispatcher.dispatch(context);
        }
        for (caller, response) in dispatcher.take_responses() {
            if let Some(member) = self.members.get(&caller) {
                respond(member.address, caller, response, context);
            }
        }
    }

    /// The member that should become the holder of a standby group, if the holder has gone, is leaving or
    /// has a lower preference. Of the members with the highest preference, that is the first to have joined.
    fn standby_to_appoint(&self, group: &ConsumerGroup) -> Option<u64> {
        let preference = |member: &Member| member.wishes.preference.unwrap_or(0);
        let staying = self.members.iter().filter(|(_, member)| !member.is_leaving);
        let (&best, _) = staying.min_by_key(|&(&caller, member)| {
            (Reverse(preference(member)), caller != group.holder, member.joined_at)
        })?;
        (best != group.holder).then_some(best)
    }

    /// Proposes the waiting step if it is new and under the present fencing number, and otherwise
    /// drops it.
    fn propose_step(&mut self, group: &ConsumerGroup, context: &mut GroupContext<'_>) {
        if let Some(step) = self.unsaved_step.take_if(|step| step.is_ready(context))
            && let Some((change, batches)) = step.into_change(&self.name, group, context)
        {
            self.propose(change, batches, context);
        }
    }

    /// Proposes to save the group's cursor if a shared group's dispatcher asks for that, if the
    /// holder has sent a cursor with a new serial number, or if a routine save is due.
    fn propose_save(&mut self, group: &ConsumerGroup, context: &mut GroupContext<'_>) {
        if let Some(dispatcher) = &mut self.dispatcher {
            let is_due = |cursor: &Cursor| is_routine_save_due(group, cursor, context);
            if let Some((change, dead_letters)) =
                dispatcher.next_save(&self.name, group, is_due, context)
            {
                self.propose(change, dead_letters, context);
            }
            return;
        }
        let from_holder =
            self.unsaved_cursor.take().filter(|&HolderReport { fence, serial, .. }| {
                fence == group.fence && serial >= group.saved_serial
                    || Bug::NoHolderFencing.is_planted()
            });
        let (serial, cursor) = match from_holder {
            Some(HolderReport { serial, cursor, .. })
                if serial != group.saved_serial || is_routine_save_due(group, &cursor, context) =>
            {
                (serial, cursor)
            }
            _ if !self.members.is_empty() && is_routine_save_due(group, &group.cursor, context) => {
                (group.saved_serial, group.cursor.clone())
            }
            _ => return,
        };
        self.propose(
            GroupChange::Save { serial, cursor, attempts: Vec::new() },
            Vec::new(),
            context,
        );
    }
}

/// Whether to save `cursor` although no member waits for that. Such a save keeps a group that is in
/// use from expiring, or lets history drop samples that the group has passed over without wanting
/// them.
fn is_routine_save_due(group: &ConsumerGroup, cursor: &Cursor, context: &GroupContext<'_>) -> bool {
    let since_save = context.time - group.last_used;
    if since_save >= max_unsaved_use(context.config.name_expiry.unwrap_or(Duration::MAX)) {
        return true;
    }
    let frees_samples = |(lane, &last_stored): (LaneId, _)| {
        group.cursor.position.floor(lane) < cursor.position.floor(lane).min(last_stored)
    };
    since_save >= context.config.grace / 6
        && LaneId::all(u8::MAX).zip(context.last_stored).any(frees_samples)
}

/// How often members must send heartbeats. Nobody waits to replace the holder of a durable
/// subscription, so its heartbeats may be slow.
fn heartbeat_interval(group: &ConsumerGroup, context: &GroupContext<'_>) -> Duration {
    match group.spec.kind {
        GroupKind::Durable => {
            (context.config.name_expiry.unwrap_or(Duration::MAX) / 8).min(Duration::from_secs(1))
        }
        _ => context.config.member_timeout / HEARTBEATS_PER_TIMEOUT,
    }
}

fn respond(to: Address, caller: u64, response: GroupResponse, context: &mut GroupContext<'_>) {
    let message = ToClient::GroupResponse { id: to.id, caller, response };
    context.outputs.push(GroupOutput::Respond(to.route, message));
}
