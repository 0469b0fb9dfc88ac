//! Checks durable subscriptions, shared groups, standby groups and stages. "Consumer group" here means any
//! of these, and each is judged over all the subscribers that used its name. A checker's comment states
//! what it requires. A sample's `id` is its index in `RunRecord::published`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tidings_client_core::{Error, MemberRole};

use super::evidence::Evidence;
use super::qos::flow_of;
use super::retention::{is_justified_by_gap, may_be_gone};
use super::seeks::Seek;
use super::violation::{Findings, Rule};
use crate::history::{DeadLetter, SubscriptionLog};
use crate::scenario::{ActionKind, Membership};

/// One consumer group, with all that its members did.
struct ConsumerGroup<'a> {
    evidence: &'a Evidence<'a>,
    /// The first member's options, on which all members agree.
    membership: &'a Membership,
    members: Vec<&'a SubscriptionLog>,
    /// The operator's move of the group's cursor, if one has begun.
    seek: Option<Seek>,
    /// By id, when each sample was first acknowledged, counting from any seek.
    done: BTreeMap<usize, Duration>,
    /// The group's dead letters, or a stage's outputs.
    dead_letters: Vec<&'a DeadLetter>,
}

/// Gathers the history's subscriptions into consumer groups.
fn consumer_groups<'a>(evidence: &'a Evidence<'a>) -> impl Iterator<Item = ConsumerGroup<'a>> {
    let mut all = BTreeMap::new();
    for subscription in &evidence.history.subscriptions {
        let Some(membership) = &subscription.subscriber.member else { continue };
        let group = all.entry(membership.name()).or_insert_with(|| ConsumerGroup {
            evidence,
            membership,
            members: Vec::new(),
            seek: Seek::of(evidence, subscription),
            done: BTreeMap::new(),
            dead_letters: evidence
                .history
                .dead_letters
                .iter()
                .filter(|letter| letter.group == membership.name())
                .collect(),
        });
        group.members.push(subscription);
        // In a stage, only its output shows that a sample is done.
        if membership.steps {
            continue;
        }
        let from = group.seek.map_or(Duration::ZERO, |seek| seek.began_at);
        for acknowledgement in subscription.acknowledgements.iter().filter(|ack| ack.at >= from) {
            let first = group.done.entry(acknowledgement.id).or_insert(acknowledgement.at);
            *first = acknowledgement.at.min(*first);
        }
    }
    all.into_values()
}

/// Checks what each consumer group did receive: its attempts or holders, any seek, and a stage's outputs.
pub(super) fn check_deliveries(evidence: &Evidence<'_>, findings: &mut Findings) {
    for group in consumer_groups(evidence) {
        if group.membership.group.is_some() {
            group.check_attempts(findings)
        } else {
            group.check_holders(findings)
        }
        if let Some(seek) = group.seek {
            seek.check_deliveries(evidence, group.members[0], findings);
        }
        if group.membership.steps {
            group.check_steps(findings);
        }
    }
}

/// Checks, once a run has ended, that each consumer group handled all that it had to, in key order if
/// keyed.
pub(super) fn check_completeness(evidence: &Evidence<'_>, findings: &mut Findings) {
    for group in consumer_groups(evidence) {
        group.check_ends(findings);
        group.check_completeness(findings);
        if group.membership.steps {
            group.check_counts(findings);
        }
        if group.membership.keyed {
            group.check_key_order(findings);
        }
    }
}

