//! Translates an MQTT message's QoS and properties into a sample's flow and attributes, and back. The
//! MQTT session uses it for each PUBLISH, and the connection for a will.

use std::num::NonZeroU32;
use std::time::Duration;

use bytestring::ByteString;
use rmqtt_codec::types::{Publish, QoS};
use rmqtt_codec::v5::{PublishProperties, UserProperties};
use tidings_client_core::{Delivered, Draft};
use tidings_protocol::topic::check_topic;
use tidings_protocol::{
    Attributes, Flow, Limits, Order, Priority, Record, Reliability, Retention, Timestamp, Value,
    decode_attributes,
};

use super::keyed::{ID_PROPERTY, IF_LAST_PROPERTY, is_keyed_property};
use super::packet::{MqttError, ReasonCode, check_strings, require, sanitize};

/// The user property by which a publisher sets a sample's priority.
const PRIORITY_PROPERTY: &str = "tidings-priority";
/// The user property that shows a subscriber a sample's stamp.
pub const STAMP_PROPERTY: &str = "tidings-stamp";
/// The attribute that holds the Payload Format Indicator.
const UTF8_ATTRIBUTE: &str = "$utf8";
/// The attribute that lists the user properties in JSON, if plain attributes would lose their order,
/// their repeats or their names.
const PROPERTIES_ATTRIBUTE: &str = "$properties";

/// The attributes and flow of the sample that a PUBLISH becomes.
#[derive(Debug)]
pub struct SampleOptions {
    attributes: Attributes,
    flow: Flow,
}

impl SampleOptions {
    /// Reads the attributes and flow from a PUBLISH. The outer error is a breach of the protocol, which
    /// ends the connection. The inner error refuses only this message.
    pub fn parse(publish: &Publish, limits: &Limits) -> Result<Result<Self, MqttError>, MqttError> {
        if let Some(properties) = &publish.properties {
            check_protocol(properties)?;
        }
        Ok(Self::translate(publish, limits))
    }

    /// Maps the properties to attributes, and the MQTT QoS and the priority property to a flow. An error
    /// refuses only this message.
    fn translate(publish: &Publish, limits: &Limits) -> Result<Self, MqttError> {
        let attributes = match &publish.properties {
            Some(properties) => to_attributes(properties, &publish.payload, limits)?,
            None => Attributes::default(),
        };
        let priority = match attributes.text(PRIORITY_PROPERTY) {
            Some(text) => text.trim().parse(),
            None => Ok(Priority::NORMAL),
        };
        let reliability = match publish.qos {
            QoS::AtMostOnce => Reliability::BestEffort,
            QoS::AtLeastOnce => Reliability::AtLeastOnce,
            QoS::ExactlyOnce => Reliability::ExactlyOnce,
        };
        let flow = priority.and_then(|priority| Flow::new(reliability, None, priority));
        let flow = flow.map_err(|error| {
            ReasonCode::ImplementationSpecificError
                .because(format!("bad {PRIORITY_PROPERTY}: {error}"))
        })?;
        Ok(Self { attributes, flow })
    }

    /// The sample to publish. `topic` is the packet's topic, with any alias resolved.
    pub fn draft<'a>(&'a self, topic: &'a str, publish: &'a Publish) -> Draft<'a> {
        let expiry =
            publish.properties.as_ref().and_then(|properties| properties.message_expiry_interval);
        Draft {
            topic,
            attributes: &self.attributes,
            payload: &publish.payload,
            flow: self.flow,
            lifespan: expiry.map(|seconds| Duration::from_secs(seconds.get().into())),
            retention: if publish.retain { Retention::Retained } else { Retention::None },
            sequence: None,
        }
    }
}

/// Checks the rules of the standard on the properties of a client's PUBLISH.
fn check_protocol(properties: &PublishProperties) -> Result<(), MqttError> {
    let strings = properties.user_properties.iter().flat_map(|(name, value)| [name, value]);
    check_strings(strings.chain(&properties.content_type).chain(&properties.response_topic))?;
    require(
        properties.subscription_ids.is_empty(),
        ReasonCode::ProtocolError,
        "a client's PUBLISH has a subscription identifier",
    )?;
    if let Some(topic) = &properties.response_topic {
        check_topic(topic, &Limits::CEILING).map_err(|error| {
            ReasonCode::ProtocolError.because(format!("bad response topic: {error}"))
        })?;
    }
    Ok(())
}

