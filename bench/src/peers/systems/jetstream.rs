//! Three NATS servers with no TLS, and one stream or key-value bucket of three replicas in files.

use std::collections::VecDeque;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use async_nats::jetstream::consumer::{AckPolicy, DeliverPolicy, pull, push};
use async_nats::jetstream::context::PublishAckFuture;
use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::{self, Context, Message, stream};
use async_nats::{ConnectOptions, StatusCode, Subject};
use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use rustix::process::Signal;

use super::traits::{
    BUCKET, Keyed, KeyedClient, Publisher, Replicated, Start, Subscriber, System, TOPIC,
};
use crate::measure::ProcessSet;
use crate::peers::child_processes::{ChildProcesses, free_ports};

/// A publisher that must outlive the leader gives up on an attempt after this long.
const RETRY_AFTER: Duration = Duration::from_millis(100);

/// A direct get goes to a replica at random, so this many in a row have all but surely asked each.
const GETS_TO_REACH_ALL: usize = 100;

/// A running JetStream cluster.
pub struct JetStream {
    servers: ChildProcesses,
    ports: Vec<u16>,
    /// The index of the server that leads the stream.
    leader: usize,
    /// Whether subscribers are pull consumers rather than push consumers.
    pub pulls: bool,
}

impl JetStream {
    /// Starts the servers, and waits until the stream has a leader and two current followers. With `syncs`,
    /// the servers sync every write before they acknowledge it, as Tidings does.
    pub async fn start(syncs: bool) -> Result<Self> {
        Self::start_with(syncs, stream::Config { name: TOPIC.into(), ..Default::default() }).await
    }

    /// Starts servers that sync every write, with the stream that NATS's clients make for a bucket.
    pub async fn start_bucket() -> Result<Self> {
        let config = stream::Config {
            name: format!("KV_{BUCKET}"),
            subjects: vec![format!("$KV.{BUCKET}.>")],
            max_messages_per_subject: 1,
            discard: stream::DiscardPolicy::New,
            allow_rollup: true,
            deny_delete: true,
            allow_direct: true,
            ..Default::default()
        };
        Self::start_with(true, config).await
    }

    async fn start_with(syncs: bool, stream: stream::Config) -> Result<Self> {
        let mut servers = ChildProcesses::new()?;
        let ports = free_ports(6)?;
        let routes =
            Vec::from_iter(ports[3..].iter().map(|port| format!("nats://127.0.0.1:{port}")))
                .join(", ");
        let sync = if syncs { ", sync_interval: always" } else { "" };
        for n in 0..3 {
            let config = format!(
                "server_name: s{n}\nlisten: 127.0.0.1:{}\njetstream {{ store_dir: data{n}{sync} }}\n\
                 cluster {{ name: bench, listen: 127.0.0.1:{}, routes: [{routes}] }}\n",
                ports[n],
                ports[3 + n]
            );
            std::fs::write(servers.path(format!("{n}.conf")), config)?;
            servers.start(Command::new("nats-server").args(["--config", &format!("{n}.conf")]))?;
        }
        let mut system = Self { servers, ports, leader: 0, pulls: false };
        let make = async || {
            let config = stream::Config { num_replicas: 3, ..stream.clone() };
            let mut context = system.connect(0).await?;
            context.set_timeout(Duration::from_millis(500));
            let mut stream = context.get_or_create_stream(config).await?;
            let cluster = stream.info().await?.cluster.clone().context("it is no cluster")?;
            ensure!(
                cluster.replicas.iter().filter(|replica| replica.current).count() == 2,
                "a replica is behind"
            );
            Ok(cluster.leader.context("it has no leader")?[1..].parse()?)
        };
        system.leader = system.servers.retry_until_ready(make).await?;
        Ok(system)
    }

    /// Opens a new connection to the server with this index.
    async fn connect(&self, server: usize) -> Result<Context> {
        let client =
            ConnectOptions::new().connect(format!("127.0.0.1:{}", self.ports[server])).await?;
        Ok(jetstream::ContextBuilder::new().timeout(Duration::from_secs(30)).build(client))
    }
}

/// Clients use the stream's leader, which is the quickest way.
impl System for JetStream {
    type Publisher = Writer;
    type Subscriber = Reader;

    fn servers(&self) -> ProcessSet {
        self.servers.processes()
    }

    async fn publisher(&self) -> Result<Writer> {
        Ok(Writer {
            context: self.connect(self.leader).await?,
            acks: VecDeque::new(),
            last_retry_id: None,
        })
    }

    async fn subscriber(&self, start: Start) -> Result<Reader> {
        let context = self.connect(self.leader).await?;
        let stream = context.get_stream(TOPIC).await?;
        let deliver_policy =
            if start == Start::Now { DeliverPolicy::New } else { DeliverPolicy::All };
        if self.pulls {
            let config = pull::Config {
                deliver_policy,
                ack_policy: AckPolicy::None,
                memory_storage: true,
                ..Default::default()
            };
            let messages = stream
                .create_consumer(config)
                .await?
                .stream()
                .max_messages_per_batch(4000)
                .messages()
                .await?;
            return Ok(Reader(messages.err_into().boxed()));
        }
        // The server picks where a consumer runs, so consumers are made until one is on the wanted
        // server.
        loop {
            let config = push::OrderedConfig {
                deliver_subject: context.client().new_inbox(),
                deliver_policy,
                ..Default::default()
            };
            let consumer = stream.create_consumer(config).await?;
            let info = consumer.cached_info().clone();
            if info.cluster.and_then(|cluster| cluster.leader) == Some(format!("s{}", self.leader))
            {
                return Ok(Reader(consumer.messages().await?.err_into().boxed()));
            }
            stream.delete_consumer(&info.name).await?;
        }
    }
}

