//! Internal to Tidings: the client's state machines, which do no I/O.
//!
//! `tidings-client` drives a [`Core`] over the real network, and the simulator drives the same code
//! over a simulated one. The gateways use the parts directly: an [`Outbox`] to publish, a
//! [`SubscriptionReader`] to subscribe, and a [`WriteOutbox`] and [`PendingReads`] for keyed writes.
//!
//! | Module | Owns |
//! | --- | --- |
//! | `client` | [`Core`], which routes between the parts below. |
//! | `key_follower` | [`KeyFollower`], which loads and follows a stage's keys through a `Core`. |
//! | `connection` | The connections to brokers, failover, and control requests. |
//! | `publish` | Samples and keyed writes, from the call until their outcome is known. |
//! | `keyed` | The options that make a publish a keyed write, and reads of keys and schedules. |
//! | `subscribe` | One plain subscription, from the broker's messages to the application. |
//! | `group` | Membership of a durable subscription or group. |
//! | `subscriptions` | The table of all of a client's subscriptions. |
//! | `sample`, `event`, `error` | The values that the application sees. |

mod client;
mod connection;
mod error;
mod event;
mod group;
mod key_follower;
mod keyed;
mod publish;
mod sample;
mod subscribe;
mod subscriptions;

pub use client::Core;
pub use connection::{Config, ResponseSlot, Timing};
pub use error::{Conflict, Error, bad_topic, client_closed, unexpected_response};
pub use event::Event;
pub use group::{KeyChanges, StepDraft, StepOutput};
pub use key_follower::KeyFollower;
pub use keyed::{KeyedOptions, PendingReads, ReadTicket, new_sample};
pub use publish::{Draft, Outbox, QosRules, Ticket, WriteOutbox, WriteTicket, Written};
pub use sample::{
    Acknowledger, Delivered, MemberRole, PendingConfirmation, Sample, return_unstarted,
};
pub use subscribe::{After, ConnectionTimes, GroupIntent, Item, Membership, Request};
pub use subscriptions::SubscriptionReader;
