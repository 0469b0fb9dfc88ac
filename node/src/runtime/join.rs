//! Drives a [`JoinClient`] on a real network, to make a new node a member of a running cluster.

use tidings_auth::{JoinToken, NodeKey};
use tidings_protocol::TransportChoice;
use tidings_protocol::wire::{Candidate, JoinApproval, JoinRequest};
use tidings_transport::{Clock, Network, SharedTls, TlsSettings};

use crate::cluster::JoinClient;
use crate::data_dir::{Error, Identity};

/// Asks the cluster that issued `token` to admit this node, and returns the node's new identity.
/// The token is used up, unless the request is refused.
pub async fn join(
    token: &JoinToken,
    mut candidate: Candidate,
    transport: TransportChoice,
) -> Result<Identity, Error> {
    let clock = Clock::start();
    let mut network =
        Network::new(&SharedTls::new(TlsSettings::for_joining(token.cluster)), transport);
    let mut key = NodeKey::generate();
    candidate.key = Some(key.public());
    let address = candidate.address.clone();
    let mut client =
        JoinClient::new(JoinRequest { secret: token.secret, candidate }, token.clone());
    let outcome = loop {
        if let Some(outcome) = client.advance(clock.now()) {
            break outcome;
        }
        while let Some(action) = client.poll_net() {
            if let Some(event) = network.perform(action) {
                client.handle_net(event);
            }
        }
        let deadline = clock.instant(client.deadline());
        if let Ok(event) = tokio::time::timeout_at(deadline, network.next()).await {
            client.handle_net(event);
        }
    };
    network.close("it has its answer");
    let JoinApproval { id, cluster_identity, map, endorsements, format_1_authority } = outcome?;
    key.set_endorsements(&endorsements)?;
    let mut identity = Identity::new((id, key), address, cluster_identity, map);
    identity.format_1_authority = format_1_authority;
    Ok(identity)
}
