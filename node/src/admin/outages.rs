//! Works out from the event log when each node was down, and when nothing is known, for the
//! dashboard's timeline. It holds no state.

use std::time::Duration;

use tidings_broker::IoContext;
use tidings_coordinator::EventLog;
use tidings_protocol::Timestamp;
use tidings_protocol::vitals::{EventKind, Outage};

use crate::node_io::NodeIo;

/// Outages that ended longer ago than this are left out.
const MAX_AGE: Duration = Duration::from_secs(24 * 3600);
const MAX_OUTAGES: usize = 200;

/// The outages of the last day, oldest first. An outage that names no node is a span for which the event
/// log cannot say who was down.
pub fn outages(event_log: &EventLog, io: &NodeIo) -> Vec<Outage> {
    let mut all = recorded_outages(event_log);
    // With no majority nothing is recorded, and a silent node may only be out of this node's reach.
    for id in io.mesh.liveness().suspects() {
        let name = io.map().name(id);
        if !all.iter().any(|outage| outage.to.is_none() && outage.node.as_ref() == Some(&name)) {
            let silence = io.mesh.liveness().suspected_for(id, io.now()).unwrap_or_default();
            all.push(open_outage(Some(&name), io.time() - silence, io.mesh.has_store_majority()));
        }
    }
    all.retain(|outage| outage.to.is_none_or(|to| io.time() - to < MAX_AGE));
    // Past the limit, the oldest that have ended are replaced by one span with no record.
    let excess = all.len().saturating_sub(MAX_OUTAGES);
    if excess > 0 {
        let mut left_out = open_outage(None, Timestamp::START, false);
        left_out.to = Some(all[excess].from);
        let unended = Vec::from_iter(all.drain(..excess).filter(|outage| outage.to.is_none()));
        all.splice(0..0, [left_out].into_iter().chain(unended));
    }
    all
}

/// Pairs each event that begins an outage with the event that ends it.
fn recorded_outages(event_log: &EventLog) -> Vec<Outage> {
    let mut all: Vec<Outage> = Vec::new();
    let kinds = [EventKind::Down, EventKind::Up, EventKind::Unrecorded, EventKind::Recording];
    for event in event_log.of_kinds(&kinds) {
        let is_about_node = matches!(event.kind, EventKind::Down | EventKind::Up);
        let node = is_about_node.then_some(event.node.as_str());
        if matches!(event.kind, EventKind::Down | EventKind::Unrecorded) {
            all.push(open_outage(node, event.time, is_about_node));
        } else if let Some(last) = all.iter_mut().rfind(|outage| outage.node.as_deref() == node) {
            last.to.get_or_insert(event.time);
        }
    }
    all
}

/// An outage that has not ended. `is_certain` says that the node is known to have been down.
fn open_outage(node: Option<&str>, from: Timestamp, is_certain: bool) -> Outage {
    let mut outage = Outage::default();
    outage.node = node.map(str::to_owned);
    outage.from = from;
    outage.known = is_certain;
    outage
}
