//! Gets each worker a turn at the stage's `CpuGate` before it is given a round of jobs.

use std::future::{pending, poll_fn};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use tidings_client::Priority;

use crate::cpu_gate::{CpuGate, Turn};
use crate::plan::Plan;
use crate::program::Worker;

/// A stage that has waited this long for a turn is held up by the gate, and counts as that for
/// `HELD_UP_FOR` afterward.
const NOTABLE_WAIT: Duration = Duration::from_millis(2);
const HELD_UP_FOR: Duration = Duration::from_secs(1);

/// A stage's place at the gate.
enum TurnRequest {
    Waiting(Pin<Box<dyn Future<Output = Turn> + Send>>, Instant),
    /// The turn has come while the engine was waiting, and no worker has it yet.
    Granted(Turn),
}

/// One stage's dealings with the gate. With no gate, every worker is admitted at once.
pub struct Gate {
    gate: Option<CpuGate>,
    priority: Priority,
    place: Option<TurnRequest>,
    /// Whether a worker has been refused since the last call of `settle`.
    has_refused: bool,
    waited: Duration,
    held_up_at: Option<Instant>,
}

impl Gate {
    pub fn new(plan: &Plan) -> Self {
        Self {
            gate: plan.cpu_gate.clone(),
            priority: plan.priority,
            place: None,
            has_refused: false,
            waited: Duration::ZERO,
            held_up_at: None,
        }
    }

    /// How long the stage has waited for turns, in all.
    pub fn waited(&self, now: Instant) -> Duration {
        match &self.place {
            Some(TurnRequest::Waiting(_, since)) => {
                self.waited + now.saturating_duration_since(*since)
            }
            _ => self.waited,
        }
    }

    /// Whether the stage lacks processors. More workers or another program would not help it then.
    pub fn is_holding_up(&self, now: Instant) -> bool {
        matches!(self.place, Some(TurnRequest::Waiting(..)))
            || self.held_up_at.is_some_and(|at| now.saturating_duration_since(at) < HELD_UP_FOR)
    }

    /// Whether it is worth asking for `worker` to be admitted.
    pub fn may_admit(&self, worker: &Worker) -> bool {
        !self.has_refused || worker.is_in_turn()
    }

    /// Whether `worker` may be given a job now. If not, the stage stays in line.
    pub fn admit(&mut self, worker: &mut Worker, now: Instant) -> bool {
        let Some(gate) = &self.gate else { return true };
        if worker.is_in_turn() {
            return true;
        }
        // The stage gets in line before it gives its last turn back, or a lower priority would take that.
        self.place
            .get_or_insert_with(|| TurnRequest::Waiting(Box::pin(gate.turn(self.priority)), now));
        worker.set_turn(None);
        _ = self.poll(&mut Context::from_waker(Waker::noop()), now);
        match self.place.take_if(|place| matches!(place, TurnRequest::Granted(_))) {
            Some(TurnRequest::Granted(turn)) => worker.set_turn(Some(turn)),
            _ => {
                self.has_refused = true;
                return false;
            }
        }
        true
    }

    /// Gives back the turns of the workers that have nothing to do, and leaves the line unless a worker
    /// was refused. Call it after jobs have been given out.
    pub fn settle(&mut self, workers: &mut [Worker], now: Instant) {
        if self.gate.is_none() {
            return;
        }
        if !std::mem::take(&mut self.has_refused) {
            self.waited = self.waited(now);
            self.place = None;
        }
        for worker in workers.iter_mut().filter(|worker| worker.is_idle()) {
            worker.set_turn(None);
        }
    }

    /// Waits until the stage's turn has come, or for ever if it is not in line. It is safe to cancel.
    pub async fn wait(&mut self) {
        if self.place.is_none() {
            return pending().await;
        }
        poll_fn(|context| self.poll(context, Instant::now())).await
    }

    fn poll(&mut self, context: &mut Context<'_>, now: Instant) -> Poll<()> {
        if let Some(TurnRequest::Waiting(turn, since)) = &mut self.place {
            let turn = std::task::ready!(turn.as_mut().poll(context));
            let wait = now.saturating_duration_since(*since);
            self.waited += wait;
            if wait >= NOTABLE_WAIT {
                self.held_up_at = Some(now);
            }
            self.place = Some(TurnRequest::Granted(turn));
        }
        Poll::Ready(())
    }
}
