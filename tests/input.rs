//! Files as people save them.

use std::fs;

use tempfile::TempDir;

use crate::rig::{Cluster, Process, tidings};

/// As Notepad leaves it, with blank lines and a comment in other scripts.
fn as_saved(text: &str) -> String {
    format!("\u{feff}# Zürich, 東京\n\n{}", text.trim_end()).replace('\n', "\r\n")
}

fn as_utf16(text: &str) -> Vec<u8> {
    as_saved(text).encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[test]
fn a_config_and_a_context_work_however_they_were_saved() {
    let cluster = Cluster::start(1);
    let context = fs::read_to_string(cluster.file("context.toml")).unwrap();
    let file = cluster.file("büro.toml");
    fs::write(&file, as_saved(&context)).unwrap();
    cluster.run(&["pub", "grüße/東京", "x", "--context", &file]).succeeded();
    assert_eq!(cluster.replay("grüße/+", &["-v"]), "grüße/東京 x\n");
    fs::write(&file, as_utf16(&context)).unwrap();
    cluster.run(&["pub", "t", "x", "--context", &file]).failed(2, "UTF-8");

    let config = "dir = 'données'\nlisten = '127.0.0.1:0'\n\n[limits]\npayload-bytes = '1 KiB'\n";
    fs::write(&file, as_saved(config)).unwrap();
    let _server = cluster.spawn(&["serve", "--config", &file]).once_it_says("is listening");
    let (long, context) = ("x".repeat(1025), cluster.file("données/context.toml"));
    cluster.run(&["pub", "t", &long, "--context", &context]).failed(4, "limit of 1024");
    fs::write(&file, as_utf16(config)).unwrap();
    cluster.run(&["serve", "--config", &file]).failed(2, "UTF-8");
}

#[test]
fn a_token_file_works_however_it_was_saved() {
    let cluster = Cluster::start(1);
    let (token, file) = (cluster.order("cluster invite"), cluster.file("token.txt"));
    fs::write(&file, format!("\u{feff}{}\r\n\r\n", token.trim())).unwrap();
    let (dir, listen) = (cluster.file("second"), "127.0.0.1:0");
    let joiner = cluster.spawn(&["serve", "--dir", &dir, "--listen", listen, "--join-file", &file]);
    let _joiner = joiner.once_it_says("n2 is listening");
    assert_eq!(cluster.json(&["cluster", "status"])["nodes"][1]["name"], "n2");
}

#[test]
fn a_scenario_runs_the_same_however_it_was_saved() {
    let home = TempDir::new().unwrap();
    let sim = |arguments: &[&str]| Process::start(tidings(home.path(), arguments)).end();
    let clean = "duration = '2s'\n\n[[publisher]]\nrate = 100\n\n[[subscriber]]\n";
    let file = home.path().join("scénario.toml");
    let run = |bytes: Vec<u8>| {
        fs::write(&file, bytes).unwrap();
        sim(&["sim", "run", file.to_str().unwrap(), "--runs", "1", "--json"])
    };
    assert_eq!(run(as_saved(clean).into()).succeeded(), run(clean.into()).succeeded());
    run(as_utf16(clean)).failed(2, "UTF-8");
}
