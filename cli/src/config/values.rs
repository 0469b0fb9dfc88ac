//! Parsers for the durations, times, stamps, rates and attributes that flags take.

use std::collections::BTreeSet;
use std::time::Duration;

use tidings_client::{Client, Stamp, StampError, Timestamp, Value};
pub use tidings_protocol::spelling::{When, duration, named_value as attribute, since, time};

use crate::connection::with_request_timeout;
use crate::failure::{Failure, Outcome};

/// Turns a flag's time into a timestamp. A duration ago counts from cluster time, whatever the
/// clock of this host says.
pub async fn resolve(when: When, client: &Client) -> Outcome<Timestamp> {
    match when {
        When::At(time) => Ok(time),
        When::Ago(_) => Ok(when.resolve(with_request_timeout(client.time()).await?)),
    }
}

/// [`resolve`] for a flag that may be absent.
pub async fn resolve_optional(when: Option<When>, client: &Client) -> Outcome<Option<Timestamp>> {
    match when {
        Some(when) => resolve(when, client).await.map(Some),
        None => Ok(None),
    }
}

/// The value of `sub --until`.
#[derive(Clone, Copy, Debug)]
pub enum Until {
    Now,
    Time(When),
}

/// Parses the value of `sub --until`: `now`, a time, or a duration ago.
pub fn until(text: &str) -> Result<Until, String> {
    if text.eq_ignore_ascii_case("now") { Ok(Until::Now) } else { time(text).map(Until::Time) }
}

/// The value of `pub --if-last`. `None` stands for a topic that has had no conditional write.
#[derive(Clone, Copy, Debug)]
pub struct LastWrite(pub Option<Stamp>);

/// Parses the value of `pub --if-last`: a stamp, or `none`.
pub fn last_write(text: &str) -> Result<LastWrite, String> {
    if text.trim().eq_ignore_ascii_case("none") {
        return Ok(LastWrite(None));
    }
    let stamp = unquoted_stamp(text);
    let stamp = stamp.map_err(|error| format!("{error}. For a topic's first write, give none"))?;
    Ok(LastWrite(Some(stamp)))
}

/// Parses the revision of a key.
pub fn revision(text: &str) -> Result<Stamp, String> {
    unquoted_stamp(text).map_err(|error| {
        format!("{error}. A revision is the stamp that `kv put` and `kv get --json` print")
    })
}

/// Parses a stamp, which may still have the quotes of a JSON string or an ETag.
fn unquoted_stamp(text: &str) -> Result<Stamp, StampError> {
    text.trim().trim_matches('"').parse()
}

/// Fails if two of the values of `--attribute` have the same name.
pub fn check_distinct(attributes: &[(String, Value)]) -> Outcome {
    let mut names = BTreeSet::new();
    match attributes.iter().find(|(name, _)| !names.insert(name)) {
        Some((name, _)) => Err(Failure::invalid(format!("the attribute {name:?} is given twice"))),
        None => Ok(()),
    }
}

/// Parses a number of samples per second, and returns the interval between two samples.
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
            assert_eq!(since(text), Ok(When::At(midnight)), "{text}");
        }
        assert_eq!(since("10m ago"), Ok(When::Ago(Duration::from_secs(600))));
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