impl ConsumerGroup<'_> {
    fn name(&self) -> &str {
        self.membership.name()
    }

    /// Whether the group has stored a dead letter or an output for the sample.
    fn has_dead_letter(&self, id: usize) -> bool {
        self.dead_letters.iter().any(|letter| letter.id == Some(id))
    }

    /// The time from which history must keep the samples that the group has not acknowledged.
    fn pinned_at(&self) -> Duration {
        let confirmed_at = self.members.iter().filter_map(|member| member.confirmed_at).min();
        self.seek.map(|seek| seek.pinned_at).or(confirmed_at).unwrap_or(Duration::MAX)
    }

    /// No later holder gets a sample whose acknowledgement was confirmed, and no two holders have
    /// the same fencing number.
    fn check_holders(&self, findings: &mut Findings) {
        let acknowledgements = self
            .members
            .iter()
            .flat_map(|member| &member.acknowledgements)
            .filter(|ack| ack.is_confirmed);
        let fence = |role| if let MemberRole::Holder { fence } = role { Some(fence) } else { None };
        let confirmed: BTreeMap<_, _> =
            acknowledgements.map(|ack| (ack.id, (fence(ack.role), ack.at))).collect();
        let mut holders = BTreeMap::new();
        for member in &self.members {
            for (delivery, id) in member.samples() {
                let Some(number) = fence(delivery.role) else { continue };
                let may_deliver = confirmed.get(&id).is_none_or(|&(acknowledged_under, at)| {
                    Some(number) <= acknowledged_under
                        || self.seek.is_some_and(|seek| seek.may_undo(at, delivery.at))
                });
                findings.require(may_deliver, Rule::Cursor, || {
                    format!("{} got sample {id}, though an earlier holder of {:?} had its acknowledgement confirmed", member.name, self.name())
                });
                let holder = (&member.name, delivery.incarnation);
                findings.require(
                    *holders.entry(number).or_insert(holder) == holder,
                    Rule::Fencing,
                    || format!("two holders of {:?} had the number {number}", self.name()),
                );
            }
        }
    }

    /// No input of a stage has two outputs, and no two outputs have the same number.
    fn check_steps(&self, findings: &mut Findings) {
        let mut ids = BTreeSet::new();
        let mut counts = BTreeSet::new();
        for &&DeadLetter { id, count, .. } in &self.dead_letters {
            findings.require(ids.insert(id), Rule::Repeated, || {
                format!("{:?} has two outputs for sample {id:?}", self.name())
            });
            findings.require(counts.insert(count), Rule::Cursor, || {
                format!("two outputs of {:?} were counted as {count:?}", self.name())
            });
        }
    }

    /// A stage's outputs are numbered from 1 with no hole, so its state counts exactly what was
    /// stored. Outputs of different priorities may arrive in any order.
    fn check_counts(&self, findings: &mut Findings) {
        let counts = BTreeSet::from_iter(self.dead_letters.iter().map(|output| output.count));
        for (count, due) in counts.into_iter().zip(1..) {
            findings.require(count == Some(due), Rule::Cursor, || {
                format!("output {due} of {:?} was counted as {count:?}", self.name())
            });
        }
    }

    /// A shared group makes no more attempts at a sample than allowed. It makes a sample a dead letter at
    /// most once, and only when the attempts can have run out.
    fn check_attempts(&self, findings: &mut Findings) {
        let history = self.evidence.history;
        let membership = self.membership;
        // With no fault and no slow member, an attempt fails only by being refused.
        let is_quick = |member: &&SubscriptionLog| {
            4 * member.subscriber.workers as u32 * member.subscriber.work.0
                + self.evidence.delivery_bound
                < membership.ack_timeout.0
                && member.subscriber.workers == 1
        };
        let is_exact = self.evidence.has_bounded_latency && self.members.iter().all(is_quick);
        let mut seen = BTreeSet::new();
        let mut given_up = BTreeMap::new();
        for (delivery, id) in self.members.iter().flat_map(|member| member.samples()) {
            let MemberRole::Worker { attempt, .. } = delivery.role else { continue };
            let max = if is_exact {
                membership.max_attempts.min(membership.refusals(history.published[id].value) + 1)
            } else {
                membership.max_attempts
            };
            findings.require(
                attempt <= max && (seen.insert((id, attempt)) || !is_exact),
                Rule::Attempts,
                || format!("{:?} made an attempt too many at sample {id}", self.name()),
            );
        }
        for &&DeadLetter { id, .. } in &self.dead_letters {
            let is_due = id.is_some_and(|id| {
                !is_exact
                    || membership.refusals(history.published[id].value) >= membership.max_attempts
            });
            // Each redriven copy may become a dead letter of its own.
            let redrives = history.begun_actions(ActionKind::Redrive);
            let redrives = redrives.filter(|action| action.spec.target == self.name()).count();
            let letters = given_up.entry(id).or_insert(0);
            *letters += 1;
            findings.require(is_due && *letters <= 1 + redrives, Rule::Attempts, || {
                format!("{:?} has a dead letter too many for sample {id:?}", self.name())
            });
        }
    }

    /// Every member's subscription was confirmed, and none ended unless a newer holder of the same durable
    /// subscription fenced it. Every holder that was replaced has been told so.
    fn check_ends(&self, findings: &mut Findings) {
        for member in &self.members {
            let may_be_fenced = self.membership.durable.is_some() && self.members.len() > 1;
            let problem = match &member.ended {
                Some(Err(Error::Fenced(_))) if may_be_fenced => None,
                Some(ended) => Some(format!("ended with {ended:?}")),
                None => member.confirmed_at.is_none().then(|| "was never confirmed".into()),
            };
            findings.require(problem.is_none(), Rule::Stalled, || {
                format!("{} {}", member.name, problem.unwrap_or_default())
            });
        }
        let leases = || self.members.iter().flat_map(|member| &member.leases);
        let latest = leases().map(|(&fence, _)| fence).max();
        for (fence, _) in leases().filter(|&(&fence, &is_lost)| !is_lost && Some(fence) != latest) {
            findings.require(false, Rule::Fencing, || format!("the holder of {:?} with the number {fence} was never told that it was replaced", self.name()));
        }
    }

    /// Whether the sample may rightly have been removed from history before the group got it. `Some(false)`
    /// if gaps cover the sample but none has a reason that applies. `None` if no gap accounts for the
    /// sample.
    fn is_rightly_removed(&self, id: usize) -> Option<bool> {
        let evidence = self.evidence;
        let gaps = self.members.iter().flat_map(|member| &member.gaps);
        let told =
            is_justified_by_gap(evidence, id, gaps, evidence.history.ended_at, self.pinned_at());
        // A shared group's gap is told to one member, which may crash before it reads the event.
        let may_be_untold = self.membership.group.is_some()
            && self.members.iter().any(|member| member.incarnation > 0);
        if may_be_untold && may_be_gone(evidence, id, evidence.history.ended_at, self.pinned_at()) {
            Some(true)
        } else {
            told
        }
    }

    /// The ids of the stored samples that the group must handle. Each comes with `Some(true)` if it
    /// is accounted for, `Some(false)` if an unjustified gap covers it, and `None` if it is just
    /// missing.
    fn owed(&self) -> impl Iterator<Item = (usize, Option<bool>)> {
        let evidence = self.evidence;
        let first = self.members[0];
        let pinned_at = self.pinned_at();
        let is_from_start = self.seek.map_or(first.subscriber.since_start, |seek| seek.is_to_start);
        let is_owed = move |&id: &usize| {
            let sample = &evidence.history.published[id];
            evidence.is_stored_before_audit(id)
                && evidence.is_matched(first, id)
                && (is_from_start || sample.at > pinned_at)
        };
        (0..evidence.stamps.len()).filter(is_owed).map(move |id| {
            let has_expired = evidence
                .may_have_expired(&evidence.history.published[id], evidence.history.ended_at);
            let is_done = self.done.contains_key(&id) || self.has_dead_letter(id) || has_expired;
            (id, if is_done { Some(true) } else { self.is_rightly_removed(id) })
        })
    }

    /// Each sample that the group must handle was acknowledged, became a dead letter, expired or rightly
    /// left history.
    fn check_completeness(&self, findings: &mut Findings) {
        for (id, is_accounted) in self.owed() {
            let rule = match (is_accounted, self.seek) {
                (Some(_), _) => Rule::RemovedEarly,
                (None, Some(_)) => Rule::Seek,
                (None, None) => Rule::Lost,
            };
            findings.require(is_accounted == Some(true), rule, || {
                format!("no member of {:?} has executed sample {id}", self.name())
            });
        }
    }

    /// In a keyed group, whose key is the topic, a sample is not delivered until the previous sample of its
    /// topic and flow is done.
    fn check_key_order(&self, findings: &mut Findings) {
        let mut first_deliveries = BTreeMap::new();
        for (delivery, id) in self.members.iter().flat_map(|member| member.samples()) {
            let first = first_deliveries.entry(id).or_insert(delivery.at);
            *first = delivery.at.min(*first);
        }
        // For each key and flow, the last sample that is known to have been finished, and when.
        let mut last_done = BTreeMap::new();
        for (id, _) in self.owed() {
            let sample = &self.evidence.history.published[id];
            let (previous, previous_done_at) =
                last_done.entry((&sample.topic, flow_of(sample))).or_insert((id, Duration::ZERO));
            let is_in_turn = first_deliveries.get(&id).is_none_or(|at| at >= previous_done_at);
            findings.require(is_in_turn, Rule::KeyOrder, || {
                format!(
                    "{:?} handed over sample {id} before sample {previous} was done",
                    self.name()
                )
            });
            // A sample that the group gave up on, or found gone, may still have been finished late.
            let is_certain = !self.has_dead_letter(id)
                && !self.evidence.may_have_expired(sample, self.evidence.history.ended_at)
                && self.is_rightly_removed(id) != Some(true);
            if is_certain && let Some(&done_at) = self.done.get(&id) {
                *previous = id;
                *previous_done_at = done_at;
            }
        }
    }
}
