//! The flags of `tidings run` for keys, partitions and windows in time.

use std::time::Duration;

use clap::value_parser;
use tidings_stage::{MAX_PARTITIONS, Plan, TimeWindow};

use crate::config::values;

/// How a stage splits and groups its inputs.
#[derive(clap::Args)]
#[command(next_help_heading = "Keys and time")]
pub struct KeyFlags {
    /// Give each value of this attribute or JSON field its own state, join and window
    #[arg(long, value_name = "FIELD")]
    key: Option<String>,
    /// Split the keys into this many partitions, which the stage's copies share [default: 1]
    #[arg(long, value_name = "N", requires = "key", value_parser = value_parser!(u32).range(1..=i64::from(MAX_PARTITIONS)))]
    partitions: Option<u32>,
    /// Give it a JSON array of the inputs in each span of this length, once that has passed
    #[arg(long, value_name = "DURATION", group = "time_window", value_parser = values::duration)]
    tumble: Option<Duration>,
    /// The same for overlapping windows, one of which starts at each step, as in 1m/10s
    #[arg(long, value_name = "DURATION/STEP", group = "time_window", value_parser = slide)]
    slide: Option<TimeWindow>,
    /// The same for runs of inputs, each of which ends with a pause this long
    #[arg(long, value_name = "GAP", group = "time_window", value_parser = values::duration)]
    session: Option<Duration>,
    /// Take an input's time from this field, in RFC 3339 or Unix seconds or milliseconds [default: its stamp]
    #[arg(long, value_name = "FIELD")]
    time: Option<String>,
    /// Keep a window open until time has passed its end by this much. Later inputs go to $late/NAME [default: 0s]
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    lateness: Option<Duration>,
    /// An input whose time is further ahead of its stamp closes windows only up to that stamp [default: 1d]
    #[arg(long, value_name = "DURATION", requires = "time", value_parser = values::duration)]
    max_ahead: Option<Duration>,
}

fn slide(text: &str) -> Result<TimeWindow, String> {
    let (size, step) =
        text.split_once('/').ok_or("give a window's length and its step, as in 1m/10s")?;
    Ok(TimeWindow::Slide { size: values::duration(size)?, step: values::duration(step)? })
}

impl KeyFlags {
    /// Returns `plan` with these flags' settings.
    pub fn add_to(&self, plan: Plan) -> Plan {
        Plan {
            key: self.key.clone(),
            partitions: self.partitions.unwrap_or(1),
            time_window: (self.tumble.map(TimeWindow::Tumble))
                .or(self.slide)
                .or(self.session.map(TimeWindow::Session)),
            time_field: self.time.clone(),
            lateness: self.lateness.unwrap_or_default(),
            max_ahead: self.max_ahead.unwrap_or(plan.max_ahead),
            ..plan
        }
    }
}
