//! Draws MQTT and HTTP clients.

use super::base::{PATTERNS, TOPICS};
use super::random::ScenarioRng;
use crate::scenario::{HttpClient, MqttClientSpec, MqttVersion, Scenario, Span};

/// Whether MQTT and HTTP clients can get through the warm-up, in which all clients connect before any
/// fault. A node that is only a coordinator never serves them, so one of the first nodes must be a broker.
fn has_broker(scenario: &Scenario) -> bool {
    scenario.founders() > scenario.coordinators || !scenario.warm_up
}

/// Adds MQTT clients that publish and subscribe, and two that only register wills. Does nothing under a
/// storage limit, or if no broker could serve them.
pub fn add_mqtt(random: &mut ScenarioRng, scenario: &mut Scenario) {
    if scenario.node.history.limit.is_some() || !has_broker(scenario) {
        return;
    }
    scenario.devices = (0..random.usize(2..=3)).map(|_| draw_device(random)).collect();
    scenario.devices.push(MqttClientSpec { count: 2, once: true, ..MqttClientSpec::default() });
    for device in &mut scenario.devices {
        device.version = random.pick(&[MqttVersion::V3, MqttVersion::V5, MqttVersion::V5]);
    }
}

fn draw_device(random: &mut ScenarioRng) -> MqttClientSpec {
    MqttClientSpec {
        qos: random.pick(&[1, 2, 2, 2]),
        rate: random.pick(&[10.0, 60.0]),
        receive_maximum: random.pick(&[2, 20, 1000]),
        roams: random.maybe(2, &[150, 600].map(Span::millis)),
        ..MqttClientSpec::default()
    }
}

/// Adds one or two identical HTTP clients. Does nothing under a QoS rule, or if no broker could serve them.
pub fn add_http(random: &mut ScenarioRng, scenario: &mut Scenario) {
    if scenario.qos_rule.is_some() || !has_broker(scenario) {
        return;
    }
    scenario.http_clients.push(HttpClient {
        count: random.usize(1..=2),
        rate: random.pick(&[10.0, 40.0]),
        topics: random.some(&TOPICS.map(String::from), 2),
        patterns: random.some(&PATTERNS.map(String::from), 2),
        retain: random.one_in(3),
    });
}
