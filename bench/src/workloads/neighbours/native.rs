//! The noisy neighbours that use the client library, and the preparations for some cases.
//!
//! A function that takes a `Count` is a `Case`, and returns only if something is wrong.
//!
//! A *noisy neighbour* is a client that asks much of a broker, to see whether other clients suffer.

use std::fs::File;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use futures_util::future::try_join_all;
use tidings_client::{Client, Context, Error, Event, Subscription, Timestamp};
use tokio::net::UdpSocket;
use tokio::time::{sleep, timeout};

use super::progress::{Count, TOPIC};
use crate::local_cluster::LocalCluster;
use crate::measure::Pace;

/// Moves a node's directory, which is `$0`, onto a small file system that only the node sees.
const ON_SMALL_DISK: &str = r#"cp -a "$0" "$0.copy" && mount -t tmpfs -o size=128m,mode=700 tmpfs "$0" && cp -a "$0.copy/." "$0" && exec "$@""#;
/// How long a node is given to notice that its disk is full, and to hand over its lanes.
const SETTLING_TIME: Duration = Duration::from_secs(5);

/// A sample of about this size that no `LIKE '%x_y%'` matches, though it nearly does at every character.
fn sample(bytes: usize) -> String {
    format!(r#"{{"a":1.5,"b":2.5,"ok":true,"text":"{}"}}"#, "x".repeat(bytes))
}

/// A filter that every sample passes, but only after all of `terms` have failed.
fn after_all(terms: impl Iterator<Item = String>) -> String {
    terms.map(|term| term + " OR ").collect::<String>() + "NOT ok = FALSE"
}

/// Stores `samples` samples of about `bytes` each, for a case to replay.
pub async fn store(cluster: &mut LocalCluster, samples: usize, bytes: usize) -> Result<()> {
    let client = cluster.client_of(0).await?;
    let payload = sample(bytes);
    let mut receipts = Vec::new();
    for _ in 0..samples {
        receipts.push(client.publish(TOPIC).payload(&payload).send().await?);
    }
    for receipt in receipts {
        receipt.await?;
    }
    Ok(())
}

/// Restarts the last node on a small file system of its own, and fills that.
pub async fn fill_last_disk(cluster: &mut LocalCluster) -> Result<()> {
    let node = cluster.nodes.last_mut().expect("a cluster has a node");
    let dir = node.dir.display().to_string();
    node.kill()?;
    node.wrap_command(&["unshare", "--map-root-user", "--mount", "sh", "-c", ON_SMALL_DISK, &dir]);
    node.start().context("unshare")?;
    let filler = format!("/proc/{}/root{dir}/filler", node.pid);
    cluster.wait_until_healthy().await?;
    match io::copy(&mut io::repeat(0), &mut File::create(filler)?) {
        Err(error) if error.kind() != io::ErrorKind::StorageFull => return Err(error.into()),
        _ => sleep(SETTLING_TIME).await,
    }
    Ok(())
}

/// Publishes 1,000 samples of 400 bytes a second.
pub async fn keep_busy(client: &Client) -> Result<()> {
    let payload = sample(400);
    let mut pace = Pace::new(Duration::from_millis(1));
    loop {
        client.publish(TOPIC).payload(&payload).send().await?;
        pace.step();
        pace.wait().await;
    }
}

/// Publishes 10 MB a second, and counts the samples that are stored.
pub async fn publish_bulk(client: &Client, count: &Count) -> Result<()> {
    let payload = sample(100_000);
    let mut pace = Pace::new(Duration::from_millis(10));
    loop {
        client.publish(TOPIC).payload(&payload).await?;
        count.add_one();
        pace.step();
        pace.wait().await;
    }
}

/// Counts a subscription's samples. A gap in stored samples, or the subscription's end, is an
/// error.
async fn read(mut subscription: Subscription, count: &Count) -> Result<()> {
    while let Some(event) = subscription.next().await {
        match event? {
            Event::Sample(_) => count.add_one(),
            Event::Gap(gap) if !gap.reason.is_best_effort() => {
                bail!("{}", Event::Gap(gap));
            }
            _ => {}
        }
    }
    bail!("the subscription ended")
}

/// Replays all history through a filter of 2,200 `distance_km` terms, and counts the samples.
pub async fn costly_replay(client: &Client, count: &Count) -> Result<()> {
    let filter =
        after_all((0..2200).map(|n| format!("distance_km(a,b,{},{})<1", 9 + n % 80, n % 9)));
    read(client.subscribe(TOPIC).filter(filter).since(Timestamp::START).await?, count).await
}

/// Publishes steadily while subscribed with `filter`, and counts the samples that arrive.
async fn follow_busy_topic(client: &Client, filter: String, count: &Count) -> Result<()> {
    let subscription = client.subscribe(TOPIC).filter(filter).await?;
    tokio::try_join!(read(subscription, count), keep_busy(client)).map(drop)
}

/// Follows a busy topic through a filter of 300 `LIKE` terms, and counts the samples.
pub async fn costly_filter(client: &Client, count: &Count) -> Result<()> {
    let filter = after_all((0..300).map(|n| format!("text LIKE '%x_y{n}%'")));
    follow_busy_topic(client, filter, count).await
}

/// Follows a busy topic through a filter that names 2,000 missing fields, and counts the samples.
pub async fn many_fields(client: &Client, count: &Count) -> Result<()> {
    let filter = after_all((0..2000).map(|n| format!("field{n}.x + 1 = a")));
    follow_busy_topic(client, filter, count).await
}

/// Replays all history in 20 subscriptions of 1,024 patterns each, and counts the samples.
pub async fn many_patterns(client: &Client, count: &Count) -> Result<()> {
    let replay = async |reader: usize| {
        let mut request = client.subscribe(TOPIC).since(Timestamp::START);
        for number in 1..1024 {
            request = request.pattern(format!("+/{reader}/+/{number}/#"));
        }
        read(request.await?, count).await
    };
    try_join_all((0..20).map(replay)).await.map(drop)
}

/// Opens and keeps subscriptions with very large filters without end, and counts those that the broker
/// refuses because of `limits.memory`.
pub async fn large_subscriptions(client: &Client, count: &Count) -> Result<()> {
    let mut held = Vec::new();
    for round in 0_u64.. {
        let terms = (0..3000).map(|n| format!("a + {round} = {n}"));
        match client.subscribe(TOPIC).filter(after_all(terms)).await {
            Ok(subscription) => held.push(subscription),
            Err(Error::Refused(refusal)) if refusal.to_string().contains("limits.memory") => {
                count.add_one();
            }
            Err(error) => return Err(error.into()),
        }
    }
    unreachable!("the rounds do not end")
}

/// Clients dial the node through a relay that passes nothing back to them. So no handshake finishes. Counts
/// the Retry packets by which the node defends itself.
pub async fn silent_handshakes(context: &Context, node: SocketAddr, count: &Count) -> Result<()> {
    /// A QUIC packet's first byte has these bits set if it is a Retry packet (RFC 9000, section 17.2.5).
    const RETRY: u8 = 0b1011_0000;
    let relay = UdpSocket::bind("127.0.0.1:0").await?;
    let context = Context::new(vec![relay.local_addr()?.into()], context.credential().clone())
        .transport(tidings_client::TransportChoice::Udp);
    let forward = async {
        let mut packet = vec![0; 64 << 10];
        loop {
            let (length, from) = relay.recv_from(&mut packet).await?;
            if from != node {
                relay.send_to(&packet[..length], node).await?;
            } else if packet[0] & RETRY == RETRY {
                count.add_one();
            }
        }
    };
    let dial = async |_| loop {
        if let Ok(outcome) =
            timeout(Duration::from_millis(100), Client::connect(context.clone())).await
        {
            return outcome.map(drop).map_err(anyhow::Error::from);
        }
    };
    tokio::select! {
        failed = forward => failed,
        failed = try_join_all((0..100).map(dial)) => failed.map(drop),
    }
}
