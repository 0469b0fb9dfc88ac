//! One plain subscription: its exchange with the broker, and its cursor.
//!
//! A `SubscriptionReader` or a `GroupMember` owns an [`Inbox`]. After a failover the inbox asks the
//! new broker for what follows all that it has received, so the application sees no gap and no
//! repeat. The cursor never passes a gap that the application has not been told of.
//!
//! The broker may send only a window of bytes ahead at each priority. As the application takes samples,
//! the inbox sends "credit": the number of bytes that the broker may send in addition.

use std::collections::BTreeMap;
use std::time::Duration;

use tidings_protocol::planted::Bug;
use tidings_protocol::wire::{
    self, Gap, GapReason, Notice, SkipReason, Start, Subscribe, SubscriptionReport, ToBroker,
    ToClient, Until, Welcome,
};
use tidings_protocol::{
    AckTracker, ClusterId, Cursor, Flow, Moment, PerPriority, Position, Priority, PublisherId,
    Requested, Run, Stamp, SubscriptionId, Timestamp, Track,
};

use super::delivery_queue::{Clocks, DeliveryQueue};
use super::request::Request;
use crate::error::Error;
use crate::event::{Event, EventQueue};
use crate::sample::Delivered;

const DEFAULT_MAX_UNACKED: usize = 4096;
/// Under conflation, each topic's newest sample counts as unacknowledged while it waits.
const DEFAULT_MAX_UNACKED_IF_CONFLATED: usize = 65_536;
/// Past this many best-effort flows, the record of their sequence numbers starts afresh.
const MAX_BEST_EFFORT_FLOWS: usize = 65_536;

/// What a subscription yields next.
#[derive(Debug)]
pub enum Item {
    /// A sample for the application.
    Sample(Delivered),
    /// News about the subscription. It is never `Event::Sample`.
    Event(Event),
    /// The subscription has reached its end, or has failed. Every later call gives this again.
    End(Result<(), Error>),
}

/// What the connection knows of time when a message arrives.
#[derive(Clone, Copy, Debug)]
pub struct ConnectionTimes {
    /// The cluster time.
    pub time: Timestamp,
    /// The round trip to the broker. It is zero for a gateway, which is in the broker's process.
    pub round_trip: Duration,
}

/// The broker's report that it has sent everything up to `position`.
#[derive(Debug)]
struct ProgressReport {
    position: Position,
    /// How many runs of each priority the broker had sent by then.
    runs_sent: PerPriority<u64>,
    /// Whether `position` is the subscription's end.
    is_complete: bool,
}

/// The subscription's state with the broker in use, which a failover resets. Each priority has a
/// stream of its own, so runs and control messages can overtake each other.
#[derive(Debug, Default)]
struct BrokerExchange {
    is_requested: bool,
    /// The time that the broker was last asked to report progress through.
    awaited_time: Option<Timestamp>,
    /// The messages that arrived before the broker's `Subscribed` confirmation, to be handled after it.
    /// `None` unless that confirmation is awaited.
    early_messages: Option<Vec<ToClient>>,
    /// How many runs have come at each priority. A report of skipped or lost samples counts as one.
    runs_received: PerPriority<u64>,
    /// The oldest and the newest of the progress reports that cannot be applied yet. Those in between
    /// are dropped, since the newest covers them. The oldest is kept so that the cursor still moves
    /// under load.
    pending_progress: [Option<Box<ProgressReport>>; 2],
}

/// One subscription that reads from a broker and keeps its own cursor.
#[derive(Debug)]
pub struct Inbox {
    /// The request that each new broker is sent, apart from where to resume.
    subscribe: Subscribe,
    cluster: ClusterId,
    lanes: u8,
    exchange: BrokerExchange,
    /// Whether any broker has confirmed the subscription.
    is_confirmed: bool,
    /// The time in each lane from which the subscription was first confirmed.
    began: Box<[Timestamp]>,
    /// The span that may have been lost when the cluster was restored or recovered. It is kept until
    /// the application is told.
    epoch_gap: Option<Gap>,
    /// When the cluster's present epoch began, which a new cursor records.
    cluster_epoch: Timestamp,
    /// What has been received and acknowledged. `None` until the starting position is known.
    acks: Option<AckTracker>,
    queue: DeliveryQueue,
    events: EventQueue,
    /// The sequence number after the last that arrived of each best-effort flow.
    next_best_effort_sequence: BTreeMap<(PublisherId, Flow), u64>,
    /// When the newest best-effort sample was published. A failover's gap starts there.
    last_best_effort_origin: Option<Timestamp>,
    /// The time at which the application wants `Event::Reached`.
    awaited_time: Option<Timestamp>,
    /// How the subscription ends, once that is known. Queued samples are delivered first.
    end: Option<Result<(), Error>>,
}

