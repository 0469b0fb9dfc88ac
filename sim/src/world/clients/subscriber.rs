//! A program that subscribes through the production client core, and executes each sample.
//!
//! A plain subscriber saves its cursor with each executed sample, and resumes from that after a
//! crash. A member of a consumer group acknowledges instead, and the cluster keeps the cursor.

use std::borrow::Cow;
use std::time::Duration;

use fastrand::Rng;
use tidings_client_core::{
    self as client_core, After, Core, Delivered, Error, Event, Item, MemberRole, Request,
};
use tidings_protocol::wire::{
    Backoff, GroupKind, Retry, SharedGroupOptions, Start, Until, WorkRefusal,
};
use tidings_protocol::{Cursor, Moment, Pick, SubscriptionId, Timestamp, Value, decode_attributes};

use super::acknowledgements::{UnconfirmedAcks, UnconfirmedRefusals};
use super::stage::{COUNT_ATTRIBUTE, Stage};
use crate::history::{
    Granted, Incarnation, PublishedSample, Purpose, RefusedAttempt, RunRecord, SubscriptionLog,
};
use crate::scenario::Membership;

/// The subscribing program of one client. Its times count from when publishing began, except for each
/// `moment`, which is the client core's monotonic clock.
pub struct SubscriberProgram {
    /// The subscription's index in the history.
    log_index: usize,
    /// The core's id for the subscription. `None` until this incarnation has subscribed.
    id: Option<SubscriptionId>,
    /// The cursor to resume from, which is all that survives a crash.
    saved_cursor: Option<Cursor>,
    /// The samples being executed, with their ids. There is at most one for each worker.
    executing: Vec<(Option<usize>, Delivered)>,
    /// When one of those samples will be done.
    done_at: Option<Duration>,
    unconfirmed: UnconfirmedAcks,
    unconfirmed_refusals: UnconfirmedRefusals,
    stage: Stage,
}

impl SubscriberProgram {
    pub fn new(log_index: usize) -> Self {
        Self {
            log_index,
            id: None,
            saved_cursor: None,
            executing: Vec::new(),
            done_at: None,
            unconfirmed: UnconfirmedAcks::default(),
            unconfirmed_refusals: UnconfirmedRefusals::default(),
            stage: Stage::default(),
        }
    }

    /// The subscription's index in the history.
    pub fn log_index(&self) -> usize {
        self.log_index
    }

    /// Begins a new incarnation, which knows only the saved cursor.
    pub fn restart(&mut self, history: &mut RunRecord) {
        *self = Self { saved_cursor: self.saved_cursor.take(), ..Self::new(self.log_index) };
        let subscription = &mut history.subscriptions[self.log_index];
        subscription.incarnation += 1;
        subscription.lose_leases();
        subscription.ended.take_if(|ended| matches!(ended, Err(Error::Fenced(_))));
    }

    /// Subscribes once that is due, takes items from the core, and executes samples. Returns when
    /// there is next something to do, or `None` if that depends on the network.
    pub fn act(
        &mut self,
        core: &mut Core,
        history: &mut RunRecord,
        random: &mut Rng,
        now: Duration,
        moment: Moment,
    ) -> Option<Duration> {
        let subscription = &mut history.subscriptions[self.log_index];
        let workers = subscription.subscriber.workers;
        let work = subscription.subscriber.work.0;
        if now < subscription.subscriber.at.0 {
            return Some(subscription.subscriber.at.0);
        }
        let id = match self.id {
            Some(id) => id,
            None => self.subscribe(core, subscription, now),
        };
        self.unconfirmed.poll_outcomes(core, id, &mut subscription.acknowledgements);
        self.unconfirmed_refusals.poll_outcomes(core, id, &mut subscription.refusals, now);
        loop {
            let subscription = &mut history.subscriptions[self.log_index];
            self.stage.commit(core, id, subscription, &mut self.unconfirmed, now, moment);
            while self.executing.len() < workers
                && history.subscriptions[self.log_index].ended.is_none()
            {
                let Some(item) = core.next(id, || moment) else { break };
                // What was wrong with a dead letter has been mended, so a member accepts its copy at once.
                if let Item::Sample(copy) = &item
                    && history.record_if_redriven(
                        self.log_index,
                        identifying_payload(copy).as_ref(),
                        copy.stamp,
                    )
                {
                    core.subscriptions.settle(id, copy, None).expect("the subscription exists");
                    continue;
                }
                self.handle_item(item, core, history, now);
            }
            if self.must_rejoin(history) {
                history.subscriptions[self.log_index].ended = None;
                core.unsubscribe(id);
                self.restart(history);
                return Some(now);
            }
            if self.executing.is_empty() {
                return None;
            }
            let done_at = *self.done_at.get_or_insert(now + work);
            if now < done_at {
                return Some(done_at);
            }
            self.done_at = None;
            self.finish_one_sample(core, id, history, random, now);
        }
    }

