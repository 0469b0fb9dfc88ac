//! A program that publishes through the production client core, and records each sample's outcome.
//! Before its first sample it sets the scenario's QoS rule and policies, as an operator would.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use fastrand::Rng;
use tidings_client_core::{Core, Draft, Error, ResponseSlot, Ticket};
use tidings_protocol::wire::ControlRequest;
use tidings_protocol::{Advert, Attributes, Flow, Moment, Priority, Retention, Setting};

use crate::history::{PublishOutcome, PublishedSample, RunRecord};

/// The publishing program of one client. Its times count from when publishing began, except for each
/// `moment`, which is the client core's monotonic clock.
pub struct PublisherProgram {
    /// The publisher's index in the history.
    identity: usize,
    /// When the next burst is due.
    next_at: Duration,
    ends_at: Duration,
    /// The latest request to set the QoS rule.
    rule_reply: Option<ResponseSlot>,
    /// The latest request to set each policy.
    policy_replies: Vec<ResponseSlot>,
    /// Whether this incarnation has made its settings and begun to publish.
    has_begun: bool,
    /// If the publisher owns a name, the sample ids of each flow in order of their sequence
    /// numbers, which count from 1. These survive a crash.
    numbered: BTreeMap<Flow, Vec<usize>>,
    /// The ids and tickets of the samples whose outcomes the program waits for, oldest first.
    awaited: BTreeMap<Flow, VecDeque<(usize, Ticket)>>,
}

impl PublisherProgram {
    /// `identity` is the publisher's index in the history. It publishes from `first_at` until `ends_at`.
    pub fn new(identity: usize, first_at: Duration, ends_at: Duration) -> Self {
        Self {
            identity,
            next_at: first_at,
            ends_at,
            rule_reply: None,
            policy_replies: Vec::new(),
            has_begun: false,
            numbered: BTreeMap::new(),
            awaited: BTreeMap::new(),
        }
    }

    /// Whether the publisher alone claims its name, and so can resume after a crash.
    pub fn owns_name(&self, history: &RunRecord) -> bool {
        history.publishers[self.identity].owns_name
    }

    /// A new incarnation of a publisher that owns its name, which keeps only the saved numbering.
    pub fn resume(self, first_at: Duration) -> Self {
        Self { numbered: self.numbered, ..Self::new(self.identity, first_at, self.ends_at) }
    }

    /// Publishes what is due, and records outcomes. Returns when the next burst or timeout is due.
    pub fn act(
        &mut self,
        core: &mut Core,
        history: &mut RunRecord,
        random: &mut Rng,
        now: Duration,
        moment: Moment,
    ) -> Option<Duration> {
        if !self.has_begun {
            // A user may not set policies. Its client starts only once the operator has set them.
            let is_user = history.publishers[self.identity].spec.quota.is_some();
            if !self.poll_rule(core, history) || !(is_user || self.poll_policies(core, history)) {
                return None;
            }
            self.begin(core, history, now, moment);
        }
        while let Some(event) = core.poll_event() {
            history.publishers[self.identity].record_event(&event);
        }
        if now >= self.next_at && self.next_at < self.ends_at {
            self.publish_burst(core, history, random, now, moment);
        }
        let next_burst_at = Some(self.next_at).filter(|&at| at < self.ends_at);
        let next_timeout_at = self.collect_outcomes(core, history, now);
        [next_burst_at, next_timeout_at].into_iter().flatten().min()
    }

    /// Draws and publishes one burst of samples, and sets the time of the next.
    fn publish_burst(
        &mut self,
        core: &mut Core,
        history: &mut RunRecord,
        random: &mut Rng,
        now: Duration,
        moment: Moment,
    ) {
        let spec = &history.publishers[self.identity].spec;
        self.next_at = (self.next_at + spec.interval()).max(now);
        for _ in 0..spec.burst {
            let id = history.publish(self.identity, random, now);
            let flow = flow_of(&history.published[id]);
            let is_numbered = self.owns_name(history) && flow.is_stored();
            let next_sequence = self.numbered.get(&flow).map_or(0, Vec::len) as u64 + 1;
            let sequence = is_numbered.then_some(next_sequence);
            if self.publish(core, history, (id, sequence), now, moment) && is_numbered {
                self.numbered.entry(flow).or_default().push(id);
            }
        }
    }

