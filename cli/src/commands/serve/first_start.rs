//! A node's first start, in an empty directory: it joins a cluster by token, or founds one.

use std::path::PathBuf;
use std::time::SystemTime;

use tidings_auth::{Credential, JoinToken, Root, check_node_certificate};
use tidings_node::runtime::{self, Directory, Identity, ListenerConfig};
use tidings_protocol::wire::Candidate;
use tidings_protocol::{Address, FeatureLevels, Member, NodeId};
use tidings_transport::TlsSettings;

use super::settings::default_listen;
use crate::config::{DEFAULT_LANES, NodeConfig, read_pem};
use crate::failure::{Failure, Outcome};

/// The join token in the `join` or `join-file` setting, or `None` if there is none. Once the node
/// `has_joined`, the file may be gone or empty, and the token may be one of format 1.
pub fn read_token(config: &NodeConfig, has_joined: bool) -> Outcome<Option<JoinToken>> {
    let parse = |text: &str| {
        if has_joined && JoinToken::is_of_format_1(text) {
            return Ok(None);
        }
        text.parse().map(Some).map_err(|problem: String| Failure::invalid(problem))
    };
    if let Some(text) = &config.join {
        return parse(text);
    }
    let Some(path) = &config.join_file else { return Ok(None) };
    if has_joined && !path.exists() {
        return Ok(None);
    }
    let text = tidings_auth::read_text(path)
        .map_err(|error| Failure::invalid(error).at(path.display()))?;
    if has_joined && text.trim().is_empty() {
        return Ok(None);
    }
    parse(&text).map_err(|failure| failure.at(path.display()))
}

/// A node that is about to join or found a cluster. Neither step writes to its directory.
pub struct NewNode<'a> {
    config: &'a NodeConfig,
    config_file: Option<PathBuf>,
    listen: Address,
    listeners: ListenerConfig,
}

impl<'a> NewNode<'a> {
    /// Checks the directory, the port and the node's certificate, so that a fault in them does not use up a
    /// token. Sets `config.listen` to the address that was bound, which resolves port 0.
    pub fn prepare(
        directory: &Directory,
        config: &'a mut NodeConfig,
        config_file: Option<PathBuf>,
    ) -> Outcome<Self> {
        directory.check_vacant(u8::MAX)?;
        let wanted = config.listen.clone().unwrap_or_else(default_listen);
        let listen = runtime::check_listen(&wanted, config.transport.unwrap_or_default())?;
        config.listen = Some(listen.clone());
        let listeners = config.listeners(&Default::default()).map_err(Failure::invalid)?;
        let node = Self { config, config_file, listen, listeners };
        node.check_certificate()?;
        Ok(node)
    }

    /// Where other nodes will reach the node.
    fn address(&self) -> Address {
        self.config.advertise.as_ref().unwrap_or(&self.listen).clone()
    }

    /// Checks that clients would accept the certificate that the operator has given the node, if any.
    fn check_certificate(&self) -> Outcome {
        let Some(files) = &self.listeners.key_files.node else { return Ok(()) };
        let host = self.config.advertise_client(None).unwrap_or_else(|| self.address()).host();
        let own = Credential {
            authority: read_pem(&files.authority)?,
            certificate: read_pem(&files.certificate)?,
            key: read_pem(&files.key)?,
        };
        let now = SystemTime::now().into();
        check_node_certificate(&own.certificate, &own.authority, Some(&host), now)
            .map_err(|error| Failure::invalid(error).at(files.certificate.display()))?;
        // Loading the credential checks that the key goes with the certificate.
        TlsSettings::for_client(&own, Default::default())
            .map_err(|error| Failure::invalid(error).at(files.key.display()))?;
        Ok(())
    }

    /// Asks the token's cluster to admit the node.
    pub async fn join(self, token: &JoinToken) -> Outcome<Identity> {
        let config = self.config;
        if config.lanes.is_some() {
            return Err(Failure::invalid(
                "a node that joins takes the lanes of its cluster, so `lanes` cannot be set",
            ));
        }
        if config.keys.has_authority() {
            return Err(Failure::invalid(
                "a node that joins takes the authority of its cluster, so none can be set",
            ));
        }
        let candidate = Candidate {
            name: config.name.clone(),
            key: None,
            address: self.address(),
            zone: config.zone.clone(),
            roles: config.roles().unwrap_or_default(),
            feature_levels: FeatureLevels::OWN,
            has_certificate: self.listeners.key_files.node.is_some(),
            wall: SystemTime::now().into(),
        };
        let identity =
            runtime::join(token, candidate, config.transport.unwrap_or_default()).await?;
        Ok(self.with_settings(identity))
    }

    /// Founds a cluster of one. Also returns the cluster's root, if a new one was made.
    pub fn found(self) -> Outcome<(Identity, Option<Root>)> {
        let config = self.config;
        let name = config.name.clone().unwrap_or("n1".into());
        let founder = Member {
            client_address: config.advertise_client(None),
            zone: config.zone.clone(),
            roles: config.roles().unwrap_or_default(),
            ..Member::new(NodeId(1), name, self.address())
        };
        let lanes = config.lanes.unwrap_or(DEFAULT_LANES);
        let (mut identities, root) =
            Identity::found_cluster(vec![founder], lanes, config.keys.founding()?);
        Ok((self.with_settings(identities.remove(0)), root))
    }

    /// Adds the settings that the node remembers from one start to the next.
    fn with_settings(self, mut identity: Identity) -> Identity {
        identity.listen = self.listen;
        identity.advertise = self.config.advertise.clone();
        identity.advertise_client = self.config.advertise_client(None);
        identity.config_file = self.config_file;
        identity.listeners = self.listeners;
        identity
    }
}
