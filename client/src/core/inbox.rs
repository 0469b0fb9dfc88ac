//! One subscription: what its broker has sent and the application has not yet taken.

use std::collections::{BTreeMap, VecDeque};

use tidings_protocol::planted::Bug;
use tidings_protocol::wire::{SkipReason, Start, Subscribe, ToBroker, ToClient, Until, Welcome};
use tidings_protocol::{
    ClusterId, Cursor, Flow, PerPriority, Position, Priority, PrioritySet, PublisherId, Records,
    Reliability, Run, Share, Stamp, SubscriptionId, Timestamp,
};

use super::ledger::{Handed, Ledger};
use crate::event::Events;
use crate::{Error, Event, Gap, GapReason};

/// Past this many best-effort flows, the record of their order starts afresh.
const MOST_FLOWS: usize = 65_536;

/// A subscription as the application asked for it.
#[derive(Clone, Debug)]
pub struct Request {
    pub patterns: Vec<String>,
    pub filter: Option<String>,
    pub reliability: Reliability,
    /// Unless there is a `cursor`.
    pub start: Start,
    pub cursor: Option<Cursor>,
    pub until: Until,
    /// The broker sends no more of a priority while this much of it waits here.
    pub window_bytes: u32,
    /// Delivery pauses while this many samples are unacknowledged, or wait for an earlier one.
    pub most_open: usize,
}

impl Request {
    pub fn new(patterns: Vec<String>) -> Self {
        Self {
            patterns,
            filter: None,
            reliability: Reliability::default(),
            start: Start::Now,
            cursor: None,
            until: Until::Forever,
            window_bytes: 4 << 20,
            most_open: 4096,
        }
    }
}

#[derive(Debug)]
pub enum Item {
    Sample(Handed),
    Event(Event),
    /// It is given again on every later call.
    End(Result<(), Error>),
}

#[derive(Debug)]
struct Queued {
    run: Run,
    /// The next sample, and where it starts in the body.
    nth: u32,
    offset: usize,
}

#[derive(Debug)]
struct Progress {
    position: Position,
    runs: PerPriority<u64>,
    complete: bool,
}

/// The subscription's dealings with the broker in use.
#[derive(Debug, Default)]
struct Session {
    requested: bool,
    /// Runs that overtook the confirmation. `None` once that has come.
    early: Option<Vec<ToClient>>,
    runs: PerPriority<u64>,
    /// Reports that overtook some of the runs that they count: the oldest and the newest.
    progress: VecDeque<Progress>,
    uncredited: PerPriority<u32>,
}

#[derive(Debug)]
pub struct Inbox {
    subscribe: Subscribe,
    cluster: ClusterId,
    lanes: u8,
    most_open: usize,
    session: Session,
    wishes_to_talk: bool,
    is_confirmed: bool,
    /// `None` until the starting position is known.
    ledger: Option<Ledger>,
    /// Each is bounded by the window, and by as much again of best-effort samples.
    queues: PerPriority<VecDeque<Queued>>,
    waiting: PrioritySet,
    share: Share,
    /// The number after the last that arrived of each best-effort flow.
    best_effort: BTreeMap<(PublisherId, Flow), u64>,
    /// When the latest of them was published.
    last_best_effort: Option<Timestamp>,
    events: Events,
    end: Option<Result<(), Error>>,
}

impl Inbox {
    pub fn new(id: SubscriptionId, request: Request, welcome: &Welcome) -> Result<Self, Error> {
        let Request {
            patterns,
            filter,
            reliability,
            start,
            cursor,
            until,
            window_bytes,
            most_open,
        } = request;
        let held_bytes = PerPriority::default();
        let subscribe =
            Subscribe { id, patterns, filter, reliability, start, until, window_bytes, held_bytes };
        subscribe.parse(&welcome.limits)?;
        let is_foreign = |cursor: &Cursor| {
            (cursor.cluster, cursor.position.lanes()) != (welcome.cluster, welcome.lanes)
                || cursor.done_early.iter().any(|stamp| stamp.lane().0 >= welcome.lanes)
        };
        if let Some(Cursor { cluster, .. }) = cursor.as_ref().filter(|cursor| is_foreign(cursor)) {
            let ours = welcome.cluster;
            return Err(Error::Invalid(format!("the cursor is of cluster {cluster}, not {ours}")));
        }
        if most_open == 0 {
            return Err(Error::Invalid(
                "at least one sample must be allowed unacknowledged".into(),
            ));
        }
        Ok(Self {
            subscribe,
            cluster: welcome.cluster,
            lanes: welcome.lanes,
            most_open,
            session: Session::default(),
            wishes_to_talk: false,
            is_confirmed: false,
            ledger: cursor.map(Ledger::new),
            queues: PerPriority::default(),
            waiting: PrioritySet::default(),
            share: Share::default(),
            best_effort: BTreeMap::new(),
            last_best_effort: None,
            events: Events::default(),
            end: None,
        })
    }

