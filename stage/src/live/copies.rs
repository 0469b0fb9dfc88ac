//! Starts a task for each partition of which a copy is a member, and ends them all together.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tidings_client::{Client, Error};
use tokio::sync::watch;
use tokio::task::{JoinError, JoinSet};

use super::control::{Control, Orders};
use super::founding;
use super::membership::{Membership, Source};
use super::partition::Partition;
use crate::plan::Plan;

/// How long a copy that is stopping waits for its last steps to be stored, and to leave its groups.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

/// The number of a partition whose task has ended, and how it ended.
type Ended = (u32, Result<(), Error>);

/// Runs one copy of a stage until `stop` is ready, or until the stage is fenced or refused. Returns
/// the value of `stop`. The copy shares any partitions evenly with the others.
pub async fn run_live<T>(
    client: &Client,
    plan: Plan,
    source: Source,
    stop: impl Future<Output = T>,
) -> Result<T, Error> {
    let control = Control::default();
    let mut running = pin!(run_controlled(client, plan, source, &control));
    let stopped = tokio::select! {
        stopped = stop => stopped,
        Err(error) = &mut running => return Err(error),
    };
    control.stop();
    running.await.map(|()| stopped)
}

/// Runs one copy of a stage as `control` says, until that stops it or the stage is fenced or refused.
pub async fn run_controlled(
    client: &Client,
    plan: Plan,
    source: Source,
    control: &Control,
) -> Result<(), Error> {
    let mut orders = control.watch_orders();
    let membership = Arc::new(Membership::new(client.clone(), plan, source));
    if membership.plan().partitions > 1 {
        tokio::select! {
            founded = founding::ensure_founded(&membership) => founded?,
            () = async { drop(orders.wait_for(|orders| orders.is_stopping).await) } => return Ok(()),
        }
    }
    let mut partitions = Partitions {
        membership,
        control: control.clone(),
        orders: watch::Sender::default(),
        tasks: JoinSet::new(),
        running: BTreeSet::new(),
    };
    let outcome = partitions.follow(orders).await;
    let left = partitions.leave().await;
    outcome.and(left)
}

/// The tasks of one copy. Dropping this ends them, and their programs.
struct Partitions {
    membership: Arc<Membership>,
    control: Control,
    /// The control's orders as the tasks get them, which also say to stop when one task has failed.
    orders: watch::Sender<Orders>,
    tasks: JoinSet<Ended>,
    running: BTreeSet<u32>,
}

impl Partitions {
    /// Keeps a task for each partition that the orders name, until they say to stop or a task fails.
    async fn follow(&mut self, mut given: watch::Receiver<Orders>) -> Result<(), Error> {
        loop {
            let orders = given.borrow_and_update().clone();
            if orders.is_stopping {
                return Ok(());
            }
            let count = self.membership.plan().partitions;
            let wanted = match &orders.assignments {
                Some(assignments) => Vec::from_iter(assignments.keys().copied()),
                None => Vec::from_iter(0..count),
            };
            self.orders.send_replace(orders);
            for index in wanted {
                if index >= count {
                    return Err(Error::Invalid(format!(
                        "there is no partition {index} of {count}"
                    )));
                }
                if self.running.insert(index) {
                    self.start(index)?;
                }
            }
            tokio::select! {
                _ = given.changed() => {}
                Some(ended) = self.tasks.join_next() => self.note_end(ended)?,
            }
        }
    }

    fn start(&mut self, index: u32) -> Result<(), Error> {
        let membership = self.membership.clone();
        let partition =
            Partition::join(membership, index, self.control.clone(), self.orders.subscribe())?;
        self.tasks.spawn(async move { (index, partition.run().await) });
        Ok(())
    }

    fn note_end(&mut self, ended: Result<Ended, JoinError>) -> Result<(), Error> {
        let (index, outcome) = match ended.map_err(JoinError::try_into_panic) {
            Ok(ended) => ended,
            Err(Ok(panic)) => std::panic::resume_unwind(panic),
            Err(Err(cancelled)) => return Err(Error::Failed(cancelled.to_string())),
        };
        self.running.remove(&index);
        outcome.map_err(|error| self.membership.explain(error))
    }

    /// Has every task store its last step and leave. Returns the first error.
    async fn leave(&mut self) -> Result<(), Error> {
        self.orders.send_modify(|orders| orders.is_stopping = true);
        let all_left = async {
            let mut outcome = Ok(());
            while let Some(ended) = self.tasks.join_next().await {
                outcome = outcome.and(self.note_end(ended));
            }
            outcome
        };
        let outcome = tokio::time::timeout(SHUTDOWN_TIMEOUT, all_left).await;
        self.tasks.shutdown().await;
        outcome.unwrap_or_else(|_| {
            Err(Error::Unreachable(
                "the last step was not confirmed; the next copy will find out whether it was stored"
                    .into(),
            ))
        })
    }
}
