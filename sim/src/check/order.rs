//! Checks causal and total order, between restarts of a subscriber. What a sample depends on is worked out
//! from what had been delivered to its publisher, and not from stamps, which are themselves under test.

use std::collections::BTreeMap;

use tidings_protocol::Order;

use super::evidence::Evidence;
use super::qos::{flow_of, order_of};
use super::violation::{Findings, Rule};
use crate::history::{Delivery, PublishedSample, SubscriptionLog};

/// Checks causal order if the subscription requests causal or total order, and total order if it requests
/// that.
pub(super) fn check(
    evidence: &Evidence<'_>,
    subscription: &SubscriptionLog,
    findings: &mut Findings,
) {
    if order_of(&subscription.subscriber) < Order::Causal {
        return;
    }
    for deliveries in
        subscription.deliveries.chunk_by(|one, next| one.incarnation == next.incarnation)
    {
        check_causal(evidence, &subscription.name, deliveries, findings);
        if order_of(&subscription.subscriber) == Order::Total {
            check_total(evidence, &subscription.name, deliveries, findings);
        }
    }
}

/// Checks that the samples which offer total order came in the order of their stamps.
fn check_total(
    evidence: &Evidence<'_>,
    name: &str,
    deliveries: &[Delivery],
    findings: &mut Findings,
) {
    let offers_total = |&id: &usize| evidence.history.published[id].order == Order::Total;
    let mut previous = None;
    for id in deliveries.iter().filter_map(|delivery| delivery.id).filter(offers_total) {
        let is_in_order =
            previous.is_none_or(|before: usize| evidence.stamps[before] <= evidence.stamps[id]);
        findings.require(is_in_order, Rule::Total, || {
            format!("{name} got sample {id} after {previous:?}, which has a later stamp")
        });
        previous = Some(id);
    }
}

/// No sample that offers causal order came before any of its causes. Its causes are the earlier
/// samples of its flow, those that its publisher had received, and all of their causes.
fn check_causal(
    evidence: &Evidence<'_>,
    name: &str,
    deliveries: &[Delivery],
    findings: &mut Findings,
) {
    let published = &evidence.history.published;
    // By id, the last to arrive of the sample and all its causes, as a position in `deliveries` and
    // an id.
    let mut last = vec![None; published.len()];
    for (index, delivery) in deliveries.iter().enumerate() {
        if let Some(id) = delivery.id {
            last[id].get_or_insert((index, id));
        }
    }
    let describe = |id: usize| {
        let delivery = deliveries.iter().find(|delivery| delivery.id == Some(id));
        let stamp = delivery.and_then(|delivery| delivery.stamp).map(|stamp| stamp.to_string());
        let PublishedSample { publisher, order, at, .. } = &published[id];
        let publisher = &evidence.history.publishers[*publisher].name;
        format!(
            "sample {id} ({publisher}'s at {at:?}, in {order} order, stamped {})",
            stamp.unwrap_or_default()
        )
    };
    let mut heard_by = BTreeMap::new();
    let mut flows = BTreeMap::new();
    // A cause is published before its effect, so its entry is final by the time that it is needed.
    for (id, sample) in published.iter().enumerate() {
        let heard: &mut Option<_> = heard_by.entry(sample.publisher).or_default();
        *heard = sample.causes.iter().map(|&cause| last[cause]).fold(*heard, Ord::max);
        if sample.order < Order::Causal {
            last[id] = None;
            continue;
        }
        let in_flow: &mut Option<_> = flows.entry(flow_of(sample)).or_default();
        let cause = (*heard).max(*in_flow);
        findings.require(last[id].is_none() || cause < last[id], Rule::Causal, || {
            let cause = cause.unwrap_or_default().1;
            format!("{name} got {} before its cause, {}", describe(id), describe(cause))
        });
        last[id] = last[id].max(cause);
        *in_flow = last[id];
    }
}
