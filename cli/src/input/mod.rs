//! What commands read from the user: confirmations, payloads, lines of payloads, recordings, tables,
//! and `{field}` templates.

mod confirmation;
mod lines;
mod payload;
mod recording;
mod table;
mod template;

pub use confirmation::Confirmation;
pub use lines::Lines;
pub use payload::{Input, open_input, read_payload};
pub use recording::{Recorded, RecordedEvent};
pub use table::CsvFlags;
pub use template::{Fields, Template};
