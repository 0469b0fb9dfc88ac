//! One member of a durable subscription or group, and its exchange with the group coordinator.
//!
//! The member finds its starting point with a probe, and then joins. A holder or a hot standby
//! reads through an [`Inbox`] of its own, while a member of a shared group is assigned samples. Any
//! message may be lost, so the member repeats its whole state in regular heartbeats.
//!
//! A probe is a short-lived subscription that only turns the requested start into a cursor. A hot
//! standby is a member of a standby group that receives samples while it is not active. A snapshot is
//! the coordinator's report of the group's state.

use std::collections::BTreeMap;

use bytes::Bytes;
use tidings_protocol::wire::{
    Gap, GapReason, GroupKind, GroupOperation, GroupRequest, GroupResponse, GroupSnapshot,
    Redriven, Scope, SkipReason, Step, ToBroker, ToClient, Until, Welcome, WorkOutcome,
    WorkRefusal,
};
use tidings_protocol::{Cursor, Moment, Stamp, SubscriptionId, Timestamp, Track};

use super::heartbeats::Heartbeats;
use super::holder::{FormerSerials, Holder, moved};
use super::join::{JoinAttempt, check_membership};
use super::known_group::{KnownGroup, StoredKeys};
use super::step::StepHeader;
use super::worker::GroupWorker;
use crate::error::Error;
use crate::event::{Event, EventQueue};
use crate::sample::{Delivered, MemberRole, PendingConfirmation};
use crate::subscribe::{Clocks, ConnectionTimes, GroupIntent, Inbox, Item, Membership, Request};

/// How many unacknowledged samples a member of a shared group may have, unless the request says
/// otherwise.
const DEFAULT_WORKER_CAPACITY: usize = 64;
/// Each inbox of a member has an id of its own: the member's id in this many low bits, and the
/// inbox's number above them.
pub const MEMBER_ID_BITS: u32 = 48;

/// How far the member has come in joining, and then its role in the group.
#[derive(Debug)]
enum Phase {
    /// A probe subscription is turning the requested start into a cursor.
    Probing,
    /// The member repeats its first request until the coordinator accepts or refuses it.
    Joining(JoinAttempt),
    /// Another member of the standby group is active.
    Standby,
    /// The member holds the durable subscription, or is the standby group's active member.
    Holding(Holder),
    /// The member belongs to a shared group, and is assigned samples.
    Working(Box<GroupWorker>),
}

/// A subscription whose cursor the cluster keeps.
#[derive(Debug)]
pub struct GroupMember {
    id: SubscriptionId,
    /// The random number by which the coordinator knows this member, across failovers.
    member_id: u64,
    membership: Membership,
    request: Request,
    phase: Phase,
    /// The probe, or the subscription through which a holder or a hot standby reads.
    inbox: Option<Inbox>,
    last_inbox_number: u64,
    skipped_by_earlier_inboxes: BTreeMap<SkipReason, u64>,
    /// The inboxes that have been dropped, and that the broker has yet to be told of.
    dropped_inboxes: Vec<SubscriptionId>,
    /// The state that was saved with the cursor from which the member last began.
    saved_state: Option<Bytes>,
    is_resumed: bool,
    /// The topic on which a standby group gets the dead letters that are given back to it.
    redrive_topic: Option<String>,
    /// The coordinator's response, if the request was a redrive.
    redriven: Option<Redriven>,
    heartbeats: Heartbeats,
    known_group: KnownGroup,
    /// Set once the group has moved away from this member.
    former_serials: Option<FormerSerials>,
    /// The time that the application has asked to be told of, which passes from inbox to inbox.
    awaited_time: Option<Timestamp>,
    /// Whether the application has had `Event::Subscribed`. Once the member has joined, `events` are
    /// held back until then.
    has_reported_subscribed: bool,
    events: EventQueue,
    /// How the member ended. `None` while it runs.
    end: Option<Result<(), Error>>,
}