    pub fn cursor(&self) -> Option<Cursor> {
        self.ledger.as_ref().map(|ledger| Cursor::clone(ledger.executed()))
    }

    pub fn leave_broker(&mut self, event: Event) {
        self.session = Session::default();
        if self.end.is_none() {
            self.events.push(event);
        }
    }

    pub fn take_wish_to_talk(&mut self) -> bool {
        std::mem::take(&mut self.wishes_to_talk)
    }

    /// Sends the request, if this broker has not had it, or else any credit that is due.
    pub fn talk(&mut self, send: &mut dyn FnMut(ToBroker)) {
        if self.end.is_some() {
            return;
        }
        if !self.session.requested {
            self.session =
                Session { requested: true, early: Some(Vec::new()), ..Session::default() };
            let held =
                |queue: &VecDeque<Queued>| queue.iter().map(|queued| queued.run.cost()).sum();
            self.subscribe.held_bytes = PerPriority(self.queues.0.each_ref().map(held));
            if let Some(ledger) = &self.ledger {
                self.subscribe.start = Start::After(ledger.received().clone());
            }
            return send(ToBroker::Subscribe(self.subscribe.clone()));
        }
        for priority in self.session.uncredited.those(|&bytes| bytes > 0).iter() {
            let bytes = std::mem::take(&mut self.session.uncredited[priority]);
            send(ToBroker::Credit { id: self.subscribe.id, priority, bytes });
        }
    }

