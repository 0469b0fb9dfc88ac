//! What only a lane's leader does: it turns requests into stamped entries, and responds to their
//! clients once those entries are applied.
//!
//! A [`Leader`] starts empty with each term, and proposes nothing until every earlier entry has
//! been applied. So the applied state and its own proposals are together the whole log that its
//! next entry will follow.
//!
//! A *claim* is a client's request to become the holder of a named publisher. A *mark* is an empty
//! entry that moves the lane's head, to show readers that no earlier stamp is still to come.

use std::collections::VecDeque;

use bytes::Bytes;
use tidings_protocol::planted::Bug;
use tidings_protocol::wire::{
    ControlResponse, GapReason, Outcome, Publish, PublisherClaim, Refusal, ToClient,
    mqtt_session_publisher,
};
use tidings_protocol::{Limits, Moment, Stamp, Timestamp};

use super::pipeline::Pipeline;
use super::proposed::{Decision, ProposedPublishers};
use super::publish_queue::PublishQueue;

use super::retained_changes::RetainedChanges;
use crate::keyed::{KeyedContext, KeyedWriter, Proposal, RecordLoader};
use crate::log::{
    Cause, Content, Entry, LaneState, MqttSessionChange, Publishers, RangeTombstone, Route, Verdict,
};
use crate::message::{RoutedClaim, RoutedPublish, outcome_of};
use crate::mqtt_session::MqttSessionCoordinator;
use crate::read_index::ReadIndex;
use crate::slots::Slots;

/// A proposal takes no further batch once it is this large.
const MAX_PROPOSAL_BYTES: usize = 256 << 10;

/// While this many claims wait, further ones are dropped, and their clients ask again.
const MAX_CLAIMS: usize = 1024;

/// A leader's state for one term.
#[derive(Debug)]
pub struct Leader {
    publishes: PublishQueue,
    pipeline: Pipeline,
    proposed: ProposedPublishers,
    /// The first `proposed_claims` of these are proposed and not yet applied. The rest wait.
    claims: VecDeque<RoutedClaim>,
    proposed_claims: usize,
    /// Tombstones and group changes that wait: at most one for each tombstone id and each group.
    changes: Vec<Content>,
    mqtt_sessions: MqttSessionCoordinator,
    retained: RetainedChanges,
    keyed: KeyedWriter,
    /// The latest time that readers have asked the lane to reach.
    wanted_mark: Option<Timestamp>,
    /// Whether [`Content::MissedVoters`] has yet to be proposed, as the term's first entry.
    missed_voters: bool,
    slots: Slots,
    /// The last time that an entry has used, proposed or applied.
    last_time: Timestamp,
}

impl Leader {
    pub fn new(slots: Slots) -> Self {
        Self {
            publishes: PublishQueue::default(),
            pipeline: Pipeline::default(),
            proposed: ProposedPublishers::default(),
            claims: VecDeque::new(),
            proposed_claims: 0,
            changes: Vec::new(),
            mqtt_sessions: MqttSessionCoordinator::default(),
            retained: RetainedChanges::default(),
            keyed: KeyedWriter::new(slots),
            wanted_mark: None,
            missed_voters: false,
            slots,
            last_time: Timestamp::default(),
        }
    }

    /// Queues a batch to be proposed. Returns the request if the queue is full, and otherwise
    /// `None`.
    pub fn enqueue_publish(&mut self, request: RoutedPublish) -> Option<RoutedPublish> {
        self.publishes.try_push(request)
    }

    /// Queues a claim to a named publisher. If too many wait it is dropped, and its client asks
    /// again.
    pub fn enqueue_claim(&mut self, claim: RoutedClaim) {
        if self.claims.len() < MAX_CLAIMS {
            self.claims.push_back(claim);
        }
    }

    pub fn enqueue_group_change(&mut self, content: Content) {
        self.changes.extend(self.retained.hold_if_retained(content));
    }

    /// Replaces any waiting tombstone that has the same id.
    pub fn enqueue_tombstone(&mut self, tombstone: RangeTombstone) {
        self.changes.retain(|change| !matches!(change, Content::RangeTombstone(waiting) if waiting.id == tombstone.id));
        self.changes.push(Content::RangeTombstone(tombstone));
    }

