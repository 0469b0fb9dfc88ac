//! The file `$TIDINGS_CONTROL`, to which the command of `sub --exec` appends lines that say more than its
//! exit status can.

use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use tempfile::NamedTempFile;
use tidings_protocol::wire::Backoff;

use crate::config::values;
use crate::failure::{Failure, Outcome};

/// One look at the file reads at most this much, and no line may be longer.
const MAX_READ_BYTES: usize = 1 << 20;

/// What one line of the file asks for.
#[derive(Debug, PartialEq)]
pub enum Instruction {
    /// Restart the ack timeout.
    Working,
    /// Refuse the sample with this delay and reason.
    RetryAfter(Duration, String),
    /// Make the sample a dead letter with this reason.
    GiveUp(String),
}

impl Instruction {
    fn parse(line: &str) -> Result<Self, String> {
        let reason_or = |reason: &str, default: &str| {
            if reason.is_empty() { default.to_owned() } else { reason.to_owned() }
        };
        match split_word(line) {
            ("working", "") => Ok(Self::Working),
            ("give-up", reason) => Ok(Self::GiveUp(reason_or(reason, "its command gave it up"))),
            ("retry-after", rest) => {
                let (delay, reason) = split_word(rest);
                let delay = values::duration(delay)?;
                if delay > Backoff::MAX_DELAY {
                    return Err("a retry may be put off for 7 days at most".into());
                }
                Ok(Self::RetryAfter(delay, reason_or(reason, "its command put it off")))
            }
            _ => {
                Err("write `working`, `retry-after DURATION [REASON]` or `give-up [REASON]`".into())
            }
        }
    }
}

/// The first word of `text`, and the rest.
fn split_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    (word, rest.trim_start())
}

/// The control file of one run of the command. Dropping it removes the file.
pub struct ControlFile {
    file: NamedTempFile,
    /// What has been read of a line whose end has not been written yet.
    partial_line: Vec<u8>,
}

impl ControlFile {
    pub fn create() -> io::Result<Self> {
        Ok(Self { file: NamedTempFile::with_prefix("tidings-control-")?, partial_line: Vec::new() })
    }

    pub fn path(&self) -> &Path {
        self.file.path()
    }

    /// The instructions that were added since the last call. Once the command `has_ended`, a last line
    /// needs no newline.
    pub fn read(&mut self, has_ended: bool) -> Outcome<Vec<Instruction>> {
        let mut text = std::mem::take(&mut self.partial_line);
        let room = MAX_READ_BYTES - text.len();
        self.file.as_file().take(room as u64).read_to_end(&mut text)?;
        if text.len() == MAX_READ_BYTES {
            return Err(Failure::invalid(
                "the command wrote over 1 MiB at once to $TIDINGS_CONTROL",
            ));
        }
        if !has_ended {
            let complete = text.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
            self.partial_line = text.split_off(complete);
        }
        let text = String::from_utf8_lossy(&text);
        let parse = |line: &str| {
            Instruction::parse(line).map_err(|problem| {
                let shown = String::from_iter(line.chars().take(80));
                Failure::invalid(format!(
                    "the command wrote {shown:?} to $TIDINGS_CONTROL: {problem}"
                ))
            })
        };
        text.lines().map(str::trim).filter(|line| !line.is_empty()).map(parse).collect()
    }
}
