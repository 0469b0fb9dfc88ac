//! A client's subscriptions, and which of them have something for the broker or the application.
//!
//! `Core` routes messages here. A client may have a great many subscriptions, so a turn visits only
//! those that are listed as having work.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use tidings_protocol::wire::{
    LinkId, Links, Redriven, SkipReason, Step, Stream, SubscriptionReport, ToBroker, ToClient,
    Welcome, WorkRefusal,
};
use tidings_protocol::{Cursor, Moment, Stamp, SubscriptionId, Timestamp, Track};

use super::reader::SubscriptionReader;
use crate::error::Error;
use crate::event::Event;
use crate::group::{GroupMember, StepHeader, StoredKeys};
use crate::sample::{Delivered, MemberRole, PendingConfirmation};
use crate::subscribe::{Clocks, ConnectionTimes, Item, Request};

/// The open subscriptions of one client. The broker's `limits.subscriptions` bounds their number,
/// and so each collection here.
pub struct Subscriptions {
    readers: BTreeMap<SubscriptionId, SubscriptionReader>,
    last_id: SubscriptionId,
    /// The subscriptions that have something to send. One that has been closed sends `Unsubscribe`.
    to_send: BTreeSet<SubscriptionId>,
    /// When each group member must next send to its coordinator.
    send_timers: BTreeMap<SubscriptionId, Moment>,
    /// The last messages of the group members that were closed since the last turn.
    closing_messages: Vec<ToBroker>,
    /// The source of group members' ids.
    random: fastrand::Rng,
    /// The subscriptions that may have something new for the application.
    woken: BTreeSet<SubscriptionId>,
    /// The subscriptions whose readers wait for the client to learn the cluster time.
    awaiting_time: BTreeSet<SubscriptionId>,
    /// When each subscription that has a timer is to be woken.
    wake_timers: BTreeMap<SubscriptionId, Moment>,
    is_dirty: bool,
}

impl Subscriptions {
    pub(crate) fn new(seed: u64) -> Self {
        Self {
            readers: BTreeMap::new(),
            last_id: SubscriptionId(0),
            to_send: BTreeSet::new(),
            send_timers: BTreeMap::new(),
            closing_messages: Vec::new(),
            random: fastrand::Rng::with_seed(seed),
            woken: BTreeSet::new(),
            awaiting_time: BTreeSet::new(),
            wake_timers: BTreeMap::new(),
            is_dirty: false,
        }
    }

    /// Validates a request and adds the subscription. Its request goes to the broker in the next turn.
    pub(crate) fn open(
        &mut self,
        request: Request,
        welcome: &Welcome,
    ) -> Result<SubscriptionId, Error> {
        welcome.limits.check_subscriptions(self.readers.len() + 1)?;
        self.last_id.0 += 1;
        let id = self.last_id;
        let reader = SubscriptionReader::new(id, request, welcome, || self.random.u64(1..))?;
        self.readers.insert(id, reader);
        self.schedule_send(id);
        Ok(id)
    }

    /// Removes a subscription. If the client `has_broker`, the next turn unsubscribes it there, after a
    /// last heartbeat if it is a group member.
    pub(crate) fn close(&mut self, id: SubscriptionId, has_broker: bool) {
        let reader = self.readers.remove(&id);
        self.send_timers.remove(&id);
        self.wake_timers.remove(&id);
        // With no broker there is nobody to tell, and `to_send` must not grow without bound.
        if !has_broker {
            self.to_send.remove(&id);
            return;
        }
        if let Some(SubscriptionReader::Member(member)) = reader {
            member.close(&mut |message| self.closing_messages.push(message));
        }
        self.schedule_send(id);
    }

    fn schedule_send(&mut self, id: SubscriptionId) {
        self.to_send.insert(id);
        self.is_dirty = true;
    }

    /// Whether a call has left work for the core's next turn.
    pub(crate) fn is_dirty(&self) -> bool {
        self.is_dirty
    }

