//! Parses the time at which a sample is to be delivered, as people write it.

use std::time::Duration;

use jiff::civil::{Date, Time};
use jiff::tz::{Offset, TimeZone};

use super::schedule::Timing;
use crate::Timestamp;
use crate::model::spelling::duration;

const EXAMPLES: &str = "a time looks like 2026-12-25T09:00:00Z, '2026-12-25 09:00 Europe/Berlin', 'tomorrow 9am UTC' or 'in 10m'";

/// Parses `now`, a duration from now, `@SECONDS` since 1970, or a day and a time of day. The error is a
/// message for the user.
///
/// The day is a date, `today` or `tomorrow`. Without one, a time of day is its next occurrence after
/// `now`. A time of day needs an offset or a zone, in the text or in `time_zone`. A day alone is its
/// midnight, by default in UTC.
pub fn parse_due_time(
    text: &str,
    time_zone: Option<&str>,
    now: Timestamp,
) -> Result<Timing, String> {
    let text = text.trim();
    let time_zone = time_zone.map(zone_named).transpose()?;
    let timing = match (parse_without_zone(text), time_zone) {
        (Some(_), Some(_)) => Err("it is the same in every time zone, so give none".into()),
        (Some(timing), None) => timing,
        (None, time_zone) => parse_calendar_time(text, time_zone, now).map(Timing::At),
    };
    timing.map_err(|problem| format!("bad time {text:.80?}: {problem}"))
}

/// Parses the forms to which no time zone applies. `None` if the text has another form.
fn parse_without_zone(text: &str) -> Option<Result<Timing, String>> {
    if text.eq_ignore_ascii_case("now") {
        return Some(Ok(Timing::After(Duration::ZERO)));
    }
    if text.ends_with("ago") && duration(text.trim_end_matches("ago")).is_ok() {
        return Some(Err(format!("it is in the past; {EXAMPLES}")));
    }
    if let Some(seconds) = text.strip_prefix('@') {
        let nanoseconds = seconds.parse().ok().and_then(|n: u64| n.checked_mul(1_000_000_000));
        let time = nanoseconds.map(|nanoseconds| Timing::At(Timestamp(nanoseconds)));
        return Some(time.ok_or_else(|| "after @ come whole seconds since 1970".into()));
    }
    if let Some(span) = strip_word(text, "in ").or(text.strip_prefix('+')) {
        return Some(duration(span).map(Timing::After));
    }
    duration(text).ok().map(|span| Ok(Timing::After(span)))
}

fn parse_calendar_time(
    text: &str,
    given_zone: Option<TimeZone>,
    now: Timestamp,
) -> Result<Timestamp, String> {
    let (text, named_zone) = split_zone(text)?;
    let (day, rest) = split_day(text)?;
    let (clock, offset) = split_offset(rest)?;
    if day.is_none() && clock.is_empty() {
        return Err(EXAMPLES.into());
    }
    let time = if clock.is_empty() { Time::midnight() } else { parse_clock(clock)? };
    let zones = Vec::from_iter([offset, named_zone, given_zone].into_iter().flatten());
    let zone = match zones.first() {
        Some(zone) => zone.clone(),
        None if clock.is_empty() => TimeZone::UTC,
        None => {
            return Err(
                "give its time zone, such as Europe/Berlin or UTC, or an offset such as +01:00"
                    .into(),
            );
        }
    };
    let out_of_range = |_| "it is too far in the future".to_owned();
    let now = jiff::Timestamp::from_nanosecond(now.0.into()).map_err(out_of_range)?;
    let local_now = zone.to_datetime(now);
    let date = match day {
        Some(Day::Date(date)) => date,
        Some(Day::Today) => local_now.date(),
        None if time > local_now.time() => local_now.date(),
        Some(Day::Tomorrow) | None => local_now.date().tomorrow().map_err(out_of_range)?,
    };
    let due = zone.to_ambiguous_timestamp(date.to_datetime(time));
    if due.is_ambiguous() && !clock.is_empty() {
        return Err(
            "the clocks change then, so it comes twice or never; give an offset such as +01:00"
                .into(),
        );
    }
    let due = due.compatible().map_err(out_of_range)?;
    if zones.iter().any(|other| other.to_offset(due) != zone.to_offset(due)) {
        return Err("its own offset or zone disagrees with the time zone; give only one".into());
    }
    let nanoseconds = u64::try_from(due.as_nanosecond());
    nanoseconds.map(Timestamp).map_err(|_| "its year must be from 1970 to 2553".into())
}

enum Day {
    Today,
    Tomorrow,
    Date(Date),
}

/// The text after `word`, which may be in any case.
fn strip_word<'a>(text: &'a str, word: &str) -> Option<&'a str> {
    let (start, rest) = text.split_at_checked(word.len())?;
    start.eq_ignore_ascii_case(word).then_some(rest.trim_start())
}

fn zone_named(name: &str) -> Result<TimeZone, String> {
    TimeZone::get(name.trim()).ok().filter(|zone| !zone.is_unknown()).ok_or_else(|| {
        format!("there is no time zone {name:.80?}; give a name such as Europe/Berlin or UTC")
    })
}

/// Takes a zone's name from the end of the text, where it is a word or is in square brackets.
fn split_zone(text: &str) -> Result<(&str, Option<TimeZone>), String> {
    let is_name = |word: &str| {
        ["UTC", "GMT"].iter().any(|name| word.eq_ignore_ascii_case(name))
            || word.contains('/') && word.starts_with(char::is_alphabetic)
    };
    let bracketed = text.strip_suffix(']').and_then(|text| text.rsplit_once('['));
    match bracketed.or(text.rsplit_once(' ').filter(|(_, word)| is_name(word))) {
        Some((rest, name)) => Ok((rest.trim_end(), Some(zone_named(name)?))),
        None => Ok((text, None)),
    }
}

