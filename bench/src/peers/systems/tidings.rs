//! Tidings, with the settings that `tidings dev` gives it, through the client library.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use bytes::Bytes;
use rustix::process::Signal;
use tidings_client::status::ClusterStatus;
use tidings_client::{Bucket, Client, Event, Receipt, Reliability, Subscription, Timestamp};
use tidings_node::runtime::DEFAULT_LANES;
use tidings_protocol::keyed::key_topic;

use super::traits::{
    BUCKET, Keyed, KeyedClient, Publisher, Replicated, Start, Subscriber, System, TOPIC,
};
use crate::local_cluster::LocalCluster;
use crate::measure::ProcessSet;

/// A local cluster with anonymous gateways, whose publishers all offer one reliability.
pub struct Tidings {
    cluster: LocalCluster,
    reliability: Reliability,
}

impl Tidings {
    /// Starts the `tidings` binary that lies beside this program, and waits until every node leads a lane.
    pub async fn start(nodes: u8, reliability: Reliability) -> Result<Self> {
        let program = std::env::current_exe()?.with_file_name("tidings");
        let mut cluster =
            LocalCluster::temporary(&program, &std::env::temp_dir(), nodes, DEFAULT_LANES)?;
        cluster.start_with_gateways(&[]).await?;
        let is_balanced = |status: &ClusterStatus| {
            let leads = |name| status.lanes.iter().any(|lane| lane.leader.as_ref() == Some(name));
            status.nodes.iter().all(|node| leads(&node.name))
        };
        cluster.wait_until(is_balanced).await?;
        Ok(Self { cluster, reliability })
    }

    pub fn cluster(&self) -> &LocalCluster {
        &self.cluster
    }

    /// Connects a client to whichever broker the cluster assigns.
    pub async fn connect(&self) -> Result<Client> {
        Ok(Client::connect(self.cluster.context.clone()).await?)
    }

    /// Connects a client to the first node. That node leads a lane, which keeps the comparison fair:
    /// JetStream's clients use their stream's leader.
    async fn connect_to_first(&self) -> Result<Client> {
        Ok(Client::connect(self.cluster.context.clone()).broker("n1").await?)
    }

    /// Connects a client to the leader of the lane that decides on the keyed writes to `topic`.
    async fn keyed_writer(&self, topic: &str) -> Result<KeyedWriter> {
        let leader = &self.cluster.nodes[self.cluster.home_leader(topic).await?].name;
        let client = Client::connect(self.cluster.context.clone()).broker(leader).await?;
        let bucket = client.bucket(BUCKET)?;
        Ok(KeyedWriter { client, bucket, receipts: VecDeque::new(), duplicates: 0 })
    }

    /// Makes a publisher of `client`, with this system's reliability.
    pub fn writer(&self, client: Client) -> Writer {
        Writer { client, reliability: self.reliability, receipts: VecDeque::new() }
    }
}

impl System for Tidings {
    type Publisher = Writer;
    type Subscriber = Reader;

    fn servers(&self) -> ProcessSet {
        self.cluster.processes()
    }

    async fn publisher(&self) -> Result<Writer> {
        Ok(self.writer(self.connect_to_first().await?))
    }

    async fn subscriber(&self, start: Start) -> Result<Reader> {
        let client = self.connect_to_first().await?;
        let mut request = client.subscribe(TOPIC);
        if start == Start::Beginning {
            request = request.since(Timestamp::START);
        }
        Ok(Reader(request.await?))
    }
}

impl Replicated for Tidings {
    fn signal(&self, server: usize, signal: Signal) -> Result<()> {
        self.cluster.nodes[server].signal(signal)
    }

    /// Both clients use the very node that will fail.
    async fn failover_clients(&self) -> Result<(Writer, Reader, usize)> {
        let publisher = self.connect_to_first().await?;
        let subscriber = self.connect_to_first().await?;
        while !(publisher.has_standby() && subscriber.has_standby()) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok((self.writer(publisher), Reader(subscriber.subscribe(TOPIC).await?), 0))
    }
}

impl Keyed for Tidings {
    type Client = KeyedWriter;

    async fn bucket_client(&self) -> Result<KeyedWriter> {
        self.keyed_writer(&key_topic(BUCKET, "any").expect("the names are valid")).await
    }

    async fn id_client(&self) -> Result<KeyedWriter> {
        self.keyed_writer(TOPIC).await
    }

    /// Gets are linearizable, so there is nothing to wait for.
    async fn await_replicas(&self, _last_key: &str) -> Result<()> {
        Ok(())
    }
}

/// A client that makes keyed writes, with the receipts of those that are unacknowledged.
pub struct KeyedWriter {
    client: Client,
    bucket: Bucket,
    receipts: VecDeque<Receipt>,
    duplicates: u64,
}

impl KeyedClient for KeyedWriter {
    async fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        self.receipts.push_back(self.bucket.put(key, value).send().await?);
        Ok(())
    }

    async fn publish(&mut self, id: &str, payload: &[u8]) -> Result<()> {
        self.receipts.push_back(self.client.publish(TOPIC).payload(payload).id(id).send().await?);
        Ok(())
    }

    async fn settle(&mut self, max_unacknowledged: usize) -> Result<()> {
        while self.receipts.len() > max_unacknowledged
            && let Some(oldest) = self.receipts.pop_front()
        {
            self.duplicates += u64::from(oldest.written().await?.is_duplicate);
        }
        Ok(())
    }

    fn duplicates(&self) -> u64 {
        self.duplicates
    }

    async fn get(&self, key: &str) -> Result<Option<Bytes>> {
        Ok(self.bucket.get(key).await?.map(|entry| entry.value))
    }
}

/// A publisher, with the receipts of its unacknowledged samples.
pub struct Writer {
    client: Client,
    reliability: Reliability,
    receipts: VecDeque<Receipt>,
}

impl Writer {
    /// Publishes on `topic` without waiting for the acknowledgement, which `settle` awaits.
    pub async fn send_on(&mut self, topic: &str, payload: &[u8]) -> Result<()> {
        let receipt = self
            .client
            .publish(topic)
            .payload(payload)
            .reliability(self.reliability)
            .send()
            .await?;
        if self.reliability != Reliability::BestEffort {
            self.receipts.push_back(receipt);
        }
        Ok(())
    }
}

impl Publisher for Writer {
    async fn send(&mut self, payload: &[u8]) -> Result<()> {
        self.send_on(TOPIC, payload).await
    }

    async fn settle(&mut self, max_unacknowledged: usize) -> Result<()> {
        while self.receipts.len() > max_unacknowledged
            && let Some(oldest) = self.receipts.pop_front()
        {
            match oldest.outcome() {
                Some(outcome) => outcome?,
                None => oldest.await?,
            };
        }
        Ok(())
    }
}

/// A subscriber, for which a gap or a skipped sample is an error.
pub struct Reader(pub Subscription);

impl Subscriber for Reader {
    async fn next<T>(&mut self, inspect: impl FnOnce(&[u8]) -> T + Send) -> Result<T> {
        loop {
            match self.0.next().await.context("the subscription has ended")?? {
                Event::Sample(sample) => return Ok(inspect(sample.payload())),
                event @ (Event::Gap(_) | Event::Skipped { .. }) => bail!("{event}"),
                _ => {}
            }
        }
    }
}