impl GroupMember {
    /// Validates a request, which must have a membership, and makes a member that has yet to join.
    pub(crate) fn new(
        id: SubscriptionId,
        member_id: u64,
        mut request: Request,
        welcome: &Welcome,
    ) -> Result<Self, Error> {
        let membership = request.membership.take().expect("the request has a membership");
        check_membership(&membership, &request)?;
        // Making an inbox validates the request, even if no probe is needed.
        let probe = Inbox::new(inbox_id(id, 1), request.clone(), welcome)?.into_probe();
        let start = request.cursor.take();
        let needs_probe = start.is_none() && !matches!(membership.intent, GroupIntent::Delete(_));
        Ok(Self {
            id,
            member_id,
            membership,
            request,
            phase: if needs_probe {
                Phase::Probing
            } else {
                Phase::Joining(JoinAttempt::new(start))
            },
            inbox: needs_probe.then_some(probe),
            last_inbox_number: 1,
            skipped_by_earlier_inboxes: BTreeMap::new(),
            dropped_inboxes: Vec::new(),
            saved_state: None,
            is_resumed: false,
            redrive_topic: None,
            redriven: None,
            heartbeats: Heartbeats::new(),
            known_group: KnownGroup::default(),
            former_serials: None,
            awaited_time: None,
            has_reported_subscribed: false,
            events: EventQueue::default(),
            end: None,
        })
    }

    pub(crate) fn group_name(&self) -> &str {
        &self.membership.name
    }

    /// What the last step had saved when this member joined, or when it last began to read.
    pub(crate) fn saved_state(&self) -> Option<Bytes> {
        self.saved_state.clone()
    }

    /// The kind of group that the member joins. `None` for an operator's request.
    fn kind(&self) -> Option<&GroupKind> {
        match &self.membership.intent {
            GroupIntent::Join { kind, .. } => Some(kind),
            _ => None,
        }
    }

    fn is_hot(&self) -> bool {
        matches!(self.membership.intent, GroupIntent::Join { is_hot: true, .. })
    }

    /// Whether the group has one holder, who reads for itself and may take steps.
    pub(crate) fn is_durable_or_standby(&self) -> bool {
        matches!(self.kind(), Some(GroupKind::Durable | GroupKind::Standby))
    }

    pub(crate) fn is_of_standby_group(&self) -> bool {
        self.kind() == Some(&GroupKind::Standby)
    }

