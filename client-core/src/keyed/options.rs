//! The options that make a publish into a keyed write. The library and the gateways fill them in.

use std::time::Duration;

use tidings_protocol::access::Grant;
use tidings_protocol::keyed::{Action, Condition, CronLine, NewSample, NewSchedule, Timing, Write};
use tidings_protocol::{Limits, Retention, Stamp, Timestamp, digest, encode_attributes};

use crate::error::Error;
use crate::publish::{Draft, whole_microseconds};

/// A publish's id, condition and schedule. Nothing in it has been validated yet.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KeyedOptions {
    /// The sample is stored once for its topic, however often it is published under this id.
    pub id: Option<String>,
    /// The stamp that the topic's last conditional write must have. `Some(None)` asks that there is none.
    pub if_last: Option<Option<Stamp>>,
    /// The sample is published this long after its schedule is stored.
    pub delay: Option<Duration>,
    /// The sample is published at this cluster time.
    pub deliver_at: Option<Timestamp>,
    /// The sample is published at each time that this cron line names.
    pub cron: Option<String>,
    /// The time zone of the cron line. The default is UTC.
    pub time_zone: Option<String>,
    /// The name of the schedule.
    pub schedule: Option<String>,
}

impl KeyedOptions {
    /// No option is set.
    pub const NONE: Self = Self {
        id: None,
        if_last: None,
        delay: None,
        deliver_at: None,
        cron: None,
        time_zone: None,
        schedule: None,
    };

    /// True if no option is set, so that the publish is an ordinary one.
    pub fn is_empty(&self) -> bool {
        self.id.is_none() && self.if_last.is_none() && !self.is_schedule()
    }

    /// Whether any option of a schedule is set.
    pub fn is_schedule(&self) -> bool {
        self.delay.is_some()
            || self.deliver_at.is_some()
            || self.cron.is_some()
            || self.time_zone.is_some()
            || self.schedule.is_some()
    }

    /// The write that publishes or schedules `draft` for the user of `grant`. `random` is called only to
    /// name a schedule that has neither a name nor an id.
    pub fn to_write<'a>(
        &'a self,
        draft: &Draft<'a>,
        limits: &Limits,
        grant: &Grant,
        random: impl FnOnce() -> u128,
    ) -> Result<Write<'a>, Error> {
        let sample = new_sample(draft, limits)?;
        let action = match self.timing()? {
            None => Action::Publish(sample),
            Some(timing) => {
                let name = self.schedule.clone().unwrap_or_else(|| {
                    // A repeat must have the same name, to reach the lane that remembers its id.
                    let of_id = |id: &str| digest([&grant.user, draft.topic, id].join("\0"));
                    format!("{:032x}", self.id.as_deref().map_or_else(random, of_id))
                });
                let schedule = NewSchedule { name, timing, principal: grant.principal() };
                Action::Schedule(schedule.into(), sample)
            }
        };
        let condition = |expected| Condition { topic: draft.topic.into(), expected };
        Ok(Write {
            ids: Vec::from_iter(self.id.as_deref().map(Into::into)),
            conditions: Vec::from_iter(self.if_last.map(condition)),
            actions: vec![action],
        })
    }

    fn timing(&self) -> Result<Option<Timing>, Error> {
        let invalid = |problem: &str| Err(Error::Invalid(problem.into()));
        if self.time_zone.is_some() && self.cron.is_none() {
            return invalid("a time zone applies only to a cron line; give one, or leave it out");
        }
        match (self.delay, self.deliver_at, &self.cron) {
            (None, None, None) if self.schedule.is_some() => {
                invalid("a schedule needs a delay, a time to deliver at, or a cron line")
            }
            (None, None, None) => Ok(None),
            (Some(delay), None, None) => Ok(Some(Timing::After(delay))),
            (None, Some(time), None) => Ok(Some(Timing::At(time))),
            (None, None, Some(line)) => {
                let time_zone = self.time_zone.clone().unwrap_or_else(|| "UTC".into());
                Ok(Some(Timing::Cron(CronLine { line: line.clone(), time_zone })))
            }
            _ => invalid(
                "a schedule takes only one of a delay, a time to deliver at, and a cron line",
            ),
        }
    }
}

/// A draft as a sample of a write, such as one of an atomic batch.
pub fn new_sample<'a>(draft: &Draft<'a>, limits: &Limits) -> Result<NewSample<'a>, Error> {
    if draft.sequence.is_some() {
        return Err(Error::Refused(
            "a sample with a sequence number cannot have an id, a condition or a schedule, or be in an atomic batch; use an id in place of the number".into(),
        ));
    }
    Ok(NewSample {
        topic: draft.topic.into(),
        attributes: encode_attributes(draft.attributes, limits)?.into(),
        payload: draft.payload.into(),
        flow: draft.flow,
        expires_after_us: draft.lifespan.map(whole_microseconds),
        is_retained: draft.retention != Retention::None,
    })
}

#[cfg(test)]
mod tests {
    use tidings_protocol::Attributes;

    use super::*;

    fn action_of(options: &KeyedOptions, topic: &str, random: u128) -> Result<String, Error> {
        let draft = Draft {
            topic,
            attributes: &Attributes::default(),
            payload: b"",
            flow: Write::FLOW,
            lifespan: None,
            retention: Retention::None,
            sequence: None,
        };
        let write = options.to_write(&draft, &Limits::default(), &Grant::anonymous(), || random)?;
        Ok(write.actions[0].topic().into_owned())
    }

    #[test]
    fn an_unnamed_schedule_has_the_same_name_only_for_the_same_topic_and_id() {
        let drawn = KeyedOptions { delay: Some(Duration::ZERO), ..KeyedOptions::default() };
        assert_ne!(action_of(&drawn, "a", 1), action_of(&drawn, "a", 2));
        let with_id = |id: &str| KeyedOptions { id: Some(id.into()), ..drawn.clone() };
        assert_eq!(action_of(&with_id("x"), "a", 1), action_of(&with_id("x"), "a", 2));
        assert_ne!(action_of(&with_id("x"), "a", 1), action_of(&with_id("y"), "a", 1));
        assert_ne!(action_of(&with_id("x"), "a", 1), action_of(&with_id("x"), "b", 1));
    }

    #[test]
    fn options_of_a_schedule_that_do_not_fit_together_are_invalid() {
        let delayed = KeyedOptions { delay: Some(Duration::ZERO), ..KeyedOptions::default() };
        for options in [
            KeyedOptions { schedule: Some("name".into()), ..KeyedOptions::default() },
            KeyedOptions { time_zone: Some("UTC".into()), ..delayed.clone() },
            KeyedOptions { cron: Some("* * * * *".into()), ..delayed.clone() },
            KeyedOptions { deliver_at: Some(Timestamp::START), ..delayed },
        ] {
            assert!(matches!(action_of(&options, "a", 1), Err(Error::Invalid(_))), "{options:?}");
        }
    }
}
