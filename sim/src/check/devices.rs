//! MQTT: QoS 2 comes once and QoS 1 at least once, in order, and so does a will if it should at all.

use std::collections::{BTreeMap, BTreeSet};

use super::{Findings, Rule};
use crate::history::{History, Note, Sending};
use crate::scenario::{Kind, Scenario};

pub(super) fn check_what_came(history: &History, scenario: &Scenario, findings: &mut Findings) {
    let may_refuse = scenario.faults.iter().any(|fault| fault.kind == Kind::FullDisk);
    for (place, device) in history.devices.iter().enumerate() {
        let (name, mut seen, mut latest) =
            (format!("MQTT client {}", place + 1), BTreeSet::new(), BTreeMap::new());
        findings.require(device.complaints.is_empty(), Rule::Mqtt, || {
            format!("{name}: {}", device.complaints[0])
        });
        for &note in &device.received {
            let (Note::Message(from, number) | Note::Will(from, number)) = note;
            let (sender, is_first) = (&history.devices[from], seen.insert(note));
            let is_wanted = match note {
                // At QoS 1 a refusal of one copy says nothing of an earlier one.
                Note::Message(..) => {
                    let Sending { is_stored, was_resent, .. } = sender.sent[number];
                    is_stored != Some(false) || was_resent && sender.plan.qos == 1
                }
                // A DISCONNECT may be lost with its broker, or be overtaken by its client's next connection.
                Note::Will(..) => {
                    !scenario.faults.is_empty()
                        || sender.visits[number].ended_at.is_some()
                            && (!sender.visits[number].said_goodbye || scenario.network.loss > 0.0)
                }
            };
            findings.require(is_wanted, Rule::Unwanted, || format!("{name} got {note:?}"));
            findings.require(
                is_first || sender.plan.qos.min(device.plan.qos) == 1,
                Rule::Repeated,
                || format!("{name} got {note:?} twice at QoS 2"),
            );
            // A message that is sent again comes in that later place, if a full disk refused its first
            // copy or, at QoS 1, if that copy was from before the subscription.
            let has_moved = |sent: Sending| {
                let is_early = device.subscribed_at.is_none_or(|since| sent.at <= since);
                sent.was_resent && (may_refuse || sender.plan.qos == 1 && is_early)
            };
            let has_place = matches!(note, Note::Message(..)) && !has_moved(sender.sent[number]);
            let earlier = (is_first && has_place).then(|| latest.insert(from, number)).flatten();
            findings.require(earlier < Some(number), Rule::OutOfOrder, || {
                format!("{name} got {note:?} after number {earlier:?}")
            });
        }
    }
}

pub(super) fn check_what_is_owed(history: &History, findings: &mut Findings) {
    for (place, device) in history.devices.iter().enumerate() {
        let (Some(since), got) = (device.subscribed_at, BTreeSet::from_iter(&device.received))
        else {
            continue;
        };
        for (from, sender) in history.devices.iter().enumerate() {
            let messages = sender
                .sent
                .iter()
                .enumerate()
                .filter(|(_, sent)| sent.at > since && sent.is_stored == Some(true));
            let wills = sender.visits.iter().enumerate().filter(|(_, visit)| {
                visit.began_at > since
                    && visit.was_accepted
                    && visit.ended_at.is_some()
                    && !visit.said_goodbye
            });
            for note in messages
                .map(|(number, _)| Note::Message(from, number))
                .chain(wills.map(|(number, _)| Note::Will(from, number)))
            {
                let rule = if matches!(note, Note::Will(..)) { Rule::Will } else { Rule::Lost };
                findings.require(got.contains(&note), rule, || {
                    format!("MQTT client {} lacks {note:?}", place + 1)
                });
            }
        }
    }
}
