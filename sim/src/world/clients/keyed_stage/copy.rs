//! One copy of a keyed stage: it publishes inputs, changes its mind about being active, and joins the
//! stage's group again whenever its membership ends.

use std::time::Duration;

use fastrand::Rng;
use tidings_client_core::{Core, Draft};
use tidings_protocol::wire::Step;
use tidings_protocol::{Attributes, Moment, Retention};

use super::member::StageMember;
use crate::history::{CopyStatus, StageInput, StageRecord};
use crate::scenario::KeyedStage;

const REJOIN_DELAY: Duration = Duration::from_millis(100);

pub struct StageCopy {
    spec: KeyedStage,
    index: usize,
    /// When publishing ends.
    end: Duration,
    publish_at: Duration,
    move_at: Duration,
    member: Option<StageMember>,
    join_at: Duration,
}

impl StageCopy {
    pub fn new(spec: KeyedStage, index: usize, end: Duration) -> Self {
        let at_once = Duration::ZERO;
        Self {
            spec,
            index,
            end,
            publish_at: at_once,
            move_at: at_once,
            member: None,
            join_at: at_once,
        }
    }

    pub fn restart(&mut self, record: &mut StageRecord) {
        self.member = None;
        record.copies[self.index] = CopyStatus::default();
    }

    pub fn has_stopped_publishing(&self) -> bool {
        self.publish_at >= self.end
    }

    pub fn act(
        &mut self,
        core: &mut Core,
        record: &mut StageRecord,
        random: &mut Rng,
        (now, moment): (Duration, Moment),
    ) -> Option<Duration> {
        if now >= self.publish_at && !self.has_stopped_publishing() {
            self.publish_input(core, record, random, moment);
            self.publish_at = now + Duration::from_secs_f64(2.0 * random.f64() / self.spec.rate);
        }
        if self.member.is_none() && now >= self.join_at {
            self.member = Some(StageMember::join(&self.spec, self.index, core));
        }
        let mut member_at = Some(self.join_at);
        if let Some(member) = &mut self.member {
            if now >= self.move_at && self.move_at < self.end {
                member.change_wishes(core, &mut record.copies[self.index], random);
                self.move_at = now + self.spec.moves.0.mul_f64(2.0 * random.f64());
            }
            match member.act(core, record, random, (now, moment)) {
                Ok(at) => member_at = at,
                Err(error) => {
                    member.close(core);
                    record.failures.push((now, error));
                    self.restart(record);
                    self.join_at = now + REJOIN_DELAY;
                    member_at = Some(self.join_at);
                }
            }
        }
        let move_at = self.member.is_some().then_some(self.move_at);
        let timers = [Some(self.publish_at), move_at].into_iter().flatten();
        timers.filter(|&at| at < self.end).chain(member_at).min()
    }

    fn publish_input(
        &self,
        core: &mut Core,
        record: &mut StageRecord,
        random: &mut Rng,
        moment: Moment,
    ) {
        record.published += 1;
        let payload =
            StageInput { key: random.usize(..self.spec.keys), id: record.published }.payload();
        let draft = Draft {
            topic: &self.spec.input_topic(),
            attributes: &Attributes::default(),
            payload: payload.as_bytes(),
            flow: Step::FLOW,
            lifespan: None,
            retention: Retention::None,
            sequence: None,
        };
        // The auditor finds out which inputs were stored, so no outcome is needed here.
        drop(core.publish(draft, moment));
    }
}
