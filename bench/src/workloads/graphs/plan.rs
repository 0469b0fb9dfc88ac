//! The parts of `bench graphs`, and the size of one run.

use anyhow::{Result, bail};

use crate::error::InvalidInput;

/// The stage with many keys is compared with one that has this many.
pub(super) const FEW_KEYS: u64 = 1000;
const MAX_KEYS: u64 = 2_000_000;
const MAX_PAYLOAD_BYTES: usize = 16 << 10;

/// One part of the benchmark.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum GraphsPart {
    /// Kill agents, and time the gaps in their operators' outputs
    Takeover,
    /// A keyed stage's rate with a thousand keys and with very many
    Keys,
    /// An operator with an SLA whose load outgrows its agent, and falls again
    Scaling,
    /// No replicas, static replicas and load-adaptive ones, under peaks
    Replicas,
}

/// How much a run of [`Graphs`](super::Graphs) does.
#[derive(Clone, Copy, Debug)]
pub struct GraphsPlan {
    /// How many times an agent is killed.
    pub kills: u32,
    /// How many keys the larger stage has.
    pub keys: u64,
    /// How many peaks the replicas are compared over. A calm follows each.
    pub peaks: u32,
    /// The size of each payload, which is at least 8.
    pub payload_bytes: usize,
    /// Whether each phase is cut short. Such a run is audited, but its figures are not judged.
    pub is_quick: bool,
}

impl GraphsPlan {
    /// The usual sizes for a full or a quick run.
    pub fn new(payload_bytes: usize, is_quick: bool) -> Self {
        let (kills, keys, peaks) = if is_quick { (2, 3000, 1) } else { (10, 1_000_000, 2) };
        Self { kills, keys, peaks, payload_bytes, is_quick }
    }

    /// Fails with advice if the plan cannot be run.
    pub(super) fn validate(&self) -> Result<()> {
        if !(FEW_KEYS..=MAX_KEYS).contains(&self.keys) {
            bail!(InvalidInput(format!("--keys is from {FEW_KEYS} to {MAX_KEYS}")));
        }
        if self.kills < 2 || self.peaks == 0 {
            bail!(InvalidInput("--kills is at least 2, and --peaks at least 1".into()));
        }
        if self.payload_bytes > MAX_PAYLOAD_BYTES {
            bail!(InvalidInput("graphs takes a --size of 16 KiB at most".into()));
        }
        Ok(())
    }
}
