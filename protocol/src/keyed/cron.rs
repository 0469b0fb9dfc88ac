//! Cron lines, which say when a repeating schedule is due.

use croner::parser::{CronParser, FixedTimeRule, Seconds, Year};
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use crate::Timestamp;
use crate::model::Refusal;

const MAX_LINE_BYTES: usize = 256;

/// A cron line and its time zone, as the user wrote them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CronLine {
    /// Five fields, from the minute to the day of the week, or six that begin with the second.
    pub line: String,
    /// A name from the IANA database, such as `Europe/Berlin`.
    pub time_zone: String,
}

/// A parsed [`CronLine`].
///
/// Daylight saving works as in Vixie cron. A fixed time of day that is skipped is due just after the
/// change, and one that is repeated is due once. A line with `*` or a step in its time follows the clock.
#[derive(Clone, Debug)]
pub struct Cron {
    pattern: croner::Cron,
    time_zone: TimeZone,
}

impl CronLine {
    /// The error says which part is wrong, and gives an example.
    pub fn parse(&self) -> Result<Cron, Refusal> {
        let Self { line, time_zone } = self;
        if line.len().max(time_zone.len()) > MAX_LINE_BYTES {
            return Err(Refusal::Invalid(format!(
                "a cron line or a time zone may have {MAX_LINE_BYTES} bytes"
            )));
        }
        let parser = CronParser::builder()
            .seconds(Seconds::Optional)
            .year(Year::Disallowed)
            .fixed_time_rule(FixedTimeRule::NoWildcard)
            .build();
        let pattern = parser.parse(line).map_err(|error| {
            Refusal::Invalid(format!(
                "bad cron line {line:?}: {}; give the minute, hour, day, month and weekday, as in '0 6 * * *'",
                error.to_string().trim_end_matches('.').escape_debug()
            ))
        })?;
        let time_zone = TimeZone::get(time_zone.trim()).ok().filter(|zone| !zone.is_unknown());
        let time_zone = time_zone.ok_or_else(|| {
            Refusal::Invalid(format!(
                "there is no time zone {:?}; give a name such as Europe/Berlin or UTC",
                self.time_zone
            ))
        })?;
        Ok(Cron { pattern, time_zone })
    }
}

impl Cron {
    /// The first due time that is later than `time`. `None` if there is none, as for 30 February.
    pub fn next_after(&self, time: Timestamp) -> Option<Timestamp> {
        let whole_seconds = (time - Timestamp::START).as_secs() as i64;
        let start = jiff::Timestamp::from_second(whole_seconds).ok()?;
        let start = start.to_zoned_datetime(self.time_zone.clone());
        let next = self.pattern.find_next_occurrence(&start, false).ok()?;
        let next = Timestamp(next.timestamp().as_nanosecond().try_into().ok()?);
        (time < next && next < Timestamp::END).then_some(next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str, time_zone: &str) -> Result<Cron, Refusal> {
        CronLine { line: line.into(), time_zone: time_zone.into() }.parse()
    }

    /// The first due times in Berlin after `start`, each as its day and minute in UTC.
    fn due_times(line: &str, start: &str, count: usize) -> Vec<String> {
        let cron = parse(line, "Europe/Berlin").unwrap();
        let times = std::iter::successors(start.parse().ok(), |&time| cron.next_after(time));
        times.skip(1).take(count).map(|time| time.to_string()[8..16].to_owned()).collect()
    }

    #[test]
    fn a_time_of_day_that_daylight_saving_skips_is_due_just_after_the_change() {
        assert_eq!(due_times("30 2 * * *", "2027-03-27T12:00:00Z", 2), ["28T01:00", "29T00:30"]);
        assert_eq!(due_times("30 2,14 * * *", "2027-03-27T20:00:00Z", 2), ["28T01:00", "28T12:30"]);
    }

    #[test]
    fn a_time_of_day_that_daylight_saving_repeats_is_due_once() {
        assert_eq!(due_times("30 2 * * *", "2027-10-30T12:00:00Z", 2), ["31T00:30", "01T01:30"]);
        assert_eq!(due_times("30 2 * * *", "2027-10-31T01:10:00Z", 1), ["01T01:30"]);
    }

    #[test]
    fn an_hourly_line_is_due_each_hour_across_both_changes() {
        let autumn = due_times("0 * * * *", "2027-10-30T23:30:00.5Z", 3);
        assert_eq!(autumn, ["31T00:00", "31T01:00", "31T02:00"]);
        let spring = due_times("0 * * * *", "2027-03-27T23:30:00Z", 3);
        assert_eq!(spring, ["28T00:00", "28T01:00", "28T02:00"]);
    }

    #[test]
    fn a_day_that_never_comes_has_no_due_time() {
        assert!(due_times("0 0 30 2 *", "2027-01-01T00:00:00Z", 1).is_empty());
    }

    #[test]
    fn a_bad_line_or_zone_is_named_in_its_error() {
        let reason = |line, zone| parse(line, zone).unwrap_err().into_reason();
        assert!(reason("61 * * * *", "UTC").starts_with("bad cron line \"61 * * * *\""));
        assert!(reason("* * *", "UTC").starts_with("bad cron line"));
        assert!(reason("* * * * *", "Mars/Olympus").contains("no time zone \"Mars/Olympus\""));
        assert!(parse(" 0 6 * * mon ", "europe/berlin").is_ok());
    }
}