    /// Subscribes, and records when. Any idle subscriptions, which match nothing and only share the link,
    /// are made first.
    fn subscribe(
        &mut self,
        core: &mut Core,
        subscription: &mut SubscriptionLog,
        now: Duration,
    ) -> SubscriptionId {
        // The request fixes the starting point, unless a saved cursor or the consumer group has one.
        if self.saved_cursor.is_none()
            && (subscription.subscriber.member.is_none() || subscription.incarnation == 0)
        {
            subscription.requested_at = now;
        }
        subscription.incarnations.insert(
            subscription.incarnation,
            Incarnation { requested_at: now, confirmed_at: None },
        );
        for number in 0..subscription.subscriber.idle_subscriptions {
            let idle = Request::new(vec![format!("$idle/{number}")]);
            core.subscribe(idle).expect("the request is within the limits");
        }
        let id = core.subscribe(self.request(subscription)).expect("the scenario was validated");
        self.id = Some(id);
        id
    }

    /// The subscribe request, which resumes from the saved cursor if there is one. A subscription that only
    /// checks the stored samples at the end of a run stops at the present time.
    fn request(&self, subscription: &SubscriptionLog) -> Request {
        let subscriber = &subscription.subscriber;
        let mut request = Request::new(subscriber.patterns.clone());
        request.membership = subscriber.member.as_ref().map(join_request);
        request.max_unacked = subscriber.is_shared().then_some(2 * subscriber.workers);
        request.scope.filter = subscriber.filter();
        request.qos = subscriber.qos();
        request.window_bytes = subscriber.window.0 as u32;
        request.cursor = self.saved_cursor.clone();
        match &subscription.purpose {
            Purpose::Resume { after: After::Cursor(cursor), .. } => {
                request.cursor = Some(cursor.clone().into())
            }
            Purpose::Resume { after: After::Stamp(stamp), .. } => {
                request.start = Start::AfterStamp(*stamp)
            }
            _ if subscriber.since_start => request.start = Start::Since(Timestamp::START),
            _ if subscriber.starts_with_selection() => {
                request.start = Start::Select(subscriber.last.map_or(Pick::Retained, Pick::Last))
            }
            _ => {}
        }
        if !matches!(subscription.purpose, Purpose::Subscriber | Purpose::DeadLetters) {
            request.until = Until::Now;
        }
        request
    }

    /// Whether a member's subscription has ended in a way after which the member joins again: its
    /// step found no room, another standby replaced it, or the operator moved or deleted its cursor.
    fn must_rejoin(&self, history: &RunRecord) -> bool {
        let subscription = &history.subscriptions[self.log_index];
        let Some(member) = &subscription.subscriber.member else { return false };
        match &subscription.ended {
            Some(Err(Error::Refused(why))) => member.steps && why.contains("is full"),
            Some(Err(Error::Fenced(_))) => {
                member.standby.is_some() || history.action_on_group(subscription).is_some()
            }
            _ => false,
        }
    }

    /// Finishes a random one of the samples being executed. A stage queues it for the next step, any
    /// other member acknowledges or refuses it, and a plain subscriber saves its cursor.
    fn finish_one_sample(
        &mut self,
        core: &mut Core,
        id: SubscriptionId,
        history: &mut RunRecord,
        random: &mut Rng,
        now: Duration,
    ) {
        let (sample, delivered) = self.executing.swap_remove(random.usize(..self.executing.len()));
        let subscription = &mut history.subscriptions[self.log_index];
        let Some(member) = &subscription.subscriber.member else {
            if let Some(stamp) = delivered.stamp {
                core.subscriptions.acknowledge(id, stamp, delivered.track);
            }
            // With one worker, the cursor that came with the sample is the one to save.
            let cursor = if subscription.subscriber.workers == 1 {
                delivered.cursor()
            } else {
                core.subscriptions.cursor(id).expect("the subscription is confirmed")
            };
            subscription.execute(sample, random, || cursor.clone());
            self.saved_cursor = Some(cursor);
            return;
        };
        let Some(sample) = sample else { return };
        // A hot standby receives samples while another member is the holder, so its work does not count as
        // done for the group.
        let counts_as_done = delivered.role != MemberRole::HotStandby;
        if member.steps {
            if counts_as_done {
                self.stage.finish_input(sample, delivered);
            }
            return;
        }
        let refusal = refusal_of(member, history.published[sample].value, &delivered);
        let reason = refusal.map(|(_, retry)| WorkRefusal::new("it is unwelcome", retry));
        let awaited =
            core.subscriptions.settle(id, &delivered, reason).expect("the subscription exists");
        if let Some((attempt, retry)) = refusal {
            let wait = match retry {
                Retry::Never => None,
                Retry::After(delay) => Some(delay),
                _ => Some(member.backoff_step(attempt)),
            };
            let refusal = RefusedAttempt { id: sample, attempt, wait, at: now, confirmed_at: None };
            self.unconfirmed_refusals.record(awaited, refusal, &mut subscription.refusals);
        } else if counts_as_done {
            self.unconfirmed.record(awaited, sample, &delivered, subscription, now);
        }
    }

