//! Publishing. A `Publisher` checks each sample and puts it in its `Outbox`, which has a
//! `FlowQueue` of batches for each flow. Keyed writes go in its `WriteOutbox`, which has an `Outbox`
//! for each lane.

mod batched_writes;
mod draft;
mod flow_queue;
mod outbox;
mod publisher;
mod qos_rules;
mod repeat_check;
mod ticket;
mod write_outbox;
mod write_ticket;
mod written;

pub use draft::{Draft, whole_microseconds};
pub use outbox::Outbox;
pub use publisher::Publisher;
pub use qos_rules::QosRules;
pub use ticket::Ticket;
pub use write_outbox::WriteOutbox;
pub use write_ticket::WriteTicket;
pub use written::Written;
