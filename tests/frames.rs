//! What a broker does with frames that the library would never send.

use std::sync::Arc;

use bytes::Bytes;
use tidings_auth::NodeKey;
use tidings_client::Context;
use tidings_protocol::wire::{
    Candidate, JoinRequest, JoinResponse, LinkEvent, LinkId, Links, Message, NetAction, Refusal,
    Scope, Start, Stream, Subscribe, ToBroker, ToClient, Until, decode,
};
use tidings_protocol::{Limits, Priority, SubscriptionId, TransportChoice};
use tidings_transport::{Network, SharedTls, TlsSettings};

use crate::rig::{Cluster, TIMEOUT, next_sample};

/// A connection to the first node that bypasses the client library, so a test can send any frame.
pub struct RawConnection {
    network: Network,
    links: Links,
    link: LinkId,
}

impl RawConnection {
    /// Opens the connection, but sends no `Hello`.
    pub async fn dial(cluster: &Cluster, context: &Context) -> Self {
        let mut links = Links::new(&Limits::default());
        let link = links.dial(cluster.nodes[0].address.into());
        let tls = TlsSettings::for_client(context.credential(), Arc::default()).unwrap();
        let network = Network::new(&SharedTls::new(tls), TransportChoice::Auto);
        let mut raw = Self { network, links, link };
        assert!(matches!(raw.next_event().await, LinkEvent::Opened { .. }));
        raw
    }

    /// Opens the connection as the administrator, and completes the handshake.
    async fn connect(cluster: &Cluster) -> Self {
        let mut raw = Self::dial(cluster, &cluster.context()).await;
        assert!(matches!(raw.request(ToBroker::Hello(Box::default())).await, ToClient::Welcome(_)));
        raw
    }

    /// Performs pending network actions until the connection has an event.
    async fn next_event(&mut self) -> LinkEvent {
        loop {
            if let Some(event) = self.links.poll_event() {
                return event;
            }
            while let Some(action) = self.links.poll_action() {
                if let Some(event) = self.network.perform(action) {
                    self.links.handle(event);
                }
            }
            self.links.handle(tokio::time::timeout(TIMEOUT, self.network.next()).await.unwrap());
        }
    }

    /// Sends a control message, and returns the next message from the broker.
    pub async fn request(&mut self, message: impl Message) -> ToClient {
        self.send(message);
        self.next_message().await
    }

    /// Sends a message on the control stream.
    pub fn send(&mut self, message: impl Message) {
        self.links.send(self.link, Stream::Control, message);
    }

    /// Waits for the broker's next message.
    pub async fn next_message(&mut self) -> ToClient {
        match self.next_event().await {
            LinkEvent::Frame { frame, .. } => decode(&frame).unwrap(),
            other => panic!("{other:?}"),
        }
    }
}

#[tokio::test]
async fn a_malformed_or_oversized_frame_ends_only_its_own_connection() {
    let cluster = Cluster::start(1);
    let client = cluster.client().await;
    let mut bystander = client.subscribe("#").await.unwrap();
    for (bytes, cause) in
        [(&b"\x02\0\0\0\xff\xff"[..], "malformed"), (b"\xff\xff\xff\x7f", "over the limit")]
    {
        let mut raw = RawConnection::connect(&cluster).await;
        let stream = Stream::Samples(Priority::NORMAL);
        let chunks = vec![Bytes::from_static(bytes)];
        _ = raw.network.perform(NetAction::Write { link: raw.link, stream, chunks });
        let LinkEvent::Closed { reason, .. } = raw.next_event().await else {
            panic!("it stayed open")
        };
        assert!(reason.contains(cause), "{reason}");
        client.publish(cause).await.unwrap();
        assert_eq!(next_sample(&mut bystander).await.topic(), cause);
    }
}

#[tokio::test]
async fn the_broker_itself_refuses_a_bad_filter_and_keeps_the_connection() {
    let cluster = Cluster::start(1);
    let mut raw = RawConnection::connect(&cluster).await;
    let request = |filter: &str| {
        ToBroker::Subscribe(Subscribe {
            extra_scopes: Vec::new(),
            id: SubscriptionId(1),
            scope: Scope {
                patterns: vec!["#".into()],
                filter: Some(filter.into()),
                ..Scope::default()
            },
            is_probe: false,
            is_resumed: false,
            qos: Default::default(),
            start: Start::Now,
            until: Until::Forever,
            window_bytes: 1024,
            held_bytes: Default::default(),
        })
    };
    let refused = raw.request(request("a = = 1")).await;
    assert!(matches!(refused, ToClient::Ended { refusal: Refusal::Invalid(_), .. }), "{refused:?}");
    assert!(matches!(raw.request(request("a = 1")).await, ToClient::Subscribed { .. }));
}

#[tokio::test]
async fn a_users_certificate_cannot_act_as_a_peer_node_or_join_the_cluster() {
    let cluster = Cluster::secured(1);
    cluster.run_line(&format!("user add ann --out {}", cluster.file("ann.toml")));
    let ann = Context::from_file(cluster.file("ann.toml")).unwrap();

    let mut raw = RawConnection::dial(&cluster, &ann).await;
    raw.links.send(
        raw.link,
        Stream::Control,
        tidings_node::PeerMessage::Inspect(1, tidings_protocol::wire::Inspection::Vitals.into()),
    );
    assert!(matches!(raw.next_event().await, LinkEvent::Closed { .. }));

    let mut raw = RawConnection::dial(&cluster, &ann).await;
    let candidate = Candidate {
        name: None,
        key: Some(NodeKey::generate().public()),
        address: ([127, 0, 0, 1], 1).into(),
        zone: None,
        roles: Default::default(),
        feature_levels: Default::default(),
        has_certificate: false,
        wall: std::time::SystemTime::now().into(),
    };
    let join_request = JoinRequest { secret: 1, candidate };
    raw.links.send(raw.link, Stream::Control, ToBroker::Join(join_request.into()));
    let LinkEvent::Frame { frame, .. } = raw.next_event().await else { panic!("no response came") };
    assert!(
        matches!(decode(&frame), Ok(JoinResponse::Refused(reason)) if reason.contains("token"))
    );
    assert_eq!(cluster.json(&["cluster", "status"])["nodes"].as_array().unwrap().len(), 1);
}
