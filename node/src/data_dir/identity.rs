//! The content of `node.toml`: who a node is, its key, and the last cluster map that it knew.
//!
//! The names of the fields are part of the file's format. A key that this release does not know is ignored,
//! so that a node can go back from a later release. A checksum covers every key.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidings_auth::{CertificateIssuer, Credential, NodeKey, Root, UserKey};
use tidings_coordinator::founding_map;
use tidings_protocol::access::ADMINISTRATOR;
use tidings_protocol::{
    Address, Authorities, AuthorityKeys, ClusterId, ClusterIdentity, ClusterMap, CurrentAuthority,
    FeatureLevels, Member, NodeId, Timestamp,
};
use tidings_transport::Clock;

use super::error::Error;
use super::format1::Format1Identity;
use super::listener_config::ListenerConfig;
use crate::base::DIRECTORY_FORMAT;

pub const IDENTITY_FILE: &str = "node.toml";
/// How long the credential in a node's `context.toml` lasts. A running node renews it long before.
const ADMINISTRATOR_LIFETIME: Duration = Duration::from_secs(365 * 24 * 3600);
const DAMAGED: &str = "it is damaged, or has been edited; put back a copy";

/// Who a node is, and the last that it knew of the others.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Identity {
    /// The format that the identity was read from.
    format: u8,
    /// The node's id in `map`, which it keeps for life.
    pub id: NodeId,
    /// The key by which the other nodes know this one.
    pub key: NodeKey,
    /// The address that the node listened on when it last started.
    pub listen: Address,
    /// The address that the node gave to others when it last started, if that was not `listen`.
    pub advertise: Option<Address>,
    /// The address that the node gave to clients when it last started, if that was another.
    pub advertise_client: Option<Address>,
    /// The configuration file that the node last started with.
    pub config_file: Option<PathBuf>,
    /// The MQTT and HTTP listeners that the node last started with.
    pub listeners: ListenerConfig,
    /// What was fixed when the cluster was founded or restored: its id, lanes and epochs.
    #[serde(rename = "founding")]
    pub cluster_identity: ClusterIdentity,
    /// The root and its key, in a cluster from format 1 whose authority has yet to be rotated. The first
    /// write of the file after that rotation leaves them out.
    pub format_1_authority: Option<AuthorityKeys>,
    /// The newest cluster map that the node has saved.
    pub map: ClusterMap,
}

/// Where a new cluster's certificate authority comes from.
#[expect(clippy::large_enum_variant, reason = "one is made, once")]
pub enum Founding {
    /// A root is made for the cluster.
    NewRoot,
    /// The operator's root certifies the cluster's issuing key.
    Under(Root),
    /// The cluster has none, since the operator gives each node its certificate.
    External,
}

impl Founding {
    /// The authority of the cluster with this id, and its root if that is new.
    pub(crate) fn authority(self, cluster: ClusterId) -> (CurrentAuthority, Option<Root>) {
        let now = Clock::start().now().wall;
        let under = |root: &Root| CurrentAuthority::Issuing(root.certify_issuing_key(cluster, now));
        match self {
            Self::NewRoot => {
                let root = Root::generate(cluster, now);
                (under(&root), Some(root))
            }
            Self::Under(root) => (under(&root), None),
            Self::External => (CurrentAuthority::External, None),
        }
    }
}

impl Identity {
    /// Founds a cluster of members that are numbered from 1. Returns the identity of each, and the root if
    /// a new one was made, which no node is to keep.
    pub fn found_cluster(
        members: Vec<Member>,
        lanes: u8,
        founding: Founding,
    ) -> (Vec<Self>, Option<Root>) {
        let cluster = ClusterId(tidings_auth::random() as u32);
        let cluster_identity =
            ClusterIdentity { cluster, lanes, founders: members.len() as u32, epochs: Vec::new() };
        let (authority, root) = founding.authority(cluster);
        (Self::of_founders(cluster_identity, members, authority), root)
    }

    /// The identities of the first members of a new or rebuilt cluster, each with a new key.
    pub(crate) fn of_founders(
        cluster_identity: ClusterIdentity,
        mut members: Vec<Member>,
        authority: CurrentAuthority,
    ) -> Vec<Self> {
        let keys = Vec::from_iter(members.iter().map(|_| NodeKey::generate()));
        for (member, key) in members.iter_mut().zip(&keys) {
            member.key = Some(key.public());
        }
        let map = ClusterMap { authorities: Authorities::only(authority), ..founding_map(members) };
        let identity_of = |(member, key): (&Member, NodeKey)| {
            Self::new(
                (member.id, key),
                member.address.clone(),
                cluster_identity.clone(),
                map.clone(),
            )
        };
        map.members.iter().zip(keys).map(identity_of).collect()
    }

    /// The identity of a new node, with no listeners.
    pub(crate) fn new(
        (id, key): (NodeId, NodeKey),
        listen: Address,
        cluster_identity: ClusterIdentity,
        map: ClusterMap,
    ) -> Self {
        Self {
            format: DIRECTORY_FORMAT,
            id,
            key,
            listen,
            advertise: None,
            advertise_client: None,
            config_file: None,
            listeners: ListenerConfig::default(),
            cluster_identity,
            format_1_authority: None,
            map,
        }
    }

