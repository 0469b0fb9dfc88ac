//! A node's settings for certificates and tokens.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;
use tidings_auth::Root;
use tidings_node::runtime::{Founding, KeyFiles, NodeCertificateFiles};

use super::authority::{is_among, read_pem, read_root};
use crate::config::values;
use crate::failure::{Failure, Outcome};

const DEFAULT_LIFETIME: Duration = Duration::from_secs(90 * 24 * 3600);
const OFF: &str = "off";

/// The part of `NodeConfig` that concerns certificates and tokens.
#[derive(clap::Args, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
#[command(next_help_heading = "Certificates and tokens")]
pub struct NodeKeys {
    /// Found the cluster under your own authority, in PEM, rather than a new one. It certifies the cluster's issuing key
    #[arg(long, value_name = "FILE")]
    authority_certificate: Option<PathBuf>,
    /// That authority's key, in unencrypted PKCS#8. It is read only at the founding, and no node stores it
    #[arg(long, value_name = "FILE")]
    authority_key: Option<PathBuf>,
    /// This node's chain from your own PKI, leaf first, or `off`. It names the host that clients dial, or node.tidings. A cluster founded with it has no authority of its own [default: as at the last start]
    #[arg(long, value_name = "FILE")]
    node_certificate: Option<PathBuf>,
    /// The key of that chain
    #[arg(long, value_name = "FILE")]
    node_key: Option<PathBuf>,
    /// The roots by which clients check that chain. These three files are reloaded when they change
    #[arg(long, value_name = "FILE")]
    node_authority: Option<PathBuf>,
    /// How long the node's own certificates last. It renews them after a third of that [default: 90d]
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    #[serde(with = "humantime_serde")]
    certificate_lifetime: Option<Duration>,
    /// Your own chain for MQTT and HTTP, or `off`. This and the files below are reloaded when they change [default: as at the last start]
    #[arg(long, value_name = "FILE")]
    tls_certificate: Option<PathBuf>,
    /// The key of that chain
    #[arg(long, value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Further authorities whose certificates name a user by their common name, or `off` [default: as at the last start]
    #[arg(long, value_name = "FILE")]
    tls_client_authority: Option<PathBuf>,
    /// The JWK set of an issuer whose tokens name a user by `sub`, or `off` [default: as at the last start]
    #[arg(long, value_name = "FILE")]
    token_keys: Option<PathBuf>,
    /// The `iss` that its tokens must have
    #[arg(long, value_name = "TEXT")]
    token_issuer: Option<String>,
    /// The `aud` that its tokens must have
    #[arg(long, value_name = "TEXT")]
    token_audience: Option<String>,
    /// The claim in its tokens that names a user as their template, or `off`. Each `sub` is then a user of its own, who has the template's rights and need not be added [default: as at the last start]
    #[arg(long, value_name = "CLAIM")]
    token_template_claim: Option<String>,
}

fn is_off(path: &Path) -> bool {
    path.as_os_str().eq_ignore_ascii_case(OFF)
}

impl NodeKeys {
    /// The fields as keys of the config file.
    pub const NAMES: [&str; 13] = [
        "authority-certificate",
        "authority-key",
        "node-certificate",
        "node-key",
        "node-authority",
        "certificate-lifetime",
        "tls-certificate",
        "tls-key",
        "tls-client-authority",
        "token-keys",
        "token-issuer",
        "token-audience",
        "token-template-claim",
    ];

    /// Fills in from `file` what the flags left out. `beside` resolves a path that is relative to
    /// the config file.
    pub fn or(self, file: Self, beside: impl Fn(PathBuf) -> PathBuf) -> Self {
        let path = |flag: Option<PathBuf>, key: Option<PathBuf>| {
            flag.or(key.map(|path| if is_off(&path) { path } else { beside(path) }))
        };
        Self {
            authority_certificate: path(self.authority_certificate, file.authority_certificate),
            authority_key: path(self.authority_key, file.authority_key),
            node_certificate: path(self.node_certificate, file.node_certificate),
            node_key: path(self.node_key, file.node_key),
            node_authority: path(self.node_authority, file.node_authority),
            certificate_lifetime: self.certificate_lifetime.or(file.certificate_lifetime),
            tls_certificate: path(self.tls_certificate, file.tls_certificate),
            tls_key: path(self.tls_key, file.tls_key),
            tls_client_authority: path(self.tls_client_authority, file.tls_client_authority),
            token_keys: path(self.token_keys, file.token_keys),
            token_issuer: self.token_issuer.or(file.token_issuer),
            token_audience: self.token_audience.or(file.token_audience),
            token_template_claim: self.token_template_claim.or(file.token_template_claim),
        }
    }

