//! The programs that the workloads' stages run. They are a hidden mode of the `tidings` binary, so that a
//! benchmark needs nothing else installed.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::time::Duration;

use anyhow::{Context as _, Result};
use serde::Deserialize;
use serde_json::value::RawValue;
use tidings_client::{Sample, Value};

use crate::local_cluster::LocalCluster;

/// The attribute in which an input has its key.
pub(super) const KEY_ATTRIBUTE: &str = "key";
const TOTAL_ATTRIBUTE: &str = "total";
const BUFFER_BYTES: usize = 64 << 10;

/// What a stage's program does with each input. Its one output has the input's payload.
#[derive(Clone, Copy, Debug)]
pub enum OperatorProgram {
    /// Under the `lines` protocol, sleeps for this long. That keeps a worker busy, and no processor.
    Sleep(Duration),
    /// Under the `json` protocol, counts each key's inputs in its state. The output has the count in the
    /// attribute `total`.
    Count,
}

#[derive(Deserialize)]
struct CountedInput<'a> {
    #[serde(borrow)]
    payload: &'a RawValue,
    state: Option<u64>,
}

impl OperatorProgram {
    /// Answers each line of standard input, until that is closed.
    pub fn run(self) -> Result<()> {
        self.answer_all(io::stdin().lock(), io::stdout().lock())
    }

    fn answer_all(self, input: impl Read, output: impl Write) -> Result<()> {
        let mut input = BufReader::with_capacity(BUFFER_BYTES, input);
        let mut output = BufWriter::with_capacity(BUFFER_BYTES, output);
        let mut line = String::new();
        while input.read_line(&mut line)? > 0 {
            match self {
                Self::Sleep(span) => {
                    std::thread::sleep(span);
                    output.write_all(line.as_bytes())?;
                }
                Self::Count => {
                    let CountedInput { payload, state } = serde_json::from_str(&line)?;
                    let total = state.unwrap_or(0) + 1;
                    writeln!(
                        output,
                        r#"{{"outputs":[{{"payload":{payload},"attributes":{{"{TOTAL_ATTRIBUTE}":{total}}}}}],"state":{total}}}"#
                    )?;
                }
            }
            // An answer waits in the buffer only if the next one follows at once.
            if matches!(self, Self::Sleep(_)) || !input.buffer().contains(&b'\n') {
                output.flush()?;
            }
            line.clear();
        }
        Ok(())
    }

    /// The command line that runs this program.
    pub(super) fn command(self, cluster: &LocalCluster) -> Result<Vec<String>> {
        let program = cluster.program().to_str().context("the program's path is not UTF-8")?;
        let mut command = [program, "bench", "operator"].map(String::from).to_vec();
        if let Self::Sleep(span) = self {
            command.push(format!("--sleep={}us", span.as_micros()));
        }
        Ok(command)
    }

    /// The protocol that this program speaks.
    pub(super) fn protocol(self) -> &'static str {
        match self {
            Self::Sleep(_) => "lines",
            Self::Count => "json",
        }
    }
}

/// Whether an output of [`OperatorProgram::Count`] has the right total, given that the inputs are numbered
/// from 0 and go round `keys` keys.
pub(super) fn has_exact_total(output: &Sample, number: u64, keys: u64) -> bool {
    output.attributes().get(TOTAL_ATTRIBUTE) == Some(&Value::Integer((number / keys + 1) as i64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_counter_adds_one_to_the_state_that_it_is_given() {
        let input = "{\"payload\":\"0..\",\"state\":null}\n{\"payload\":\"7..\",\"state\":4}\n";
        let mut output = Vec::new();
        OperatorProgram::Count.answer_all(input.as_bytes(), &mut output).unwrap();
        assert_eq!(
            Vec::from_iter(str::from_utf8(&output).unwrap().lines()),
            [
                r#"{"outputs":[{"payload":"0..","attributes":{"total":1}}],"state":1}"#,
                r#"{"outputs":[{"payload":"7..","attributes":{"total":5}}],"state":5}"#
            ]
        );
    }
}
