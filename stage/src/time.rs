//! The time by which windows close and timers fire: a stamp's, or the one in an input's field.

use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidings_client::Timestamp;

const SECOND: i128 = 1_000_000_000;
const MILLISECOND: i128 = 1_000_000;
/// A number from here on is in milliseconds. As seconds it would be after the year 5000, and as
/// milliseconds it is in 1973.
const MIN_MILLISECONDS: u64 = 100_000_000_000;

/// Nanoseconds since 1970 in UTC. Unlike a stamp, it may be earlier than that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(pub i128);

impl Time {
    /// Before every time, with room left for arithmetic with any duration.
    pub const MIN: Self = Self(i128::MIN / 4);
    /// After every time, with the same room.
    pub const MAX: Self = Self(i128::MAX / 4);

    /// The nearest time that a stamp can have.
    pub fn to_timestamp(self) -> Timestamp {
        Timestamp(self.0.clamp(0, u64::MAX.into()) as u64)
    }

    /// Reads a decimal number of Unix seconds or milliseconds, without the rounding of a float.
    fn from_number(text: &str) -> Option<Self> {
        let (sign, digits) = text.strip_prefix('-').map_or((1, text), |digits| (-1, digits));
        let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
        if !whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        let whole: u64 = whole.parse().ok()?;
        let mut unit = if whole < MIN_MILLISECONDS { SECOND } else { MILLISECOND };
        let mut nanoseconds = i128::from(whole) * unit;
        for digit in fraction.bytes() {
            unit /= 10;
            nanoseconds += i128::from(digit - b'0') * unit;
        }
        let time = Self(sign * nanoseconds);
        time.to_calendar().map(|_| time)
    }

    /// `None` outside the years -9999 to 9999.
    fn to_calendar(self) -> Option<jiff::Timestamp> {
        let seconds = i64::try_from(self.0.div_euclid(SECOND)).ok()?;
        jiff::Timestamp::new(seconds, self.0.rem_euclid(SECOND) as i32).ok()
    }
}

impl From<Timestamp> for Time {
    fn from(time: Timestamp) -> Self {
        Self(time.0.into())
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0 + span.as_nanos() as i128)
    }
}

impl Sub<Duration> for Time {
    type Output = Self;

    fn sub(self, span: Duration) -> Self {
        Self(self.0 - span.as_nanos() as i128)
    }
}

impl FromStr for Time {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let in_calendar = || text.parse().ok().map(jiff::Timestamp::as_nanosecond).map(Self);
        Self::from_number(text).or_else(in_calendar).ok_or_else(|| {
            let beginning: String = text.chars().take(60).collect();
            format!(
                "{beginning:?} is no time in RFC 3339, such as 2026-12-25T16:55:26Z, or in Unix seconds or milliseconds"
            )
        })
    }
}

impl fmt::Display for Time {
    /// Writes RFC 3339, or Unix seconds for a time that no calendar has.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.to_calendar() {
            Some(time) => time.fmt(f),
            None => (self.0 / SECOND).fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_of_a_time_is_read_exactly() {
        let read = |text: &str| text.parse::<Time>().map(|time| time.to_string());
        for text in ["1700000000.123", "1700000000123", "2023-11-14T23:13:20.123+01:00"] {
            assert_eq!(read(text).unwrap(), "2023-11-14T22:13:20.123Z");
        }
        assert_eq!(read("-0.5").unwrap(), "1969-12-31T23:59:59.5Z");
        assert_eq!(read("1556-01-23T00:00:00Z").unwrap(), "1556-01-23T00:00:00Z");
        for bad in ["", "-", "true", "2023-11-14", "2023-11-14T22:13:20", "1700000000123456"] {
            assert!(read(bad).is_err(), "{bad}");
        }
    }
}