impl Inbox {
    /// Validates a request. It is sent at the first [`send_pending`](Self::send_pending).
    pub(crate) fn new(
        id: SubscriptionId,
        request: Request,
        welcome: &Welcome,
    ) -> Result<Self, Error> {
        let Request { scope, qos, start, mut cursor, until, window_bytes, max_unacked, .. } =
            request;
        let subscribe = Subscribe {
            id,
            scope,
            extra_scopes: Vec::new(),
            is_probe: false,
            is_resumed: false,
            qos,
            start,
            until,
            window_bytes,
            held_bytes: PerPriority::default(),
        };
        subscribe.validate()?;
        subscribe.scope.validate(&welcome.limits)?;
        if let Some(cursor) = &cursor {
            check_cursor(cursor, &qos, welcome)?;
        }
        if max_unacked == Some(0) {
            return Err(Error::Invalid(
                "at least one sample must be allowed unacknowledged".into(),
            ));
        }
        let lost_span = match &mut cursor {
            Some(cursor) => cursor.adapt_to_epochs(&welcome.epochs),
            None => span_lost_to_rebuilds(&subscribe.start, welcome),
        };
        let default_max_unacked =
            if qos.conflates() { DEFAULT_MAX_UNACKED_IF_CONFLATED } else { DEFAULT_MAX_UNACKED };
        Ok(Self {
            subscribe,
            cluster: welcome.cluster,
            lanes: welcome.lanes,
            exchange: BrokerExchange::default(),
            is_confirmed: false,
            began: Box::default(),
            epoch_gap: lost_span.map(|span| Gap::new(GapReason::Epoch, span)),
            cluster_epoch: welcome.epochs.last().map_or(Timestamp::START, |epoch| epoch.began),
            acks: cursor.map(AckTracker::new),
            queue: DeliveryQueue::new(qos, max_unacked.unwrap_or(default_max_unacked)),
            events: EventQueue::default(),
            next_best_effort_sequence: BTreeMap::new(),
            last_best_effort_origin: None,
            awaited_time: None,
            end: None,
        })
    }

    /// Makes this a probe, which only finds out where the subscription would start.
    pub(crate) fn into_probe(mut self) -> Self {
        self.subscribe.is_probe = true;
        self.subscribe.until = Until::Forever;
        self
    }

    pub(crate) fn id(&self) -> SubscriptionId {
        self.subscribe.id
    }

    /// The cursor of the samples that the application has finished. `None` until the starting position
    /// is known.
    pub fn cursor(&self) -> Option<Cursor> {
        self.acks.as_ref().map(|acks| Cursor::clone(acks.executed()))
    }

    /// The subscription's options and progress, for an operator's `explain`.
    pub(crate) fn report(&self) -> SubscriptionReport {
        let Subscribe { scope, qos, .. } = self.subscribe.clone();
        let progress = wire::SubscriptionProgress {
            scope,
            qos,
            began: self.began.to_vec(),
            cursor: self.cursor(),
        };
        SubscriptionReport::Plain(progress.into())
    }

    /// Makes a new inbox read the samples of `scope` too.
    pub(crate) fn add_scope(&mut self, scope: wire::Scope) {
        self.subscribe.extra_scopes.push(scope);
    }

    /// How many samples have been skipped so far, by reason.
    pub(crate) fn skipped(&self) -> BTreeMap<SkipReason, u64> {
        self.events.skipped_totals()
    }

    /// Forgets the exchange with the last broker, and tells the application with `event`.
    pub(crate) fn leave_broker(&mut self, event: Event) {
        self.exchange = BrokerExchange::default();
        if self.end.is_none() {
            self.events.push(event);
        }
    }

    /// The approximate memory of the samples that have been received and not delivered.
    pub(crate) fn queued_bytes(&self) -> usize {
        self.queue.queued_bytes()
    }

