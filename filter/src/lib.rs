//! The filter language: the JMS selector subset of SQL-92, with the additions in `docs/filters.md`.
//!
//! A [`Filter`] is parsed once (`lexer`, `parser`, `syntax`) and then evaluated on each
//! [`FilterInput`] (`eval`), within a fixed `budget` of work. A [`FilterIndex`] narrows many
//! filters down to the few that may match a sample, by the conditions that `guard` derives.

mod budget;
mod error;
mod eval;
mod filter;
mod guard;
mod index;
mod input;
mod intervals;
mod json;
mod key_field;
mod lexer;
mod like;
mod limits;
mod parser;
mod partition;
mod scalar;
mod syntax;
mod value;

pub use error::{FilterError, TooCostly};
pub use filter::Filter;
pub use index::FilterIndex;
pub use input::{FilterInput, SampleView};
pub use json::parse_payload;
pub use key_field::KeyField;
pub use limits::{FilterLimits, OverLimit};
pub use partition::partition_of;
pub use value::{Params, Value};
