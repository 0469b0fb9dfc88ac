//! Draws MQTT and HTTP clients.

use super::{Dice, PATTERNS, TOPICS};
use crate::scenario::{Device, HttpClient, MqttVersion, Scenario, Span};

/// A dedicated coordinator never serves these clients, so a warm-up needs a founder that is a broker.
fn has_broker(scenario: &Scenario) -> bool {
    scenario.founders() > scenario.coordinators || !scenario.warm_up
}

pub fn add_mqtt(dice: &mut Dice, scenario: &mut Scenario) {
    if scenario.node.history.limit.is_some() || !has_broker(scenario) {
        return;
    }
    scenario.devices = (0..dice.0.usize(2..=3)).map(|_| draw_device(dice)).collect();
    scenario.devices.push(Device { count: 2, once: true, ..Device::default() });
    for device in &mut scenario.devices {
        device.version = dice.pick(&[MqttVersion::V3, MqttVersion::V5, MqttVersion::V5]);
    }
}

fn draw_device(dice: &mut Dice) -> Device {
    Device {
        qos: dice.pick(&[1, 2, 2, 2]),
        rate: dice.pick(&[10.0, 60.0]),
        receive_maximum: dice.pick(&[2, 20, 1000]),
        roams: dice.maybe(2, &[150, 600].map(Span::millis)),
        ..Device::default()
    }
}

pub fn add_http(dice: &mut Dice, scenario: &mut Scenario) {
    if scenario.qos_rule.is_some() || !has_broker(scenario) {
        return;
    }
    scenario.http_clients.push(HttpClient {
        count: dice.0.usize(1..=2),
        rate: dice.pick(&[10.0, 40.0]),
        topics: dice.some(&TOPICS.map(String::from), 2),
        patterns: dice.some(&PATTERNS.map(String::from), 2),
        retain: dice.one_in(3),
    });
}
