//! The auditor of a keyed stage. It reads the stage's inputs and outputs in total order throughout the run,
//! makes the resets, and once publishing has ended reads the retained outputs again and again.

use std::time::Duration;

use tidings_client_core::{Core, Delivered, GroupIntent, Item, Membership, Request};
use tidings_protocol::wire::{SavedState, Start, Until};
use tidings_protocol::{Moment, Order, Pick, SubscriptionId, Timestamp};

use crate::history::{StageInput, StageOutput, StageRecord};
use crate::scenario::KeyedStage;

/// The pause after a reset that failed, and between two reads of the retained outputs.
const PAUSE: Duration = Duration::from_millis(200);
const IS_VALID: &str = "the scenario was validated";

pub struct Auditor {
    spec: KeyedStage,
    replay: Option<SubscriptionId>,
    /// How many of the resets have been confirmed.
    resets_made: usize,
    reset: Option<SubscriptionId>,
    retry_reset_at: Duration,
    /// The read of the retained outputs, with those that have come.
    retained_read: Option<(SubscriptionId, Vec<StageOutput>)>,
    read_retained_at: Duration,
}

impl Auditor {
    /// `end` is when publishing ends.
    pub fn new(spec: KeyedStage, end: Duration) -> Self {
        Self {
            spec,
            replay: None,
            resets_made: 0,
            reset: None,
            retry_reset_at: Duration::ZERO,
            retained_read: None,
            read_retained_at: end,
        }
    }

    pub fn restart(&mut self) {
        self.replay = None;
        self.reset = None;
        self.retained_read = None;
    }

    pub fn has_made_resets(&self) -> bool {
        self.resets_made == self.spec.resets.len()
    }

    pub fn act(
        &mut self,
        core: &mut Core,
        record: &mut StageRecord,
        (now, moment): (Duration, Moment),
    ) -> Option<Duration> {
        let replay_at = self.read_replay(core, record, moment).then_some(now + PAUSE);
        let reset_at = self.make_resets(core, record, (now, moment));
        let retained_at = self.read_retained(core, record, (now, moment));
        [replay_at, reset_at, retained_at].into_iter().flatten().min()
    }

    /// Records the inputs and outputs that have come. Returns true if the replay has failed, and must be
    /// begun again.
    fn read_replay(&mut self, core: &mut Core, record: &mut StageRecord, moment: Moment) -> bool {
        let id = *self.replay.get_or_insert_with(|| {
            record.inputs.clear();
            record.outputs.clear();
            let mut request =
                Request::new(vec![self.spec.input_topic(), self.spec.output_topic("#")]);
            request.start = Start::Since(Timestamp::START);
            request.qos.order = Some(Order::Total);
            core.subscribe(request).expect(IS_VALID)
        });
        let has_ended = take_samples(core, id, moment, |sample| {
            if sample.record().topic == self.spec.input_topic() {
                let input =
                    StageInput::parse(sample.payload()).expect("a copy published the input");
                record.inputs.push((sample.stamp.expect("inputs are stored"), input));
            } else {
                record.outputs.push(output_of(sample));
            }
        });
        self.replay.take_if(|_| has_ended.is_some()).is_some()
    }

    fn make_resets(
        &mut self,
        core: &mut Core,
        record: &mut StageRecord,
        (now, moment): (Duration, Moment),
    ) -> Option<Duration> {
        loop {
            let due_at = self.spec.resets.get(self.resets_made)?.0.max(self.retry_reset_at);
            if now < due_at {
                return Some(due_at);
            }
            let id = *self.reset.get_or_insert_with(|| {
                record.resets.push(now);
                let intent = GroupIntent::Seek(Some(SavedState::Reset));
                let mut request = Request::new(vec!["#".into()]);
                request.membership = Some(Membership { name: self.spec.name.clone(), intent });
                request.start = Start::Since(Timestamp::START);
                core.subscribe(request).expect(IS_VALID)
            });
            if take_samples(core, id, moment, |_| {})? {
                self.resets_made += 1;
            } else {
                self.retry_reset_at = now + PAUSE;
            }
            self.reset = None;
        }
    }

    fn read_retained(
        &mut self,
        core: &mut Core,
        record: &mut StageRecord,
        (now, moment): (Duration, Moment),
    ) -> Option<Duration> {
        if now >= self.read_retained_at {
            let (id, outputs) = self.retained_read.get_or_insert_with(|| {
                let mut request = Request::new(vec![self.spec.output_topic("#")]);
                request.start = Start::Select(Pick::Retained);
                request.until = Until::Now;
                (core.subscribe(request).expect(IS_VALID), Vec::new())
            });
            let is_whole =
                take_samples(core, *id, moment, |sample| outputs.push(output_of(sample)))?;
            if is_whole {
                record.retained = Some(std::mem::take(outputs));
            }
            self.retained_read = None;
            self.read_retained_at = now + PAUSE;
        }
        Some(self.read_retained_at)
    }
}

/// Gives `take` each sample that the subscription has. Once that has ended, closes it and returns whether
/// it ended well.
fn take_samples(
    core: &mut Core,
    id: SubscriptionId,
    moment: Moment,
    mut take: impl FnMut(&Delivered),
) -> Option<bool> {
    loop {
        match core.next(id, || moment)? {
            Item::Sample(sample) => {
                let stamp = sample.stamp.expect("a stage's samples are stored");
                core.subscriptions.acknowledge(id, stamp, sample.track);
                take(&sample);
            }
            Item::Event(_) => {}
            Item::End(end) => {
                core.unsubscribe(id);
                return Some(end.is_ok());
            }
        }
    }
}

fn output_of(sample: &Delivered) -> StageOutput {
    let payload = String::from_utf8_lossy(sample.payload());
    let (pass, text) = payload.split_once(' ').expect("a copy wrote the output");
    StageOutput {
        topic: sample.record().topic.to_owned(),
        pass: pass.parse().expect("a copy wrote the output"),
        text: text.to_owned(),
    }
}
