//! `serve`, `dev` and `cluster`, and the files that they keep.

use std::collections::BTreeSet;
use std::fs;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::net::{self as unix, UnixDatagram};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::rig::{Cluster, Process, TIMEOUT, tidings_command};

#[test]
fn serve_alone_is_a_working_system_that_obeys_its_config() {
    let home = TempDir::new().unwrap();
    let start = |arguments: &[&str]| Process::start(tidings_command(home.path(), arguments));
    let file = home.path().join("node.toml");
    let config = file.to_str().unwrap();
    fs::write(&file, "listen = '127.0.0.1:0'\r\n\r\n[limits]\r\npayload-bytes = 4").unwrap();
    let server = start(&["serve", "--config", config]).wait_for_stderr("it is the default context");
    start(&["pub", "a", "four"]).wait().succeeded();
    start(&["pub", "a", "five!"]).wait().exited_with(4, "limit of 4");
    assert!(start(&["cluster", "health"]).wait().succeeded().contains("cannot survive"));
    server.signal(Signal::TERM);
    server.wait().succeeded();

    start(&["serve", "--config", config, "--lanes", "2"]).wait().exited_with(2, "6 lanes");
    let _server = start(&["serve", "--config", config]).wait_for_stderr("is listening");
    assert_eq!(start(&["sub", "a", "--since", "1h", "--count", "1"]).wait().succeeded(), "four\n");
    fs::write(&file, "\nlisten-on = 1").unwrap();
    start(&["serve", "--config", config])
        .wait()
        .exited_with(2, "line 2: unknown field `listen-on`");
}

#[test]
fn a_second_process_on_a_data_directory_is_refused() {
    let cluster = Cluster::start(1);
    cluster.serve(0).wait().exited_with(1, "another process is using it");
    cluster
        .run(&["dev", "--dir", cluster.home.path().to_str().unwrap()])
        .exited_with(1, "another process");
    cluster.await_health();
}

#[test]
fn dev_reopens_the_same_cluster_on_the_same_ports() {
    let mut cluster = Cluster::start(3);
    let addresses =
        |cluster: &Cluster| Vec::from_iter(cluster.nodes.iter().map(|node| node.address));
    let before = addresses(&cluster);
    cluster.run(&["pub", "a", "kept"]).succeeded();
    cluster.stop_dev().unwrap().succeeded();
    cluster.start_dev(&[]);
    assert_eq!((addresses(&cluster), cluster.replay("a", &[])), (before, "kept\n".into()));
}

#[test]
fn status_shows_a_dead_node_and_that_no_more_may_fail() {
    let mut cluster = Cluster::start(3);
    let status = |cluster: &Cluster| {
        serde_json::from_str::<Value>(&cluster.run(&["cluster", "status", "--json"]).succeeded())
            .unwrap()
    };
    assert_eq!(status(&cluster)["lanes"].as_array().unwrap().len(), 6);
    cluster.kill(0);
    let status = status(&cluster);
    assert_eq!(
        [&status["nodes"][0]["up"], &status["failures_tolerated"]],
        [&json!(false), &json!(0)]
    );
}

#[test]
fn a_file_of_an_unknown_version_is_refused_untouched() {
    let mut cluster = Cluster::start(1);
    cluster.kill(0);
    let lane = cluster.nodes[0].dir.join("lane-0");
    let files: Vec<_> = lane.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    let files: Vec<_> = files.into_iter().filter(|file| !file.ends_with("promise")).collect();
    assert!(files.len() >= 3, "{files:?}");
    for file in files {
        let original = fs::read(&file).unwrap();
        let mut newer = original.clone();
        // Six bytes of magic, then the version. A segment's header has a checksum of its own.
        let end = if file.extension().is_some() { 11 } else { newer.len() };
        newer[6] = 9;
        let checksum = crc32fast::hash(&newer[..end - 4]);
        newer[end - 4..end].copy_from_slice(&checksum.to_le_bytes());
        fs::write(&file, &newer).unwrap();
        cluster.serve(0).wait().exited_with(1, "format version 9");
        assert_eq!(fs::read(&file).unwrap(), newer);
        fs::write(&file, original).unwrap();
    }
    let identity = cluster.nodes[0].dir.join("node.toml");
    let mut newer: toml::Table = fs::read_to_string(&identity).unwrap().parse().unwrap();
    newer["format"] = 9.into();
    fs::write(&identity, newer.to_string()).unwrap();
    cluster.serve(0).wait().exited_with(1, "format 9");
}

