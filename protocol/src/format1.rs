//! The types that format 1 stored, where today's differ. They exist only to be read and converted.
//!
//! Format 1 is postcard, which names no fields. So none of these types may change, and a type that they
//! contain must be copied here before it gains a field.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::access::{Format1Users, UserChange};
use crate::topic::Pattern;
use crate::{
    Authorities, Channel, CurrentAuthority, FIRST_FEATURE_LEVEL, FeatureLevels, MemberState,
    NodeId, Placement, QosRule, Roles, Timestamp,
};

/// Format 1's [`ClusterMap`](crate::ClusterMap), in the coordinator's log and in `node.toml`.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct ClusterMap {
    version: u64,
    last_id: NodeId,
    placement: Placement,
    members: Vec<Member>,
}

impl From<ClusterMap> for crate::ClusterMap {
    fn from(old: ClusterMap) -> Self {
        Self {
            version: old.version,
            feature_level: FIRST_FEATURE_LEVEL,
            last_id: old.last_id,
            placement: old.placement,
            members: old.members.into_iter().map(Into::into).collect(),
            authorities: Authorities::only(CurrentAuthority::Format1),
        }
    }
}

/// Format 1's [`Member`](crate::Member).
#[derive(Clone, Serialize, Deserialize)]
pub struct Member {
    id: NodeId,
    name: String,
    address: SocketAddr,
    mqtt: Option<SocketAddr>,
    zone: Option<String>,
    roles: Roles,
    state: MemberState,
    build: Option<Build>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Build {
    release: String,
    formats: BTreeMap<String, u8>,
}

impl From<Member> for crate::Member {
    fn from(old: Member) -> Self {
        let feature_levels = FeatureLevels { oldest: 1, newest: 1 };
        Self {
            mqtt: old.mqtt.map(Into::into),
            zone: old.zone,
            roles: old.roles,
            state: old.state,
            build: old.build.map(|Build { release, formats }| crate::Build {
                release,
                formats,
                feature_levels,
            }),
            ..Self::new(old.id, old.name, old.address.into())
        }
    }
}

/// Format 1's [`Policy`](crate::Policy).
#[derive(Deserialize)]
pub struct Policy {
    pattern: String,
    keep: Option<Duration>,
    max_bytes: Option<u64>,
    last: Option<u32>,
    all: bool,
    until_acked: bool,
}

impl From<Policy> for crate::Policy {
    fn from(Policy { pattern, keep, max_bytes, last, all, until_acked }: Policy) -> Self {
        Self { pattern, keep, max_bytes, last, all, until_acked, dedup: None }
    }
}

/// Format 1's [`Setting`](crate::Setting), in the coordinator's log. Its variants are described there.
#[derive(Deserialize)]
#[allow(missing_docs)]
pub enum Setting {
    Rule(QosRule),
    Policy(Policy),
    Channel(Channel),
    DeleteChannel(String),
    Purge(String, Timestamp),
    User(String, UserChange),
    PurgesCompleted(Vec<(Pattern, Timestamp)>),
}

impl From<Setting> for crate::Setting {
    fn from(old: Setting) -> Self {
        match old {
            Setting::Rule(rule) => Self::Rule(rule),
            Setting::Policy(policy) => Self::Policy(policy.into()),
            Setting::Channel(channel) => Self::Channel(channel),
            Setting::DeleteChannel(name) => Self::DeleteChannel(name),
            Setting::Purge(pattern, through) => Self::Purge(pattern, through),
            Setting::User(name, change) => Self::User(name, change),
            Setting::PurgesCompleted(purges) => Self::PurgesCompleted(purges),
        }
    }
}

/// Format 1's [`Settings`](crate::Settings), in the coordinator's checkpoint and in backups.
#[derive(Deserialize)]
pub struct Settings {
    policies: Vec<(Pattern, Policy)>,
    purges: BTreeMap<Pattern, Timestamp>,
    channels: BTreeMap<String, Channel>,
    users: Format1Users,
}

impl From<Settings> for crate::Settings {
    fn from(Settings { policies, purges, channels, users }: Settings) -> Self {
        Self {
            policies: policies
                .into_iter()
                .map(|(pattern, policy)| (pattern, policy.into()))
                .collect(),
            dedup_windows: Vec::new(),
            purges,
            channels,
            users: crate::access::Users::from(users).into(),
            #[cfg(feature = "next-feature-level")]
            rehearsals: 0,
        }
    }
}
