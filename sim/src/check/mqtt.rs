//! Checks MQTT clients: a message comes once at QoS 2 and at least once at QoS 1, in order, and a will
//! comes exactly when its connection ended with no DISCONNECT. A device is a simulated MQTT client.

use std::collections::{BTreeMap, BTreeSet};

use super::named_publishers::may_lack_room;
use super::violation::{Findings, Rule};
use crate::history::{DeviceLog, MqttPayload, ReceivedMessage, RunRecord, SentMessage};
use crate::scenario::Scenario;

/// Checks that no broker broke the MQTT standard, and that no device got a message that was unwanted,
/// repeated or out of order.
pub(super) fn check_deliveries(history: &RunRecord, scenario: &Scenario, findings: &mut Findings) {
    for (index, device) in history.devices.iter().enumerate() {
        let name = format!("MQTT client {}", index + 1);
        findings.require(device.protocol_errors.is_empty(), Rule::Mqtt, || {
            format!("{name}: {}", device.protocol_errors[0])
        });
        let mut seen = BTreeSet::new();
        let mut copies = BTreeMap::new();
        let mut latest = BTreeMap::new();
        for &ReceivedMessage { payload, connection } in &device.received {
            let (MqttPayload::Message(from, number) | MqttPayload::Will(from, number)) = payload;
            let sender = &history.devices[from];
            let is_first = seen.insert(payload);
            findings.require(is_wanted(payload, sender, scenario), Rule::Unwanted, || {
                format!("{name} got {payload:?}")
            });
            findings.require(
                is_first || sender.spec.qos.min(device.spec.qos) == 1,
                Rule::Repeated,
                || format!("{name} got {payload:?} twice at QoS 2"),
            );
            // A broker sends a message again only on a new connection (MQTT-4.4.0-1).
            let count = copies.entry((payload, connection)).or_insert(0);
            *count += 1;
            findings.require(*count <= stored_copies(payload, sender), Rule::Repeated, || {
                format!("{name} got {payload:?} {count} times on one connection")
            });
            if is_first
                && matches!(payload, MqttPayload::Message(..))
                && !may_be_reordered(sender.sent[number], sender, device, history, scenario)
            {
                let earlier = latest.insert(from, number);
                findings.require(earlier < Some(number), Rule::OutOfOrder, || {
                    format!("{name} got {payload:?} after number {earlier:?}")
                });
            }
        }
    }
}

/// How many copies of the message may have been stored. At QoS 1 each PUBLISH that a broker
/// receives is a new message (MQTT-4.3.2-5).
fn stored_copies(payload: MqttPayload, sender: &DeviceLog) -> u32 {
    match payload {
        MqttPayload::Message(_, number) if sender.spec.qos == 1 => {
            sender.sent[number].transmissions
        }
        _ => 1,
    }
}

/// Whether the message or will may rightly be delivered at all.
fn is_wanted(payload: MqttPayload, sender: &DeviceLog, scenario: &Scenario) -> bool {
    match payload {
        // A refusal of the last copy says nothing about an earlier copy.
        MqttPayload::Message(_, number) => {
            sender.sent[number].is_stored != Some(false) || stored_copies(payload, sender) > 1
        }
        // A DISCONNECT may be lost with its broker, or be overtaken by its client's next connection.
        MqttPayload::Will(_, number) => {
            let connection = sender.connections[number];
            !scenario.faults.is_empty()
                || connection.ended_at.is_some()
                    && (!connection.sent_disconnect || scenario.network.loss > 0.0)
        }
    }
}

/// Whether the subscriber may get only a resent copy of the message, and so get it out of order.
/// That can happen if the first copy was refused for lack of room, or at QoS 1 if the first copy
/// came before the subscription.
fn may_be_reordered(
    sent: SentMessage,
    sender: &DeviceLog,
    subscriber: &DeviceLog,
    history: &RunRecord,
    scenario: &Scenario,
) -> bool {
    let is_early =
        sender.spec.qos == 1 && subscriber.subscribed_at.is_none_or(|since| sent.at <= since);
    let [from, to] = [sent.at, sent.last_at].map(|time| time.saturating_sub(history.warm_up));
    sent.transmissions > 1 && (is_early || may_lack_room(scenario, from, to))
}

/// Checks that each device got every accepted message that was sent after it subscribed, and the will of
/// every later connection that ended with no DISCONNECT.
pub(super) fn check_completeness(history: &RunRecord, findings: &mut Findings) {
    for (index, device) in history.devices.iter().enumerate() {
        let Some(since) = device.subscribed_at else { continue };
        let got = BTreeSet::from_iter(device.received.iter().map(|receipt| receipt.payload));
        for (from, sender) in history.devices.iter().enumerate() {
            let messages = sender
                .sent
                .iter()
                .enumerate()
                .filter(|(_, sent)| sent.at > since && sent.is_stored == Some(true));
            let wills = sender.connections.iter().enumerate().filter(|(_, connection)| {
                connection.began_at > since
                    && connection.was_accepted
                    && connection.ended_at.is_some()
                    && !connection.sent_disconnect
            });
            let messages = messages.map(|(number, _)| MqttPayload::Message(from, number));
            let wills = wills.map(|(number, _)| MqttPayload::Will(from, number));
            for payload in messages.chain(wills) {
                let rule =
                    if matches!(payload, MqttPayload::Will(..)) { Rule::Will } else { Rule::Lost };
                findings.require(got.contains(&payload), rule, || {
                    format!("MQTT client {} lacks {payload:?}", index + 1)
                });
            }
        }
    }
}
