//! Builds the reply to each kind of keyed write from the write's outcome.

use serde_json::json;
use tidings_client_core::{WriteTicket, Written};

use crate::{Rejection, Reply};

/// The route that a keyed write came by.
#[derive(Clone, Copy, Debug)]
pub enum WriteKind {
    Publish,
    Put,
    Delete,
    Transaction,
    CancelSchedule,
}

impl WriteKind {
    /// The reply to a write of this kind that has not failed.
    pub fn reply(self, written: Written, ticket: &WriteTicket) -> Result<Reply, Rejection> {
        let Written { stamp, is_duplicate, schedule, due, .. } = written;
        let stamp_text = stamp.map(|stamp| stamp.to_string());
        let mut body = json!({ "duplicate": is_duplicate });
        match self {
            Self::Publish => {
                body["stamp"] = stamp_text.into();
                if let Some(name) = schedule {
                    body["schedule"] = name.into();
                    body["due"] = due.map(|due| due.to_string()).into();
                }
            }
            Self::Put => body["revision"] = stamp_text.into(),
            Self::Transaction => {
                let stamps = stamp.into_iter().flat_map(|first| ticket.stamps(first));
                body["stamps"] = stamps.map(|stamp| stamp.to_string()).collect();
                return Ok(Reply::Written(None, body));
            }
            Self::Delete => return Ok(Reply::NoContent(stamp)),
            Self::CancelSchedule if stamp.is_some() => return Ok(Reply::NoContent(None)),
            Self::CancelSchedule => {
                return Err(Rejection::NotFound(
                    "no schedule of that name is pending: it has fired, was cancelled, or was never made".into(),
                ));
            }
        }
        Ok(Reply::Written(stamp, body))
    }
}