    /// Records the outcomes that have come, in order within each flow, and gives up on samples that
    /// have timed out. Returns when the next sample will time out.
    fn collect_outcomes(
        &mut self,
        core: &mut Core,
        history: &mut RunRecord,
        now: Duration,
    ) -> Option<Duration> {
        let timeout = history.publishers[self.identity].spec.timeout.0;
        let mut next_timeout_at: Option<Duration> = None;
        for queue in self.awaited.values_mut() {
            while let Some((id, ticket)) = queue.front() {
                let gives_up_at = history.published[*id].last_at + timeout;
                let outcome = match ticket.outcome() {
                    Some(outcome) => outcome,
                    None if now >= gives_up_at => core.give_up(ticket),
                    None => {
                        next_timeout_at =
                            Some(next_timeout_at.map_or(gives_up_at, |at| at.min(gives_up_at)));
                        break;
                    }
                };
                history.settle(*id, outcome, now);
                queue.pop_front();
            }
        }
        next_timeout_at
    }

    /// Sets the scenario's QoS rule, again after each failure. Returns true once the library has the
    /// rule, or if there is none.
    fn poll_rule(&mut self, core: &mut Core, history: &RunRecord) -> bool {
        let Some(rule) = &history.rule else { return true };
        if !core.rules().is_empty() {
            return true;
        }
        if self.rule_reply.as_ref().is_none_or(has_failed) {
            self.rule_reply =
                Some(core.start_request(ControlRequest::Configure(Setting::Rule(rule.into()))).1);
        }
        false
    }

    /// Sets the scenario's policies, all again after any failure. Returns true once all are committed.
    fn poll_policies(&mut self, core: &mut Core, history: &RunRecord) -> bool {
        if self.policy_replies.is_empty() || self.policy_replies.iter().any(has_failed) {
            self.policy_replies.clear();
            for policy in &history.policies {
                let request = ControlRequest::Configure(Setting::Policy(policy.into()));
                self.policy_replies.push(core.start_request(request).1);
            }
        }
        self.policy_replies.iter().all(|reply| reply.initialized())
    }

    /// Sends the advertisement, if the publisher has a period. Then publishes again each numbered sample
    /// that had failed or had no sure outcome before a crash.
    fn begin(&mut self, core: &mut Core, history: &mut RunRecord, now: Duration, moment: Moment) {
        self.has_begun = true;
        let spec = &history.publishers[self.identity].spec;
        if let Some(period) = spec.period {
            let flow = Flow::new(spec.reliability, spec.order, Priority::NORMAL)
                .expect("the scenario was validated");
            let flow = core.flow_on(&spec.topics, flow);
            core.start_request(ControlRequest::Advertise(Advert {
                publisher: core.publisher(),
                patterns: spec.topics.clone(),
                flow,
                period: Some(period.0),
            }));
        }
        for ids in self.numbered.clone().into_values() {
            for (sequence, id) in (1..).zip(ids) {
                let sample = &mut history.published[id];
                if matches!(
                    sample.outcome,
                    PublishOutcome::Pending | PublishOutcome::Unknown | PublishOutcome::NotStored
                ) {
                    sample.last_at = now;
                    sample.outcome = PublishOutcome::Pending;
                    self.publish(core, history, (id, Some(sequence)), now, moment);
                }
            }
        }
    }

    /// Passes a recorded sample to the library, and returns whether the library took it. `sequence` is set
    /// only if the publisher numbers its own samples.
    fn publish(
        &mut self,
        core: &mut Core,
        history: &mut RunRecord,
        (id, sequence): (usize, Option<u64>),
        now: Duration,
        moment: Moment,
    ) -> bool {
        let sample = &history.published[id];
        let spec = &history.publishers[self.identity].spec;
        let mut payload = sample.payload(id);
        let mut attributes = Attributes::default();
        if sample.is_clear {
            attributes.insert(PublishedSample::CLEARS, std::mem::take(&mut payload));
        }
        let draft = Draft {
            topic: &sample.topic,
            attributes: &attributes,
            payload: payload.as_bytes(),
            flow: Flow::new(spec.reliability, spec.order, sample.requested_priority)
                .expect("the scenario was validated"),
            lifespan: spec.lifespan.map(|span| span.0),
            retention: if sample.is_retained { Retention::Retained } else { Retention::None },
            sequence,
        };
        let buffer_full =
            || Err(Error::Unreachable("the buffer is full, or the user is over its rate".into()));
        match core.publish(draft, moment).unwrap_or_else(buffer_full) {
            Ok(ticket) => {
                self.awaited.entry(flow_of(sample)).or_default().push_back((id, ticket));
                true
            }
            Err(error) => {
                history.settle(id, Err(error), now);
                false
            }
        }
    }

    /// Whether publishing has ended, and the library has the outcome of every sample.
    pub fn is_finished(&self, core: &Core) -> bool {
        self.has_begun && self.next_at >= self.ends_at && core.unsettled().is_empty()
    }
}

fn has_failed(reply: &ResponseSlot) -> bool {
    matches!(reply.get(), Some(Err(_)))
}

/// The flow that the sample is in once the QoS rule has been applied.
fn flow_of(&PublishedSample { priority, reliability, order, .. }: &PublishedSample) -> Flow {
    Flow { priority, reliability, order }
}
