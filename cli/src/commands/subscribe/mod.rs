//! `tidings sub`: turns its flags into a subscription, and copies the samples to a `Sink`.

mod consumer_flags;
mod control_file;
mod cursor_file;
mod environment;
mod exec;
mod output;
mod pipe;
mod qos_flags;
mod sink;
mod watchdog;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use tidings_client::{
    After, Client, Cursor, Error, Event, GapReason, Subscribe, Subscription, Timestamp, Value,
};
use tidings_protocol::{Limits, wire};
use tokio::time::Instant;

use self::consumer_flags::ConsumerFlags;
use self::cursor_file::CursorFile;
use self::output::{Format, Output};
use self::qos_flags::QosFlags;
pub use self::qos_flags::request_qos;
use self::sink::Sink;
use self::watchdog::Watchdog;
use crate::config::values::{self, Until, When};
use crate::connection::Connection;
use crate::failure::{Failure, Outcome, Status, unless_over_limit};
use crate::local::context_file::load_context;
use crate::output::note;

/// How long the command waits at its end for its acknowledgements to be confirmed.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(10);

/// Print the samples that match, live or from history
#[derive(clap::Args)]
pub struct Sub {
    /// Topics, where + stands for one level and a last # for any number
    #[arg(required_unless_present = "channel", value_name = "PATTERN")]
    patterns: Vec<String>,
    /// Take only samples of which this is true, such as "mag >= 4.5 AND net = 'ak'"
    #[arg(long, value_name = "EXPR", allow_hyphen_values = true)]
    filter: Option<String>,
    /// Use this channel's pattern and filter
    #[arg(long, value_name = "NAME", conflicts_with_all = ["patterns", "filter"])]
    channel: Option<String>,
    /// The value of one of the channel's parameters; may be repeated
    #[arg(long = "param", value_name = "NAME=VALUE", value_parser = values::attribute)]
    params: Vec<(String, Value)>,
    /// Begin with history: all of it, or from a time, a date in UTC, or a duration ago
    #[arg(long, group = "start", value_name = "start|TIME", value_parser = values::since)]
    since: Option<When>,
    /// Begin after a `cursor` or an `executed_through` that --json printed
    #[arg(long, group = "start", value_name = "STAMP|CURSOR")]
    after: Option<After>,
    /// Begin with the last N samples of each topic, a retained value among them
    #[arg(long, group = "start", value_name = "N")]
    last: Option<u32>,
    /// Begin with each topic's retained value
    #[arg(long, group = "start")]
    retained: bool,
    /// Keep the cursor in this file, and go on from it. Any other start applies only if it has none
    #[arg(long, value_name = "FILE")]
    cursor: Option<PathBuf>,
    /// Give each sample to this shell command, whose exit status 0 acknowledges it. Its environment
    /// has TIDINGS_TOPIC, TIDINGS_STAMP, TIDINGS_ATTRIBUTES (JSON) and TIDINGS_ATTRIBUTE_NAME. In a
    /// group it may append `working`, `retry-after DURATION [REASON]` or `give-up [REASON]` to the file
    /// $TIDINGS_CONTROL
    #[arg(long, value_name = "COMMAND", conflicts_with = "verbose")]
    exec: Option<OsString>,
    /// Exit at once with status 1 if samples may be missing
    #[arg(long)]
    fail_on_gap: bool,
    /// Exit with status 0 even if stored samples were missing after --after, a cursor or a name
    #[arg(long, conflicts_with = "fail_on_gap")]
    allow_gaps: bool,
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
    #[command(flatten)]
    consumer: ConsumerFlags,
}

/// The note for when a start was given for a durable subscription or group that exists already.
pub fn resumed_instead(name: &str) -> String {
    format!(
        "{name:?} exists, so it resumes from its saved cursor and not from the start that was given; `tidings subscriptions seek` moves it"
    )
}

