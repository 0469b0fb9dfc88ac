//! What a lane remembers of its publishers, so that a resent batch is stored only once. Every
//! replica builds this from the log alone.
//!
//! A publisher's *epoch* is not the cluster's: it rises each time that the publisher moves to
//! another broker.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidings_protocol::planted::Bug;
use tidings_protocol::wire::{FlowSequences, Outcome, PublisherRecord, mqtt_session_publisher};
use tidings_protocol::{Batch, Flow, PublisherId, Timestamp};

use super::entry::{Content, Entry, Verdict};
use super::keyed_entry::Cause;
use super::mqtt_sessions::MqttSessionChange;

/// How often, by the log's own time, idle publishers are looked for.
const SWEEP_INTERVAL: Duration = Duration::from_secs(600);
/// The most outcomes that are kept for one flow, past which the oldest is forgotten. The client
/// library keeps far fewer batches in flight.
const MAX_OUTCOMES: usize = 1024;

/// The sequence numbers and recent outcomes of every publisher that uses a lane.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Publishers {
    records: BTreeMap<PublisherId, Publisher>,
    /// The time of the entry at which idle publishers were last forgotten.
    swept_at: Timestamp,
}

/// What the lane remembers of one publisher.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Publisher {
    /// Who holds the publisher's name or MQTT session. 0 for an anonymous publisher.
    holder: u64,
    /// The holder's latest publisher epoch. Batches of earlier epochs are fenced.
    epoch: u32,
    last_active: Timestamp,
    flows: BTreeMap<Flow, Box<FlowRecord>>,
    /// Whether the publisher belongs to an MQTT session, and lasts as long as that session.
    is_mqtt_session: bool,
    /// The packet ids of the stored QoS 2 samples that the MQTT client has not released.
    packet_ids: BTreeSet<u16>,
}

impl Publisher {
    fn is_named(&self) -> bool {
        self.holder != 0 && !self.is_mqtt_session
    }

    /// Gives the publisher to `holder`. A new holder starts again at epoch 0.
    fn pass_to(&mut self, holder: u64, time: Timestamp) {
        if std::mem::replace(&mut self.holder, holder) != holder {
            self.epoch = 0;
            for flow in self.flows.values_mut() {
                flow.rewind();
            }
        }
        self.last_active = time;
    }

    /// Moves the batch's flow past the batch and remembers its outcome. Outcomes below
    /// `settled_below` have reached the publisher, and are forgotten.
    fn record_batch(&mut self, batch: &Batch, outcome: Outcome, settled_below: u64) {
        let flow = self.flows.entry(batch.flow).or_default();
        if flow.next_sequence > batch.sequence {
            // Numbers go back only in a log of format 1, where an idle name was forgotten.
            flow.outcomes.clear();
            flow.refused.clear();
        }
        flow.next_sequence = batch.next_sequence();
        if self.holder != 0 && !matches!(outcome, Outcome::Stored(_)) {
            flow.record_refusal(batch);
        }
        if flow.refused.len() > FlowSequences::MAX_REFUSED {
            // The two oldest ranges become one.
            let oldest = flow.refused.remove(0);
            flow.refused[0].start = oldest.start;
        }
        let settled = flow.outcomes.partition_point(|&(sequence, _)| sequence < settled_below);
        let excess = flow.outcomes.len().saturating_sub(MAX_OUTCOMES);
        flow.outcomes.drain(..settled.max(excess));
        flow.outcomes.push_back((batch.sequence, outcome));
    }
}

/// How far one flow's sequence numbers have come, and what became of its recent batches.
#[derive(Debug, Default, Serialize, Deserialize)]
struct FlowRecord {
    next_sequence: u64,
    /// The outcome of each batch by its first sequence number, until the publisher has received it.
    outcomes: VecDeque<(u64, Outcome)>,
    /// The sequence numbers that were refused. Kept only for a publisher that has a holder.
    refused: Vec<Range<u64>>,
}

impl FlowRecord {
    /// Remembers that the batch's sequence numbers were used up without being stored.
    fn record_refusal(&mut self, batch: &Batch) {
        match self.refused.last_mut() {
            Some(last) if last.end == batch.sequence => last.end = batch.next_sequence(),
            _ => self.refused.push(batch.sequence..batch.next_sequence()),
        }
    }

    /// If the flow's latest batches were refused, moves its next sequence number back to the first
    /// of them, so that the publisher's next holder can retry them.
    fn rewind(&mut self) {
        if let Some(last) = self.refused.pop_if(|last| last.end == self.next_sequence) {
            self.next_sequence = last.start;
            self.outcomes.retain(|&(sequence, _)| sequence < last.start);
        }
    }
}

impl Publishers {
    /// The publisher's holder and that holder's latest epoch. Both are 0 for an unknown publisher.
    pub fn holder_and_epoch(&self, publisher: PublisherId) -> (u64, u32) {
        self.records.get(&publisher).map_or((0, 0), |record| (record.holder, record.epoch))
    }

    pub fn is_named(&self, publisher: PublisherId) -> bool {
        self.records.get(&publisher).is_some_and(Publisher::is_named)
    }

