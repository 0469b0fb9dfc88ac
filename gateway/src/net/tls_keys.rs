//! The certificate that the TLS listeners show, and the authorities that they trust. The node replaces
//! them when its certificates change, and the acceptor reads them for each handshake.

use std::sync::{Arc, Mutex};

use tidings_auth::{Credential, CredentialError, Trust};
use tidings_transport::tls_for_gateway;
use tokio_rustls::TlsAcceptor;

/// The keys with which one handshake is done.
pub(super) struct KeySet {
    pub acceptor: TlsAcceptor,
    pub trust: Arc<Trust>,
}

/// A shared handle to the listeners' TLS keys, which any thread may replace. It starts with none.
#[derive(Clone, Default)]
pub struct TlsKeys(Arc<Mutex<Option<Arc<KeySet>>>>);

impl TlsKeys {
    /// Sets the keys for later handshakes. Open connections are not affected.
    pub fn replace(
        &self,
        credential: &Credential,
        trust: Arc<Trust>,
    ) -> Result<(), CredentialError> {
        let acceptor = Arc::new(tls_for_gateway(credential, trust.clone())?).into();
        let keys = Arc::new(KeySet { acceptor, trust });
        *self.0.lock().expect("nothing panics under the lock") = Some(keys);
        Ok(())
    }

    pub(super) fn current(&self) -> Arc<KeySet> {
        let keys = self.0.lock().expect("nothing panics under the lock").clone();
        keys.expect("the keys are set before a TLS listener opens")
    }
}
