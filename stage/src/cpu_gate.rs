//! [`CpuGate`]: shares a number of processors among the workers of several stages.
//!
//! A worker holds a *turn* while it is busy, and turns are counted by wall time. Waiting workers get
//! theirs strictly by priority, and in order of arrival within one.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tidings_client::Priority;
use tokio::time::Instant;

/// A smaller share of a processor is taken as this much.
const MIN_CPUS: f64 = 0.001;
/// Timers are coarse, so a gate may be this far ahead of its duty before it rests, and may make up
/// for a rest that was this much too long.
const DUTY_SLACK: Duration = Duration::from_millis(3);

/// A place in line. The least is served first.
type Ticket = (Reverse<Priority>, u64);

/// Lets only so many workers be busy at once. Clones share the same processors.
#[derive(Clone, Debug)]
pub struct CpuGate(Arc<Mutex<Line>>);

#[derive(Debug)]
struct Line {
    cpus: f64,
    /// How many turns are granted or held.
    busy: usize,
    /// Each worker has at most one place. It has a waker once it has been polled.
    waiting: BTreeMap<Ticket, Option<Waker>>,
    /// The places whose turns have come, and have not been taken yet.
    granted: BTreeSet<Ticket>,
    arrivals: u64,
    /// With a fraction of a processor, when the turns so far will have been within the duty.
    paid_until: Instant,
    /// Whether a timer is running, before which no turn is granted.
    is_resting: bool,
}

impl CpuGate {
    /// A gate for this many processors. With a fraction, the next whole number of workers may be
    /// busy at once, and the gate rests between turns so that the average is `cpus`.
    pub fn new(cpus: f64) -> Self {
        Self(Arc::new(Mutex::new(Line {
            cpus: cpus.max(MIN_CPUS),
            busy: 0,
            waiting: BTreeMap::new(),
            granted: BTreeSet::new(),
            arrivals: 0,
            paid_until: Instant::now(),
            is_resting: false,
        })))
    }

    /// Gets in line at once. Dropping the future gives up the place.
    pub fn turn(&self, priority: Priority) -> impl Future<Output = Turn> + Send + use<> {
        let mut line = self.line();
        line.arrivals += 1;
        let ticket = (Reverse(priority), line.arrivals);
        line.waiting.insert(ticket, None);
        line.grant_turns();
        Place { gate: self.clone(), ticket }
    }

    fn line(&self) -> MutexGuard<'_, Line> {
        self.0.lock().expect("nothing panics under this lock")
    }

    /// Ends a turn that was taken at `began`, and rests if the gate is ahead of its duty.
    fn release(&self, began: Instant) {
        let mut line = self.line();
        line.busy -= 1;
        line.charge(began);
        if !line.is_resting
            && line.is_ahead_of_duty()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            line.is_resting = true;
            drop(line);
            runtime.spawn(self.clone().rest());
        } else {
            line.grant_turns();
        }
    }

    async fn rest(self) {
        loop {
            let until = self.line().paid_until;
            tokio::time::sleep_until(until).await;
            let mut line = self.line();
            if !line.is_ahead_of_duty() {
                line.is_resting = false;
                return line.grant_turns();
            }
        }
    }
}

impl Line {
    fn grant_turns(&mut self) {
        while !self.is_resting
            && (self.busy as f64) < self.cpus
            && let Some((ticket, waker)) = self.waiting.pop_first()
        {
            self.busy += 1;
            self.granted.insert(ticket);
            if let Some(waker) = waker {
                waker.wake();
            }
        }
    }

    /// Counts a turn against the duty. Whole processors need none, since `busy` limits them.
    fn charge(&mut self, began: Instant) {
        if self.cpus.fract() > 0.0 {
            let earliest = began.checked_sub(DUTY_SLACK).unwrap_or(began);
            self.paid_until = self.paid_until.max(earliest) + began.elapsed().div_f64(self.cpus);
        }
    }

    fn is_ahead_of_duty(&self) -> bool {
        self.paid_until > Instant::now() + DUTY_SLACK
    }
}

/// A worker's wait for its turn.
struct Place {
    gate: CpuGate,
    ticket: Ticket,
}

impl Future for Place {
    type Output = Turn;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Turn> {
        let mut line = self.gate.line();
        if line.granted.remove(&self.ticket) {
            return Poll::Ready(Turn { gate: self.gate.clone(), began: Instant::now() });
        }
        if let Some(waker) = line.waiting.get_mut(&self.ticket) {
            *waker = Some(context.waker().clone());
        }
        Poll::Pending
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut line = self.gate.line();
        line.waiting.remove(&self.ticket);
        if line.granted.remove(&self.ticket) {
            line.busy -= 1;
            line.grant_turns();
        }
    }
}

/// The right of one worker to be busy, until this is dropped.
#[derive(Debug)]
pub struct Turn {
    gate: CpuGate,
    began: Instant,
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.gate.release(self.began);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn try_take(place: &mut Pin<Box<impl Future<Output = Turn>>>) -> Option<Turn> {
        match place.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(turn) => Some(turn),
            Poll::Pending => None,
        }
    }

    #[test]
    fn turns_go_by_priority_and_then_by_arrival_and_a_dropped_place_passes_its_turn_on() {
        let gate = CpuGate::new(2.0);
        let line_up = |priority| Box::pin(gate.turn(priority));
        let mut held = Vec::from([(); 2].map(|()| try_take(&mut line_up(Priority::NORMAL))));
        assert!(held.iter().all(Option::is_some));
        let [first, mut second, mut third, mut urgent] =
            [Priority::NORMAL, Priority::NORMAL, Priority::NORMAL, Priority::HIGHEST].map(line_up);
        assert!(try_take(&mut urgent).is_none());
        held.pop();
        let turn = try_take(&mut urgent).expect("the highest priority is first");
        drop(turn);
        assert!(try_take(&mut second).is_none());
        drop(first);
        assert!(try_take(&mut third).is_none());
        assert!(try_take(&mut second).is_some());
    }

    #[tokio::test]
    async fn half_a_processor_rests_for_as_long_as_it_has_worked() {
        let gate = CpuGate::new(0.5);
        let began = Instant::now();
        let work = Duration::from_millis(20);
        let turn = gate.turn(Priority::NORMAL).await;
        tokio::time::sleep(work).await;
        drop(turn);
        gate.turn(Priority::NORMAL).await;
        assert!(began.elapsed() >= 2 * work - 2 * DUTY_SLACK);
    }
}
