//! Reads a table with a header, such as a CSV file, as one JSON object for each row.
//!
//! `layout` finds the delimiter and the header, `rows` splits the rest into cells, and `columns` makes
//! JSON of them.

mod columns;
mod layout;
mod rows;
#[cfg(test)]
mod tests;

use std::io::Read;

use self::columns::{Columns, Decimal};
use self::layout::Layout;
use self::rows::Rows;
use super::lines::{LineFeed, Lines, payload_too_large};
use crate::failure::{Failure, Outcome};
use crate::output::note;

/// The flags that say what a table leaves open.
#[derive(Clone, Copy, Default, clap::Args)]
#[command(next_help_heading = "Tables")]
pub struct CsvFlags {
    /// The character between the cells, or `tab` [default: found from the header]
    #[arg(long, value_name = "CHARACTER", value_parser = delimiter)]
    delimiter: Option<u8>,
    /// The line that names the columns [default: the first that is no title]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    header_line: Option<u64>,
    /// The decimal mark of numbers [default: point, but 1,5 in a table with no commas between cells is refused]
    #[arg(long, value_name = "MARK")]
    decimal: Option<Decimal>,
}

fn delimiter(text: &str) -> Result<u8, String> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        &[byte] if !matches!(byte, b'"' | b'\n' | b'\r') => Ok(byte),
        _ => Err("a delimiter is one ASCII character, such as ';', or the word tab".into()),
    }
}

impl CsvFlags {
    /// Refuses the flags if there is no table for them to describe.
    pub fn check(&self, has_table: bool) -> Outcome {
        if !has_table
            && (self.delimiter.is_some() || self.header_line.is_some() || self.decimal.is_some())
        {
            return Err(Failure::invalid("--delimiter, --header-line and --decimal need --csv"));
        }
        Ok(())
    }

    /// Starts to read a table. Each row has the number of the line on which it begins. A row whose JSON
    /// has more than `limit` bytes is an error.
    pub fn read(self, input: Box<dyn Read + Send>, limit: usize) -> Lines {
        Lines::read_with(input, limit, move |feed| {
            if let Err((number, failure)) = self.convert(feed, limit) {
                feed.push((number, Err(failure)));
            }
        })
    }

    /// Feeds the rows as JSON. The error comes with its line's number.
    fn convert(self, feed: &mut LineFeed, limit: usize) -> Result<(), (u64, Failure)> {
        let Some(layout) = Layout::find(feed, self.delimiter, self.header_line)? else {
            return Ok(());
        };
        if layout.has_title && self.header_line.is_none() {
            note(format_args!(
                "taking line {} as the header, and what is above it as a title; if that is wrong, give --header-line",
                layout.header_line
            ));
        }
        let delimiter = layout.delimiter;
        let mut rows = Rows::new(layout, feed, limit);
        let Some((header_line, header)) = rows.next_row()? else { return Ok(()) };
        let mut columns =
            Columns::new(header, header_line, self.header_line.is_some(), delimiter, self.decimal)
                .map_err(|problem| (header_line, Failure::invalid(problem)))?;
        while let Some((number, row)) = rows.next_row()? {
            if columns.is_header(row) {
                note(format_args!("line {number} repeats the header, and is left out"));
                continue;
            }
            let json =
                columns.convert(row).map_err(|problem| (number, Failure::invalid(problem)))?;
            for warning in columns.take_warnings() {
                note(format_args!("line {number}: {warning}"));
            }
            if json.len() > limit {
                return Err((number, payload_too_large(limit)));
            }
            rows.feed().push((number, Ok(json)));
        }
        Ok(())
    }
}
