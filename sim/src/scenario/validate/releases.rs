//! Validates that a scenario's upgrades and roll-backs let its `finalize` action succeed.

use std::time::Duration;

use super::problem::{Problem, require};
use crate::scenario::{ActionKind, FaultKind, Scenario};

/// The cluster judges a node by the release that it last reported. A node that was rolled back has this long
/// to report that.
const REPORTING_TIME: Duration = Duration::from_secs(1);

/// Checks that a scenario which finalizes leaves every node with the next release, and rolls none back
/// too late.
pub(super) fn validate(scenario: &Scenario) -> Result<(), Problem> {
    let Some(n) = scenario.actions.iter().position(|action| action.kind == ActionKind::Finalize)
    else {
        return Ok(());
    };
    for node in 0..scenario.nodes {
        let installs = scenario.faults.iter().filter(|fault| {
            matches!(fault.kind, FaultKind::Upgrade | FaultKind::RollBack)
                && scenario.nodes_named(&fault.targets).contains(&node)
        });
        require(
            installs
                .max_by_key(|fault| fault.at)
                .is_some_and(|last| last.kind == FaultKind::Upgrade),
            format!("action.{n}.kind"),
            format!("finalize needs every node to end up upgraded, and n{} does not", node + 1),
        )?;
    }
    let mut roll_backs = scenario.faults.iter().filter(|fault| fault.kind == FaultKind::RollBack);
    require(
        roll_backs.all(|fault| fault.ends(scenario) + REPORTING_TIME <= scenario.actions[n].at.0),
        format!("action.{n}.at"),
        format!("must be at least {REPORTING_TIME:?} after the end of the last roll-back"),
    )
}
