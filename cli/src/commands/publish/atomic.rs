//! Reads the input of `pub --atomic`, all of which is held until it is sent as one write.

use tidings_protocol::keyed::MAX_ACTIONS;

use crate::failure::{Failure, Outcome, Status};
use crate::input::Lines;

/// Reads every line, with its number. Stops at the first that is bad, or that takes the lines past
/// `limit` bytes in all or past the most samples in one write.
pub async fn read_batch(mut lines: Lines, limit: usize) -> Outcome<Vec<(u64, Vec<u8>)>> {
    let mut batch = Vec::new();
    let mut bytes = 0;
    while let Some((number, line)) = lines.next().await {
        let line = line.map_err(|failure| reject_batch(number, failure))?;
        bytes += line.len();
        if bytes > limit {
            let excess = format!("{limit} bytes in all (setting limits.payload-bytes)");
            return Err(batch_too_large(number, &excess));
        }
        if batch.len() == MAX_ACTIONS {
            return Err(batch_too_large(number, &format!("{MAX_ACTIONS} lines")));
        }
        batch.push((number, line));
    }
    Ok(batch)
}

/// The failure of the whole batch because of one of its lines.
pub fn reject_batch(line: u64, failure: Failure) -> Failure {
    Failure::new(failure.status, format!("line {line}: {}; nothing was stored", failure.message))
}

/// The failure for a batch that this line takes past `limit`.
pub fn batch_too_large(line: u64, limit: &str) -> Failure {
    let problem =
        format!("an atomic batch may have {limit}, so split the input or leave out --atomic");
    reject_batch(line, Failure::new(Status::Refused, problem))
}
