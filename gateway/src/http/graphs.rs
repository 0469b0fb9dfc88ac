//! `GET /v1/graphs`: reads the bucket `$graphs` as the request's user, and gives each graph's status.

use std::collections::VecDeque;

use tidings_client_core::{Error, unexpected_response};
use tidings_graph::documents::{BUCKET, Documents, GraphStatus};
use tidings_protocol::keyed::{ReadQuery, ReadResponse, StoredValue, key_topic};

/// A request is refused once the bucket turns out to have more keys or bytes than this.
const MAX_KEYS: usize = 4096;
const MAX_BYTES: usize = 16 << 20;
/// So few values are read at once that one round cannot take much memory.
const READS_IN_A_ROUND: usize = 16;

/// How far one request has got through the bucket.
#[derive(Clone)]
pub struct GraphReading {
    /// Where the next page of keys starts. `None` once all keys are listed.
    next_page: Option<String>,
    unread_keys: VecDeque<String>,
    values: Vec<(String, StoredValue)>,
}

impl GraphReading {
    pub fn new() -> Self {
        Self { next_page: Some(String::new()), unread_keys: VecDeque::new(), values: Vec::new() }
    }

    /// The next round of reads, which is empty once all is read.
    pub fn queries(&self) -> Result<Vec<ReadQuery>, Error> {
        if let Some(from) = self.next_page.clone() {
            return Ok(vec![ReadQuery::Keys { bucket: BUCKET.into(), pattern: "#".into(), from }]);
        }
        let keys = self.unread_keys.iter().take(READS_IN_A_ROUND);
        keys.map(|key| Ok(ReadQuery::Key(key_topic(BUCKET, key)?))).collect()
    }

    /// Takes the responses to [`queries`](Self::queries), in their order.
    pub fn handle_responses(&mut self, responses: Vec<ReadResponse>) -> Result<(), Error> {
        for response in responses {
            match response {
                ReadResponse::Names { names, next } => {
                    self.unread_keys.extend(names);
                    self.next_page = next;
                }
                ReadResponse::Value(stored) => {
                    let key = self.unread_keys.pop_front().ok_or_else(unexpected_response)?;
                    // A key that has expired since it was listed has no value.
                    self.values.extend(stored.map(|stored| (key, stored)));
                }
                _ => return Err(unexpected_response()),
            }
        }
        let bytes: usize = self.values.iter().map(|(_, stored)| stored.value.len()).sum();
        if self.unread_keys.len() > MAX_KEYS || bytes > MAX_BYTES {
            return Err(Error::Refused(format!(
                "the bucket {BUCKET} has over {MAX_KEYS} keys or {} MiB; use `tidings graph show`",
                MAX_BYTES >> 20
            )));
        }
        Ok(())
    }

    /// The status of each graph, by name.
    pub fn statuses(&self) -> Vec<GraphStatus> {
        let mut documents = Documents::default();
        for (key, stored) in &self.values {
            documents.insert(key, &stored.value, stored.revision);
        }
        documents.statuses()
    }
}
