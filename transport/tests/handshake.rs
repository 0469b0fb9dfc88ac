//! Who may connect to whom.

use tidings_protocol::wire::{Identity, LinkId, NetAction, NetEvent, VERSION};
use tidings_protocol::{ClusterId, NodeId};
use tidings_transport::{Authority, Credential, Network};

const NODE: Identity = Identity::Node(NodeId(7));

/// The identity that the listener saw, or the reason that the dialler was given.
async fn connect(
    server: &Credential,
    client: &Credential,
    version: u8,
) -> Result<Identity, String> {
    let mut server = Network::new(server).unwrap();
    let address = server.listen(([127, 0, 0, 1], 0).into()).unwrap();
    let mut client = Network::speaking(client, version).unwrap();
    client.perform(NetAction::Dial { link: LinkId(2), address });
    loop {
        tokio::select! {
            NetEvent::Opened { identity, .. } = server.next() => return Ok(identity),
            event = client.next() => if let NetEvent::Closed { reason, .. } = event {
                return Err(reason);
            },
        }
    }
}

#[tokio::test]
async fn a_link_proves_the_role_that_its_certificate_was_issued_for() {
    let authority = Authority::generate(ClusterId(1));
    for role in [Identity::Client, Identity::Administrator, Identity::Node(NodeId(2))] {
        assert_eq!(
            connect(&authority.issue(NODE), &authority.issue(role), VERSION).await,
            Ok(role)
        );
    }
}

#[tokio::test]
async fn a_client_certificate_cannot_serve() {
    let client = Authority::generate(ClusterId(1)).issue(Identity::Client);
    let reason = connect(&client, &client, VERSION).await.unwrap_err();
    assert!(reason.contains("certificate"), "{reason}");
}

#[tokio::test]
async fn each_end_refuses_a_certificate_from_another_authority() {
    let (ours, theirs) = (Authority::generate(ClusterId(1)), Authority::generate(ClusterId(2)));
    let (node, stranger) = (ours.issue(NODE), theirs.issue(Identity::Client));
    let trusts_us = Credential { authority: node.authority.clone(), ..stranger.clone() };
    for (client, reason) in [
        (stranger, "its certificate is from another cluster"),
        (trusts_us, "it takes our certificate for one from another cluster"),
    ] {
        assert_eq!(connect(&node, &client, VERSION).await.unwrap_err(), reason);
    }
}

#[tokio::test]
async fn an_unknown_protocol_version_is_refused() {
    let authority = Authority::generate(ClusterId(1));
    let (node, client) = (authority.issue(NODE), authority.issue(Identity::Client));
    let reason = connect(&node, &client, VERSION + 1).await.unwrap_err();
    assert_eq!(reason, "the two ends have no protocol version in common");
}
