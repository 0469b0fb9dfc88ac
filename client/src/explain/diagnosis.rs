//! Works out what became of one sample in one subscription, from facts that are already gathered.
//!
//! It first looks for a reason why the sample was never meant for the subscription, and otherwise
//! reads the sample's fate from the cursor. It makes no requests.

use tidings_filter::{Filter, FilterInput, parse_payload};
use tidings_protocol::access::Grant;
use tidings_protocol::wire::{Refusal, Scope, SubscriptionProgress, TracedSample};
use tidings_protocol::{Cursor, Limits, Requested, Timestamp, Track};

use super::history::record_of;
use super::types::{Explanation, Verdict};

/// What is known of one subscription.
pub struct SubscriptionFacts {
    /// The subscription's options and cursor. `None` if its client does not report them.
    pub progress: Option<SubscriptionProgress>,
    /// The rights of the subscription's user.
    pub grant: Grant,
    /// Whether `grant` may allow more than the subscriber's own credential does.
    pub are_rights_unknown: bool,
    /// A clause for explanations that says where the subscriber is, or when it was last heard of.
    pub status: String,
    /// When the cursor was saved, if it is one that the cluster keeps.
    pub saved_at: Option<Timestamp>,
    pub group: Option<GroupFacts>,
}

/// What else is known of a subscription that is durable or a group.
pub struct GroupFacts {
    pub name: String,
    pub is_shared: bool,
    /// How many samples have failed, and are not yet done or dead letters.
    pub retrying: u64,
    /// How many samples the group has given up on.
    pub dead_letters: u64,
    /// How many of those have been given back to the group.
    pub redriven: u64,
}

impl SubscriptionFacts {
    /// The facts about a subscription that is neither durable nor a group.
    pub fn plain(progress: Option<SubscriptionProgress>, grant: Grant, status: String) -> Self {
        Self { progress, grant, status, are_rights_unknown: false, saved_at: None, group: None }
    }

    /// What has become of `sample` in this subscription, as of cluster time `time`.
    pub fn diagnose(&self, sample: &TracedSample, time: Timestamp) -> Explanation {
        let Some(progress) = &self.progress else {
            return Explanation::new(Verdict::Pending, &self.status);
        };
        let mut exclusion = match self.find_exclusion(progress, sample) {
            Ok(None) => return self.diagnose_matching(progress, sample, time),
            Ok(Some(exclusion)) => exclusion,
            Err(refusal) => Explanation::new(Verdict::Denied, refusal.into_reason()),
        };
        if exclusion.verdict == Verdict::Denied && cursor_past(progress, sample).is_some() {
            exclusion.reason +=
                ". The cursor has passed it, so it was delivered if that was allowed then";
        }
        exclusion
    }

    /// Why the sample was never meant for the subscription, or `None` if it was. An error means
    /// that the subscription itself would now be refused.
    fn find_exclusion(
        &self,
        SubscriptionProgress { scope, qos, began, .. }: &SubscriptionProgress,
        sample: &TracedSample,
    ) -> Result<Option<Explanation>, Refusal> {
        let record = record_of(sample);
        let (patterns, _) = scope.parse(&Limits::CEILING)?;
        let excluded = |verdict, reason: String| Ok(Some(Explanation::new(verdict, reason)));
        let Some(pattern) = patterns.iter().find(|pattern| pattern.matches(record.topic)) else {
            let reason = format!("the subscription asks for {:?}", scope.patterns);
            return excluded(Verdict::NoPatternMatched, reason);
        };
        if let Some(&began) = began.get(sample.stamp.lane().index())
            && sample.stamp.time() <= began
        {
            let pattern = pattern.as_str();
            let reason =
                format!("{pattern:?} matches it, but the subscription starts later, after {began}");
            return excluded(Verdict::NoPatternMatched, reason);
        }
        if !record.is_history() {
            let reason = "it is kept only as its topic's retained value, and is no part of history";
            return excluded(Verdict::NeverStored, reason.into());
        }
        if let Some(topic_acl) = self.grant.subscription_acl(&patterns, Some(scope))?
            && !topic_acl.allows_sample(record.topic, record.attributes)
        {
            return excluded(Verdict::Denied, describe_denial(&self.grant));
        }
        if qos.strict
            && let Some(shortfall) = qos.shortfalls(sample.batch.flow).next()
        {
            let property = shortfall.property();
            let reason =
                format!("the subscription is strict, and the sample offers less {property}");
            return excluded(Verdict::FilteredOut, reason);
        }
        Ok(find_failing_term(scope, &sample.batch.filter_input(record)))
    }

