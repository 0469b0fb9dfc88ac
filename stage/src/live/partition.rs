//! [`Partition`]: one copy's membership of one partition's standby group, and its engine.
//!
//! The holder commits its engine's steps. A hot standby runs an engine too and discards the steps, and
//! any other standby has none, and so no process. A standby that is to take the partition over loads its
//! keys first, and only then raises its preference.

use std::future::{pending, poll_fn};
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use tidings_client::{Error, Event, Subscription, Timestamp};
use tokio::sync::watch;

use super::commit::Committer;
use super::control::{Control, Orders, Role};
use super::duty::{Duty, Rank};
use super::follower::Follower;
use super::layout;
use super::membership::{Membership, next_event};
use super::meter::Meter;
use super::read_buffer::ReadBuffer;
use crate::engine::Engine;
use crate::keyed::Keys;
use crate::measurements::Counts;
use crate::plan::Plan;
use crate::samples::Input;

/// How long a holder that is no longer assigned waits for another copy to take over.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a holder that is stopping works on the at-most-once inputs that it has acknowledged.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
/// How often a new holder looks whether it still is one, while it waits for its keys.
const TAKEOVER_TICK: Duration = Duration::from_millis(100);
/// The most events that are taken before the workers are attended to again.
const MAX_EVENTS_PER_TURN: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// The copy has yet to hear its role: at first, and after a step has shown that the group has moved.
    Unsure,
    Standby,
    /// The copy is the holder, and waits for the last of the keys.
    TakingOver,
    Active,
}

pub struct Partition {
    membership: Arc<Membership>,
    plan: Plan,
    orders: watch::Receiver<Orders>,
    inputs: Subscription,
    phase: Phase,
    rank: Option<Rank>,
    /// What the group was last told.
    preference: Option<u8>,
    is_hot: bool,
    /// The time for which the subscription has been asked to give a mark.
    asked_mark: Option<Timestamp>,
    /// When the holder leaves, whether or not another copy has taken over.
    handover_deadline: Option<Instant>,
    follower: Option<Follower>,
    read_buffer: ReadBuffer,
    engine: Option<Engine>,
    committer: Committer,
    meter: Meter,
}

impl Partition {
    /// Joins the partition's group, without waiting for the confirmation.
    pub fn join(
        membership: Arc<Membership>,
        index: u32,
        control: Control,
        orders: watch::Receiver<Orders>,
    ) -> Result<Self, Error> {
        let plan = membership.plan_of(index);
        let duty = Duty::new(&orders.borrow(), &plan, None, false);
        let preference = duty.preference.map(|_| 0);
        let is_hot = duty.is_hot && !plan.has_keyed_state();
        let mut request = membership.request(index);
        if let Some(preference) = preference {
            request = request.preference(preference);
        }
        if is_hot {
            request = request.hot();
        }
        if plan.partitions > 1 && orders.borrow().assignments.is_none() {
            request = request.member_id(membership.client().id());
        }
        let inputs = request.open()?;
        Ok(Self {
            membership,
            orders,
            inputs,
            phase: Phase::Unsure,
            rank: None,
            preference,
            is_hot,
            asked_mark: None,
            handover_deadline: None,
            follower: None,
            read_buffer: ReadBuffer::new(&plan),
            engine: None,
            committer: Committer::default(),
            meter: Meter::new(control, index),
            plan,
        })
    }

    /// Takes part in the group until the copy stops, or is no longer assigned to the partition.
    pub async fn run(mut self) -> Result<(), Error> {
        let served = self.serve().await;
        if served.is_err() {
            self.engine = None;
            // The outputs that came before the failure are stored before the copy exits.
            let stored = self.committer.stored().await;
            return self.note_stored(stored).and(served);
        }
        self.store_last_steps().await?;
        self.engine = None;
        match self.inputs.close().await {
            Err(Error::Fenced(_)) if self.preference.is_some() => Ok(()),
            closed => closed,
        }
    }

