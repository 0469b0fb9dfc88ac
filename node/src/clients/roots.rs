//! Owns the root certificates that this broker tells its native clients to trust. They follow the cluster
//! map, so a running client passes through a rotation of the authority.

use std::sync::Arc;

use tidings_protocol::{AuthorityKeys, ClusterMap};

/// The roots as of some version of the map.
pub struct TrustedRoots {
    format_1: Option<AuthorityKeys>,
    /// The content of `--node-authority`.
    external: Option<String>,
    /// `None` if `pem` is out of date whatever the map's version.
    map_version: Option<u64>,
    pem: Arc<str>,
}

impl TrustedRoots {
    pub fn new(format_1: Option<AuthorityKeys>) -> Self {
        Self { format_1, external: None, map_version: None, pem: Arc::default() }
    }

    pub fn set_external(&mut self, external: Option<String>) {
        self.external = external;
        self.map_version = None;
    }

    /// Brings the roots up to date, and returns whether they have changed.
    pub fn update(&mut self, map: &ClusterMap) -> bool {
        if self.map_version.replace(map.version) == Some(map.version) {
            return false;
        }
        let pem = map.authorities.roots(self.format_1.as_ref(), self.external.as_deref()).into();
        std::mem::replace(&mut self.pem, pem) != self.pem
    }

    pub fn pem(&self) -> Arc<str> {
        self.pem.clone()
    }
}
