//! Internal to Tidings: the library's logic, without I/O, so that the simulator can run it.

mod contact;
mod failover;
mod inbox;
mod ledger;
mod outbox;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;

use tidings_protocol::status::ClusterStatus;
use tidings_protocol::wire::{
    LinkEvent, LinkId, Links, NetAction, NetEvent, Stream, ToBroker, ToClient, Welcome, decode,
};
use tidings_protocol::{Cursor, Limits, Moment, Priority, Stamp, SubscriptionId};
use tokio::sync::SetOnce;

pub use self::contact::Timing;
use self::failover::{Change, Failover};
use self::inbox::Inbox;
pub use self::inbox::{Item, Request};
pub use self::ledger::Handed;
use self::outbox::Outbox;
pub use self::outbox::{Draft, Ticket};
use crate::{Error, Event};

#[derive(Clone, Debug)]
pub struct Config {
    pub addresses: Vec<SocketAddr>,
    pub zone: Option<String>,
    /// The name of the broker to use first.
    pub broker: Option<String>,
    pub standby: bool,
    pub timing: Timing,
    /// How many unacknowledged bytes a publisher may hold at each priority.
    pub buffer_bytes: usize,
    /// The source of the publisher's id and of all jitter.
    pub seed: u128,
}

pub type StatusTicket = Arc<SetOnce<Result<ClusterStatus, Error>>>;

/// Make requests and call [`handle_net`](Self::handle_net) in any order, then
/// [`advance`](Self::advance), then drain [`poll_net`](Self::poll_net). Do so again by the
/// [`deadline`](Self::deadline), which any request can bring forward.
pub struct Core {
    links: Links,
    failover: Failover,
    outbox: Outbox,
    inboxes: BTreeMap<SubscriptionId, Inbox>,
    last_id: SubscriptionId,
    /// Subscriptions that have something to send to the broker.
    talkers: BTreeSet<SubscriptionId>,
    /// Subscriptions that may have something new for the application.
    woken: BTreeSet<SubscriptionId>,
    /// Callers that ask while a survey is in progress share the next one.
    surveys: VecDeque<StatusTicket>,
    survey_sent: bool,
    /// Whether a request has left work for `advance`.
    stirred: bool,
}

impl Core {
    pub fn new(config: Config, now: Moment) -> Self {
        Self {
            links: Links::new(&Limits::default()),
            outbox: Outbox::new(&config, now),
            failover: Failover::new(config, now),
            inboxes: BTreeMap::new(),
            last_id: SubscriptionId(0),
            talkers: BTreeSet::new(),
            woken: BTreeSet::new(),
            surveys: VecDeque::new(),
            survey_sent: false,
            stirred: true,
        }
    }

    /// What the broker in use, or the last one, said of itself. The requests below need one.
    pub fn welcome(&self) -> Option<&Welcome> {
        self.failover.welcome()
    }

    fn limits(&self) -> &Limits {
        &self.welcome().expect("the client has been connected").limits
    }

    /// The name of the broker in use.
    pub fn broker(&self) -> Option<&str> {
        self.failover.primary().and(self.welcome()).map(|welcome| welcome.name.as_str())
    }

    pub fn has_standby(&self) -> bool {
        self.failover.has_standby()
    }

    /// Why no broker can be reached.
    pub fn trouble(&self) -> String {
        self.failover.trouble()
    }

    pub fn has_room(&self, priority: Priority) -> bool {
        self.outbox.has_room(priority)
    }

    /// The caller first waits until there is room.
    pub fn publish(&mut self, draft: &Draft<'_>, now: Moment) -> Result<Ticket, Error> {
        let limits = &self.failover.welcome().expect("the client has been connected").limits;
        self.stirred = true;
        self.outbox.push(draft, limits, now)
    }

    /// Stops waiting for a sample. If it has not been sent, it never will be.
    pub fn give_up(&mut self, ticket: &Ticket) -> Result<Option<Stamp>, Error> {
        if let Some(outcome) = ticket.outcome() {
            return outcome;
        }
        let cause = match self.broker() {
            Some(broker) => format!("{broker} gave no acknowledgement in time"),
            None => format!("no broker is in reach ({})", self.trouble()),
        };
        match self.outbox.withdraw(ticket) {
            true => Err(Error::Unreachable(format!("not stored: {cause}"))),
            false => Err(Error::OutcomeUnknown(cause)),
        }
    }

    /// The last sample of each flow that has no outcome.
    pub fn unsettled(&self) -> Vec<Ticket> {
        self.outbox.unsettled()
    }

    pub fn subscribe(&mut self, request: Request) -> Result<SubscriptionId, Error> {
        self.limits().check_subscriptions(self.inboxes.len() + 1)?;
        self.last_id.0 += 1;
        let inbox = Inbox::new(self.last_id, request, self.welcome().expect("it has limits"))?;
        self.inboxes.insert(self.last_id, inbox);
        self.stir(self.last_id);
        Ok(self.last_id)
    }

    pub fn unsubscribe(&mut self, id: SubscriptionId) {
        self.inboxes.remove(&id);
        self.stir(id);
    }

    fn stir(&mut self, id: SubscriptionId) {
        self.talkers.insert(id);
        self.stirred = true;
    }

    /// The next thing for the application. `now` is asked only if a sample may have expired.
    pub fn next(&mut self, id: SubscriptionId, now: impl Fn() -> Moment) -> Option<Item> {
        let inbox = self.inboxes.get_mut(&id)?;
        let item = inbox.next(|| self.failover.time(now()).unwrap_or_default());
        if inbox.take_wish_to_talk() {
            self.stir(id);
        }
        item
    }

