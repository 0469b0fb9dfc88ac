//! Tests of who may connect to whom, over real QUIC handshakes on loopback.

use std::time::Duration;

use tidings_auth::{Authority, Credential, Trust, UserKey};
use tidings_protocol::access::{CredentialSource, VerifiedCredential};
use tidings_protocol::wire::{Hello, Identity, LinkId, NetAction, NetEvent, VERSION};
use tidings_protocol::{ClusterId, NodeId, Timestamp};
use tidings_transport::{Clock, Network};

const DAY: Duration = Duration::from_secs(24 * 3600);

/// A credential for node `id` of cluster 1, which is valid for another day.
fn node(authority: &Authority, id: u32) -> Credential {
    authority.issue_to_node(
        (tidings_protocol::ClusterId(1), NodeId(id)),
        (Timestamp::START, Clock::start().now().wall + DAY),
    )
}

/// The user `ann`: what a node should learn from her certificate, and the credential that she connects
/// with.
fn user(authority: &Authority, expires: Timestamp) -> (VerifiedCredential, Credential) {
    let key = UserKey::generate();
    let proof =
        VerifiedCredential { user: "ann".into(), source: CredentialSource::Issued(9), expires };
    let certificate = authority.certify_user(&proof, &key.public_der, Timestamp::START).unwrap();
    (
        proof,
        Credential { authority: authority.keys().certificate, certificate, key: key.private_pem },
    )
}

/// Dials a listener that also trusts the `outside` authority. Gives the identity that the listener saw,
/// or the reason that the dialler was given.
async fn connect(
    (server, outside): (&Credential, Option<&str>),
    client: &Credential,
    version: u8,
) -> Result<Identity, String> {
    let mut server = Network::with_version(
        server,
        Some(Trust::new(&server.authority, outside).unwrap()),
        VERSION,
    )
    .unwrap();
    let address = server.listen(([127, 0, 0, 1], 0).into(), b"secret").unwrap();
    let mut client = Network::with_version(client, None, version).unwrap();
    assert!(client.perform(NetAction::Dial { link: LinkId::Dialled(1), address }).is_none());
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
    let (proof, certified) = user(&authority, Timestamp::START + 36_500 * DAY);
    for (credential, role) in [
        (Credential::without_certificate(&certified.authority), Identity::Unauthenticated),
        (certified, Identity::User(proof.into())),
        (authority.issue_to_administrator(), Identity::Administrator),
        (node(&authority, 2), Identity::Node(NodeId(2))),
    ] {
        assert_eq!(connect((&node(&authority, 7), None), &credential, VERSION).await, Ok(role));
    }
}

#[tokio::test]
async fn a_client_certificate_cannot_serve() {
    let client = user(&Authority::generate(ClusterId(1)), Timestamp::END).1;
    let reason = connect((&client, None), &client, VERSION).await.unwrap_err();
    assert!(reason.contains("certificate"), "{reason}");
}

#[tokio::test]
async fn each_end_refuses_a_certificate_that_is_foreign_or_expired() {
    let (ours, theirs) = (Authority::generate(ClusterId(1)), Authority::generate(ClusterId(2)));
    let node = node(&ours, 7);
    let foreigner = theirs.issue_to_administrator();
    let trusts_us = Credential { authority: node.authority.clone(), ..foreigner.clone() };
    for (client, reason) in [
        (foreigner, Hello::WRONG_CLUSTER),
        (trusts_us, "denied: our certificate is from another cluster"),
        (
            user(&ours, Timestamp::START + DAY).1,
            "denied: our certificate has expired, or the clock at one end is wrong",
        ),
    ] {
        assert_eq!(connect((&node, None), &client, VERSION).await.unwrap_err(), reason);
    }
}

#[tokio::test]
async fn an_outside_authority_can_name_no_node_and_no_administrator() {
    let (ours, theirs) = (Authority::generate(ClusterId(1)), Authority::generate(ClusterId(2)));
    for issued in
        [node(&theirs, 2), theirs.issue_to_administrator(), user(&theirs, Timestamp::END).1]
    {
        let client = Credential { authority: ours.keys().certificate, ..issued.clone() };
        let seen = connect((&node(&ours, 7), Some(&issued.authority)), &client, VERSION).await;
        assert!(
            matches!(&seen, Ok(Identity::User(proof)) if matches!(proof.source, CredentialSource::External(_))),
            "{seen:?}"
        );
    }
}

#[tokio::test]
async fn an_unknown_protocol_version_is_refused() {
    let authority = Authority::generate(ClusterId(1));
    let reason =
        connect((&node(&authority, 7), None), &authority.issue_to_administrator(), VERSION + 1)
            .await
            .unwrap_err();
    assert_eq!(reason, "the two ends have no protocol version in common");
}
