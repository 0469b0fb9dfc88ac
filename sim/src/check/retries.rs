//! Checks a shared group's retries and redrives: a back-off is never cut short, a waiting sample holds up
//! only its key, and a dead letter is given back once. A sample's `id` is its index in `RunRecord::published`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tidings_client_core::MemberRole;
use tidings_protocol::wire::GapReason;

use super::evidence::Evidence;
use super::retention::may_be_gone_for;
use super::violation::{Findings, Rule};
use crate::history::{ActionLog, RefusedAttempt, SubscriptionLog};
use crate::scenario::{ActionKind, Fault, Membership};

/// A fault may cost a group a member, or hold up what the group has sent, until this long after its end.
const AFTERMATH: Duration = Duration::from_secs(2);
/// How long the loss of packets may hold up a message, with no fault in force.
const RETRANSMISSIONS: Duration = Duration::from_millis(500);

/// One delivery to a member.
#[derive(Clone, Copy)]
struct Attempt {
    at: Duration,
    id: usize,
    number: u32,
}

/// One shared group, with all that its members did.
struct SharedGroup<'a> {
    evidence: &'a Evidence<'a>,
    membership: &'a Membership,
    members: Vec<&'a SubscriptionLog>,
}

fn shared_groups<'a>(evidence: &'a Evidence<'a>) -> impl Iterator<Item = SharedGroup<'a>> {
    let mut all = BTreeMap::new();
    for member in &evidence.history.subscriptions {
        if let Some(membership @ Membership { group: Some(name), .. }) = &member.subscriber.member {
            let empty = SharedGroup { evidence, membership, members: Vec::new() };
            all.entry(name).or_insert(empty).members.push(member);
        }
    }
    all.into_values()
}

pub(super) fn check_deliveries(evidence: &Evidence<'_>, findings: &mut Findings) {
    for group in shared_groups(evidence) {
        let attempts = group.attempts();
        group.check_refusals(&attempts, findings);
        group.check_total_waits(&attempts, findings);
        group.check_others_flow(&attempts, findings);
        group.check_copies(findings);
    }
}

pub(super) fn check_completeness(evidence: &Evidence<'_>, findings: &mut Findings) {
    for group in shared_groups(evidence) {
        group.check_redriven(findings);
    }
}

impl<'a> SharedGroup<'a> {
    fn name(&self) -> &str {
        self.membership.name()
    }

    /// Every member's deliveries, in the order of their times.
    fn attempts(&self) -> Vec<Attempt> {
        let mut attempts = Vec::new();
        for (delivery, id) in self.members.iter().flat_map(|member| member.samples()) {
            if let (MemberRole::Worker { attempt, .. }, Some(_)) = (delivery.role, delivery.stamp) {
                attempts.push(Attempt { at: delivery.at, id, number: attempt });
            }
        }
        attempts.sort_by_key(|attempt| attempt.at);
        attempts
    }