    /// Reads the identity from a data directory, which may be in use. Returns `None` if there is no
    /// node there yet. A node of format 1 gets a new key, which counts once the identity has been written.
    pub fn read(directory: &Path) -> Result<Option<Self>, Error> {
        let path = directory.join(IDENTITY_FILE);
        if !path.try_exists().map_err(Error::at(&path))? {
            return Ok(None);
        }
        let text = tidings_auth::read_text(&path).map_err(Error::at(&path))?;
        Self::parse(&text).map(Some).map_err(Error::at(path))
    }

    fn parse(text: &str) -> Result<Self, String> {
        // Only the message is shown, since the line that a TOML error quotes may be part of a key.
        let without_quote = |error: toml::de::Error| error.message().to_owned();
        let mut table: toml::Table = text.parse().map_err(without_quote)?;
        if format_of(&table)? == 1 {
            let old: Format1Identity = table.try_into().map_err(without_quote)?;
            return if old.matches_checksum() {
                Ok(Self::migrate(old))
            } else {
                Err(DAMAGED.into())
            };
        }
        let saved_checksum = table.remove("checksum");
        if saved_checksum != Some(checksum_of(&table)) {
            return Err(DAMAGED.into());
        }
        // The level is checked first, since a later one may have values that this release cannot read.
        let level = table.get("map").and_then(|map| map.get("feature-level")?.as_integer());
        FeatureLevels::OWN.check(level.and_then(|level| level.try_into().ok()).ok_or(DAMAGED)?)?;
        table.try_into().map_err(without_quote)
    }

    fn migrate(old: Format1Identity) -> Self {
        Self {
            format: 1,
            advertise: old.advertise.map(Address::from),
            config_file: old.config_file,
            listeners: old.listeners.migrate(),
            format_1_authority: Some(old.authority),
            ..Self::new(
                (old.id, NodeKey::generate()),
                old.listen.into(),
                old.founding,
                old.map.into(),
            )
        }
    }

    /// The text of the file, in the present format and with its checksum.
    pub(super) fn to_toml(&self) -> String {
        let mut saved = Self { format: DIRECTORY_FORMAT, ..self.clone() };
        if saved.map.authorities.current != CurrentAuthority::Format1 {
            saved.format_1_authority = None;
        }
        let mut table = toml::Table::try_from(saved).expect("an identity is a TOML table");
        table.insert("checksum".into(), checksum_of(&table));
        table.to_string()
    }

    /// Whether the identity was read from a file of an earlier format.
    pub(crate) fn is_of_earlier_format(&self) -> bool {
        self.format < DIRECTORY_FORMAT
    }

    /// The node's own entry in its map. `None` once the node has been removed from the cluster.
    pub fn member(&self) -> Option<&Member> {
        self.map.member(self.id)
    }

    /// A new credential of the built-in administrator, for the `context.toml` of a node that is not running.
    pub fn administrator_credential(&self) -> Result<Credential, Error> {
        let path = self.listeners.key_files.node.as_ref().map(|files| &files.authority);
        let external =
            path.map(|path| tidings_auth::read_text(path).map_err(Error::at(path))).transpose()?;
        self.issue_to_administrator(
            &self.map.authorities,
            external.as_deref(),
            Clock::start().now().wall,
        )
    }

    /// A new credential of the built-in administrator. It works while this node is a member, unless it is
    /// revoked. `external` has the roots from `--node-authority`.
    pub(crate) fn issue_to_administrator(
        &self,
        authorities: &Authorities,
        external: Option<&str>,
        now: Timestamp,
    ) -> Result<Credential, Error> {
        let format_1 = self.format_1_authority.as_ref();
        let UserKey { public_der, private_pem } = UserKey::generate();
        let serial = self.member().map_or(0, Member::next_administrator);
        let certificate = CertificateIssuer::for_clients(authorities, format_1, &self.key)?
            .certify(
                (self.cluster_identity.cluster, &self.key),
                (ADMINISTRATOR, serial),
                &public_der,
                now + ADMINISTRATOR_LIFETIME,
            )?;
        Ok(Credential {
            authority: authorities.roots(format_1, external),
            certificate,
            key: private_pem,
        })
    }
}

/// A checksum of the values rather than the text, so that line ends and spacing do not matter.
fn checksum_of(table: &toml::Table) -> toml::Value {
    crc32fast::hash(&tidings_protocol::format::encode(table)).into()
}

/// The file's `format` value, which is checked before the rest.
fn format_of(table: &toml::Table) -> Result<i64, String> {
    let format = table.get("format").ok_or(DAMAGED)?;
    match format.as_integer() {
        None => Err("its format must be a number without quotes".into()),
        Some(number) if (1..=DIRECTORY_FORMAT.into()).contains(&number) => Ok(number),
        Some(_) => Err(format!(
            "it has format {format}, and this release knows only 1 to {DIRECTORY_FORMAT}"
        )),
    }
}