    /// How long the node's own certificates last.
    pub fn lifetime(&self) -> Duration {
        self.certificate_lifetime.unwrap_or(DEFAULT_LIFETIME)
    }

    pub fn validate(&self) -> Result<(), String> {
        if !(Duration::from_secs(6)..=40 * DEFAULT_LIFETIME).contains(&self.lifetime()) {
            return Err("certificate-lifetime must be from 6s to 3600d".into());
        }

        Ok(())
    }

    /// The TLS and token key files for this start, as absolute paths. A setting that is left out keeps its
    /// value in `last`, which is that of the previous start, and `off` clears it.
    pub fn files(&self, last: &KeyFiles) -> Result<KeyFiles, String> {
        let absolute = |path: &PathBuf| {
            std::path::absolute(path).map_err(|error| format!("{path:?}: {error}"))
        };
        let served = match (&self.tls_certificate, &self.tls_key) {
            (None, None) => last.served.clone(),
            (Some(path), _) if is_off(path) => None,
            (Some(certificate), Some(key)) => Some((absolute(certificate)?, absolute(key)?)),
            _ => return Err("tls-certificate and tls-key go together".into()),
        };
        let client_authority = match &self.tls_client_authority {
            None => last.client_authority.clone(),
            Some(path) if is_off(path) => None,
            Some(path) => Some(absolute(path)?),
        };
        let tokens = match (&self.token_keys, &self.token_issuer, &self.token_audience) {
            (None, None, None) => last.tokens.clone(),
            (Some(path), ..) if is_off(path) => None,
            (Some(keys), Some(issuer), Some(audience)) => {
                Some((absolute(keys)?, issuer.clone(), audience.clone()))
            }
            _ => return Err("token-keys, token-issuer and token-audience go together".into()),
        };
        let token_template_claim = match self.token_template_claim.as_deref() {
            None => last.token_template_claim.clone().filter(|_| tokens.is_some()),
            Some(claim) if claim.eq_ignore_ascii_case(OFF) => None,
            Some(_) if tokens.is_none() => {
                return Err(
                    "token-template-claim needs token-keys, token-issuer and token-audience".into(),
                );
            }
            Some(claim @ ("" | "sub" | "exp" | "iat" | "jti")) => {
                return Err(format!(
                    "token-template-claim cannot be {claim:?}; name a claim such as role"
                ));
            }
            Some(claim) => Some(claim.to_owned()),
        };
        let node = match (&self.node_certificate, &self.node_key, &self.node_authority) {
            (None, None, None) => last.node.clone(),
            (Some(path), ..) if is_off(path) => None,
            (Some(certificate), Some(key), Some(authority)) => Some(NodeCertificateFiles {
                certificate: absolute(certificate)?,
                key: absolute(key)?,
                authority: absolute(authority)?,
            }),
            _ => return Err("node-certificate, node-key and node-authority go together".into()),
        };
        Ok(KeyFiles { served, client_authority, tokens, token_template_claim, node })
    }

    /// Whether the user has given an authority of their own.
    pub fn has_authority(&self) -> bool {
        self.authority_certificate.is_some() || self.authority_key.is_some()
    }

    /// The authority under which these settings found a cluster.
    pub fn founding(&self) -> Outcome<Founding> {
        let has_certificate = self.node_certificate.as_ref().is_some_and(|path| !is_off(path));
        if has_certificate && self.has_authority() {
            return Err(Failure::invalid(
                "a cluster is founded with either authority-certificate or node-certificate, and not both",
            ));
        }
        Ok(match self.root()? {
            Some(root) => Founding::Under(root),
            None if has_certificate => Founding::External,
            None => Founding::NewRoot,
        })
    }

    fn root(&self) -> Outcome<Option<Root>> {
        match (&self.authority_certificate, &self.authority_key) {
            (None, None) => Ok(None),
            (Some(certificate), Some(key)) => read_root(certificate, key).map(Some),
            _ => Err(Failure::invalid("authority-certificate and authority-key go together")),
        }
    }

    /// The configured authority's certificate, if that is not among the cluster's `roots`. A file that
    /// cannot be read does not count, since it may have been removed after the founding.
    pub fn authority_outside(&self, roots: &str) -> Option<&Path> {
        let path = self.authority_certificate.as_deref()?;
        (!is_among(&read_pem(path).ok()?, roots)).then_some(path)
    }
}
