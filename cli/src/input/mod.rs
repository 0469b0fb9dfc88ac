//! What commands read from the user: confirmations, payloads, lines of payloads, tables, and `{field}` templates.

mod confirmation;
mod lines;
mod payload;
mod table;
mod template;

pub use confirmation::Confirmation;
pub use lines::Lines;
pub use payload::{Input, open_input, read_payload};
pub use table::CsvFlags;
pub use template::{Fields, Template};
