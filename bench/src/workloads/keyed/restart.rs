//! Kills nodes that hold keys, ids and schedules, and times how soon they serve them again.

use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use futures_util::future::try_join_all;
use rustix::process::Signal;
use tidings_client::{Client, Context};

use super::items::{Items, Kind};
use super::plan::KeyedPlan;
use crate::local_cluster::LocalCluster;

/// How long a node may take to serve again, before the run fails.
const RESTART_TIMEOUT: Duration = Duration::from_secs(120);

/// Kills and starts the nodes with the indexes in `victims`. Returns the time from their start until each
/// has served a get, a repeated id, a pending schedule and a new key.
pub async fn time_restart(
    cluster: &mut LocalCluster,
    victims: &[usize],
    plan: &KeyedPlan,
) -> Result<Duration> {
    // All victims get the signal before any is waited for, so that none outlives the others.
    for &victim in victims {
        cluster.nodes[victim].signal(Signal::KILL)?;
    }
    for &victim in victims {
        cluster.nodes[victim].kill()?;
    }
    let started = Instant::now();
    for &victim in victims {
        cluster.nodes[victim].start()?;
    }
    let probes =
        victims.iter().map(|&victim| probe(&cluster.context, &cluster.nodes[victim].name, plan));
    let served = tokio::time::timeout(RESTART_TIMEOUT, try_join_all(probes)).await;
    let taken = started.elapsed();
    cluster.check_running()?;
    served.context("a node did not serve again")??;
    Ok(taken)
}

/// Returns once the broker of this name has served each kind of request correctly.
async fn probe(context: &Context, broker: &str, plan: &KeyedPlan) -> Result<()> {
    let client = loop {
        let connect = Client::connect(context.clone()).broker(broker).standby(false);
        let client = connect.timeout(RESTART_TIMEOUT).await?;
        if client.broker().as_deref() == Some(broker) {
            break client;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    };
    let items = Items::new(client, plan.payload_bytes)?;
    let old = || fastrand::u64(..plan.count);
    let new = fastrand::u64(plan.count..);
    tokio::try_join!(
        items.check(Kind::Key, old()),
        items.check(Kind::Id, old()),
        items.check(Kind::Schedule, old()),
        items.put([new].into_iter()),
    )?;
    items.check(Kind::Key, new).await
}
