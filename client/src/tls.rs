//! Keeps a client's TLS settings up to date, so that a running client passes through the renewal of its
//! credential and the rotation of the cluster's authority.

use std::sync::{Arc, OnceLock};

use tidings_auth::CredentialError;
use tidings_client_core::Error;
use tidings_protocol::ClusterId;
use tidings_protocol::access::Secret;
use tidings_transport::{SharedTls, TlsSettings};

use crate::context::Context;

/// The settings that a client dials with, and what they were built from.
pub struct ClientTls {
    shared: SharedTls,
    context: Context,
    /// The roots that the brokers have told, which are trusted beside the context's.
    brokers_roots: Option<Arc<str>>,
    /// The cluster that brokers must belong to. It outlives each rebuilding of the settings.
    cluster: Arc<OnceLock<ClusterId>>,
}

impl ClientTls {
    pub fn new(context: Context) -> Result<Self, Error> {
        let cluster = Arc::new(context.cluster().map_or_else(OnceLock::new, OnceLock::from));
        let settings = TlsSettings::for_client(context.credential(), cluster.clone())
            .map_err(|error| Error::Invalid(format!("bad context: {error}")))?;
        Ok(Self { shared: SharedTls::new(settings), context, brokers_roots: None, cluster })
    }

    pub fn shared(&self) -> &SharedTls {
        &self.shared
    }

    /// The password or token of the context now in use.
    pub fn secret(&self) -> Option<Secret> {
        self.context.secret()
    }

    /// Takes up any change of the brokers' roots or of the context's file. A change that cannot be used is
    /// ignored, and does not hold up the other.
    pub fn refresh(&mut self, brokers_roots: Option<Arc<str>>) {
        if brokers_roots != self.brokers_roots
            && self.rebuild(&self.context, brokers_roots.as_deref()).is_ok()
        {
            self.brokers_roots = brokers_roots;
        }
        if let Some(renewed) = self.context.renewed(self.cluster.get().copied())
            && self.rebuild(&renewed, self.brokers_roots.as_deref()).is_ok()
        {
            self.context = renewed;
        }
    }

    fn rebuild(&self, context: &Context, roots: Option<&str>) -> Result<(), CredentialError> {
        let mut credential = context.credential().clone();
        credential.authority.extend(["\n", roots.unwrap_or_default()]);
        self.shared.replace(TlsSettings::for_client(&credential, self.cluster.clone())?);
        Ok(())
    }
}