    /// A subscription's next item. If there is none, `poll_woken` returns the id once there may be one.
    pub(crate) fn next(&mut self, id: SubscriptionId, clocks: Clocks<'_>) -> Option<Item> {
        let reader = self.readers.get_mut(&id)?;
        let item = reader.next(clocks);
        if item.is_none() {
            let wake_at = reader.deadline();
            if wake_at < Moment::NEVER {
                let earlier = self.wake_timers.insert(id, wake_at);
                self.is_dirty |= earlier != Some(wake_at);
            }
        }
        if reader.has_outgoing() && !self.to_send.contains(&id) {
            self.schedule_send(id);
        }
        item
    }

    /// Marks a sample of a plain subscription as executed.
    pub fn acknowledge(&mut self, id: SubscriptionId, stamp: Stamp, track: Track) {
        if let Some(SubscriptionReader::Plain(inbox)) = self.readers.get_mut(&id) {
            let has_unpaused = inbox.acknowledge(stamp, track);
            if has_unpaused {
                self.woken.insert(id);
            }
        }
    }

    /// Acknowledges a sample of any kind of subscription, or refuses it if `refusal` gives a
    /// reason. Returns the confirmation to wait for, if one will come.
    pub fn settle(
        &mut self,
        id: SubscriptionId,
        sample: &Delivered,
        refusal: Option<WorkRefusal>,
    ) -> Result<Option<PendingConfirmation>, Error> {
        if let Some(refusal) = &refusal {
            sample.check_refusal(refusal.retry)?;
        }
        let Some(stamp) = sample.stamp else { return Ok(None) };
        match sample.role {
            MemberRole::HotStandby => Ok(None),
            MemberRole::Plain => {
                self.acknowledge(id, stamp, sample.track);
                Ok(None)
            }
            MemberRole::Holder { .. } | MemberRole::Worker { .. } => {
                let pending = self.member(id)?.settle((stamp, sample.track, sample.role), refusal);
                self.woken.insert(id);
                self.schedule_send(id);
                Ok(pending)
            }
        }
    }

    /// Has the ack timeout of a shared group's sample restarted. Fails if the member no longer holds
    /// the sample.
    pub fn still_working(&mut self, id: SubscriptionId, sample: &Delivered) -> Result<(), Error> {
        let ticket = sample.timed_ticket()?;
        self.member(id)?.still_working(ticket)?;
        self.schedule_send(id);
        Ok(())
    }

    /// What a redrive has done, once it has ended.
    pub fn redriven(&mut self, id: SubscriptionId) -> Option<Redriven> {
        self.member(id).ok()?.redriven()
    }

    /// Begins a holder's step, which acknowledges the samples `done`.
    pub(crate) fn step(
        &mut self,
        id: SubscriptionId,
        done: &[Delivered],
        encode: impl FnOnce(StepHeader) -> Result<Step, Error>,
    ) -> Result<PendingConfirmation, Error> {
        let Ok(member) = self.member(id) else {
            return Err(Error::Invalid(
                "a step needs a durable subscription or a standby group".into(),
            ));
        };
        let pending = member.step(done, encode)?;
        self.woken.insert(id);
        self.schedule_send(id);
        Ok(pending)
    }

    /// What the last step had saved when this member joined, or when it became the holder.
    pub fn state(&mut self, id: SubscriptionId) -> Option<Bytes> {
        self.member(id).ok()?.saved_state()
    }

    /// Checks that the subscription is of a kind whose steps can store keys.
    pub(crate) fn check_holds_keys(&mut self, id: SubscriptionId) -> Result<(), Error> {
        if self.member(id).is_ok_and(|member| member.is_durable_or_standby()) {
            return Ok(());
        }
        Err(Error::Invalid("keyed state needs a durable subscription or a standby group".into()))
    }

