//! Reads lines of input on a thread of its own, so that a quiet pipe never holds up the connection.
//! `pub --lines`, `pub --csv`, `run --offline` and `graph test` use it.
//!
//! The thread passes lines on in groups, so that the channel is not used once for every line.

use std::io::{BufRead, BufReader, Read};

use tokio::sync::mpsc;

use crate::failure::{Failure, Outcome, Status};

/// The reading thread waits while this many groups of lines have not been taken.
const WAITING_GROUPS: usize = 2;
const GROUP_LINES: usize = 1024;
const GROUP_BYTES: usize = 1 << 20;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// A line's number, from 1, and its bytes or why they cannot be had.
pub type Line = (u64, Outcome<Vec<u8>>);

/// The input's lines that are not blank. There are no more after a line that is an error.
pub struct Lines {
    groups: mpsc::Receiver<Vec<Line>>,
    group: std::vec::IntoIter<Line>,
}

impl Lines {
    /// Starts the reading thread. A line of more than `limit` bytes is an error.
    pub fn read(input: Box<dyn Read + Send>, limit: usize) -> Self {
        Self::read_with(input, limit, |feed| {
            while let Some((number, line)) = feed.read_line() {
                if !line.as_ref().is_ok_and(|text| text.trim_ascii().is_empty()) {
                    feed.push((number, line));
                }
            }
        })
    }

    /// Starts a reading thread on which `convert` decides what the input's lines become.
    pub(super) fn read_with(
        input: Box<dyn Read + Send>,
        limit: usize,
        convert: impl FnOnce(&mut LineFeed) + Send + 'static,
    ) -> Self {
        let (sender, groups) = mpsc::channel(WAITING_GROUPS);
        let mut feed = LineFeed {
            input: BufReader::with_capacity(64 << 10, input),
            reader: LineReader { limit, is_after_cr: false, has_text: false },
            number: 0,
            group: Vec::new(),
            group_bytes: 0,
            groups: sender,
            is_finished: false,
        };
        std::thread::spawn(move || {
            convert(&mut feed);
            feed.send_group();
        });
        Self { groups, group: Vec::new().into_iter() }
    }

    /// Waits until there is another line, or returns false at the input's end. This is safe to
    /// cancel.
    pub async fn has_more(&mut self) -> bool {
        while self.group.len() == 0
            && let Some(group) = self.groups.recv().await
        {
            self.group = group.into_iter();
        }
        self.group.len() > 0
    }

    /// The next line, or `None` at the input's end. This is safe to cancel.
    pub async fn next(&mut self) -> Option<Line> {
        self.has_more().await;
        self.group.next()
    }
}

/// The reading thread's side of [`Lines`]: it reads the input's lines, and passes on what is made of them.
pub struct LineFeed {
    input: BufReader<Box<dyn Read + Send>>,
    reader: LineReader,
    /// The number of the last line that was read.
    number: u64,
    /// What has yet to be passed on, and its size.
    group: Vec<Line>,
    group_bytes: usize,
    groups: mpsc::Sender<Vec<Line>>,
    is_finished: bool,
}

impl LineFeed {
    /// The next line, even if it is blank. There is none after the input's end, after an error, or once
    /// the [`Lines`] are dropped.
    pub fn read_line(&mut self) -> Option<Line> {
        // A group is sent before any read that may block, so that no line waits for a quiet pipe.
        let buffered = self.input.buffer();
        let may_block = find_line_end(buffered.strip_prefix(b"\n").unwrap_or(buffered)).is_none();
        if may_block || self.group.len() >= GROUP_LINES || self.group_bytes >= GROUP_BYTES {
            self.send_group();
        }
        if self.is_finished {
            return None;
        }
        let line = self.reader.read(&mut self.input).transpose();
        self.is_finished = !matches!(line, Some(Ok(_)));
        self.number += 1;
        Some((self.number, line?))
    }

    pub fn push(&mut self, line: Line) {
        self.group_bytes += line.1.as_ref().map_or(0, Vec::len);
        self.group.push(line);
    }

    fn send_group(&mut self) {
        if !self.group.is_empty() {
            self.is_finished |= self.groups.blocking_send(std::mem::take(&mut self.group)).is_err();
            self.group_bytes = 0;
        }
    }
}

fn find_line_end(bytes: &[u8]) -> Option<usize> {
    memchr::memchr2(b'\n', b'\r', bytes)
}

/// Splits input into lines at LF, CRLF and CR.
struct LineReader {
    limit: usize,
    /// The last line ended in CR, so an LF that comes next is part of that line's end.
    is_after_cr: bool,
    /// Whether a line that is not empty has been read.
    has_text: bool,
}

impl LineReader {
    /// The next line without its end, or `None` at the input's end.
    fn read(&mut self, input: &mut impl BufRead) -> Outcome<Option<Vec<u8>>> {
        let mut line = Vec::new();
        loop {
            let buffer = input.fill_buf().map_err(Failure::invalid)?;
            if std::mem::take(&mut self.is_after_cr) && buffer.starts_with(b"\n") {
                input.consume(1);
                continue;
            }
            if buffer.is_empty() && line.is_empty() {
                return Ok(None);
            }
            let end = find_line_end(buffer);
            line.extend_from_slice(&buffer[..end.unwrap_or(buffer.len())]);
            self.is_after_cr = end.is_some_and(|end| buffer[end] == b'\r');
            let taken = end.map_or(buffer.len(), |end| end + 1);
            input.consume(taken);
            if end.is_some() || taken == 0 || line.len() > self.limit + BYTE_ORDER_MARK.len() {
                return self.check(line).map(Some);
            }
        }
    }

    /// Strips a leading byte order mark, and refuses a line that is too long. Also refuses input
    /// whose first line shows it to be UTF-16 or binary.
    fn check(&mut self, mut line: Vec<u8>) -> Outcome<Vec<u8>> {
        if !self.has_text && line.starts_with(BYTE_ORDER_MARK) {
            line.drain(..BYTE_ORDER_MARK.len());
        }
        if line.len() > self.limit {
            return Err(payload_too_large(self.limit));
        }
        if !self.has_text && matches!(line[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
            return Err(Failure::invalid("the input is UTF-16; save it as UTF-8"));
        }
        if !self.has_text && line.contains(&0) {
            return Err(Failure::invalid(
                "the input has NUL bytes, so it is UTF-16 or is not text; save it as UTF-8",
            ));
        }
        self.has_text |= !line.is_empty();
        Ok(line)
    }
}

/// The failure for a payload of more than `limit` bytes.
pub fn payload_too_large(limit: usize) -> Failure {
    let problem =
        format!("the payload is over the limit of {limit} bytes (setting limits.payload-bytes)");
    Failure::new(Status::Refused, problem)
}