    /// `time` is cluster time. An error is a message that no broker would send.
    pub fn handle(&mut self, message: ToClient, time: Timestamp) -> Result<(), &'static str> {
        match message {
            ToClient::Subscribed { start, until, .. } => {
                let early = self.session.early.take().filter(|_| start.lanes() == self.lanes);
                let cluster = self.cluster;
                self.ledger
                    .get_or_insert_with(|| Ledger::new(Cursor::new(cluster, start, Vec::new())));
                self.subscribe.until = until;
                if let Some(from) = self.last_best_effort.take() {
                    let reason = GapReason::BestEffortFailover;
                    self.events.push(Event::Gap(Gap { reason, from, to: time.max(from) }));
                }
                if !std::mem::replace(&mut self.is_confirmed, true) {
                    self.events.push(Event::Subscribed);
                }
                early
                    .ok_or("it confirmed out of turn")?
                    .into_iter()
                    .try_for_each(|run| self.handle(run, time))?;
            }
            ToClient::Deliver { .. } | ToClient::Skipped { .. } if self.session.early.is_some() => {
                self.session.early.get_or_insert_default().push(message);
            }
            ToClient::Deliver { run, .. } => self.receive(run)?,
            ToClient::Skipped { priority, reason, count, .. } => {
                self.session.runs[priority] += 1;
                self.events.push(Event::Skipped { reason, count });
            }
            ToClient::Progress { position, .. } if position.lanes() != self.lanes => {
                return Err("it reported progress in lanes that do not exist");
            }
            ToClient::Progress { position, runs, complete, .. } => {
                self.session.progress.truncate(1);
                self.session.progress.push_back(Progress { position, runs, complete });
            }
            ToClient::Notice { notice, .. } => self.events.push(notice.into()),
            ToClient::Ended { refusal, .. } => self.end = Some(Err(refusal.into())),
            _ => unreachable!("the message is about a subscription"),
        }
        self.apply_progress();
        Ok(())
    }

    fn receive(&mut self, run: Run) -> Result<(), &'static str> {
        let (batch, count) = (&run.batch, run.len());
        let ledger = self.ledger.as_mut().ok_or("it delivered out of turn")?;
        if run.is_empty() || run.stamp.is_some_and(|stamp| stamp.lane().0 >= self.lanes) {
            return Err("it sent a malformed delivery");
        }
        let priority = batch.flow.priority;
        self.session.runs[priority] += 1;
        if let Some(last) = run.stamp_of(count - 1) {
            ledger.receive(last, priority, count);
        } else {
            if self.best_effort.len() >= MOST_FLOWS {
                self.best_effort.clear();
            }
            let next = self.best_effort.entry((batch.publisher, batch.flow)).or_default();
            if batch.sequence < *next {
                self.events
                    .push(Event::Skipped { reason: SkipReason::Overtaken, count: count.into() });
                self.credit(priority, run.cost());
                return Ok(());
            }
            *next = batch.next_sequence();
            self.last_best_effort = self.last_best_effort.max(Some(batch.origin));
        }
        self.queues[priority].push_back(Queued { run, nth: 0, offset: 0 });
        self.waiting.set(priority, true);
        Ok(())
    }

    fn apply_progress(&mut self) {
        let Session { runs, progress, .. } = &mut self.session;
        let Some(ledger) = &mut self.ledger else { return };
        while let Some(report) = progress.front()
            && (Priority::all().all(|priority| runs[priority] >= report.runs[priority])
                || Bug::EarlyProgress.is_planted())
        {
            ledger.advance(&report.position);
            if report.complete {
                self.end = Some(Ok(()));
            }
            progress.pop_front();
        }
    }

    fn credit(&mut self, priority: Priority, bytes: u32) {
        let uncredited = &mut self.session.uncredited[priority];
        *uncredited = uncredited.saturating_add(bytes);
        self.wishes_to_talk |= *uncredited >= self.subscribe.window_bytes / 4;
    }

    /// Returns whether that ended a pause in delivery.
    pub fn acknowledge(&mut self, stamp: Stamp, priority: Priority) -> bool {
        let Some(ledger) = &mut self.ledger else { return false };
        let was_paused = ledger.open() >= self.most_open;
        ledger.acknowledge(stamp, priority);
        was_paused && ledger.open() < self.most_open
    }

    /// `time` gives cluster time.
    pub fn next(&mut self, time: impl Fn() -> Timestamp) -> Option<Item> {
        while self.events.is_empty()
            && self.ledger.as_ref().is_some_and(|ledger| ledger.open() < self.most_open)
            && let Some(priority) = self.share.pick(self.waiting)
        {
            if let Some(sample) = self.take_sample(priority, &time) {
                return Some(Item::Sample(sample));
            }
        }
        let end = || self.end.clone().filter(|_| self.waiting.is_empty()).map(Item::End);
        self.events.pop().map(Item::Event).or_else(end)
    }

    /// Takes samples from the first run until one is to be handed over or the run is used up.
    fn take_sample(&mut self, priority: Priority, time: impl Fn() -> Timestamp) -> Option<Handed> {
        let ledger = self.ledger.as_mut().expect("samples have been received");
        let Queued { run, nth, offset } = self.queues[priority].front_mut().expect("it waits");
        let (batch, mut handed) = (&run.batch, None);
        while handed.is_none() && *nth < run.len() {
            let Some((record, encoded)) = Records(&batch.body[*offset..]).next() else {
                let problem = "the broker sent a malformed sample".to_owned();
                (self.end, self.waiting) =
                    (Some(Err(Error::Failed(problem))), PrioritySet::default());
                return None;
            };
            let stamp = run.stamp_of(*nth);
            let was_done = stamp.is_some_and(|stamp| ledger.was_done(stamp));
            let is_next = stamp.is_some_and(|stamp| ledger.hand_over(stamp, priority));
            let has_expired =
                record.expires_after_us.is_some() && record.has_expired(batch.origin, time());
            if was_done || has_expired {
                stamp.inspect(|&stamp| ledger.acknowledge(stamp, priority));
                if !was_done {
                    self.events.push(Event::Skipped { reason: SkipReason::Expired, count: 1 });
                }
            } else {
                handed = Some(Handed {
                    encoded: batch.body.slice(*offset..*offset + encoded.len()),
                    publisher: batch.publisher,
                    sequence: batch.sequence.saturating_add(run.offset(*nth).into()),
                    flow: batch.flow,
                    reliability: batch.flow.reliability.min(self.subscribe.reliability),
                    stamp,
                    before: ledger.executed().clone(),
                    is_next,
                });
            }
            (*nth, *offset) = (*nth + 1, *offset + encoded.len());
        }
        if *nth == run.len() {
            let cost = run.cost();
            self.queues[priority].pop_front();
            self.waiting.set(priority, !self.queues[priority].is_empty());
            self.credit(priority, cost);
        }
        handed
    }
}
