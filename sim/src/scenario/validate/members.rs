//! Validates the nodes' roles, and the faults that add nodes to the cluster or remove them.

use tidings_protocol::Roles;

use super::problem::{Problem, require};
use crate::scenario::{FaultKind, Scenario};

/// Checks that the nodes which join later are the last ones, that a broker and a coordinator remain
/// after all removals, and that each impostor copies a node that is removed.
pub(super) fn validate(scenario: &Scenario) -> Result<(), Problem> {
    require(
        scenario.coordinators < scenario.nodes,
        "coordinators",
        "must leave a node to be a broker",
    )?;
    let founders = scenario.founders();
    let removed = scenario.nodes_with_fault(FaultKind::Remove);
    let keeps_node_other_than = |roles| {
        (0..scenario.nodes)
            .any(|node| !removed.contains(&node) && scenario.roles_of_node(node) != roles)
    };
    for (n, fault) in scenario.faults.iter().enumerate() {
        let check = |holds, reason| require(holds, format!("fault.{n}.targets"), reason);
        match fault.kind {
            FaultKind::Join => check(
                founders > 0
                    && scenario.nodes_named(&fault.targets).iter().all(|&node| node >= founders),
                "the nodes that join must be the last, and not all",
            )?,
            FaultKind::Remove => check(
                keeps_node_other_than(Roles::Broker) && keeps_node_other_than(Roles::Coordinator),
                "a broker and a coordinator must be left",
            )?,
            FaultKind::Impostor => check(
                scenario.nodes_named(&fault.targets).iter().all(|node| removed.contains(node)),
                "an impostor is a copy of a node that a `remove` fault removes",
            )?,
            _ => {}
        }
    }
    Ok(())
}
