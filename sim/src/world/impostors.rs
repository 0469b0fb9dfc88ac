//! Copies of removed nodes that try to get back into the cluster, and the check that no member lets them.
//!
//! An impostor has all that its node had, but no other node's key. It dials only the members that know of
//! the removal, since the others cannot tell it from the node.

use std::collections::BTreeMap;

use bytes::Bytes;
use tidings_node::PeerFrame;
use tidings_protocol::access::NodeClaim;
use tidings_protocol::wire::{LinkId, Links, NetAction, Stream};
use tidings_protocol::{ClusterMap, Limits, NodeId};

use super::network::{Network, name_of};
use super::scheduler::HostId;
use crate::check::{Rule, Violation};

/// The version of the map that an impostor sends. A member that takes the frame adopts that map.
const FORGED_VERSION: u64 = 1 << 48;

/// The links that impostors have opened.
#[derive(Default)]
pub struct Impostors {
    /// For each member, the links that it has yet to handle, each with a description of its impostor.
    links: BTreeMap<HostId, Vec<(LinkId, String)>>,
}

impl Impostors {
    /// Has a copy of `removed` dial `member`, whose map is `map`, once in each disguise. Returns how many
    /// links it opens, which is none unless the member is in reach and knows of the removal.
    pub fn dial(
        &mut self,
        removed: HostId,
        member: HostId,
        map: &ClusterMap,
        network: &mut Network<'_>,
    ) -> u64 {
        let (Some(own), Some(member_id)) = (network.claim(removed), network.node_id(member)) else {
            return 0;
        };
        let paths = network.paths();
        let is_cut = paths.between(removed, member).is_cut || paths.between(member, removed).is_cut;
        if is_cut
            || !network.is_running(member)
            || !map.has_removed(own.id)
            || map.member(member_id).is_none()
        {
            return 0;
        }
        let disguises = disguises(own, member_id, map);
        let count = disguises.len() as u64;
        let forgery = forged_map(map);
        for (disguise, claim) in disguises {
            let link = network.intrude(removed, member, claim, forgery.clone());
            let description = format!("a copy of n{} under {disguise}", removed + 1);
            self.links.entry(member).or_default().push((link, description));
        }
        count
    }

    /// Checks that the member has closed the impostors' links, and has taken nothing from them. The member
    /// must have handled all its inputs, and `map` is the one that it has now.
    pub fn check(
        &mut self,
        member: HostId,
        map: &ClusterMap,
        network: &Network<'_>,
    ) -> Result<(), Violation> {
        let links = self.links.remove(&member).unwrap_or_default();
        let breach = match links.iter().find(|(link, _)| network.has_link(member, *link)) {
            Some((_, impostor)) => format!("kept its link to {impostor}"),
            None if map.version >= FORGED_VERSION => "had a map that an impostor made".to_owned(),
            None => return Ok(()),
        };
        Err(Violation { rule: Rule::Impostor, detail: format!("n{} {breach}", member + 1) })
    }
}

/// What the holder of the claim `own` can prove to the member `to`, each with a description. The holder can
/// name any id, and endorse its own key for that id.
fn disguises(own: &NodeClaim, to: NodeId, map: &ClusterMap) -> Vec<(String, NodeClaim)> {
    let own = NodeClaim { has_format_1_key: true, ..own.clone() };
    let endorsers = [&[(own.id, own.key)], &own.endorsers[..]].concat();
    let under = |id| NodeClaim { id, endorsers: endorsers.clone(), ..own.clone() };
    let mut disguises = vec![
        ("its own id".to_owned(), own.clone()),
        ("a new id".to_owned(), under(NodeId(map.last_id.0 + 1))),
    ];
    for member in map.members.iter().filter(|member| member.id != to) {
        disguises.push((format!("the id of {}", member.name), under(member.id)));
    }
    disguises
}

/// The bytes of a frame with a map that is newer than any that the cluster will make.
fn forged_map(map: &ClusterMap) -> Vec<Bytes> {
    let forged = ClusterMap { version: FORGED_VERSION, ..map.clone() };
    // These links lead nowhere, and only frame the message.
    let mut links = Links::new(&Limits::default());
    let link = links.dial(name_of(0));
    links.send(link, Stream::Control, PeerFrame::Map(forged.into()));
    let mut bytes = Vec::new();
    while let Some(action) = links.poll_action() {
        if let NetAction::Write { chunks, .. } = action {
            bytes.extend(chunks);
        }
    }
    assert!(!bytes.is_empty(), "a frame is written at once");
    bytes
}
