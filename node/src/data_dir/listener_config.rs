//! The settings of a node's MQTT and HTTP listeners. They are saved in `node.toml`, so the names of
//! the fields are part of that file's format.

use std::collections::BTreeMap;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tidings_protocol::Address;
use tidings_protocol::access::ListenerKind;
use tidings_transport::IpNet;

/// Where a node listens for MQTT and HTTP, and for whom. A node remembers this from one start to the next.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct ListenerConfig {
    /// The address to bind for each kind of listener. A kind that is missing is not opened.
    pub addresses: BTreeMap<ListenerKind, Address>,
    /// The host names that the listeners answer to, besides the node's own addresses.
    pub hosts: Vec<String>,
    /// The origins of the other web pages whose scripts may use the listeners.
    pub origins: Vec<String>,
    /// The operator's own certificates and keys, if any.
    pub key_files: KeyFiles,
    /// The load balancers whose TCP connections, to any of the node's ports, begin with a PROXY header.
    pub proxies: Vec<IpNet>,
}

impl ListenerConfig {
    /// Every name and address that the listeners answer to. `public` are those by which others know the node.
    pub(crate) fn all_hosts(&self, public: [&Address; 2]) -> Vec<String> {
        let bound = self.addresses.values().filter(|address| !address.is_unspecified());
        let mut hosts = self.hosts.clone();
        hosts.extend(
            bound.chain(public).map(|address| address.host().trim_end_matches('.').to_owned()),
        );
        hosts.extend(["localhost", "127.0.0.1", "::1"].map(String::from));
        hosts
    }
}

/// The files of the operator's own certificates and keys. A running node reloads them when they change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct KeyFiles {
    /// A certificate chain and its key, in PEM, for the MQTT and HTTP listeners. Without them the
    /// cluster's authority issues a certificate.
    pub served: Option<(PathBuf, PathBuf)>,
    /// The certificate, in PEM, of another authority whose client certificates are accepted.
    pub client_authority: Option<PathBuf>,
    /// The JWK set of an outside token issuer, and the issuer and audience that its tokens must name.
    pub tokens: Option<(PathBuf, String, String)>,
    /// The claim by which that issuer's tokens name their user's template. With `None`, `sub` names a user.
    pub token_template_claim: Option<String>,
    /// The certificate that the node shows to clients, in place of one from the cluster's authority.
    pub node: Option<NodeCertificateFiles>,
}

/// The files of `--node-certificate`, `--node-key` and `--node-authority`, each in PEM.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeCertificateFiles {
    /// The node's certificate, and then any intermediates.
    pub certificate: PathBuf,
    /// That certificate's private key.
    pub key: PathBuf,
    /// The roots that clients are to trust.
    pub authority: PathBuf,
}
