//! One subscription to keyed topics, which records each sample and gap as soon as it comes.

use std::time::Duration;

use tidings_client_core::{Core, Event, Item, Request};
use tidings_protocol::keyed::{DUE_ATTRIBUTE, KeyChange, MISSED_ATTRIBUTE, SCHEDULE_ATTRIBUTE};
use tidings_protocol::wire::{Start, Until};
use tidings_protocol::{
    Moment, Order, Pick, Stamp, SubscriptionId, Timestamp, Value, decode_attributes,
};

use crate::history::{Caller, Content, Firing, KeyedRecord, ReaderLog, ReaderStart, Sighting};

pub struct Reader {
    /// The record with which each of the reader's subscriptions begins.
    blank: ReaderLog,
    /// The present subscription, with the index of its record.
    open: Option<(SubscriptionId, usize)>,
    has_ended: bool,
}

impl Reader {
    pub fn new(name: String, caller: Caller, patterns: Vec<String>, start: ReaderStart) -> Self {
        let blank = ReaderLog {
            name,
            caller,
            patterns,
            start,
            has_total_order: false,
            requested_at: Duration::ZERO,
            confirmed_at: None,
            sightings: Vec::new(),
            gaps: Vec::new(),
            ended: None,
            was_killed: false,
        };
        Self { blank, open: None, has_ended: false }
    }

    pub fn request_total_order(&mut self) {
        self.blank.has_total_order = true;
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// Notes that the process was killed. The next poll begins a new subscription.
    pub fn restart(&mut self, record: &mut KeyedRecord) {
        if let Some((_, index)) = self.open.take() {
            record.readers[index].was_killed = true;
        }
    }

    /// Subscribes if need be, and records what has come. Returns the latest stamp among that.
    pub fn poll(
        &mut self,
        core: &mut Core,
        record: &mut KeyedRecord,
        now: Duration,
        moment: Moment,
    ) -> Option<Stamp> {
        let (id, index) = *self.open.get_or_insert_with(|| {
            record.readers.push(ReaderLog { requested_at: now, ..self.blank.clone() });
            let id = core.subscribe(request_of(&self.blank)).expect("the scenario was validated");
            (id, record.readers.len() - 1)
        });
        let log = &mut record.readers[index];
        let mut latest = None;
        while !self.has_ended
            && let Some(item) = core.next(id, || moment)
        {
            match item {
                Item::Sample(delivered) => {
                    let stamp = delivered.stamp.expect("keyed samples are stored");
                    core.subscriptions.acknowledge(id, stamp, delivered.track);
                    let sample = delivered.record();
                    let content = content_of(sample.attributes, sample.payload);
                    log.sightings.push(Sighting {
                        topic: sample.topic.into(),
                        stamp,
                        content,
                        at: now,
                    });
                    latest = latest.max(Some(stamp));
                }
                Item::Event(Event::Subscribed) => _ = log.confirmed_at.get_or_insert(now),
                Item::Event(Event::Gap(gap)) if !gap.reason.is_best_effort() => log.gaps.push(gap),
                Item::Event(_) => {}
                Item::End(end) => {
                    log.ended = Some(end);
                    self.has_ended = true;
                }
            }
        }
        latest
    }
}

fn request_of(log: &ReaderLog) -> Request {
    let mut request = Request::new(log.patterns.clone());
    request.qos.order = log.has_total_order.then_some(Order::Total);
    request.start = match log.start {
        ReaderStart::History => Start::Since(Timestamp::START),
        ReaderStart::Values => Start::Select(Pick::Retained),
    };
    if log.caller != Caller::Client {
        request.until = Until::Now;
    }
    request
}

/// What a sample with these encoded attributes and this payload says.
pub fn content_of(attributes: &[u8], payload: &[u8]) -> Content {
    let read = || {
        let attributes = decode_attributes(attributes)?;
        match KeyChange::of(&attributes) {
            KeyChange::Deleted => return payload.is_empty().then_some(Content::Deleted),
            KeyChange::Expired => return payload.is_empty().then_some(Content::Expired),
            KeyChange::Put { .. } => {}
        }
        let (label, index) = str::from_utf8(payload).ok()?.trim_end().split_once('#')?;
        let Some(name) = attributes.text(SCHEDULE_ATTRIBUTE) else {
            return Some(Content::Step(label.into(), index.parse().ok()?));
        };
        let missed = match attributes.get(MISSED_ATTRIBUTE) {
            Some(&Value::Integer(missed)) => Some(missed.try_into().ok()?),
            _ => None,
        };
        let due = attributes.text(DUE_ATTRIBUTE)?.parse().ok()?;
        Some(Content::Fired(Firing { label: label.into(), name: name.into(), due, missed }))
    };
    read().unwrap_or(Content::Garbled)
}
