//! Fuzzes the MQTT gateway of one node, with no network or engine. Tests and `fuzz/` call it.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::BytesMut;
use fastrand::Rng;
use rmqtt_codec::{v3, v5};
use tidings_gateway::{SocketAction, SocketEvent, SocketId};
use tidings_node::Node;
use tokio_util::codec::Decoder;

use super::network::{Addresses, first_address_of};
use super::scheduler::{Event, Scheduler};
use super::server::{Server, first_map, mqtt_socket_opened};
use super::turn::Input;
use crate::scenario::Scenario;

/// Valid packets of both MQTT versions, without their length bytes. With these a script reaches
/// deep states.
const PACKETS: [&[u8]; 28] = [
    b"\x10\0\x04MQTT\x05\x02\0\x05\0\0\x01a",
    b"\x10\0\x04MQTT\x05\x00\0\0\x0b\x11\0\0\0\x09\x21\0\x02\x22\0\x01\0\x01a",
    b"\x10\0\x04MQTT\x05\x34\0\x01\x0a\x11\0\0\0\x01\x27\0\0\0\x20\0\x01b\x05\x18\0\0\0\x01\0\x03t/w\0\x01w",
    b"\x10\0\x04MQTT\x04\x0c\0\x05\0\x01a\0\x01t\0\x01w",
    b"\x30\0\x03t/a\0{\"n\":1}",
    b"\x31\0\x03t/b\x03\x23\0\x01x",
    b"\x32\0\0\0\x01\x03\x23\0\x01y",
    b"\x33\0\x01t\0\x02\x0a\x02\0\0\0\x01\x09\0\x02\xff\x01z",
    b"\x34\0\x03t/a\0\x01\0{\"n\":2}",
    b"\x3d\0\x03t/c\0\x02\x16\x26\0\x10tidings-priority\0\x019!",
    b"\x40\0\x01",
    b"\x40\0\x02",
    b"\x50\0\x01",
    b"\x50\0\x02\x80",
    b"\x62\0\x01",
    b"\x70\0\x01",
    b"\x82\0\x01\0\0\x03t/#\x02",
    b"\x82\0\x02\x02\x0b\x07\0\x03t/a\x1d\0\x0f$tidings/events\0",
    b"\x82\0\x03\x18\x26\0\x0etidings-filter\0\x05n > 1\0\x03+/a\x01",
    b"\x82\0\x04\x17\x26\0\x0dtidings-since\0\x05start\0\x01#\x02",
    b"\x82\0\x05\x17\x26\0\x0dtidings-order\0\x05total\0\x03t/+\x01",
    b"\x82\0\x06\0\0\x0c$share/g/t/#\x01\0\x0c$channel/c/1\0",
    b"\x82\0\x07\0\x03t/#\x02",
    b"\xa2\0\x08\0\0\x03t/#\0\x0c$share/g/t/#",
    b"\xa2\0\x09\0\0\x01#\0\x03t/a",
    b"\xc0",
    b"\xe0",
    b"\xe0\x04\x05\x11\0\0\0\0",
];

/// How many of `PACKETS`, from the first, are CONNECT packets.
const CONNECTS: usize = 4;
/// The packet type of PUBLISH, in the high four bits of a packet's first byte.
const PUBLISH_TYPE: u8 = 3;

/// Inserts the length after the packet's first byte.
fn framed(packet: &[u8]) -> Vec<u8> {
    [&[packet[0], packet.len() as u8 - 1], &packet[1..]].concat()
}

/// A single node whose MQTT sockets are driven directly.
struct SingleNode {
    server: Server,
    scheduler: Scheduler,
    random: Rng,
    /// What the node has sent on each socket that is open.
    sockets: BTreeMap<SocketId, BytesMut>,
    /// How many sockets have been opened.
    opened: u64,
    /// How many PUBLISH packets the node has sent on sockets that are now closed.
    messages: usize,
}

impl SingleNode {
    /// Starts a one-node cluster with two lanes.
    fn start() -> Self {
        let mut scenario = Scenario { nodes: 1, ..Scenario::default() };
        scenario.node.lanes = 2;
        let mut server = Server::new(0, &scenario, first_map(&scenario));
        let mut random = Rng::with_seed(1);
        server
            .start(Duration::ZERO, &Addresses::new(&scenario), &mut random)
            .expect("the disks are sound");
        Self {
            server,
            scheduler: Scheduler::default(),
            random,
            sockets: BTreeMap::new(),
            opened: 0,
            messages: 0,
        }
    }

    fn node(&mut self) -> &mut Node {
        self.server.node_mut().expect("the node is never stopped")
    }

    /// Opens a new anonymous MQTT connection to the node.
    fn open(&mut self) -> SocketId {
        self.opened += 1;
        let socket = SocketId(self.opened);
        self.sockets.insert(socket, BytesMut::new());
        self.node().handle_socket(mqtt_socket_opened(socket, first_address_of(1)));
        socket
    }

    fn send(&mut self, socket: SocketId, bytes: &[u8]) {
        self.node().handle_socket(SocketEvent::Received { socket, bytes: bytes.into() });
    }

    fn close(&mut self, socket: SocketId) {
        self.node().handle_socket(SocketEvent::Closed { socket });
    }

