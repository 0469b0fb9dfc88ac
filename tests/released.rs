//! What released versions wrote, and what programs may rely on. See `released/README.md`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, SystemTime};

use serde_json::Value;
use tempfile::TempDir;

use crate::manual_cluster::free_address;
use crate::rig::{Cluster, Process, ProcessOutput, data_file, tidings_command, wait_for};

fn released_path(file: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "../tests/released/1", file].iter().collect()
}

fn released_text(file: &str) -> String {
    fs::read_to_string(released_path(file)).unwrap()
}

/// A copy of what a released version wrote, and the nodes of today's build that run on it.
struct ReleasedCluster {
    running: Vec<Process>,
    /// The nodes' data directories, and the addresses that the nodes have in place of the recorded ones.
    addresses: BTreeMap<&'static str, SocketAddr>,
    /// The first node's address for MQTT.
    mqtt: SocketAddr,
    home: TempDir,
}

fn command(home: &TempDir, line: &str) -> Command {
    let mut command = tidings_command(home.path(), &Vec::from_iter(line.split(' ')));
    command.current_dir(home);
    command
}

fn run(home: &TempDir, line: &str) -> Process {
    Process::start(command(home, line))
}

impl ReleasedCluster {
    /// Copies the released `files` to a temporary folder. No node runs yet.
    fn copy(files: &[&str], directories: &[&'static str]) -> Self {
        let home = TempDir::new().unwrap();
        let files = files.iter().map(|file| released_path(file));
        assert!(
            Command::new("cp").arg("-R").args(files).arg(home.path()).status().unwrap().success()
        );
        let addresses = directories.iter().map(|&directory| (directory, free_address())).collect();
        Self { running: Vec::new(), addresses, mqtt: free_address(), home }
    }

    /// The single node's records, with `data`, which is its directory or its backup.
    fn copy_of_one_from(data: &str) -> Self {
        Self::copy(&[data, "config.toml", "samples.jsonl", "cursor.txt", "ann.toml"], &["node"])
    }

    fn copy_of_one() -> Self {
        Self::copy_of_one_from("node")
    }

    fn copy_of_three() -> Self {
        Self::copy(&["three/."], &["n1", "n2", "n3"])
    }

    fn path(&self, file: &str) -> PathBuf {
        self.home.path().join(file)
    }

    fn text(&self, file: &str) -> String {
        fs::read_to_string(self.path(file)).unwrap()
    }

    /// The first node's data directory.
    fn first(&self) -> &'static str {
        self.addresses.keys().next().unwrap()
    }

    /// The command that serves `directory` at `address`.
    fn serve(&self, directory: &str, address: SocketAddr) -> Command {
        let line = format!("serve --config config.toml --dir {directory} --listen {address}");
        let mut command = command(&self.home, &line);
        for peer in self.addresses.values().filter(|&&peer| peer != address) {
            command.args(["--peer", &peer.to_string()]);
        }
        if directory == self.first() {
            command.args(["--mqtt", &self.mqtt.to_string()]);
        }
        // A node that has joined may keep its token.
        if directory == "n2" {
            command.args(["--join-file", "n2-token.txt"]);
        }
        command
    }

    /// The command of each node.
    fn commands(&self) -> Vec<Command> {
        self.addresses.iter().map(|(directory, &address)| self.serve(directory, address)).collect()
    }

    /// Kills the nodes that run, checks each directory, starts all nodes, and waits until the cluster is healthy.
    fn start(mut self) -> Self {
        self.running.clear();
        for directory in self.addresses.keys() {
            run(&self.home, &format!("check {directory}")).wait().succeeded();
        }
        self.running = self.commands().into_iter().map(Process::start).collect();
        for node in &mut self.running {
            node.next_stderr_line_with("is listening");
        }
        self.run("cluster health --wait 60s").succeeded();
        self
    }

    fn run(&self, line: &str) -> ProcessOutput {
        self.spawn(line).wait()
    }

    fn spawn(&self, line: &str) -> Process {
        let mut command = command(&self.home, line);
        command.env("TIDINGS_CONTEXT", format!("{}/context.toml", self.first()));
        Process::start(command)
    }

    fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.run(line).succeeded()).unwrap()
    }

    /// Reads a retained value with the released context `name`, which is first given the nodes' present addresses.
    fn read_as(&self, name: &str) -> ProcessOutput {
        let file = format!("{name}.toml");
        let mut context: toml::Table = self.text(&file).parse().unwrap();
        context["addresses"] =
            Vec::from_iter(self.addresses.values().map(ToString::to_string)).into();
        fs::write(self.path(&file), context.to_string()).unwrap();
        self.run(&format!("--context {file} sub status/door --retained --count 1"))
    }

    fn assert_ann_has_her_context_and_mqtt_session(&self) {
        assert_eq!(self.read_as("ann").succeeded(), "shut\n");
        let queued = crate::mqtt::next_in_session(self.mqtt, "device", ("ann", "a test's secret"));
        assert_eq!(queued, "queued");
    }

    fn read(&self, selection: &str) -> String {
        self.run(&format!("sub {selection} --until now --allow-gaps")).succeeded()
    }

    fn assert_has_recorded_samples(&self) {
        let samples = |lines: &str| {
            let objects = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
            let fields = [
                "topic",
                "stamp",
                "publisher",
                "sequence",
                "reliability",
                "order",
                "priority",
                "attributes",
                "payload",
                "retained",
            ];
            let samples = objects.filter(|object| object.get("event").is_none());
            let mut samples =
                Vec::from_iter(samples.map(|sample| fields.map(|key| sample[key].to_string())));
            samples.sort();
            samples
        };
        assert_eq!(
            samples(&self.read("# $dead/# --since start --json")),
            samples(&self.text("samples.jsonl"))
        );
    }

    /// Asserts that the cluster has everything that `record.sh` stored. This moves cursors and stores more.
    fn assert_is_whole(&self) {
        self.assert_has_recorded_samples();
        let read = |selection: &str| self.read(selection);
        let feed = fs::read_to_string(data_file("quakes.jsonl")).unwrap();
        let rest = String::from_iter(feed.split_inclusive('\n').take(40).skip(25));
        assert_eq!(read(&format!("quakes/# --after {}", self.text("cursor.txt").trim())), rest);
        // A restored backup gives a gap for the time since it was taken.
        assert_eq!(
            self.run("sub quakes/# --durable pager --count 15 --allow-gaps").succeeded(),
            rest
        );
        assert_eq!(read("status/+ --retained -v"), "status/door shut\n");
        assert_eq!(read("--channel strong --param least=4 --since start").lines().count(), 4);

        // Format 1 has no digests of the samples before its last checkpoint, so other content cannot pass for a repeat.
        let other = self.spawn("pub quakes/ak --lines --publisher importer --sequence 1");
        other.write_stdin(b"other\n").wait().exited_with(5, "could not be compared");

        self.run("pub words three").succeeded();
        let _stage = self.spawn("run pairs --in words --out pairs --window 2 -- cat");
        let pairs = self.run("sub pairs --since start --count 3").succeeded();
        assert_eq!(pairs.lines().last(), Some(r#"["two","three"]"#));
    }

    /// Asserts that the three nodes have the recorded settings and users, and take just the valid credentials.
    fn assert_has_settings_of_three(&self) {
        for (line, old) in
            self.text("settings.txt").lines().map(|line| line.split_once('\t').unwrap())
        {
            let mut new = self.json(line).as_array().unwrap().clone();
            new.retain(|item| {
                !item["name"].as_str().is_some_and(|name| name.starts_with("administrator:"))
            });
            let old: Vec<Value> = serde_json::from_str(old).unwrap();
            assert_eq!(new.len(), old.len(), "{line} gave {new:?}");
            for (new, old) in new.iter().zip(&old) {
                for (key, value) in old.as_object().unwrap() {
                    assert_eq!(&new[key], value, "{line} gave {new}");
                }
            }
        }
        for name in SIGNED_CONTEXTS {
            assert_eq!(self.read_as(name).succeeded(), "shut\n", "{name}");
        }
        for name in ["revoked1", "revoked2"] {
            self.read_as(name).exited_with(4, "revoked");
        }
    }

    /// Asserts that the members are the recorded ones, and that each has a key in the coordinator's log.
    fn assert_has_keys(&self) {
        wait_for("the nodes' keys", || has_all_keys(&self.json("cluster status --json")));
        let status = self.json("cluster status --json");
        assert_eq!(status["feature_level"], 2);
        assert_eq!(status["nodes"].as_array().unwrap().len(), self.addresses.len());
    }

    /// Asserts that the migration has ended, and that nothing recorded is lost.
    fn assert_is_migrated(&self) {
        self.assert_has_keys();
        self.assert_is_whole();
        self.assert_ann_has_her_context_and_mqtt_session();
        if self.addresses.len() == 3 {
            self.assert_has_settings_of_three();
        }
    }

    /// Asserts that a new node can join as `name`, and serves what the released version stored.
    fn assert_admits(&mut self, name: &str) {
        let token = self.run("cluster invite").succeeded();
        let line =
            format!("serve --dir {name} --listen {} --join {}", free_address(), token.trim());
        self.running.push(run(&self.home, &line).wait_for_stderr(&format!("{name} is listening")));
        self.run("cluster health --wait 60s").succeeded();
        let read = self.run(&format!("sub status/door --retained --count 1 --broker {name}"));
        assert!(read.stderr.contains(&format!("on {name}")), "{read:?}");
        assert_eq!(read.succeeded(), "shut\n");
    }
}

/// The valid contexts of the three nodes whose certificate or token was signed by the old root key. The users with 1
/// in their names are in the coordinator's checkpoint.
const SIGNED_CONTEXTS: [&str; 5] =
    ["administrator", "certified1", "certified2", "tokened1", "tokened2"];

fn has_all_keys(status: &Value) -> bool {
    status["nodes"].as_array().unwrap().iter().all(|node| !node["key"].is_null())
}

#[test]
fn a_released_data_directory_opens_whole_and_can_be_joined() {
    let mut cluster = ReleasedCluster::copy_of_one().start();
    cluster.assert_is_migrated();
    cluster.assert_admits("n2");
}

#[test]
fn a_released_backup_restores_whole() {
    let cluster = ReleasedCluster::copy_of_one_from("backup.tidings");
    run(&cluster.home, "restore backup.tidings --dir node --passwords keep").wait().succeeded();
    cluster.start().assert_is_whole();
}

#[test]
fn three_released_nodes_open_whole_and_can_be_joined() {
    let mut cluster = ReleasedCluster::copy_of_three().start();
    cluster.assert_is_migrated();
    cluster.assert_admits("n5");
}

#[test]
fn a_released_join_token_admits_nobody_and_a_removed_member_stays_out() {
    let cluster = ReleasedCluster::copy_of_three().start();
    for token in ["n2-token.txt", "unused-token.txt", "unused-token2.txt"] {
        let line = format!("serve --dir new --listen 127.0.0.1:0 --join-file {token}");
        run(&cluster.home, &line).wait().exited_with(2, "tidings cluster invite");
    }
    // The two unused invitations are listed until they expire, which is 30 days after the recording.
    let has_expired = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() > 1_801_354_069;
    let invitations = cluster.json("cluster invites --json");
    assert_eq!(invitations.as_array().unwrap().len(), if has_expired { 0 } else { 2 });

    // n4 was down when it was removed, so its directory does not know.
    Process::start(cluster.serve("n4", free_address())).wait_for_stderr("removed").wait();
    assert_eq!(cluster.json("cluster status --json")["nodes"].as_array().unwrap().len(), 3);
}

#[test]
fn what_the_released_root_key_signed_works_until_a_rotation_is_finished() {
    let cluster = ReleasedCluster::copy_of_three();
    let identity: toml::Table = cluster.text("n1/node.toml").parse().unwrap();
    let old_key = identity["authority"]["key"].as_str().unwrap().lines().nth(2).unwrap();
    let cluster = cluster.start();
    cluster.run("cluster rotate-authority --root-key root-key.pem").succeeded();
    // Once a context trusts the new root, only its credential can be the reason for a refusal.
    for name in SIGNED_CONTEXTS.iter().chain(&["ann"]) {
        assert_eq!(cluster.read_as(name).succeeded(), "shut\n", "{name}");
        cluster.run(&format!("context update {name}.toml")).succeeded();
    }
    cluster.run("user certificate certified1 --out reissued.toml").succeeded();
    cluster.run("cluster rotate-authority --finish --force").succeeded();
    for directory in cluster.addresses.keys() {
        wait_for("a node to drop the old root key", || {
            !cluster.text(&format!("{directory}/node.toml")).contains(old_key)
        });
    }
    let assert_is_rotated = |cluster: &ReleasedCluster| {
        for name in SIGNED_CONTEXTS {
            let refused = cluster.read_as(name);
            assert_eq!(refused.status, 4, "{name}: {refused:?}");
        }
        for name in ["reissued", "ann"] {
            assert_eq!(cluster.read_as(name).succeeded(), "shut\n", "{name}");
        }
    };
    assert_is_rotated(&cluster);
    let mut cluster = cluster.start();
    assert_is_rotated(&cluster);
    cluster.assert_is_whole();
    cluster.assert_admits("n5");
}

/// The last step of the migration that a data directory shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    NotBegun,
    /// The new `node.toml` is in a temporary file.
    IdentityWritten,
    IdentityRenamed,
    ContextWritten,
    /// The coordinator's log has grown, as it must for the node's key to be committed.
    LogWritten,
}

