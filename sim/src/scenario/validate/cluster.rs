//! Validates a scenario's top-level keys, and its tables for nodes, machines and the network.

use super::problem::{Problem, require};
use crate::scenario::Scenario;

/// Checks that counts, timings and chances of loss are in range, that links join known zones, and that no
/// zone is named like a node or a client, since a fault's targets may name either.
pub(super) fn validate(scenario: &Scenario) -> Result<(), Problem> {
    require((1..=63).contains(&scenario.nodes), "nodes", "must be from 1 to 63")?;
    require((1..=10_000).contains(&scenario.runs), "runs", "must be from 1 to 10,000")?;
    require(!scenario.duration.0.is_zero(), "duration", "must be above zero")?;
    require((1..=64).contains(&scenario.node.lanes), "node.lanes", "must be from 1 to 64")?;
    scenario.node.limits.validate().or_else(|reason| require(false, "node.limits", reason))?;
    scenario.node.failover.validate().or_else(|reason| require(false, "node.failover", reason))?;
    let is_unlike_host_name = |zone: &String| {
        zone.strip_prefix(['n', 'p', 's', 'k']).is_none_or(|rest| rest.parse::<u32>().is_err())
    };
    require(
        scenario.zones.iter().all(is_unlike_host_name),
        "zones",
        "cannot be named like a node or a client",
    )?;
    let is_chance = |loss: f64| (0.0..=0.9).contains(&loss);
    require(is_chance(scenario.network.loss), "network.loss", "must be from 0 to 0.9")?;
    for (n, link) in scenario.links.iter().enumerate() {
        for zone in &link.between {
            require(
                scenario.zones.contains(zone) || scenario.has_client_in(zone),
                format!("link.{n}.between"),
                format!("there is no zone {zone:?}"),
            )?;
        }
        require(
            link.loss.is_none_or(is_chance),
            format!("link.{n}.loss"),
            "must be from 0 to 0.9",
        )?;
    }
    require(scenario.machine.slice > 0, "machine.slice", "must be above zero")
}
