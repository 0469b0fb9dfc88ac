//! Checks a client's CONNECT and its will, and prepares the CONNACK. The connection keeps the result
//! until its MQTT session is open.

use std::num::NonZeroU16;
use std::time::Duration;

use rmqtt_codec::types::Publish;
use rmqtt_codec::v5::{Connect, ConnectAck, LastWill, PublishProperties};
use tidings_protocol::access::{Grant, Secret};
use tidings_protocol::topic::check_topic;
use tidings_protocol::wire::Will;
use tidings_protocol::{Priority, Record, encode_attributes};

use super::keyed::parse_keyed_options;
use super::message::SampleOptions;
use super::packet::{
    MqttError, ReasonCode, TOPIC_ALIAS_MAXIMUM, Version, check_strings, max_packet_bytes, require,
};
use crate::context::EndpointContext;

const MAX_CLIENT_ID_BYTES: usize = 1024;

/// A will as the session's home lane stores it, and the topic and priority at which it would be published.
type CheckedWill = (Box<Will>, Box<WillTarget>);

/// The topic and priority of a will, which its user must still be allowed when the connection ends.
#[derive(Debug)]
pub struct WillTarget {
    topic: Box<str>,
    priority: Priority,
}

impl WillTarget {
    pub fn is_allowed(&self, grant: &Grant) -> bool {
        grant.check_publish(&self.topic, self.priority).is_ok()
    }
}

/// A valid CONNECT, with the gateway's limits applied to what it asks for.
#[derive(Debug)]
pub struct ConnectRequest {
    /// The client's own id, or the one that the gateway assigned.
    pub client_id: String,
    pub clean_start: bool,
    pub session_expiry: Duration,
    /// The will, which can be checked only once the user is known.
    will: Option<LastWill>,
    /// The password or token, until it is given to the node.
    pub secret: Option<Secret>,
    wants_response_info: bool,
    pub keep_alive: Duration,
    /// How many QoS 1 and 2 messages the client takes at once.
    pub receive_maximum: u16,
    /// The CONNACK to send once the MQTT session is open.
    pub connack: ConnectAck,
}

impl ConnectRequest {
    /// Makes the checks that do not depend on who the user is.
    pub fn new(
        connect: Connect,
        version: Version,
        cx: &mut EndpointContext<'_>,
    ) -> Result<Self, MqttError> {
        let Connect { client_id, auth_method, user_properties, .. } = &connect;
        let texts = user_properties.iter().flat_map(|(name, value)| [name, value]);
        check_strings(texts.chain([client_id]).chain(&connect.username).chain(auth_method))?;
        require(
            auth_method.is_none(),
            ReasonCode::BadAuthenticationMethod,
            "there is no enhanced authentication",
        )?;
        require(
            connect.auth_data.is_none(),
            ReasonCode::ProtocolError,
            "there is authentication data with no method",
        )?;
        let secret = parse_secret(&connect)?;
        require(
            client_id.len() <= MAX_CLIENT_ID_BYTES,
            ReasonCode::ClientIdentifierNotValid,
            "a client id is 1,024 bytes at most",
        )?;
        if let Some((name, _)) =
            user_properties.iter().find(|(name, _)| name.starts_with("tidings-"))
        {
            return Err(ReasonCode::ImplementationSpecificError
                .because(format!("{name} is no property of a CONNECT")));
        }

        let config = cx.shared.config.mqtt;
        let random = &mut cx.shared.random;
        let assigned_id =
            client_id.is_empty().then(|| format!("auto{:019x}", random.u128(..1 << 76)));
        let requested_keep_alive = Duration::from_secs(connect.keep_alive.into());
        let server_keep_alive = config.keep_alive.filter(|&max| {
            version == Version::V5 && (requested_keep_alive.is_zero() || requested_keep_alive > max)
        });
        let requested_expiry = Duration::from_secs(connect.session_expiry_interval_secs.into());
        let session_expiry = requested_expiry.min(cx.shared.max_session_expiry);
        let connack = ConnectAck {
            session_expiry_interval_secs: (session_expiry < requested_expiry)
                .then_some(session_expiry.as_secs() as u32),
            receive_max: NonZeroU16::new(config.receive_maximum).expect("the setting was checked"),
            max_packet_size: Some(max_packet_bytes(cx.limits()) as u32),
            assigned_client_id: assigned_id.clone().map(Into::into),
            topic_alias_max: TOPIC_ALIAS_MAXIMUM,
            server_keepalive_sec: server_keep_alive.map(|span| span.as_secs() as u16),
            ..ConnectAck::default()
        };
        Ok(Self {
            client_id: assigned_id.unwrap_or_else(|| client_id.to_string()),
            clean_start: connect.clean_start,
            session_expiry,
            keep_alive: server_keep_alive.unwrap_or(requested_keep_alive),
            receive_maximum: connect.receive_max.map_or(u16::MAX, NonZeroU16::get),
            will: connect.last_will,
            secret,
            wants_response_info: connect.request_response_info,
            connack,
        })
    }