impl Step {
    /// Compares a node's directory with the same one in `original`, which has never run.
    fn of(directory: &str, cluster: &ReleasedCluster, original: &ReleasedCluster) -> Self {
        let has_changed = |file: &str| {
            let read = |from: &ReleasedCluster| fs::read(from.path(directory).join(file)).ok();
            read(cluster) != read(original)
        };
        let mut names =
            cluster.path(directory).read_dir().unwrap().map(|file| file.unwrap().file_name());
        if !has_changed("node.toml") {
            let has_temporary = names.any(|name| name.to_string_lossy().starts_with(".tmp"));
            if has_temporary { Self::IdentityWritten } else { Self::NotBegun }
        } else if !has_changed("context.toml") {
            Self::IdentityRenamed
        } else if !has_changed("coordinator/00000000000000000001.log") {
            Self::ContextWritten
        } else {
            Self::LogWritten
        }
    }
}

/// Waits until a node has been killed, and returns its directory. Returns `None` if all keys are committed first.
fn wait_for_death(cluster: &mut ReleasedCluster) -> Option<&'static str> {
    const POLL: &str = "cluster status --json";
    let mut poll = cluster.spawn(POLL);
    let mut killed = None;
    wait_for("a kill, or the end of the migration", || {
        for (node, &directory) in cluster.running.iter_mut().zip(cluster.addresses.keys()) {
            if let Some(status) = node.child.try_wait().unwrap() {
                assert_eq!(status.code(), None, "{}", node.next_stderr_line_with("error"));
                killed = Some(directory);
                return true;
            }
        }
        if poll.child.try_wait().unwrap().is_none() {
            return false;
        }
        let ended = std::mem::replace(&mut poll, cluster.spawn(POLL));
        serde_json::from_str(&ended.wait().stdout).is_ok_and(|status| has_all_keys(&status))
    });
    killed
}

