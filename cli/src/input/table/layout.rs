//! Finds a table's delimiter, and its header below any title.
//!
//! The choice depends only on the lines up to the first row, so rows from a quiet pipe are not held up.

use std::cmp::Reverse;
use std::collections::VecDeque;

use csv::ByteRecord;

use crate::failure::Failure;
use crate::input::lines::LineFeed;

/// The delimiters that are tried. Of two that fit equally well, the earlier is the less likely to be text.
const DELIMITERS: [u8; 4] = [b'\t', b';', b',', b'|'];
/// The search for the header ends after this many lines, or this many bytes.
const SEARCH_LINES: usize = 50;
const SEARCH_BYTES: usize = 1 << 20;

/// How a table is written.
pub struct Layout {
    pub delimiter: u8,
    pub header_line: u64,
    /// Whether a line above the header has text.
    pub has_title: bool,
    /// The lines that have been read, from the header on.
    pub lines: VecDeque<Vec<u8>>,
}

/// The row that would be the header with one delimiter.
struct Candidate {
    delimiter: u8,
    /// The index of its line among those that have been read.
    line: usize,
    names: usize,
    /// Whether the next row has as many cells.
    is_confirmed: bool,
}

impl Layout {
    /// Reads the first lines. `None` if all lines are blank.
    pub fn find(
        feed: &mut LineFeed,
        delimiter: Option<u8>,
        header_line: Option<u64>,
    ) -> Result<Option<Self>, (u64, Failure)> {
        let delimiters = delimiter.as_ref().map_or(&DELIMITERS[..], std::slice::from_ref);
        let (mut lines, mut text, mut first_line) = (VecDeque::new(), Vec::new(), 0);
        let mut best = None;
        while lines.len() < SEARCH_LINES && text.len() < SEARCH_BYTES {
            let Some((number, line)) = feed.read_line() else { break };
            let line = line.map_err(|failure| (number, failure))?;
            if lines.is_empty() {
                if header_line.map_or(line.trim_ascii().is_empty(), |header| number < header) {
                    continue;
                }
                first_line = number;
            }
            text.extend(line.iter().chain(b"\n"));
            lines.push_back(line);
            let candidates = delimiters
                .iter()
                .filter_map(|&delimiter| candidate(&text, delimiter, header_line.is_some()));
            best = candidates.min_by_key(|it| (!it.is_confirmed, it.line, Reverse(it.names)));
            if best.as_ref().is_some_and(|best| best.is_confirmed) {
                break;
            }
        }
        if lines.is_empty() {
            return match header_line {
                Some(line) => {
                    Err((line, Failure::invalid("the input ends before this --header-line")))
                }
                None => Ok(None),
            };
        }
        let is_blank = |line: &Vec<u8>| line.trim_ascii().is_empty();
        let stands_apart =
            lines.get(1).is_some_and(is_blank) && !lines.iter().skip(2).all(is_blank);
        if best.is_none() && header_line.is_none() && stands_apart {
            let problem = "the table has one column, and this line may be its title or its header; name the header with --header-line";
            return Err((first_line, Failure::invalid(problem)));
        }
        // With no header that a row confirms, nothing is skipped. The table has one column, or it is
        // ragged, which its rows will show.
        let (delimiter, above) = match best {
            Some(best) if best.is_confirmed || best.line == 0 => (best.delimiter, best.line),
            Some(best) if best.names > 2 => (best.delimiter, 0),
            _ => (delimiter.unwrap_or(b','), 0),
        };
        let has_title = lines.drain(..above).any(|line| line.iter().any(|&byte| byte != delimiter));
        Ok(Some(Self { delimiter, header_line: first_line + above as u64, has_title, lines }))
    }
}

/// A reader that splits rows at LF alone, and leaves it to its caller to count their cells.
pub fn reader<R: std::io::Read>(input: R, delimiter: u8) -> csv::Reader<R> {
    csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .terminator(csv::Terminator::Any(b'\n'))
        .has_headers(false)
        .flexible(true)
        .from_reader(input)
}

fn candidate(text: &[u8], delimiter: u8, is_first_line: bool) -> Option<Candidate> {
    let rows = whole_rows(text, delimiter);
    let next = |index: usize| rows.get(index + 1).map(|(_, row)| row);
    let index =
        (0..rows.len()).find(|&index| is_first_line || !is_title(&rows[index].1, next(index)))?;
    let (line, header) = &rows[index];
    let is_confirmed = next(index).is_some_and(|row| row.len() == header.len());
    (header.len() > 1).then_some(Candidate {
        delimiter,
        line: *line,
        names: filled(header),
        is_confirmed,
    })
}

/// The rows that are not blank, each with the index of its first line. One whose quote is still open is
/// left out.
fn whole_rows(text: &[u8], delimiter: u8) -> Vec<(usize, ByteRecord)> {
    // Only a row with an open quote reaches past the text, into the blank line that is added.
    let mut reader = reader(std::io::Read::chain(text, &b"\n"[..]), delimiter);
    let (mut rows, mut row) = (Vec::new(), ByteRecord::new());
    while let Ok(true) = reader.read_byte_record(&mut row)
        && let Some(read) = text.get(..reader.position().byte() as usize)
    {
        let breaks = |bytes| memchr::memchr_iter(b'\n', bytes).count();
        if filled(&row) > 0 {
            rows.push((breaks(read) - 1 - breaks(row.as_slice()), row.clone()));
        }
    }
    rows
}

fn filled(row: &ByteRecord) -> usize {
    row.iter().filter(|cell| !cell.trim_ascii().is_empty()).count()
}

/// Whether a row is a title, a comment or a label with its value. Spreadsheets pad those with empty cells.
fn is_title(row: &ByteRecord, next: Option<&ByteRecord>) -> bool {
    let first = row[0].trim_ascii();
    let has_only_names = |row: &ByteRecord| {
        row.iter().all(|cell| !cell.trim_ascii().first().is_some_and(u8::is_ascii_digit))
    };
    (filled(row) == 1 && !first.is_empty())
        || (filled(row) == 2 && first.ends_with(b":") && !row[1].trim_ascii().ends_with(b":"))
        || next.is_some_and(|next| {
            let is_far_narrower =
                !first.is_empty() && 2 * filled(row) <= filled(next) && has_only_names(next);
            is_far_narrower || (first.starts_with(b"# ") && row.len() != next.len())
        })
}