    pub fn acknowledge(&mut self, id: SubscriptionId, stamp: Stamp, priority: Priority) {
        if self.inboxes.get_mut(&id).is_some_and(|inbox| inbox.acknowledge(stamp, priority)) {
            self.woken.insert(id);
        }
    }

    /// `None` until the subscription is confirmed.
    pub fn cursor(&self, id: SubscriptionId) -> Option<Cursor> {
        self.inboxes.get(&id)?.cursor()
    }

    pub fn survey(&mut self) -> StatusTicket {
        if self.surveys.len() <= usize::from(self.survey_sent) {
            self.surveys.push_back(StatusTicket::default());
        }
        self.stirred = true;
        self.surveys.back().expect("there is one").clone()
    }

    pub fn handle_net(&mut self, event: NetEvent) {
        self.links.handle(event);
    }

    pub fn poll_net(&mut self) -> Option<NetAction> {
        self.links.poll_action()
    }

    /// A subscription whose `next` is worth calling again.
    pub fn poll_woken(&mut self) -> Option<SubscriptionId> {
        self.woken.pop_first()
    }

    pub fn is_stirred(&self) -> bool {
        self.stirred || self.links.has_events()
    }

    pub fn deadline(&self) -> Moment {
        match (self.is_stirred(), self.failover.primary()) {
            (true, _) => Moment(0),
            (false, Some(_)) => self.failover.deadline().min(self.outbox.deadline()),
            (false, None) => self.failover.deadline(),
        }
    }

    pub fn advance(&mut self, now: Moment) {
        self.stirred = false;
        while let Some(event) = self.links.poll_event() {
            self.handle_link_event(event, now);
        }
        self.failover.advance(self.outbox.waiting_since(), now, &mut self.links);
        if let Some(change) = self.failover.take_change() {
            self.handle_change(change, now);
        }
        let Some(link) = self.failover.primary() else { return self.talkers.clear() };
        // Without the cluster's time a lifespan cannot be told, and no majority is up to store it.
        if let Some(time) = self.failover.time(now) {
            self.outbox.advance(link, time, now, &mut self.links);
        }
        // A great many subscriptions move to a new broker as fast as the link takes them.
        while self.links.has_room(link, Stream::Control)
            && let Some(id) = self.talkers.pop_first()
        {
            let mut send = |message| self.links.send(link, Stream::Control, message);
            match self.inboxes.get_mut(&id) {
                Some(inbox) => inbox.talk(&mut send),
                None => send(ToBroker::Unsubscribe { id }),
            }
        }
        if !self.surveys.is_empty() && !std::mem::replace(&mut self.survey_sent, true) {
            self.links.send(link, Stream::Control, ToBroker::Survey);
        }
    }

    fn handle_change(&mut self, Change { from, reason }: Change, now: Moment) {
        let to = self.broker().map(str::to_owned);
        self.survey_sent = false;
        self.outbox.leave_broker();
        if let Some(welcome) = self.failover.primary().and(self.failover.welcome()) {
            self.outbox.join_broker(welcome.lane, now);
        }
        for (&id, inbox) in &mut self.inboxes {
            let (from, reason) = (from.clone(), reason.clone());
            inbox.leave_broker(match to.clone() {
                Some(to) => Event::Failover { from, to, reason },
                None => Event::Disconnected { from, reason },
            });
            self.talkers.insert(id);
            self.woken.insert(id);
        }
    }

    fn handle_link_event(&mut self, event: LinkEvent, now: Moment) {
        match event {
            LinkEvent::Opened { link, .. } => {
                self.failover.handle_opened(link, now, &mut self.links)
            }
            LinkEvent::Frame { link, frame } => {
                let message = decode(&frame).map_err(|_| "it sent a malformed frame");
                if let Err(problem) = message.and_then(|message| self.handle(link, message, now)) {
                    self.links.close(link, problem);
                }
            }
            LinkEvent::Room { .. } => {}
            LinkEvent::Closed { link, reason } => self.failover.handle_closed(link, reason, now),
        }
    }

    fn handle(&mut self, link: LinkId, message: ToClient, now: Moment) -> Result<(), &'static str> {
        let Some(message) = self.failover.handle_message(link, message, now) else { return Ok(()) };
        match message {
            ToClient::Outcome { publisher, flow, sequence, outcome } => {
                self.outbox.handle_outcome(publisher, flow, sequence, outcome, now);
            }
            ToClient::Resend { attempt } => self.outbox.handle_resend(attempt, now),
            ToClient::Status(result) => {
                self.survey_sent = false;
                let ticket = self.surveys.pop_front().ok_or("it sent a status unasked")?;
                ticket.set(result.map_err(Error::from)).ok();
            }
            ToClient::Subscribed { id, .. }
            | ToClient::Deliver { id, .. }
            | ToClient::Skipped { id, .. }
            | ToClient::Progress { id, .. }
            | ToClient::Notice { id, .. }
            | ToClient::Ended { id, .. } => {
                if let Some(inbox) = self.inboxes.get_mut(&id) {
                    inbox.handle(message, self.failover.time(now).unwrap_or_default())?;
                    self.talkers.extend(inbox.take_wish_to_talk().then_some(id));
                    self.woken.insert(id);
                }
            }
            _ => return Err("it sent a message out of turn"),
        }
        Ok(())
    }
}
