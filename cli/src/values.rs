//! How durations, times, rates and attributes are written on the command line.

use std::time::{Duration, SystemTime};

use tidings_client::Timestamp;
use tidings_protocol::spelling;
pub use tidings_protocol::spelling::{duration, named_value as attribute};

pub fn show_duration(span: Duration) -> String {
    humantime::format_duration(span).to_string()
}

/// In UTC, to the millisecond.
pub fn show_time(time: Timestamp) -> String {
    humantime::format_rfc3339_millis(time.into()).to_string()
}

/// Its two largest units, in whole seconds.
pub fn show_age(age: Duration) -> String {
    let whole = show_duration(Duration::from_secs(age.as_secs()));
    Vec::from_iter(whole.split(' ').take(2)).join(" ")
}

pub fn time(text: &str) -> Result<Timestamp, String> {
    spelling::time(text, SystemTime::now().into())
}

pub fn since(text: &str) -> Result<Timestamp, String> {
    spelling::since(text, SystemTime::now().into())
}

#[derive(Clone, Copy, Debug)]
pub enum Until {
    Now,
    Time(Timestamp),
}

pub fn until(text: &str) -> Result<Until, String> {
    if text.eq_ignore_ascii_case("now") { Ok(Until::Now) } else { time(text).map(Until::Time) }
}

/// A number per second, as the interval between two.
pub fn rate(text: &str) -> Result<Duration, String> {
    let rate = text.parse().ok().filter(|rate| (1e-6..=1e9).contains(rate));
    rate.map(|rate: f64| Duration::from_secs_f64(1.0 / rate))
        .ok_or_else(|| "a rate is a number of samples per second, above 0".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_may_be_spelled_in_the_usual_ways() {
        let midnight: Timestamp = "2026-12-25T00:00:00Z".parse().unwrap();
        for text in ["2026-12-25", "2026-12-25 00:00:00z", "2026-12-25T01:00:00+01:00"] {
            assert_eq!(since(text), Ok(midnight), "{text}");
        }
        let ago = Timestamp::from(SystemTime::now()) - since("10m ago").unwrap();
        assert_eq!((ago.as_secs_f64() / 60.0).round(), 10.0);
        assert!(since("2026-12-25T00:00:00").unwrap_err().contains("offset"));
    }

    #[test]
    fn an_attribute_keeps_its_spelling() {
        let value = |text| attribute(text).unwrap().1;
        assert_eq!(
            [value("a=true"), value("a=-3"), value("a=4.0")],
            [true.into(), (-3).into(), 4.0.into()]
        );
        assert_eq!(
            [value("a=007"), value("a=inf"), value("a=b=c")],
            ["007".into(), "inf".into(), "b=c".into()]
        );
    }
}
