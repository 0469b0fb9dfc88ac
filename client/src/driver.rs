//! Runs a [`Core`] as a tokio task, and lets the application's handles reach it.
//!
//! The core is behind one mutex, which is never held across an `await`. Application tasks call it
//! directly, and wake the driver task if that leaves it work. Only the driver uses the network.

use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;

use tidings_client_core::{
    Acknowledger, Config, Core, Delivered, Error, Item, PendingConfirmation, ResponseSlot,
};
use tidings_protocol::wire::{ControlRequest, ControlResponse, NetAction, NetEvent, RequestId};
use tidings_protocol::{Moment, Stamp, SubscriptionId, Timestamp, Track};
use tidings_transport::{Clock, Network};
use tokio::sync::{Notify, SetOnce};

use crate::tls::ClientTls;

/// The most network events that the core is given in one turn.
const MAX_EVENTS_PER_TURN: usize = 32;

/// The waker of each waiting subscription. A hash map is allowed here because no simulated run depends
/// on its order.
#[allow(clippy::disallowed_types, reason = "this is no core, and a tree of 100,000 is slow")]
type Wakers = std::collections::HashMap<SubscriptionId, Waker>;

/// Everything behind the client's mutex.
struct State {
    core: Core,
    /// The task that waits on each subscription that had nothing to yield.
    wakers: Wakers,
    /// True once the client has been closed or dropped, or its credential has been denied.
    is_closed: bool,
}

impl State {
    fn error_if_closed(&self) -> Option<Error> {
        self.is_closed.then(|| self.core.closed_error())
    }

    fn wake_subscribers(&mut self) {
        while let Some(id) = self.core.subscriptions.poll_woken() {
            if let Some(waker) = self.wakers.remove(&id) {
                waker.wake();
            }
        }
    }
}

/// What the driver task and the application's handles share.
struct Shared {
    state: Mutex<State>,
    clock: Clock,
    /// Wakes the driver.
    has_work: Notify,
    /// Wakes the tasks that wait for something to change in the core.
    turn_ended: Notify,
    /// Set once the driver has closed the network and is about to return.
    stopped: SetOnce<()>,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("the core does not panic")
    }
}

/// The application's way to the core. Clients, subscriptions and receipts share one, and the driver
/// stops when the last of them drops it.
pub struct Handle {
    shared: Arc<Shared>,
}

impl Handle {
    /// Spawns the driver, which begins to dial at once.
    pub fn start(config: Config, tls: ClientTls, network: Network) -> Arc<Self> {
        let clock = Clock::start();
        let core = Core::new(config, clock.moment());
        let shared = Arc::new(Shared {
            state: Mutex::new(State { core, wakers: Wakers::new(), is_closed: false }),
            clock,
            has_work: Notify::new(),
            turn_ended: Notify::new(),
            stopped: SetOnce::new(),
        });
        let driver = Driver {
            shared: shared.clone(),
            tls,
            network,
            events: Vec::new(),
            actions: Vec::new(),
        };
        tokio::spawn(driver.run());
        Arc::new(Self { shared })
    }

    /// The present reading of the clock that the core runs on.
    pub fn now(&self) -> Moment {
        self.shared.clock.moment()
    }

    /// This host's wall clock, which may differ from cluster time.
    pub fn wall_time(&self) -> Timestamp {
        self.shared.clock.now().wall
    }

    /// Waits for `settled`, but no longer than until `deadline` or until the driver has stopped.
    pub async fn wait_until(&self, settled: impl Future<Output = ()>, deadline: Moment) {
        // The timer is made only if it is polled, which it is not for what is settled already.
        let timer = async { tokio::time::sleep_until(self.shared.clock.instant(deadline)).await };
        tokio::select! {
            biased;
            () = settled => {}
            () = self.stopped() => {}
            () = timer => {}
        }
    }

    /// Why calls fail, if the client has been closed.
    pub fn error_if_closed(&self) -> Option<Error> {
        self.shared.lock().error_if_closed()
    }

    /// Calls `act` under the lock, and then wakes the subscribers and the driver if it left them
    /// work.
    fn with_state<T>(&self, act: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.shared.lock();
        let was_dirty = state.core.is_dirty();
        let result = act(&mut state);
        state.wake_subscribers();
        if state.is_closed || (!was_dirty && state.core.is_dirty()) {
            self.shared.has_work.notify_one();
        }
        result
    }

    /// Calls `act` on the core under the lock, and wakes whoever that left work for.
    pub fn with_core<T>(&self, act: impl FnOnce(&mut Core) -> T) -> T {
        self.with_state(|state| act(&mut state.core))
    }