    async fn serve(&mut self) -> Result<(), Error> {
        while !self.orders.borrow().is_stopping {
            if self.phase == Phase::TakingOver
                && self.follower.as_ref().is_some_and(Follower::is_current)
            {
                self.take_over()?;
            }
            let duty = Duty::new(
                &self.orders.borrow(),
                &self.plan,
                self.rank,
                self.phase == Phase::Active,
            );
            if self.should_leave(duty) {
                break;
            }
            self.steer(duty)?;
            self.drive_engine()?;
            self.measure();
            let may_read = self.read_buffer.has_room() || self.has_unread_role();
            self.wait(may_read).await?;
        }
        Ok(())
    }

    fn should_leave(&mut self, duty: Duty) -> bool {
        if !duty.is_leaving {
            self.handover_deadline = None;
            return false;
        }
        let now = Instant::now();
        self.phase != Phase::Active
            || now >= *self.handover_deadline.get_or_insert(now + HANDOVER_TIMEOUT)
    }

    /// Whether the copy has gained or lost the partition. That event comes before any further sample.
    fn has_unread_role(&self) -> bool {
        self.inputs.cursor().is_some() != matches!(self.phase, Phase::TakingOver | Phase::Active)
    }

    fn has_keys(&self) -> bool {
        !self.plan.has_keyed_state()
            || self.phase == Phase::Active
            || self.follower.as_ref().is_some_and(Follower::is_loaded)
    }

    /// Follows the keys or drops them, and tells the group what the copy is ready for.
    fn steer(&mut self, duty: Duty) -> Result<(), Error> {
        if self.phase == Phase::Standby && self.plan.has_keyed_state() {
            if !duty.follows_keys {
                self.follower = None;
            } else if self.follower.is_none() {
                self.follower = Some(Follower::new(&self.inputs)?);
            }
        }
        let has_keys = self.has_keys();
        let preference = duty.preference.map(|preference| if has_keys { preference } else { 0 });
        if let Some(preference) = preference
            && self.preference.replace(preference) != Some(preference)
        {
            self.inputs.set_preference(preference)?;
        }
        let is_hot = duty.is_hot && has_keys;
        if std::mem::replace(&mut self.is_hot, is_hot) != is_hot {
            self.inputs.set_hot(is_hot)?;
            if !is_hot && self.phase == Phase::Standby {
                self.engine = None;
                self.read_buffer.clear();
            }
        }
        Ok(())
    }

    /// Feeds the engine, commits or discards its steps, and lets it give out work.
    fn drive_engine(&mut self) -> Result<(), Error> {
        let Self { engine: Some(engine), read_buffer, committer, inputs, plan, .. } = self else {
            return Ok(());
        };
        let takes_inputs = matches!(self.phase, Phase::Standby | Phase::Active);
        if takes_inputs {
            read_buffer.feed(engine)?;
        }
        if self.phase != Phase::Active {
            while let Some(discarded) = engine.take_step() {
                read_buffer.note_done(&discarded.acks);
            }
        } else if !committer.is_pending() {
            let mut contents = engine.take_step();
            if let Some(contents) = &contents {
                read_buffer.note_done(&contents.acks);
            }
            let early_acks = read_buffer.take_early_acks(engine, plan);
            if !early_acks.is_empty() {
                contents.get_or_insert_default().acks.extend(early_acks);
            }
            committer.begin(contents, engine, inputs, plan)?;
        }
        if takes_inputs {
            read_buffer.feed(engine)?;
        }
        engine.advance()?;
        if let Some(time) = engine.wanted_mark()
            && takes_inputs
            && self.asked_mark.replace(time) != Some(time)
        {
            inputs.notify_at(time)?;
        }
        Ok(())
    }

