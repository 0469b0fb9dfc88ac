//! Who may use a gateway. Every MQTT connection and HTTP request passes here, and nowhere else.

use tidings_protocol::wire::Identity;

use crate::GatewayConfig;

/// `identity` is what the client's TLS certificate has proved.
pub fn admit(identity: Identity, config: &GatewayConfig) -> Result<(), String> {
    match identity {
        Identity::Administrator | Identity::Client => Ok(()),
        Identity::Stranger if config.is_anonymous => Ok(()),
        Identity::Stranger => {
            Err("this node takes no anonymous clients; show a certificate of its cluster over TLS"
                .into())
        }
        Identity::Node(_) => Err("a node's certificate is not a client's".into()),
    }
}