    /// Calls `attempt` now, and again after each turn of the driver, until it gives a value.
    async fn wait_on_state<T>(&self, mut attempt: impl FnMut(&mut State) -> Option<T>) -> T {
        loop {
            // This is made before the attempt, so that a turn which ends in between is not missed.
            let turn_ended = self.shared.turn_ended.notified();
            if let Some(result) = self.with_state(&mut attempt) {
                return result;
            }
            turn_ended.await;
        }
    }

    /// Calls `attempt` on the core now and after each turn, until it gives a value. Closing the client
    /// does not end the wait.
    pub async fn wait_for<T>(&self, mut attempt: impl FnMut(&mut Core) -> Option<T>) -> T {
        self.wait_on_state(|state| attempt(&mut state.core)).await
    }

    /// Like [`wait_for`](Self::wait_for), but fails if the client is closed and `attempt` gives
    /// nothing.
    pub async fn wait_unless_closed<T>(
        &self,
        mut attempt: impl FnMut(&mut Core) -> Option<T>,
    ) -> Result<T, Error> {
        self.wait_on_state(|state| match attempt(&mut state.core) {
            Some(value) => Some(Ok(value)),
            None => state.error_if_closed().map(Err),
        })
        .await
    }

    /// Calls `publish` on the core, unless the client is closed. `None` means to try again later.
    pub fn try_publish<T>(
        &self,
        publish: impl FnOnce(&mut Core) -> Option<Result<T, Error>>,
    ) -> Option<Result<T, Error>> {
        self.with_state(|state| {
            state.error_if_closed().map(Err).or_else(|| publish(&mut state.core))
        })
    }

    /// Like [`try_publish`](Self::try_publish), but tries again after each turn until there is a
    /// result.
    pub async fn publish_when_ready<T>(
        &self,
        mut publish: impl FnMut(&mut Core) -> Option<Result<T, Error>>,
    ) -> Result<T, Error> {
        self.wait_on_state(|state| {
            state.error_if_closed().map(Err).or_else(|| publish(&mut state.core))
        })
        .await
    }

    /// Waits until the group coordinator has confirmed `pending`: a saved cursor or step, a sample's
    /// acknowledgement, or the member's leaving. Fails if the member or the client ends first.
    pub async fn confirmed(
        &self,
        id: SubscriptionId,
        pending: PendingConfirmation,
    ) -> Result<(), Error> {
        self.wait_unless_closed(|core| core.subscriptions.outcome(id, pending)).await?
    }

    /// Acknowledges the sample `done`, if any, and takes the subscription's next item under the
    /// same lock. If there is no item, `waker` is woken when there may be one.
    pub fn next_item(
        &self,
        id: SubscriptionId,
        done: Option<(Stamp, Track)>,
        waker: &Waker,
    ) -> Option<Item> {
        self.with_state(|state| {
            if let Some((stamp, track)) = done {
                state.core.subscriptions.acknowledge(id, stamp, track);
            }
            if let Some(error) = state.error_if_closed() {
                return Some(Item::End(Err(error)));
            }
            let item = state.core.next(id, || self.now());
            if item.is_none() {
                state.wakers.insert(id, waker.clone());
            }
            item
        })
    }

    pub fn unsubscribe(&self, id: SubscriptionId) {
        self.with_state(|state| {
            state.wakers.remove(&id);
            state.core.unsubscribe(id);
        });
    }

    /// Tells the driver to stop. Whatever is still waiting then fails.
    pub fn close(&self) {
        self.with_state(|state| state.is_closed = true);
    }

    /// Waits until the driver has stopped.
    pub async fn stopped(&self) {
        self.shared.stopped.wait().await;
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.close();
    }
}

impl std::fmt::Debug for Handle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Handle").finish_non_exhaustive()
    }
}

impl Acknowledger for Handle {
    fn settle(
        &self,
        id: SubscriptionId,
        sample: &Delivered,
        refusal: Option<tidings_protocol::wire::WorkRefusal>,
    ) -> Result<Option<PendingConfirmation>, Error> {
        self.with_core(|core| core.subscriptions.settle(id, sample, refusal))
    }

    fn confirmation(
        &self,
        id: SubscriptionId,
        pending: PendingConfirmation,
    ) -> Pin<Box<dyn Future<Output = Result<(), Error>> + Send + '_>> {
        Box::pin(self.confirmed(id, pending))
    }

    fn still_working(&self, id: SubscriptionId, sample: &Delivered) -> Result<(), Error> {
        self.with_core(|core| core.subscriptions.still_working(id, sample))
    }

    fn return_unstarted(&self, id: SubscriptionId, sample: &Delivered) {
        self.with_core(|core| core.subscriptions.return_unstarted(id, sample));
    }
}

