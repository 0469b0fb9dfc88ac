//! Keeps a running node's certificates current, on a thread of its own. It renews those that the
//! cluster's authority issues, follows a rotation of that authority, and reloads the operator's files when
//! they change.
//!
//! Files that cannot be used change nothing: the keys in use are kept, and are still renewed.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tidings_auth::{
    CertificateIssuer, Credential, OutsideIssuer, Trust, UserTokens, check_node_certificate,
    first_expiry,
};
use tidings_gateway::net::TlsKeys;
use tidings_protocol::{Authorities, CurrentAuthority, Timestamp};
use tidings_transport::{Clock, SharedTls, TlsSettings};
use tokio::sync::watch;

use super::crypto_pool::{CryptoPool, lock};
use super::key_texts::KeyTexts;
use crate::data_dir::{Error, IDENTITY_FILE, Identity};

const CHECK_EVERY: Duration = Duration::from_secs(1);
/// Certificates are renewed at least this often, since the administrator's lasts a year whatever the rest do.
const MAX_RENEWAL_INTERVAL: Duration = Duration::from_secs(30 * 24 * 3600);
const NEEDS_CERTIFICATE: &str = "the cluster has no authority of its own, so the node needs --node-certificate, --node-key and --node-authority";

/// A function for `map_err` that makes an error naming the operator's file at `path`. With no such file
/// it names `node.toml`, since the cluster's own authority is then in use.
fn blame<E: ToString>(path: Option<&PathBuf>) -> impl FnOnce(E) -> Error {
    Error::at(path.map_or(Path::new(IDENTITY_FILE), PathBuf::as_path).to_owned())
}

/// What the rest of the node needs to know of the certificates in use.
#[derive(Clone)]
pub struct Installed {
    /// When the first of the certificates that the node presents or depends on expires.
    pub first_expiry: Timestamp,
    /// The content of `--node-authority`.
    pub external_roots: Option<String>,
    /// The credential for the node's `context.toml`.
    pub administrator: Credential,
}

/// The server's side of the reloader's thread, which ends once every clone of this is dropped.
#[derive(Clone)]
pub struct ReloaderHandle {
    reload_requests: SyncSender<()>,
    authorities: Arc<Mutex<Authorities>>,
    pub installed: watch::Receiver<Installed>,
}

impl ReloaderHandle {
    /// Has every file loaded again at once, whether or not it has changed.
    pub fn reload_now(&self) {
        // If the channel is full, a reload is already on its way.
        self.reload_requests.try_send(()).ok();
    }

    /// Has the certificates follow the authorities of a new cluster map.
    pub fn set_authorities(&self, authorities: &Authorities) {
        if std::mem::replace(&mut *lock(&self.authorities), authorities.clone()) != *authorities {
            self.reload_now();
        }
    }
}

/// What the node's certificates are made from.
struct Sources {
    /// The node as it started, with the key files of this start.
    identity: Identity,
    authorities: Arc<Mutex<Authorities>>,
    /// The host that native clients dial, and all that the listeners answer to.
    client_host: String,
    hosts: Vec<String>,
    /// How long a self-issued certificate lasts. It is renewed after a third of that.
    lifetime: Duration,
    listener_keys: TlsKeys,
    tokens: Arc<Mutex<UserTokens>>,
}

/// Issues and loads certificates, and installs them in the network, the listeners and the token verifier.
pub struct CertificateReloader {
    sources: Sources,
    network_keys: SharedTls,
    installed: watch::Sender<Installed>,
    clock: Clock,
    /// The files that are in use, and the wall time at which they were installed.
    in_use: (KeyTexts, Timestamp),
}

