//! `tidings sub`

mod output;
mod qos;

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use tidings_client::{After, Client, Error, Event, Subscribe, Subscription, Timestamp};
use tidings_protocol::{Limits, wire};
use tokio::time::Instant;

pub use self::output::as_json;
use self::output::{Format, Output};
use self::qos::QosFlags;
pub use self::qos::request_qos;
use crate::connection::{Connection, load_context};
use crate::failure::{Failure, Outcome, Status};
use crate::terminal::note;
use crate::values::{self, Until};

/// How long past its timeout the command waits for a full pipe.
const PIPE_GRACE: Duration = Duration::from_millis(500);

/// Print the samples that match, live or from history
#[derive(clap::Args)]
#[command(after_help = "Examples:
  tidings sub 'quakes/#' --filter 'mag >= 4.5'
  tidings sub 'sensors/+' --since 10m --until now -v
  tidings sub 'orders/#' --after \"$CURSOR\" --json")]
pub struct Sub {
    /// Topics, where + stands for one level and a last # for any number
    #[arg(required = true, value_name = "PATTERN")]
    patterns: Vec<String>,
    /// Take only samples of which this is true, such as "mag >= 4.5 AND net = 'ak'"
    #[arg(long, value_name = "EXPR", allow_hyphen_values = true)]
    filter: Option<String>,
    /// Begin with history: all of it, or from a time, a date in UTC, or a duration ago
    #[arg(long, value_name = "start|TIME", value_parser = values::since)]
    since: Option<Timestamp>,
    /// Begin after a `cursor` or an `executed_through` that --json printed
    #[arg(long, value_name = "STAMP|CURSOR", conflicts_with = "since")]
    after: Option<After>,
    /// Exit after what was acknowledged before now, or by that time
    #[arg(long, value_name = "now|TIME", value_parser = values::until)]
    until: Option<Until>,
    /// Exit after this many samples
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Exit with status 3 after this long
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    timeout: Option<Duration>,
    /// Print each topic before its payload
    #[arg(short, long)]
    verbose: bool,
    /// Print each sample and event as a JSON object
    #[arg(long, conflicts_with = "verbose")]
    json: bool,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    qos: QosFlags,
}

impl Sub {
    pub async fn run(self, context: Option<PathBuf>) -> Outcome {
        wire::parse_interest(&self.patterns, self.filter.as_deref(), &Limits::CEILING)
            .map_err(Error::from)?;
        if let (Some(Until::Time(end)), None) = (self.until, &self.after)
            && end < self.since.unwrap_or(SystemTime::now().into())
        {
            return Err(Failure::invalid(
                "--until is before the start, which is now unless --since is given",
            ));
        }
        let deadline = self.timeout.map(|timeout| Instant::now() + timeout);
        let client = self.connection.open(load_context(context)?, self.timeout).await?;
        let mut subscription = self.request(&client).open()?;
        let mut output = Output::new(match (self.json, self.verbose) {
            (true, _) => Format::Json,
            (false, true) => Format::TopicAndPayload,
            (false, false) => Format::Payload,
        });
        if let Some(deadline) = deadline {
            tokio::spawn(async move {
                tokio::time::sleep_until(deadline + PIPE_GRACE).await;
                note("error: the timeout ran out while the output was blocked");
                std::process::exit(Status::Unreachable as i32);
            });
        }
        let mut written = 0;
        let outcome = tokio::select! {
            biased;
            () = tokio::time::sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => None,
            outcome = self.copy(&client, &mut subscription, &mut output, &mut written) => Some(outcome),
        };
        let flushed = output.flush();
        client.close().await;
        let timed_out = || {
            Failure::new(
                Status::Unreachable,
                format!("the timeout ran out after {written} samples"),
            )
        };
        outcome.unwrap_or_else(|| Err(timed_out())).and(flushed.map_err(Failure::from))
    }

    fn request<'a>(&self, client: &'a Client) -> Subscribe<'a> {
        let first = self.qos.apply(client.subscribe(&self.patterns[0]));
        let mut request = self.patterns[1..].iter().fold(first, Subscribe::pattern);
        request = self.filter.iter().fold(request, Subscribe::filter);
        request = self.since.into_iter().fold(request, Subscribe::since);
        request = self.after.clone().into_iter().fold(request, Subscribe::after);
        match self.until {
            Some(Until::Now) => request.until_now(),
            Some(Until::Time(time)) => request.until(time),
            None => request,
        }
    }

    async fn copy(
        &self,
        client: &Client,
        from: &mut Subscription,
        to: &mut Output,
        written: &mut u64,
    ) -> Outcome {
        loop {
            let event = tokio::select! {
                biased;
                event = from.next() => event,
                () = std::future::ready(()) => {
                    to.flush()?;
                    from.next().await
                }
            };
            match event.transpose()? {
                Some(Event::Sample(sample)) => {
                    to.sample(&sample)?;
                    *written += 1;
                }
                Some(Event::Subscribed) => {
                    let (patterns, broker) = (self.patterns.join(" "), client.broker());
                    note(format_args!(
                        "subscribed to {patterns} on {} (reliability {}, order {})",
                        broker.as_deref().unwrap_or("a broker"),
                        from.reliability(),
                        from.order()
                    ));
                }
                Some(event) => {
                    to.event(&event)?;
                    continue;
                }
                None => return Ok(()),
            }
            if self.count == Some(*written) {
                return Ok(());
            }
        }
    }
}