    pub fn mqtt_sessions(&mut self) -> &mut MqttSessionCoordinator {
        &mut self.mqtt_sessions
    }

    pub fn keyed(&mut self) -> &mut KeyedWriter {
        &mut self.keyed
    }

    /// The cluster time at which a key may expire or a schedule be due.
    pub fn deadline(&self) -> Timestamp {
        self.keyed.deadline()
    }

    /// Asks that the next proposal move the lane's head to `time` or beyond. An empty entry is
    /// added for that if the other entries do not reach so far.
    pub fn request_mark(&mut self, time: Timestamp) {
        self.wanted_mark = self.wanted_mark.max(Some(time));
    }

    /// Says whether the election was won without hearing from every voter. If so, the log records
    /// that first, so that an absent replica can later tell whether samples were lost.
    pub fn set_missed_voters(&mut self, missed_voters: bool) {
        self.missed_voters = missed_voters;
    }

    /// Says whether the log is being synced, during which small batches are held back.
    pub fn set_syncing(&mut self, is_syncing: bool) {
        self.publishes.set_syncing(is_syncing);
    }

    /// The lane has applied everything through `head`, which makes room in the pipeline.
    pub fn handle_head(&mut self, head: Timestamp, now: Moment) {
        self.pipeline.handle_committed(head, now);
    }

    /// Checks on the MQTT wills, steps and schedules that are retained, which must wait to learn the other
    /// lanes' highest stamps. Returns whether any became ready to be proposed.
    pub fn advance_retained(&mut self, read_index: &mut ReadIndex) -> bool {
        let has_ready_change = self.retained.advance(self.slots.lane, read_index);
        self.keyed.advance_retained(read_index) || has_ready_change
    }

    /// Whether [`take_entries`](Self::take_entries) has anything to do at cluster time `time`.
    pub fn has_work(&self, time: Timestamp) -> bool {
        self.wanted_mark.is_some()
            || time >= self.deadline()
            || self.missed_voters
            || self.retained.has_ready()
            || !self.changes.is_empty()
            || self.mqtt_sessions.has_work()
            || self.proposed_claims < self.claims.len()
            || self.publishes.has_ready(&self.pipeline)
    }

    /// The next entries, encoded, which the caller must propose. `time` is cluster time. Requests
    /// that need no entry get their responses through `respond`.
    pub fn take_entries(
        &mut self,
        state: &LaneState,
        (limits, context): (&Limits, &KeyedContext),
        loader: &mut RecordLoader,
        (now, time): (Moment, Timestamp),
        mut respond: impl FnMut(Route, ToClient),
    ) -> Vec<Bytes> {
        let publishers = &state.publishers;
        self.last_time = self.last_time.max(state.head);
        let mut entries = Vec::new();
        if std::mem::take(&mut self.missed_voters) {
            entries.push(self.stamp(Content::MissedVoters, time));
        }
        self.stamp_claims(state, limits, time, &mut entries, &mut respond);
        for (content, floor) in self.retained.take_ready() {
            let earliest = earliest_after(content.causal_past(), time.max(floor.plus(1)));
            entries.push(self.stamp_change(content, earliest, publishers));
        }
        for content in std::mem::take(&mut self.changes) {
            let earliest = earliest_after(content.causal_past(), time);
            entries.push(self.stamp(content, earliest));
        }
        let (tables, last_time) = (&state.tables, &mut self.last_time);
        let mut proposal =
            Proposal { tables, limits, context, time, last_time, entries: &mut entries };
        self.keyed.run_timers(loader, &mut proposal);
        // MQTT sessions get at most half of a proposal, so that many of them hold up no sample for
        // long.
        let mut bytes = 0;
        while bytes < MAX_PROPOSAL_BYTES / 2 && self.mqtt_sessions.has_work() {
            if let Some(content) = self.mqtt_sessions.step(state, limits, time, &mut respond)
                && let Some(content) = self.retained.hold_if_retained(content)
            {
                let entry = self.stamp_change(content, time, publishers);
                bytes += entry.len();
                entries.push(entry);
            }
        }
        while bytes < MAX_PROPOSAL_BYTES
            && let Some(request) = self.publishes.pop(&self.pipeline)
        {
            bytes += request.memory_bytes();
            match self.proposed.decide(&request, publishers, time) {
                Decision::Propose(Verdict::Stored) if request.dedup_windows.is_some() => {
                    self.stamp_writes(request, state, (limits, context), (now, time), &mut entries)
                }
                Decision::Propose(verdict) => {
                    entries.push(self.stamp_publish(request, verdict, publishers, (now, time)))
                }
                Decision::Respond(outcome) => {
                    respond(request.route, outcome_of(&request.publish.batch, outcome))
                }
                Decision::AskToResend => respond(request.route, request.resend_response()),
                Decision::Ignore => {}
            }
        }
        if let Some(wanted) = self.wanted_mark.take()
            && wanted > self.last_time
        {
            entries.push(self.stamp(Content::Mark, time.max(wanted)));
        }
        entries
    }

