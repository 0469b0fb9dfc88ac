//! Stores schedules that are due soon, shuffled among many that stay pending, and audits how they fire.
//!
//! The first `count` numbers are those of the schedules that stay pending. Those that fire follow, in the
//! order of their due times.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context as _, Result, bail};
use serde::Serialize;
use tidings_client::{Event, Subscription, Timestamp};
use tokio::time::timeout_at;

use super::items::Items;
use super::plan::KeyedPlan;
use crate::measure::{Audit, Distribution, milliseconds};

/// The schedules that stay pending are due at random times within a day that begins this much later.
const DAY: Duration = Duration::from_secs(24 * 3600);
/// One in this many of the pending schedules is stored first, to learn how long the rest will take.
const PILOT_DIVISOR: u64 = 10;
/// The rest is given this many times as long as the pilot suggests, and `MIN_LEAD` more.
const LEAD_FACTOR: f64 = 1.75;
const MIN_LEAD: Duration = Duration::from_secs(3);
/// After the last due time, a schedule counts as lost once nothing has fired for this long.
const SILENCE: Duration = Duration::from_secs(10);
/// How long a repeat of the last schedules is given to show.
const REPEAT_WAIT: Duration = Duration::from_secs(1);

/// How the schedules fired. Lateness runs from the due time until a subscriber has the sample.
#[derive(Debug, Default, Serialize)]
pub struct Firing {
    /// How many schedules came due.
    pub due: u64,
    /// How many of those came due after all were stored. Only their lateness is measured.
    pub timed: u64,
    /// Samples that arrived, or were stamped, before their due time.
    pub early: u64,
    pub lost: u64,
    pub repeated: u64,
    pub p50_ms: f64,
    pub p99_ms: f64,
    pub max_ms: f64,
}

/// When each of the schedules that fire is due.
#[derive(Clone, Copy)]
struct Timetable {
    first_due: Timestamp,
    per_second: u32,
    count: u64,
}

impl Timetable {
    fn due(self, index: u64) -> Timestamp {
        self.first_due + Duration::from_secs(index) / self.per_second
    }
}

/// One sample that a schedule has published.
struct Arrival {
    /// The schedule's place in the timetable.
    index: u64,
    stamped: Timestamp,
    arrived: Timestamp,
}

fn now() -> Timestamp {
    SystemTime::now().into()
}

impl Firing {
    /// Stores all schedules of `plan`, and waits while those that are due fire. `subscription` is to their
    /// topic. Also returns how long the storing took.
    pub async fn measure(
        items: &Items,
        subscription: Subscription,
        plan: &KeyedPlan,
    ) -> Result<(Self, Duration)> {
        let mut random = fastrand::Rng::with_seed(1);
        let pilot = plan.count / PILOT_DIVISOR;
        let mut rest = Vec::from_iter(pilot..plan.count + plan.firing_count());
        random.shuffle(&mut rest);
        let tomorrow = now() + DAY;
        let mut distant_time = || tomorrow + DAY.mul_f64(random.f64());

        let pilot_time = items.schedule((0..pilot).map(|number| (number, distant_time()))).await?;
        let lead = pilot_time.mul_f64(LEAD_FACTOR * rest.len() as f64 / pilot as f64) + MIN_LEAD;
        let timetable = Timetable {
            first_due: now() + lead,
            per_second: plan.rate,
            count: plan.firing_count(),
        };
        let schedules = rest.into_iter().map(|number| match number.checked_sub(plan.count) {
            Some(index) => (number, timetable.due(index)),
            None => (number, distant_time()),
        });
        let store = async { anyhow::Ok((items.schedule(schedules).await?, now())) };
        let ((rest_time, stored_at), arrivals) =
            tokio::try_join!(store, receive(subscription, timetable, plan.count))?;
        Ok((Self::of(&arrivals, timetable, stored_at), pilot_time + rest_time))
    }

