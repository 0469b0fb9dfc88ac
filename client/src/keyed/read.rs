//! One read of a key, a schedule or a page of names, while it waits in the client's core.

use std::sync::Arc;
use std::time::Duration;

use tidings_client_core::{Error, ReadTicket};
use tidings_protocol::keyed::{ReadQuery, ReadResponse};

use crate::driver::Handle;

/// A read that has been started. Dropping it cancels the read.
#[derive(Debug)]
pub struct PendingRead {
    handle: Arc<Handle>,
    ticket: ReadTicket,
}

impl PendingRead {
    pub fn start(handle: &Arc<Handle>, query: ReadQuery) -> Self {
        Self { ticket: handle.with_core(|core| core.read(query)), handle: handle.clone() }
    }

    /// Waits up to `timeout` for the response. It is safe to cancel.
    pub async fn response(&self, timeout: Duration) -> Result<ReadResponse, Error> {
        let Self { handle, ticket } = self;
        handle.wait_until(ticket.settled(), handle.now() + timeout).await;
        match ticket.response() {
            Some(response) => response.clone(),
            None => {
                let late = handle.with_core(|core| core.give_up_read(ticket));
                late.map_err(|error| handle.error_if_closed().unwrap_or(error))
            }
        }
    }
}

impl Drop for PendingRead {
    fn drop(&mut self) {
        if self.ticket.response().is_none() {
            self.handle.with_core(|core| core.give_up_read(&self.ticket)).ok();
        }
    }
}