impl CertificateReloader {
    /// Installs the first certificates. Native clients dial `client_host`, and the listeners answer to `hosts`.
    pub fn new(
        identity: Identity,
        (client_host, hosts): (String, Vec<String>),
        lifetime: Duration,
    ) -> Result<Self, Error> {
        let format_1 = identity.format_1_authority.as_ref();
        let tokens =
            UserTokens::new(identity.cluster_identity.cluster, identity.key.clone(), format_1);
        let texts = KeyTexts::read(&identity.listeners.key_files)?;
        let sources = Sources {
            authorities: Mutex::new(identity.map.authorities.clone()).into(),
            identity,
            client_host,
            hosts,
            lifetime,
            listener_keys: TlsKeys::default(),
            tokens: Mutex::new(tokens).into(),
        };
        let clock = Clock::start();
        let now = clock.now().wall;
        let (network, installed) = sources.install(&texts, true, now)?;
        let installed = watch::Sender::new(installed);
        Ok(Self {
            sources,
            network_keys: SharedTls::new(network),
            installed,
            clock,
            in_use: (texts, now),
        })
    }

    /// The keys for the node's network, which follow each reload.
    pub fn network_keys(&self) -> &SharedTls {
        &self.network_keys
    }

    /// The keys for the MQTT and HTTP listeners, which follow each reload.
    pub fn listener_keys(&self) -> TlsKeys {
        self.sources.listener_keys.clone()
    }

    /// Starts a crypto pool whose token keys follow each reload.
    pub fn start_crypto_pool(&self) -> CryptoPool {
        CryptoPool::start(self.sources.identity.clone(), self.sources.tokens.clone())
    }

    /// Moves the reloader to a thread of its own. What it has installed so far counts as a change.
    pub fn spawn(self) -> ReloaderHandle {
        let (reload_requests, requests) = sync_channel(1);
        let mut installed = self.installed.subscribe();
        installed.mark_changed();
        let handle = ReloaderHandle {
            reload_requests,
            authorities: self.sources.authorities.clone(),
            installed,
        };
        std::thread::spawn(move || self.run(&requests));
        handle
    }

    /// Refreshes each second and on each request. A lasting problem is logged once, and again after
    /// each request.
    fn run(mut self, requests: &Receiver<()>) {
        let mut last_problem = None;
        loop {
            let is_requested = match requests.recv_timeout(CHECK_EVERY) {
                Ok(()) => true,
                Err(RecvTimeoutError::Timeout) => false,
                Err(RecvTimeoutError::Disconnected) => return,
            };
            let problem = self.refresh(is_requested).err().map(|error| error.to_string());
            if let Some(text) = &problem
                && (is_requested || problem != last_problem)
            {
                tracing::warn!("the keys in use are kept: {text}");
            }
            last_problem = problem;
        }
    }

    /// Installs the operator's files if they have changed or `is_requested`, and renews the node's own
    /// certificates if that is due.
    fn refresh(&mut self, is_requested: bool) -> Result<(), Error> {
        let now = self.clock.now().wall;
        let (in_use, installed_at) = self.in_use.clone();
        let interval = MAX_RENEWAL_INTERVAL.min(self.sources.lifetime / 3);
        let is_due = is_requested || now < installed_at || now - installed_at >= interval;
        let outcome =
            KeyTexts::read(&self.sources.identity.listeners.key_files).and_then(|texts| {
                if is_requested || texts != in_use {
                    self.install(texts, now)?;
                    tracing::info!("certificates and keys have been reloaded");
                } else if is_due {
                    self.install(texts, now)?;
                }
                Ok(())
            });
        if outcome.is_err() && is_due {
            self.install(in_use, now)?;
        }
        outcome
    }

    fn install(&mut self, texts: KeyTexts, now: Timestamp) -> Result<(), Error> {
        let (network, installed) = self.sources.install(&texts, false, now)?;
        self.network_keys.replace(network);
        self.installed.send_replace(installed);
        self.in_use = (texts, now);
        Ok(())
    }
}

