//! Passes each authenticated HTTP request to its handler.

use crate::context::EndpointContext;
use crate::endpoint::Endpoint;
use crate::http::{
    ControlCall, ControlRoute, EventStream, HttpPublisher, PostOptions, ReadCall, Upload,
    check_ready, start_write,
};
use crate::{HttpRequest, Rejection, Reply, SocketAction};

/// Returns the endpoint that will finish the request, or `None` if the response has been sent or the shared
/// HTTP publisher will send it.
pub fn route_http_request(
    request: HttpRequest,
    publisher: &mut HttpPublisher,
    cx: &mut EndpointContext<'_>,
) -> Result<Option<Endpoint>, Rejection> {
    let endpoint = match request {
        HttpRequest::Ready => {
            check_ready(cx)?;
            cx.act(SocketAction::Respond(Ok(Reply::Ok)));
            return Ok(None);
        }
        HttpRequest::Publish { topic, query, content_type, headers, payload, lease } => {
            let (options, keyed) =
                PostOptions::parse(topic, &query, content_type, &headers, cx.shared.time)?;
            publisher.publish(options, &keyed, Upload { payload, lease }, cx)?;
            return Ok(None);
        }
        HttpRequest::Write { route, query, content_type, headers, payload, lease } => {
            let upload = Upload { payload, lease };
            start_write(route, &query, content_type, &headers, upload, publisher, cx)?;
            return Ok(None);
        }
        HttpRequest::Read { route, query, headers } => {
            Endpoint::Read(ReadCall::start(route, &query, headers, cx)?.into())
        }
        HttpRequest::Subscribe { query, last_event_id } => {
            Endpoint::EventStream(EventStream::open(&query, last_event_id, cx)?.into())
        }
        HttpRequest::Metrics => Endpoint::Control(ControlCall::start(ControlRoute::Metrics, cx)?),
        HttpRequest::Overview => Endpoint::Control(ControlCall::start(ControlRoute::Overview, cx)?),
        HttpRequest::Token => Endpoint::Control(ControlCall::start(ControlRoute::Token, cx)?),
    };
    Ok(Some(endpoint))
}
