//! `tidings pub`: publishes one payload, or each line or row of its input.

mod atomic;
mod keyed_flags;
mod pipeline;
mod tally;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use indicatif::ProgressBar;
use tidings_bench::measure::Pace;
use tidings_client::{Advertisement, Client, Error, Order, Priority, Publish, Reliability, Value};
use tidings_protocol::topic::check_topic;
use tidings_protocol::{Flow, Limits};

use self::atomic::{batch_too_large, read_batch, reject_batch};
use self::keyed_flags::{KeyedFlags, KeyedOptions};
use self::pipeline::Pipeline;
use self::tally::Tally;
use crate::config::values;
use crate::connection::Connection;
use crate::failure::{Failure, Outcome, Status, unless_over_limit};
use crate::input::{CsvFlags, Fields, Input, Lines, Template, open_input, read_payload};
use crate::local::context_file::load_context;
use crate::output::{DataOutput, note, print, print_json, show_time};

const ADVERT_TIMEOUT: Duration = Duration::from_secs(30);

/// Publish a message, a file, or standard input. Exits 0 once all of it is acknowledged
#[derive(clap::Args)]
pub struct Pub {
    /// Levels separated by /. It may hold {field} from the payload's JSON
    topic: String,
    /// The payload [default: the file, or standard input]
    #[arg(allow_negative_numbers = true)]
    message: Option<OsString>,
    /// Read this file
    #[arg(long, conflicts_with = "message")]
    file: Option<PathBuf>,
    /// Make each line that is not blank a sample
    #[arg(long, group = "many")]
    lines: bool,
    /// Read a table with a header, and make each row a JSON sample
    #[arg(long, group = "many")]
    csv: bool,
    /// An attribute, which filters can test; may be repeated. Its value may hold {field} too
    #[arg(short, long = "attribute", value_name = "NAME=VALUE", value_parser = values::attribute)]
    attributes: Vec<(String, Value)>,
    /// best-effort, at-least-once or exactly-once
    #[arg(long, default_value_t)]
    reliability: Reliability,
    /// The order offered: none, publisher, causal or total [default: the most possible]
    #[arg(long)]
    order: Option<Order>,
    /// From 0 to 9; 9 goes first
    #[arg(long, default_value_t, allow_negative_numbers = true)]
    priority: Priority,
    /// Deliver nothing once it is this old
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    lifespan: Option<Duration>,
    /// Promise subscribers a sample on each topic this often
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    period: Option<Duration>,
    /// Make it the topic's current value, kept until replaced. An empty message clears the value
    #[arg(long)]
    retain: bool,
    /// Keep one identity across runs; an older run with the name is refused from then on
    #[arg(long, value_name = "NAME")]
    publisher: Option<String>,
    /// The number of the first sample, from 1. Those that an earlier run stored are not stored again
    #[arg(long, value_name = "N", requires = "publisher", value_parser = clap::value_parser!(u64).range(1..1 << 60))]
    sequence: Option<u64>,
    /// Space the samples evenly
    #[arg(long, value_name = "PER_SECOND", value_parser = values::rate, allow_negative_numbers = true)]
    rate: Option<Duration>,
    /// How long to wait for a broker, and for each acknowledgement [default: 5s and 30s]
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    timeout: Option<Duration>,
    /// Print the counts, and the last sample's stamp or schedule, as JSON, with the error if there is one
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    keyed: KeyedFlags,
    #[command(flatten)]
    table: CsvFlags,
}

/// The parsed topic, attribute values, id and schedule name, whose `{field}`s each payload fills.
struct Templates {
    topic: Template,
    /// One for each `--attribute`, in order. It is `None` where the value is not text.
    attributes: Vec<Option<Template>>,
    keyed: KeyedOptions,
}

impl Pub {
    pub async fn run(mut self, context: Option<PathBuf>) -> Outcome {
        let mut tally = Tally::new(self.sequence.is_some());
        let outcome = self.publish(context, &mut tally).await;
        match tally.last_stamp() {
            _ if self.json => {
                let mut report = tally.to_json();
                if let Err(failure) = &outcome {
                    report["error"] = failure.message.as_str().into();
                }
                print_json(&report)?;
            }
            _ if outcome.is_err() => {}
            _ if !self.has_many() => note(tally.describe_one()),
            Some(stamp) if self.keyed.is_atomic() => {
                note(format_args!("{tally}; the last has the stamp {stamp}"))
            }
            _ => note(tally),
        }
        outcome
    }

