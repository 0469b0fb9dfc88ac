//! Consumer groups: durable subscriptions, standby groups and shared groups.
//!
//! Each lives in the lane that its name hashes to. That lane's leader is its *coordinator*, which
//! saves its cursor, appoints its holder, or shares out its samples. A coordinator responds only
//! from what its lane has applied. Members repeat everything else in their heartbeats, so a new
//! leader needs no handover.
//!
//! A request goes from the client's [`GroupRouter`] to the leader's [`GroupCoordinator`], and there
//! to the group's own `GroupState`.

mod admin_request;
mod backlog;
mod context;
mod coordinator;
mod dead_letter;
mod dispatcher;
mod failures;
mod job_queues;
mod losses;
mod placement;
mod redrive;
mod router;
mod run_reader;
mod state;
mod steps;
mod worker;

pub use self::context::{Caller, GroupOutput};
pub use self::coordinator::GroupCoordinator;
pub use self::router::GroupRouter;
