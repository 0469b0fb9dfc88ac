//! Fires one schedule that is due: checks its user's rights, publishes its sample, and removes the
//! schedule or moves it to its next due time. All of that goes into one entry, so it happens once.

use tidings_protocol::access::{
    ADMINISTRATOR, ANONYMOUS, Grant, ORIGINAL_TOPIC_ATTRIBUTE, Principal,
};
use tidings_protocol::keyed::{
    DEAD_SCHEDULES_TOPIC, DUE_ATTRIBUTE, MISSED_ATTRIBUTE, NewSample, SCHEDULE_ATTRIBUTE,
    StoredSchedule,
};
use tidings_protocol::planted::Bug;
use tidings_protocol::wire::Refusal;
use tidings_protocol::{Record, Records, Retention, Timestamp};

use super::context::{KeyedContext, UsersCertainty};
use super::entry_builder::{EntryBuilder, with_attributes};

/// A repeating schedule counts no more missed due times than this, and skips the rest.
const MAX_MISSED: u32 = 1_000_000;
/// About how many nanoseconds it takes to find a cron line's next due time, and to fire a schedule.
const CPU_COST_PER_STEP: usize = 3_000;
/// The estimated nanoseconds after which a pass stops, so that other work gets its turn.
const CPU_COST_PER_PASS: usize = 3_000_000;
/// A pass stops once its entry is this large.
const MAX_ENTRY_BYTES: usize = 256 << 10;

/// Decodes the record of a pending schedule. `None` if it is malformed.
pub fn decode_schedule(record: &[u8]) -> Option<(StoredSchedule, NewSample<'_>)> {
    let (record, _) = Records(record).next()?;
    postcard::from_bytes(record.payload).ok()
}

/// How far a repeating schedule has counted the due times that have passed. Counting may take several passes.
#[derive(Clone, Copy, Debug)]
pub struct CatchUp {
    /// The latest due time so far that has passed.
    due: Timestamp,
    /// How many due times came before that one.
    missed: u32,
}

/// What came of trying to fire a schedule.
#[derive(PartialEq)]
pub enum Attempt {
    /// The entry removes the schedule, or moves it on.
    Done,
    /// The schedule must wait until this node is sure of its user's rights.
    Postponed,
    /// The pass has used its budget. The next one goes on.
    Unfinished,
}

/// One pass over the schedules that are due, which makes one entry.
pub struct Firing<'a> {
    context: &'a KeyedContext,
    /// Cluster time.
    time: Timestamp,
    cpu_cost: usize,
    /// The grant of the last schedule's user, which the next schedule often shares.
    last_grant: Option<(Principal, Option<Grant>)>,
    pub fired: u32,
    pub denied: u32,
}

impl<'a> Firing<'a> {
    pub fn new(context: &'a KeyedContext, time: Timestamp) -> Self {
        Self { context, time, cpu_cost: 0, last_grant: None, fired: 0, denied: 0 }
    }

    /// Whether the pass should fire no more.
    pub fn is_full(&self, entry: &EntryBuilder<'_>) -> bool {
        self.cpu_cost >= CPU_COST_PER_PASS || entry.bytes() >= MAX_ENTRY_BYTES
    }

    /// Fires the schedule `name`. `catch_up` is kept for it from one pass to the next.
    pub fn fire(
        &mut self,
        name: &str,
        (mut schedule, sample): (StoredSchedule, NewSample<'_>),
        catch_up: &mut Option<CatchUp>,
        entry: &mut EntryBuilder<'_>,
    ) -> Attempt {
        self.cpu_cost += CPU_COST_PER_STEP;
        let right = self.check_right(&schedule.principal, &sample);
        let is_sure = match self.context.users_certainty {
            UsersCertainty::Unknown => false,
            UsersCertainty::Stale => right.is_ok(),
            UsersCertainty::Current => true,
        };
        let is_built_in = [ADMINISTRATOR, ANONYMOUS].contains(&schedule.principal.user.as_str());
        if !is_sure && !is_built_in {
            return Attempt::Postponed;
        }
        let progress = catch_up.get_or_insert(CatchUp { due: schedule.due, missed: 0 });
        let Ok(next_due) = self.next_due(&schedule, progress) else { return Attempt::Unfinished };
        let attributes = with_attributes(&sample.attributes, |attributes| {
            attributes.insert(SCHEDULE_ATTRIBUTE, name);
            attributes.insert(DUE_ATTRIBUTE, progress.due.to_string());
            if schedule.cron.is_some() {
                attributes.insert(MISSED_ATTRIBUTE, progress.missed);
            }
            if let Err(reason) = &right {
                attributes.insert("tidings-reason", reason.as_str());
                // Access to the dead letter depends on the sample's topic.
                attributes.insert(ORIGINAL_TOPIC_ATTRIBUTE, &*sample.topic);
            }
        });
        let mut record = Record { attributes: &attributes, ..sample.record() };
        if let Err(reason) = &right {
            tracing::warn!("the schedule {name:?} has stored a dead letter: {reason}");
            let (topic, retention) = (DEAD_SCHEDULES_TOPIC, Retention::None);
            record = Record { topic, retention, expires_after_us: None, ..record };
            self.denied += 1;
        } else {
            self.fired += 1;
        }
        entry.push(sample.flow, record);
        let has_user = self.last_grant.as_ref().is_some_and(|(_, grant)| grant.is_some());
        match next_due {
            Some(due) if has_user => {
                schedule.due = due;
                entry.push_schedule(name, Some((&schedule, &sample)));
            }
            _ if Bug::RepeatedSchedule.is_planted() => {}
            _ => entry.push_schedule(name, None),
        }
        Attempt::Done
    }

    /// Checks that `principal` may still publish the sample. The error says why not.
    fn check_right(&mut self, principal: &Principal, sample: &NewSample<'_>) -> Result<(), String> {
        self.last_grant.take_if(|(last, _)| last != principal);
        let (_, grant) = self.last_grant.get_or_insert_with(|| {
            (principal.clone(), self.context.settings.users.grant_of(principal))
        });
        match grant {
            Some(grant) => grant
                .check_publish(&sample.topic, sample.flow.priority)
                .map_err(Refusal::into_reason),
            None => Err(format!("the user {:?} has been revoked", principal.user)),
        }
    }

    /// Moves `progress` to the last due time that has passed, and returns the due time after that, if there
    /// is one. Fails if the pass uses its budget first.
    fn next_due(
        &mut self,
        schedule: &StoredSchedule,
        progress: &mut CatchUp,
    ) -> Result<Option<Timestamp>, ()> {
        let Some(line) = &schedule.cron else { return Ok(None) };
        let cron = match line.parse() {
            Ok(cron) => cron,
            Err(refusal) => {
                tracing::error!(
                    "a repeating schedule fires for the last time: {}",
                    refusal.into_reason()
                );
                return Ok(None);
            }
        };
        while progress.missed < MAX_MISSED {
            match cron.next_after(progress.due) {
                Some(due) if due <= self.time => {
                    *progress = CatchUp { due, missed: progress.missed + 1 }
                }
                next => return Ok(next),
            }
            self.cpu_cost += CPU_COST_PER_STEP;
            if self.cpu_cost >= CPU_COST_PER_PASS {
                return Err(());
            }
        }
        Ok(cron.next_after(self.time))
    }
}
