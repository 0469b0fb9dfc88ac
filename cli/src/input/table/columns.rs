//! Makes a JSON object of a table's row, with the names in its header.

use std::collections::BTreeMap;

use csv::ByteRecord;

/// Every whole number up to this is exact in a float, which is all that many JSON readers have.
const MAX_EXACT_INTEGER: u64 = 1 << 53;

/// What separates the whole part of a number from its fraction.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Decimal {
    /// 1.5 is a number, and 1,5 is text
    Point,
    /// 1,5 is a number, and 1.5 is text
    Comma,
}

/// What a column has held so far.
#[derive(Default)]
struct Contents {
    has_number: bool,
    /// The start of its first text.
    text: Option<String>,
    is_reported: bool,
}

/// The columns that a header names.
pub struct Columns {
    /// Each name, up to the last that is not empty.
    names: Vec<String>,
    /// One for each name.
    contents: Vec<Contents>,
    header_line: u64,
    /// Whether the header has a space after each delimiter, which the cells then have too.
    is_padded: bool,
    /// `None` if a number with a comma may be either a number or text, and so is refused.
    decimal: Option<Decimal>,
}

impl Columns {
    /// Reads the header. `is_chosen` says whether the user has named its line.
    pub fn new(
        header: &ByteRecord,
        header_line: u64,
        is_chosen: bool,
        delimiter: u8,
        decimal: Option<Decimal>,
    ) -> Result<Self, String> {
        let names = header.iter().map(|cell| Ok(text_of(cell)?.trim().to_owned()));
        let mut names = names.collect::<Result<Vec<_>, String>>()?;
        while names.pop_if(|name| name.is_empty()).is_some() {}
        if !is_chosen && names.first().is_some_and(|name| name.starts_with("{\"") || name == "{") {
            return Err("this is JSON, and no table; read it as lines, without --csv".into());
        }
        if let Some(number) = names.iter().find(|name| !is_chosen && is_exact_number(name)) {
            return Err(format!(
                "the header has the number {number} as a name, so it may be a row; add a header, or \
                 confirm this one with --header-line {header_line}"
            ));
        }
        let mut columns = BTreeMap::new();
        for (name, column) in names.iter().zip(1..).filter(|(name, _)| !name.is_empty()) {
            if let Some(earlier) = columns.insert(name, column) {
                return Err(format!(
                    "the header names both column {earlier} and column {column} {name:.60?}; rename one of them"
                ));
            }
        }
        let is_padded =
            header.len() > 1 && header.iter().skip(1).all(|cell| cell.starts_with(b" "));
        let decimal = decimal.or((delimiter == b',').then_some(Decimal::Point));
        let contents = names.iter().map(|_| Contents::default()).collect();
        Ok(Self { names, contents, header_line, is_padded, decimal })
    }

    /// Whether a row repeats the header, as where files have been joined. With one column it may be a value.
    pub fn is_header(&self, row: &ByteRecord) -> bool {
        let is_same = |(name, cell): (&String, &[u8])| {
            cell.strip_prefix("\u{feff}".as_bytes()).unwrap_or(cell).trim_ascii() == name.as_bytes()
        };
        self.names.len() > 1
            && row.len() >= self.names.len()
            && self.names.iter().zip(row).all(is_same)
    }