    /// Audits `arrivals`. All schedules had been stored by `stored_at`.
    fn of(arrivals: &[Arrival], timetable: Timetable, stored_at: Timestamp) -> Self {
        let mut audit = Audit::default();
        let mut early = 0;
        let mut lateness = Vec::new();
        for &Arrival { index, stamped, arrived } in arrivals {
            let due = timetable.due(index);
            if due >= stored_at && !audit.has(index as usize) {
                lateness.push(arrived - due);
            }
            audit.record(index as usize);
            early += u64::from(stamped.min(arrived) < due);
        }
        let timed = lateness.len() as u64;
        let [p50_ms, p99_ms, max_ms] = Distribution::of(lateness).map_or([0.0; 3], |lateness| {
            [lateness.percentile(50), lateness.percentile(99), lateness.max()].map(milliseconds)
        });
        let findings = audit.findings(timetable.count);
        let (due, lost, repeated) = (timetable.count, findings.lost, findings.duplicated);
        Self { due, timed, early, lost, repeated, p50_ms, p99_ms, max_ms }
    }

    /// Fails unless each schedule fired exactly once, and none early.
    pub fn check(&self) -> Result<()> {
        let Self { due, early, lost, repeated, .. } = self;
        if early + lost + repeated > 0 {
            bail!("of {due} schedules, {early} fired early, {lost} never, and {repeated} again");
        }
        Ok(())
    }
}

/// Notes each sample until all have come, or there is silence. Fails for one of the `pending` schedules.
async fn receive(
    mut subscription: Subscription,
    timetable: Timetable,
    pending: u64,
) -> Result<Vec<Arrival>> {
    let last_due = Instant::now() + (timetable.due(timetable.count) - now());
    let mut arrivals = Vec::new();
    loop {
        let count = arrivals.len() as u64;
        let wait = if count < timetable.count { SILENCE } else { REPEAT_WAIT };
        let deadline = last_due.max(Instant::now()) + wait;
        let Ok(event) = timeout_at(deadline.into(), subscription.next()).await else {
            return Ok(arrivals);
        };
        let Event::Sample(sample) = event.context("the subscription ended")?? else { continue };
        let number = sample.payload().first_chunk().map(|&bytes| u64::from_le_bytes(bytes));
        let index = number.and_then(|number| number.checked_sub(pending));
        let Some(index) = index.filter(|&index| index < timetable.count) else {
            bail!("a schedule fired that was not due until tomorrow");
        };
        let stamped = sample.stamp().context("a schedule's sample had no stamp")?.time();
        arrivals.push(Arrival { index, stamped, arrived: now() });
        // Schedules that fire again and again would never fall silent.
        if count > 2 * timetable.count {
            return Ok(arrivals);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(millis: u64) -> Timestamp {
        Timestamp::START + Duration::from_millis(millis)
    }

    /// Audits three schedules that are due at 100, 200 and 300 ms. Each arrival is an index, the time of
    /// its stamp, and the time at which it came.
    fn audit(arrivals: &[[u64; 3]], stored_at: u64) -> Firing {
        let arrivals = Vec::from_iter(arrivals.iter().map(|&[index, stamped, arrived]| Arrival {
            index,
            stamped: at(stamped),
            arrived: at(arrived),
        }));
        let timetable = Timetable { first_due: at(100), per_second: 10, count: 3 };
        Firing::of(&arrivals, timetable, at(stored_at))
    }

    #[test]
    fn a_schedule_that_fires_early_never_or_twice_fails_the_audit() {
        let [first, second, third] = [[0, 100, 101], [1, 200, 202], [2, 300, 309]];
        let counts = |arrivals: &[[u64; 3]]| {
            let firing = audit(arrivals, 0);
            (firing.check().is_ok(), [firing.early, firing.lost, firing.repeated])
        };
        assert_eq!(counts(&[second, first, third]), (true, [0, 0, 0]));
        assert_eq!(counts(&[first, [1, 199, 202], third]), (false, [1, 0, 0]));
        assert_eq!(counts(&[first, [1, 200, 199], third]), (false, [1, 0, 0]));
        assert_eq!(counts(&[first, third]), (false, [0, 1, 0]));
        assert_eq!(counts(&[first, second, second, third]), (false, [0, 0, 1]));
    }

    #[test]
    fn lateness_leaves_out_what_came_due_while_schedules_were_being_stored() {
        let arrivals = [[0, 150, 150], [1, 200, 202], [2, 300, 309]];
        let [all, later] = [0, 150].map(|stored_at| audit(&arrivals, stored_at));
        assert_eq!((all.timed, all.p50_ms, all.max_ms), (3, 9.0, 50.0));
        assert_eq!((later.timed, later.max_ms), (2, 9.0));
    }
}