/// Kills a fresh `copy` at its first sync, then another at its second, and so on until one has migrated. Each must
/// then start, and be whole.
fn kill_migration_at_each_step(copy: fn() -> ReleasedCluster) {
    let original = copy();
    let library = original.path("kill_at_sync.so");
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-o"]).arg(&library);
    assert!(compiler.arg(released_path("../kill_at_sync.c")).status().unwrap().success());
    let mut steps = BTreeSet::new();
    for sync in 1.. {
        let mut cluster = copy();
        for mut command in cluster.commands() {
            command.env("LD_PRELOAD", &library).env("KILL_AT_SYNC", sync.to_string());
            cluster.running.push(Process::start(command));
        }
        let Some(killed) = wait_for_death(&mut cluster) else { break };
        let step = Step::of(killed, &cluster, &original);
        println!("{killed} was killed at sync {sync}, after {step:?}");
        let cluster = cluster.start();
        // The whole check takes seconds, so it is made once for each step.
        if steps.insert(step) {
            cluster.assert_is_migrated();
        } else {
            cluster.assert_has_keys();
            cluster.assert_has_recorded_samples();
            assert_eq!(cluster.read_as("ann").succeeded(), "shut\n");
        }
    }
    for step in
        [Step::IdentityWritten, Step::IdentityRenamed, Step::ContextWritten, Step::LogWritten]
    {
        assert!(steps.contains(&step), "no node was killed after {step:?}");
    }
}