    /// The row as an object, with its fields in the order of the columns.
    pub fn convert(&mut self, row: &ByteRecord) -> Result<Vec<u8>, String> {
        let (width, line) = (self.names.len(), self.header_line);
        let has_more = row.iter().skip(width).any(|cell| !cell.trim_ascii().is_empty());
        if row.len() < width || has_more {
            let advice = match has_more {
                true => "name every column, put quotes around a cell that holds the delimiter",
                false => "give every row all its cells, remove a line that is no row",
            };
            return Err(format!(
                "the row's cells number {}, and the names in the header on line {line} number {width}; \
                 {advice}, or give --header-line or --delimiter",
                row.len()
            ));
        }
        let mut json = vec![b'{'];
        for ((name, cell), column) in self.names.iter().zip(row).zip(1..) {
            let cell = text_of(cell)?;
            if name.is_empty() && cell.trim().is_empty() {
                continue;
            }
            if name.is_empty() {
                return Err(format!(
                    "column {column} has a value, but no name in the header on line {line}; give it one"
                ));
            }
            if json.len() > 1 {
                json.push(b',');
            }
            write_text(&mut json, name);
            json.push(b':');
            let start = json.len();
            self.write_cell(&mut json, name, if self.is_padded { cell.trim() } else { cell })?;
            let contents = &mut self.contents[column - 1];
            match json[start] {
                b'"' if contents.text.is_none() => contents.text = Some(format!("{cell:.60}")),
                b'-' | b'0'..=b'9' => contents.has_number = true,
                _ => {}
            }
        }
        json.push(b'}');
        Ok(json)
    }

    /// A warning for each column that has just come to hold both numbers and text, as it does when a number
    /// is spelled `1,250.5` or `(3)`, or when a row has units or totals.
    pub fn take_warnings(&mut self) -> Vec<String> {
        let mut warnings = Vec::new();
        for (name, contents) in self.names.iter().zip(&mut self.contents) {
            if let Contents { has_number: true, text: Some(text), is_reported: false } = contents {
                warnings.push(format!(
                    "the column {name:.60?} has numbers, but {text:?} in it stays text"
                ));
                contents.is_reported = true;
            }
        }
        warnings
    }

    /// Writes a number with its own digits, a boolean, null for an empty cell, or else the text.
    fn write_cell(&self, json: &mut Vec<u8>, name: &str, cell: &str) -> Result<(), String> {
        let with_point = cell.contains(',').then(|| cell.replacen(',', ".", 1));
        let with_point = with_point.filter(|number| is_exact_number(number));
        let plain = match (cell, self.decimal, &with_point) {
            ("", ..) => "null",
            ("true" | "True" | "TRUE", ..) => "true",
            ("false" | "False" | "FALSE", ..) => "false",
            (_, Some(Decimal::Comma), Some(number)) => number,
            (_, None, Some(_)) => {
                return Err(format!(
                    "its {name:.60?} is {cell}, which may be a number; give --decimal comma if it is, \
                     or --decimal point to keep it as text"
                ));
            }
            (_, Some(Decimal::Comma), None) if cell.contains('.') => "",
            _ if is_exact_number(cell) => cell,
            _ => "",
        };
        if plain.is_empty() {
            write_text(json, cell);
        } else {
            json.extend(plain.as_bytes());
        }
        Ok(())
    }
}

fn write_text(json: &mut Vec<u8>, text: &str) {
    serde_json::to_writer(json, text).expect("text can be written to memory");
}

fn text_of(cell: &[u8]) -> Result<&str, String> {
    str::from_utf8(cell).map_err(|_| {
        format!("{:.60?} is not UTF-8; save the table as CSV UTF-8", String::from_utf8_lossy(cell))
    })
}

/// Whether `text` is a number in JSON's spelling whose every digit survives being read as a float. So
/// `007`, `+1`, a long id and a code such as `12E3` are not.
fn is_exact_number(text: &str) -> bool {
    let unsigned = text.strip_prefix('-').unwrap_or(text);
    if !unsigned.starts_with(|c: char| c.is_ascii_digit())
        || !unsigned.ends_with(|c: char| c.is_ascii_digit())
        || text == "-0"
    {
        return false;
    }
    let Ok(number) = serde_json::from_str::<f64>(unsigned) else { return false };
    if let Ok(integer) = unsigned.parse::<u64>() {
        return integer <= MAX_EXACT_INTEGER;
    }
    let significant = |number: &str| {
        let mantissa = number.split(['e', 'E']).next().unwrap_or_default();
        mantissa.replace('.', "").trim_matches('0').to_owned()
    };
    unsigned.contains(['.', '+', '-'])
        && significant(unsigned) == significant(&format!("{number:e}"))
}
