//! One membership of a copy in its stage's standby group. On standby it follows the stage's keys. Once it is
//! active and those are current, it processes inputs and commits steps.

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;
use tidings_client_core::{
    Core, Delivered, Error, Event, GroupIntent, Item, KeyFollower, MemberRole, Membership,
    PendingConfirmation, Request, StepDraft, StepOutput,
};
use tidings_protocol::wire::{GroupKind, Start};
use tidings_protocol::{Attributes, Moment, Order, SubscriptionId, Timestamp};

use crate::history::{CopyStatus, LoadedKeys, StageInput, StageKeys, StageRecord};
use crate::scenario::KeyedStage;

const IS_STANDBY_MEMBER: &str = "the subscription is of a standby group";
/// A step takes at most this many inputs, so that a long backlog makes many steps.
const MAX_INPUTS_PER_STEP: usize = 16;
/// What a stored value is padded with.
const PADDING: &str = " ";

/// What the member has while it is the active one.
struct Work {
    /// The random number of the pass.
    pass: u64,
    /// The position in the saved state at the takeover.
    first_position: usize,
    /// How many inputs the pass has had, with those in `inputs`.
    received: usize,
    inputs: Vec<Delivered>,
    step_in_flight: Option<PendingConfirmation>,
}

pub struct StageMember {
    spec: KeyedStage,
    copy: usize,
    id: SubscriptionId,
    keys: StageKeys,
    /// `None` while the member is active and has had current keys, which it then changes by itself.
    follower: Option<KeyFollower>,
    follow_at: Duration,
    work: Option<Work>,
}

impl StageMember {
    /// Joins as the copy with this index, with the preference 0.
    pub fn join(spec: &KeyedStage, copy: usize, core: &mut Core) -> Self {
        let intent = GroupIntent::Join { kind: GroupKind::Standby, is_hot: false, update: false };
        let mut request = Request::new(vec![spec.input_topic()]);
        request.membership = Some(Membership { name: spec.name.clone(), intent });
        request.start = Start::Since(Timestamp::START);
        request.qos.order = Some(Order::Total);
        let id = core.subscribe(request).expect("the scenario was validated");
        core.subscriptions.set_preference(id, 0).expect(IS_STANDBY_MEMBER);
        core.subscriptions.set_member_id(id, copy.to_string()).expect(IS_STANDBY_MEMBER);
        Self {
            spec: spec.clone(),
            copy,
            id,
            keys: StageKeys::default(),
            follower: Some(KeyFollower::new(core, id).expect(IS_STANDBY_MEMBER)),
            follow_at: Duration::ZERO,
            work: None,
        }
    }

    pub fn close(&mut self, core: &mut Core) {
        if let Some(mut follower) = self.follower.take() {
            follower.close(core);
        }
        core.unsubscribe(self.id);
    }

    /// Draws a new preference, and whether to be hot.
    pub fn change_wishes(&self, core: &mut Core, status: &mut CopyStatus, random: &mut Rng) {
        status.preference = random.u8(..4);
        core.subscriptions.set_preference(self.id, status.preference).expect(IS_STANDBY_MEMBER);
        core.subscriptions.set_hot(self.id, random.bool()).expect(IS_STANDBY_MEMBER);
    }

    /// Does what can be done. Returns when the follower is next read, or why the membership has ended.
    pub fn act(
        &mut self,
        core: &mut Core,
        record: &mut StageRecord,
        random: &mut Rng,
        (now, moment): (Duration, Moment),
    ) -> Result<Option<Duration>, Error> {
        while let Some(item) = core.next(self.id, || moment) {
            match item {
                Item::Sample(sample) if sample.role == MemberRole::HotStandby => {}
                Item::Sample(sample) => {
                    let work = self.work.as_mut().expect("inputs follow the event Active");
                    work.received += 1;
                    work.inputs.push(sample);
                }
                Item::Event(event) => self.handle_event(&event, core, record, random),
                Item::End(end) => return Err(end.expect_err("the subscription has no end")),
            }
        }
        if now >= self.follow_at {
            let has_read = self.read_keys(core, record, moment)?;
            if has_read && self.work.is_none() {
                self.follow_at = now + self.spec.lag.0.mul_f64(random.f64());
            }
        }
        if let Some(work) = &self.work
            && let Some(mut follower) = self.follower.take_if(|follower| follower.is_current(core))
        {
            follower.close(core);
            record.takeovers.push((work.first_position, self.keys.position()));
        }
        if self.follower.is_none() {
            self.commit(core, &mut record.copies[self.copy], random, moment);
        }
        record.copies[self.copy].position = self.keys.position();
        Ok((now < self.follow_at).then_some(self.follow_at))
    }