/// Translates a PUBLISH's properties into attributes. An error refuses only this message.
fn to_attributes(
    properties: &PublishProperties,
    payload: &[u8],
    limits: &Limits,
) -> Result<Attributes, MqttError> {
    let user_properties = &properties.user_properties;
    limits.check_attributes(user_properties.len())?;
    require(
        !properties.is_utf8_payload || str::from_utf8(payload).is_ok(),
        ReasonCode::PayloadFormatInvalid,
        "the payload is said to be UTF-8, and is not",
    )?;
    // A stamp is allowed, since a client may pass one on with the rest of a message that it received.
    let is_unknown = |name: &str| {
        name.starts_with("tidings-")
            && name != PRIORITY_PROPERTY
            && name != STAMP_PROPERTY
            && !is_keyed_property(name)
    };
    if let Some((name, _)) = user_properties.iter().find(|(name, _)| is_unknown(name)) {
        let reason = format!(
            "bad {name}: a PUBLISH takes only {PRIORITY_PROPERTY}, {ID_PROPERTY} and {IF_LAST_PROPERTY}"
        );
        return Err(ReasonCode::ImplementationSpecificError.because(reason));
    }
    let mut attributes = Attributes::default();
    if let Some(topic) = &properties.response_topic {
        attributes.insert(Attributes::REPLY_TO, &**topic);
    }
    if properties.is_utf8_payload {
        attributes.insert(UTF8_ATTRIBUTE, true);
    }
    if let Some(content_type) = &properties.content_type {
        attributes.insert(Attributes::CONTENT_TYPE, &**content_type);
    }
    if let Some(data) = &properties.correlation_data {
        attributes.set_correlation(data);
    }
    let mut passed_on = user_properties.clone();
    passed_on.retain(|(name, _)| !is_keyed_property(name));
    add_user_properties(&passed_on, &mut attributes);
    Ok(attributes)
}

/// Makes an attribute of each user property. Of several with one name, filters and native subscribers
/// see the first.
fn add_user_properties(properties: &UserProperties, attributes: &mut Attributes) {
    for (name, value) in properties.iter().rev().filter(|(name, _)| !is_reserved_attribute(name)) {
        attributes.insert(&**name, &**value);
    }
    let is_sorted_and_unique = properties.is_sorted_by(|(name, _), (next, _)| name < next);
    if !is_sorted_and_unique || properties.iter().any(|(name, _)| is_reserved_attribute(name)) {
        let json = serde_json::to_string(properties).expect("user properties are strings");
        attributes.insert(PROPERTIES_ATTRIBUTE, json);
    }
}

/// The MQTT QoS at which a sample was published.
pub fn published_qos(sample: &Delivered, record: &Record<'_>) -> QoS {
    match (sample.offered.reliability, sample.offered.order) {
        (Reliability::BestEffort, _) => QoS::AtMostOnce,
        // This is the stored copy of a retained best-effort sample.
        (Reliability::AtLeastOnce, Order::Publisher)
            if record.retention == Retention::OnlyCurrent =>
        {
            QoS::AtMostOnce
        }
        (Reliability::AtLeastOnce, _) => QoS::AtLeastOnce,
        _ => QoS::ExactlyOnce,
    }
}

/// The properties with which an MQTT 5 client is sent a sample. The Message Expiry Interval is what is
/// left of the sample's lifespan at `time`.
pub fn publish_properties(
    sample: &Delivered,
    record: &Record<'_>,
    shows_stamp: bool,
    time: Timestamp,
) -> PublishProperties {
    let mut properties = PublishProperties::default();
    if record.expires_after_us.is_some() {
        let seconds_left = (record.expiry(sample.origin) - time).as_secs_f64().ceil() as u32;
        properties.message_expiry_interval = NonZeroU32::new(seconds_left.max(1));
    }
    if !record.attributes.is_empty() {
        let attributes = decode_attributes(record.attributes).unwrap_or_default();
        properties.user_properties = to_user_properties(&attributes);
        properties.content_type = attributes.text(Attributes::CONTENT_TYPE).map(to_mqtt_string);
        properties.response_topic = attributes
            .text(Attributes::REPLY_TO)
            .filter(|topic| check_topic(topic, &Limits::CEILING).is_ok())
            .map(to_mqtt_string);
        properties.correlation_data = attributes.correlation().map(Into::into);
        properties.is_utf8_payload = attributes.get(UTF8_ATTRIBUTE) == Some(&Value::Boolean(true))
            && str::from_utf8(record.payload).is_ok();
    }
    if shows_stamp && let Some(stamp) = sample.stamp {
        properties.user_properties.push((STAMP_PROPERTY.into(), stamp.to_string().into()));
    }
    properties
}

/// The user properties that an MQTT publisher listed, followed by the sample's other attributes.
fn to_user_properties(attributes: &Attributes) -> UserProperties {
    let listed: Vec<(String, String)> = attributes
        .text(PROPERTIES_ATTRIBUTE)
        .and_then(|json| serde_json::from_str(json).ok())
        .unwrap_or_default();
    let mut properties = UserProperties::new();
    for (name, value) in &listed {
        properties.push((to_mqtt_string(name), to_mqtt_string(value)));
    }
    for (name, value) in attributes.iter() {
        let is_listed = listed.iter().any(|(listed_name, _)| listed_name == name);
        if !is_listed && !is_reserved_attribute(name) {
            properties.push((to_mqtt_string(name), to_mqtt_string(&value.to_string())));
        }
    }
    properties
}

fn to_mqtt_string(text: &str) -> ByteString {
    sanitize(text).into_owned().into()
}

/// Whether the name belongs to an attribute that carries a standard MQTT property or the list of user
/// properties. Such an attribute is never mapped to or from a user property of its own.
fn is_reserved_attribute(name: &str) -> bool {
    [UTF8_ATTRIBUTE, PROPERTIES_ATTRIBUTE, Attributes::CONTENT_TYPE, Attributes::REPLY_TO]
        .contains(&name)
        || name.starts_with("$correlation")
}