    pub fn is_mqtt_session(&self, publisher: PublisherId) -> bool {
        self.records.get(&publisher).is_some_and(|record| record.is_mqtt_session)
    }

    /// The named publishers whose ids are `first` or higher, in order and without their labels.
    pub fn named_from(&self, first: PublisherId) -> impl Iterator<Item = PublisherRecord> {
        let named = self.records.range(first..).filter(|(_, record)| record.is_named());
        named.map(|(&publisher, record)| PublisherRecord {
            publisher,
            label: None,
            holder: record.holder,
            used: record.flows.values().map(|flow| flow.next_sequence - 1).sum(),
            last_used: record.last_active,
        })
    }

    /// How many sequence numbers each of the publisher's flows has used, and which were refused.
    /// The `sums` are left empty, for `NamedPublishers::add_sums` to fill.
    pub fn flow_sequences(&self, publisher: PublisherId) -> Vec<FlowSequences> {
        let flows = self.records.get(&publisher).into_iter().flat_map(|record| &record.flows);
        flows
            .map(|(&flow, record)| FlowSequences {
                flow,
                used: record.next_sequence - 1,
                refused: record.refused.clone(),
                sums: Vec::new(),
            })
            .collect()
    }

    /// The QoS 2 packet ids that an MQTT session's publisher has stored and not released.
    pub fn packet_ids(&self, publisher: PublisherId) -> Vec<u16> {
        self.records
            .get(&publisher)
            .into_iter()
            .flat_map(|record| &record.packet_ids)
            .copied()
            .collect()
    }

    fn flow(&self, batch: &Batch) -> Option<&FlowRecord> {
        self.records.get(&batch.publisher)?.flows.get(&batch.flow).map(Box::as_ref)
    }

    /// The sequence number that the batch's flow expects next. `None` for an unknown flow.
    pub fn next_sequence(&self, batch: &Batch) -> Option<u64> {
        self.flow(batch).map(|flow| flow.next_sequence)
    }

    /// The outcome that the batch got when it was first sent, if that is still remembered.
    pub fn outcome(&self, batch: &Batch) -> Option<&Outcome> {
        let outcomes = &self.flow(batch)?.outcomes;
        let found = outcomes.binary_search_by_key(&batch.sequence, |&(sequence, _)| sequence);
        Some(&outcomes[found.ok()?].1)
    }

    /// Updates the publisher that a committed entry is about, if any. Now and then it also forgets
    /// the anonymous publishers that have been idle for the whole deduplication window.
    pub fn apply(&mut self, entry: &Entry) {
        match &entry.content {
            Content::Publish { epoch, settled_below, packet_ids, batch, verdict }
                if verdict.uses_sequence_numbers() =>
            {
                let record = self.records.entry(batch.publisher).or_default();
                record.epoch = *epoch;
                record.last_active = entry.time;
                if record.is_mqtt_session
                    && *verdict == Verdict::Stored
                    && !Bug::NoPacketIds.is_planted()
                {
                    record.packet_ids.extend(packet_ids);
                }
                record.record_batch(batch, verdict.outcome(entry.time), *settled_below);
            }
            Content::Keyed { keyed, .. } => {
                if let Cause::Client { epoch, settled_below, batch, outcomes } = &keyed.cause {
                    let record = self.records.entry(batch.publisher).or_default();
                    record.epoch = *epoch;
                    record.last_active = entry.time;
                    record.record_batch(batch, Outcome::Written(outcomes.clone()), *settled_below);
                }
            }
            Content::Claim { publisher, holder: 0 } => drop(self.records.remove(publisher)),
            &Content::Claim { publisher, holder } => {
                self.records.entry(publisher).or_default().pass_to(holder, entry.time)
            }
            Content::MqttSession { client, change, .. } => {
                self.apply_mqtt_session_change(mqtt_session_publisher(client), change, entry.time)
            }
            _ => {}
        }
        // The sweep comes after the entry, so that the entry's own publisher keeps all its flows,
        // as the leader assumed when it decided.
        if entry.time - self.swept_at >= SWEEP_INTERVAL {
            self.swept_at = entry.time;
            self.records.retain(|_, record| {
                record.holder != 0 || entry.time - record.last_active < Batch::DEDUPLICATION_WINDOW
            });
        }
    }

    /// Keeps an MQTT session's publisher in step with the session: its holder, its unreleased QoS 2
    /// packet ids, and its removal when the session ends.
    fn apply_mqtt_session_change(
        &mut self,
        publisher: PublisherId,
        change: &MqttSessionChange,
        time: Timestamp,
    ) {
        let record = self.records.entry(publisher).or_default();
        match *change {
            MqttSessionChange::Open { holder, is_resumed, .. } => {
                record.pass_to(holder, time);
                record.is_mqtt_session = true;
                if !is_resumed {
                    record.packet_ids.clear();
                }
            }
            MqttSessionChange::End => drop(self.records.remove(&publisher)),
            _ => {
                for id in change.released_packet_ids() {
                    record.packet_ids.remove(id);
                }
            }
        }
    }
}
