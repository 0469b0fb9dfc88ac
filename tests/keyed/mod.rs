//! Keyed writes through the command line: ids, conditions, atomic batches, buckets and schedules.
//!
//! Tests move cluster time with [`jump_ahead`] instead of waiting for it.

mod atomic;
mod conditions;
mod explain;
mod flags;
mod ids;
mod kv;
mod schedules;

use std::time::{Duration, SystemTime};

use serde_json::Value;
use tidings_client::{Stamp, Timestamp};

use crate::clock::Clock;
use crate::rig::{Cluster, Process, ProcessOutput, wait_for};

/// Starts a command that is written as in a shell.
fn spawn(cluster: &Cluster, line: &str) -> Process {
    let words = shell_words::split(line).unwrap();
    cluster.spawn(&Vec::from_iter(words.iter().map(String::as_str)))
}

/// Runs a command that is written as in a shell, with `input` as its standard input.
fn feed(cluster: &Cluster, line: &str, input: impl AsRef<[u8]>) -> ProcessOutput {
    spawn(cluster, line).write_stdin(input.as_ref()).wait()
}

/// Runs a command that is written as in a shell.
fn run(cluster: &Cluster, line: &str) -> ProcessOutput {
    feed(cluster, line, "")
}

/// Runs a command with `--json`, which must succeed, and parses each line of its output.
#[track_caller]
fn json_lines(cluster: &Cluster, line: &str) -> Vec<Value> {
    let output = run(cluster, &format!("{line} --json")).succeeded();
    output.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Like [`json_lines`], for a command that prints one line.
#[track_caller]
fn json(cluster: &Cluster, line: &str) -> Value {
    let [value] = json_lines(cluster, line).try_into().unwrap();
    value
}

/// The samples that are stored under `pattern`.
#[track_caller]
fn samples(cluster: &Cluster, pattern: &str) -> Vec<Value> {
    let mut all = json_lines(cluster, &format!("sub '{pattern}' --since start --until now"));
    all.retain(|line| line["event"].is_null());
    all
}

/// Waits for the first sample under `pattern`.
#[track_caller]
fn first_sample(cluster: &Cluster, pattern: &str) -> Value {
    let line = format!("sub '{pattern}' --since start --count 1 --timeout 60s");
    json_lines(cluster, &line).pop().unwrap()
}

#[track_caller]
fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text"))
}

/// The time of a stamp, or a time, in JSON.
#[track_caller]
fn time_of(value: &Value) -> Timestamp {
    text(value).parse().map_or_else(|_| text(value).parse().unwrap(), Stamp::time)
}

/// Adds a user with these flags of `user add`, and returns the flag that runs a command as that user.
fn add_user(cluster: &Cluster, name: &str, flags: &str) -> String {
    let file = cluster.file(&format!("{name}.toml"));
    run(cluster, &format!("user add {name} {flags} --out {file}")).succeeded();
    format!("--context {file}")
}

/// A cluster of one node with this config file, whose time [`jump_ahead`] can move.
fn cluster_with_clock(config: &str) -> Cluster {
    Cluster::with_clock(1, config, Some(Clock::ahead_by(0)))
}

/// Kills every node, and restarts them with their clocks `span` ahead of the machine's.
fn jump_ahead(cluster: &mut Cluster, span: Duration) {
    cluster.kill_all();
    cluster.clock.as_ref().unwrap().set(span.as_secs() as i64);
    cluster.restart_all();
    cluster.await_health();
    let target = Timestamp::from(SystemTime::now()) + span;
    wait_for("cluster time to catch up", || {
        time_of(&json(cluster, "pub tick .")["stamp"]) >= target
    });
}

fn restart_everything(cluster: &mut Cluster) {
    cluster.kill_all();
    cluster.restart_all();
    cluster.await_health();
}