#[test]
fn the_context_flag_overrides_the_variable_which_overrides_the_context_that_dev_saved() {
    let home = TempDir::new().unwrap();
    let dev =
        Process::start(tidings_command(home.path(), &["dev", "--brokers", "1", "--any-port"]));
    let dev = dev.wait_for_stderr("is ready");
    let publish = |variable: &str, flags: &[&str]| {
        let mut command = tidings_command(home.path(), &[&["pub", "t", "x"], flags].concat());
        command.env("TIDINGS_CONTEXT", variable);
        Process::start(command).wait()
    };
    publish("", &[]).succeeded();
    publish("variable.toml", &[]).exited_with(2, "variable.toml");
    publish("variable.toml", &["--context", "flag.toml"]).exited_with(2, "flag.toml");
    dev.signal(Signal::INT);
    dev.wait().succeeded();
    publish("", &["--timeout", "300ms"]).exited_with(3, "cannot reach");
}

#[test]
fn every_flag_of_serve_is_a_key_of_its_config() {
    let home = TempDir::new().unwrap();
    let run = |arguments: &[&str]| Process::start(tidings_command(home.path(), arguments)).wait();
    let help = run(&["serve", "-h"]).succeeded();
    let file = home.path().join("node.toml");
    let flags = help.lines().filter_map(|line| line.strip_prefix("      --")?.split(' ').next());
    let keys = Vec::from_iter(flags.filter(|flag| !["config", "context"].contains(flag)));
    assert!(keys.len() > 20, "{help}");
    for key in keys {
        fs::write(&file, format!("{key} = 0.5")).unwrap();
        let output = run(&["serve", "--config", file.to_str().unwrap()]);
        assert!(!output.stderr.contains("unknown field"), "{output:?}");
        output.exited_with(2, "line 1");
    }
}

#[test]
fn a_key_that_is_deleted_from_the_config_file_is_no_longer_in_force() {
    let home = TempDir::new().unwrap();
    let file = home.path().join("node.toml");
    let listeners = |config: &str| {
        fs::write(&file, format!("listen = '127.0.0.1:0'\n{config}")).unwrap();
        let serve = tidings_command(home.path(), &["serve", "--config", file.to_str().unwrap()]);
        Process::start(serve).next_stderr_line_with("is listening")
    };
    assert!(listeners("mqtt = '127.0.0.1:0'").contains("mqtt on"));
    assert!(!listeners("").contains("mqtt on"));
}

#[test]
fn readiness_reaches_an_abstract_notify_socket() {
    let home = TempDir::new().unwrap();
    let name = format!("tidings-{}", tidings_auth::random());
    let socket =
        UnixDatagram::bind_addr(&unix::SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    let mut serve = tidings_command(home.path(), &["serve", "--listen", "127.0.0.1:0"]);
    serve.env("NOTIFY_SOCKET", format!("@{name}"));
    let _node = Process::start(serve);
    let mut said = [0; 8];
    socket.recv(&mut said).unwrap();
    assert_eq!(&said, b"READY=1\n");
}

#[test]
fn a_node_starts_within_a_folder_that_it_may_enter_but_not_list() {
    const NOBODY: u32 = 65_534;
    let home = TempDir::new().unwrap();
    let dir = home.path().join("node");
    let is_root = rustix::process::geteuid().is_root();
    let own = tidings_command(home.path(), &[]).get_program().to_owned();
    // Another user may have no way into the build's folder.
    fs::copy(own, home.path().join("tidings")).and_then(|_| fs::create_dir(&dir)).unwrap();
    let mut serve = Command::new(home.path().join("tidings"));
    serve
        .args(["serve", "--listen", "127.0.0.1:0", "--dir"])
        .arg(&dir)
        .env_clear()
        .env("HOME", &dir);
    if is_root {
        chown(&dir, Some(NOBODY), Some(NOBODY)).unwrap();
        serve.uid(NOBODY).gid(NOBODY);
    }
    let set_mode =
        |mode| fs::set_permissions(home.path(), fs::Permissions::from_mode(mode)).unwrap();
    set_mode(0o311);
    Process::start(serve).wait_for_stderr("is listening");
    set_mode(0o700);
}

#[test]
fn the_reserve_file_cannot_be_compressed_away() {
    let cluster = Cluster::start(1);
    let reserve = fs::read(cluster.nodes[0].dir.join("coordinator/reserve")).unwrap();
    let blocks = BTreeSet::from_iter(reserve.chunks(4096));
    assert!(reserve.len() >= 1 << 20 && blocks.len() == reserve.len().div_ceil(4096));
    assert!(blocks.iter().all(|block| BTreeSet::from_iter(*block).len() > 200));
}
