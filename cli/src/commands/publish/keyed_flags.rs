//! The flags of `pub` that give samples an id or a condition, make them atomic, or schedule them.

use std::time::{Duration, SystemTime};

use clap::ArgGroup;
use tidings_client::{Error, Publish, Stamp, Timestamp};
use tidings_protocol::keyed::{
    CronLine, MAX_ID_BYTES, Timing, check_schedule_name, parse_due_time,
};

use crate::config::values::{self, LastWrite};
use crate::failure::{Failure, Outcome};
use crate::input::{Fields, Template};

#[derive(clap::Args)]
#[command(
    next_help_heading = "Ids, conditions and schedules",
    group(ArgGroup::new("timing").conflicts_with_all(["if_last", "atomic", "period"])),
    group(ArgGroup::new("calendar")),
    group(
        ArgGroup::new("keyed")
            .args(["id", "if_last", "atomic", "delay", "deliver_at", "cron"])
            .multiple(true)
            .conflicts_with_all(["publisher", "sequence"])
    )
)]
pub struct KeyedFlags {
    /// Store the sample once for its topic, however often it is sent. It may hold {field}
    #[arg(long, allow_negative_numbers = true)]
    id: Option<String>,
    /// Store it only if the topic's last conditional write has this stamp, or there is none
    #[arg(long, value_name = "STAMP|none", value_parser = values::last_write)]
    if_last: Option<LastWrite>,
    /// Store all of the lines or rows, or none. An --id with no {field}, and --if-last, are then the batch's
    #[arg(long, requires = "many", conflicts_with = "rate")]
    atomic: bool,
    /// Have the cluster publish it after this long
    #[arg(long, group = "timing", value_name = "DURATION", value_parser = values::duration)]
    delay: Option<Duration>,
    /// Or at a time, such as 2026-12-25T09:00:00Z, or 'tomorrow 9am' with --time-zone
    #[arg(long, groups = ["timing", "calendar"], value_name = "TIME")]
    deliver_at: Option<String>,
    /// Or repeatedly, by a line such as '0 6 * * *'. A line of six fields begins with the second
    #[arg(long, groups = ["timing", "calendar"], value_name = "LINE")]
    cron: Option<String>,
    /// The zone of --cron or --deliver-at, such as Europe/Berlin [default for --cron: UTC]
    #[arg(long, value_name = "NAME", requires = "calendar", conflicts_with = "delay")]
    time_zone: Option<String>,
    /// The schedule's name; using it again replaces the schedule. It may hold {field} [default: a
    /// new name, which is printed]
    #[arg(long, value_name = "NAME", requires = "timing")]
    schedule: Option<String>,
}

impl KeyedFlags {
    /// Whether any of the flags is given.
    pub fn is_any_given(&self) -> bool {
        self.id.is_some() || self.if_last.is_some() || self.atomic || self.is_scheduled()
    }

    pub fn is_atomic(&self) -> bool {
        self.atomic
    }

    fn is_scheduled(&self) -> bool {
        self.delay.is_some() || self.deliver_at.is_some() || self.cron.is_some()
    }

    /// Whether the samples become schedules whose names the user has not chosen.
    pub fn makes_up_names(&self) -> bool {
        self.is_scheduled() && self.schedule.is_none()
    }