    /// Encodes the entry for a client's batch, and records it as in flight. A batch that is to be
    /// stored is stamped above its causal past: the highest stamp that its publisher had seen.
    fn stamp_publish(
        &mut self,
        request: RoutedPublish,
        verdict: Verdict,
        publishers: &Publishers,
        (now, time): (Moment, Timestamp),
    ) -> Bytes {
        self.proposed.record_publish(&request, &verdict, publishers);
        let bytes = request.memory_bytes();
        let Publish {
            publisher_epoch: epoch,
            causal_past: past,
            settled_below,
            packet_ids,
            batch,
            ..
        } = request.publish;
        let is_causal = verdict == Verdict::Stored && !Bug::NoCausalWait.is_planted();
        let earliest = if is_causal { earliest_after(past, time) } else { time };
        let priority = batch.flow.priority;
        let entry = self
            .stamp(Content::Publish { epoch, settled_below, packet_ids, batch, verdict }, earliest);
        self.pipeline.handle_proposed(self.last_time, priority, bytes, now);
        entry
    }

    /// Decides on a client's batch of keyed writes, appends its entries, and records it as in flight.
    fn stamp_writes(
        &mut self,
        request: RoutedPublish,
        state: &LaneState,
        (limits, context): (&Limits, &KeyedContext),
        (now, time): (Moment, Timestamp),
        entries: &mut Vec<Bytes>,
    ) {
        self.proposed.record_publish(&request, &Verdict::Stored, &state.publishers);
        let bytes = request.memory_bytes();
        let RoutedPublish { publish, dedup_windows, .. } = request;
        let priority = publish.batch.flow.priority;
        let past = publish.causal_past.filter(|_| !Bug::NoCausalWait.is_planted());
        let floor = past.map_or(Timestamp::START, Stamp::time);
        let (tables, last_time) = (&state.tables, &mut self.last_time);
        let mut proposal = Proposal { tables, limits, context, time, last_time, entries };
        self.keyed.decide_batch(publish, &dedup_windows.unwrap_or_default(), floor, &mut proposal);
        self.pipeline.handle_proposed(self.last_time, priority, bytes, now);
    }

    /// Appends the entries for all waiting claims, and responds to those that are rejected.
    fn stamp_claims(
        &mut self,
        state: &LaneState,
        limits: &Limits,
        time: Timestamp,
        entries: &mut Vec<Bytes>,
        respond: &mut impl FnMut(Route, ToClient),
    ) {
        while let Some(routed) = self.claims.get(self.proposed_claims).cloned() {
            if let Some(response) = self.claim_rejection(&routed.claim, state, limits) {
                self.claims.remove(self.proposed_claims);
                respond(routed.route, ToClient::Response { id: routed.id, response });
                continue;
            }
            let PublisherClaim { publisher, holder, name, .. } = routed.claim;
            if holder != 0 && state.named_publishers.label(publisher).is_none() {
                entries
                    .push(self.stamp(Content::Label { publisher, name, owner: routed.user }, time));
            }
            self.proposed_claims += 1;
            self.proposed.record_holder(publisher, holder, routed.route, &state.publishers);
            entries.push(self.stamp(Content::Claim { publisher, holder }, time));
        }
    }

