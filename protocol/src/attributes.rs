//! Named values that travel beside a payload.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{LimitError, Limits};

/// The value of an attribute.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Value {
    /// True or false.
    Boolean(bool),
    /// A whole number.
    Integer(i64),
    /// A floating-point number.
    Float(f64),
    /// Any text.
    Text(String),
}

macro_rules! value_from {
    ($($source:ty => $variant:ident),+) => {
        $(impl From<$source> for Value {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        })+
    };
}

value_from!(bool => Boolean, i32 => Integer, u32 => Integer, i64 => Integer, f64 => Float,
    &str => Text, String => Text);

/// A sample's attributes, by name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Attributes(BTreeMap<String, Value>);

impl Attributes {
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

    /// The form kept in a record, which is empty when there are none.
    #[doc(hidden)]
    pub fn encode(&self, limits: &Limits) -> Result<Vec<u8>, LimitError> {
        if self.0.is_empty() {
            return Ok(Vec::new());
        }
        limits.check_attributes(self.0.len())?;
        let encoded = crate::format::encode(self);
        limits.check_attribute_bytes(encoded.len())?;
        Ok(encoded)
    }

    /// The reverse of `encode`. `None` if the bytes are malformed.
    #[doc(hidden)]
    pub fn decode(encoded: &[u8]) -> Option<Self> {
        if encoded.is_empty() {
            return Some(Self::default());
        }
        postcard::from_bytes(encoded).ok()
    }
}
