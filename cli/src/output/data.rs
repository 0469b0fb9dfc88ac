//! Buffered standard output for users' own bytes, such as keys and values.

use std::io::{self, BufWriter, IsTerminal, Stdout, Write};

use serde::Serialize;

use super::terminal::escape;

/// Passes bytes to a file or a pipe unchanged, and escapes them for a terminal.
#[derive(Debug)]
pub struct DataOutput {
    writer: BufWriter<Stdout>,
    is_terminal: bool,
}

impl DataOutput {
    pub fn new() -> Self {
        Self { writer: BufWriter::new(io::stdout()), is_terminal: io::stdout().is_terminal() }
    }

    /// Writes bytes with no newline.
    pub fn write(&mut self, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        if self.is_terminal {
            self.writer.write_all(escape(&String::from_utf8_lossy(bytes.as_ref())).as_bytes())
        } else {
            self.writer.write_all(bytes.as_ref())
        }
    }

    /// Writes bytes and a newline.
    pub fn line(&mut self, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        self.write(bytes)?;
        self.writer.write_all(b"\n")
    }

    /// Writes a value as one line of JSON.
    pub fn json_line(&mut self, value: &impl Serialize) -> io::Result<()> {
        self.line(serde_json::to_vec(value)?)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}
