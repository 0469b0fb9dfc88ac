//! A shared group's back-off, what its members can say of a sample, and redrives.

mod backoff;
mod exec;
mod redrive;

use std::time::Duration;

use tidings_client::{Client, Subscribe, Timestamp};

use crate::rig::Cluster;

/// Far longer than a test may take.
const HOUR: Duration = Duration::from_secs(3600);

/// A member of the group `g`, which reads `jobs/+` and in which nothing times out.
fn member(client: &Client) -> Subscribe<'_> {
    client.subscribe("jobs/+").group("g").ack_timeout(HOUR).since(Timestamp::START)
}

/// The index of the node that coordinates the group `g`.
fn coordinator(cluster: &Cluster) -> usize {
    let home = tidings_protocol::wire::home_lane("g", 6).index();
    let leader = cluster.json(&["lanes"])[home]["leader"].take();
    cluster.nodes.iter().position(|node| leader == *node.name).unwrap_or(0)
}
