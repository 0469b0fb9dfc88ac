//! Stands by in the controller's group, and runs the controller's tasks while this agent is active there.

use std::collections::BTreeMap;

use tidings_client::{Error, Event};
use tidings_graph::documents::Lease;
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep, sleep_until};

use super::changes::see_changes_through;
use super::context::Controller;
use super::placer::Placer;
use super::rates::monitor_rates;
use crate::agent::bucket::RETRY_PAUSE;
use crate::agent::lease::GRACE;
use crate::agent::rights::{CONTROLLER_GROUP, CONTROLLER_TOPIC};

/// Takes part in the group until the user is denied. `lease` says meanwhile whether this agent is active.
pub async fn stand_for_election(controller: Controller, lease: watch::Sender<Lease>) -> Error {
    // Agents that start together would otherwise find all the work placed on the first.
    let has_graphs = !controller.view.borrow().specs().is_empty();
    let not_before = Instant::now() + GRACE * u32::from(has_graphs);
    loop {
        let ended = take_part(&controller, &lease, not_before).await;
        set_active(&controller, &lease, false);
        match ended {
            Err(error @ Error::Denied(_)) => return error,
            Ok(()) | Err(Error::Fenced(_)) => {}
            Err(error) => (controller.log)(&format!("the controller has failed: {error}")),
        }
        sleep(RETRY_PAUSE).await;
    }
}

async fn take_part(
    controller: &Controller,
    lease: &watch::Sender<Lease>,
    not_before: Instant,
) -> Result<(), Error> {
    let mut group =
        controller.client.subscribe(CONTROLLER_TOPIC).standby(CONTROLLER_GROUP).open()?;
    let mut term = JoinSet::new();
    loop {
        let event = tokio::select! {
            event = group.next() => event.transpose()?,
            Some(Err(panic)) = term.join_next() => return Err(Error::Failed(panic.to_string())),
        };
        match event {
            Some(Event::Active { .. }) if term.is_empty() => {
                set_active(controller, lease, true);
                let controller = controller.clone();
                term.spawn(async move {
                    sleep_until(not_before).await;
                    tokio::join!(Placer::new(controller.clone()).run(), tend_graphs(controller));
                });
            }
            Some(Event::Standby) => {
                term.shutdown().await;
                set_active(controller, lease, false);
            }
            Some(Event::Sample(stray)) if !stray.is_standby() => stray.send_ack()?,
            Some(_) => {}
            None => return Ok(()),
        }
    }
}

fn set_active(controller: &Controller, lease: &watch::Sender<Lease>, is_active: bool) {
    controller.notes.send_modify(BTreeMap::clear);
    if lease.send_if_modified(|it| std::mem::replace(&mut it.is_controller, is_active) != is_active)
    {
        (controller.log)(if is_active {
            "is the controller"
        } else {
            "is no longer the controller"
        });
    }
}

/// Keeps one task for each graph, so that no graph waits for another's change.
async fn tend_graphs(controller: Controller) {
    let (mut view, mut tasks) = (controller.view.clone(), JoinSet::new());
    let mut graphs = BTreeMap::<String, AbortHandle>::new();
    loop {
        {
            let documents = view.borrow_and_update();
            graphs.retain(|name, task| {
                let stays = documents.specs().contains_key(name) && !task.is_finished();
                if !stays {
                    task.abort();
                    controller.notes.send_modify(|notes| drop(notes.remove(name)));
                }
                stays
            });
            for name in documents.specs().keys() {
                if !graphs.contains_key(name) {
                    graphs
                        .insert(name.clone(), tasks.spawn(tend(controller.clone(), name.clone())));
                }
            }
        }
        while tasks.try_join_next().is_some() {}
        if view.changed().await.is_err() {
            return;
        }
    }
}

async fn tend(controller: Controller, graph: String) {
    tokio::join!(see_changes_through(&controller, &graph), monitor_rates(&controller, &graph));
}