    /// Where the keys of the member's group are. `None` until it has joined.
    pub(crate) fn stored_keys(
        &mut self,
        id: SubscriptionId,
    ) -> Result<Option<StoredKeys<'_>>, Error> {
        self.member(id)?.stored_keys()
    }

    /// Sets how much a member of a standby group wants to be the holder.
    pub fn set_preference(&mut self, id: SubscriptionId, preference: u8) -> Result<(), Error> {
        self.change_standby(id, |member| member.set_preference(preference))
    }

    /// Sets the id by which a member of a standby group is ranked.
    pub fn set_member_id(&mut self, id: SubscriptionId, member_id: String) -> Result<(), Error> {
        self.change_standby(id, |member| member.set_member_id(member_id))
    }

    /// Says whether a member of a standby group reads while it is not the holder.
    pub fn set_hot(&mut self, id: SubscriptionId, is_hot: bool) -> Result<(), Error> {
        self.change_standby(id, |member| member.set_hot(is_hot))
    }

    /// Calls `change` on a member of a standby group, and has it send what follows from that.
    fn change_standby(
        &mut self,
        id: SubscriptionId,
        change: impl FnOnce(&mut GroupMember),
    ) -> Result<(), Error> {
        let Some(member) = self.member(id).ok().filter(|member| member.is_of_standby_group())
        else {
            return Err(Error::Invalid(
                "only a member of a standby group has a preference, or can be hot".into(),
            ));
        };
        change(member);
        self.note_change(id);
        Ok(())
    }

    /// Has the subscription yield `Event::Reached` once it has yielded every stored sample through `time`.
    pub fn notify_at(&mut self, id: SubscriptionId, time: Timestamp) -> Result<(), Error> {
        match self.readers.get_mut(&id) {
            Some(SubscriptionReader::Plain(inbox)) => inbox.notify_at(time)?,
            Some(SubscriptionReader::Member(member)) if member.is_durable_or_standby() => {
                member.notify_at(time)?
            }
            _ => return Err(Error::Invalid("notify_at() is not for a shared group".into())),
        }
        self.note_change(id);
        Ok(())
    }

    /// Wakes the reader of a subscription that the application has changed, and sends any news of that.
    fn note_change(&mut self, id: SubscriptionId) {
        self.woken.insert(id);
        if self.readers[&id].has_outgoing() {
            self.schedule_send(id);
        }
    }

    /// Whether the member's group existed already, so that it went on from the saved cursor.
    pub fn is_resumed(&mut self, id: SubscriptionId) -> bool {
        self.member(id).is_ok_and(|member| member.is_resumed())
    }

    /// Notes that the application never began a shared group's sample. Once the member leaves, the
    /// sample goes to the others with no attempt used up.
    pub fn return_unstarted(&mut self, id: SubscriptionId, sample: &Delivered) {
        if let Ok(member) = self.member(id) {
            member.return_unstarted(sample.role);
        }
    }

    /// The group member with this id. Fails if the subscription has been closed, or is a plain one.
    fn member(&mut self, id: SubscriptionId) -> Result<&mut GroupMember, Error> {
        self.readers
            .get_mut(&id)
            .and_then(SubscriptionReader::member)
            .ok_or_else(|| Error::Invalid("the subscription has been dropped".into()))
    }

    /// Has a member leave its group. Returns the confirmation to wait for, or `None` for a plain
    /// subscription.
    pub fn leave(&mut self, id: SubscriptionId) -> Option<PendingConfirmation> {
        self.member(id).ok()?.leave();
        self.schedule_send(id);
        Some(PendingConfirmation::Leaving)
    }

    /// `Ok` once `pending` is confirmed, an error once it never will be, and until then `None`.
    pub fn outcome(
        &mut self,
        id: SubscriptionId,
        pending: PendingConfirmation,
    ) -> Option<Result<(), Error>> {
        match self.member(id) {
            Ok(member) => member.outcome(pending),
            Err(error) => Some(Err(error)),
        }
    }

    /// How many matching samples a subscription has skipped so far, by reason.
    pub fn skipped(&self, id: SubscriptionId) -> BTreeMap<SkipReason, u64> {
        self.readers.get(&id).map(SubscriptionReader::skipped).unwrap_or_default()
    }

    /// The cursor of the samples that a subscription has finished, if it has one. See
    /// [`SubscriptionReader::cursor`].
    pub fn cursor(&self, id: SubscriptionId) -> Option<Cursor> {
        self.readers.get(&id)?.cursor()
    }

    /// The reports that an operator's `explain` needs about samples on `topic`.
    pub(crate) fn reports(&self, topic: &str) -> Vec<SubscriptionReport> {
        SubscriptionReport::select(self.readers.values().map(SubscriptionReader::report), topic)
    }

    /// Has the subscription woken by the next [`note_time_known`](Self::note_time_known).
    pub(crate) fn wait_for_time(&mut self, id: SubscriptionId) {
        self.awaiting_time.insert(id);
    }

    /// Wakes the subscriptions that waited for the cluster time.
    pub(crate) fn note_time_known(&mut self) {
        if !self.awaiting_time.is_empty() {
            self.woken.append(&mut self.awaiting_time);
        }
    }

    /// Takes the id of a subscription that may have a new item, so that the caller can wake its reader.
    pub fn poll_woken(&mut self) -> Option<SubscriptionId> {
        self.woken.pop_first()
    }

    /// Routes a broker's message to its subscription, if that is still open. An error is a protocol
    /// violation.
    pub(crate) fn handle(
        &mut self,
        message: ToClient,
        times: ConnectionTimes,
        welcome: Option<&Welcome>,
    ) -> Result<(), &'static str> {
        let addressed_to = message.subscription().ok_or("it sent a message out of turn")?;
        let id = SubscriptionReader::owner(addressed_to);
        if let Some(reader) = self.readers.get_mut(&id)
            && let Some(welcome) = welcome
        {
            reader.handle(message, times, welcome)?;
            if reader.has_outgoing() {
                self.to_send.insert(id);
            }
            self.woken.insert(id);
        }
        Ok(())
    }

    /// Has every subscription start again with the next broker, and gives each an event that says
    /// so.
    pub(crate) fn leave_broker(&mut self, make_event: impl Fn() -> Event) {
        for (&id, reader) in &mut self.readers {
            reader.leave_broker(make_event());
            self.to_send.insert(id);
            self.woken.insert(id);
        }
    }

    /// When the next timer is due. Timers for sending count only if there is a broker to send to.
    pub(crate) fn deadline(&self, has_broker: bool) -> Moment {
        if has_broker {
            earliest(&self.wake_timers).min(earliest(&self.send_timers))
        } else {
            earliest(&self.wake_timers)
        }
    }

    /// Runs the timers, and sends the closed members' last messages on `link`. With no link those
    /// messages are dropped.
    pub(crate) fn advance(&mut self, link: Option<LinkId>, links: &mut Links, now: Moment) {
        self.is_dirty = false;
        move_due(&mut self.wake_timers, &mut self.woken, now);
        let closing_messages = std::mem::take(&mut self.closing_messages);
        let Some(link) = link else { return };
        for message in closing_messages {
            links.send(link, Stream::Control, message);
        }
        move_due(&mut self.send_timers, &mut self.to_send, now);
    }

    /// Lets each subscription in `to_send` send, while the control stream has room. So after a
    /// failover, a great many subscriptions move only as fast as the link takes them.
    pub(crate) fn send_pending(&mut self, link: LinkId, links: &mut Links, now: Moment) {
        while links.has_room(link, Stream::Control)
            && let Some(id) = self.to_send.pop_first()
        {
            let mut send = |message| {
                let stream = match &message {
                    ToBroker::GroupRequest(request) => request.stream(),
                    _ => Stream::Control,
                };
                links.send(link, stream, message)
            };
            let Some(reader) = self.readers.get_mut(&id) else {
                send(ToBroker::Unsubscribe { id });
                continue;
            };
            let send_again_at = reader.send_pending(now, &mut send);
            if send_again_at == Moment::NEVER {
                self.send_timers.remove(&id);
            } else {
                self.send_timers.insert(id, send_again_at);
            }
        }
    }
}

fn earliest(timers: &BTreeMap<SubscriptionId, Moment>) -> Moment {
    timers.values().copied().fold(Moment::NEVER, Moment::min)
}

/// Removes the timers that are due, and adds their subscriptions to `due`.
fn move_due(
    timers: &mut BTreeMap<SubscriptionId, Moment>,
    due: &mut BTreeSet<SubscriptionId>,
    now: Moment,
) {
    timers.retain(|&id, &mut at| {
        if now >= at {
            due.insert(id);
        }
        now < at
    });
}
