//! Numbered traffic by each protocol, which goes on while a test changes the cluster, and its audit.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use tidings_client::{Client, Context};

use super::Listeners;
use super::tls_client::TlsConnection;
use crate::manual_cluster::ManualCluster;
use crate::rig::{next_sample, store_numbers, wait_for};

/// A thread that publishes 0, 1, 2 and so on, each until the cluster has confirmed it.
pub struct Traffic {
    topic: &'static str,
    confirmed: Arc<AtomicU32>,
    should_stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Traffic {
    /// `publish` tries one number, and says whether it was confirmed.
    fn start(topic: &'static str, mut publish: impl FnMut(u32) -> bool + Send + 'static) -> Self {
        let confirmed = Arc::new(AtomicU32::new(0));
        let should_stop = Arc::new(AtomicBool::new(false));
        let (count, stop) = (confirmed.clone(), should_stop.clone());
        let thread = std::thread::spawn(move || {
            while !stop.load(Ordering::Relaxed) {
                if publish(count.load(Ordering::Relaxed)) {
                    count.fetch_add(1, Ordering::Relaxed);
                }
                std::thread::sleep(Duration::from_millis(20));
            }
        });
        Self { topic, confirmed, should_stop, thread: Some(thread) }
    }

    /// One native client, which must never fail, and must also receive each number once and in order.
    /// Returns that client too.
    pub fn native(topic: &'static str, context: Context) -> (Self, Client) {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let runtime = runtime.unwrap();
        let client = runtime.block_on(async { Client::connect(context).await.unwrap() });
        let mut subscription = runtime.block_on(async { client.subscribe(topic).await.unwrap() });
        let publisher = client.clone();
        let publish = move |number| {
            runtime.block_on(async {
                store_numbers(&publisher, |_| topic.into(), number..number + 1).await;
                assert_eq!(next_sample(&mut subscription).await.json::<u32>().unwrap(), number);
            });
            true
        };
        (Self::start(topic, publish), client)
    }

    /// An MQTT client that keeps its connection. When that fails, it reads `keys` again and tries the next node.
    pub fn mqtt(nodes: &[Listeners], keys: PathBuf) -> Self {
        let mut nodes = Vec::from(nodes).into_iter().cycle();
        let mut open: Option<TlsConnection> = None;
        Self::start("mqtt", move |number| {
            let connect = || TlsConnection::open_mqtt(nodes.next().unwrap().mqtt, &keys).ok();
            open = open.take().or_else(connect);
            open.take_if(|connection| connection.publish_by_mqtt(number).is_err());
            open.is_some()
        })
    }

    /// An HTTPS client that sends each request to the next node, with what `keys` holds at that time.
    pub fn https(nodes: &[Listeners], keys: PathBuf) -> Self {
        let mut nodes = Vec::from(nodes).into_iter().cycle();
        Self::start("https", move |number| {
            let connection = TlsConnection::open(nodes.next().unwrap().https, &keys);
            connection.post("https", number, None) == Some(200)
        })
    }

    /// Stops, and asserts that the cluster has stored every number that it confirmed.
    pub fn audit(mut self, cluster: &ManualCluster) {
        self.should_stop.store(true, Ordering::Relaxed);
        self.thread.take().unwrap().join().unwrap();
        let replay = cluster.run_line(&format!("sub {} --since start --until now", self.topic));
        let stored = BTreeSet::from_iter(replay.lines().map(|line| line.parse::<u32>().unwrap()));
        let confirmed = 0..self.confirmed.load(Ordering::Relaxed);
        let lost = Vec::from_iter(confirmed.filter(|number| !stored.contains(number)));
        assert!(lost.is_empty(), "{} lost {lost:?}", self.topic);
    }
}

impl Drop for Traffic {
    fn drop(&mut self) {
        self.should_stop.store(true, Ordering::Relaxed);
    }
}

/// Waits until each kind of traffic has had several more numbers confirmed.
pub fn await_progress(all: &[Traffic], when: &str) {
    let counts = Vec::from_iter(all.iter().map(|each| each.confirmed.load(Ordering::Relaxed)));
    for (traffic, before) in all.iter().zip(counts) {
        let what = format!("traffic on {} {when}", traffic.topic);
        wait_for(&what, || {
            assert!(!traffic.thread.as_ref().unwrap().is_finished(), "{what} has failed");
            traffic.confirmed.load(Ordering::Relaxed) >= before + 5
        });
    }
}
