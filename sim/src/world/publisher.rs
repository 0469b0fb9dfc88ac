//! A program that publishes through the production client core.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use fastrand::Rng;
use tidings_client::Error;
use tidings_client::core::{Core, Draft, Ticket};
use tidings_protocol::{Attributes, Flow, Moment, Priority};

use crate::history::History;
use crate::scenario::Publisher;

pub struct Publishing {
    plan: Publisher,
    /// Tells this life's samples from all others in the history.
    identity: usize,
    next_at: Duration,
    ends_at: Duration,
    /// The samples that the program waits for, by id.
    awaited: BTreeMap<Priority, VecDeque<(usize, Ticket)>>,
}

impl Publishing {
    pub fn new(plan: Publisher, identity: usize, first_at: Duration, ends_at: Duration) -> Self {
        Self { plan, identity, next_at: first_at, ends_at, awaited: BTreeMap::new() }
    }

    /// Returns when it next has something to do.
    pub fn act(
        &mut self,
        core: &mut Core,
        history: &mut History,
        random: &mut Rng,
        now: Duration,
        moment: Moment,
    ) -> Option<Duration> {
        if now >= self.next_at && self.next_at < self.ends_at {
            self.next_at = (self.next_at + self.plan.interval()).max(now);
            for _ in 0..self.plan.burst {
                let id = history.publish(self.identity, &self.plan, random, now);
                match self.publish(core, history, id, moment) {
                    Ok(ticket) => self
                        .awaited
                        .entry(history.published[id].priority)
                        .or_default()
                        .push_back((id, ticket)),
                    Err(error) => history.settle(id, Err(error), now),
                }
            }
        }
        let mut wake_at = Some(self.next_at).filter(|&at| at < self.ends_at);
        for queue in self.awaited.values_mut() {
            while let Some((id, ticket)) = queue.front() {
                let gives_up_at = history.published[*id].at + self.plan.timeout.0;
                let outcome = match ticket.outcome() {
                    Some(outcome) => outcome,
                    None if now >= gives_up_at => core.give_up(ticket),
                    None => {
                        wake_at = Some(wake_at.map_or(gives_up_at, |at| at.min(gives_up_at)));
                        break;
                    }
                };
                history.settle(*id, outcome, now);
                queue.pop_front();
            }
        }
        wake_at
    }

    fn publish(
        &self,
        core: &mut Core,
        history: &History,
        id: usize,
        moment: Moment,
    ) -> Result<Ticket, Error> {
        let sample = &history.published[id];
        if !core.has_room(sample.priority) {
            return Err(Error::Unreachable("the buffer is full".into()));
        }
        let (flow, payload) =
            (Flow::new(sample.reliability, sample.order, sample.priority)?, sample.payload(id));
        let (topic, attributes, lifespan) =
            (&sample.topic, &Attributes::default(), sample.lifespan);
        core.publish(
            &Draft { topic, attributes, payload: payload.as_bytes(), flow, lifespan },
            moment,
        )
    }

    /// Whether it has stopped, and the library has the outcome of all that it published.
    pub fn is_finished(&self, core: &Core) -> bool {
        self.next_at >= self.ends_at && core.unsettled().is_empty()
    }
}
