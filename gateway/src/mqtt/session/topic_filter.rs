//! Parses and authorizes what a SUBSCRIBE asks for: its topic filters, with their `$share/` and
//! `$channel/` forms, and its `tidings-` user properties. `subscription_change` calls it.

use std::num::NonZeroU32;

use rmqtt_codec::types::QoS;
use rmqtt_codec::v5::{self, SubscriptionOptions};
use tidings_client_core::Error;
use tidings_protocol::topic::Pattern;
use tidings_protocol::wire::{Refusal, Scope, check_name};
use tidings_protocol::{Order, PublisherId, Settings, Timestamp, Value, bind_channel, spelling};

use super::table::{Source, Subscription};
use crate::context::EndpointContext;
use crate::mqtt::packet::{MqttError, ReasonCode, require};

/// What a SUBSCRIBE's `tidings-` user properties ask for all its topic filters.
#[derive(Debug, Default)]
pub struct SubscribeProperties {
    pub content_filter: Option<String>,
    /// The time from which to replay history.
    pub since: Option<Timestamp>,
    pub order: Option<Order>,
}

impl SubscribeProperties {
    /// Reads the `tidings-` properties, and ignores the others. Relative times count from `now`.
    pub fn parse(user_properties: &v5::UserProperties, now: Timestamp) -> Result<Self, MqttError> {
        let mut properties = Self::default();
        for (name, value) in user_properties.iter().filter(|(name, _)| name.starts_with("tidings-"))
        {
            properties.set(name, value, now).map_err(|problem| {
                ReasonCode::ImplementationSpecificError.because(format!("bad {name}: {problem}"))
            })?;
        }
        Ok(properties)
    }

    /// Parses one property. Fails if its name is unknown, its value is bad, or it has been given before.
    fn set(&mut self, name: &str, value: &str, now: Timestamp) -> Result<(), String> {
        let was_set = match name {
            "tidings-filter" => self.content_filter.replace(value.to_owned()).is_some(),
            "tidings-since" => self.since.replace(spelling::since(value)?.resolve(now)).is_some(),
            "tidings-order" => {
                let order = value.trim().parse::<Order>().map_err(|error| error.to_string())?;
                self.order.replace(order).is_some()
            }
            _ => {
                return Err("there are only tidings-filter, tidings-since and tidings-order".into());
            }
        };
        if was_set { Err("it is given twice".into()) } else { Ok(()) }
    }
}

/// Whether any topic filter of the packet names a channel that `settings` lacks.
pub fn names_unknown_channel(packet: &v5::Subscribe, settings: &Settings) -> bool {
    let filters = packet.topic_filters.iter().filter_map(|(text, _)| split_share_name(text).ok());
    filters
        .filter_map(|(_, filter)| split_channel(filter))
        .any(|(name, _)| !settings.channels.contains_key(name))
}

/// Builds the subscription that one topic filter asks for, and checks that the user may have it. The
/// subscription is not yet tied to any reading.
pub fn parse_subscription(
    topic_filter: &str,
    options: SubscriptionOptions,
    id: Option<NonZeroU32>,
    properties: &SubscribeProperties,
    settings: &Settings,
    cx: &EndpointContext<'_>,
) -> Result<Subscription, MqttError> {
    let (share_name, filter) = split_share_name(topic_filter)?;
    let scope = if let Some((name, values)) = split_channel(filter) {
        require(
            properties.content_filter.is_none(),
            ReasonCode::ImplementationSpecificError,
            "a channel has its own filter",
        )?;
        require(
            !filter.contains(['+', '#']),
            ReasonCode::TopicFilterInvalid,
            "a channel's values hold no wildcard",
        )?;
        resolve_channel(name, values, settings)?
    } else {
        Pattern::parse(filter, cx.limits()).map_err(|error| {
            MqttError::from_topic_error(ReasonCode::TopicFilterInvalid, filter, error)
        })?;
        let patterns = vec![filter.to_owned()];
        Scope { patterns, filter: properties.content_filter.clone(), ..Scope::default() }
    };
    let (qos, source) = match share_name {
        // A group gives a sample to another member when one fails, so it cannot promise QoS 2.
        Some(share_name) => (
            options.qos.min(QoS::AtLeastOnce),
            Source::Shared { group: group_name(share_name, filter), reading_id: 0 },
        ),
        None => (options.qos, Source::Live { after: Vec::new(), backfill_id: 0 }),
    };
    let mut subscription = Subscription {
        topic_filter: topic_filter.into(),
        qos,
        no_local: options.no_local,
        retain_as_published: options.retain_as_published,
        id,
        shows_stamps: properties.since.is_some() || properties.order.is_some(),
        scope,
        source,
        compiled: None,
    };
    subscription
        .compile(cx.limits())
        .map_err(|refusal| ReasonCode::ImplementationSpecificError.because(Error::from(refusal)))?;
    subscription.authorize(&cx.grant).map_err(|refusal| match refusal {
        Refusal::Failed(reason) => ReasonCode::ServerUnavailable.because(reason),
        refusal => Error::from(refusal).into(),
    })?;
    Ok(subscription)
}

/// Splits `$share/NAME/FILTER` into its share name and its filter. Any other filter has no share name.
fn split_share_name(topic_filter: &str) -> Result<(Option<&str>, &str), MqttError> {
    let Some(rest) = topic_filter.strip_prefix("$share/") else { return Ok((None, topic_filter)) };
    match rest.split_once('/') {
        Some((name, filter)) if !name.is_empty() && !name.contains(['+', '#']) => {
            Ok((Some(name), filter))
        }
        _ => Err(ReasonCode::TopicFilterInvalid
            .because("a shared subscription looks like $share/GROUP/PATTERN")),
    }
}

/// Splits `$channel/NAME/VALUE/...` into the channel's name and the values of its parameters.
fn split_channel(filter: &str) -> Option<(&str, impl Iterator<Item = &str>)> {
    let mut levels = filter.strip_prefix("$channel/")?.split('/');
    Some((levels.next()?, levels))
}

/// The scope that a channel stands for, with `values` bound to its parameters in order.
fn resolve_channel<'a>(
    name: &str,
    values: impl Iterator<Item = &'a str>,
    settings: &Settings,
) -> Result<Scope, MqttError> {
    let invalid = ReasonCode::TopicFilterInvalid;
    let Some(channel) = settings.channels.get(name) else {
        return Err(invalid.because(format!("there is no channel {name:?}")));
    };
    let parameters = channel.parameters_in_order();
    let values = Vec::from_iter(values.map(Value::read));
    if parameters.len() != values.len() {
        let form = [&[name.to_owned()], &parameters[..]].concat().join("/:");
        return Err(invalid.because(format!("the channel is named as $channel/{form}")));
    }
    let bindings = parameters.into_iter().zip(values).collect();
    bind_channel(channel, bindings).map_err(|refusal| invalid.because(Error::from(refusal)))
}

/// The name of the consumer group behind a shared subscription. MQTT tells shared subscriptions apart by
/// share name and filter together, so the name holds both, or their hash if that would be no valid name.
fn group_name(share_name: &str, filter: &str) -> String {
    let escape = |text: &str| {
        text.replace('%', "%25")
            .replace('/', "%2F")
            .replace('+', "%2B")
            .replace('#', "%23")
            .replace('@', "%40")
    };
    let name = format!("{}@{}", escape(share_name), escape(filter));
    if check_name("a group", &name).is_ok() {
        name
    } else {
        format!("mqtt@@{}", PublisherId::named(&name))
    }
}
