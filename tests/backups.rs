//! Backups, and recovery from a survivor.

use std::fs;

use serde_json::Value;
use tidings_client::{Client, Context};

use crate::access::{PASSWORD, add_user};
use crate::clock::Clock;
use crate::retention::await_maintenance;
use crate::rig::{
    Cluster, FAST_MAINTENANCE, Process, ProcessOutput, numbered_lines, tidings_command,
};

/// A single node that serves a directory made by `tidings restore` or `tidings recover`.
pub struct RebuiltNode<'a> {
    cluster: &'a Cluster,
    context: String,
    _server: Process,
}

impl<'a> RebuiltNode<'a> {
    pub fn serve(cluster: &'a Cluster, dir: &str, flags: &[&str]) -> Self {
        let server = Process::start(tidings_command(
            cluster.home.path(),
            &[&["serve", "--dir", dir], flags].concat(),
        ));
        Self {
            cluster,
            context: format!("{dir}/context.toml"),
            _server: server.wait_for_stderr("is listening"),
        }
    }

    pub fn run(&self, arguments: &[&str]) -> ProcessOutput {
        self.cluster.run(&[arguments, &["--context", &self.context]].concat())
    }
}

/// The stamp and payload of each sample in the output of `tidings sub --json`.
fn stamps_and_payloads(json: &str) -> Vec<(String, String)> {
    let objects = json.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    objects
        .filter_map(|object| {
            Some((object["stamp"].as_str()?.to_owned(), object["payload"].as_str()?.to_owned()))
        })
        .collect()
}

#[test]
fn a_backup_taken_under_load_restores_with_its_samples_stamps_cursors_and_settings() {
    let cluster = Cluster::start(3);
    let file = cluster.file("backup");
    let dir = cluster.file("restored");
    let cursor = cluster.file("cursor");
    for setting in [
        "history set a --all",
        "channel create c a",
        "qos set alarm --priority 9",
        "pub value 42 --retain",
    ] {
        cluster.run(&Vec::from_iter(setting.split(' '))).succeeded();
    }
    cluster.publish("a", &numbered_lines(0..50_000), &["--broker", "n1"]);
    let position_flags = [["--durable", "d"], ["--group", "g"], ["--cursor", &cursor]];
    for flags in &position_flags {
        cluster
            .run(&[&["sub", "a", "--since", "start", "--count", "10"], &flags[..]].concat())
            .succeeded();
    }
    let watcher = cluster.spawn(&["sub", "load", "--count", "100"]).wait_for_stderr("subscribed");
    let load = cluster
        .spawn(&["pub", "load", "--lines", "--rate", "1000", "--broker", "n2"])
        .write_stdin(numbered_lines(0..10_000).as_bytes());
    watcher.wait().succeeded();
    cluster.run(&["backup", &file]).succeeded();
    drop(load);

    assert!(
        cluster
            .run(&["restore", &file, "--dir", &dir])
            .succeeded()
            .contains("2 durable subscriptions and groups, 1 policies, 1 channels, 1 QoS rules")
    );
    let mode =
        std::os::unix::fs::MetadataExt::mode(&std::fs::metadata(format!("{dir}/lane-0")).unwrap());
    assert_eq!(mode & 0o777, 0o700, "other users must not read a restored log");
    cluster.run(&["restore", &file, "--dir", &dir]).exited_with(1, "holds a node already");
    let restored = RebuiltNode::serve(&cluster, &dir, &["--listen", "127.0.0.1:0"]);
    let replay = ["sub", "#", "--since", "start", "--until", "now", "--order", "total", "--json"];
    let old = stamps_and_payloads(&cluster.run(&replay).succeeded());
    let new = stamps_and_payloads(&restored.run(&replay).succeeded());
    assert!(new.len() >= 50_101 && old.starts_with(&new), "{} of {}", new.len(), old.len());
    for flags in position_flags {
        let resumed = restored.run(&[&["sub", "a", "--count", "2"], &flags[..]].concat());
        assert!(
            resumed.stdout == numbered_lines(10..12)
                && resumed.stderr.contains("rebuilt from a backup"),
            "{resumed:?}"
        );
    }
    for listing in ["history", "channel", "qos"] {
        assert_eq!(
            restored.run(&[listing, "list"]).succeeded(),
            cluster.run(&[listing, "list"]).succeeded()
        );
    }
    restored.run(&["pub", "a", "new"]).succeeded();
    assert_eq!(
        restored.run(&["sub", "a", "value", "--last", "1", "--until", "now"]).succeeded(),
        "42\nnew\n"
    );
}

#[test]
fn a_backup_that_is_damaged_cut_short_or_no_backup_restores_nothing() {
    let cluster = Cluster::start(1);
    let file = cluster.file("backup");
    let dir = cluster.file("restored");
    cluster.publish("a", &numbered_lines(0..1000), &[]);
    cluster.run(&["backup", &file]).succeeded();
    let whole = fs::read(&file).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    for (bytes, cause) in [
        (&flipped[..], "damaged"),
        (&whole[..whole.len() - 1], "cut short"),
        (b"hello, world", "not a Tidings backup"),
    ] {
        fs::write(&file, bytes).unwrap();
        cluster.run(&["restore", &file, "--dir", &dir]).exited_with(1, cause);
        assert_eq!(
            Vec::from_iter(fs::read_dir(&dir).unwrap().map(|entry| entry.unwrap().file_name())),
            ["lock"]
        );
    }
}

