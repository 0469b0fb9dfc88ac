//! The reader of a chaos run's keyed stage, which counts each key's inputs in its state.

use std::time::Duration;

use anyhow::{Result, bail};
use tidings_client::Subscription;

use super::ledger::Ledger;
use super::native::next_sample;
use super::topic::{COUNTED_KEYS, Topic};
use crate::workloads::operator::has_exact_total;

/// Reads the stage's outputs, and checks the total in each. Returns only if something is wrong.
pub async fn follow(mut subscription: Subscription, ledger: &Ledger) -> Result<()> {
    let reader = "keyed totals";
    ledger.open(reader, [(Topic::Totals, Topic::Totals.guarantee())]);
    while let Some(sample) = next_sample(reader, &mut subscription).await? {
        let number = ledger.record(reader, sample.topic(), sample.payload(), Duration::ZERO)?;
        ledger.keyed.record_total(number, has_exact_total(&sample, number, COUNTED_KEYS));
    }
    bail!("{reader}: the subscription ended")
}
