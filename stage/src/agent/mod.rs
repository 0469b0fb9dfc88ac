//! Runs graphs on a cluster: the agent, its controller, and the commands that change what they run.
//!
//! All of them work through the documents of [`tidings_graph::documents`]. The documents only say where
//! stages should run. That each input counts once rests on the stages' fences, so an agent with an old
//! view does no harm.
//!
//! | Part | Owns |
//! | --- | --- |
//! | `run` | An agent from its start to its end. |
//! | `rights`, `lease` | What its user must be allowed, and its name. |
//! | `bucket` | Reading, following and writing the documents. |
//! | `workload`, `copy` | The stages that the plans give it. |
//! | `meter`, `reports` | What it says of them. |
//! | `placement` | The planner's inputs, for the controller and for admission. |
//! | `controller` | What one agent does for all. |
//! | `commands` | Applying, resetting and deleting a graph. |

mod bucket;
mod commands;
mod controller;
mod copy;
#[cfg(test)]
mod examples;
mod lease;
mod meter;
mod placement;
mod reports;
mod rights;
mod run;
mod workload;

pub use bucket::read_documents;
pub use commands::{Applied, apply_graph, assist_controller, delete_graph, reset_graph};
pub use run::{AgentOptions, run_agent};