impl Replicated for JetStream {
    fn signal(&self, server: usize, signal: Signal) -> Result<()> {
        self.servers.signal(server, signal)
    }

    /// The clients use another server than the leader, and the consumer runs there too. So all that
    /// fails is the stream's leader.
    async fn failover_clients(&self) -> Result<(Writer, Reader, usize)> {
        let other = (self.leader + 1) % 3;
        let subscriber = Self {
            servers: ChildProcesses::new()?,
            ports: self.ports.clone(),
            leader: other,
            pulls: false,
        }
        .subscriber(Start::Now)
        .await?;
        Ok((
            Writer {
                context: self.connect(other).await?,
                acks: VecDeque::new(),
                last_retry_id: Some(0),
            },
            subscriber,
            self.leader,
        ))
    }
}

impl Keyed for JetStream {
    type Client = KeyedWriter;

    async fn bucket_client(&self) -> Result<KeyedWriter> {
        let context = self.connect(self.leader).await?;
        Ok(KeyedWriter { client: context.client(), context, acks: VecDeque::new(), duplicates: 0 })
    }

    /// The servers have only one stream, and so one leader.
    async fn id_client(&self) -> Result<KeyedWriter> {
        self.bucket_client().await
    }

    /// Any replica may answer a direct get, even one that is behind.
    async fn await_replicas(&self, last_key: &str) -> Result<()> {
        let client = self.bucket_client().await?;
        let mut found_in_a_row = 0;
        while found_in_a_row < GETS_TO_REACH_ALL {
            let is_found = client.get(last_key).await?.is_some();
            found_in_a_row = if is_found { found_in_a_row + 1 } else { 0 };
        }
        Ok(())
    }
}

/// A client that makes keyed writes and direct gets. It sends what async-nats's own bucket would, but that
/// waits for each put's acknowledgement, and parses headers that a get does not need.
pub struct KeyedWriter {
    client: async_nats::Client,
    context: Context,
    acks: VecDeque<PublishAckFuture>,
    duplicates: u64,
}

impl KeyedClient for KeyedWriter {
    async fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        let subject = format!("$KV.{BUCKET}.{key}");
        self.acks.push_back(self.context.publish(subject, Bytes::copy_from_slice(value)).await?);
        Ok(())
    }

    async fn publish(&mut self, id: &str, payload: &[u8]) -> Result<()> {
        let message =
            PublishMessage::build().payload(Bytes::copy_from_slice(payload)).message_id(id);
        self.acks.push_back(self.context.send_publish(Subject::from_static(TOPIC), message).await?);
        Ok(())
    }

    async fn settle(&mut self, max_unacknowledged: usize) -> Result<()> {
        while self.acks.len() > max_unacknowledged
            && let Some(oldest) = self.acks.pop_front()
        {
            self.duplicates += u64::from(oldest.await?.duplicate);
        }
        Ok(())
    }

    fn duplicates(&self) -> u64 {
        self.duplicates
    }

    async fn get(&self, key: &str) -> Result<Option<Bytes>> {
        let subject = format!("$JS.API.DIRECT.GET.KV_{BUCKET}.$KV.{BUCKET}.{key}");
        let response = self.client.request(subject, Bytes::new()).await?;
        match response.status {
            None => Ok(Some(response.payload)),
            Some(StatusCode::NOT_FOUND) => Ok(None),
            Some(status) => bail!("a direct get was answered with the status {status}"),
        }
    }
}

/// A JetStream publisher. It either pipelines its messages, or retries each until it is stored.
pub struct Writer {
    context: Context,
    acks: VecDeque<PublishAckFuture>,
    /// `Some` if the writer retries each message until it is stored, with the last message's id.
    last_retry_id: Option<u64>,
}

impl Publisher for Writer {
    async fn send(&mut self, payload: &[u8]) -> Result<()> {
        let subject = Subject::from_static(TOPIC);
        let payload = Bytes::copy_from_slice(payload);
        let Some(id) = &mut self.last_retry_id else {
            self.acks.push_back(self.context.publish(subject, payload).await?);
            return Ok(());
        };
        *id += 1;
        loop {
            let message =
                PublishMessage::build().payload(payload.clone()).message_id(id.to_string());
            let attempt =
                async { self.context.send_publish(subject.clone(), message).await?.await };
            match tokio::time::timeout(RETRY_AFTER, attempt).await {
                Ok(Ok(_)) => return Ok(()),
                _ => tokio::time::sleep(Duration::from_millis(5)).await,
            }
        }
    }

    async fn settle(&mut self, max_unacknowledged: usize) -> Result<()> {
        while self.acks.len() > max_unacknowledged
            && let Some(oldest) = self.acks.pop_front()
        {
            oldest.await?;
        }
        Ok(())
    }
}

/// A JetStream subscriber: the messages of a push or pull consumer.
pub struct Reader(BoxStream<'static, Result<Message>>);

impl Subscriber for Reader {
    async fn next<T>(&mut self, inspect: impl FnOnce(&[u8]) -> T + Send) -> Result<T> {
        Ok(inspect(&self.0.try_next().await?.context("the consumer has ended")?.payload))
    }
}
