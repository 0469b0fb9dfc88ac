//! A broker's limits on the size and number of what clients send, as set under `limits.` in its
//! configuration.

use bytesize::ByteSize;
use serde::{Deserialize, Deserializer, Serialize};
use tidings_filter::FilterLimits;

/// Input that is past a limit.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{what} is {found}, over the limit of {limit} (setting limits.{})", setting.replace('_', "-"))]
pub struct LimitError {
    what: &'static str,
    setting: &'static str,
    found: usize,
    limit: usize,
}

/// Reads a number, or in a configuration file also a size such as `"8MiB"`.
fn size<'de, D: Deserializer<'de>>(from: D) -> Result<usize, D::Error> {
    ByteSize::deserialize(from).map(|size| size.0.try_into().unwrap_or(usize::MAX))
}

/// Defines [`Limits`]. Each line gives a field, its check method, the words for errors, its default
/// and its ceiling.
macro_rules! limits {
    ($($name:ident, $check:ident: $what:literal = $default:expr, up to $ceiling:expr;)+) => {
        /// A broker's limits. Its clients get a copy, and so can refuse bad input before sending it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
        pub struct Limits {
            $(#[doc = concat!("The most that ", $what, " may be.")]
            #[serde(deserialize_with = "size")]
            pub $name: usize,)+
        }

        /// For `#[serde(with)]`: reads a broker's limits, of which a later release may have more. [`Limits`]
        /// itself refuses a key that it does not know, since in a config file that is a mistake.
        pub mod any_limits {
            use std::collections::BTreeMap;

            use serde::{Deserialize, Deserializer, Serialize, Serializer};

            /// Writes the limits by name.
            pub fn serialize<S: Serializer>(limits: &super::Limits, to: S) -> Result<S::Ok, S::Error> {
                limits.serialize(to)
            }

            /// Reads the limits that this release knows. One that is missing has its default.
            pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<super::Limits, D::Error> {
                let given = BTreeMap::<String, usize>::deserialize(from)?;
                let mut limits = super::Limits::default();
                $(if let Some(&limit) = given.get(&stringify!($name).replace('_', "-")) {
                    limits.$name = limit;
                })+
                Ok(limits)
            }
        }

impl Default for Limits {
            fn default() -> Self {
                Self { $($name: $default),+ }
            }
        }

        impl Limits {
            /// The highest that each setting may go.
            pub const CEILING: Self = Self { $($name: $ceiling),+ };

            /// Refuses a setting of zero or one above its ceiling.
            pub fn validate(&self) -> Result<(), String> {
                $(if !(1..=Self::CEILING.$name).contains(&self.$name) {
                    let setting = stringify!($name).replace('_', "-");
                    return Err(format!("limits.{setting} must be from 1 to {}", Self::CEILING.$name));
                })+
                Ok(())
            }

            $(#[doc = concat!("Checks ", $what, ".")]
            #[inline]
            pub fn $check(&self, found: usize) -> Result<(), LimitError> {
                if found <= self.$name {
                    return Ok(());
                }
                Err(LimitError { what: $what, setting: stringify!($name), found, limit: self.$name })
            })+
        }
    };
}

limits! {
    payload_bytes, check_payload: "the payload's size in bytes" = 8 << 20, up to 32 << 20;
    topic_bytes, check_topic: "the topic's size in bytes" = 4 << 10, up to 64 << 10;
    topic_levels, check_levels: "the number of levels" = 128, up to 1024;
    attributes, check_attributes: "the number of attributes" = 256, up to 64 << 10;
    attribute_bytes, check_attribute_bytes: "the attributes' size in bytes" = 64 << 10, up to 1 << 20;
    filter_bytes, check_filter: "the filter's size in bytes" = 64 << 10, up to 1 << 20;
    filter_depth, check_filter_depth: "the filter's nesting" = 64, up to 128;
    patterns, check_patterns: "the number of patterns" = 1024, up to 64 << 10;
    pattern_bytes, check_pattern_bytes: "the size in bytes of a subscription's patterns" = 1 << 20, up to 16 << 20;
    picks, check_picks: "the number of last or retained samples that a subscription begins with" = 2 << 20, up to 64 << 20;
    names, check_names: "the number of durable subscriptions and groups, or of named publishers, in one lane" = 20_000, up to 1 << 20;
    sessions, check_sessions: "the number of MQTT sessions in one lane" = 20_000, up to 1 << 20;
    keys, check_keys: "the number of keys, or of topics with a conditional write, in one lane" = 2 << 20, up to 16 << 20;
    ids, check_ids: "the number of remembered ids in one lane" = 2 << 20, up to 16 << 20;
    schedules, check_schedules: "the number of pending schedules in one lane" = 1 << 20, up to 16 << 20;
members, check_members: "the number of members of the group" = 1024, up to 64 << 10;
    subscriptions, check_subscriptions: "the number of subscriptions on the connection" = 100_000, up to 10 << 20;
    memory, check_memory: "the memory in bytes that a node holds for clients" = Limits::MEMORY_AUTO, up to Limits::MEMORY_AUTO;
}

impl From<&Limits> for FilterLimits {
    fn from(limits: &Limits) -> Self {
        Self { bytes: limits.filter_bytes, depth: limits.filter_depth }
    }
}

impl Limits {
    /// The default of `memory`. It sets no bound, and a real node replaces it with a bound that
    /// suits its machine.
    pub const MEMORY_AUTO: usize = usize::MAX >> 4;

    /// The largest frame that a sender within these limits can produce.
    pub const fn frame_bytes(&self) -> usize {
        let sample = self.payload_bytes + self.attribute_bytes + self.topic_bytes;
        // A step has a stage's state beside its largest sample.
        sample + self.payload_bytes / 2 + self.filter_bytes + self.pattern_bytes + (1 << 20)
    }
}
