//! `node.toml` as format 1 wrote it. Its checksum covers the values in postcard, so none of these types
//! may change.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tidings_auth::Credential;
use tidings_protocol::access::ListenerKind;
use tidings_protocol::format::encode;
use tidings_protocol::format1::ClusterMap;
use tidings_protocol::{AuthorityKeys, ClusterIdentity, NodeId};

use super::listener_config::{KeyFiles, ListenerConfig};

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Format1Identity {
    format: u8,
    checksum: u32,
    pub id: NodeId,
    pub listen: SocketAddr,
    pub advertise: Option<SocketAddr>,
    pub config_file: Option<PathBuf>,
    #[serde(rename = "doors")]
    pub listeners: Listeners,
    pub founding: ClusterIdentity,
    pub authority: AuthorityKeys,
    administrator: Credential,
    pub map: ClusterMap,
}

impl Format1Identity {
    pub fn matches_checksum(&self) -> bool {
        self.checksum == crc32fast::hash(&encode(&Self { checksum: 0, ..self.clone() }))
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Listeners {
    addresses: BTreeMap<ListenerKind, SocketAddr>,
    hosts: Vec<String>,
    origins: Vec<String>,
    key_files: Files,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Files {
    served: Option<(PathBuf, PathBuf)>,
    client_authority: Option<PathBuf>,
    tokens: Option<(PathBuf, String, String)>,
}

impl Listeners {
    pub fn migrate(self) -> ListenerConfig {
        let Self { addresses, hosts, origins, key_files } = self;
        let Files { served, client_authority, tokens } = key_files;
        ListenerConfig {
            addresses: addresses
                .into_iter()
                .map(|(kind, address)| (kind, address.into()))
                .collect(),
            hosts,
            origins,
            key_files: KeyFiles { served, client_authority, tokens, ..KeyFiles::default() },
            proxies: Vec::new(),
        }
    }
}