    /// Whether the broker in use has been sent the request.
    pub(crate) fn is_requested(&self) -> bool {
        self.exchange.is_requested
    }

    /// Whether the inbox has something to send at once: a new awaited time, or enough freed bytes to be
    /// worth a credit message, which lets the broker send that many more.
    pub(crate) fn has_outgoing(&self) -> bool {
        let owes_credit = self.queue.largest_credit() > self.subscribe.window_bytes / 4;
        self.end.is_none() && (owes_credit || self.unsent_awaited_time().is_some())
    }

    /// Checks that a subscription with this QoS can tell when it has yielded everything through a time.
    pub(crate) fn check_can_notify(qos: &Requested) -> Result<(), Error> {
        if qos.conflates() {
            return Err(Error::Invalid(
                "notify_at() cannot go with min_interval() or latest_only(), which hold samples back".into(),
            ));
        }
        Ok(())
    }

    /// Has `Event::Reached` yielded once every stored sample through `time` has been.
    pub(crate) fn notify_at(&mut self, time: Timestamp) -> Result<(), Error> {
        Self::check_can_notify(&self.subscribe.qos)?;
        self.awaited_time = Some(time);
        Ok(())
    }

    /// The awaited time, if the broker has confirmed the subscription and has yet to be told of that time.
    fn unsent_awaited_time(&self) -> Option<Timestamp> {
        let BrokerExchange { is_requested, early_messages, awaited_time: sent, .. } =
            &self.exchange;
        self.awaited_time
            .filter(|&time| *is_requested && early_messages.is_none() && *sent != Some(time))
    }

    /// `Event::Reached`, if every sample through the awaited time has left the queue and no other event waits.
    fn reached_event(&mut self) -> Option<Event> {
        let time = self.awaited_time?;
        if !self.events.is_empty() || matches!(self.end, Some(Err(_))) {
            return None;
        }
        let received_through = self.acks.as_ref()?.received().finished_through().time();
        let is_reached =
            self.is_confirmed && received_through >= time && !self.queue.has_sample_through(time);
        self.awaited_time.take_if(|_| is_reached).map(|time| Event::Reached { time })
    }

    /// Sends the request if this broker has not had it, or else whatever credit has been freed and any
    /// new awaited time.
    pub(crate) fn send_pending(&mut self, send: &mut dyn FnMut(ToBroker)) {
        if self.end.is_some() {
            return;
        }
        let credit = self.queue.take_credit();
        if self.exchange.is_requested {
            for priority in credit.keys_where(|&bytes| bytes > 0).iter() {
                send(ToBroker::Credit { id: self.subscribe.id, priority, bytes: credit[priority] });
            }
            if let Some(time) = self.unsent_awaited_time() {
                self.exchange.awaited_time = Some(time);
                send(ToBroker::AwaitTime { id: self.subscribe.id, time });
            }
            return;
        }
        self.exchange = BrokerExchange {
            is_requested: true,
            early_messages: Some(Vec::new()),
            ..BrokerExchange::default()
        };
        self.subscribe.held_bytes = self.queue.queued_bytes_by_priority();
        self.subscribe.is_resumed = self.is_confirmed;
        let mut request = self.subscribe.clone();
        if let Some(acks) = &self.acks {
            request.start = Start::After(acks.received().clone());
        }
        send(ToBroker::Subscribe(request));
    }