    /// Puts a random reply topic of the user's in the CONNACK, if the client asked for Response Information.
    pub fn assign_response_topic(&mut self, cx: &mut EndpointContext<'_>) {
        if self.wants_response_info {
            let topic = cx.grant.reply_topic(cx.shared.random.u128(..));
            self.connack.response_info = Some(topic.into());
        }
    }

    /// Checks and encodes the will, if there is one. Call it once the user is known.
    pub fn take_will(
        &mut self,
        cx: &EndpointContext<'_>,
    ) -> Result<Option<CheckedWill>, MqttError> {
        self.will.take().map(|will| check_will(will, cx)).transpose()
    }
}

/// The password or token in a CONNECT. `None` if it has neither.
fn parse_secret(connect: &Connect) -> Result<Option<Secret>, MqttError> {
    let Some(password) = &connect.password else { return Ok(None) };
    let password = str::from_utf8(password)
        .map_err(|_| ReasonCode::NotAuthorized.because("a password is UTF-8 text"))?;
    let user = connect.username.as_deref().unwrap_or_default();
    Ok(Secret::from_login(user.to_owned(), password.to_owned()))
}

/// Checks and encodes a will as if it were published now, since the client will have gone, and cannot be
/// told of an error, when the will is really published.
fn check_will(will: LastWill, cx: &EndpointContext<'_>) -> Result<CheckedWill, MqttError> {
    let delay = Duration::from_secs(will.will_delay_interval_sec.unwrap_or(0).into());
    let publish = will_as_publish(will);
    let limits = cx.limits();
    let topic = &*publish.topic;
    check_strings([&publish.topic])?;
    check_topic(topic, limits)
        .map_err(|error| MqttError::from_topic_error(ReasonCode::TopicNameInvalid, topic, error))?;
    limits.check_payload(publish.payload.len())?;
    let options = SampleOptions::parse(&publish, limits)??;
    require(
        parse_keyed_options(topic, &publish)?.1.is_empty(),
        ReasonCode::ImplementationSpecificError,
        "a will cannot have tidings-id, tidings-if-last or a topic under $delayed/; to delay it, set its Will Delay Interval",
    )?;
    let mut draft = options.draft(topic, &publish);
    cx.apply_rules_and_authorize(&mut draft, |_| {})
        .map_err(|error| MqttError::from_client_error(ReasonCode::TopicNameInvalid, error))?;
    let record = Record {
        topic,
        attributes: &encode_attributes(draft.attributes, limits)?,
        expires_after_us: draft.lifespan.map(|lifespan| lifespan.as_micros() as u64),
        retention: draft.retention,
        payload: draft.payload,
    };
    let mut sample = Vec::new();
    record.append_to(&mut sample);
    let target = WillTarget { topic: topic.into(), priority: draft.flow.priority };
    Ok((Box::new(Will { delay, flow: draft.flow, sample: sample.into() }), Box::new(target)))
}

/// The PUBLISH that a will stands for.
fn will_as_publish(will: LastWill) -> Publish {
    let LastWill {
        qos,
        retain,
        topic,
        message,
        correlation_data,
        message_expiry_interval,
        content_type,
        user_properties,
        response_topic,
        ..
    } = will;
    let is_utf8_payload = will.is_utf8_payload.unwrap_or(false);
    let properties = PublishProperties {
        correlation_data,
        message_expiry_interval,
        content_type,
        user_properties,
        is_utf8_payload,
        response_topic,
        ..Default::default()
    };
    Publish {
        dup: false,
        retain,
        qos,
        topic,
        packet_id: None,
        payload: message,
        properties: Some(properties),
    }
}
