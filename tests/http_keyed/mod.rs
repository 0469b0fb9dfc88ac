//! Ids, conditions, buckets, transactions and schedules over HTTP, and their metrics.

mod buckets;
mod metrics;
mod publishing;
mod schedules;

use std::net::SocketAddr;

use serde_json::Value;

use crate::http::send_request;

#[derive(Debug)]
struct Response {
    status: u16,
    head: String,
    body: String,
}

/// Sends a request whose method and path are in `line`, and reads the whole response.
fn call(address: SocketAddr, line: &str, headers: &[&str], body: &str) -> Response {
    let (status, head, reader) = send_request(address, line, headers, body);
    Response { status, head, body: std::io::read_to_string(reader).unwrap() }
}

fn get(address: SocketAddr, path: &str) -> Response {
    call(address, &format!("GET {path}"), &[], "")
}

impl Response {
    #[track_caller]
    fn with_status(self, status: u16) -> Self {
        assert_eq!(self.status, status, "{self:?}");
        self
    }

    #[track_caller]
    fn fails_with(&self, status: u16, words: &str) {
        let problem = self.json()["error"].as_str().unwrap_or_default().to_owned();
        assert!(self.status == status && problem.contains(words), "{words}: {self:?}");
    }

    #[track_caller]
    fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("{self:?}"))
    }

    fn header(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    /// The stamp in the ETag, which must be in quotes.
    #[track_caller]
    fn etag(&self) -> &str {
        let stamp = self.header("etag").and_then(|tag| tag.strip_prefix('"')?.strip_suffix('"'));
        stamp.unwrap_or_else(|| panic!("{self:?}"))
    }
}