    /// Where the group's keys are. `None` until the member has joined, and an error once it has failed.
    pub(crate) fn stored_keys(&self) -> Result<Option<StoredKeys<'_>>, Error> {
        match (&self.end, &self.phase) {
            (Some(Err(error)), _) => Err(error.clone()),
            (_, Phase::Holding(holder)) => {
                Ok(Some(self.known_group.stored_keys(Some(holder.fence()))))
            }
            (_, Phase::Standby) => Ok(Some(self.known_group.stored_keys(None))),
            _ => Ok(None),
        }
    }

    pub(crate) fn set_preference(&mut self, preference: u8) {
        self.heartbeats.change_wishes(|wishes| wishes.preference = Some(preference));
    }

    pub(crate) fn set_member_id(&mut self, member_id: String) {
        self.heartbeats.change_wishes(|wishes| wishes.member_id = Some(member_id));
    }

    /// Says whether the member reads while it is a standby. To begin, a standby asks for the saved cursor.
    pub(crate) fn set_hot(&mut self, is_now_hot: bool) {
        let GroupIntent::Join { is_hot, .. } = &mut self.membership.intent else { return };
        let was_hot = std::mem::replace(is_hot, is_now_hot);
        if was_hot != is_now_hot && matches!(self.phase, Phase::Standby) {
            self.heartbeats.change_wishes(|wishes| wishes.needs_cursor = is_now_hot);
            self.replace_inbox(None);
        }
    }

    /// Has `Event::Reached` yielded once the member has read everything through `time`.
    pub(crate) fn notify_at(&mut self, time: Timestamp) -> Result<(), Error> {
        Inbox::check_can_notify(&self.request.qos)?;
        self.awaited_time = Some(time);
        if let (Some(inbox), Phase::Standby | Phase::Holding(_)) = (&mut self.inbox, &self.phase) {
            inbox.notify_at(time)?;
        }
        Ok(())
    }

    /// Whether the group existed before this member joined.
    pub(crate) fn is_resumed(&self) -> bool {
        self.is_resumed
    }

    pub(crate) fn redriven(&self) -> Option<Redriven> {
        self.redriven
    }

    /// The cursor of the samples that the application has finished. `None` unless the member is the
    /// holder.
    pub(crate) fn cursor(&self) -> Option<Cursor> {
        match self.phase {
            Phase::Holding(_) => self.inbox.as_ref()?.cursor(),
            _ => None,
        }
    }

    pub(crate) fn skipped(&self) -> BTreeMap<SkipReason, u64> {
        let mut totals = self.skipped_by_earlier_inboxes.clone();
        let of_inbox = self.inbox.iter().flat_map(Inbox::skipped);
        for (reason, count) in self.events.skipped_totals().into_iter().chain(of_inbox) {
            *totals.entry(reason).or_default() += count;
        }
        totals
    }

    /// The approximate memory of the samples that have been received and not delivered.
    pub(crate) fn queued_bytes(&self) -> usize {
        match &self.phase {
            Phase::Working(worker) => worker.queued_bytes(),
            _ => self.inbox.as_ref().map_or(0, Inbox::queued_bytes),
        }
    }

    /// Makes everything due again for the next broker, and tells the application with `event`.
    pub(crate) fn leave_broker(&mut self, event: Event) {
        self.heartbeats.note_failover();
        self.dropped_inboxes.clear();
        if let Phase::Holding(holder) = &mut self.phase {
            holder.resend_step();
        }
        match &mut self.inbox {
            Some(inbox) => inbox.leave_broker(event),
            None => self.events.push(event),
        }
    }

    /// Whether the member has something to send that should not wait for its `send_deadline`.
    pub(crate) fn has_outgoing(&self) -> bool {
        let has_update = match &self.phase {
            Phase::Holding(holder) => holder.has_cursor_to_send(),
            Phase::Working(worker) => worker.has_outgoing(),
            _ => false,
        };
        (self.heartbeats.is_due_at_once() && self.sends_requests())
            || (has_update && self.end.is_none())
            || !self.dropped_inboxes.is_empty()
            || self.inbox.as_ref().is_some_and(Inbox::has_outgoing)
    }

    /// Whether the member sends requests to the coordinator, which it does from the end of its probe
    /// until the member ends.
    fn sends_requests(&self) -> bool {
        self.end.is_none() && !matches!(self.phase, Phase::Probing)
    }

    /// When [`send_pending`](Self::send_pending) must next be called in any case.
    pub(crate) fn send_deadline(&self) -> Moment {
        match &self.phase {
            _ if !self.sends_requests() => Moment::NEVER,
            Phase::Holding(holder) => self.heartbeats.due_at().min(holder.step_deadline()),
            _ => self.heartbeats.due_at(),
        }
    }

    /// Sends what is due: the inboxes' messages, a step, and then a join request or a heartbeat.
    pub(crate) fn send_pending(&mut self, now: Moment, send: &mut dyn FnMut(ToBroker)) {
        for id in self.dropped_inboxes.drain(..) {
            send(ToBroker::Unsubscribe { id });
        }
        if let Some(inbox) = &mut self.inbox {
            inbox.send_pending(send);
        }
        if let Phase::Holding(holder) = &mut self.phase
            && let Some(step) = holder.poll_step(now)
        {
            send(self.group_request(GroupOperation::Step(step)));
        }
        let is_due = now >= self.heartbeats.due_at();
        if !self.sends_requests() || !(is_due || self.has_outgoing()) {
            return;
        }
        let operation = self.next_operation(is_due);
        let awaits_response = match &self.phase {
            Phase::Holding(holder) => holder.is_save_in_flight(),
            Phase::Working(worker) => !worker.is_all_settled(),
            _ => true,
        };
        self.heartbeats.note_sent(awaits_response, now);
        send(self.group_request(operation));
    }

    fn group_request(&self, operation: GroupOperation) -> ToBroker {
        ToBroker::GroupRequest(Box::new(GroupRequest {
            id: self.id,
            name: self.membership.name.clone(),
            caller: self.member_id,
            operation,
        }))
    }

    /// The join request while the member is joining, and otherwise a heartbeat. With `repeat_all`, a
    /// shared group's heartbeat has every outcome that the coordinator has not confirmed, and not only
    /// the new ones.
    fn next_operation(&mut self, repeat_all: bool) -> GroupOperation {
        let mut heartbeat = self.heartbeats.next_heartbeat();
        match &mut self.phase {
            Phase::Joining(join) => return join.operation(&self.membership.intent, &self.request),
            Phase::Holding(holder) => {
                heartbeat.holder = holder.next_cursor_report(self.inbox.as_ref())
            }
            Phase::Working(worker) => worker.fill_heartbeat(&mut heartbeat, repeat_all),
            Phase::Probing | Phase::Standby => {}
        }
        GroupOperation::Heartbeat(heartbeat)
    }

    /// Has heartbeats say that the member is leaving, so that the others need not wait for a
    /// timeout.
    pub(crate) fn leave(&mut self) {
        if self.heartbeats.is_leaving() {
            return;
        }
        self.heartbeats.begin_leaving();
        match &mut self.phase {
            Phase::Holding(holder) => _ = holder.request_save(),
            Phase::Working(worker) => worker.refuse_in_progress(),
            Phase::Standby => {}
            Phase::Probing | Phase::Joining(_) => self.finish(Ok(())),
        }
    }

    /// Leaves the group with one last heartbeat, and unsubscribes. No response is awaited.
    pub fn close(mut self, send: &mut dyn FnMut(ToBroker)) {
        self.leave();
        self.heartbeats.make_due_now();
        self.send_pending(Moment(0), send);
        if let Some(inbox) = self.inbox {
            send(ToBroker::Unsubscribe { id: inbox.id() });
        }
    }

    /// Ends the member. If it has already ended, the first result stands.
    fn finish(&mut self, end: Result<(), Error>) {
        self.end.get_or_insert(end);
        if let Phase::Holding(holder) = &mut self.phase {
            holder.abandon_step();
        }
        self.replace_inbox(None);
    }

    /// Swaps the inbox, and queues the old one to be unsubscribed from the broker.
    fn replace_inbox(&mut self, inbox: Option<Inbox>) {
        if let Some(old) = std::mem::replace(&mut self.inbox, inbox) {
            self.dropped_inboxes.push(old.id());
            for (reason, count) in old.skipped() {
                *self.skipped_by_earlier_inboxes.entry(reason).or_default() += count;
            }
        }
    }

    /// Handles a message for the member or for its inbox. An error is a protocol violation.
    pub(crate) fn handle(
        &mut self,
        message: ToClient,
        times: ConnectionTimes,
        welcome: &Welcome,
    ) -> Result<(), &'static str> {
        if let ToClient::GroupResponse { caller: member_id, response, .. } = message {
            if member_id == self.member_id
                && self.end.is_none()
                && let Err(error) = self.handle_response(response, welcome)
            {
                self.finish(Err(error));
            }
        } else if let Some(inbox) = &mut self.inbox
            && message.subscription() == Some(inbox.id())
        {
            let is_confirmation = matches!(message, ToClient::Subscribed { .. });
            inbox.handle(message, times)?;
            if is_confirmation
                && matches!(self.phase, Phase::Probing)
                && let Some(start) = inbox.cursor()
            {
                // The broker ends a probe by itself, so this inbox needs no unsubscribing.
                self.inbox = None;
                self.phase = Phase::Joining(JoinAttempt::new(Some(start)));
                self.heartbeats.make_due_now();
            }
        }
        Ok(())
    }

    /// Handles the coordinator's response. An error ends the member.
    fn handle_response(&mut self, response: GroupResponse, welcome: &Welcome) -> Result<(), Error> {
        match (response, &mut self.phase) {
            (GroupResponse::Ended(refusal), _) => return Err(refusal.into()),
            (GroupResponse::StaleFence(_), Phase::Joining(_))
                if matches!(self.membership.intent, GroupIntent::Delete(Some(_))) =>
            {
                let name = &self.membership.name;
                return Err(Error::Fenced(format!("{name:?} has changed since it was listed")));
            }
            (GroupResponse::StaleFence(fence), Phase::Joining(join)) => {
                let has_changed = join.expect_fence(fence);
                if has_changed {
                    self.heartbeats.make_due_now();
                }
            }
            (GroupResponse::Deleted, Phase::Joining(_)) => self.finish(Ok(())),
            (GroupResponse::Redriven(redriven), Phase::Joining(_)) => {
                self.redriven = Some(redriven);
                self.finish(Ok(()));
            }
            (GroupResponse::Snapshot(snapshot), Phase::Joining(join)) => {
                let expected_new_group = join.expects_new_group();
                self.complete_join(*snapshot, expected_new_group, welcome)?
            }
            (GroupResponse::Snapshot(snapshot), _)
                if self.heartbeats.is_same_generation(&snapshot) =>
            {
                self.handle_heartbeat_response(*snapshot, welcome)?
            }
            (GroupResponse::Work { run, ticket, attempt }, Phase::Working(worker)) => {
                worker.handle_work(&run, ticket, attempt, &mut self.events)?
            }
            (GroupResponse::Settled(tickets), Phase::Working(worker)) => {
                worker.handle_settled(&tickets)
            }
            (GroupResponse::Losses { sequence: number, losses }, Phase::Working(worker)) => {
                worker.handle_losses(number, losses, &mut self.events)
            }
            (GroupResponse::Notice(notice), Phase::Working(_)) => {
                self.events.push(Event::from_notice(notice))
            }
            (GroupResponse::Backlogged(waiting), Phase::Working(_)) => {
                self.events.push(Event::Backlogged { waiting })
            }
            // Anything else is a late response to a request that was repeated.
            _ => {}
        }
        Ok(())
    }

    /// Enters the phase that the coordinator's first snapshot calls for. A seek just ends.
    fn complete_join(
        &mut self,
        snapshot: GroupSnapshot,
        expected_new_group: bool,
        welcome: &Welcome,
    ) -> Result<(), Error> {
        let (Some(kind), Some(cursor)) = (self.kind().cloned(), snapshot.cursor.clone()) else {
            self.finish(Ok(()));
            return Ok(());
        };
        self.heartbeats.note_joined(&snapshot);
        let is_holder = snapshot.holder == self.member_id;
        // A group's generation equals its fencing number only until the holder changes.
        let has_created = expected_new_group && is_holder && snapshot.generation == snapshot.fence;
        self.is_resumed = !has_created;
        self.redrive_topic.clone_from(&snapshot.redrive_topic);
        self.known_group.handle_snapshot(&snapshot, &mut self.events);
        if let GroupKind::Shared(options) = kind {
            let capacity = self.request.max_unacked.unwrap_or(DEFAULT_WORKER_CAPACITY) as u32;
            let worker =
                GroupWorker::new(self.request.qos, options.key.is_some(), capacity, cursor);
            self.phase = Phase::Working(worker.into());
        } else if is_holder {
            self.become_holder(&snapshot, cursor, welcome)?;
        } else {
            self.become_standby(&snapshot, cursor, welcome)?;
        }
        if let Some(span) = snapshot.missed_span {
            self.events.push(Event::Gap(Gap::new(GapReason::NameExpired, span)));
        }
        Ok(())
    }

    /// Applies the coordinator's response to a heartbeat. A standby may become the holder, a holder
    /// learns what has been saved or that the group has moved, and a member of a shared group learns which
    /// samples were reassigned.
    fn handle_heartbeat_response(
        &mut self,
        snapshot: GroupSnapshot,
        welcome: &Welcome,
    ) -> Result<(), Error> {
        self.heartbeats.note_response(&snapshot);
        if let Phase::Working(worker) = &mut self.phase {
            worker.revoke_below(snapshot.min_valid_ticket);
            return Ok(());
        }
        if self.known_group.is_outdated(&snapshot) {
            return Ok(());
        }
        self.known_group.handle_snapshot(&snapshot, &mut self.events);
        if let Phase::Holding(holder) = &mut self.phase {
            holder.handle_snapshot(&snapshot);
        }
        let Some(cursor) = snapshot.cursor.clone() else { return Ok(()) };
        let is_appointed = snapshot.holder == self.member_id && !self.heartbeats.is_leaving();
        match &self.phase {
            Phase::Holding(holder) if snapshot.fence > holder.fence() => {
                self.former_serials = Some(holder.to_former());
                self.heartbeats.make_due_now();
                self.become_standby(&snapshot, cursor, welcome)?
            }
            Phase::Standby if is_appointed => self.become_holder(&snapshot, cursor, welcome)?,
            Phase::Standby if self.heartbeats.wishes().needs_cursor => {
                self.become_standby(&snapshot, cursor, welcome)?
            }
            _ => {}
        }
        Ok(())
    }

    /// Makes this member a standby. A hot one starts to read after the snapshot's `cursor`.
    fn become_standby(
        &mut self,
        snapshot: &GroupSnapshot,
        cursor: Cursor,
        welcome: &Welcome,
    ) -> Result<(), Error> {
        self.phase = Phase::Standby;
        self.saved_state.clone_from(&snapshot.state);
        self.heartbeats.change_wishes(|wishes| wishes.needs_cursor = false);
        self.events.push(Event::Standby);
        self.replace_inbox(None);
        if self.is_hot() { self.read_from(cursor, Until::Forever, welcome) } else { Ok(()) }
    }

    /// Makes this member the holder under the snapshot's fencing number, and starts to read after its
    /// `cursor`.
    fn become_holder(
        &mut self,
        snapshot: &GroupSnapshot,
        cursor: Cursor,
        welcome: &Welcome,
    ) -> Result<(), Error> {
        debug_assert!(!matches!(self.phase, Phase::Holding(_)), "a member holds under one fence");
        let fence = snapshot.fence;
        self.phase = Phase::Holding(Holder::new(fence, self.former_serials.as_ref()));
        self.saved_state.clone_from(&snapshot.state);
        self.known_group.note_takeover(snapshot);
        self.heartbeats.change_wishes(|wishes| wishes.needs_cursor = false);
        self.heartbeats.make_due_now();
        if self.is_of_standby_group() {
            self.events.push(Event::Active { fence });
        }
        self.read_from(cursor, self.request.until.clone(), welcome)
    }

    /// Replaces any inbox with a new one that reads after `cursor`.
    fn read_from(&mut self, cursor: Cursor, until: Until, welcome: &Welcome) -> Result<(), Error> {
        self.last_inbox_number += 1;
        let request = Request { cursor: Some(cursor), until, ..self.request.clone() };
        let mut inbox = Inbox::new(inbox_id(self.id, self.last_inbox_number), request, welcome)?;
        if let Some(topic) = &self.redrive_topic {
            inbox.add_scope(Scope { patterns: vec![topic.clone()], ..Scope::default() });
        }
        if let Some(time) = self.awaited_time {
            inbox.notify_at(time)?;
        }
        self.replace_inbox(Some(inbox));
        Ok(())
    }

    /// Acknowledges a sample that was delivered in `role`, or refuses it if there is a
    /// `refusal`. Returns the confirmation to wait for, if one will come.
    pub fn settle(
        &mut self,
        (stamp, track, role): (Stamp, Track, MemberRole),
        refusal: Option<WorkRefusal>,
    ) -> Option<PendingConfirmation> {
        match (role, &mut self.phase) {
            (MemberRole::Worker { ticket, attempt }, Phase::Working(worker)) => {
                worker.record_outcome(WorkOutcome { stamp, track, ticket, attempt, refusal });
                Some(PendingConfirmation::Ticket(ticket))
            }
            (MemberRole::Holder { .. }, Phase::Holding(holder)) if role == holder.role() => {
                if let Some(inbox) = &mut self.inbox {
                    inbox.acknowledge(stamp, track);
                }
                Some(holder.request_save())
            }
            (MemberRole::Holder { .. }, _) if self.former_serials.is_some() => {
                Some(PendingConfirmation::Serial(FormerSerials::NEVER_SAVED))
            }
            _ => None,
        }
    }

    /// Has the next heartbeat restart the ack timeout of a shared group's sample.
    pub(crate) fn still_working(&mut self, ticket: u64) -> Result<(), Error> {
        match (&self.end, &mut self.phase) {
            (Some(Err(error)), _) => return Err(error.clone()),
            (_, Phase::Working(worker)) => worker.still_working(ticket)?,
            _ => return Err(Error::Invalid("the sample is not of a shared group".into())),
        }
        self.heartbeats.make_due_now();
        Ok(())
    }

    /// Notes that the application never began a shared group's sample, so that it uses up no attempt
    /// when the member leaves. `role` is the role that the sample was delivered in, which identifies
    /// it.
    pub(crate) fn return_unstarted(&mut self, role: MemberRole) {
        if let MemberRole::Worker { ticket, .. } = role
            && let Phase::Working(worker) = &mut self.phase
        {
            worker.return_unstarted(ticket);
        }
    }

    /// Begins a step that acknowledges the samples `done`. On an error nothing is acknowledged.
    pub(crate) fn step(
        &mut self,
        done: &[Delivered],
        encode: impl FnOnce(StepHeader) -> Result<Step, Error>,
    ) -> Result<PendingConfirmation, Error> {
        if let Some(Err(error)) = &self.end {
            return Err(error.clone());
        }
        // An application that has yet to hear of a move would commit what it worked out before that.
        let is_standby = matches!(self.phase, Phase::Standby);
        if self.former_serials.is_some() && (is_standby || self.events.has_role_change()) {
            return Err(moved());
        }
        let (Some(cursor), Phase::Holding(holder), Some(inbox)) =
            (self.cursor(), &mut self.phase, &mut self.inbox)
        else {
            return Err(Error::Invalid(
                "only the holder of a durable subscription, or a standby group's active member, can take a step".into(),
            ));
        };
        holder.begin_step(&self.membership.name, inbox, cursor, done, encode)
    }

    /// `Ok` once `pending` is confirmed, an error once it never will be, and until then `None`.
    pub(crate) fn outcome(&self, pending: PendingConfirmation) -> Option<Result<(), Error>> {
        if let (PendingConfirmation::Serial(serial), Some(former)) = (pending, &self.former_serials)
            && let Some(outcome) = former.outcome(serial)
        {
            return Some(outcome);
        }
        let is_gone = self.heartbeats.has_left() || self.end.is_some();
        let is_confirmed = match (pending, &self.phase) {
            (PendingConfirmation::Serial(serial), Phase::Holding(holder)) => {
                holder.has_saved(serial)
            }
            (PendingConfirmation::Ticket(ticket), Phase::Working(worker)) => {
                worker.is_settled(ticket)
            }
            (PendingConfirmation::Leaving, Phase::Holding(holder)) => holder.has_saved_everything(),
            (PendingConfirmation::Leaving, Phase::Working(worker)) => {
                worker.is_all_settled() && is_gone
            }
            _ => is_gone,
        };
        if is_confirmed { Some(Ok(())) } else { self.end.clone().filter(Result::is_err) }
    }

    /// When a timer may give `next` something to return, even if no message arrives.
    pub(crate) fn deadline(&self) -> Moment {
        self.inbox.as_ref().map_or(Moment::NEVER, Inbox::deadline)
    }

    /// The next item for the application. `Event::Subscribed` comes once: from the first inbox to
    /// be confirmed, or from here if the member has joined with no inbox.
    pub(crate) fn next(&mut self, clocks: Clocks<'_>) -> Option<Item> {
        let is_joining = matches!(self.phase, Phase::Probing | Phase::Joining(_));
        let has_joined = match &self.phase {
            Phase::Working(worker) => worker.is_admitted(),
            _ => !is_joining,
        };
        if has_joined && !self.has_reported_subscribed && self.inbox.is_none() && self.end.is_none()
        {
            self.has_reported_subscribed = true;
            return Some(Item::Event(Event::Subscribed));
        }
        if (self.has_reported_subscribed || is_joining)
            && let Some(event) = self.events.pop()
        {
            return Some(Item::Event(event));
        }
        if let Some(end) = &self.end {
            return Some(Item::End(end.clone()));
        }
        match &mut self.phase {
            Phase::Working(_) if !has_joined => None,
            Phase::Working(worker) => match worker.next(clocks, &mut self.events) {
                Some(sample) => Some(Item::Sample(sample)),
                None => self.events.pop().map(Item::Event),
            },
            _ => self.next_from_inbox(clocks),
        }
    }

    /// The inbox's next item, with each sample marked with the member's role. A second `Subscribed`
    /// event is dropped, and a failure of the inbox makes the member leave its group.
    fn next_from_inbox(&mut self, clocks: Clocks<'_>) -> Option<Item> {
        let inbox = self.inbox.as_mut()?;
        let mut item = inbox.next(clocks)?;
        if let Item::Sample(sample) = &mut item
            && self.redrive_topic.is_some()
        {
            sample.unwrap_redriven();
        }
        match (&mut item, &self.phase) {
            (Item::Event(Event::Subscribed), _) if self.has_reported_subscribed => {
                return self.next(clocks);
            }
            (Item::Event(Event::Subscribed), _) => self.has_reported_subscribed = true,
            (Item::Event(Event::Reached { .. }), _) => self.awaited_time = None,
            (Item::Sample(sample), Phase::Holding(holder)) => sample.role = holder.role(),
            (Item::Sample(sample), _) => {
                // A hot standby's cursor is never saved, so its samples count as done at once.
                sample.role = MemberRole::HotStandby;
                if let Some(stamp) = sample.stamp {
                    inbox.acknowledge(stamp, sample.track);
                }
            }
            (Item::End(Err(_)), _) => self.leave(),
            _ => {}
        }
        Some(item)
    }
}

/// The subscription id of one of a member's inboxes. Each inbox has its own id, so that late messages
/// for a replaced inbox are ignored.
fn inbox_id(member: SubscriptionId, inbox_number: u64) -> SubscriptionId {
    SubscriptionId(member.0 | inbox_number << MEMBER_ID_BITS)
}
