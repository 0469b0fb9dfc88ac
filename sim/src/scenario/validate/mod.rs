//! Refuses a scenario that cannot be simulated or checked. `parse` reports the first problem found.

mod actions;
mod clients;
mod cluster;
mod faults;
mod gateways;
mod history;
mod keyed;
mod members;
mod problem;
mod releases;
mod stages;

pub(super) use self::problem::{Problem, require};
use crate::scenario::Scenario;

/// Checks every table. Later steps rely on the bounds that earlier steps have checked.
pub(super) fn validate(scenario: &Scenario) -> Result<(), Problem> {
    cluster::validate(scenario)?;
    clients::validate(scenario)?;
    gateways::validate_http_clients(scenario)?;
    gateways::validate_devices(scenario)?;
    history::validate(scenario)?;
    keyed::validate(scenario)?;
    actions::validate(scenario)?;
    members::validate(scenario)?;
    releases::validate(scenario)?;
    stages::validate(scenario)?;
    faults::validate(scenario)
}

/// Whether the scenario's joins, removals and upgrades leave a working cluster.
pub(crate) fn has_valid_membership(scenario: &Scenario) -> bool {
    members::validate(scenario).is_ok() && releases::validate(scenario).is_ok()
}

/// Whether the scenario can be simulated and checked.
pub(crate) fn is_valid(scenario: &Scenario) -> bool {
    validate(scenario).is_ok()
}
