//! A subscription that begins with retained values or the last samples gets just those.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Evidence, Findings, Rule};
use crate::history::Reading;

impl Evidence<'_> {
    /// Whether the reading may begin with the sample because that is its topic's retained value.
    pub(super) fn may_be_picked_as_value(&self, reading: &Reading, id: usize) -> bool {
        let published = &self.history.published;
        let replaces = |other: usize| {
            published[other].is_retained && self.was_acknowledged_by(other, reading.requested_at)
        };
        reading.wants.selects()
            && published[id].is_retained
            && !self.rivals(reading, id).any(replaces)
    }

    /// The samples that may push this one out of the reading's selection.
    fn rivals(&self, reading: &Reading, id: usize) -> impl Iterator<Item = usize> {
        let published = &self.history.published;
        self.maybe_later(id).filter(move |&other| {
            published[other].topic == published[id].topic
                && (published[other].is_retained || !reading.wants.retained)
        })
    }
}

/// The latest stamp decides a topic's value, so a write that begins after another was acknowledged needs a later one.
pub(super) fn check_retained_order(evidence: &Evidence<'_>, findings: &mut Findings) {
    let published = &evidence.history.published;
    let is_write = |&id: &usize| published[id].is_retained && evidence.stamps[id].is_some();
    let writes = (0..published.len()).filter(is_write);
    let mut acknowledged = Vec::from_iter(
        writes.clone().filter(|&id| evidence.was_acknowledged_by(id, Duration::MAX)),
    );
    acknowledged.sort_by_key(|&id| published[id].settled_at);
    let mut acknowledged = acknowledged.into_iter().peekable();
    // For each topic, the latest stamp that was acknowledged before the write in hand began.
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

pub(super) fn check_what_came(evidence: &Evidence<'_>, reading: &Reading, findings: &mut Findings) {
    let is_old = |id: usize| evidence.was_acknowledged_by(id, reading.requested_at);
    for (delivery, id) in reading.samples().filter(|&(_, id)| reading.wants.selects() && is_old(id))
    {
        let (sample, rivals) = (
            &evidence.history.published[id],
            evidence.rivals(reading, id).filter(|&other| is_old(other)),
        );
        // What is retained and has expired may be gone as well.
        let stays = |&other: &usize| {
            !evidence.may_be_gone_at_all(other, delivery.at, Duration::MAX)
                && !evidence.may_have_expired(&evidence.history.published[other], delivery.at)
        };
        let is_selected = match reading.wants.last {
            Some(last) => rivals.filter(stays).count() < last as usize,
            None => sample.is_retained && !sample.is_clear && rivals.count() == 0,
        };
        findings.require(is_selected, Rule::Selection, || {
            format!(
                "{} began with sample {id}, which is not current on {:?}",
                reading.name, sample.topic
            )
        });
    }
}

pub(super) fn check_what_is_owed(
    evidence: &Evidence<'_>,
    reading: &Reading,
    findings: &mut Findings,
) {
    let (history, wants) = (evidence.history, &reading.wants);
    let ended_at = reading.ended.clone().and_then(Result::ok).unwrap_or(history.ended_at);
    // A value that was replaced before it resumed is not picked again.
    let has_resumed = reading.life > 0 || !reading.moves.is_empty();
    let picked_by = if has_resumed || wants.retained {
        ended_at
    } else {
        reading.confirmed_at.unwrap_or(ended_at)
    };
    for (id, sample) in history.published.iter().enumerate().filter(|_| wants.selects()) {
        let is_value = sample.is_retained && !sample.is_clear;
        let is_due = evidence.was_acknowledged_by(id, reading.requested_at)
            && evidence.is_matched(reading, id)
            && (is_value || !wants.retained);
        if !is_due || evidence.may_have_expired(sample, ended_at) || reading.executed.contains(&id)
        {
            continue;
        }
        let is_pushed_out = evidence
            .rivals(reading, id)
            .filter(|&other| history.published[other].at <= picked_by)
            .nth(wants.last.unwrap_or(1) as usize - 1)
            .is_some();
        let is_gone = || {
            !(is_value && evidence.rivals(reading, id).next().is_none())
                && evidence.may_be_gone_at_all(id, ended_at, Duration::MAX)
        };
        findings.require(is_pushed_out || is_gone(), Rule::Selection, || {
            format!("{} lacks sample {id}, which was current on {:?}", reading.name, sample.topic)
        });
    }
}
