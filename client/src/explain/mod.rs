//! `Client::explain`: why a subscriber did or did not get a sample.
//!
//! Brokers log nothing for each sample, so the answer is worked out in the client. `history`
//! fetches the samples, `subscribers` fetches the subscriber's options and cursor, and `diagnosis`
//! weighs one against the other. `group_fate` follows retries, dead letters and redrives,
//! `background` tells of a sample's schedule or key, and `schedules` finds the samples that are not
//! there yet. `gather` runs those steps.

mod background;
mod diagnosis;
mod gather;
mod group_fate;
mod history;
mod schedules;
mod subscribers;
mod types;

pub use types::{Explanation, Sought, Subscriber, Verdict};
