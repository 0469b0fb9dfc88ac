//! The topics, and the attribute, to which Tidings itself gives a meaning.

/// No client may publish under this prefix. Only a gateway does.
pub(super) const BROKER_TOPIC_PREFIX: &str = "$tidings/";
/// The topic on which an MQTT client gets its own events. Anyone may subscribe to it.
pub const EVENTS_TOPIC: &str = "$tidings/events";
/// A shared group's dead letters are published under this prefix.
pub const DEAD_LETTER_PREFIX: &str = "$dead/";
/// The inputs that come too late for a stage's windows are published under this prefix.
pub const LATE_PREFIX: &str = "$late/";
/// Dead letters that an operator gives back to their group are stored under this prefix.
pub const REDRIVE_PREFIX: &str = "$tidings/redrive/";
/// The keys that stages' steps store are under this prefix.
pub const STATE_PREFIX: &str = "$tidings/state/";
/// The attribute of a dead letter or a late input that holds the topic on which the sample was first published.
pub const ORIGINAL_TOPIC_ATTRIBUTE: &str = "tidings-topic";

/// The entries of key-value buckets are under this prefix. Only keyed writes may publish there.
pub const BUCKET_PREFIX: &str = "$kv/";
/// The topics of pending schedules begin with this.
pub const SCHEDULE_PREFIX: &str = "$tidings/schedules/";
