//! Feature levels, by which a cluster is upgraded one node at a time, with a way back.
//!
//! The cluster map holds the cluster's level. No node stores or sends anything that needs a higher level,
//! so until `tidings cluster finalize` raises it, any node can go back to the previous release.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The first feature level, which a cluster has once its data of format 1 has been migrated.
pub const FIRST_FEATURE_LEVEL: u8 = 2;

/// The feature levels that one release speaks: its own, and the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FeatureLevels {
    /// The lowest level at which the release can run.
    pub oldest: u8,
    /// The release's own level.
    pub newest: u8,
}

impl FeatureLevels {
    /// The levels of this release.
    pub const OWN: Self = Self {
        oldest: FIRST_FEATURE_LEVEL,
        newest: FIRST_FEATURE_LEVEL + cfg!(feature = "next-feature-level") as u8,
    };

    /// Whether a release with these levels can be a member of a cluster at `level`.
    pub fn contains(self, level: u8) -> bool {
        (self.oldest..=self.newest).contains(&level)
    }

    /// Like [`contains`](Self::contains). The error tells the operator which release to install.
    pub fn check(self, level: u8) -> Result<(), String> {
        let advice = if level > self.newest {
            "install the newer release"
        } else if level < self.oldest {
            "install the release before, and run `tidings cluster finalize` first"
        } else {
            return Ok(());
        };
        Err(format!(
            "the cluster is at feature level {level}, and this release knows only {self}; {advice}"
        ))
    }
}

impl Default for FeatureLevels {
    fn default() -> Self {
        Self::OWN
    }
}

impl fmt::Display for FeatureLevels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.oldest == self.newest {
            write!(f, "{}", self.newest)
        } else {
            write!(f, "{} to {}", self.oldest, self.newest)
        }
    }
}
