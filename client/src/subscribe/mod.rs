//! Subscribing: the builder, the running subscription, and the steps that a holder commits.

mod builder;
mod group_options;
mod keyed_state;
mod step;
mod subscription;

pub use builder::{Subscribe, matches};
pub use keyed_state::KeyedState;
pub use step::{OutputQos, Step};
pub use subscription::Subscription;
