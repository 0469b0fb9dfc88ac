//! The record of what each source published and each reader got in a chaos run.
//!
//! All tasks share one thread, and no borrow of a `RefCell` outlasts a call.
//!
//! Here a *source* is whatever publishes one topic, and a *reader* is one subscriber or one whole group.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde::Serialize;

use super::keyed_ledger::KeyedLedger;
use super::topic::{Guarantee, Topic};
use crate::measure::{Audit, Findings};

/// The publishing side of one topic, whose samples are numbered from 0.
#[derive(Default)]
struct Source {
    published: u64,
    /// The samples whose outcome the publisher never learnt. They need not arrive.
    in_doubt: BTreeSet<u64>,
    /// The samples whose schedules were cancelled in time. They must not arrive.
    cancelled: BTreeSet<u64>,
}

/// What one reader has got of one topic so far.
struct Record {
    topic: Topic,
    guarantee: Guarantee,
    audit: Audit,
    /// For each sample's number, when the cluster first confirmed the reader's acknowledgement.
    confirmed_at: Vec<Option<Instant>>,
    /// How many samples came again after their acknowledgement had been confirmed.
    undone: u64,
}

/// The verdict on what one reader got of one topic.
#[derive(Debug, Serialize)]
pub struct ReaderAudit {
    pub reader: String,
    topic: String,
    #[serde(rename = "promise")]
    guarantee: Guarantee,
    #[serde(flatten)]
    pub findings: Findings,
    /// Samples that came after their acknowledgement or their cancellation had been confirmed.
    pub undone: u64,
    /// Whether the guarantee was kept: something arrived, nothing that is owed is missing, and the
    /// audit is not broken.
    pub holds: bool,
}

impl ReaderAudit {
    /// Whether there was a violation that no later delivery can mend. That is a repeat or a reordering that
    /// the guarantee forbids, or a sample that came after its acknowledgement or cancellation was confirmed.
    pub fn is_broken(&self) -> bool {
        self.undone > 0
            || self.findings.duplicated > 0 && self.guarantee != Guarantee::AtLeastOnce
            || self.findings.out_of_order > 0 && self.guarantee == Guarantee::OnceInOrder
    }
}

impl fmt::Display for ReaderAudit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { reader, topic, findings, undone, .. } = self;
        write!(
            f,
            "the reader {reader:?} of {topic}: {findings}, {undone} confirmed acknowledgements or cancellations undone"
        )
    }
}

/// Hands out the samples to publish, and audits every delivery against them.
pub struct Ledger {
    /// The size of each payload, in bytes.
    size: usize,
    sources: RefCell<BTreeMap<Topic, Source>>,
    /// By the reader's name, and then by the topic's name.
    records: RefCell<BTreeMap<String, BTreeMap<String, Record>>>,
    is_publishing: Cell<bool>,
    /// The audits of keyed writes and reads that no count of deliveries can make.
    pub keyed: KeyedLedger,
}

impl Ledger {
    pub fn new(size: usize) -> Self {
        let sources = Topic::all().map(|topic| (topic, Source::default())).collect();
        Self {
            size,
            sources: RefCell::new(sources),
            records: RefCell::default(),
            is_publishing: Cell::new(true),
            keyed: KeyedLedger::default(),
        }
    }

    pub fn stop_publishing(&self) {
        self.is_publishing.set(false);
    }

    pub fn is_publishing(&self) -> bool {
        self.is_publishing.get()
    }

    /// The number and the payload of the topic's next sample, or `None` once the publishing is over.
    pub fn next(&self, topic: Topic) -> Option<(u64, String)> {
        if !self.is_publishing.get() {
            return None;
        }
        let mut sources = self.sources.borrow_mut();
        let source = sources.get_mut(&topic).expect("each topic has one");
        let number = source.published;
        source.published += 1;
        Some((number, self.payload(number)))
    }

    /// The payload of the sample with this number, on any topic.
    pub fn payload(&self, number: u64) -> String {
        format!("{number:.<0$}", self.size)
    }