impl Sub {
    /// Subscribes, and handles samples until the subscription ends, `--count` is reached, the timeout runs
    /// out or a signal comes. It then flushes the output and waits for its last acknowledgements to be
    /// confirmed.
    pub async fn run(self, context: Option<PathBuf>) -> Outcome {
        let file = self.cursor.as_deref().map(CursorFile::open).transpose()?;
        self.check()?;
        let deadline = self.timeout.map(|timeout| Instant::now() + timeout);
        let client = self.connection.open(load_context(context)?, self.timeout).await?;
        let mut subscription = self.request(&client, file.as_ref()).await?.open()?;
        let output = Output::new(match (self.json, self.verbose) {
            (true, _) => Format::Json,
            (false, true) => Format::TopicAndPayload,
            (false, false) => Format::Payload,
        });
        let resumes = self.resumes(file.as_ref());
        let mut sink = Sink::new(output, self.exec.clone(), file, &self.consumer);
        let mut watchdog = Watchdog::start(deadline, sink.needs_orderly_exit())?;
        let outcome = tokio::select! {
            biased;
            Some(status) = watchdog.stop_requested() => Err(Failure::new(status, "")),
            outcome = self.copy(&client, &mut subscription, &mut sink, resumes) => outcome,
        };
        let flushed = sink.flush();
        watchdog.disarm();
        let unconfirmed = |_| {
            Error::Unreachable(
                "the last acknowledgements were not confirmed, so those samples may come again"
                    .into(),
            )
        };
        let confirmed = tokio::time::timeout(CONFIRM_TIMEOUT, subscription.close())
            .await
            .map_err(unconfirmed)
            .flatten();
        client.close().await;
        match outcome {
            // The watchdog's timeout is the only failure with this status and no message.
            Err(Failure { status: Status::Unreachable, message }) if message.is_empty() => {
                if let Err(error) = confirmed {
                    note(error);
                }
                Err(Failure::new(
                    Status::Unreachable,
                    format!("the timeout ran out after {} samples", sink.count()),
                ))
            }
            Err(Failure { status: Status::Interrupted | Status::Terminated, .. })
                if confirmed.is_err() =>
            {
                Ok(confirmed?)
            }
            _ => outcome.and(flushed).and(confirmed.map_err(Failure::from)),
        }
    }

    /// Refuses flags that are wrong whatever the cluster.
    fn check(&self) -> Outcome {
        let params: tidings_protocol::Params = self.params.iter().cloned().collect();
        if params.len() < self.params.len() {
            return Err(Failure::invalid("a parameter is given twice"));
        }
        let patterns = self.patterns.clone();
        let filter = self.filter.clone();
        let channel = self.channel.clone();
        unless_over_limit(
            wire::Scope { patterns, filter, channel, params }.validate(&Limits::CEILING),
        )?;
        self.consumer.check().map_err(Failure::invalid)
    }

    /// Whether a flag says where in history to begin.
    fn has_start(&self) -> bool {
        self.since.is_some() || self.after.is_some() || self.last.is_some() || self.retained
    }

    /// Whether the subscription goes on from a position, and so expects every stored sample after it. A new
    /// cursor file counts too, unless a flag starts the subscription in history.
    fn resumes(&self, file: Option<&CursorFile>) -> bool {
        self.after.is_some()
            || self.consumer.is_durable()
            || file.is_some_and(|file| file.saved().is_some() || !self.has_start())
    }