    fn measure(&mut self) {
        let role = match self.phase {
            Phase::Active => Role::Active,
            Phase::Standby if self.engine.is_some() => Role::Hot,
            Phase::Standby if self.has_keys() || self.follower.is_none() => Role::Cold,
            _ => Role::Loading,
        };
        let mut load = self.engine.as_ref().map(Engine::load);
        if let Some(load) = &mut load {
            load.lag = load.lag.max(self.read_buffer.lag());
        }
        self.meter.record(role, load);
    }

    /// Waits for one thing to happen, and handles it.
    async fn wait(&mut self, may_read: bool) -> Result<(), Error> {
        let Self { engine, follower, committer, inputs, orders, .. } = self;
        let is_committing = committer.is_pending();
        let is_taking_over = self.phase == Phase::TakingOver;
        tokio::select! {
            stored = committer.stored(), if is_committing => self.note_stored(stored)?,
            report = or_never(engine.as_mut().map(Engine::wait)) => {
                if let (Some(report), Some(engine)) = (report, engine) {
                    engine.handle(report).await;
                }
            }
            followed = or_never(follower.as_mut().map(Follower::follow)) => followed?,
            event = next_event(inputs), if may_read => {
                self.handle_event(event?)?;
                self.handle_ready_events().await?;
            }
            () = async { tokio::time::sleep(TAKEOVER_TICK).await }, if is_taking_over => {}
            Ok(()) = orders.changed() => {}
        }
        Ok(())
    }

