//! The operator's QoS rules, which a client or gateway applies to each sample as it is published.
//!
//! They are applied at the source because a sample's priority and reliability must be known in the
//! first queue that it meets.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::time::Duration;

use tidings_protocol::keyed::{Action, Write};
use tidings_protocol::topic::Pattern;
use tidings_protocol::{Flow, Limits, QosRule, Rules, apply_rule};

use super::draft::{Draft, whole_microseconds};
use crate::error::Error;
use crate::event::{Event, EventQueue};

/// The newest version of the rules that any broker has sent, with their patterns parsed.
#[derive(Debug, Default)]
pub struct QosRules {
    version: u64,
    rules: Vec<(Pattern, QosRule)>,
    /// The indexes of the rules that the application has been told of.
    reported: BTreeSet<usize>,
}

impl QosRules {
    /// Takes the rules that a broker sent. Older ones, from a broker that is behind, are ignored.
    pub fn update(&mut self, Rules { version, list }: &Rules) {
        if *version <= self.version {
            return;
        }
        let parse = |rule: &QosRule| {
            let pattern = Pattern::parse(&rule.pattern, &Limits::CEILING).ok()?;
            Some((pattern, rule.clone()))
        };
        *self = Self {
            version: *version,
            rules: list.iter().filter_map(parse).collect(),
            reported: BTreeSet::new(),
        };
    }

    /// The rules, oldest first.
    pub fn list(&self) -> Vec<QosRule> {
        self.rules.iter().map(|(_, rule)| rule.clone()).collect()
    }

    /// The flow that the rules give to a sample which offers `flow` on `topic`.
    pub fn flow_on(&self, topic: &str, mut flow: Flow) -> Flow {
        for (pattern, rule) in &self.rules {
            if pattern.matches(topic) {
                apply_rule(rule, &mut flow, &mut None);
            }
        }
        flow
    }

    /// Applies the rules, and calls `on_change` with the index of each rule that changes the sample
    /// and with the rule itself.
    pub fn apply(&self, draft: &mut Draft<'_>, on_change: impl FnMut(usize, &QosRule)) {
        self.apply_on(draft.topic, &mut draft.flow, &mut draft.lifespan, on_change);
    }

    fn apply_on(
        &self,
        topic: &str,
        flow: &mut Flow,
        lifespan: &mut Option<Duration>,
        mut on_change: impl FnMut(usize, &QosRule),
    ) {
        for (index, (pattern, rule)) in self.rules.iter().enumerate() {
            let offered = (*flow, *lifespan);
            if pattern.matches(topic) {
                apply_rule(rule, flow, lifespan);
            }
            if (*flow, *lifespan) != offered {
                on_change(index, rule);
            }
        }
    }

    /// Like [`apply`](Self::apply), for the samples that a write publishes or schedules. Keys have no QoS.
    /// The error is for a sample that a rule makes best-effort.
    pub fn apply_to_write<'w, 'a>(
        &self,
        write: &'w Write<'a>,
        mut on_change: impl FnMut(usize, &QosRule),
    ) -> Result<Cow<'w, Write<'a>>, Error> {
        let mut ruled = Cow::Borrowed(write);
        if self.rules.is_empty() {
            return Ok(ruled);
        }
        for (index, action) in write.actions.iter().enumerate() {
            let (Action::Publish(sample) | Action::Schedule(_, sample)) = action else { continue };
            let offered = (sample.flow, sample.expires_after_us.map(Duration::from_micros));
            let (mut flow, mut lifespan) = offered;
            self.apply_on(&sample.topic, &mut flow, &mut lifespan, &mut on_change);
            if sample.flow.is_stored() && !flow.is_stored() {
                return Err(Error::Refused(format!(
                    "a QoS rule makes {:?} best-effort, so its samples cannot have an id, a condition or a schedule, or be in an atomic batch",
                    sample.topic
                )));
            }
            if (flow, lifespan) != offered
                && let Action::Publish(sample) | Action::Schedule(_, sample) =
                    &mut ruled.to_mut().actions[index]
            {
                sample.flow = flow;
                sample.expires_after_us = lifespan.map(whole_microseconds);
            }
        }
        Ok(ruled)
    }

    /// Like [`apply_and_report`](Self::apply_and_report), for a write.
    pub(super) fn apply_to_write_and_report<'w, 'a>(
        &mut self,
        write: &'w Write<'a>,
        events: &mut EventQueue,
    ) -> Result<Cow<'w, Write<'a>>, Error> {
        let mut reported = std::mem::take(&mut self.reported);
        let ruled = self.apply_to_write(write, |index, rule| {
            if reported.insert(index) {
                events.push(Event::Overruled(rule.clone()));
            }
        });
        self.reported = reported;
        ruled
    }

    /// Applies the rules, and queues an `Overruled` event the first time that each changes a
    /// sample.
    pub(super) fn apply_and_report(&mut self, draft: &mut Draft<'_>, events: &mut EventQueue) {
        let mut reported = std::mem::take(&mut self.reported);
        self.apply(draft, |index, rule| {
            if reported.insert(index) {
                events.push(Event::Overruled(rule.clone()));
            }
        });
        self.reported = reported;
    }
}