#[test]
fn the_migration_of_one_node_survives_a_kill_at_each_step() {
    kill_migration_at_each_step(ReleasedCluster::copy_of_one);
}

#[test]
fn the_migration_of_three_nodes_survives_a_kill_at_each_step() {
    kill_migration_at_each_step(ReleasedCluster::copy_of_three);
}

#[test]
fn a_migration_survives_being_killed_again_and_again() {
    for cluster in [ReleasedCluster::copy_of_one(), ReleasedCluster::copy_of_three()] {
        // The delays grow from 1 ms to about a second, so each attempt gets a little further than the last.
        for attempt in 0..38 {
            let nodes = Vec::from_iter(cluster.commands().into_iter().map(Process::start));
            std::thread::sleep(Duration::from_millis(1).mul_f64(1.2f64.powi(attempt)));
            for mut node in nodes {
                node.child.kill().unwrap();
                node.wait().exited_with(-1, "");
            }
        }
        cluster.start().assert_is_migrated();
    }
}

/// Whether `new` has each field of `old`, with a value of the same type. A null on either side matches any value.
fn has_fields_of(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => {
            old.iter().all(|(key, old)| new.get(key).is_some_and(|new| has_fields_of(new, old)))
        }
        (Value::Array(new), Value::Array(old)) => {
            old.iter().all(|old| new.iter().any(|new| has_fields_of(new, old)))
        }
        _ => {
            new.is_null()
                || old.is_null()
                || std::mem::discriminant(new) == std::mem::discriminant(old)
        }
    }
}

#[test]
fn reports_keep_their_released_fields() {
    let node = ReleasedCluster::copy_of_one().start();
    let _listener = node.spawn("sub status/#").wait_for_stderr("subscribed");
    // The recorded reports count a gap, and a gap is counted only once a reader meets it.
    node.run("sub # --since start --until now").succeeded();
    for (line, old) in
        released_text("reports.txt").lines().map(|line| line.split_once('\t').unwrap())
    {
        let new = node.run(line).succeeded();
        let [new, old] = [&new, old].map(|report| serde_json::from_str::<Value>(report).unwrap());
        assert_ne!(old, Value::Array(Vec::new()), "the record of {line} shows no field");
        assert!(has_fields_of(&new, &old), "{line} gave\n{new}\nin place of\n{old}");
    }
}

#[test]
fn reports_of_three_nodes_keep_their_released_fields() {
    let mut cluster = Cluster::start(3);
    for (line, old) in
        released_text("reports-of-three.txt").lines().map(|line| line.split_once('\t').unwrap())
    {
        let old: Value = serde_json::from_str(old).unwrap();
        wait_for(line, || {
            let new = cluster.run(&Vec::from_iter(line.split(' '))).stdout;
            serde_json::from_str(&new).is_ok_and(|new| has_fields_of(&new, &old))
        });
        if line.contains("status") {
            cluster.kill(2);
        }
    }
}

#[test]
fn commands_keep_their_released_flags() {
    let home = TempDir::new().unwrap();
    for (command, flags) in
        released_text("flags.txt").lines().map(|line| line.split_once('\t').unwrap())
    {
        let help = run(&home, &format!("{command} -h")).wait().succeeded();
        for flag in flags.split_whitespace() {
            assert!(
                help.split([' ', ',', '\n']).any(|word| word == flag),
                "{command} has lost {flag}"
            );
        }
    }
}

#[test]
fn metrics_keep_their_released_names_and_types() {
    let cluster = Cluster::start(3);
    let scrape = || {
        std::io::read_to_string(
            crate::http::send_request(cluster.nodes[0].http, "GET /metrics", &[], "").2,
        )
        .unwrap()
    };
    for line in released_text("metrics.txt").lines() {
        wait_for(line, || scrape().lines().any(|new| new == line));
    }
}
