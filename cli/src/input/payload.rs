//! Where a payload comes from: an argument, a file, or standard input. `pub` and `kv put` use it.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::lines::payload_too_large;
use crate::failure::{Failure, Outcome};

/// The bytes that a command is to send.
pub type Input = Box<dyn Read + Send>;

/// Opens the argument if there is one, else the file, else standard input. The file `-` is standard input.
pub fn open_input(argument: Option<&OsStr>, file: Option<&Path>) -> Outcome<Input> {
    Ok(match (argument, file) {
        (Some(argument), _) => Box::new(io::Cursor::new(argument.as_encoded_bytes().to_vec())),
        (None, Some(path)) if path.as_os_str() != "-" => {
            Box::new(File::open(path).map_err(|error| Failure::invalid(error).at(path.display()))?)
        }
        (None, _) => Box::new(io::stdin()),
    })
}

/// Reads the whole input as one payload. Fails as soon as that is over `limit` bytes.
pub async fn read_payload(input: Input, limit: usize) -> Outcome<Vec<u8>> {
    let mut payload = Vec::new();
    let read = move || input.take(limit as u64 + 1).read_to_end(&mut payload).map(|_| payload);
    let read = tokio::task::spawn_blocking(read).await.map_err(Failure::failed)?;
    let payload = read.map_err(|error| Failure::invalid(error).at("cannot read the input"))?;
    if payload.len() > limit {
        return Err(payload_too_large(limit));
    }
    Ok(payload)
}
