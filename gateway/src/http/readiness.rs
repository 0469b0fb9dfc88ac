//! Decides whether this node can take an HTTP request, and what `GET /ready` responds.

use tidings_client_core::Error;

use crate::context::{Availability, EndpointContext};

/// Fails if the broker is sending clients elsewhere, or does not know cluster time yet. A short
/// interruption is no failure, since requests wait it out.
pub fn check_takes_clients(cx: &EndpointContext<'_>) -> Result<(), Error> {
    if cx.shared.availability == Availability::Closed || !cx.shared.welcome.status.knows_time {
        return Err(Error::Unreachable(
            "this broker takes no clients just now; try another".into(),
        ));
    }
    Ok(())
}

/// A node is ready once it takes clients and its replicas have caught up, so that another node may then
/// be stopped.
pub fn check_ready(cx: &EndpointContext<'_>) -> Result<(), Error> {
    let problem = if cx.shared.availability != Availability::Serving {
        "not ready: it is starting, stopping, drained, only a coordinator, or cut off from the majority"
    } else if cx.shared.is_lagging {
        "not ready: its replicas have not caught up"
    } else {
        return Ok(());
    };
    Err(Error::Unreachable(problem.into()))
}
