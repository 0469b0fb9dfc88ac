//! Load-adaptive replicas (LAAR): where a graph's replicas run, and which are active at which rates.
//!
//! [`plan_replicas`] places the replicas, and then chooses the active ones for that placement. Only
//! completeness ties the input configurations together. So each configuration has a branch and bound
//! of its own (`search`), which finds what each gain in completeness costs there, and a knapsack over
//! the configurations (`combine`) picks the cheapest sum. The same knapsack over the searches' lower
//! bounds proves how far from the best the plan may be.
//!
//! Work is counted in steps and not in time, so the same request always gives the same plan.

mod combine;
mod demand;
mod flow;
mod frontier;
mod greedy;
mod outcome;
mod packing;
mod placer;
mod planner;
mod problem;
mod relaxation;
mod request;
mod search;
mod solver;
#[cfg(test)]
mod tests;
mod verify;

pub use demand::MAX_CONFIGURATIONS;
pub use outcome::{Configuration, NoPlan, Overload, ReplicaPlan, Shortage};
pub use planner::plan_replicas;
pub use request::{Host, Placement, PlanRequest, SWITCHING_SHARE, WorkLimit};
