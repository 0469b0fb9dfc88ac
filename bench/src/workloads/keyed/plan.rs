//! The size of one run of `bench keyed`.

use std::time::Duration;

use anyhow::{Result, bail};

use crate::error::InvalidInput;

const MIN_COUNT: u64 = 100;
/// One lane holds all keys, and one all ids. This many are within the default limits of a lane.
const MAX_COUNT: u64 = 2_000_000;
const MAX_FIRING: u64 = 2_000_000;

/// How much a run of [`Keyed`](super::Keyed) stores and fires.
#[derive(Clone, Copy, Debug)]
pub struct KeyedPlan {
    /// How many keys there are, and as many ids and pending schedules.
    pub count: u64,
    /// The size of each value and payload, which is at least 8.
    pub payload_bytes: usize,
    /// How many further schedules come due each second.
    pub rate: u32,
    /// For how long they do.
    pub duration: Duration,
}

impl KeyedPlan {
    /// How many schedules fire.
    pub(super) fn firing_count(&self) -> u64 {
        (self.duration.as_secs_f64() * f64::from(self.rate)) as u64
    }

    /// Fails with advice if the plan cannot be run.
    pub fn validate(&self) -> Result<()> {
        if !(MIN_COUNT..=MAX_COUNT).contains(&self.count) {
            bail!(InvalidInput(format!(
                "--count is from {MIN_COUNT} to {MAX_COUNT}, and with --tenfold at least {}",
                10 * MIN_COUNT
            )));
        }
        if !(1..=MAX_FIRING).contains(&self.firing_count()) {
            bail!(InvalidInput(format!(
                "--rate times --duration must make from 1 to {MAX_FIRING} schedules"
            )));
        }
        Ok(())
    }
}
