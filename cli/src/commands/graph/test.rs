//! `tidings graph test`: runs a graph on files, with no cluster, and prints what its sinks get.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Serialize;
use tidings_client::Priority;
use tidings_graph::{Graph, Operator};
use tidings_stage::{Counts, GraphTest, Output, OutputKind, Repository};

use super::file::{GraphFile, report};
use super::test_input::{InputFile, Samples};
use crate::failure::{Failure, Outcome};
use crate::input::CsvFlags;
use crate::local::signals::signalled;
use crate::output::{DataOutput, note};

/// How many of an operator's dead letters are shown, and likewise of its late inputs. All are counted.
const MOST_SHOWN: u64 = 10;

/// Run a graph on files, and print the topic and payload of all that its sinks get. Needs no cluster
#[derive(clap::Args)]
#[command(
    after_help = "Windows close at the end of the input. Replicas, partitions, queues and deadlines have no effect. \
                  Dead letters and late inputs are reported, and a dead letter makes the exit status 1."
)]
pub struct Test {
    #[command(flatten)]
    file: GraphFile,
    /// A file, or - for standard input; may be repeated. Each line is a payload, or a sample from `sub --json`
    #[arg(
        long = "input",
        value_name = "[SOURCE=]FILE",
        required = true,
        allow_hyphen_values = true
    )]
    inputs: Vec<String>,
    /// Read every input as a table with a header, as is done anyway if its name ends in .csv or .tsv
    #[arg(long)]
    csv: bool,
    /// Print each sample as JSON, with its sink and attributes
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    table: CsvFlags,
}

/// A sample that leaves the graph, with the fields that `sub --json` gives it.
#[derive(Serialize)]
struct Printed<'a> {
    /// `None` if the program named the topic.
    sink: Option<&'a str>,
    topic: &'a str,
    priority: Priority,
    retained: bool,
    attributes: BTreeMap<&'a str, serde_json::Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    payload: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    payload_base64: Option<String>,
}

impl Test {
    pub async fn run(self) -> Outcome {
        let graph = self.file.load()?;
        tokio::select! {
            biased;
            status = signalled()? => Err(Failure::new(status, "interrupted")),
            outcome = self.run_graph(&graph) => outcome,
        }
    }

    async fn run_graph(&self, graph: &Graph) -> Outcome {
        let repository = self.repository(graph)?;
        let mut test = GraphTest::new(graph, &repository, |name, message| {
            note(format_args!("{name}: {message}"))
        })?;
        let mut samples = Samples::default();
        for file in InputFile::parse_all(&self.inputs, graph, self.csv, &self.table)? {
            let mut lines = file.open(&self.table)?;
            test.add_file(file.source, async || samples.next(&file, &mut lines).await).await?;
        }
        samples.report(graph);

        let mut output = DataOutput::new();
        let mut dead_letters = 0;
        for (index, operator) in graph.operators.iter().enumerate() {
            let (mut dead, mut late) = (0, 0);
            let show = |sink: Option<&str>, sample: Output| -> Outcome {
                match sample.kind {
                    OutputKind::DeadLetter => {
                        show_rejected(operator, "a dead letter", &sample, &mut dead)
                    }
                    OutputKind::Late => show_rejected(operator, "a late input", &sample, &mut late),
                    _ => self.print(&mut output, sink, &sample)?,
                }
                Ok(())
            };
            let counts = test.run_operator(index, show).await;
            output.flush()?;
            let counts = counts
                .map_err(|failure| failure.at(format_args!("the operator {:?}", operator.name)))?;
            note(format_args!("{}: {}", operator.name, summary(&counts)));
            dead_letters += counts.dead_letters;
        }
        if dead_letters > 0 {
            return Err(Failure::failed(format!(
                "inputs that became dead letters: {dead_letters}"
            )));
        }
        Ok(())
    }

    fn repository(&self, graph: &Graph) -> Outcome<Repository> {
        match self.file.operators() {
            Some(folder) => {
                Repository::open_for(&folder, graph).map_err(|mistakes| report(&mistakes))
            }
            None if graph.operators.iter().all(|it| it.uses.is_none()) => Ok(Repository::default()),
            None => Err(Failure::invalid(
                "a test runs the operators' programs; give --operators DIR, or put a folder `operators` beside the graph",
            )),
        }
    }

    fn print(
        &self,
        output: &mut DataOutput,
        sink: Option<&str>,
        sample: &Output,
    ) -> std::io::Result<()> {
        if !self.json {
            output.write(format!("{} ", sample.topic))?;
            return output.line(&sample.payload);
        }
        let payload = str::from_utf8(&sample.payload).ok();
        output.json_line(&Printed {
            sink,
            topic: &sample.topic,
            priority: sample.priority,
            retained: sample.retain,
            attributes: sample
                .attributes
                .iter()
                .map(|(name, value)| (name, value.into()))
                .collect(),
            payload,
            payload_base64: payload.is_none().then(|| STANDARD.encode(&sample.payload)),
        })
    }
}

/// Shows the first dead letters or late inputs of an operator. `count` is how many there have been.
fn show_rejected(operator: &Operator, what: &str, sample: &Output, count: &mut u64) {
    *count += 1;
    if *count <= MOST_SHOWN {
        let reason = sample.attributes.text("tidings-reason").map(|reason| format!(": {reason}"));
        let payload = String::from_utf8_lossy(&sample.payload);
        note(format_args!(
            "{}: {what}: {payload:.200}{}",
            operator.name,
            reason.unwrap_or_default()
        ));
    }
}

fn summary(counts: &Counts) -> String {
    let mut summary = format!("{} in, {} out", counts.inputs, counts.outputs);
    for (count, what) in
        [(counts.late, "late"), (counts.capped, "capped"), (counts.dead_letters, "dead")]
    {
        if count > 0 {
            summary += &format!(", {count} {what}");
        }
    }
    summary
}
