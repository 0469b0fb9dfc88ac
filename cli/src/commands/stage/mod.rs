//! `tidings run`: turns its flags into a stage's plan, which `tidings-stage` carries out.

mod keys;
mod offline;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::value_parser;
use tidings_client::Error;
use tidings_protocol::topic::check_topic;
use tidings_protocol::{Limits, wire};
use tidings_stage::{Destination, Log, Plan, Protocol, Source, TopicTemplate, run_live};

use self::keys::KeyFlags;
use crate::commands::subscribe::resumed_instead;
use crate::config::values;
use crate::connection::Connection;
use crate::failure::{Failure, Outcome, unless_over_limit};
use crate::input::CsvFlags;
use crate::local::context_file::load_context;
use crate::local::signals::{interruption, signalled};
use crate::output::note;

/// The value of `--protocol`.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum ProtocolName {
    /// It reads a payload on each line, and answers with one line, empty for no output
    Lines,
    /// It reads whole samples, and answers each with a list of outputs
    Json,
}

/// Run a program between topics, so that each input yields its outputs exactly once
#[derive(clap::Args)]
#[command(
    after_help = "A second copy with the same name waits, and takes over when the first fails. With --partitions, the copies share the work."
)]
pub struct Run {
    /// The stage's name, under which the cluster keeps its place and state
    name: String,
    /// The topics to read
    #[arg(long = "in", value_name = "PATTERN", num_args = 1.., required_unless_present = "offline")]
    patterns: Vec<String>,
    /// Take only samples of which this is true
    #[arg(long, value_name = "EXPR", allow_hyphen_values = true)]
    filter: Option<String>,
    /// Begin with history, if the name is new
    #[arg(long, value_name = "start|TIME", value_parser = values::since)]
    since: Option<values::When>,
    /// Where outputs go. A {field} is taken from the output, or else from its key or its input
    #[arg(long, value_name = "TOPIC", required_unless_present = "offline")]
    out: Option<String>,
    /// Publish each output as its topic's current value
    #[arg(long)]
    retain: bool,
    /// How the program is spoken to
    #[arg(long, default_value = "lines")]
    protocol: ProtocolName,
    /// Give it a JSON object with the latest value of each topic, once every pattern has one
    #[arg(long)]
    join: bool,
    /// Give it a JSON array of the last N inputs, or of fewer at first
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1_000_000))]
    window: Option<u32>,
    /// The program has state, and is asked for it this often. Outputs are stored with each checkpoint
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    checkpoint_every: Option<Duration>,
    /// On standby, run the program along with the active copy's
    #[arg(long)]
    hot: bool,
    /// A program that takes this long to answer, or to start, has failed
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = values::duration)]
    stall_timeout: Duration,
    /// An input that fails this often goes to $dead/NAME
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    max_attempts: u32,
    /// A shell command to use while those before it fail; may be repeated
    #[arg(long, value_name = "COMMAND")]
    fallback: Vec<OsString>,
    /// The longest that an input should wait, from when it is stored until its outputs are
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    sla: Option<Duration>,
    /// How many processes may be started to keep the SLA [default: 1]
    #[arg(long, value_name = "N", requires = "sla", value_parser = value_parser!(u16).range(1..=1024))]
    max_workers: Option<u16>,
    /// Change the stage's patterns, filter or kind of state, which is otherwise refused
    #[arg(long)]
    update: bool,
    /// Run on a file, or - for standard input, and print the outputs. Each line is a payload, or a sample from `sub --json`. A .csv or .tsv file is a table
    #[arg(long, value_name = "FILE")]
    offline: Option<PathBuf>,
    /// Read the file of --offline as a table with a header, whatever its name
    #[arg(long, requires = "offline")]
    csv: bool,
    /// The program, with its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    keys: KeyFlags,
    #[command(flatten)]
    table: CsvFlags,
}

