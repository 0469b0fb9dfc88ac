//! `GET /metrics`, `GET /v1/overview` and `POST /v1/token`. Each becomes one control request to the node,
//! whose response becomes the HTTP body.

use std::time::Duration;

use tidings_client_core::Error;
use tidings_protocol::access::Role;
use tidings_protocol::wire::{
    ControlRequest, ControlResponse, Inspection, RequestId, ToBroker, ToClient,
};

use super::metrics;
use crate::context::EndpointContext;
use crate::{Reply, SocketAction};

const TOKEN_LIFETIME: Duration = Duration::from_secs(8 * 3600);

/// The HTTP routes that the node's control protocol serves.
#[derive(Clone, Copy, PartialEq)]
pub enum ControlRoute {
    Metrics,
    Overview,
    /// Issues a token for the user who made the request.
    Token,
}

/// An HTTP request that waits for the node's response to a control request.
pub struct ControlCall {
    route: ControlRoute,
    has_ended: bool,
}

impl ControlCall {
    /// Sends the control request. Every route but the metrics is only for administrators.
    pub fn start(route: ControlRoute, cx: &mut EndpointContext<'_>) -> Result<Self, Error> {
        if route != ControlRoute::Metrics {
            cx.grant.require(Role::Administrator)?;
        }
        let request = match route {
            ControlRoute::Metrics => ControlRequest::Inspect(Inspection::OwnVitals),
            ControlRoute::Overview => ControlRequest::Inspect(Inspection::Vitals),
            ControlRoute::Token => ControlRequest::Issue {
                user: cx.grant.user.clone(),
                valid_for: TOKEN_LIFETIME,
                public_key: None,
                rights: None,
            },
        };
        cx.send(ToBroker::Request { id: RequestId(0), request });
        Ok(Self { route, has_ended: false })
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    pub fn handle_closed(&mut self) {
        self.has_ended = true;
    }

    /// Sends the HTTP response and closes the socket, if `message` is the node's response.
    pub fn handle_message(&mut self, message: ToClient, cx: &mut EndpointContext<'_>) {
        let ToClient::Response { response: result, .. } = message else { return };
        match result {
            Ok(response) => {
                let body = self.render(response);
                cx.act(SocketAction::Respond(Ok(Reply::Ok)));
                cx.act(SocketAction::Write(body.into()));
            }
            Err(refusal) => cx.act(SocketAction::Respond(Err(refusal.into()))),
        }
        cx.act(SocketAction::Close);
        self.has_ended = true;
    }

    /// The HTTP body for the node's response: Prometheus text for the metrics, and otherwise JSON.
    fn render(&self, response: ControlResponse) -> String {
        match response {
            ControlResponse::Overview(overview) if self.route == ControlRoute::Metrics => {
                metrics::render(*overview)
            }
            ControlResponse::Overview(overview) => {
                serde_json::to_string(&overview).expect("an overview's keys are strings")
            }
            ControlResponse::Credential(token) => serde_json::json!({ "token": token }).to_string(),
            _ => unreachable!("the node's response is of the kind that was requested"),
        }
    }
}