    /// Notes that a client is about to try to publish this sample, on a topic whose clients compete for each
    /// number. One of them must succeed, so the sample is owed from now on.
    pub fn mark_attempted(&self, topic: Topic, number: u64) {
        let mut sources = self.sources.borrow_mut();
        let source = sources.entry(topic).or_default();
        source.published = source.published.max(number + 1);
    }

    /// Notes that the cluster has confirmed that this sample's schedule was cancelled in time.
    pub fn mark_cancelled(&self, topic: Topic, number: u64) {
        self.sources.borrow_mut().entry(topic).or_default().cancelled.insert(number);
    }

    /// Notes that the publisher cannot know whether this sample was stored.
    pub fn mark_in_doubt(&self, topic: Topic, number: u64) {
        self.sources.borrow_mut().entry(topic).or_default().in_doubt.insert(number);
    }

    /// Declares which topics a reader is owed, and under which guarantees. The members of a group
    /// count as one reader, so only the first call for a name has an effect.
    pub fn open(&self, reader: &str, topics: impl IntoIterator<Item = (Topic, Guarantee)>) {
        let record = |(topic, guarantee): (Topic, Guarantee)| {
            let record = Record {
                topic,
                guarantee,
                audit: Audit::default(),
                confirmed_at: Vec::new(),
                undone: 0,
            };
            (topic.name(), record)
        };
        self.records
            .borrow_mut()
            .entry(reader.into())
            .or_insert_with(|| topics.into_iter().map(record).collect());
    }

    /// Notes a delivery, and returns the sample's number. Fails for a sample that was not published for
    /// this reader. A sample whose acknowledgement was confirmed at least `in_transit` ago should not have
    /// come again, and counts as `undone`.
    pub fn record(
        &self,
        reader: &str,
        topic: &str,
        payload: &[u8],
        in_transit: Duration,
    ) -> Result<u64> {
        let mut records = self.records.borrow_mut();
        let record = records.get_mut(reader).and_then(|records| records.get_mut(topic));
        let number =
            str::from_utf8(payload).ok().and_then(|text| text.trim_end_matches('.').parse().ok());
        let is_published = |(record, number): &(&mut Record, u64)| {
            *number < self.sources.borrow()[&record.topic.source()].published
        };
        let Some((record, number)) = record.zip(number).filter(is_published) else {
            bail!("the reader {reader:?} got a sample on {topic} that was not published for it");
        };
        record.audit.record(number as usize);
        let confirmed_at = record.confirmed_at.get(number as usize).copied().flatten();
        record.undone += u64::from(confirmed_at.is_some_and(|at| at.elapsed() >= in_transit));
        Ok(number)
    }

    /// Notes that the cluster has confirmed the reader's acknowledgement of a sample that was recorded.
    pub fn confirm(&self, reader: &str, topic: &str, number: u64) {
        let mut records = self.records.borrow_mut();
        let record = records
            .get_mut(reader)
            .and_then(|records| records.get_mut(topic))
            .expect("it was recorded");
        let length = record.confirmed_at.len().max(number as usize + 1);
        record.confirmed_at.resize(length, None);
        record.confirmed_at[number as usize].get_or_insert_with(Instant::now);
    }

    /// The verdict so far for each reader and topic, sorted by reader.
    pub fn audits(&self) -> Vec<ReaderAudit> {
        let sources = self.sources.borrow();
        let mut audits = Vec::new();
        for (reader, records) in self.records.borrow().iter() {
            for (topic, Record { topic: key, guarantee, audit, undone, .. }) in records {
                let source = &sources[&key.source()];
                let mut findings = audit.findings(source.published);
                let has = |number: &&u64| audit.has(**number as usize);
                let not_owed = source.in_doubt.union(&source.cancelled);
                findings.lost -= not_owed.filter(|number| !has(number)).count() as u64;
                let reader = reader.clone();
                let topic = topic.clone();
                let mut account = ReaderAudit {
                    reader,
                    topic,
                    guarantee: *guarantee,
                    findings,
                    undone: undone + source.cancelled.iter().filter(has).count() as u64,
                    holds: false,
                };
                let is_whole = findings.lost == 0 || *guarantee == Guarantee::AtMostOnce;
                account.holds = is_whole && findings.delivered > 0 && !account.is_broken();
                audits.push(account);
            }
        }
        audits
    }

