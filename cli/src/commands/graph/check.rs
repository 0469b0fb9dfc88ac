//! `tidings graph check`: reports the mistakes in a graph's file.

use serde_json::json;

use super::file::{GraphFile, report};
use crate::failure::Outcome;
use crate::output::{escape, note, print, print_json};

/// Report every mistake in a graph's file, with its line. Needs no cluster
#[derive(clap::Args)]
pub struct Check {
    #[command(flatten)]
    file: GraphFile,
    /// Print the mistakes, or else the graph with its composites flattened, as JSON
    #[arg(long)]
    json: bool,
}

impl Check {
    pub fn run(self) -> Outcome {
        let graph = match self.file.read() {
            Ok(graph) => graph,
            Err(mistakes) => {
                if self.json {
                    print_json(&json!({ "valid": false, "mistakes": mistakes.list }))?;
                }
                return Err(report(&mistakes));
            }
        };
        if self.file.operators().is_none() && graph.operators.iter().any(|it| it.uses.is_some()) {
            note(
                "the operators' names and parameters were not checked; give --operators DIR for that",
            );
        }
        if self.json {
            return Ok(print_json(&json!({ "valid": true, "mistakes": [], "graph": graph }))?);
        }
        let counted = |count, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        Ok(print(format_args!(
            "{} is valid: {}, {} and {}",
            escape(&graph.name),
            counted(graph.sources.len(), "source"),
            counted(graph.operators.len(), "operator"),
            counted(graph.sinks.len(), "sink")
        ))?)
    }
}