    fn handle_event(
        &mut self,
        event: &Event,
        core: &mut Core,
        record: &mut StageRecord,
        random: &mut Rng,
    ) {
        let status = &mut record.copies[self.copy];
        match *event {
            Event::Active { .. } => {
                let saved = core
                    .subscriptions
                    .state(self.id)
                    .map(|state| serde_json::from_slice(&state).expect("a copy wrote the state"));
                let (pass, position) = saved.unwrap_or((random.u64(..), 0));
                self.work = Some(Work {
                    pass,
                    first_position: position,
                    received: position,
                    inputs: Vec::new(),
                    step_in_flight: None,
                });
                status.is_active = true;
            }
            Event::Standby => {
                record.moves += usize::from(self.work.take().is_some());
                status.is_active = false;
                if self.follower.is_none() {
                    self.follower = Some(KeyFollower::new(core, self.id).expect(IS_STANDBY_MEMBER));
                }
            }
            Event::Ranked { rank, count, .. } => status.rank = Some((rank, count)),
            Event::Reached { time, .. } => {
                status.awaited_time = None;
                record.reached.extend(self.work.as_ref().map(|work| (time, work.received)));
            }
            _ => {}
        }
    }

    /// Applies and records all that the follower yields. Returns whether that was anything.
    fn read_keys(
        &mut self,
        core: &mut Core,
        record: &mut StageRecord,
        moment: Moment,
    ) -> Result<bool, Error> {
        let Some(follower) = &mut self.follower else { return Ok(false) };
        let loads_before = record.loads.len();
        while let Some(update) = follower.next(core, moment).transpose()? {
            if update.starts_again {
                self.keys = StageKeys::default();
            }
            for (key, value) in update.changes {
                match value {
                    Some(value) => {
                        let text = String::from_utf8_lossy(&value).replace(PADDING, "");
                        self.keys.0.insert(key, text)
                    }
                    None => self.keys.0.remove(&key),
                };
            }
            let (keys, starts_again) = (self.keys.clone(), update.starts_again);
            record.loads.push(LoadedKeys { copy: self.copy, keys, starts_again });
        }
        Ok(record.loads.len() > loads_before)
    }

    /// Commits a step for the next inputs, unless one is in flight. After a step that fails, the
    /// subscription puts the member on standby or ends.
    fn commit(
        &mut self,
        core: &mut Core,
        status: &mut CopyStatus,
        random: &mut Rng,
        moment: Moment,
    ) {
        let Some(work) = &mut self.work else { return };
        let is_stored = |step: &mut _| core.subscriptions.outcome(self.id, *step) == Some(Ok(()));
        work.step_in_flight.take_if(is_stored);
        if work.step_in_flight.is_some() || work.inputs.is_empty() {
            return;
        }
        let count = work.inputs.len().min(MAX_INPUTS_PER_STEP);
        let mut draft =
            StepDraft { done: work.inputs.drain(..count).collect(), ..StepDraft::default() };
        let mut changed = BTreeSet::from([StageKeys::POSITION_KEY.to_owned()]);
        for sample in &draft.done {
            let input = StageInput::parse(sample.payload()).expect("a copy published the input");
            let (key, text) = self.keys.process(input);
            changed.insert(key);
            let payload = format!("{} {text}", work.pass).into_bytes();
            let output =
                StepOutput::new(self.spec.output_topic(input.key), Attributes::default(), payload);
            draft.outputs.push(StepOutput { is_retained: true, ..output });
        }
        for key in changed {
            let padded = |value: &String| {
                let padding = if value.is_empty() { 0 } else { self.spec.size };
                (value.clone() + &PADDING.repeat(padding)).into_bytes()
            };
            let value = self.keys.0.get(&key).map(padded);
            draft.keys.push((key, value));
        }
        let position = work.received - work.inputs.len();
        draft.state = Some(serde_json::json!([work.pass, position]).to_string().into());
        work.step_in_flight = core.step(self.id, &draft, moment).ok().map(|(awaited, _)| awaited);
        if status.awaited_time.is_none()
            && let Some(time) = core.time(moment)
        {
            let time = time + Duration::from_millis(random.u64(..400));
            core.subscriptions.notify_at(self.id, time).expect(IS_STANDBY_MEMBER);
            status.awaited_time = Some(time);
        }
    }
}