    fn refusals(&self) -> impl Iterator<Item = &'a RefusedAttempt> {
        self.members.iter().flat_map(|member| &member.refusals)
    }

    /// The longest that an assignment takes to reach a member's program, with no fault in force.
    fn transit_time(&self) -> Duration {
        let work = self
            .members
            .iter()
            .map(|member| 2 * member.subscriber.workers as u32 * member.subscriber.work.0);
        let scenario = self.evidence.scenario;
        let losses =
            scenario.links.iter().filter_map(|link| link.loss).chain([scenario.network.loss]);
        let lost = if losses.sum::<f64>() > 0.0 { RETRANSMISSIONS } else { Duration::ZERO };
        self.evidence.delivery_bound + work.max().unwrap_or_default() + lost
    }

    /// Whether no fault can have taken a member away or held up a message, from `from` to `to`.
    fn is_calm(&self, from: Duration, to: Duration) -> bool {
        let scenario = self.evidence.scenario;
        let is_clear = |fault: &Fault| {
            let aftermath =
                if fault.kind.is_on_members() { scenario.recovery_bound() } else { AFTERMATH };
            fault.kind.is_on_clocks() || fault.at.0 > to || fault.ends(scenario) + aftermath < from
        };
        scenario.faults.iter().all(is_clear)
    }

    /// Once the group has saved the refusal of an attempt that had not timed out, it never makes that attempt
    /// again, and makes the next only after the wait. That holds whatever faults come later.
    fn check_refusals(&self, attempts: &[Attempt], findings: &mut Findings) {
        let transit = self.transit_time();
        let mut by_id = BTreeMap::<_, Vec<_>>::new();
        for attempt in attempts {
            by_id.entry(attempt.id).or_default().push(attempt);
        }
        for refusal in self.refusals() {
            let Some(confirmed_at) = refusal.confirmed_at else { continue };
            let Some(attempts) = by_id.get(&refusal.id) else { continue };
            let mut same = attempts.iter().filter(|attempt| attempt.number == refusal.attempt);
            let began_at = same.next().map_or(refusal.at, |attempt| attempt.at);
            let may_have_timed_out =
                confirmed_at + transit >= began_at + self.membership.ack_timeout.0;
            if may_have_timed_out || !self.is_calm(began_at.saturating_sub(transit), confirmed_at) {
                continue;
            }
            // After a change of leader two members may have the same attempt, and either may refuse first.
            let from = if same.next().is_some() { began_at } else { refusal.at };
            let has_drained = self.is_calm(confirmed_at, confirmed_at + transit);
            for attempt in attempts {
                let is_right = if attempt.number <= refusal.attempt {
                    !has_drained || attempt.at <= confirmed_at + transit
                } else {
                    refusal
                        .wait
                        .is_some_and(|wait| self.evidence.may_have_passed(wait, from, attempt.at))
                };
                findings.require(is_right, Rule::Backoff, || {
                    let Attempt { at, number, .. } = attempt;
                    format!("{:?} made attempt {number} at {at:?}, after {refusal:?}", self.name())
                });
            }
        }
    }

    /// Under any faults, a sample waits after each failed attempt but one, for which it may be handed on at once.
    fn check_total_waits(&self, attempts: &[Attempt], findings: &mut Findings) {
        for &Attempt { at, id, number } in attempts.iter().filter(|attempt| attempt.number > 2) {
            let sample = &self.evidence.history.published[id];
            let waits = (1..number).map(|failed| {
                let step = self.membership.backoff_step(failed);
                self.membership.own_delay(sample.value).map_or(step, |delay| delay.min(step))
            });
            let least = waits.clone().sum::<Duration>() - waits.max().unwrap_or_default();
            let slack = self.evidence.clock_error * (number - 2);
            let has_waited =
                self.evidence.may_have_passed(least.saturating_sub(slack), sample.at, at);
            findings.require(has_waited, Rule::Backoff, || {
                format!("{:?} made attempt {number} at sample {id} as soon as {at:?}", self.name())
            });
        }
    }

    /// With no fault and instant members, the group is never idle while it has a new sample whose key has no
    /// sample that waits.
    fn check_others_flow(&self, attempts: &[Attempt], findings: &mut Findings) {
        let is_instant = self.members.iter().all(|member| member.subscriber.work.0.is_zero());
        if !self.evidence.has_bounded_latency || !is_instant {
            return;
        }
        let published = &self.evidence.history.published;
        let bound = 2 * self.evidence.delivery_bound;
        for index in 1..attempts.len() {
            let idle_until = attempts[index].at;
            if idle_until <= attempts[index - 1].at + bound {
                continue;
            }
            let waiting = self.refusals().filter(|refusal| {
                let longest = refusal.wait.unwrap_or_default().mul_f64(1.2);
                (refusal.at..refusal.at + longest + bound).contains(&idle_until)
            });
            let held_keys =
                BTreeSet::from_iter(waiting.map(|refusal| &published[refusal.id].topic));
            for attempt in attempts[index..].iter().filter(|attempt| attempt.number == 1) {
                let sample = &published[attempt.id];
                let is_held = self.membership.keyed && held_keys.contains(&sample.topic);
                let was_ready = sample.settled_at < idle_until - bound;
                findings.require(is_held || !was_ready, Rule::HeldUp, || {
                    format!(
                        "{:?} was idle until {idle_until:?}, and had sample {}",
                        self.name(),
                        attempt.id
                    )
                });
            }
        }
    }

    fn redrives(&self) -> impl Iterator<Item = &'a ActionLog> {
        let redrives = self.evidence.history.begun_actions(ActionKind::Redrive);
        redrives.filter(|action| action.spec.target == self.name())
    }

    /// By id, how many redriven copies the members got, and how many dead letters the group made.
    fn copies_and_dead_letters(&self) -> BTreeMap<usize, (usize, usize)> {
        let copies = self.members.iter().flat_map(|member| &member.redriven);
        let mut counts = BTreeMap::<_, (usize, usize)>::new();
        for (id, _) in BTreeSet::from_iter(copies) {
            counts.entry(*id).or_default().0 += 1;
        }
        for letter in
            self.evidence.history.dead_letters.iter().filter(|one| one.group == self.name())
        {
            if let Some(id) = letter.id {
                counts.entry(id).or_default().1 += 1;
            }
        }
        counts
    }

    /// A redrive makes at most one copy of a sample.
    fn check_copies(&self, findings: &mut Findings) {
        let redrives = self.redrives().count();
        for (id, (copies, _)) in self.copies_and_dead_letters() {
            findings.require(copies <= redrives, Rule::Redrive, || {
                format!(
                    "{:?} got {copies} copies of sample {id} from {redrives} redrives",
                    self.name()
                )
            });
        }
    }

    /// Whether a member got a gap, later than the sample, for a purge or a policy that applies to the sample.
    /// Those also remove a copy of it that waits in the group.
    fn was_told_of_removed_copy(&self, id: usize) -> bool {
        let evidence = self.evidence;
        let mut gaps = self.members.iter().flat_map(|member| &member.gaps);
        gaps.any(|gap| {
            matches!(gap.reason, GapReason::Purged | GapReason::Age | GapReason::Size)
                && evidence.stamps[id].is_some_and(|stamp| stamp.time() < gap.to)
                && may_be_gone_for(
                    evidence,
                    id,
                    gap.reason,
                    evidence.history.ended_at,
                    Duration::ZERO,
                )
        })
    }

    /// No dead letter has two copies, and each from before a redrive has one. The members accept every copy,
    /// so a copy that none of them got has become a dead letter itself.
    fn check_redriven(&self, findings: &mut Findings) {
        let history = self.evidence.history;
        let mut gaps = history.subscriptions.iter().flat_map(|subscription| &subscription.gaps);
        let is_truncated = self.evidence.scenario.may_lose_log_end()
            && gaps.any(|gap| gap.reason == GapReason::Truncated);
        let confirmed = self.redrives().filter(|action| action.ended_at.is_some());
        let Some(began_at) = confirmed.filter_map(|action| action.began_at).max() else { return };
        let is_earlier = |id| {
            history.dead_letters.iter().any(|letter| {
                letter.group == self.name() && letter.id == Some(id) && letter.at < began_at
            })
        };
        for (id, (copies, letters)) in self.copies_and_dead_letters() {
            let is_accounted_for =
                copies > 0 || letters > 1 || !is_earlier(id) || self.was_told_of_removed_copy(id);
            let is_right = copies <= letters && is_accounted_for;
            findings.require(is_right || is_truncated, Rule::Redrive, || {
                format!(
                    "{:?} got {copies} copies for {letters} dead letters of sample {id}",
                    self.name()
                )
            });
        }
    }
}
