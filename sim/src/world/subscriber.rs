//! A program that subscribes through the production client core, and saves its cursor with each
//! sample that it executes.

use std::time::Duration;

use fastrand::Rng;
use tidings_client::core::{Core, Handed, Item, Request};
use tidings_client::{After, Cursor, Event, Timestamp};
use tidings_protocol::wire::{Start, Until};
use tidings_protocol::{Moment, SubscriptionId};

use crate::history::{Granted, History, Purpose, Reading};

pub struct Subscribing {
    pub reading: usize,
    id: Option<SubscriptionId>,
    /// It survives a crash.
    saved: Option<Cursor>,
    in_hand: Vec<(Option<usize>, Handed)>,
    /// When one of the samples in hand will be done.
    done_at: Option<Duration>,
}

impl Subscribing {
    pub fn new(reading: usize) -> Self {
        Self { reading, id: None, saved: None, in_hand: Vec::new(), done_at: None }
    }

    pub fn crash(&mut self, history: &mut History) {
        *self = Self { saved: self.saved.take(), ..Self::new(self.reading) };
        history.readings[self.reading].life += 1;
    }

    fn request(&self, reading: &Reading) -> Request {
        let wants = &reading.wants;
        let mut request = Request::new(wants.patterns.clone());
        (request.filter, request.qos) = (wants.filter(), wants.qos());
        (request.window_bytes, request.cursor) = (wants.window.0 as u32, self.saved.clone());
        match &reading.purpose {
            Purpose::Resume { after: After::Cursor(cursor), .. } => {
                request.cursor = Some(cursor.clone())
            }
            Purpose::Resume { after: After::Stamp(stamp), .. } => {
                request.start = Start::AfterStamp(*stamp)
            }
            _ if wants.since_start => request.start = Start::Since(Timestamp::START),
            _ => {}
        }
        if !matches!(reading.purpose, Purpose::Subscriber) {
            request.until = Until::Now;
        }
        request
    }

    /// Returns when it next has something to do.
    pub fn act(
        &mut self,
        core: &mut Core,
        history: &mut History,
        random: &mut Rng,
        now: Duration,
        moment: Moment,
    ) -> Option<Duration> {
        let reading = &mut history.readings[self.reading];
        let (workers, work) = (reading.wants.workers, reading.wants.work.0);
        if now < reading.wants.at.0 {
            return Some(reading.wants.at.0);
        }
        let id = self.id.unwrap_or_else(|| {
            if self.saved.is_none() {
                reading.requested_at = now;
            }
            core.subscribe(self.request(reading)).expect("the scenario was validated")
        });
        self.id = Some(id);
        loop {
            while self.in_hand.len() < workers && history.readings[self.reading].ended.is_none() {
                let Some(item) = core.next(id, || moment) else { break };
                self.take(item, core, history, now);
            }
            if self.in_hand.is_empty() {
                return None;
            }
            let done_at = *self.done_at.get_or_insert(now + work);
            if now < done_at {
                return Some(done_at);
            }
            let (sample, handed) = self.in_hand.swap_remove(random.usize(..self.in_hand.len()));
            handed.stamp.inspect(|&stamp| core.acknowledge(id, stamp, handed.track));
            // With one worker, the cursor that came with the sample is the one to save.
            let cursor = if workers == 1 {
                handed.cursor()
            } else {
                core.cursor(id).expect("it is confirmed")
            };
            history.readings[self.reading].execute(sample, random, || cursor.clone());
            (self.saved, self.done_at) = (Some(cursor), None);
        }
    }

    fn take(&mut self, item: Item, core: &Core, history: &mut History, now: Duration) {
        match item {
            Item::Sample(handed) => {
                let record = handed.record();
                let granted = Granted {
                    reliability: handed.reliability,
                    order: handed.order,
                    priority: handed.priority,
                };
                let sample = history.deliver(
                    self.reading,
                    (record.topic, record.payload),
                    handed.stamp,
                    granted,
                    now,
                );
                self.in_hand.push((sample, handed));
            }
            Item::Event(event) => {
                if matches!(event, Event::Subscribed) {
                    self.saved = self.id.and_then(|id| core.cursor(id));
                }
                history.readings[self.reading].note(&event, now);
            }
            Item::End(end) => history.readings[self.reading].ended = Some(end.map(|()| now)),
        }
    }
}