impl Sources {
    /// Issues new certificates, checks `texts`, and puts both to use in the listeners and the token verifier.
    /// Returns what the network and the rest of the node are to use. After an error nothing has changed.
    fn install(
        &self,
        texts: &KeyTexts,
        is_first: bool,
        now: Timestamp,
    ) -> Result<(TlsSettings, Installed), Error> {
        let Identity { id, key, cluster_identity, listeners, format_1_authority, .. } =
            &self.identity;
        let files = &listeners.key_files;
        let me = (cluster_identity.cluster, *id);
        let authorities = lock(&self.authorities).clone();
        let format_1 = format_1_authority
            .as_ref()
            .filter(|_| authorities.current == CurrentAuthority::Format1);
        let trust = Trust::new((me.0, &authorities), format_1, texts.client_authority.as_deref());
        let trust = Arc::new(trust.map_err(blame(files.client_authority.as_ref()))?);
        let token_keys = files.tokens.as_ref().map(|(keys, ..)| keys);
        let token_issuer = self.outside_token_issuer(texts, is_first).map_err(blame(token_keys))?;

        let (broker, for_hosts, roots) =
            match (&texts.node, CertificateIssuer::current(&authorities, format_1)?) {
                (Some(own), _) => {
                    check_node_certificate(
                        &own.certificate,
                        &own.authority,
                        Some(&self.client_host),
                        now,
                    )
                    .map_err(blame(files.node.as_ref().map(|node| &node.certificate)))?;
                    (own.clone(), own.clone(), own.authority.clone())
                }
                (None, Some(issuer)) => {
                    let ends = now + self.lifetime;
                    let roots =
                        Authorities::only(authorities.current.clone()).roots(format_1, None);
                    (
                        issuer.issue_to_broker(me, ends),
                        issuer.issue_for_hosts(&self.hosts, ends)?,
                        roots,
                    )
                }
                (None, None) => return Err(blame(None)(NEEDS_CERTIFICATE)),
            };
        let network =
            TlsSettings::for_node(&key.peer_credential(me, format_1), &broker, trust.clone())
                .map_err(blame(files.node.as_ref().map(|node| &node.key)))?;
        let served = texts.served.as_ref().unwrap_or(&for_hosts);
        let (served_path, served_key_path) =
            files.served.as_ref().map(|(chain, key)| (chain, key)).unzip();
        let served_expires = first_expiry(&served.certificate).map_err(blame(served_path))?;
        let external_roots = texts.node.as_ref().map(|own| own.authority.clone());
        let installed = Installed {
            first_expiry: served_expires
                .min(first_expiry(&broker.certificate)?)
                .min(first_expiry(&roots)?),
            administrator: self.identity.issue_to_administrator(
                &authorities,
                external_roots.as_deref(),
                now,
            )?,
            external_roots,
        };
        self.listener_keys.replace(served, trust).map_err(blame(served_key_path))?;
        lock(&self.tokens).outside = token_issuer;
        Ok((network, installed))
    }

    /// The verifier for an outside issuer's tokens, if the operator has named a key set.
    fn outside_token_issuer(
        &self,
        texts: &KeyTexts,
        is_first: bool,
    ) -> Result<Option<OutsideIssuer>, String> {
        let (Some(keys), Some((_, name, audience))) =
            (&texts.token_keys, &self.identity.listeners.key_files.tokens)
        else {
            return Ok(None);
        };
        let mut issuer =
            OutsideIssuer::new(keys, name, audience).map_err(|error| error.to_string())?;
        issuer.template_claim = self.identity.listeners.key_files.token_template_claim.clone();
        for reason in &issuer.skipped {
            tracing::warn!("a key of the token issuer is skipped: {reason}");
        }
        // A node does not start with a set that has no usable key. But a running node follows such a
        // set, so that withdrawn keys stop working.
        if issuer.is_empty() && is_first {
            let reason = issuer.skipped.first().map_or("it is empty", String::as_str);
            return Err(format!("the set has no public key that can verify tokens: {reason}"));
        }
        Ok(Some(issuer))
    }
}