    /// Runs the node and its disks for this much simulated time.
    fn run_for(&mut self, span: Duration) {
        let end = self.scheduler.now() + span;
        let mut turns = 0..100_000;
        while self.scheduler.now() < end {
            assert!(turns.next().is_some(), "the node never comes to rest");
            let now = self.server.clocks().read(self.scheduler.now());
            self.node().advance(now).expect("the disks are sound");
            while let Some((socket, action)) = self.node().poll_socket() {
                self.perform(socket, action);
            }
            self.server.start_disk_jobs(&mut self.scheduler, &mut self.random);
            let deadline = self.node().deadline();
            let next = self.server.clocks().true_time_of(deadline, self.scheduler.now()).min(end);
            if let Some(Event::Disk(_, job)) = self.scheduler.next_before(next) {
                match self.server.finish_disk_job(job, &mut self.random) {
                    Some(Input::Disk(group, done)) => self.node().handle_disk(group, done),
                    Some(Input::Maintenance(done)) => self.node().handle_maintenance_outcome(*done),
                    _ => unreachable!("the node is never stopped"),
                }
            }
        }
    }

    /// Carries out the node's action on a socket: keeps what it writes, and checks all of that when it
    /// closes.
    fn perform(&mut self, socket: SocketId, action: SocketAction) {
        match action {
            SocketAction::Write(bytes) => {
                self.sockets
                    .get_mut(&socket)
                    .expect("nothing follows a closing")
                    .extend_from_slice(&bytes);
                self.node().handle_socket(SocketEvent::Written { socket, bytes: bytes.len() });
            }
            SocketAction::Close => {
                let output = self.sockets.remove(&socket).expect("a socket is closed once");
                self.messages += count_messages(output);
            }
            SocketAction::Pause(_) | SocketAction::Respond(_) => {}
        }
    }
}

/// Decodes all that a socket was sent, and counts the PUBLISH packets. Panics at a malformed packet.
fn count_messages(mut output: BytesMut) -> usize {
    // Only MQTT 3.1.1 has a CONNACK of length 2.
    let is_v3 = output.starts_with(b"\x20\x02");
    let mut messages = 0;
    while let Some(&first_byte) = output.first() {
        let is_whole = if is_v3 {
            v3::Codec::default().decode(&mut output).map(|packet| packet.is_some())
        } else {
            v5::Codec::default().decode(&mut output).map(|packet| packet.is_some())
        };
        assert!(is_whole.expect("a broker's packet is sound"));
        messages += usize::from(first_byte >> 4 == PUBLISH_TYPE);
    }
    messages
}

/// Has two MQTT clients follow a script, which may be any bytes at all, and returns how many
/// messages they were sent.
///
/// Panics if the node panics, sends a malformed packet, disturbs a third client, or keeps anything
/// of a connection that has ended.
pub fn play_packets(script: &[u8]) -> usize {
    let mut cluster = SingleNode::start();
    let bystander = cluster.open();
    let mut sockets = [cluster.open(), cluster.open()];
    cluster.send(bystander, b"\x10\x13\0\x04MQTT\x04\x02\0\0\0\x07watcher");
    cluster.run_for(Duration::from_millis(200));
    // Each step takes two bytes. In the first, bit 0 picks the client, bits 2 and 3 the pause after
    // the step, and the high four bits what to do. The second byte is the argument.
    let mut script = script.iter().copied();
    while let (Some(step), Some(value)) = (script.next(), script.next().map(usize::from)) {
        let socket = &mut sockets[usize::from(step & 1)];
        let mut packet = framed(PACKETS[value % PACKETS.len()]);
        match step >> 4 {
            // Send raw bytes from the script.
            0 => packet = script.by_ref().take(value).collect(),
            // Send a packet with one byte changed.
            1 => {
                let offset = usize::from(script.next().unwrap_or(0)) % packet.len();
                packet[offset] = script.next().unwrap_or(0);
            }
            // Wait, and then send any packet.
            2 => cluster.run_for(Duration::from_millis(8 * value as u64)),
            // Reconnect. If bit 1 is set, the old socket stays open.
            _ if step >> 4 == 3 || !cluster.sockets.contains_key(socket) => {
                if step & 2 == 0 {
                    cluster.close(*socket);
                }
                *socket = cluster.open();
                packet = framed(PACKETS[value % CONNECTS]);
            }
            // A socket that has had no CONNACK usually sends a CONNECT.
            _ if cluster.sockets[socket].is_empty() && value % 8 > 0 => {
                packet = framed(PACKETS[value % CONNECTS])
            }
            _ => packet = framed(PACKETS[CONNECTS + value % (PACKETS.len() - CONNECTS)]),
        }
        cluster.send(*socket, &packet);
        cluster.run_for(Duration::from_micros([0, 1, 3000, 20_000][usize::from(step >> 2 & 3)]));
    }
    // The bystander pings, and must then have had exactly a CONNACK and a PINGRESP.
    cluster.send(bystander, &framed(b"\xc0"));
    cluster.run_for(Duration::from_millis(20));
    assert_eq!(
        cluster.sockets.get(&bystander).map(|output| &output[..]),
        Some(&b"\x20\x02\0\0\xd0\0"[..])
    );
    for socket in Vec::from_iter(cluster.sockets.keys().copied()) {
        cluster.close(socket);
    }
    cluster.run_for(Duration::from_secs(2));
    assert_eq!(
        (cluster.node().client_count(), cluster.sockets.len()),
        (0, 0),
        "a connection has outlived its socket"
    );
    cluster.messages
}