#[test]
fn a_backup_or_a_context_overwrites_only_a_file_of_its_own_kind() {
    let cluster = Cluster::start(1);
    let [notes, backup, ann] = ["notes", "backup", "ann"].map(|name| cluster.file(name));
    fs::write(&notes, "precious").unwrap();
    cluster.run(&["backup", &notes]).exited_with(2, "not a backup");
    cluster.run(&["user", "add", "ann", "--out", &notes]).exited_with(2, "not a context");
    assert_eq!(fs::read_to_string(&notes).unwrap(), "precious");
    cluster.run(&["user", "add", "ann", "--out", &ann]).succeeded();
    cluster.run(&["user", "add", "bob", "--out", &ann]).exited_with(2, "another user's context");
    assert!(!cluster.run_line("user list").contains("bob"));
    cluster.run(&["user", "certificate", "ann", "--out", &ann]).succeeded();
    cluster.run(&["backup", &backup]).succeeded();
    cluster.run(&["backup", &backup]).succeeded();
}

#[test]
fn recover_says_what_survived_shuts_the_old_nodes_out_and_tells_older_cursors_of_the_gap() {
    let mut cluster = Cluster::start(3);
    let dir = cluster.nodes[2].dir.to_str().unwrap().to_owned();
    let cursor = cluster.file("cursor");
    cluster.publish("a", &numbered_lines(0..100), &[]);
    cluster.await_health();
    cluster.run(&["recover", &dir, "--accept-loss"]).exited_with(1, "another process");
    cluster.kill(2);
    cluster.publish("a", &numbered_lines(100..200), &[]);
    cluster
        .run(&["sub", "a", "--since", "start", "--until", "now", "--cursor", &cursor])
        .succeeded();
    cluster.run(&["recover", &dir]).exited_with(2, "--accept-loss");
    assert_eq!(cluster.json(&["recover", &dir, "--accept-loss"])["samples"], 100);

    let survivor = RebuiltNode::serve(&cluster, &dir, &[]);
    survivor.run(&["pub", "a", "new"]).succeeded();
    let resumed = survivor.run(&["sub", "a", "--until", "now", "--cursor", &cursor]);
    assert!(
        resumed.stdout == "new\n" && resumed.stderr.contains("rebuilt from a backup or a survivor"),
        "{resumed:?}"
    );
    assert_eq!(
        survivor.run(&["sub", "a", "--since", "start", "--until", "now"]).succeeded(),
        numbered_lines(0..100) + "new\n"
    );
    assert_eq!(cluster.json(&["cluster", "status"])["nodes"][2]["up"], false);
}

#[test]
fn a_backup_that_is_three_days_old_is_not_trimmed_once_it_is_served() {
    let cluster = Cluster::with_clock(1, "", Some(Clock::ahead_by(-3 * 86_400)));
    let [file, dir, config] = ["backup", "restored", "brisk.toml"].map(|name| cluster.file(name));
    cluster.publish("a", &numbered_lines(0..1500), &[]);
    cluster.run_line(&format!("backup {file}"));
    cluster.run_line(&format!("restore {file} --dir {dir}"));
    fs::write(&config, format!("[history]\n{FAST_MAINTENANCE}")).unwrap();
    let _restored =
        RebuiltNode::serve(&cluster, &dir, &["--listen", "127.0.0.1:0", "--config", &config]);
    let run_line = |line: &str| {
        let mut command = tidings_command(cluster.home.path(), &Vec::from_iter(line.split(' ')));
        command.env("TIDINGS_CONTEXT", format!("{dir}/context.toml"));
        Process::start(command).wait().succeeded()
    };
    await_maintenance(run_line);
    assert_eq!(run_line("sub a --since start --until now"), numbered_lines(0..1500));
}

#[test]
fn a_backup_holds_nothing_that_was_purged() {
    let cluster = Cluster::start(1);
    let file = cluster.file("backup");
    cluster.run_line("pub secret hunter2");
    cluster.run_line("pub open harmless");
    cluster.run_line("history purge secret --yes");
    cluster.run_line(&format!("backup {file}"));
    let bytes = String::from_utf8_lossy(&fs::read(&file).unwrap()).into_owned();
    assert!(bytes.contains("harmless") && !bytes.contains("hunter2"));
}

#[test]
fn a_restore_must_be_told_whether_the_backups_passwords_still_count() {
    let cluster = Cluster::start(1);
    let file = cluster.file("backup");
    add_user(&cluster, "ann --publish t");
    cluster.run_line(&format!("backup {file}"));
    cluster
        .run(&["restore", &file, "--dir", &cluster.file("unsaid")])
        .exited_with(2, "--passwords");
    for (choice, works) in [("keep", true), ("void", false)] {
        let dir = cluster.file(choice);
        cluster.run_line(&format!("restore {file} --dir {dir} --passwords {choice}"));
        let restored = RebuiltNode::serve(&cluster, &dir, &["--listen", "127.0.0.1:0"]);
        assert!(restored.run(&["user", "list"]).succeeded().contains("ann"));
        let context = Context::from_file(&restored.context).unwrap().password("ann", PASSWORD);
        let runtime = tokio::runtime::Runtime::new().unwrap();
        assert_eq!(runtime.block_on(async { Client::connect(context).await.is_ok() }), works);
    }
}