    /// Takes the outcome of a step. Where the group can move, a fenced step only means that it has, and
    /// the subscription says next whether this copy stands by or must stop.
    fn note_stored(&mut self, stored: Result<Counts, Error>) -> Result<(), Error> {
        match stored {
            Ok(counts) => {
                self.meter.add(&counts);
                self.read_buffer.note_step_stored();
            }
            Err(Error::Fenced(_)) if self.preference.is_some() => self.enter(Phase::Unsure),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Handles the events that the subscription has ready, without waiting for more.
    async fn handle_ready_events(&mut self) -> Result<(), Error> {
        for _ in 0..MAX_EVENTS_PER_TURN {
            if !self.read_buffer.has_room() {
                break;
            }
            let poll_once =
                poll_fn(|context| Poll::Ready(pin!(next_event(&mut self.inputs)).poll(context)));
            let Poll::Ready(event) = poll_once.await else { break };
            self.handle_event(event?)?;
        }
        Ok(())
    }

    fn handle_event(&mut self, event: Event) -> Result<(), Error> {
        // What is not taken here comes again after the next change of role.
        let is_reading = match self.phase {
            Phase::Unsure => false,
            Phase::Standby => self.engine.is_some(),
            Phase::TakingOver | Phase::Active => true,
        };
        match event {
            Event::Sample(sample) if is_reading => {
                self.membership.warn_if_priority_is_limited(&sample);
                self.read_buffer
                    .push(Input::from_sample(sample, self.membership.client()), &self.plan);
            }
            Event::Reached { time, .. } if is_reading => {
                self.asked_mark.take_if(|asked| *asked == time);
                self.read_buffer.push_mark(time);
            }
            Event::Sample(_) | Event::Reached { .. } => {}
            // An operator with no state loses nothing by a sample that offers less than total order.
            Event::Mismatch(_) if !self.plan.edges.is_empty() && !self.plan.is_stateful() => {}
            Event::Restricted if !self.plan.edges.is_empty() => {
                return Err(Error::Denied("the user may no longer read all of its sources".into()));
            }
            Event::Ranked { rank, count, .. } => self.rank = Some(Rank { rank, count }),
            Event::Subscribed => self.check_settings()?,
            Event::Standby => self.stand_by()?,
            Event::Active { .. } => {
                (self.plan.log)(&event.to_string());
                self.enter(Phase::TakingOver);
                if !self.plan.has_keyed_state() {
                    self.take_over()?;
                } else if self.follower.is_none() {
                    self.follower = Some(Follower::new(&self.inputs)?);
                }
            }
            Event::Failover { .. } | Event::Disconnected { .. } | Event::Waiting { .. } => {
                self.membership.report_common(self.plan.partition, &event);
            }
            event => (self.plan.log)(&event.to_string()),
        }
        Ok(())
    }

    /// Refuses a copy that could not go on from the saved state, so that this shows before a failover.
    fn check_settings(&self) -> Result<(), Error> {
        let saved = layout::decode(self.inputs.state(), &self.plan)?;
        Engine::new(self.plan.clone()).begin(saved.engine, Keys::default())?;
        if self.plan.partitions == 1 {
            self.membership.report_subscribed(&self.inputs);
        }
        Ok(())
    }

    /// Forgets all that belonged to the last role.
    fn enter(&mut self, phase: Phase) {
        if let Some(counts) = self.committer.abandon() {
            self.meter.add(&counts);
        }
        self.phase = phase;
        self.read_buffer.clear();
        self.asked_mark = None;
    }

    /// Goes on standby, or begins again as a hot standby from a recent step.
    fn stand_by(&mut self) -> Result<(), Error> {
        // Of several partitions, only those that the copy has lost are worth a message.
        let is_news =
            self.phase != Phase::Standby && (self.plan.partitions == 1 || self.engine.is_some());
        self.enter(Phase::Standby);
        if is_news {
            (self.plan.log)(&Event::Standby.to_string());
        }
        if !self.is_hot || !self.has_keys() {
            self.engine = None;
            self.measure();
            return Ok(());
        }
        let keys = self.follower.as_mut().map(Follower::copy_keys).transpose()?;
        let saved = layout::decode(self.inputs.state(), &self.plan)?;
        self.begin_engine(saved.engine, keys)
    }

    /// Begins as the holder, from exactly the last step. The follower is dropped, since the holder makes all
    /// later changes itself.
    fn take_over(&mut self) -> Result<(), Error> {
        let saved = layout::decode(self.inputs.state(), &self.plan)?;
        let keys = self.follower.take().map(Follower::into_keys);
        self.committer = Committer::new(saved.is_unused);
        self.phase = Phase::Active;
        self.begin_engine(saved.engine, keys)
    }

    /// Has the engine go on from a state. One that ran on standby keeps its processes.
    fn begin_engine(&mut self, state: Option<Vec<u8>>, keys: Option<Keys>) -> Result<(), Error> {
        let engine = self.engine.get_or_insert_with(|| Engine::new(self.plan.clone()));
        engine.begin(state, keys.unwrap_or_default())
    }

    /// Stores what would otherwise be lost: the outcomes of inputs that were acknowledged early, and
    /// what the engine holds back for its next snapshot.
    async fn store_last_steps(&mut self) -> Result<(), Error> {
        if self.read_buffer.acknowledges_early() {
            self.read_buffer.keep_only_acknowledged();
            let deadline = Instant::now() + DRAIN_TIMEOUT;
            while self.phase == Phase::Active {
                self.drive_engine()?;
                if self.read_buffer.is_empty() && self.engine.as_ref().is_none_or(Engine::is_idle) {
                    break;
                }
                if Instant::now() >= deadline {
                    (self.plan.log)("the at-most-once inputs that are not done by now are lost");
                    break;
                }
                self.wait(false).await?;
            }
        }
        let stored = self.committer.stored().await;
        self.note_stored(stored)?;
        if let (Phase::Active, Some(engine)) = (self.phase, &mut self.engine)
            && let Some(contents) = engine.flush_step()
        {
            self.committer.begin(Some(contents), engine, &self.inputs, &self.plan)?;
            let stored = self.committer.stored().await;
            self.note_stored(stored)?;
        }
        Ok(())
    }
}

/// Awaits the future if there is one, and otherwise waits for ever.
async fn or_never<T>(future: Option<impl Future<Output = T>>) -> T {
    match future {
        Some(future) => future.await,
        None => pending().await,
    }
}
