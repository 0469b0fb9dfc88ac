//! [`Client::explain`]: gathers the samples and the subscriber's facts, and explains each sample.

use tidings_protocol::keyed::SCHEDULE_PREFIX;
use tidings_protocol::wire::{TracePage, TracedSample};

use super::background::add_background;
use super::diagnosis::SubscriptionFacts;
use super::group_fate::{find_fate, unwrap_copy};
use super::history::{record_of, trace_stamp, trace_topic};
use super::schedules::find_schedules;
use super::subscribers::subscriptions_of;
use super::types::{Explanation, Sought, Subscriber, Verdict};
use crate::{Client, Error, Timestamp};

const NOT_STORED: &str = "A sample that was refused or was best-effort is never stored";

impl Client {
    /// Says why a subscriber did or did not get samples, by its options and its user's rights as they
    /// are now. For a topic, its pending schedules and those that were denied come last. Only an
    /// administrator may call this.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client, stamp: Stamp) -> Result<(), Error> {
    /// for found in client.explain(Sought::Stamp(stamp), Subscriber::Name("pager".into())).await? {
    ///     println!("{}: {}", found.verdict, found.reason);
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn explain(
        &self,
        sought: Sought,
        subscriber: Subscriber,
    ) -> Result<Vec<Explanation>, Error> {
        let (topic, TracePage { samples, mut gaps, .. }, stamp) = match &sought {
            &Sought::Stamp(stamp) => {
                let traces = trace_stamp(self, stamp).await?;
                (topic_of(&traces), traces, Some(stamp))
            }
            Sought::Topic { topic, since, count } => {
                (Some(topic.clone()), trace_topic(self, topic, *since, *count).await?, None)
            }
        };
        let subscriptions =
            subscriptions_of(self, subscriber, topic.as_deref().unwrap_or_default()).await?;
        let time = self.time_if_known().unwrap_or_else(|| self.handle().wall_time());

        if stamp.is_some() {
            // One stamp has one explanation: its sample's, or else that of a gap around it.
            gaps.truncate(if samples.is_empty() { 1 } else { 0 });
        }
        let mut all: Vec<_> = gaps.into_iter().map(Explanation::of_gap).collect();
        for (index, sample) in samples.iter().enumerate() {
            if stamp.is_none() && record_of(sample).topic.starts_with(SCHEDULE_PREFIX) {
                continue;
            }
            let mut explanation = explain_sample(self, sample, &subscriptions, time).await?;
            add_background(self, sample, &samples[index + 1..], &mut explanation).await?;
            all.push(Explanation { stamp: Some(sample.stamp), ..explanation });
        }
        let mut are_schedules_unread = false;
        if let Sought::Topic { topic, since, count } = &sought {
            let findings = find_schedules(self, topic, *since, *count).await?;
            all.extend(findings.explanations);
            are_schedules_unread = findings.is_partial;
        }
        if all.is_empty() {
            let absence = if stamp.is_some() {
                "no sample has that stamp"
            } else {
                "nothing has been stored on that topic since then"
            };
            all.push(Explanation::new(Verdict::NeverStored, format!("{absence}. {NOT_STORED}")));
        }
        if are_schedules_unread && let Some(last) = all.last_mut() {
            last.add_remark(
                "There are too many schedules to read all, so others may be for this topic",
            );
        }
        for explanation in &mut all {
            explanation.stamp = explanation.stamp.or(stamp);
            if explanation.topic.is_none() {
                explanation.topic.clone_from(&topic);
            }
        }
        Ok(all)
    }
}

/// The topic on which subscribers get the first traced sample.
fn topic_of(traces: &TracePage) -> Option<String> {
    let sample = traces.samples.first()?;
    let copy = unwrap_copy(sample).map(|(_, copy)| copy);
    Some(record_of(copy.as_ref().unwrap_or(sample)).topic.to_owned())
}

/// Diagnoses a sample against each of the subscriber's subscriptions, and returns the explanation in
/// which the sample came closest to being acknowledged. A redriven copy is for its own group alone.
async fn explain_sample(
    client: &Client,
    sample: &TracedSample,
    subscriptions: &[SubscriptionFacts],
    time: Timestamp,
) -> Result<Explanation, Error> {
    let copy = unwrap_copy(sample);
    let redriven_to = copy.as_ref().map(|&(group, _)| group);
    let sample = copy.as_ref().map_or(sample, |(_, copy)| copy);
    let topic = record_of(sample).topic;
    let may_get_it = |facts: &&SubscriptionFacts| {
        redriven_to.is_none_or(|name| facts.group.as_ref().is_some_and(|group| group.name == name))
    };
    let candidates = subscriptions.iter().filter(may_get_it);
    let closest = candidates.max_by_key(|facts| facts.diagnose(sample, time).verdict);
    let mut explanation = match (topic.strip_prefix(SCHEDULE_PREFIX), closest) {
        (Some(name), _) => Explanation::new(
            Verdict::NeverStored,
            format!(
                "it is a change to the schedule {name:?}, whose sample is stamped when it fires"
            ),
        ),
        (None, Some(facts)) => {
            let mut explanation = find_fate(client, facts, sample, time).await?;
            if facts.are_rights_unknown && explanation.verdict > Verdict::Denied {
                explanation.add_remark(
                    "The owner has a scoped token or an identity provider's, whose rights may deny it; they are known only for a connected client",
                );
            }
            explanation
        }
        (None, None) if redriven_to.is_some() => {
            Explanation::new(Verdict::NoPatternMatched, "it is for another subscriber")
        }
        (None, None) => {
            Explanation::new(Verdict::NoPatternMatched, "the client has no subscription")
        }
    };
    if let Some(name) = redriven_to {
        explanation.add_remark(&format!("It is a dead letter that was redriven to {name:?} alone"));
    }
    Ok(Explanation { topic: Some(topic.to_owned()), ..explanation })
}
