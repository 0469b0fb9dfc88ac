//! Owns the table of native clients that have signed in.
//!
//! A client is attached if it uses this broker. Otherwise it keeps its link on standby, in case the
//! broker that it does use fails.

use std::collections::BTreeMap;

use tidings_broker::IoContext;
use tidings_protocol::wire::{Hello, LinkId, Stream, ToClient};
use tidings_protocol::{Moment, NodeId, Rules};

use crate::node_io::NodeIo;

/// The record of one native client.
#[derive(Debug, Default)]
pub struct Connection {
    pub zone: Option<String>,
    /// The name of the broker that the client's user asked for.
    pub chosen_broker: Option<String>,
    /// The broker that the client uses while it keeps this one on standby.
    pub primary_broker: Option<NodeId>,
    /// The random `caller` id in the client's last seek or deletion of a durable subscription or group. A
    /// repeat has the same id, and so is not put in the event log again.
    pub last_recorded_caller: u64,
    /// When the client was last sent a change of the broker's status.
    pub status_sent_at: Moment,
    /// Whether the client has been asked to move for balance. It is not asked twice, since it may
    /// be unable to reach any other broker.
    pub was_asked_to_move: bool,
    /// The client is not asked to move to its own zone before this.
    pub stays_until: Moment,
    /// When the client began to use this broker. `None` while it keeps this broker on standby.
    attached_at: Option<Moment>,
}

impl Connection {
    pub fn is_attached(&self) -> bool {
        self.attached_at.is_some()
    }

    /// Whether the client may be sent to another broker: it is attached to the broker called
    /// `own_name`, and its user did not ask for that broker.
    pub fn is_movable(&self, own_name: &str) -> bool {
        self.is_attached() && self.chosen_broker.as_deref() != Some(own_name)
    }
}

/// The native clients of this node, by link.
#[derive(Debug, Default)]
pub struct Connections {
    by_link: BTreeMap<LinkId, Connection>,
    attached_count: u32,
    /// The version of the QoS rules that was last sent to all clients.
    rules_version: u64,
}

impl Connections {
    /// Adds a client that has signed in. It counts as on standby until it attaches.
    pub fn insert(&mut self, link: LinkId, Hello { zone, broker: chosen_broker, .. }: Hello) {
        self.by_link.insert(link, Connection { zone, chosen_broker, ..Connection::default() });
    }

    /// Forgets the client on `link`, if it is a native one.
    pub fn remove(&mut self, link: LinkId) {
        if let Some(client) = self.by_link.remove(&link) {
            self.attached_count -= u32::from(client.is_attached());
        }
    }

    /// Records that the client on `link` now uses this broker.
    pub fn attach(&mut self, link: LinkId, now: Moment) {
        if let Some(client) = self.by_link.get_mut(&link) {
            self.attached_count += u32::from(!client.is_attached());
            client.attached_at = Some(now);
        }
        debug_assert!(self.attached_count <= self.count());
    }

    pub fn get(&self, link: LinkId) -> Option<&Connection> {
        self.by_link.get(&link)
    }

    pub fn get_mut(&mut self, link: LinkId) -> Option<&mut Connection> {
        self.by_link.get_mut(&link)
    }

    pub fn iter(&self) -> impl Iterator<Item = (LinkId, &Connection)> {
        self.by_link.iter().map(|(&link, client)| (link, client))
    }

    /// Every client in the order of its link id, so the newest comes last.
    pub fn iter_mut(&mut self) -> impl DoubleEndedIterator<Item = (LinkId, &mut Connection)> {
        self.by_link.iter_mut().map(|(&link, client)| (link, client))
    }

    /// The link of each attached client, with when that client attached.
    pub fn attach_times(&self) -> impl Iterator<Item = (LinkId, Moment)> {
        self.iter().filter_map(|(link, client)| Some((link, client.attached_at?)))
    }

    /// How many clients there are, attached or on standby.
    pub fn count(&self) -> u32 {
        self.by_link.len() as u32
    }

    pub fn attached_count(&self) -> u32 {
        self.attached_count
    }

    /// Sends the QoS rules to every client, if they have changed since the last call.
    pub fn send_rules_if_changed(&mut self, rules: &Rules, io: &mut NodeIo) {
        if std::mem::replace(&mut self.rules_version, rules.version) != rules.version {
            self.send_to_all(&ToClient::Rules(rules.clone()), io);
        }
    }

    pub fn send_to_all(&self, message: &ToClient, io: &mut NodeIo) {
        for &link in self.by_link.keys() {
            io.send_client(link, Stream::Control, message.clone());
        }
    }
}