    /// Handles a broker's message about this subscription. An error is a protocol violation.
    pub(crate) fn handle(
        &mut self,
        message: ToClient,
        times: ConnectionTimes,
    ) -> Result<(), &'static str> {
        match message {
            _ if matches!(self.end, Some(Err(_))) => {}
            ToClient::Subscribed { start, until, delay, .. } => {
                let early_messages = self.exchange.early_messages.take();
                let has_our_lanes = start.lanes() == self.lanes;
                self.subscribe.until = until;
                self.confirm(start, delay, times);
                let (Some(early_messages), true) = (early_messages, has_our_lanes) else {
                    return Err("it confirmed out of turn");
                };
                for message in early_messages {
                    self.handle(message, times)?;
                }
            }
            ToClient::Deliver { .. }
            | ToClient::Skipped { .. }
            | ToClient::HistoryGap { .. }
            | ToClient::Notice { notice: Notice::Mismatch(_), .. }
                if self.exchange.early_messages.is_some() =>
            {
                self.exchange.early_messages.get_or_insert_default().push(message);
            }
            ToClient::Deliver { run, .. } => self.receive(run)?,
            ToClient::Skipped { priority, reason, count, .. } => {
                self.exchange.runs_received[priority] += 1;
                self.events.push(Event::Skipped { reason, count });
            }
            ToClient::HistoryGap { priority, gap, .. } => {
                self.exchange.runs_received[priority] += 1;
                self.events.push(Event::Gap(gap));
            }
            ToClient::GroupResponse { .. } => return Err("it sent a message out of turn"),
            ToClient::Progress { position, .. } if position.lanes() != self.lanes => {
                return Err("it reported progress in lanes that do not exist");
            }
            ToClient::Progress { position, runs, complete, .. } => {
                let report = ProgressReport { position, runs_sent: runs, is_complete: complete };
                let [oldest, newest] = &mut self.exchange.pending_progress;
                let slot = if oldest.is_none() { oldest } else { newest };
                *slot = Some(report.into());
            }
            ToClient::Notice { notice, .. } => self.events.push(Event::from_notice(notice)),
            ToClient::Ended { refusal, .. } => self.end = Some(Err(refusal.into())),
            _ => unreachable!("the message is about a subscription"),
        }
        self.apply_progress();
        Ok(())
    }

    /// Handles the broker's confirmation that the subscription begins at `start`. The subscription
    /// fails if `delay`, the broker's measure of how long recent samples took to reach it, rules out
    /// the latency budget. A later broker's confirmation only reports that best-effort samples may have
    /// been missed.
    fn confirm(
        &mut self,
        start: Position,
        delay: Option<Duration>,
        ConnectionTimes { time, round_trip }: ConnectionTimes,
    ) {
        if let Some(from) = self.last_best_effort_origin.take() {
            let gap = Gap::new(GapReason::BestEffortFailover, (from, time.max(from)));
            self.events.push(Event::Gap(gap));
        }
        if self.is_confirmed {
            return;
        }
        self.is_confirmed = true;
        self.began = match start.selection() {
            Some(selection) => selection.as_of.clone().into(),
            None => start.floors().into(),
        };
        let qos = self.subscribe.qos;
        // With no recent samples to go by, a publisher is taken to be as far away as this client.
        let expected = delay.unwrap_or(round_trip / 2) + round_trip / 2;
        if let Some((bound, _)) = qos.latency_budget
            && expected > bound
        {
            self.end = Some(Err(Error::Refused(format!(
                "a latency budget of {bound:?} cannot be kept: the measured delay is {expected:?}"
            ))));
            return;
        }
        self.events.push(Event::Subscribed);
        if let Some(gap) = self.epoch_gap.take() {
            self.events.push(Event::Gap(gap));
        }
        self.queue.set_live_from(time);
        let mut cursor = Cursor::new(self.cluster, start, qos.order());
        cursor.epoch = self.cluster_epoch;
        self.acks.get_or_insert_with(|| AckTracker::new(cursor));
    }

    /// Queues a run of samples. A best-effort run that arrives after a later run of its flow is skipped
    /// and counted, to keep the order. An error is a protocol violation.
    fn receive(&mut self, run: Run) -> Result<(), &'static str> {
        let batch = &run.batch;
        let count = run.len();
        let acks = self.acks.as_mut().ok_or("it delivered out of turn")?;
        if run.is_empty() || run.stamp.is_some_and(|stamp| stamp.lane().0 >= self.lanes) {
            return Err("it sent a malformed delivery");
        }
        let track = Track::of(batch.flow, self.subscribe.qos.order());
        self.exchange.runs_received[track.priority()] += 1;
        if let Some(last_stamp) = run.stamp_of(count - 1) {
            acks.receive(last_stamp, track, count);
            if track == Track::ORDERED
                && let Some(first) = run.stamp
            {
                acks.receive_in_order(first);
            }
        } else {
            if self.next_best_effort_sequence.len() >= MAX_BEST_EFFORT_FLOWS {
                self.next_best_effort_sequence.clear();
            }
            let next_sequence =
                self.next_best_effort_sequence.entry((batch.publisher, batch.flow)).or_default();
            if batch.sequence < *next_sequence {
                let reason = SkipReason::Overtaken;
                self.events.push(Event::Skipped { reason, count: count.into() });
                self.queue.add_credit(track.priority(), run.cost());
                return Ok(());
            }
            *next_sequence = batch.next_sequence();
            self.last_best_effort_origin = self.last_best_effort_origin.max(Some(batch.origin));
        }
        self.queue.push(track.priority(), run);
        Ok(())
    }

    /// Moves the cursor by each progress report whose runs have all arrived. That waits while a gap
    /// event is queued, so that no saved cursor passes a gap unknown to the application.
    fn apply_progress(&mut self) {
        let Some(acks) = &mut self.acks else { return };
        let BrokerExchange { runs_received, pending_progress: [oldest, newest], .. } =
            &mut self.exchange;
        while let Some(report) = oldest
            && !self.events.has_gap()
        {
            let has_all_runs = Priority::all()
                .all(|priority| runs_received[priority] >= report.runs_sent[priority]);
            if !has_all_runs && !Bug::EarlyProgress.is_planted() {
                break;
            }
            acks.advance(&report.position);
            if report.is_complete && self.end.is_none() {
                self.end = Some(Ok(()));
            }
            *oldest = newest.take();
        }
    }

    /// Marks a sample as executed. Returns true if delivery was paused by too many unacknowledged
    /// samples, and can now go on.
    pub fn acknowledge(&mut self, stamp: Stamp, track: Track) -> bool {
        let Some(acks) = &mut self.acks else { return false };
        let was_paused = self.queue.is_paused(acks);
        acks.acknowledge(stamp, track);
        was_paused && !self.queue.is_paused(acks)
    }

    /// When a timer may give `next` something to return, even if no message arrives.
    pub(crate) fn deadline(&self) -> Moment {
        self.queue.deadline()
    }

    /// The next item for the application. Events go before samples, and the end after both.
    pub(crate) fn next(&mut self, clocks: Clocks<'_>) -> Option<Item> {
        self.apply_progress();
        if let Some(event) = self.reached_event() {
            return Some(Item::Event(event));
        }
        if self.events.is_empty()
            && let Some(acks) = &mut self.acks
        {
            match self.queue.next(acks, &mut self.events, clocks) {
                Ok(Some(sample)) => return Some(Item::Sample(sample)),
                Ok(None) => {}
                Err(error) => {
                    // The queued samples are discarded, so the error comes right after any report of loss.
                    self.end = Some(Err(error));
                    self.queue = DeliveryQueue::new(Requested::default(), 1);
                }
            }
        }
        // The last samples through the awaited time may just have been skipped.
        if let Some(event) = self.reached_event() {
            return Some(Item::Event(event));
        }
        let has_ended = self.end.is_some() && self.queue.is_empty();
        if has_ended {
            self.queue.report_conflated(&mut self.events);
        }
        match self.events.pop() {
            Some(event) => Some(Item::Event(event)),
            None if has_ended => self.end.clone().map(Item::End),
            None => None,
        }
    }
}

/// The start and end of the history that a subscription from `start` may lack, because the cluster has
/// been restored or recovered since then. `None` if it has not, or if `start` is not a time or a stamp.
fn span_lost_to_rebuilds(start: &Start, welcome: &Welcome) -> Option<(Timestamp, Timestamp)> {
    let since = match start {
        Start::Since(time) => *time,
        Start::AfterStamp(stamp) => stamp.time(),
        _ => return None,
    };
    let first_later = welcome.epochs.iter().find(|epoch| since < epoch.began)?;
    Some((first_later.intact_through.max(since), welcome.epochs.last()?.began))
}

/// Checks that a cursor is of this cluster, and was made under the order that is now requested.
fn check_cursor(cursor: &Cursor, qos: &Requested, welcome: &Welcome) -> Result<(), Error> {
    let (theirs, ours) = (cursor.cluster, welcome.cluster);
    if theirs != ours || !cursor.fits(welcome.lanes) {
        return Err(Error::Invalid(format!("the cursor is of cluster {theirs}, not {ours}")));
    }
    let (made, requested) = (cursor.order, qos.order());
    if made != requested {
        return Err(Error::Refused(format!(
            "the cursor was made under order {made}, and cannot resume under {requested}"
        )));
    }
    Ok(())
}