    /// Whether any client has seen a violation that no later delivery can mend.
    pub fn is_broken(&self) -> bool {
        self.keyed.is_broken() || self.audits().iter().any(ReaderAudit::is_broken)
    }

    /// Whether every reader has all that it is owed.
    pub fn is_complete(&self) -> bool {
        self.audits().iter().all(|account| account.holds)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether `guarantee` is kept if the samples numbered in `delivered` arrive. Three are published, of
    /// which the last is in doubt. With `confirms`, each delivery's acknowledgement is confirmed.
    fn holds(guarantee: Guarantee, delivered: &[u64], confirms: bool) -> bool {
        let ledger = Ledger::new(8);
        let topic = Topic::Http;
        ledger.open("reader", [(topic, guarantee)]);
        let payloads = [(); 3].map(|()| ledger.next(topic).unwrap().1);
        ledger.mark_in_doubt(topic, 2);
        for &number in delivered {
            ledger
                .record(
                    "reader",
                    &topic.name(),
                    payloads[number as usize].as_bytes(),
                    Duration::ZERO,
                )
                .unwrap();
            if confirms {
                ledger.confirm("reader", &topic.name(), number);
            }
        }
        ledger.is_complete()
    }

    #[test]
    fn each_guarantee_allows_only_its_own_faults() {
        use Guarantee::*;
        let kept = |delivered| {
            [OnceInOrder, Once, AtLeastOnce, AtMostOnce]
                .map(|guarantee| holds(guarantee, delivered, false))
        };
        assert_eq!(kept(&[0, 1]), [true; 4]);
        assert_eq!(kept(&[1, 0, 2]), [false, true, true, true]);
        assert_eq!(kept(&[0, 1, 1]), [false, false, true, false]);
        assert_eq!(kept(&[0, 2]), [false, false, false, true]);
        assert_eq!(kept(&[]), [false; 4]);
    }

    #[test]
    fn a_repeat_after_a_confirmed_acknowledgement_breaks_at_least_once() {
        assert!(holds(Guarantee::AtLeastOnce, &[0, 1], true));
        assert!(!holds(Guarantee::AtLeastOnce, &[0, 1, 0], true));
    }

    /// Whether the promise of `topic` is kept if the samples in `delivered` arrive, after `publish`.
    fn holds_after(topic: Topic, publish: fn(&Ledger), delivered: &[u64]) -> bool {
        let ledger = Ledger::new(8);
        ledger.open("reader", [(topic, topic.guarantee())]);
        publish(&ledger);
        for &number in delivered {
            let payload = ledger.payload(number);
            ledger.record("reader", &topic.name(), payload.as_bytes(), Duration::ZERO).unwrap();
        }
        ledger.is_complete()
    }

    #[test]
    fn a_schedule_fires_once_unless_it_was_cancelled_in_time_and_then_never() {
        let schedule = |ledger: &Ledger| {
            for _ in 0..3 {
                ledger.next(Topic::Scheduled);
            }
            ledger.mark_cancelled(Topic::Scheduled, 1);
        };
        let kept = [&[2, 0][..], &[0, 1, 2], &[0], &[0, 2, 2]]
            .map(|delivered| holds_after(Topic::Scheduled, schedule, delivered));
        assert_eq!(kept, [true, false, false, false]);
    }

    #[test]
    fn an_outbox_has_one_sample_for_each_count_however_many_transactions_tried() {
        let attempt = |ledger: &Ledger| {
            for number in [0, 0, 1, 0, 1] {
                ledger.mark_attempted(Topic::Outbox, number);
            }
        };
        let kept = [&[0, 1][..], &[0, 0, 1], &[0], &[1, 0]]
            .map(|delivered| holds_after(Topic::Outbox, attempt, delivered));
        assert_eq!(kept, [true, false, false, false]);
    }

    #[test]
    fn a_sample_that_was_never_published_is_an_error() {
        let ledger = Ledger::new(8);
        ledger.open("reader", [(Topic::Http, Guarantee::Once)]);
        assert!(ledger.record("reader", &Topic::Http.name(), b"0", Duration::ZERO).is_err());
    }
}
