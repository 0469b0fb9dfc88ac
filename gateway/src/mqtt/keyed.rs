//! Reads what makes a PUBLISH a keyed write: the user properties `tidings-id` and `tidings-if-last`, and
//! a topic of the form `$delayed/SECONDS/TOPIC`.

use std::time::Duration;

use rmqtt_codec::types::Publish;
use tidings_client_core::KeyedOptions;
use tidings_protocol::Stamp;

use super::packet::{MqttError, ReasonCode};

/// The user property that gives a sample an id.
pub const ID_PROPERTY: &str = "tidings-id";
/// The user property that gives a sample a condition: a stamp, or `none`.
pub const IF_LAST_PROPERTY: &str = "tidings-if-last";
const DELAYED_PREFIX: &str = "$delayed/";

/// Whether the user property of this name is an option of a write, and so no attribute of its sample.
pub fn is_keyed_property(name: &str) -> bool {
    name == ID_PROPERTY || name == IF_LAST_PROPERTY
}

/// Returns the topic that the message is for, and its keyed options. `topic` is the packet's topic, with any
/// alias resolved. An error refuses only this message.
pub fn parse_keyed_options<'a>(
    topic: &'a str,
    publish: &Publish,
) -> Result<(&'a str, KeyedOptions), MqttError> {
    let mut options = KeyedOptions::default();
    let properties = publish.properties.iter().flat_map(|properties| &properties.user_properties);
    for (name, value) in properties {
        let bad = |problem: String| {
            ReasonCode::ImplementationSpecificError.because(format!("bad {name}: {problem}"))
        };
        let was_set = match &**name {
            ID_PROPERTY => options.id.replace(value.to_string()).is_some(),
            IF_LAST_PROPERTY => options.if_last.replace(parse_last(value).map_err(bad)?).is_some(),
            _ => false,
        };
        if was_set {
            return Err(bad("it is given twice".into()));
        }
    }
    let Some(rest) = topic.strip_prefix(DELAYED_PREFIX) else { return Ok((topic, options)) };
    let (delay, topic) = split_delay(rest).ok_or_else(|| {
        ReasonCode::TopicNameInvalid.because(
            "a delayed message's topic looks like $delayed/SECONDS/TOPIC, in whole seconds",
        )
    })?;
    options.delay = Some(delay);
    Ok((topic, options))
}

fn parse_last(text: &str) -> Result<Option<Stamp>, String> {
    if text.trim().eq_ignore_ascii_case("none") {
        return Ok(None);
    }
    text.parse().map(Some).map_err(|error| format!("{error}, or is none"))
}

/// Splits `SECONDS/TOPIC`.
fn split_delay(text: &str) -> Option<(Duration, &str)> {
    let (seconds, topic) = text.split_once('/')?;
    let delay = Duration::from_secs(seconds.parse::<u32>().ok()?.into());
    (!topic.is_empty() && !topic.starts_with(DELAYED_PREFIX)).then_some((delay, topic))
}
