//! Hands a keyed write to the client's core, and waits for room if there is none.

use std::sync::Arc;
use std::time::Duration;

use tidings_client_core::{Core, Error};
use tidings_protocol::Moment;
use tidings_protocol::keyed::Write;

use super::receipt::{Awaited, Receipt};
use crate::driver::Handle;

/// How long a publish, a write or a read waits, unless the application says otherwise.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// Queues `write`. `timeout` covers the wait for room and the receipt's wait for the outcome. If the call
/// is cancelled, nothing is queued.
pub async fn queue_write(
    handle: &Arc<Handle>,
    write: &Write<'_>,
    timeout: Duration,
) -> Result<Receipt, Error> {
    // A loop of sends that never wait must not keep the driver's task from running.
    tokio::task::coop::consume_budget().await;
    let called_at = handle.now();
    let push = |core: &mut Core, now: Moment| core.write(write, called_at, now);
    let ticket = match handle.try_publish(|core| push(core, called_at)) {
        Some(result) => result?,
        None => {
            let queued = handle.publish_when_ready(|core| push(core, handle.now()));
            // The box keeps the future small for the usual case, in which nothing waits.
            Box::pin(tokio::time::timeout(timeout, queued)).await.unwrap_or_else(|_| {
                let cause = "the buffer stayed full, the user stayed over its rate, or no broker could confirm the user's rights";
                Err(Error::Unreachable(format!("not stored: {cause}")))
            })?
        }
    };
    Ok(Receipt::new(handle.clone(), Awaited::Write(ticket), called_at + timeout))
}