    /// Connects and publishes everything. `tally` is kept up to date even if this fails.
    async fn publish(&mut self, context: Option<PathBuf>, tally: &mut Tally) -> Outcome {
        let mut templates = self.check()?;
        let input = open_input(self.message.as_deref(), self.file.as_deref())?;
        self.connection.publisher = self.publisher.clone();
        let client = self.connection.open(load_context(context)?, self.timeout).await?;
        // A time such as `tomorrow` counts from cluster time, whatever the clock of this host says.
        if let Some(now) = client.time_if_known()
            && templates.keyed.due_time().is_some()
        {
            templates.keyed = self.keyed.parse(self.has_many(), Some(now))?;
            if let Some(due) = templates.keyed.due_time().filter(|&due| due < now) {
                note(format_args!("{} has passed, so delivery is at once", show_time(due)));
            }
        }
        let _advertisement = self.advertise(&client, &templates.topic).await?;
        let listener = client.clone();
        let event_printer = tokio::spawn(async move {
            while let Some(event) = listener.next_event().await {
                note(event);
            }
        });
        let published = if self.keyed.is_atomic() {
            self.publish_atomically(&client, &templates, input, tally).await
        } else if self.has_many() {
            self.publish_lines(&client, &templates, input, tally).await
        } else {
            self.publish_one(&client, &templates, input, tally).await
        };
        let uncompared = client.uncompared_repeats();
        client.close().await;
        event_printer.await.map_err(Failure::failed)?;
        published?;
        if uncompared > 0 {
            return Err(Failure::new(
                Status::Unknown,
                format!(
                    "{tally}; {uncompared} of those could not be compared with what was stored, since this run repeats only part of an earlier one, or an older release stored them"
                ),
            ));
        }

        Ok(())
    }

    /// Advertises the QoS, so that a mismatch with a subscriber is reported before the command ends.
    /// Returns `None`, and advertises nothing, if the QoS is the strongest and no `--period` is promised.
    async fn advertise(&self, client: &Client, topic: &Template) -> Outcome<Option<Advertisement>> {
        let is_full = self.reliability == Reliability::ExactlyOnce
            && self.order.is_none_or(|order| order == Order::Total);
        if is_full && self.period.is_none() {
            return Ok(None);
        }
        let mut advert = client.advertise(topic.pattern()).reliability(self.reliability);
        if let Some(order) = self.order {
            advert = advert.order(order);
        }
        if let Some(period) = self.period {
            advert = advert.period(period);
        }
        let checked = tokio::time::timeout(self.timeout.unwrap_or(ADVERT_TIMEOUT), advert).await;
        Ok(Some(checked.map_err(|_| Error::Unreachable("not stored: no broker answered".into()))??))
    }

    /// Refuses flags that are wrong whatever the cluster, and parses the templates.
    fn check(&self) -> Outcome<Templates> {
        if self.reliability == Reliability::BestEffort && self.keyed.is_any_given() {
            return Err(Failure::invalid(
                "a best-effort sample is not stored, so it cannot have an id, a condition or a schedule, or be in an atomic batch; leave out --reliability",
            ));
        }
        Flow::new(self.reliability, self.order, self.priority).map_err(Error::from)?;
        unless_over_limit(
            check_topic(&self.topic, &Limits::CEILING)
                .map_err(|error| tidings_client_core::bad_topic(&self.topic, error)),
        )?;
        values::check_distinct(&self.attributes)?;
        self.table.check(self.csv)?;
        let of_text = |(_, value): &(String, Value)| match value {
            Value::Text(text) => Some(Template::attribute(text)),
            _ => None,
        };
        Ok(Templates {
            topic: Template::topic(&self.topic).map_err(Failure::invalid)?,
            attributes: self.attributes.iter().map(of_text).collect(),
            keyed: self.keyed.parse(self.has_many(), None)?,
        })
    }

    /// Whether each line or row of the input is a sample.
    fn has_many(&self) -> bool {
        self.lines || self.csv
    }

    /// Starts to read the input's lines, or its rows as JSON.
    fn read_many(&self, input: Input, limit: usize) -> Lines {
        if self.csv { self.table.read(input, limit) } else { Lines::read(input, limit) }
    }