impl Run {
    /// Runs the stage against the cluster until it is interrupted, or with `--offline` on a file.
    pub async fn run(self, context: Option<PathBuf>) -> Outcome {
        let mut plan = self.plan()?;
        let is_table = self.csv || self.offline.as_deref().is_some_and(offline::is_table);
        self.table.check(is_table)?;
        if let Some(file) = &self.offline {
            let table = is_table.then_some(self.table);
            return tokio::select! {
                status = signalled()? => Err(Failure::new(status, "interrupted")),
                outcome = offline::run(plan, file, table, self.filter.as_deref()) => outcome,
            };
        }
        let client = self.connection.open(load_context(context)?, None).await?;
        plan.max_line_bytes = client.payload_limit() / 2;
        plan.client = Some(client.clone());
        note(format_args!("this is copy {} of {:?}", client.id(), self.name));
        let since = values::resolve_optional(self.since, &client)
            .await?
            .map(|time| (time, resumed_instead(&self.name)));
        let source = Source { filter: self.filter, since, update: self.update };
        let outcome = run_live(&client, plan, source, interruption()?).await;
        client.close().await;
        Ok(outcome?)
    }

    /// Builds and checks the stage's settings from the flags, as for running offline. A run against a
    /// cluster then adds its client and payload limit.
    fn plan(&self) -> Outcome<Plan> {
        let fallbacks =
            self.fallback.iter().map(|script| vec!["/bin/sh".into(), "-c".into(), script.clone()]);
        let out =
            TopicTemplate::parse(self.out.as_deref().unwrap_or("out")).map_err(Failure::invalid)?;
        // No real value is like this one, so a pattern that matches this topic matches them all.
        let any_out = out.example("{field}");
        let plan = self.keys.add_to(Plan {
            patterns: self.patterns.clone(),
            destinations: vec![Destination { retain: self.retain, ..Destination::new(out) }],
            protocol: if self.protocol == ProtocolName::Json {
                Protocol::Json
            } else {
                Protocol::Lines
            },
            join: self.join,
            window: self.window.map(|count| count as usize),
            checkpoint_every: self.checkpoint_every,
            hot: self.hot,
            stall_timeout: self.stall_timeout,
            max_attempts: self.max_attempts.max(1 + self.fallback.len() as u32),
            paths: [self.command.clone()].into_iter().chain(fallbacks).collect(),
            sla: self.sla,
            max_workers: self.max_workers.unwrap_or(1).into(),
            ..Plan::new(&self.name, Vec::new(), Log::new(|message| note(message)))
        });
        self.check(&plan, &any_out)?;
        Ok(plan)
    }

    /// Refuses flags that are wrong whatever the cluster, or that do not go together. `out` stands for
    /// every topic of the outputs.
    fn check(&self, plan: &Plan, out: &str) -> Outcome {
        wire::check_name("a stage", &plan.name).map_err(Error::from)?;
        unless_over_limit(check_topic(out, &Limits::CEILING).map_err(|error| {
            tidings_client_core::bad_topic(self.out.as_deref().unwrap_or(out), error)
        }))?;
        let patterns =
            if plan.patterns.is_empty() { vec!["#".into()] } else { plan.patterns.clone() };
        let scope = wire::Scope { patterns, filter: self.filter.clone(), ..Default::default() };
        unless_over_limit(scope.validate(&Limits::CEILING))?;
        plan.check().map_err(Failure::invalid)?;
        let is_offline = self.offline.is_some();
        let problems = [
            (
                !is_offline && (plan.reads(out) || plan.reads(&plan.dead_topic())),
                "the stage would read its own outputs or dead letters",
            ),
            (
                !is_offline && plan.time_window.is_some() && plan.reads(&plan.late_topic()),
                "the stage would read its own late inputs",
            ),
            (
                is_offline
                    && (plan.hot
                        || self.update
                        || self.since.is_some()
                        || self.connection.broker.is_some()),
                "--hot, --update, --since and --broker need a cluster",
            ),
        ];
        for (applies, problem) in problems {
            if applies {
                return Err(Failure::invalid(problem));
            }
        }
        Ok(())
    }
}
