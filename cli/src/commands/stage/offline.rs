//! `tidings run --offline`: feeds a stage from a file, with no cluster.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::Duration;

use tidings_filter::Filter;
use tidings_protocol::wire::Step;
use tidings_protocol::{Batch, Limits, PublisherId, Record, Stamp, Timestamp, encode_attributes};
use tidings_stage::{Input, Output, OutputKind, Plan, run_offline};

use crate::failure::{Failure, Outcome};
use crate::input::{CsvFlags, Lines, Recorded};
use crate::output::note;

/// Outputs are printed only at a checkpoint, and the end of the file waits for the last. So
/// checkpoints come at least this often.
const LONGEST_BETWEEN_CHECKPOINTS: Duration = Duration::from_millis(100);

/// Whether a file's name says that it is a table.
pub fn is_table(path: &Path) -> bool {
    let ending = path.extension().unwrap_or_default();
    ending.eq_ignore_ascii_case("csv") || ending.eq_ignore_ascii_case("tsv")
}

/// Runs the stage on each line of the file, or on each row if it is a `table`, and prints the outputs.
/// Fails if any input became a dead letter.
pub async fn run(
    mut plan: Plan,
    path: &Path,
    table: Option<CsvFlags>,
    filter: Option<&str>,
) -> Outcome {
    let file: Box<dyn Read + Send> = if path == Path::new("-") {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(path).map_err(|error| Failure::invalid(error).at(path.display()))?)
    };
    plan.checkpoint_every =
        plan.checkpoint_every.map(|every| every.min(LONGEST_BETWEEN_CHECKPOINTS));
    let filter = filter
        .map(|text| Filter::parse(text, &Limits::default()))
        .transpose()
        .map_err(Failure::invalid)?;
    let limit = Limits::default().payload_bytes;
    let mut lines = match table {
        Some(table) => table.read(file, limit),
        None => Lines::read(file, limit),
    };
    let asked = plan.clone();
    let mut last_time = Timestamp::START;
    let mut needs_stamps = plan.time_window.is_some() && plan.time_field.is_none();
    let next = async || {
        while let Some((number, line)) = lines.next().await {
            let input = line
                .and_then(|line| input_of(line, &asked, filter.as_ref()))
                .map_err(|failure| failure.at(format_args!("line {number}")))?;
            let Some(mut input) = input else { continue };
            // A line with no stamp comes just after the last.
            last_time = input.details.stamp.map_or(last_time.plus(1), Stamp::time);
            input.details.source = Some(last_time);
            if input.details.stamp.is_none() && std::mem::take(&mut needs_stamps) {
                note(
                    "windows go by stamps, and lines with none all fall at one time; give --time FIELD, or record the inputs with `sub --json`",
                );
            }
            return Ok(Some(input));
        }
        Ok(None)
    };
    let counts = run_offline(plan, next, print).await?;
    if counts.late > 0 {
        note(format_args!(
            "late inputs, which are in no window: {}; to take them in, raise --lateness",
            counts.late
        ));
    }
    if counts.dead_letters > 0 {
        Err(Failure::failed(format!("inputs that became dead letters: {}", counts.dead_letters)))
    } else {
        Ok(())
    }
}

/// Prints a result, or tells of a dead letter. Late inputs are only counted.
fn print(output: Output) -> Outcome {
    match output.kind {
        OutputKind::Result(_) | OutputKind::Named => {
            io::stdout().write_all(&[&output.payload[..], b"\n"].concat())?;
        }
        OutputKind::DeadLetter => note(format_args!(
            "a dead letter: {:.200}: {}",
            String::from_utf8_lossy(&output.payload),
            output.attributes.text("tidings-reason").unwrap_or_default()
        )),
        OutputKind::Late | OutputKind::Expired | OutputKind::Progress => {}
    }
    Ok(())
}

/// Makes an input of a line, or returns `None` if the stage's patterns or filter exclude it.
fn input_of(line: Vec<u8>, plan: &Plan, filter: Option<&Filter>) -> Outcome<Option<Input>> {
    let input = match serde_json::from_slice(&line) {
        Ok(Recorded { topic, .. }) if !plan.patterns.is_empty() && !plan.reads(&topic) => {
            return Ok(None);
        }
        Ok(recorded) => Recorded::into_input(recorded)?,
        Err(_) if plan.join => {
            return Err(Failure::invalid(
                "a join needs topics, so record its inputs with `sub --json`",
            ));
        }
        Err(_) => Input::new(
            plan.patterns.first().map_or("in".into(), |pattern| pattern.replace(['+', '#'], "in")),
            line,
        ),
    };
    // A filter is evaluated on a sample within a batch, so the line is put into a stand-in batch.
    let batch = Batch {
        publisher: PublisherId(0),
        flow: Step::FLOW,
        sequence: 1,
        count: 1,
        origin: Timestamp::START,
        body: Default::default(),
    };
    let attributes = &encode_attributes(&input.details.attributes, &Limits::CEILING)
        .map_err(Failure::invalid)?;
    let record =
        Record { topic: &input.topic, attributes, payload: &input.payload, ..Record::WITHDRAWN };
    if let Some(filter) = filter
        && !filter.matches(&batch.filter_input(record)).map_err(Failure::invalid)?
    {
        return Ok(None);
    }
    Ok(Some(input))
}
