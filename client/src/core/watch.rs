//! Watches a subscription's deadline and its latency budget.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tidings_protocol::Moment;

use crate::{Error, Event};

/// A subscription with a deadline ends with an error when it has seen more topics.
const MOST_TOPICS: usize = 1 << 20;
/// A latency budget is judged on the samples of this last while, or on the last so many of them.
const JUDGED_TIME: Duration = Duration::from_secs(10);
const JUDGED_SAMPLES: usize = 10_000;

#[derive(Debug)]
pub struct Deadlines {
    deadline: Duration,
    /// When each topic is due. `None` once it has been reported as silent.
    topics: BTreeMap<Arc<str>, Option<Moment>>,
    due: BTreeSet<(Moment, Arc<str>)>,
}

impl Deadlines {
    pub fn new(deadline: Duration) -> Self {
        Self { deadline, topics: BTreeMap::new(), due: BTreeSet::new() }
    }

    pub fn hear(&mut self, topic: &str, now: Moment) -> Result<Option<Event>, Error> {
        let (name, due): (Arc<str>, _) = (topic.into(), now + self.deadline);
        let before = self.topics.insert(name.clone(), Some(due));
        before.flatten().inspect(|&earlier| _ = self.due.remove(&(earlier, name.clone())));
        self.due.insert((due, name));
        if self.topics.len() > MOST_TOPICS {
            return Err(Error::Refused(format!(
                "a deadline can watch {MOST_TOPICS} topics at most"
            )));
        }
        Ok((before == Some(None)).then(|| Event::Resumed { topic: topic.to_owned() }))
    }

    pub fn poll_missed(&mut self, now: Moment) -> Option<Event> {
        let (_, topic) = (self.deadline() <= now).then(|| self.due.pop_first())??;
        self.topics.insert(topic.clone(), None);
        Some(Event::DeadlineMissed { topic: topic.to_string() })
    }

    pub fn deadline(&self) -> Moment {
        self.due.first().map_or(Moment::NEVER, |&(due, _)| due)
    }
}

#[derive(Debug)]
pub struct Budget {
    bound: Duration,
    probability: f64,
    /// When each judged sample was handed over, and whether it was late.
    judged: VecDeque<(Moment, bool)>,
    late: usize,
    is_broken: bool,
}

impl Budget {
    pub fn new((bound, probability): (Duration, f64)) -> Self {
        Self { bound, probability, judged: VecDeque::new(), late: 0, is_broken: false }
    }

    /// It is restored only at half the allowance, so that it does not flicker.
    pub fn record(&mut self, latency: Duration, now: Moment) -> Option<Event> {
        while let Some(&(at, was_late)) = self.judged.front()
            && (now - at > JUDGED_TIME || self.judged.len() >= JUDGED_SAMPLES)
        {
            self.judged.pop_front();
            self.late -= usize::from(was_late);
        }
        self.judged.push_back((now, latency > self.bound));
        self.late += usize::from(latency > self.bound);
        let late = self.late as f64 / self.judged.len() as f64;
        let is_broken = late > (1.0 - self.probability) / if self.is_broken { 2.0 } else { 1.0 };
        let event = if is_broken { Event::BudgetBroken { latency } } else { Event::BudgetRestored };
        (std::mem::replace(&mut self.is_broken, is_broken) != is_broken).then_some(event)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_breaks_past_its_allowance_and_is_restored_once_the_late_samples_are_old() {
        let (prompt, slow) = (Duration::from_millis(1), Duration::from_millis(9));
        let mut budget = Budget::new((Duration::from_millis(5), 0.9));
        assert!(
            [prompt; 19]
                .into_iter()
                .chain([slow; 2])
                .all(|latency| budget.record(latency, Moment(0)).is_none())
        );
        assert!(matches!(budget.record(slow, Moment(0)), Some(Event::BudgetBroken { .. })));
        assert!((0..20).all(|_| budget.record(prompt, Moment(0)).is_none()));
        assert!(matches!(
            budget.record(prompt, Moment(1) + JUDGED_TIME),
            Some(Event::BudgetRestored)
        ));
    }
}
