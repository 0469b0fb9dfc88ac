//! The epochs into which rebuilding a cluster divides its history.

use serde::{Deserialize, Serialize};

use crate::Timestamp;

/// The period that starts when the cluster is rebuilt from a backup or from one surviving node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Epoch {
    /// Samples of the previous epoch that were stamped after this time may have been lost.
    pub intact_through: Timestamp,
    /// The start of the epoch. Every stamp in the epoch is later.
    pub began: Timestamp,
}
