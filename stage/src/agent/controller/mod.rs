//! The controller: the one agent that places operators, switches replicas and sees changes through.
//!
//! It is the active member of a standby group among the agents. It keeps nothing that the next could not
//! work out from the documents, and every write of its has a condition, so two at once do no harm.
//!
//! | Part | Owns |
//! | --- | --- |
//! | `election` | Becoming the controller, and its tasks while it is. |
//! | `context` | What those tasks share. |
//! | `placer`, `scaler` | When a graph is planned again, and when an operator spreads. |
//! | `changes`, `drain` | The phases of a change, a reset or a deletion. |
//! | `rates` | Counting the sources, and the configuration in force. |

mod changes;
mod context;
mod drain;
mod election;
mod placer;
mod rates;
mod scaler;

pub use changes::{awaited_agent, delete_documents, delete_stages};
pub use context::Controller;
pub use election::stand_for_election;