    /// The response to a claim that must not be proposed, or `None` if it may be.
    fn claim_rejection(
        &self,
        claim: &PublisherClaim,
        state: &LaneState,
        limits: &Limits,
    ) -> Option<Result<ControlResponse, Refusal>> {
        let (holder, _) = self.proposed.holder_and_epoch(claim.publisher, &state.publishers);
        if state.publishers.is_mqtt_session(claim.publisher) {
            return Some(Err(Refusal::Refused("that publisher is an MQTT session's".into())));
        }
        if holder != claim.replaces && holder != claim.holder {
            return Some(Ok(ControlResponse::Conflict(holder)));
        }
        let is_new_name = holder == 0 && claim.holder != 0;
        let name_count = state.named_publishers.count() + self.proposed_claims + 1;
        if is_new_name && let Err(limit) = limits.check_names(name_count) {
            return Some(Err(Refusal::Refused(format!(
                "{limit}; delete publishers that are no longer used"
            ))));
        }
        None
    }

    /// Encodes the entry for a change to an MQTT session or a group, no earlier than `earliest`. A change
    /// that opens a session also makes the new connection the holder of the session's publisher, which
    /// fences the previous connection's batches.
    fn stamp_change(
        &mut self,
        content: Content,
        earliest: Timestamp,
        publishers: &Publishers,
    ) -> Bytes {
        if let Content::MqttSession { client, change, .. } = &content
            && let MqttSessionChange::Open { holder, connection, .. } = **change
        {
            self.proposed.record_holder(
                mqtt_session_publisher(client),
                holder,
                connection.route,
                publishers,
            );
        }
        self.stamp(content, earliest)
    }

    /// Encodes the next entry, at the first time from `earliest` that follows the last entry and
    /// fits a slot of the lane.
    fn stamp(&mut self, content: Content, earliest: Timestamp) -> Bytes {
        let mut entry = Entry { time: earliest.max(self.last_time.plus(1)), content };
        if let Content::RangeTombstone(tombstone) = &entry.content
            && tombstone.id.reason == GapReason::Purged
        {
            // The purge's end was read from another node's clock. If this lane stayed behind that time, the
            // purge would also remove samples that are published after it.
            entry.time = entry.time.max(tombstone.through);
        }
        if let count @ 1.. = entry.count() {
            entry.time = self.slots.first_fit(entry.time, count);
        }
        if let Content::RangeTombstone(tombstone) = &mut entry.content
            && tombstone.id.reason == GapReason::Truncated
        {
            // Readers have passed the lost samples, so the gap must reach as far as any reader has
            // come.
            tombstone.through = tombstone.through.max(entry.time);
        }
        debug_assert!(entry.time > self.last_time, "stamps rise along a lane");
        self.last_time = entry.last_time();
        entry.encode()
    }

    /// Call this once `state` has applied the entry. Returns the response to send, if this leader
    /// proposed the entry and a client waits for it.
    pub fn handle_applied(
        &mut self,
        entry: &Entry,
        state: &LaneState,
    ) -> Option<(Route, ToClient)> {
        match &entry.content {
            Content::Publish { batch, verdict, .. } => {
                let route = self.proposed.take_route(batch.publisher)?;
                Some((route, outcome_of(batch, verdict.outcome(entry.time))))
            }
            Content::Keyed { keyed, .. } => {
                self.keyed.handle_applied(entry);
                let Cause::Client { batch, outcomes, .. } = &keyed.cause else { return None };
                let route = self.proposed.take_route(batch.publisher)?;
                Some((route, outcome_of(batch, Outcome::Written(outcomes.clone()))))
            }
            Content::MqttSession { client, change, .. } => {
                if matches!(**change, MqttSessionChange::Open { .. }) {
                    self.proposed.take_route(mqtt_session_publisher(client));
                }
                self.mqtt_sessions.handle_applied(client, &state.mqtt_sessions)
            }
            &Content::Claim { publisher, .. } => {
                let route = self.proposed.take_route(publisher)?;
                self.proposed_claims -= 1;
                let id = self.claims.pop_front()?.id;
                let mut flows = state.publishers.flow_sequences(publisher);
                state.named_publishers.add_sums(publisher, &mut flows);
                Some((
                    route,
                    ToClient::Response { id, response: Ok(ControlResponse::Claimed(flows)) },
                ))
            }
            _ => None,
        }
    }
}

/// `time`, or if need be a later time, so that a sample stamped with it follows the stamp `past` on
/// which it depends.
fn earliest_after(past: Option<Stamp>, time: Timestamp) -> Timestamp {
    past.map_or(time, |past| time.max(past.time().plus(1)))
}

#[cfg(test)]
mod tests;
