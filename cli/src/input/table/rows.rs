//! Splits the lines of a table into rows of cells, and knows on which line each row begins.

use std::collections::VecDeque;
use std::io::{self, Cursor, Read};

use csv::ByteRecord;

use super::layout::{Layout, reader};
use crate::failure::{Failure, Status};
use crate::input::lines::LineFeed;

/// The rows that are not blank, from the header on.
pub struct Rows<'a> {
    reader: csv::Reader<LineByLine<'a>>,
    row: ByteRecord,
}

impl<'a> Rows<'a> {
    /// A row of more than `limit` bytes is an error.
    pub fn new(layout: Layout, feed: &'a mut LineFeed, limit: usize) -> Self {
        let lines = LineByLine {
            first_lines: layout.lines,
            feed,
            line: Cursor::default(),
            number: layout.header_line - 1,
            row_line: None,
            row_bytes: 0,
            limit,
            is_at_end: false,
            failure: None,
        };
        Self { reader: reader(lines, layout.delimiter), row: ByteRecord::new() }
    }

    pub fn feed(&mut self) -> &mut LineFeed {
        self.reader.get_mut().feed
    }

    /// The next row, with the number of its first line.
    pub fn next_row(&mut self) -> Result<Option<(u64, &ByteRecord)>, (u64, Failure)> {
        loop {
            let has_row = self.reader.read_byte_record(&mut self.row);
            let lines = self.reader.get_mut();
            let number = lines.row_line.take().unwrap_or(lines.number);
            lines.row_bytes = 0;
            if let Some(failure) = lines.failure.take() {
                return Err(failure);
            }
            if !has_row.map_err(|error| (number, Failure::invalid(error)))? {
                return Ok(None);
            }
            // Every line ends in LF, so only a row with an open quote lasts until the input ends.
            if lines.is_at_end {
                let problem = "a quote in this row is never closed; close it, and write a quote within a cell as \"\"";
                return Err((number, Failure::invalid(problem)));
            }
            if self.row.iter().any(|cell| !cell.trim_ascii().is_empty()) {
                return Ok(Some((number, &self.row)));
            }
        }
    }
}

/// Gives the CSV reader one line at a time, each ending in LF, so that it never reads ahead.
struct LineByLine<'a> {
    /// The lines that were read to find the header.
    first_lines: VecDeque<Vec<u8>>,
    feed: &'a mut LineFeed,
    /// What is left of the current line, and its number.
    line: Cursor<Vec<u8>>,
    number: u64,
    /// The first line of the row that is being read, and the row's bytes so far.
    row_line: Option<u64>,
    row_bytes: usize,
    limit: usize,
    is_at_end: bool,
    /// Why the input seemed to end, with the line to blame.
    failure: Option<(u64, Failure)>,
}

impl LineByLine<'_> {
    fn next_line(&mut self) -> Result<Option<Vec<u8>>, (u64, Failure)> {
        self.number += 1;
        let line = self.first_lines.pop_front().map(Ok).or_else(|| Some(self.feed.read_line()?.1));
        let Some(mut line) = line.transpose().map_err(|failure| (self.number, failure))? else {
            return Ok(None);
        };
        if !line.is_empty() || self.row_line.is_some() {
            let first = *self.row_line.get_or_insert(self.number);
            self.row_bytes += line.len() + 1;
            if self.row_bytes > self.limit + 1 {
                let problem = format!(
                    "the row is over the limit of {} bytes (setting limits.payload-bytes); is a quote in it never closed?",
                    self.limit
                );
                return Err((first, Failure::new(Status::Refused, problem)));
            }
        }
        line.push(b'\n');
        Ok(Some(line))
    }
}

impl Read for LineByLine<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.line.position() == self.line.get_ref().len() as u64 && !self.is_at_end {
            match self.next_line() {
                Ok(Some(line)) => self.line = Cursor::new(line),
                ended => (self.is_at_end, self.failure) = (true, ended.err()),
            }
        }
        self.line.read(buffer)
    }
}
