//! Tells the lanes which broker processes are running. MQTT connections send no heartbeats of their
//! own, so a lane's leader closes the MQTT sessions of a process that is not running.

use tidings_broker::{Incarnation, IoContext};

use crate::base::{NodeConfig, Replicas};
use crate::node_io::NodeIo;

/// Has each lane that this node leads review its MQTT sessions, and mark as disconnected those whose
/// broker process has gone. Called at each heartbeat.
///
/// A broker that has not been heard for an election timeout has lost its MQTT connections, or is
/// about to close them.
pub fn review_mqtt_sessions(config: &NodeConfig, replicas: &mut Replicas, io: &NodeIo) {
    if !io.knows_time() {
        return;
    }
    let is_running = |(node, incarnation): Incarnation| {
        (node, incarnation) == (config.me, config.short_incarnation())
            || io
                .mesh
                .heartbeat_if_reachable(node)
                .is_some_and(|peer| peer.incarnation == incarnation)
    };
    let timeout = config.timing.election_timeout();
    let clocks = (io.now(), io.time(), io.age_lag());
    for lane in replicas.lane_ids() {
        replicas.broker.lane(lane).review_mqtt_sessions(&is_running, timeout, clocks);
    }
}
