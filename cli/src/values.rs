//! How durations, times, rates and attributes are written on the command line.

use std::time::{Duration, SystemTime};

use serde_json::json;
use tidings_client::{Timestamp, Value};

/// A span such as `250ms`, `10m` or `7d`.
pub fn duration(text: &str) -> Result<Duration, String> {
    let century = Duration::from_secs(100 * 365 * 86_400);
    match humantime::parse_duration(text) {
        Ok(span) if span > century => Err("a duration is at most 100 years".into()),
        parsed => {
            parsed.map_err(|error| format!("{error}; a duration looks like 250ms, 10m or 7d"))
        }
    }
}

pub fn show_duration(span: Duration) -> String {
    humantime::format_duration(span).to_string()
}

/// RFC 3339, a date in UTC, or a duration ago.
pub fn time(text: &str) -> Result<Timestamp, String> {
    let text = text.trim();
    if let Ok(ago) = duration(text.strip_suffix("ago").unwrap_or(text).trim_end()) {
        return Ok(Timestamp::from(SystemTime::now()) - ago);
    }
    let midnight = if text.len() == "2026-12-25".len() { "T00:00:00Z" } else { "" };
    format!("{text}{midnight}").parse().map_err(|problem| {
        format!("{problem}; a time looks like 2026-12-25T16:55:26Z, 2026-12-25 or 10m (ago)")
    })
}

pub fn since(text: &str) -> Result<Timestamp, String> {
    if text.eq_ignore_ascii_case("start") { Ok(Timestamp::START) } else { time(text) }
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

/// `NAME=VALUE`. The value is a boolean or a number only if that changes nothing of how it reads.
pub fn attribute(text: &str) -> Result<(String, Value), String> {
    let parts = text.split_once('=').filter(|(name, _)| !name.is_empty());
    let (name, text) = parts.ok_or("it should look like NAME=VALUE")?;
    let integer = text.parse().ok().filter(|number: &i64| number.to_string() == text);
    let float = text
        .parse()
        .ok()
        .filter(|number: &f64| number.is_finite() && format!("{number:?}") == text);
    let typed = text
        .parse()
        .ok()
        .map(Value::Boolean)
        .or(integer.map(Value::Integer))
        .or(float.map(Value::Float));
    Ok((name.to_owned(), typed.unwrap_or_else(|| text.into())))
}

pub fn as_json(value: &Value) -> serde_json::Value {
    match value {
        Value::Boolean(boolean) => json!(boolean),
        Value::Integer(integer) => json!(integer),
        Value::Float(float) => json!(float),
        Value::Text(text) => json!(text),
        _ => json!(null),
    }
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