/// Takes the day from the start of the text.
fn split_day(text: &str) -> Result<(Option<Day>, &str), String> {
    let (day, rest) = if let Some(rest) = strip_word(text, "today") {
        (Day::Today, rest)
    } else if let Some(rest) = strip_word(text, "tomorrow") {
        (Day::Tomorrow, rest)
    } else if let Some((date, rest)) = text.split_at_checked("2026-12-25".len())
        && date.as_bytes()[4] == b'-'
    {
        let date = date.parse().map_err(|_| format!("there is no day {date:?}; {EXAMPLES}"))?;
        (Day::Date(date), rest.trim_start_matches(['T', 't', ' ']))
    } else {
        return Ok((None, text));
    };
    Ok((Some(day), strip_word(rest, "at ").unwrap_or(rest)))
}

/// Takes `Z`, or an offset such as `+01:00`, from the end of a time of day.
fn split_offset(text: &str) -> Result<(&str, Option<TimeZone>), String> {
    let Some(at) = text.find(['+', '-', 'Z', 'z']) else { return Ok((text, None)) };
    let (clock, offset) = text.split_at(at);
    // The start of 1970 at an offset is that many seconds before its start in UTC.
    let start = format!("1970-01-01T00:00:00{offset}").parse::<jiff::Timestamp>().ok();
    let offset = start.and_then(|start| Offset::from_seconds(-start.as_second() as i32).ok());
    Ok((clock.trim_end(), Some(TimeZone::fixed(offset.ok_or(EXAMPLES)?))))
}

/// Parses a time of day such as `9:00`, `21:30:15.5` or `9pm`.
fn parse_clock(text: &str) -> Result<Time, String> {
    let text = text.to_ascii_lowercase();
    let (text, added_hours) = match (text.strip_suffix("am"), text.strip_suffix("pm")) {
        (Some(text), _) => (text.trim_end(), Some(0)),
        (_, Some(text)) => (text.trim_end(), Some(12)),
        _ => (text.as_str(), None),
    };
    let (hour, rest) = match (text.split_once(':'), added_hours) {
        (Some(parts), _) => parts,
        (None, Some(_)) => (text, "00"),
        (None, None) => return Err(EXAMPLES.into()),
    };
    let hour = match (hour.parse::<u8>(), added_hours) {
        (Ok(hour @ 1..=12), Some(added)) => hour % 12 + added,
        (Ok(hour), None) => hour,
        _ => return Err(EXAMPLES.into()),
    };
    format!("{hour:02}:{rest}").parse().map_err(|_| EXAMPLES.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    const BERLIN: Option<&str> = Some("Europe/Berlin");

    fn parse(text: &str, time_zone: Option<&str>) -> Result<Timing, String> {
        parse_due_time(text, time_zone, "2026-12-24T12:00:00Z".parse().unwrap())
    }

    fn at(time: &str) -> Result<Timing, String> {
        Ok(Timing::At(time.parse().unwrap()))
    }

    #[test]
    fn one_time_may_be_written_in_many_ways() {
        for (text, time_zone) in [
            ("2026-12-25T08:00:00.000Z", None),
            (" 2026-12-25 08:00z ", None),
            ("2026-12-25 09:00:00 +0100", None),
            ("2026-12-25T03:00-05:00", None),
            ("2026-12-25 8:00 utc", None),
            ("2026-12-25 09:00 Europe/Berlin", None),
            ("2026-12-25 2am America/Chicago", None),
            ("2026-12-25T09:00+01:00[Europe/Berlin]", None),
            ("@1798185600", None),
            ("2026-12-25T09:00", BERLIN),
            ("2026-12-25T09:00+01:00", BERLIN),
            ("Tomorrow at 9 AM", BERLIN),
            ("9:00", BERLIN),
        ] {
            assert_eq!(parse(text, time_zone), at("2026-12-25T08:00:00Z"), "{text}");
        }
    }

    #[test]
    fn a_day_alone_is_its_midnight_and_a_time_alone_is_its_next_occurrence() {
        assert_eq!(parse("2026-12-25", None), at("2026-12-25T00:00:00Z"));
        assert_eq!(parse("tomorrow", BERLIN), at("2026-12-24T23:00:00Z"));
        assert_eq!(parse("1:30pm", BERLIN), at("2026-12-24T12:30:00Z"));
        assert_eq!(parse("12pm", BERLIN), at("2026-12-25T11:00:00Z"));
    }

    #[test]
    fn a_duration_counts_forward() {
        for text in ["10m", "in 10 minutes", "+600s"] {
            assert_eq!(parse(text, None), Ok(Timing::After(Duration::from_secs(600))), "{text}");
        }
    }

    #[test]
    fn a_time_that_is_unclear_is_refused_with_advice() {
        for (text, time_zone, advice) in [
            ("10m ago", None, "in the past"),
            ("10m", BERLIN, "every time zone"),
            ("2026-12-25 09:00", None, "give its time zone"),
            ("2026-12-25 09:00", Some("Mars/Olympus"), "no time zone"),
            ("2026-12-25T09:00Z", BERLIN, "disagrees"),
            ("2027-03-28 02:30", BERLIN, "clocks change"),
            ("2027-10-31 02:30", BERLIN, "clocks change"),
            ("2027-02-30", None, "no day"),
            ("9999-01-01", None, "year"),
            ("01/02/2027", None, "looks like"),
            ("1798185600", None, "looks like"),
            ("13pm", BERLIN, "looks like"),
            ("日本語の時刻です", None, "looks like"),
            ("", None, "looks like"),
        ] {
            let error = parse(text, time_zone).unwrap_err();
            assert!(error.contains(advice), "{text}: {error}");
        }
    }
}
