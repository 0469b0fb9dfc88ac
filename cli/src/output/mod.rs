//! How commands write their results: lines, tables, JSON, times and help.
//!
//! Data goes to standard output, and everything else to standard error. Text that came from the
//! cluster is escaped before it reaches a terminal.

mod data;
mod help;
mod list;
mod terminal;
mod time;

pub use data::DataOutput;
#[cfg(test)]
pub use help::EXAMPLES;
pub use help::with_examples;
pub use list::ListFormat;
pub use terminal::{byte_progress, escape, note, or_dash, print, print_json, print_table};
pub use time::{show_age, show_duration, show_time};
