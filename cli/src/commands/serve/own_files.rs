//! The files that a node keeps up to date for its clients: `context.toml` and `authority.pem`.

use std::path::PathBuf;

use tidings_auth::Credential;
use tidings_client::Context;
use tidings_protocol::{Address, ClusterId, ClusterMap, NodeId};

use crate::failure::{Failure, Outcome};
use crate::local::context_file::save_context;

/// What is needed to write those files.
pub struct OwnFiles {
    pub dir: PathBuf,
    pub cluster: ClusterId,
    pub node: NodeId,
    /// Where clients reach the node. Just after a move, the map does not have this yet.
    pub client_address: Address,
    /// Whether the node's context may also be saved as the default context.
    pub may_be_default: bool,
    /// Whether an MQTT or HTTP listener has TLS, so that its clients need `authority.pem`.
    pub has_tls_listener: bool,
}

impl OwnFiles {
    /// Writes each file whose content has changed. Returns what to tell the user about reaching the cluster.
    pub fn save(&self, map: &ClusterMap, administrator: &Credential) -> Outcome<String> {
        self.save_authority(&administrator.authority)?;
        // The context lists this node first, for as long as it is a member.
        let own = map.member(self.node).map(|_| &self.client_address);
        let others = map.members.iter().filter(|other| other.id != self.node);
        let mut addresses = Vec::new();
        for address in own.into_iter().chain(others.map(|other| other.address_for_clients())) {
            // Nodes behind one load balancer share an address.
            if !addresses.contains(address) {
                addresses.push(address.clone());
            }
        }
        let context = Context::new(addresses, administrator.clone()).of_cluster(self.cluster);
        save_context(&context, &self.dir, self.may_be_default)
    }

    fn save_authority(&self, roots: &str) -> Outcome {
        let file = self.dir.join("authority.pem");
        let is_due = match std::fs::read_to_string(&file) {
            Ok(saved) => saved != roots,
            Err(_) => self.has_tls_listener,
        };
        if is_due {
            // A client may read the file at any moment, so it is replaced in one step.
            let draft = file.with_extension("new");
            std::fs::write(&draft, roots)
                .and_then(|()| std::fs::rename(&draft, &file))
                .map_err(|error| Failure::failed(error).at(file.display()))?;
        }
        Ok(())
    }
}
