//! When a shared group tries a sample again: the group's back-off, and what a member may ask for
//! instead.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::Refusal;

/// How long a sample waits after each of its failures. The last step repeats.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<Duration>")]
pub struct Backoff(Vec<Duration>);

impl Backoff {
    /// The longest that one step, or a member's own delay, may be.
    pub const MAX_DELAY: Duration = Duration::from_secs(7 * 24 * 3600);
    const MAX_STEPS: usize = 32;

    /// A back-off with these steps. Fails if there are none or too many, or if one is too long.
    pub fn new(steps: impl IntoIterator<Item = Duration>) -> Result<Self, Refusal> {
        let steps = Vec::from_iter(steps.into_iter().take(Self::MAX_STEPS + 1));
        Self::try_from(steps).map_err(Refusal::Invalid)
    }

    /// The back-off that retries at once.
    pub fn none() -> Self {
        Self(vec![Duration::ZERO])
    }

    /// The waits in order. There is at least one.
    pub fn steps(&self) -> &[Duration] {
        &self.0
    }

    /// The wait, before jitter, after a sample's `nth` failure, counted from 1.
    pub fn step(&self, nth: u32) -> Duration {
        self.0[(nth as usize).clamp(1, self.0.len()) - 1]
    }
}

/// With the default number of attempts, a sample that keeps failing is a dead letter after about a
/// minute.
impl Default for Backoff {
    fn default() -> Self {
        Self([1, 5, 15, 40].map(Duration::from_secs).into())
    }
}

impl TryFrom<Vec<Duration>> for Backoff {
    type Error = String;

    fn try_from(steps: Vec<Duration>) -> Result<Self, String> {
        if !(1..=Self::MAX_STEPS).contains(&steps.len()) {
            return Err(format!(
                "a back-off has from 1 to {} steps, of which the last repeats; a step of 0 retries at once",
                Self::MAX_STEPS
            ));
        }
        if steps.iter().any(|&step| step > Self::MAX_DELAY) {
            return Err("a step of a back-off may be 7 days at most".into());
        }
        Ok(Self(steps))
    }
}

impl fmt::Display for Backoff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.0.iter().map(|step| format!("{step:?}"))).join(","))
    }
}

/// When a sample whose attempt has failed is tried again, if it has attempts left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Retry {
    /// After the group's back-off.
    Backoff,
    /// After this delay, which the member has chosen.
    After(Duration),
    /// The sample becomes a dead letter now.
    Never,
    /// The member has died or left. The first time, another member gets the sample at once, and
    /// after that the back-off applies.
    HandOn,
}

/// A member's word that its attempt at a sample has failed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkRefusal {
    /// What a dead letter would give as its reason.
    pub reason: String,
    /// When to try the sample again.
    pub retry: Retry,
}

impl WorkRefusal {
    const MAX_REASON_CHARACTERS: usize = 256;

    /// A refusal with the first 256 characters of `reason`.
    pub fn new(reason: &str, retry: Retry) -> Self {
        Self { reason: reason.chars().take(Self::MAX_REASON_CHARACTERS).collect(), retry }
    }
}

/// A refusal for this reason, after which the group's back-off applies.
impl From<String> for WorkRefusal {
    fn from(reason: String) -> Self {
        Self::new(&reason, Retry::Backoff)
    }
}
