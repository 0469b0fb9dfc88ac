//! How the caller of a keyed write learns the outcome, as the application's [`Written`] or [`Error`].

use std::sync::Arc;

use tidings_protocol::keyed::{Action, Write, WriteOutcome, stamp_of_action};
use tidings_protocol::{LaneId, Stamp};

use super::ticket::Ticket;
use super::written::Written;
use crate::error::{Conflict, Error};

/// The names in a write that its outcome may refer to.
#[derive(Debug)]
enum Names {
    /// The topic of each condition.
    Conditions(Vec<String>),
    /// The schedule that the write makes.
    Schedule(String),
    /// The schedule that the write cancels.
    Cancelled(String),
}

/// A handle on the outcome of one keyed write.
#[derive(Clone, Debug)]
pub struct WriteTicket {
    in_batch: Ticket,
    lane: LaneId,
    /// The cluster's number of lanes.
    lanes: u8,
    action_count: u32,
    names: Option<Arc<Names>>,
}

impl WriteTicket {
    pub(super) fn new(in_batch: Ticket, write: &Write<'_>, lane: LaneId, lanes: u8) -> Self {
        let names = match &write.actions[..] {
            [Action::Schedule(schedule, _)] => Some(Names::Schedule(schedule.name.clone())),
            [Action::Cancel { name, .. }] => Some(Names::Cancelled(name.clone())),
            _ if write.conditions.is_empty() => None,
            _ => Some(Names::Conditions(
                write.conditions.iter().map(|condition| condition.topic.to_string()).collect(),
            )),
        };
        let action_count = write.actions.len() as u32;
        Self { in_batch, lane, lanes, action_count, names: names.map(Arc::new) }
    }

    pub(super) fn in_batch(&self) -> &Ticket {
        &self.in_batch
    }

    /// The write's home lane.
    pub fn lane(&self) -> LaneId {
        self.lane
    }

    /// What the lane's leader decided, or the error of the whole batch. `None` while neither is known.
    pub fn decision(&self) -> Option<Result<&WriteOutcome, Error>> {
        self.in_batch.write_outcome()
    }

    /// The outcome, or `None` while it is not known. A delete or a cancellation that found nothing succeeds
    /// with no stamp.
    pub fn outcome(&self) -> Option<Result<Written, Error>> {
        Some(self.decision()?.and_then(|decision| self.interpret(decision)))
    }

    fn interpret(&self, decision: &WriteOutcome) -> Result<Written, Error> {
        let stamp_at = |time| Stamp::new(time, self.lane);
        let names = self.names.as_deref();
        let schedule = if let Some(Names::Schedule(name)) = names { Some(name) } else { None };
        let written = Written { schedule: schedule.cloned(), ..Written::default() };
        match (decision, names) {
            (&WriteOutcome::Stored(time), _) => {
                Ok(Written { stamp: Some(stamp_at(time)), ..written })
            }
            (&WriteOutcome::Duplicate(time), _) => {
                let stamp = schedule.is_none().then(|| stamp_at(time));
                Ok(Written { stamp, is_duplicate: true, ..written })
            }
            (&WriteOutcome::Scheduled { due, .. }, _) => Ok(Written { due: Some(due), ..written }),
            (WriteOutcome::NotFound, _) => Ok(written),
            (
                &WriteOutcome::ConditionFailed { index, current },
                Some(Names::Conditions(topics)),
            ) if (index as usize) < topics.len() => {
                let topic = topics[index as usize].clone();
                Err(Error::Conflict(Conflict::Condition { topic, current: current.map(stamp_at) }))
            }
            (&WriteOutcome::IdReused(time), _) => {
                Err(Error::Conflict(Conflict::Id { first: stamp_at(time) }))
            }
            (WriteOutcome::NotOwner, Some(Names::Schedule(name) | Names::Cancelled(name))) => {
                Err(Error::Denied(format!(
                    "the schedule {name:?} belongs to another user; use another name"
                )))
            }
            (WriteOutcome::Refused(reason), _) => Err(Error::Refused(reason.to_string())),
            (WriteOutcome::ConditionFailed { .. } | WriteOutcome::NotOwner, _) => {
                Err(Error::Failed("the broker's answer does not fit the write".into()))
            }
        }
    }

    /// The stamp of each of the write's actions, given the [first](Written::stamp).
    pub fn stamps(&self, first: Stamp) -> impl ExactSizeIterator<Item = Stamp> + use<> {
        let Self { lane, lanes, action_count, .. } = *self;
        (0..action_count).map(move |index| stamp_of_action(first.time(), index, lane, lanes))
    }

    /// Waits until the outcome is known.
    pub async fn settled(&self) {
        self.in_batch.settled().await;
    }
}
