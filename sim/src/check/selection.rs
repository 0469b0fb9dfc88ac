//! Checks that a subscription which begins with retained values or the last samples gets exactly those.
//! Those first samples are its selection. A sample's `id` is its index in `RunRecord::published`.

use std::collections::BTreeMap;
use std::time::Duration;

use super::evidence::Evidence;
use super::retention::{may_be_gone, maybe_stored_later};
use super::violation::{Findings, Rule};
use crate::history::SubscriptionLog;

/// Whether the subscription may begin with the sample because that is its topic's retained value.
pub(super) fn may_be_retained_value(
    evidence: &Evidence<'_>,
    subscription: &SubscriptionLog,
    id: usize,
) -> bool {
    let published = &evidence.history.published;
    let replaces = |other: usize| {
        published[other].is_retained
            && evidence.was_acknowledged_by(other, subscription.requested_at)
    };
    subscription.subscriber.starts_with_selection()
        && published[id].is_retained
        && !later_samples_of_topic(evidence, subscription, id).any(replaces)
}

/// The later samples of the same topic that may push the sample `id` out of the subscription's selection.
fn later_samples_of_topic(
    evidence: &Evidence<'_>,
    subscription: &SubscriptionLog,
    id: usize,
) -> impl Iterator<Item = usize> {
    let published = &evidence.history.published;
    maybe_stored_later(evidence, id).filter(move |&other| {
        published[other].topic == published[id].topic
            && (published[other].is_retained || !subscription.subscriber.retained)
    })
}

/// Checks that a retained publish which begins after another on its topic was acknowledged gets a later
/// stamp. The latest stamp decides a topic's value, so otherwise the older value would win.
pub(super) fn check_retained_order(evidence: &Evidence<'_>, findings: &mut Findings) {
    let published = &evidence.history.published;
    let is_write = |&id: &usize| published[id].is_retained && evidence.stamps[id].is_some();
    let writes = (0..published.len()).filter(is_write);
    let mut acknowledged = Vec::from_iter(
        writes.clone().filter(|&id| evidence.was_acknowledged_by(id, Duration::MAX)),
    );
    acknowledged.sort_by_key(|&id| published[id].settled_at);
    let mut acknowledged = acknowledged.into_iter().peekable();
    // For each topic, the latest stamp that was acknowledged before the present write began.
    let mut latest = BTreeMap::new();
    for id in writes {
        while let Some(earlier) =
            acknowledged.next_if(|&earlier| evidence.was_acknowledged_by(earlier, published[id].at))
        {
            let known = latest.entry(&published[earlier].topic).or_insert((None, earlier));
            *known = (evidence.stamps[earlier], earlier).max(*known);
        }
        if let Some(&(stamp, earlier)) = latest.get(&published[id].topic) {
            findings.require(stamp < evidence.stamps[id], Rule::RetainedOrder, || {
                format!("sample {id} began after sample {earlier} was acknowledged, and has an earlier stamp")
            });
        }
    }
}

/// Checks that each delivered sample from before the subscribe request is its topic's retained value, or
/// one of its last samples.
pub(super) fn check_deliveries(
    evidence: &Evidence<'_>,
    subscription: &SubscriptionLog,
    findings: &mut Findings,
) {
    if !subscription.subscriber.starts_with_selection() {
        return;
    }
    let is_old = |id: usize| evidence.was_acknowledged_by(id, subscription.requested_at);
    for (delivery, id) in subscription.samples().filter(|&(_, id)| is_old(id)) {
        let sample = &evidence.history.published[id];
        let newer =
            later_samples_of_topic(evidence, subscription, id).filter(|&other| is_old(other));
        // A newer sample that has been removed or has expired does not count.
        let stays = |&other: &usize| {
            !may_be_gone(evidence, other, delivery.at, Duration::MAX)
                && !evidence.may_have_expired(&evidence.history.published[other], delivery.at)
        };
        let is_selected = match subscription.subscriber.last {
            Some(last) => newer.filter(stays).count() < last as usize,
            None => sample.is_retained && !sample.is_clear && newer.count() == 0,
        };
        findings.require(is_selected, Rule::Selection, || {
            format!(
                "{} began with sample {id}, which is not current on {:?}",
                subscription.name, sample.topic
            )
        });
    }
}

/// Checks that the subscription got each sample that was a retained value or among the last samples at its
/// request, unless a newer sample may have replaced that sample, or it may have left history.
pub(super) fn check_completeness(
    evidence: &Evidence<'_>,
    subscription: &SubscriptionLog,
    findings: &mut Findings,
) {
    let history = evidence.history;
    let subscriber = &subscription.subscriber;
    if !subscriber.starts_with_selection() {
        return;
    }
    let ended_at = subscription.completed_at().unwrap_or(history.ended_at);
    // A value that was replaced before the subscription resumed is not selected again.
    let has_resumed = subscription.was_interrupted();
    let picked_by = if has_resumed || subscriber.retained {
        ended_at
    } else {
        subscription.confirmed_at.unwrap_or(ended_at)
    };
    for (id, sample) in history.published.iter().enumerate() {
        let is_value = sample.is_retained && !sample.is_clear;
        let is_due = evidence.was_acknowledged_by(id, subscription.requested_at)
            && evidence.is_matched(subscription, id)
            && (is_value || !subscriber.retained);
        if !is_due
            || evidence.may_have_expired(sample, ended_at)
            || subscription.executed.contains(&id)
        {
            continue;
        }
        let is_pushed_out = later_samples_of_topic(evidence, subscription, id)
            .filter(|&other| history.published[other].at <= picked_by)
            .nth(subscriber.last.unwrap_or(1) as usize - 1)
            .is_some();
        let is_gone = || {
            !(is_value && later_samples_of_topic(evidence, subscription, id).next().is_none())
                && may_be_gone(evidence, id, ended_at, Duration::MAX)
        };
        findings.require(is_pushed_out || is_gone(), Rule::Selection, || {
            format!(
                "{} lacks sample {id}, which was current on {:?}",
                subscription.name, sample.topic
            )
        });
    }
}
