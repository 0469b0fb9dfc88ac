//! Part of the test rig: a cluster that a test grows and shrinks node by node, as an operator would.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::process::Command;
use std::sync::Arc;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;
use tidings_client::{Client, Context, TransportChoice};

use crate::rig::{Process, ProcessOutput, next_sample, numbered_lines, tidings_command};

/// A cluster whose nodes are started one by one with `tidings serve`. Dropping it kills the nodes.
pub struct ManualCluster {
    /// The running nodes by name. Removing an entry and dropping it kills that node.
    pub running: BTreeMap<String, Process>,
    pub home: TempDir,
}

/// An address on loopback that is free for UDP and TCP. Its port is below the ephemeral range, so that the system does
/// not give the port to another socket while its node is down. No two tests get the same port, and `tidings dev` draws from
/// a higher range.
pub fn free_address() -> SocketAddr {
    static NEXT: LazyLock<AtomicU32> =
        LazyLock::new(|| u32::from(tidings_auth::random() as u16).into());
    let try_port = |_| {
        let port = 7_600 + (NEXT.fetch_add(1, Ordering::Relaxed) % 2_400) as u16;
        tidings_transport::find_port(([127, 0, 0, 1], port).into(), TransportChoice::Auto).ok()
    };
    (0..100).find_map(try_port).unwrap()
}

impl ManualCluster {
    /// Founds a cluster whose only node is `n1`. `flags` go to `tidings serve`.
    pub fn new(flags: &[&str]) -> Self {
        let mut cluster = Self { running: BTreeMap::new(), home: TempDir::new().unwrap() };
        cluster.start("n1", &[&["--listen", &free_address().to_string()], flags].concat());
        cluster
    }

    /// The path of a file or data directory in the cluster's temporary folder.
    pub fn path(&self, name: &str) -> String {
        self.home.path().join(name).to_str().unwrap().to_owned()
    }

    /// Runs `tidings serve` on the data directory `dir`. The caller owns the process.
    pub fn serve(&self, dir: &str, flags: &[&str]) -> Process {
        Process::start(tidings_command(
            self.home.path(),
            &[&["serve", "--dir", &self.path(dir)], flags].concat(),
        ))
    }

    /// Starts the node `name` in the data directory of the same name, and waits until it listens.
    pub fn start(&mut self, name: &str, flags: &[&str]) {
        self.running.insert(
            name.into(),
            self.serve(name, flags).wait_for_stderr(&format!("{name} is listening")),
        );
    }

    /// Returns a new join token.
    pub fn invite(&self, flags: &[&str]) -> String {
        self.run(&[&["cluster", "invite"], flags].concat()).succeeded().trim().to_owned()
    }

    /// Starts a new node that joins the cluster. `name` must be the name that the cluster will give it.
    pub fn join(&mut self, name: &str, flags: &[&str]) {
        let token = self.invite(&[]);
        let address = free_address().to_string();
        self.start(name, &[&["--join", &token, "--listen", &address], flags].concat());
    }

    /// The context file of the newest running node, which knows the addresses of all the others.
    pub fn context_file(&self) -> String {
        self.path(&format!("{}/context.toml", self.running.keys().next_back().unwrap()))
    }

    pub fn spawn(&self, arguments: &[&str]) -> Process {
        Process::start(tidings_command(
            self.home.path(),
            &[arguments, &["--context", &self.context_file()]].concat(),
        ))
    }

    pub fn run(&self, arguments: &[&str]) -> ProcessOutput {
        self.spawn(arguments).wait()
    }

    /// Splits `line` at spaces, and runs it as a command.
    pub fn try_line(&self, line: &str) -> ProcessOutput {
        self.run(&Vec::from_iter(line.split(' ')))
    }

    /// Like [`Self::try_line`] for a command that must succeed. Returns its standard output, trimmed.
    #[track_caller]
    pub fn run_line(&self, line: &str) -> String {
        self.try_line(line).succeeded().trim().to_owned()
    }

    /// Copies the data directory of the running node `name` to `copy`, while the node is paused.
    pub fn copy_directory(&self, name: &str, copy: &str) {
        self.running[name].signal(Signal::STOP);
        let copied = Command::new("cp").args(["-r", &self.path(name), &self.path(copy)]).status();
        self.running[name].signal(Signal::CONT);
        assert!(copied.unwrap().success());
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&self.run(&["cluster", "status", "--json"]).succeeded()).unwrap()
    }

    pub fn status_once_healthy(&self) -> Value {
        self.run(&["cluster", "health", "--wait", "60s"]).succeeded();
        self.status()
    }

    /// The payloads that are stored on the topic `t`, read through `broker`.
    pub fn replay(&self, broker: &str) -> String {
        self.run(&["sub", "t", "--since", "start", "--until", "now", "--broker", broker])
            .succeeded()
    }

    /// Publishes the numbers on the topic `t` through `broker`, and waits until all are stored.
    pub fn publish(&self, numbers: std::ops::Range<u32>, broker: &str) {
        self.spawn(&["pub", "t", "--lines", "--broker", broker])
            .write_stdin(numbered_lines(numbers).as_bytes())
            .wait()
            .succeeded();
    }

    /// Publishes and receives numbers on another thread until the returned function is called. That function panics
    /// unless each number arrived once and in order.
    pub fn start_traffic(&self) -> impl FnOnce() + use<> {
        // A node's own context would stop working if that node were removed.
        let file = self.path("traffic.toml");
        self.run_line(&format!(
            "user add traffic --publish traffic --subscribe traffic --out {file}"
        ));
        let context = Context::from_file(file).unwrap();
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = stop.clone();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let connect = || async { Client::connect(context.clone()).await.unwrap() };
        let (publisher, subscriber) =
            runtime.block_on(async { (connect().await, connect().await) });
        let mut subscription =
            runtime.block_on(async { subscriber.subscribe("traffic").await.unwrap() });
        let run = async move {
            for first in (0u32..).step_by(20).take_while(|_| !stopped.load(Ordering::Relaxed)) {
                crate::rig::store_numbers(&publisher, |_| "traffic".into(), first..first + 20)
                    .await;
                for number in first..first + 20 {
                    assert_eq!(next_sample(&mut subscription).await.json::<u32>().unwrap(), number);
                }
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        let thread = std::thread::spawn(move || runtime.block_on(run));
        move || {
            stop.store(true, Ordering::Relaxed);
            thread.join().unwrap();
        }
    }
}