    /// Parses the flags, and refuses what is wrong whatever the cluster. `is_per_line` says whether each
    /// line is a sample. `now` is cluster time, if that is known.
    pub fn parse(&self, is_per_line: bool, now: Option<Timestamp>) -> Outcome<KeyedOptions> {
        let parse = |flag, text: &Option<String>| {
            let template = text.as_deref().map(|text| Template::name(flag, text));
            template.transpose().map_err(Failure::invalid)
        };
        let id = parse("--id", &self.id)?;
        let schedule = parse("--schedule", &self.schedule)?;
        let fixed_id = id.as_ref().and_then(Template::plain);
        let fixed_name = schedule.as_ref().and_then(Template::plain);
        if fixed_id.is_some_and(|id| !(1..=MAX_ID_BYTES).contains(&id.len())) {
            return Err(Failure::invalid(format!("an id is from 1 to {MAX_ID_BYTES} bytes")));
        }
        if let Some(name) = fixed_name {
            check_schedule_name(name).map_err(Error::from)?;
        }
        if is_per_line && !self.atomic {
            if fixed_id.is_some() {
                return Err(Failure::invalid(
                    "every line would have the same --id; take it from a field, as in --id '{order}', or add --atomic to make it the id of all lines together",
                ));
            }
            if fixed_name.is_some() {
                return Err(Failure::invalid(
                    "every line would replace the schedule of the line before; take the name from a field, as in --schedule 'cart-{id}', or leave --schedule out",
                ));
            }
            if self.if_last.is_some() {
                return Err(Failure::invalid(
                    "--if-last would hold for the first line only; add --atomic to make it the condition of all lines together",
                ));
            }
        }
        let timing = self.timing(now.unwrap_or_else(|| SystemTime::now().into()))?;
        let is_batch_id = self.atomic && fixed_id.is_some();
        Ok(KeyedOptions {
            batch_id: fixed_id.filter(|_| is_batch_id).map(str::to_owned),
            id: id.filter(|_| !is_batch_id),
            condition: self.if_last.map(|LastWrite(stamp)| stamp),
            timing,
            schedule,
        })
    }

    fn timing(&self, now: Timestamp) -> Outcome<Option<Timing>> {
        let time_zone = self.time_zone.as_deref();
        if let Some(time) = &self.deliver_at {
            return parse_due_time(time, time_zone, now).map(Some).map_err(Failure::invalid);
        }
        let Some(line) = &self.cron else { return Ok(self.delay.map(Timing::After)) };
        let cron = CronLine { line: line.clone(), time_zone: time_zone.unwrap_or("UTC").into() };
        if cron.parse().map_err(Error::from)?.next_after(now).is_none() {
            return Err(Failure::invalid(format!(
                "the cron line {line:?} is never due; check its day and month"
            )));
        }
        Ok(Some(Timing::Cron(cron)))
    }
}

/// What the [`KeyedFlags`] ask for.
pub struct KeyedOptions {
    /// The id of an atomic batch as a whole.
    pub batch_id: Option<String>,
    /// The id of each sample.
    id: Option<Template>,
    /// What the first sample's topic must have as its last conditional write.
    condition: Option<Option<Stamp>>,
    timing: Option<Timing>,
    schedule: Option<Template>,
}

impl KeyedOptions {
    pub fn has_condition(&self) -> bool {
        self.condition.is_some()
    }

    /// The time of `--deliver-at`, unless that was given as a duration.
    pub fn due_time(&self) -> Option<Timestamp> {
        match self.timing {
            Some(Timing::At(due)) => Some(due),
            _ => None,
        }
    }

    /// Adds the options to this run's `nth` sample, counted from 0, whose payload has these `fields`.
    pub fn apply<'a>(
        &self,
        mut sample: Publish<'a>,
        fields: &Fields<'_>,
        nth: u64,
    ) -> Result<Publish<'a>, String> {
        if let Some(id) = &self.id {
            sample = sample.id(id.fill_name(fields, "the id")?);
        }
        if let Some(last) = self.condition.filter(|_| nth == 0) {
            sample = sample.if_last(last);
        }
        if let Some(name) = &self.schedule {
            sample = sample.schedule(name.fill_name(fields, "the schedule's name")?);
        }
        Ok(match &self.timing {
            None => sample,
            Some(Timing::After(delay)) => sample.delay(*delay),
            Some(Timing::At(due)) => sample.deliver_at(*due),
            Some(Timing::Cron(cron)) => {
                sample.cron(cron.line.clone()).time_zone(cron.time_zone.clone())
            }
        })
    }
}
