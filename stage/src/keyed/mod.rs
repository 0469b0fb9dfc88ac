//! Keys, windows, timers and queues: what lies between a stage's inputs and its program's jobs.
//!
//! Nothing here does I/O or reads a clock. Inputs go through the `Intake`, then for a keyed stage
//! through the `Sequencer`, and their outcomes gather in a `PendingStep`.
//!
//! | Part | Owns |
//! | --- | --- |
//! | `intake`, `queue`, `upstreams` | The inputs that wait for their turn, and how far the senders are complete. |
//! | `timeline` | The stage's time, and the one order of its inputs and closed windows. |
//! | `windows`, `rows` | The open windows in time, and each key's join and window by count. |
//! | `sequencer`, `calls` | What the program may be asked next, and the order in which answers are stored. |
//! | `turns`, `states` | The program's state and timers for each key. |
//! | `store`, `record_names` | The names and values of the keys that steps store. |
//! | `step` | The outcomes that make up the next step, and when it is due. |

mod calls;
mod entry;
mod intake;
mod queue;
mod record_names;
mod rows;
mod sequencer;
mod states;
mod step;
mod store;
mod timeline;
mod turns;
mod upstreams;
mod windows;

pub use calls::Ticket;
pub use entry::{Arrival, Entry};
pub use intake::Intake;
pub use sequencer::{SavedTime, Sequencer};
pub use step::PendingStep;
pub use store::Keys;
