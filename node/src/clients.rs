//! The clients that are connected to a node, and what they are told of its standing.

use std::collections::BTreeMap;
use std::time::Duration;

use tidings_broker::Outlet;
use tidings_protocol::wire::{Identity, LinkId, Standing, Stream, ToClient};
use tidings_protocol::{Moment, Rules};

use crate::outside::Outside;

#[derive(Debug)]
pub struct Client {
    pub identity: Identity,
    pub zone: Option<String>,
    pub greeted: bool,
    attached: bool,
}

#[derive(Debug)]
pub struct Clients {
    by_link: BTreeMap<LinkId, Client>,
    attached: u32,
    rules_version: u64,
    standing: Standing,
    /// How long a lane may lack a leader before clients would do better elsewhere.
    patience: Duration,
    /// When that runs out. `None` while every lane has a leader.
    leaderless_until: Option<Moment>,
}

impl Clients {
    pub fn new(patience: Duration, now: Moment) -> Self {
        let (by_link, standing) = Default::default();
        Self {
            by_link,
            attached: 0,
            rules_version: 0,
            standing,
            patience,
            leaderless_until: Some(now + patience),
        }
    }

    pub fn insert(&mut self, link: LinkId, identity: Identity) {
        self.by_link.insert(link, Client { identity, zone: None, greeted: false, attached: false });
    }

    pub fn get(&mut self, link: LinkId) -> Option<&mut Client> {
        self.by_link.get_mut(&link)
    }

    pub fn attach(&mut self, link: LinkId) {
        if let Some(client) = self.by_link.get_mut(&link) {
            self.attached += u32::from(!std::mem::replace(&mut client.attached, true));
        }
    }

    /// Returns whether it was a client's link.
    pub fn remove(&mut self, link: LinkId) -> bool {
        let client = self.by_link.remove(&link);
        client.inspect(|client| self.attached -= u32::from(client.attached)).is_some()
    }

    /// How many use this broker, rather than keeping it on standby.
    pub fn attached(&self) -> u32 {
        self.attached
    }

    pub fn standing(&self) -> &Standing {
        &self.standing
    }

    fn broadcast(&self, message: ToClient, out: &mut Outside) {
        for (&link, _) in self.by_link.iter().filter(|(_, client)| client.greeted) {
            out.send_client(link, Stream::Control, message.clone());
        }
    }

    /// Tells every client if the rules have changed.
    pub fn review_rules(&mut self, rules: &Rules, out: &mut Outside) {
        if std::mem::replace(&mut self.rules_version, rules.version) != rules.version {
            self.broadcast(ToClient::Rules(rules.clone()), out);
        }
    }

    /// Tells every client if the standing has changed. Heartbeats see to it that this is called.
    pub fn review_standing(&mut self, stalled: bool, lanes_have_leaders: bool, out: &mut Outside) {
        let (now, knows_time, peers) = (out.now(), out.knows_time(), &out.peers);
        let until = self.leaderless_until.unwrap_or(now + self.patience);
        self.leaderless_until = (!lanes_have_leaders).then_some(until);
        let serving =
            peers.has_majority() && knows_time && !stalled && (lanes_have_leaders || now < until);
        self.standing.crowd = self.by_link.len() as u32;
        let standing =
            Standing { serving, knows_time, suspects: peers.suspects().collect(), ..self.standing };
        if standing != self.standing {
            self.broadcast(ToClient::Standing(standing.clone()), out);
            self.standing = standing;
        }
    }
}
