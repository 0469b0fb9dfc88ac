//! Makes the groups of a stage with partitions, all at the same place in the input.
//!
//! The copy that holds partition 0 while that has no saved state is the *founder*. It makes the other
//! groups at its own cursor, and only then saves the layout in partition 0. No copy works on any
//! partition before that, so founding can be interrupted and repeated.

use std::sync::Arc;
use std::time::Duration;

use tidings_client::{Cursor, Error, Event, Step, Subscription};
use tokio::task::JoinSet;

use super::layout;
use super::membership::{Membership, next_event};
use crate::plan::Plan;

/// How long a copy stands by for partition 0 before each further look at the saved state. A holder that
/// has not founded the stage after all of these is running without partitions.
const STANDBY_WAITS_MS: [u64; 7] = [100, 300, 600, 1000, 2000, 6000, 0];

/// Returns once the stage's groups exist. Refuses a copy whose settings differ from the stage's.
pub async fn ensure_founded(membership: &Arc<Membership>) -> Result<(), Error> {
    for wait in STANDBY_WAITS_MS.map(Duration::from_millis) {
        match try_to_found(membership, wait).await {
            Ok(true) => return Ok(()),
            // A founder that was silent for a moment has been replaced.
            Ok(false) | Err(Error::Fenced(_)) => {}
            Err(error) => return Err(error),
        }
    }
    Err(layout::other_settings(membership.plan(), "a running copy with no partitions"))
}

/// Joins partition 0 for a moment. Returns false if the stage was not founded then, and this copy has not
/// become the holder within `wait`. A new member stands by at first even if there is no other.
async fn try_to_found(membership: &Arc<Membership>, wait: Duration) -> Result<bool, Error> {
    let mut first = membership.request(0).open()?;
    let is_holder = await_role(&mut first, membership, 0).await?;
    if !is_holder && first.state().is_none() {
        match tokio::time::timeout(wait, await_role(&mut first, membership, 0)).await {
            Ok(Ok(true)) => {}
            Ok(Err(error)) => return Err(error),
            Ok(Ok(false)) | Err(_) => return Ok(false),
        }
    }
    if let Some(state) = first.state() {
        layout::decode(Some(state), membership.plan())?;
    } else if let Some(start) = first.cursor() {
        make_later_groups(membership, &start).await?;
        save_layout(&first, membership.plan()).await?;
    } else {
        return Ok(false);
    }
    membership.report_subscribed(&first);
    Ok(true)
}

async fn make_later_groups(membership: &Arc<Membership>, start: &Cursor) -> Result<(), Error> {
    let mut tasks = JoinSet::new();
    for partition in 1..membership.plan().partitions {
        tasks.spawn(make_group(membership.clone(), partition, start.clone()));
    }
    while let Some(made) = tasks.join_next().await {
        made.map_err(|error| Error::Failed(error.to_string()))??;
    }
    Ok(())
}

/// Makes one partition's group, or keeps the one that an interrupted founding has made.
async fn make_group(
    membership: Arc<Membership>,
    partition: u32,
    start: Cursor,
) -> Result<(), Error> {
    let plan = membership.plan();
    let name = membership.group_name(partition);
    let left_over = || {
        Error::Refused(format!(
            "{name:?} is left over from an earlier stage of this name; clear it with `tidings stages reset {}`",
            plan.name
        ))
    };
    loop {
        let mut group = membership.request(partition).after(start.clone()).open()?;
        let is_holder = await_role(&mut group, &membership, partition).await?;
        match group.state() {
            None if is_holder && !group.is_resumed() => return save_layout(&group, plan).await,
            // The group has no saved state, so its cursor may be anywhere. It has done no work, so it is
            // deleted and made again.
            None => match membership.client().delete_subscription(&name).await {
                Ok(()) | Err(Error::Invalid(_)) => {}
                Err(Error::Denied(_)) => return Err(left_over()),
                Err(error) => return Err(error),
            },
            state => {
                let is_unused = layout::decode(state, plan).is_ok_and(|saved| saved.is_unused);
                return if is_unused { Ok(()) } else { Err(left_over()) };
            }
        }
    }
}

async fn save_layout(group: &Subscription, plan: &Plan) -> Result<(), Error> {
    let mut step = Step::default();
    step.save(layout::encode_unused(plan));
    step.report("none", 0);
    group.commit(&step).await
}

/// Waits until a new member learns its role, and returns whether it is the holder.
async fn await_role(
    group: &mut Subscription,
    membership: &Membership,
    partition: u32,
) -> Result<bool, Error> {
    loop {
        match next_event(group).await? {
            Event::Active { .. } => return Ok(true),
            Event::Standby => return Ok(false),
            Event::Subscribed => {}
            event => membership.report_common(partition, &event),
        }
    }
}