    fn fields<'a>(&self, payload: &'a [u8]) -> Fields<'a> {
        if self.csv { Fields::of_row(payload) } else { Fields::of(payload) }
    }

    /// Whether the name of each new schedule goes to standard output.
    fn prints_names(&self) -> bool {
        self.keyed.makes_up_names() && !self.json
    }

    /// Builds the publish call for a payload. `nth` counts this run's samples from 0. The number is
    /// about how many bytes the sample's topic and attributes take.
    fn sample<'a>(
        &self,
        client: &'a Client,
        templates: &'a Templates,
        payload: &'a [u8],
        nth: u64,
    ) -> Result<(Publish<'a>, usize), String> {
        let fields = self.fields(payload);
        let topic = templates.topic.fill_topic(&fields)?;
        let mut header_bytes = topic.len();
        let mut sample = client.publish(topic).payload(payload);
        sample = sample.reliability(self.reliability).priority(self.priority);
        if self.retain {
            sample = sample.retain();
        }
        if let Some(order) = self.order {
            sample = sample.order(order);
        }
        if let Some(first) = self.sequence {
            sample = sample.sequence(first + nth);
        }
        if let Some(lifespan) = self.lifespan {
            sample = sample.lifespan(lifespan);
        }
        if let Some(timeout) = self.timeout {
            sample = sample.timeout(timeout);
        }
        for ((name, value), template) in self.attributes.iter().zip(&templates.attributes) {
            let value = match template {
                Some(template) => template.fill_attribute(&fields)?,
                None => value.clone(),
            };
            header_bytes +=
                name.len() + if let Value::Text(text) = &value { text.len() } else { 1 };
            sample = sample.attribute(name, value);
        }
        Ok((templates.keyed.apply(sample, &fields, nth)?, header_bytes))
    }

    /// Publishes the whole input as one sample.
    async fn publish_one(
        &self,
        client: &Client,
        templates: &Templates,
        input: Input,
        tally: &mut Tally,
    ) -> Outcome {
        let payload = read_payload(input, client.payload_limit()).await?;
        let sample = self.sample(client, templates, &payload, 0);
        let (sample, _) = sample.map_err(|problem| Failure::invalid(problem).at("the payload"))?;
        let written = sample.written().await.map_err(|error| tally.record_error(error))?;
        let name = written.schedule.clone().filter(|_| self.prints_names());
        tally.count(written);
        if let Some(name) = name {
            print(name)?;
        }
        Ok(())
    }

    /// Publishes all the lines as one write, once every one is known to be good.
    async fn publish_atomically(
        &self,
        client: &Client,
        templates: &Templates,
        input: Input,
        tally: &mut Tally,
    ) -> Outcome {
        let limit = client.payload_limit();
        let lines = read_batch(self.read_many(input, limit), limit).await?;
        let Some((_, first_line)) = lines.first() else { return Ok(()) };
        let topic_of = |line| templates.topic.fill_topic(&self.fields(line));
        let conditional_topic = templates.keyed.has_condition().then(|| topic_of(first_line));
        // The library refuses a batch well before this size, but only once all of it is in memory.
        let max_header_bytes = 2 * limit + (4 << 20);
        let mut header_bytes = 0;
        let mut batch = client.transaction();
        for ((number, line), nth) in lines.iter().zip(0..) {
            let reject = |problem| reject_batch(*number, Failure::invalid(problem));
            let (sample, bytes) = self.sample(client, templates, line, nth).map_err(reject)?;
            // The library checks this too, but cannot name the line.
            let topic = topic_of(line).map_err(reject)?;
            if let Err(error) = check_topic(&topic, &Limits::CEILING) {
                let error = tidings_client_core::bad_topic(&topic, error);
                return Err(reject_batch(*number, error.into()));
            }
            if conditional_topic.as_ref().is_some_and(|first| first.as_ref() != Ok(&topic)) {
                let problem =
                    "its topic is not that of the first line, and --if-last is about one topic";
                return Err(reject(problem.into()));
            }
            header_bytes += bytes;
            if header_bytes > max_header_bytes {
                let limit = "one and a half times the setting limits.payload-bytes with its topics and attributes";
                return Err(batch_too_large(*number, limit));
            }
            batch = batch.publish(sample);
        }
        if let Some(id) = &templates.keyed.batch_id {
            batch = batch.id(id);
        }
        if let Some(timeout) = self.timeout {
            batch = batch.timeout(timeout);
        }
        let committed = batch.await.map_err(|error| tally.record_error(error))?;
        tally.count_batch(&committed);
        Ok(())
    }

    /// Publishes each line as a sample, with many in flight. Stops reading at the first failure.
    async fn publish_lines(
        &self,
        client: &Client,
        templates: &Templates,
        input: Input,
        tally: &mut Tally,
    ) -> Outcome {
        let mut lines = self.read_many(input, client.payload_limit());
        let is_best_effort = self.reliability == Reliability::BestEffort;
        let names = self.prints_names().then(DataOutput::new);
        let mut pipeline = Pipeline::new(is_best_effort, tally.clone(), names);
        let mut pace = self.rate.map(Pace::new);
        let progress = ProgressBar::new_spinner();
        let mut nth = 0;
        while !pipeline.has_failed() {
            let next = async {
                // The end of the input is not paced, so the command exits without delay.
                if lines.has_more().await
                    && let Some(pace) = &pace
                {
                    pace.wait().await;
                }
                lines.next().await
            };
            let (number, line) = tokio::select! {
                biased;
                () = pipeline.settle_some(), if !pipeline.is_empty() => {
                    // A spinner would write over what the user is typing.
                    if self.file.is_some() {
                        progress.set_message(pipeline.tally.to_string());
                    }
                    continue;
                }
                line = next, if !pipeline.is_full() => match line {
                    Some(line) => line,
                    None => break,
                },
            };
            if let Some(pace) = &mut pace {
                pace.step();
            }
            let receipt = match &line {
                Ok(line) => match self.sample(client, templates, line, nth) {
                    Ok((sample, _)) => sample.send().await.map_err(Failure::from),
                    Err(problem) => Err(Failure::invalid(problem)),
                },
                Err(failure) => Err(Failure::new(failure.status, &failure.message)),
            };
            pipeline.push(number, receipt);
            nth += 1;
        }
        let finished = pipeline.finish().await;
        progress.finish_and_clear();
        if pipeline.unconfirmed > 0 {
            note(format_args!(
                "{} best-effort samples may have been lost with a broker",
                pipeline.unconfirmed
            ));
        }
        *tally = pipeline.tally;
        finished
    }
}
