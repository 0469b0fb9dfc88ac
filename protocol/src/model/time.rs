//! The two kinds of time: [`Moment`], from the monotonic clock that runs timers, and [`Timestamp`],
//! the calendar time that stamps and expiry use.

use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

/// Gives a count of nanoseconds saturating arithmetic with durations.
macro_rules! nanosecond_arithmetic {
    ($name:ident) => {
        impl Add<Duration> for $name {
            type Output = Self;
            fn add(self, span: Duration) -> Self {
                Self(self.0.saturating_add(nanoseconds(span)))
            }
        }

        impl Sub<Duration> for $name {
            type Output = Self;
            fn sub(self, span: Duration) -> Self {
                Self(self.0.saturating_sub(nanoseconds(span)))
            }
        }

        impl Sub for $name {
            type Output = Duration;
            fn sub(self, earlier: Self) -> Duration {
                Duration::from_nanos(self.0.saturating_sub(earlier.0))
            }
        }
    };
}

/// The span in nanoseconds, saturating at `u64::MAX`.
fn nanoseconds(span: Duration) -> u64 {
    span.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// A reading of one process's monotonic clock, in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Moment(pub u64);

impl Moment {
    /// The deadline of a timer that is not running.
    pub const NEVER: Self = Self(u64::MAX);
}

/// Nanoseconds since 1970 in UTC, written in RFC 3339.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Timestamp(pub u64);

nanosecond_arithmetic!(Moment);
nanosecond_arithmetic!(Timestamp);

impl Timestamp {
    /// Before every sample.
    pub const START: Self = Self(0);
    /// After every sample.
    pub const END: Self = Self(u64::MAX);

    /// One nanosecond earlier.
    #[must_use]
    pub fn previous(self) -> Self {
        Self(self.0.saturating_sub(1))
    }

    /// The given number of nanoseconds later.
    #[must_use]
    pub fn plus(self, nanoseconds: u32) -> Self {
        Self(self.0.saturating_add(nanoseconds.into()))
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        Self::START + time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
    }
}

impl From<Timestamp> for SystemTime {
    fn from(time: Timestamp) -> Self {
        Self::UNIX_EPOCH + (time - Timestamp::START)
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = jiff::Timestamp::from_nanosecond(self.0.into()).map_err(|_| fmt::Error)?;
        write!(f, "{time:.9}")
    }
}

impl FromStr for Timestamp {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let time = jiff::Timestamp::from_str(text).map_err(|error| error.to_string())?;
        Ok(Self(time.as_nanosecond().clamp(0, u64::MAX.into()) as u64))
    }
}

/// Both of a node's own clocks, read together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Now {
    /// The monotonic clock, which runs the timers.
    pub moment: Moment,
    /// The wall clock, which may jump. Cluster time is derived from the nodes' wall clocks.
    pub wall: Timestamp,
}