    /// Builds the subscription request from the flags and the cursor file.
    async fn request<'a>(
        &self,
        client: &'a Client,
        file: Option<&CursorFile>,
    ) -> Outcome<Subscribe<'a>> {
        let since = values::resolve_optional(self.since, client).await?;
        let mut request = match &self.channel {
            Some(name) => {
                self.params.iter().fold(client.channel(name), |request, (name, value)| {
                    request.param(name, value.clone())
                })
            }
            None => self.patterns[1..]
                .iter()
                .fold(client.subscribe(&self.patterns[0]), Subscribe::pattern),
        };
        request = self.consumer.apply(self.qos.apply(request));
        if let Some(filter) = &self.filter {
            request = request.filter(filter);
        }
        request = self.with_start(request, file.and_then(CursorFile::saved), since);
        // Samples that this member has not begun are better left with the group, for a member that
        // is free.
        if self.exec.is_some() && self.consumer.group.is_some() {
            request = request.max_unacked(1);
        }
        let end = match self.until {
            Some(Until::Time(end)) => values::resolve(end, client).await?,
            Some(Until::Now) => return Ok(request.until_now()),
            None => return Ok(request),
        };
        let may_start_earlier =
            self.has_start() && since.is_none() || file.is_some() || self.consumer.is_durable();
        let start = since.map_or(When::Ago(Duration::ZERO), When::At);
        if !may_start_earlier && end < values::resolve(start, client).await? {
            return Err(Failure::invalid(
                "--until is before the start, which is now unless --since is given",
            ));
        }
        Ok(request.until(end))
    }

    /// Sets where the subscription begins. A cursor that was `saved` in the file overrides any flag.
    fn with_start<'a>(
        &self,
        request: Subscribe<'a>,
        saved: Option<&Cursor>,
        since: Option<Timestamp>,
    ) -> Subscribe<'a> {
        if let Some(path) = &self.cursor
            && saved.is_some()
            && self.has_start()
        {
            note(format_args!(
                "{} holds a cursor, so this resumes from there and not from the start that was given; delete the file to start anew",
                path.display()
            ));
        }
        if let Some(after) = saved.cloned().map(After::from).or(self.after.clone()) {
            request.after(after)
        } else if let Some(time) = since {
            request.since(time)
        } else if let Some(count) = self.last {
            request.last(count)
        } else if self.retained {
            request.retained()
        } else {
            request
        }
    }

    /// Passes events to the sink until the subscription ends or `--count` is reached. With `--fail-on-gap`
    /// any gap fails the command at once. Otherwise, if the subscription `resumes`, a gap in stored samples
    /// that had not expired fails it at the end, unless `--allow-gaps` was given.
    async fn copy(
        &self,
        client: &Client,
        subscription: &mut Subscription,
        sink: &mut Sink,
        resumes: bool,
    ) -> Outcome {
        let mut has_missed = false;
        while let Some(event) = sink.next_event(subscription).await? {
            match event {
                Event::Sample(sample) => sink.handle_sample(sample).await?,
                Event::Subscribed => {
                    sink.save(subscription)?;
                    self.note_subscribed(client, subscription);
                }
                event => {
                    sink.report(&event)?;
                    if let Event::Gap(gap) = &event {
                        if self.fail_on_gap {
                            return Err(Failure::failed(
                                "there is a gap, and --fail-on-gap was given",
                            ));
                        }
                        has_missed |=
                            !gap.reason.is_best_effort() && gap.reason != GapReason::Expired;
                    }
                    continue;
                }
            }
            if self.count == Some(sink.count()) {
                break;
            }
        }
        if self.count != Some(sink.count()) {
            sink.save(subscription)?;
        }
        if has_missed && resumes && !self.allow_gaps {
            return Err(Failure::failed(
                "stored samples were missing, as the gap says; to accept that, pass --allow-gaps",
            ));
        }
        Ok(())
    }

    /// Tells the user on standard error that the subscription is confirmed, and whether a saved cursor
    /// overrode the start that was given.
    fn note_subscribed(&self, client: &Client, subscription: &Subscription) {
        if let Some(name) = self.consumer.name()
            && self.has_start()
            && subscription.is_resumed()
        {
            note(resumed_instead(name));
        }
        let what = match &self.channel {
            Some(name) => format!("channel {name}"),
            None => self.patterns.join(" "),
        };
        note(format_args!(
            "subscribed to {what} on {} (reliability {}, order {}, client {})",
            client.broker().unwrap_or("a broker".into()),
            subscription.reliability(),
            subscription.order(),
            client.id()
        ));
    }
}
