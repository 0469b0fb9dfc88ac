//! Starts real processes, and ends them with the test.

use std::io::{BufRead, BufReader, Lines, Read, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde::Deserialize;
use tempfile::TempDir;
use tidings_client::{Client, Context, Event, Sample, Subscription};

use crate::clock::Clock;

pub const PATIENCE: Duration = Duration::from_secs(60);

pub fn data(file: &str) -> String {
    format!("{}/../data/{file}", env!("CARGO_MANIFEST_DIR"))
}

pub fn wait_for(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < PATIENCE, "still waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Upkeep in moments, where it would take minutes.
pub const BRISK: &str = "upkeep = '50ms'\ngrace = '100ms'\n";

/// Each number on a line.
pub fn lines(numbers: std::ops::Range<u32>) -> String {
    numbers.map(|number| format!("{number}\n")).collect()
}

/// The log and history files of a node's lanes.
pub fn segments(dir: &Path) -> Vec<PathBuf> {
    let files = (0..6)
        .flat_map(|lane| dir.join(format!("lane-{lane}")).read_dir().unwrap())
        .map(|entry| entry.unwrap().path());
    files
        .filter(|file| file.extension().is_some_and(|kind| kind == "log" || kind == "history"))
        .collect()
}

/// The binary, with `home` in place of the user's files. `TIDINGS_TEST_BINARY` names another build, to see a test
/// fail without its fix.
pub fn tidings(home: &Path, arguments: &[&str]) -> Command {
    let other = std::env::var_os("TIDINGS_TEST_BINARY");
    let mut command = Command::new(other.unwrap_or(env!("CARGO_BIN_EXE_tidings").into()));
    command.args(arguments).env_clear().env("HOME", home).env("TMPDIR", home);
    command.env("TIDINGS_STOP_WITH_STDIN", "1");
    command
}

#[derive(Debug)]
pub struct Ended {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ended {
    #[track_caller]
    pub fn succeeded(self) -> String {
        assert_eq!(self.status, 0, "{}", self.stderr);
        self.stdout
    }

    #[track_caller]
    pub fn failed(self, status: i32, cause: &str) {
        assert!(self.status == status && self.stderr.contains(cause), "{self:?}");
    }
}

/// A child that is killed if it is still running when dropped.
pub struct Process {
    pub child: Child,
    stderr: Lines<BufReader<ChildStderr>>,
}

impl Process {
    pub fn start(mut command: Command) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        Self { stderr: BufReader::new(child.stderr.take().unwrap()).lines(), child }
    }

    /// Reads standard error until a line holds `text`.
    #[track_caller]
    pub fn once_it_says(mut self, text: &str) -> Self {
        self.line_with(text);
        self
    }

    /// The same, and gives that line.
    #[track_caller]
    pub fn line_with(&mut self, text: &str) -> String {
        let mut said = Vec::new();
        let mut lines =
            self.stderr.by_ref().map(Result::unwrap).inspect(|line| said.push(line.clone()));
        assert!(lines.any(|line| line.contains(text)), "it never said {text:?}, but {said:?}");
        said.pop().unwrap()
    }

    /// Writes all of standard input. The process may end without reading it.
    pub fn feed(mut self, input: &[u8]) -> Self {
        self.child.stdin.take().unwrap().write_all(input).ok();
        self
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn end(mut self) -> Ended {
        let mut stdout = String::new();
        self.child.stdout.iter_mut().for_each(|pipe| _ = pipe.read_to_string(&mut stdout).unwrap());
        let stderr = self.stderr.by_ref().map(|line| line.unwrap() + "\n").collect();
        Ended { status: self.child.wait().unwrap().code().unwrap_or(-1), stdout, stderr }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

#[derive(Deserialize)]
pub struct Node {
    pub name: String,
    pid: i32,
    pub dir: PathBuf,
    pub address: SocketAddr,
    pub mqtt: SocketAddr,
    pub http: SocketAddr,
    command: Vec<String>,
    #[serde(skip)]
    restarted: Option<Process>,
}

/// A `tidings dev` cluster.
pub struct Cluster {
    pub nodes: Vec<Node>,
    dev: Option<Process>,
    pub home: TempDir,
    /// That of the nodes and the commands, if it is not the machine's.
    pub clock: Option<Clock>,
}

impl Cluster {
    pub fn start(brokers: u8) -> Self {
        let mut cluster =
            Self { nodes: Vec::new(), dev: None, home: TempDir::new().unwrap(), clock: None };
        cluster.open(&["--brokers", &brokers.to_string(), "--any-port"]);
        cluster
    }

    /// `history` is the text of each node's `[history]` table.
    pub fn with_history(brokers: u8, history: &str) -> Self {
        Self::with_config(brokers, &format!("[history]\n{history}"))
    }

    pub fn with_config(brokers: u8, config: &str) -> Self {
        Self::with_clock(brokers, config, None)
    }

    pub fn with_clock(brokers: u8, config: &str, clock: Option<Clock>) -> Self {
        let mut cluster =
            Self { nodes: Vec::new(), dev: None, home: TempDir::new().unwrap(), clock };
        std::fs::write(cluster.file("config.toml"), config).unwrap();
        cluster.open(&[
            "--brokers",
            &brokers.to_string(),
            "--any-port",
            "--config",
            &cluster.file("config.toml"),
        ]);
        cluster
    }

    /// Its nodes take no anonymous client.
    pub fn secured(brokers: u8) -> Self {
        let mut cluster = Self::start(brokers);
        (0..brokers.into()).for_each(|node| cluster.secure(node, &[]));
        cluster.await_health();
        cluster
    }

    /// Restarts one node so, with these flags too.
    pub fn secure(&mut self, node: usize, flags: &[&str]) {
        self.kill(node);
        self.nodes[node].command.retain(|word| word != "--anonymous");
        self.nodes[node].command.extend(flags.iter().map(|&flag| flag.to_owned()));
        self.restart(node);
    }

    /// Runs a command that has no space within an argument, and gives its output.
    #[track_caller]
    pub fn order(&self, line: &str) -> String {
        self.run(&Vec::from_iter(line.split(' '))).succeeded()
    }

    /// A path for the test's own use.
    pub fn file(&self, name: &str) -> String {
        self.home.path().join(name).to_str().unwrap().to_owned()
    }

    /// Publishes each line, and waits until all are stored.
    pub fn publish(&self, topic: &str, lines: &str, flags: &[&str]) {
        self.spawn(&[&["pub", topic, "--lines"], flags].concat())
            .feed(lines.as_bytes())
            .end()
            .succeeded();
    }

    /// What a command prints with `--json`.
    pub fn json(&self, arguments: &[&str]) -> serde_json::Value {
        serde_json::from_str(&self.run(&[arguments, &["--json"]].concat()).succeeded()).unwrap()
    }

    /// The size of the node's segments.
    pub fn stored_bytes(&self, node: usize) -> u64 {
        segments(&self.nodes[node].dir)
            .iter()
            .filter_map(|file| Some(file.metadata().ok()?.len()))
            .sum()
    }

    fn binary(&self, arguments: &[&str]) -> Command {
        let mut command = tidings(self.home.path(), arguments);
        if let Some(clock) = &self.clock {
            clock.give_to(&mut command);
        }
        command
    }

    pub fn open(&mut self, flags: &[&str]) {
        let mut command = self.binary(&["dev", "--dir"]);
        command.arg(self.home.path()).args(flags);
        self.dev = Some(Process::start(command).once_it_says("is ready"));
        let listing = std::fs::read(self.home.path().join("nodes.json")).unwrap();
        self.nodes = serde_json::from_slice(&listing).unwrap();
    }

    pub fn close(&mut self) -> Option<Ended> {
        self.nodes.clear();
        self.dev.take().inspect(|dev| dev.signal(Signal::TERM)).map(Process::end)
    }

    pub fn context(&self) -> Context {
        Context::from_file(self.home.path().join("context.toml")).unwrap()
    }

    pub async fn client(&self) -> Client {
        Client::connect(self.context()).timeout(PATIENCE).await.unwrap()
    }

    /// A client of that node, with a standby.
    pub async fn client_of(&self, node: usize) -> Client {
        let (name, started) = (&self.nodes[node].name, Instant::now());
        let mut client = Client::connect(self.context()).broker(name).await.unwrap();
        while !client.has_standby() || client.broker().as_ref() != Some(name) {
            assert!(started.elapsed() < PATIENCE, "no client of {name} got a standby");
            if client.broker().as_ref() != Some(name) {
                client = Client::connect(self.context()).broker(name).await.unwrap();
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        client
    }

    /// A command that talks to the cluster.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.binary(arguments);
        command.env("TIDINGS_CONTEXT", self.home.path().join("context.toml"));
        command
    }

    pub fn spawn(&self, arguments: &[&str]) -> Process {
        Process::start(self.command(arguments))
    }

    pub fn run(&self, arguments: &[&str]) -> Ended {
        self.spawn(arguments).end()
    }

    /// The payloads that are stored under `pattern`, one to a line.
    pub fn replay(&self, pattern: &str, flags: &[&str]) -> String {
        self.run(&[&["sub", pattern, "--since", "start", "--until", "now"], flags].concat())
            .succeeded()
    }

    pub fn await_health(&self) {
        self.run(&["cluster", "health", "--wait", "60s"]).succeeded();
    }

    pub fn signal(&self, node: usize, signal: Signal) {
        kill_process(Pid::from_raw(self.nodes[node].pid).unwrap(), signal).unwrap();
    }

    /// Returns once the node has let go of its directory.
    pub fn kill(&mut self, node: usize) {
        self.signal(node, Signal::KILL);
        self.nodes[node].restarted = None;
        let lock = std::fs::File::open(self.nodes[node].dir.join("lock")).unwrap();
        wait_for("a killed node to end", || lock.try_lock().is_ok());
        lock.unlock().unwrap();
    }

    /// Runs the node's own command from `nodes.json`.
    pub fn serve(&self, node: usize) -> Process {
        let arguments: Vec<&str> =
            self.nodes[node].command[1..].iter().map(String::as_str).collect();
        Process::start(self.binary(&arguments))
    }

    pub fn kill_all(&mut self) {
        (0..self.nodes.len()).for_each(|node| self.kill(node));
    }

    pub fn restart_all(&mut self) {
        (0..self.nodes.len()).for_each(|node| self.restart(node));
    }

    pub fn restart(&mut self, node: usize) {
        let process = self.serve(node).once_it_says("is listening");
        self.nodes[node].pid = process.child.id() as i32;
        self.nodes[node].restarted = Some(process);
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.close();
    }
}

/// The next event of any kind but a move between brokers. `None` at the subscription's end.
pub async fn next_event(subscription: &mut Subscription) -> Option<Event> {
    loop {
        match tokio::time::timeout(PATIENCE, subscription.next())
            .await
            .expect("nothing came")?
            .unwrap()
        {
            Event::Failover { .. } | Event::Disconnected { .. } => {}
            event => return Some(event),
        }
    }
}

pub async fn next_sample(subscription: &mut Subscription) -> Sample {
    match next_event(subscription).await {
        Some(Event::Sample(sample)) => sample,
        other => panic!("expected a sample, not {other:?}"),
    }
}

/// Publishes each number, and waits until all are stored.
pub async fn store(client: &Client, topic: impl Fn(u32) -> String, numbers: std::ops::Range<u32>) {
    let mut receipts = Vec::new();
    for number in numbers {
        receipts.push(client.publish(topic(number)).json(&number).unwrap().send().await.unwrap());
    }
    for receipt in receipts {
        receipt.await.unwrap();
    }
}

/// The numbers in the payloads, to the subscription's end.
pub async fn numbers(mut subscription: Subscription) -> Vec<u32> {
    let mut numbers = Vec::new();
    while let Some(event) = next_event(&mut subscription).await {
        if let Event::Sample(sample) = event {
            numbers.push(sample.json().unwrap());
        }
    }
    numbers
}
