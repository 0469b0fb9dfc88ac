//! Min-interval and latest-only. That a topic's last sample arrives is a matter of completeness.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Evidence, Findings, Rule, flow_of};
use crate::history::Reading;

pub(super) fn check(evidence: &Evidence<'_>, reading: &Reading, findings: &mut Findings) {
    if !reading.wants.qos().conflates() {
        return;
    }
    let (history, name) = (evidence.history, &reading.name);
    let interval = reading.wants.min_interval.unwrap_or_default().0;
    let (mut times, mut stamps) = (BTreeMap::new(), BTreeMap::new());
    let (mut replaced_at, mut nexts) =
        (vec![Duration::MAX; history.published.len()], BTreeMap::new());
    for (id, sample) in history.published.iter().enumerate().rev() {
        let next = nexts.entry((&sample.topic, flow_of(sample))).or_insert(Duration::MAX);
        replaced_at[id] = *next;
        if evidence.is_wanted(reading, id) && !evidence.may_have_expired(sample, history.ended_at) {
            *next = evidence.surely_received(reading, id).min(*next);
        }
    }
    for (delivery, id) in reading.samples() {
        let key = (delivery.life, &history.published[id].topic);
        let mut require = |holds, fault: &str| {
            findings.require(holds, Rule::Conflation, || {
                format!("at {:?} {name} got sample {id}, {fault}", delivery.at)
            });
        };
        let before = times.insert(key, delivery.at);
        require(
            before.is_none_or(|before| delivery.at + history.imprecision >= before + interval),
            "within its topic's interval",
        );
        let newest = delivery.stamp.and_then(|stamp| stamps.insert(key, stamp));
        require(newest.is_none() || newest < delivery.stamp, "after a newer one of its topic");
        require(delivery.at <= replaced_at[id], "though a newer one of its topic had arrived");
    }
}
