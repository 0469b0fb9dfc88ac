//! A subscription that begins with retained values or the last samples gets just those.

use std::time::Duration;

use super::{Evidence, Findings, Rule};
use crate::history::{Fate, Reading};

impl Evidence<'_> {
    fn was_acknowledged_by(&self, id: usize, at: Duration) -> bool {
        let sample = &self.history.published[id];
        matches!(sample.fate, Fate::Stored(_)) && sample.settled_at < at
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
