//! Named values that travel beside a payload.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use tidings_filter::Value;

use crate::{LimitError, Limits};

const CORRELATION: &str = "$correlation";
/// Used instead of [`CORRELATION`] for correlation data that is not UTF-8.
const CORRELATION_BASE64: &str = "$correlation-base64";

/// A sample's attributes, by name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Attributes(BTreeMap<String, Value>);

impl Attributes {
    /// The attribute that holds the payload's media type, which is MQTT's content type.
    pub const CONTENT_TYPE: &str = "$content-type";
    /// The attribute that holds the topic for a reply, which is MQTT's response topic.
    pub const REPLY_TO: &str = "$reply-to";

    /// The attribute that tells a key's empty value from its deletion, which has an empty payload too.
    pub(crate) const EMPTY_VALUE: &str = "tidings-empty";

    /// The value of one attribute, if the attribute exists and is text.
    pub fn text(&self, name: &str) -> Option<&str> {
        if let Value::Text(text) = self.get(name)? { Some(text) } else { None }
    }

    /// The bytes that tie a reply to its request, which are MQTT's correlation data.
    pub fn correlation(&self) -> Option<Vec<u8>> {
        self.text(CORRELATION)
            .map(Vec::from)
            .or_else(|| STANDARD.decode(self.text(CORRELATION_BASE64)?).ok())
    }

    /// Sets what [`correlation`](Self::correlation) gives. Attributes cannot hold raw bytes, so data that
    /// is not UTF-8 is stored in base64.
    pub fn set_correlation(&mut self, data: &[u8]) {
        self.0.remove(CORRELATION);
        self.0.remove(CORRELATION_BASE64);
        match str::from_utf8(data) {
            Ok(text) => self.insert(CORRELATION, text),
            Err(_) => self.insert(CORRELATION_BASE64, STANDARD.encode(data)),
        };
    }

    /// Sets an attribute, and returns the value that it replaces.
    pub fn insert(&mut self, name: impl Into<String>, value: impl Into<Value>) -> Option<Value> {
        self.0.insert(name.into(), value.into())
    }

    /// The value of one attribute. Names are case-sensitive.
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.0.get(name)
    }

    /// Every attribute, in the order of their names.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value))
    }
}

/// The reverse of `encode_attributes`. `None` if the bytes are malformed.
pub fn decode_attributes(encoded: &[u8]) -> Option<Attributes> {
    if encoded.is_empty() {
        return Some(Attributes::default());
    }
    postcard::from_bytes(encoded).ok()
}

/// Encodes the attributes as a record holds them. No attributes give no bytes.
pub fn encode_attributes(attributes: &Attributes, limits: &Limits) -> Result<Vec<u8>, LimitError> {
    if attributes.0.is_empty() {
        return Ok(Vec::new());
    }
    limits.check_attributes(attributes.0.len())?;
    let encoded = crate::format::encode(attributes);
    limits.check_attribute_bytes(encoded.len())?;
    Ok(encoded)
}