    /// Records a sample, an event or the subscription's end. A sample also begins to be executed.
    fn handle_item(&mut self, item: Item, core: &Core, history: &mut RunRecord, now: Duration) {
        match item {
            Item::Sample(delivered) => {
                let sample = self.record_sample(&delivered, history, now);
                self.executing.push((sample, delivered));
            }
            Item::Event(event) => {
                let subscription = &mut history.subscriptions[self.log_index];
                // A hot standby that becomes the holder starts over from the group's cursor.
                if matches!(event, Event::Active { .. }) {
                    subscription.incarnation += 1;
                }
                if matches!(event, Event::Subscribed) && subscription.subscriber.member.is_none() {
                    self.saved_cursor = self.id.and_then(|id| core.subscriptions.cursor(id));
                }
                subscription.record_event(&event, now);
            }
            Item::End(end) => {
                let subscription = &mut history.subscriptions[self.log_index];
                subscription.lose_leases();
                subscription.ended = Some(end.map(|()| now));
            }
        }
    }

    /// Puts a delivery into the history. Returns the id, if the sample is one that was published.
    fn record_sample(
        &self,
        delivered: &Delivered,
        history: &mut RunRecord,
        now: Duration,
    ) -> Option<usize> {
        let record = delivered.record();
        let payload = &*identifying_payload(delivered);
        if matches!(history.subscriptions[self.log_index].purpose, Purpose::DeadLetters) {
            let attributes = decode_attributes(record.attributes).unwrap_or_default();
            let count = match attributes.get(COUNT_ATTRIBUTE) {
                Some(&Value::Integer(count)) => Some(count),
                _ => None,
            };
            history.record_dead_letter(record.topic, payload, count, now);
            return None;
        }
        let granted = Granted {
            reliability: delivered.reliability,
            order: delivered.order,
            priority: delivered.priority,
        };
        let sample =
            history.deliver(self.log_index, (record.topic, payload), delivered.stamp, granted, now);
        let subscription = &mut history.subscriptions[self.log_index];
        subscription.deliveries.last_mut().expect("the delivery was just recorded").role =
            delivered.role;
        if let MemberRole::Holder { fence } = delivered.role {
            subscription.leases.entry(fence).or_default();
        }
        sample
    }
}

/// The text that identifies a published sample: its payload, or the attribute of a sample that clears.
fn identifying_payload(delivered: &Delivered) -> Cow<'_, [u8]> {
    let record = delivered.record();
    match decode_attributes(record.attributes).unwrap_or_default().text(PublishedSample::CLEARS) {
        Some(payload) => payload.as_bytes().to_vec().into(),
        None => record.payload.into(),
    }
}

/// If the member refuses this attempt at a sample whose payload has this `value`, the number of the attempt
/// and the retry that the member asks for.
fn refusal_of(member: &Membership, value: u8, delivered: &Delivered) -> Option<(u32, Retry)> {
    let MemberRole::Worker { attempt, .. } = delivered.role else { return None };
    let retry = match member.own_delay(value) {
        // A best-effort sample is never tried again.
        _ if delivered.stamp.is_none() => Retry::Backoff,
        _ if member.gives_up(value) => Retry::Never,
        Some(delay) => Retry::After(delay),
        None => Retry::Backoff,
    };
    (attempt <= member.refusals(value)).then_some((attempt, retry))
}

/// The part of a subscribe request that joins the member's consumer group.
fn join_request(member: &Membership) -> client_core::Membership {
    let kind = match (&member.durable, &member.group) {
        (Some(_), _) => GroupKind::Durable,
        (_, Some(_)) => GroupKind::Shared(SharedGroupOptions {
            key: member.keyed.then(|| "$topic".into()),
            max_attempts: member.max_attempts,
            ack_timeout: member.ack_timeout.0,
            backoff: Backoff::new(member.backoff.iter().map(|step| step.0))
                .unwrap_or_else(|_| Backoff::none()),
            reliability: None,
            strict: false,
            freshness: None,
        }),
        _ => GroupKind::Standby,
    };
    client_core::Membership {
        name: member.name().to_owned(),
        intent: client_core::GroupIntent::Join { kind, is_hot: member.hot, update: false },
    }
}