    /// Explains a sample that the subscription does ask for: whether it was acknowledged, is still
    /// pending, or was lost to expiry or removal. `time` is the present cluster time.
    fn diagnose_matching(
        &self,
        progress: &SubscriptionProgress,
        sample: &TracedSample,
        time: Timestamp,
    ) -> Explanation {
        let passed_by = cursor_past(progress, sample);
        // A cursor passes skipped samples as well as delivered ones. `cursor.past` is the highest stamp
        // that was delivered, so a sample above it was skipped. A shared group's cursor cannot be read
        // in this way.
        let (was_delivered, was_skipped) = match passed_by {
            Some(cursor) if self.group.as_ref().is_none_or(|group| !group.is_shared) => {
                (cursor.causal_past == Some(sample.stamp), cursor.causal_past < Some(sample.stamp))
            }
            _ => (false, false),
        };
        if was_delivered {
            return Explanation::new(
                Verdict::Acknowledged,
                "it is the latest that was acknowledged",
            );
        }
        let passed_at = passed_by.and(self.saved_at);
        if let Some(mut loss) = find_loss(sample, &progress.qos, passed_at, time) {
            loss.reason += if passed_by.is_some() && !was_skipped {
                ". The cursor has passed it, so it may have been delivered before then"
            } else {
                ", and it had not been acknowledged"
            };
            return loss;
        }
        if passed_by.is_none() {
            let reason = format!("it is stored and due, and not yet acknowledged; {}", self.status);
            return Explanation::new(Verdict::Pending, reason);
        }
        if was_skipped {
            return Explanation::new(
                Verdict::NoPatternMatched,
                "the cursor passed it without its being delivered: the subscription began later, or its terms or rights were different then",
            );
        }
        let reason = if progress.qos.conflates() {
            "the cursor has passed it, though a newer sample of its topic may have taken its place"
        } else if progress.began.is_empty() {
            "the cursor has passed it, though the subscription may have begun later"
        } else {
            "the cursor has passed it, so it was delivered unless the terms or rights were different then"
        };
        Explanation::new(Verdict::Acknowledged, reason)
    }
}

/// Says that the holder of `grant` may not read a sample, and where its rights come from.
fn describe_denial(grant: &Grant) -> String {
    let user = &grant.user;
    match grant.scope().map(|scope| (&scope.rights, &scope.template)) {
        Some((Some(rights), _)) => format!(
            "this token of the user {user:?} may not read it: it allows at most the patterns {:?} and the channels {:?}",
            rights.subscribe, rights.channels
        ),
        Some((_, Some(template))) => format!(
            "the user {user:?} may not read it, by the rights of the template {template:?} with its token's claims"
        ),
        _ => format!("the user {user:?} may not read it"),
    }
}

/// The subscription's cursor, if that is past the sample.
fn cursor_past<'a>(
    progress: &'a SubscriptionProgress,
    sample: &TracedSample,
) -> Option<&'a Cursor> {
    let cursor = progress.cursor.as_ref()?;
    cursor.is_done(sample.stamp, Track::of(sample.batch.flow, cursor.order)).then_some(cursor)
}

/// Why the sample can no longer be delivered at `time`, if it cannot. `passed_at` is a time by
/// which the cursor is known to have passed the sample, so that an expiry after that does not
/// count.
fn find_loss(
    sample: &TracedSample,
    qos: &Requested,
    passed_at: Option<Timestamp>,
    time: Timestamp,
) -> Option<Explanation> {
    let origin = sample.batch.origin;
    let expiry = record_of(sample).expiry(origin);
    let stale_at = qos.freshness.map_or(Timestamp::END, |freshness| origin + freshness);
    let was_in_time = passed_at.is_some_and(|passed_at| passed_at < expiry.min(stale_at));
    if expiry <= time && !was_in_time {
        Some(Explanation::new(Verdict::Expired, format!("its lifespan ended at {expiry}")))
    } else if let Some(removal) = sample.removal {
        let reason = format!("it is among samples that are no longer in history: {removal}");
        Some(Explanation::new(Verdict::Evicted, reason))
    } else if stale_at < time && !was_in_time {
        let reason =
            format!("it has been too old for the subscription's freshness since {stale_at}");
        Some(Explanation::new(Verdict::Expired, reason))
    } else {
        None
    }
}

/// Names the first term of the scope's filter that does not hold for the sample. `None` if there is
/// no filter, or the sample passes it.
fn find_failing_term(scope: &Scope, subject: &FilterInput<'_>) -> Option<Explanation> {
    let holds = |text: &str| {
        Filter::bind(text, &scope.params, &Limits::CEILING)
            .is_ok_and(|filter| filter.matches(subject) == Ok(true))
    };
    let filter = scope.filter.as_deref()?;
    if holds(filter) {
        return None;
    }
    let terms = Filter::conjuncts(filter).ok()?;
    let term = terms.into_iter().find(|term| !holds(term)).unwrap_or(filter.to_owned());
    let truth = if holds(&format!("NOT ({term})")) {
        "is false".into()
    } else if let Err(error) = parse_payload(subject.sample.payload) {
        format!("is neither true nor false: the payload is not JSON ({error}), so it has no fields")
    } else {
        "is neither true nor false, as when a field is missing".into()
    };
    let explanation = Explanation::new(Verdict::FilteredOut, format!("{term} {truth}"));
    Some(Explanation { term: Some(term), ..explanation })
}
