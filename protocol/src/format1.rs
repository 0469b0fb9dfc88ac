//! The types that format 1 stored, where today's differ. They exist only to be read and converted.
//!
//! Format 1 is postcard, which names no fields. So none of these types may change, and a type that they
//! contain must be copied here before it gains a field.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::access::Format1Users;
use crate::topic::Pattern;
use crate::{
    Authorities, Channel, CurrentAuthority, FIRST_FEATURE_LEVEL, FeatureLevels, MemberState,
    NodeId, Placement, Policy, Roles, Timestamp,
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
            policies,
            purges,
            channels,
            users: crate::access::Users::from(users).into(),
            #[cfg(feature = "next-feature-level")]
            rehearsals: 0,
        }
    }
}