/// A control request to the broker. Dropping it cancels the request, or retracts an advertisement.
#[derive(Debug)]
pub struct PendingRequest {
    handle: Arc<Handle>,
    id: RequestId,
    response: ResponseSlot,
}

impl PendingRequest {
    pub fn start(handle: &Arc<Handle>, request: ControlRequest) -> Self {
        let (id, response) = handle.with_core(|core| core.start_request(request));
        Self { handle: handle.clone(), id, response }
    }

    /// Waits for the response, or fails once the client has stopped.
    pub async fn response(&self) -> Result<ControlResponse, Error> {
        tokio::select! {
            biased;
            response = self.response.wait() => response.clone(),
            () = self.handle.stopped() => Err(self.handle.with_core(|core| core.closed_error())),
        }
    }
}

impl Drop for PendingRequest {
    fn drop(&mut self) {
        self.handle.with_core(|core| core.cancel_request(self.id));
    }
}

/// The task that moves events and actions between the network and the core.
struct Driver {
    shared: Arc<Shared>,
    tls: ClientTls,
    network: Network,
    /// What the network has reported and the core has not yet been given.
    events: Vec<NetEvent>,
    /// What the core has asked for and the network has not yet been given.
    actions: Vec<NetAction>,
}

impl Driver {
    /// Runs turns of the core until the client is closed. Between turns it sleeps until the network has
    /// an event, the application has left work, or the core's deadline comes.
    async fn run(mut self) {
        let start = self.shared.clock.instant(Moment(0));
        let mut timer = std::pin::pin!(tokio::time::sleep_until(start));
        while let Some(mut deadline) = self.advance_core() {
            self.refresh_tls_before_dial();
            if self.perform_actions() {
                deadline = Moment(0);
            }
            self.shared.turn_ended.notify_waiters();
            // The core has more work at once, so do the network's I/O and let other tasks run, without
            // sleeping.
            if deadline == Moment(0) {
                self.network.exchange();
                tokio::task::yield_now().await;
                continue;
            }
            let wake_at = self.shared.clock.instant(deadline);
            if timer.deadline() != wake_at {
                timer.as_mut().reset(wake_at);
            }
            tokio::select! {
                biased;
                event = self.network.next() => self.events.push(event),
                () = self.shared.has_work.notified() => {}
                () = &mut timer => {}
            }
        }
        self.shared.turn_ended.notify_waiters();
        self.network.close("the client is closing");
        self.shared.stopped.set(()).ok();
    }

    /// Runs one turn of the core on the events that are ready, and collects its actions. Returns
    /// when the next turn is due, or `None` if the client has been closed.
    fn advance_core(&mut self) -> Option<Moment> {
        let ready = std::iter::from_fn(|| self.network.try_next());
        self.events.extend(ready.take(MAX_EVENTS_PER_TURN));
        let mut state = self.shared.lock();
        if state.is_closed {
            for waker in std::mem::take(&mut state.wakers).into_values() {
                waker.wake();
            }
            return None;
        }
        for event in self.events.drain(..) {
            state.core.handle_net(event);
        }
        state.core.advance(self.shared.clock.moment());
        self.actions.extend(std::iter::from_fn(|| state.core.poll_net()));
        state.wake_subscribers();
        state.is_closed = matches!(state.core.rejection(), Some(Error::Denied(_)));
        Some(if state.is_closed { Moment(0) } else { state.core.deadline() })
    }

    /// If the core is about to dial, takes up the brokers' latest roots and any change to the context's file.
    fn refresh_tls_before_dial(&mut self) {
        if self.actions.iter().any(|action| matches!(action, NetAction::Dial { .. })) {
            let brokers_roots = self.shared.lock().core.authorities().cloned();
            self.tls.refresh(brokers_roots);
            self.shared.lock().core.set_secret(self.tls.secret());
        }
    }

    /// Has the network perform the collected actions. If one completes at once, the core is told
    /// straight away, so that its next write need not wait for a turn. Returns whether the core now
    /// needs a turn.
    fn perform_actions(&mut self) -> bool {
        let mut needs_turn = false;
        loop {
            for action in self.actions.drain(..) {
                if let Some(event) = self.network.perform(action) {
                    self.events.push(event);
                }
            }
            if self.events.is_empty() {
                return needs_turn;
            }
            let mut state = self.shared.lock();
            for event in self.events.drain(..) {
                state.core.handle_net(event);
            }
            self.actions.extend(std::iter::from_fn(|| state.core.poll_net()));
            needs_turn |= state.core.is_dirty();
        }
    }
}
