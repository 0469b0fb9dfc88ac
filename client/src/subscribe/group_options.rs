//! The options of a `Subscribe` builder that are about a durable subscription or group, and the
//! check that they fit together.

use std::time::Duration;

use tidings_client_core::{Error, GroupIntent, Membership};
use tidings_protocol::wire::{Backoff, GroupKind, Refusal, SharedGroupOptions, check_member_id};
use tidings_protocol::{Order, Reliability, Requested};

/// The group options as the application set them. Each is set by the builder method of its name.
#[derive(Debug, Default)]
pub struct GroupOptions {
    pub durable: Option<String>,
    pub group: Option<String>,
    pub standby: Option<String>,
    pub key: Option<String>,
    pub max_attempts: Option<u32>,
    pub ack_timeout: Option<Duration>,
    pub backoff: Option<Result<Backoff, Refusal>>,
    pub hot: bool,
    pub update: bool,
    pub preference: Option<u8>,
    pub member_id: Option<String>,
}

impl GroupOptions {
    /// The most QoS that a request for `qos` can get. A shared group delivers at least once, and
    /// keeps order only if it has a key.
    pub fn granted_qos(&self, mut qos: Requested) -> Requested {
        if self.group.is_some() {
            qos.reliability = Some(qos.reliability().min(Reliability::AtLeastOnce));
            if self.key.is_none() {
                qos.order = Some(Order::None);
            }
        }
        qos
    }

    /// The membership that the options ask for, or `None` for a plain subscription.
    pub fn into_membership(self, qos: &Requested) -> Result<Option<Membership>, Error> {
        let Self { durable, group, standby, hot, update, preference, member_id, .. } = self;
        let Self { key, max_attempts, ack_timeout, backoff, .. } = self;
        let invalid = |problem: &str| Err(Error::Invalid(problem.into()));
        if group.is_none() && (key.is_some() || max_attempts.is_some() || ack_timeout.is_some()) {
            return invalid("key(), max_attempts() and ack_timeout() are for a shared group");
        }
        if group.is_none() && backoff.is_some() {
            return invalid("backoff() is for a shared group");
        }
        if hot && standby.is_none() {
            return invalid("hot() is for a standby group");
        }
        if standby.is_none() && (preference.is_some() || member_id.is_some()) {
            return invalid("preference() and member_id() are for a standby group");
        }
        if let Some(member_id) = &member_id {
            check_member_id(member_id)?;
        }
        let (name, kind) = match (durable, group, standby) {
            (None, None, None) if update => {
                return invalid("update() is for a durable subscription or group");
            }
            (None, None, None) => return Ok(None),
            (Some(name), None, None) => (name, GroupKind::Durable),
            (None, Some(name), None) => {
                let options = SharedGroupOptions {
                    key,
                    max_attempts: max_attempts.unwrap_or(SharedGroupOptions::DEFAULT_MAX_ATTEMPTS),
                    ack_timeout: ack_timeout.unwrap_or(SharedGroupOptions::DEFAULT_ACK_TIMEOUT),
                    backoff: backoff.transpose()?.unwrap_or_default(),
                    reliability: qos.reliability,
                    strict: qos.strict,
                    freshness: qos.freshness,
                };
                (name, GroupKind::Shared(options))
            }
            (None, None, Some(name)) => (name, GroupKind::Standby),
            _ => return invalid("a subscription takes one of durable(), group() and standby()"),
        };
        Ok(Some(Membership { name, intent: GroupIntent::Join { kind, is_hot: hot, update } }))
    }
}
