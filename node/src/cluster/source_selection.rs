//! Chooses a broker's source: its own lane replicas, or the peer whose feed it follows.
//!
//! In a zone that has no store, the broker with the lowest id is the zone's forwarder. It follows a
//! store and feeds the zone's other brokers, so that a sample crosses into the zone once.

use std::time::Duration;

use tidings_broker::{Broker, IoContext, Source};
use tidings_protocol::NodeId;

use crate::node_io::NodeIo;

/// Round trips are rounded down to a multiple of this, so that similar ones compare as equal.
const DISTANCE_STEP: Duration = Duration::from_millis(5);

/// What speaks against a peer as the source. The fields are compared in order, the worst first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Drawbacks {
    /// The store that the samples would come from has not caught up.
    is_behind: bool,
    /// The peer or that store is stopping or no longer active, or the lanes are moving off that store.
    is_leaving: bool,
    is_in_another_zone: bool,
    /// The peer is not a store, and only passes a store's feed on.
    is_forwarder: bool,
}

/// The source that `broker` should have now. It keeps its present source unless another is better.
/// `own_is_current` says whether this node's own lane replicas have caught up.
pub fn choose_source(broker: &Broker, own_is_current: bool, io: &NodeIo) -> Source {
    let present = broker.source();
    if io.is_target_store() && (own_is_current || present == Source::Own) {
        return Source::Own;
    }
    let best = best_peer(io);
    let keeps_present = match present {
        // A node that is ceasing to be a store reads its own replicas while it leads a lane, or
        // while no peer has caught up.
        Source::Own => {
            let leads_a_lane = broker.leaders().any(|leader| leader == Some(io.me()));
            io.may_hold_lanes() && (leads_a_lane || best.is_none_or(|(best, _)| best.is_behind))
        }
        Source::Peer(id) => {
            drawbacks(id, io).zip(best).is_some_and(|(present, (best, _))| present <= best)
        }
        Source::None => false,
    };
    if keeps_present { present } else { best.map_or(Source::None, |(_, id)| Source::Peer(id)) }
}

/// The peer with the least drawbacks. Among stores the nearest wins, and among forwarders the lowest id.
fn best_peer(io: &NodeIo) -> Option<(Drawbacks, NodeId)> {
    // Equally near stores are ordered by a hash of both ids, so that each has its share of followers.
    let tie_break = |id: NodeId| (io.me().0 * (2 * id.0 + 1)).wrapping_mul(0x9e37_79b9);
    let distance = |id| {
        let cost = io.mesh.session_cost(id, io.now());
        cost.map_or(u128::MAX, |cost| cost.as_micros() / DISTANCE_STEP.as_micros())
    };
    let trusted = io.mesh.liveness().trusted();
    trusted.filter_map(|(id, _)| Some((drawbacks(id, io)?, id))).min_by_key(|&(drawbacks, id)| {
        let preference =
            if drawbacks.is_forwarder { (0, 0) } else { (distance(id), tie_break(id)) };
        (drawbacks, preference, id)
    })
}

/// Rates a peer as the source. Returns `None` unless the peer reads its own replicas, or may be this
/// zone's forwarder and follows a node that does.
fn drawbacks(id: NodeId, io: &NodeIo) -> Option<Drawbacks> {
    let map = io.map();
    let peer = io.mesh.heartbeat_if_reachable(id)?;
    let store = peer.source?;
    let store_heartbeat =
        io.mesh.heartbeat_if_reachable(store).filter(|own| own.source == Some(store))?;
    let is_in_my_zone = |other| map.zone(other) == map.zone(io.me());
    let is_forwarder = store != id;
    let may_forward =
        id < io.me() && map.zone(id).is_some() && is_in_my_zone(id) && !is_in_my_zone(store);
    if is_forwarder && !may_forward {
        return None;
    }
    Some(Drawbacks {
        is_behind: !store_heartbeat.is_current,
        is_leaving: store_heartbeat.is_stopping
            || peer.is_stopping
            || !map.is_active(id)
            || !map.is_active(store)
            || !map.placement.target.stores.contains(&store),
        is_in_another_zone: !is_in_my_zone(id),
        is_forwarder,
    })
}
