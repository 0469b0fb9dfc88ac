//! `GET /metrics`, `/v1/overview` and `/ready`.

use tidings_client::Error;
use tidings_protocol::access::Role;
use tidings_protocol::wire::{Answer, Inspection, Question, QuestionId, ToBroker, ToClient};

use super::metrics;
use crate::SocketAction;
use crate::turn::{Service, Turn};

/// A request that waits for the node's answer.
pub struct Report {
    is_metrics: bool,
    pub has_ended: bool,
}

impl Report {
    pub fn open(is_metrics: bool, turn: &mut Turn<'_>) -> Result<Self, Error> {
        (!is_metrics).then(|| turn.grant.require(Role::Administrator)).transpose()?;
        let inspection = if is_metrics { Inspection::OwnVitals } else { Inspection::Vitals };
        turn.send(ToBroker::Ask { id: QuestionId(0), question: Question::Inspect(inspection) });
        Ok(Self { is_metrics, has_ended: false })
    }

    pub fn handle_message(&mut self, message: ToClient, turn: &mut Turn<'_>) {
        match message {
            ToClient::Answer { answer: Ok(Answer::Overview(overview)), .. } => {
                let body = if self.is_metrics {
                    metrics::render(*overview)
                } else {
                    serde_json::to_string(&overview).expect("its keys are text")
                };
                turn.act(SocketAction::Answer(Ok(None)));
                turn.act(SocketAction::Write(body.into()));
            }
            ToClient::Answer { answer: Err(refusal), .. } => {
                turn.act(SocketAction::Answer(Err(refusal.into())))
            }
            _ => return,
        }
        turn.act(SocketAction::Close);
        self.has_ended = true;
    }
}

pub fn check_ready(turn: &Turn<'_>) -> Result<(), Error> {
    let problem = "not ready: it is starting, stopping, drained, only a coordinator, or cut off from the majority";
    (turn.station.service == Service::Open)
        .then_some(())
        .ok_or_else(|| Error::Unreachable(problem.into()))
}
