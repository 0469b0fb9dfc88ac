//! Input files with byte order marks, any line endings or other encodings, and `{field}` and tables in `pub`.

use std::collections::BTreeSet;
use std::fs;

use tempfile::TempDir;

use crate::rig::{Cluster, Process, tidings_command};

/// Adds a byte order mark, CRLF line endings, a blank line and a non-ASCII comment, and drops the last newline.
fn as_saved_by_notepad(text: &str) -> String {
    format!("\u{feff}# Zürich, 東京\n\n{}", text.trim_end()).replace('\n', "\r\n")
}

fn as_utf16(text: &str) -> Vec<u8> {
    as_saved_by_notepad(text).encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[test]
fn a_config_and_a_context_work_however_they_were_saved() {
    let cluster = Cluster::start(1);
    let context = fs::read_to_string(cluster.file("context.toml")).unwrap();
    let file = cluster.file("büro.toml");
    fs::write(&file, as_saved_by_notepad(&context)).unwrap();
    cluster.run(&["pub", "grüße/東京", "x", "--context", &file]).succeeded();
    assert_eq!(cluster.replay("grüße/+", &["-v"]), "grüße/東京 x\n");
    fs::write(&file, as_utf16(&context)).unwrap();
    cluster.run(&["pub", "t", "x", "--context", &file]).exited_with(2, "UTF-8");

    let config = "dir = 'données'\nlisten = '127.0.0.1:0'\n\n[limits]\npayload-bytes = '1 KiB'\n";
    fs::write(&file, as_saved_by_notepad(config)).unwrap();
    let _server = cluster.spawn(&["serve", "--config", &file]).wait_for_stderr("is listening");
    let long = "x".repeat(1025);
    let context = cluster.file("données/context.toml");
    cluster.run(&["pub", "t", &long, "--context", &context]).exited_with(4, "limit of 1024");
    fs::write(&file, as_utf16(config)).unwrap();
    cluster.run(&["serve", "--config", &file]).exited_with(2, "UTF-8");
}

#[test]
fn a_token_file_works_however_it_was_saved() {
    let cluster = Cluster::start(1);
    let token = cluster.run_line("cluster invite");
    let file = cluster.file("token.txt");
    fs::write(&file, format!("\u{feff}{}\r\n\r\n", token.trim())).unwrap();
    let dir = cluster.file("second");
    let listen = "127.0.0.1:0";
    let joiner = cluster.spawn(&["serve", "--dir", &dir, "--listen", listen, "--join-file", &file]);
    let _joiner = joiner.wait_for_stderr("n2 is listening");
    assert_eq!(cluster.json(&["cluster", "status"])["nodes"][1]["name"], "n2");
}

#[test]
fn a_scenario_runs_the_same_however_it_was_saved() {
    let home = TempDir::new().unwrap();
    let sim = |arguments: &[&str]| Process::start(tidings_command(home.path(), arguments)).wait();
    let clean = "duration = '2s'\n\n[[publisher]]\nrate = 100\n\n[[subscriber]]\n";
    let file = home.path().join("scénario.toml");
    let run = |bytes: Vec<u8>| {
        fs::write(&file, bytes).unwrap();
        sim(&["sim", "run", file.to_str().unwrap(), "--runs", "1", "--json"])
    };
    assert_eq!(run(as_saved_by_notepad(clean).into()).succeeded(), run(clean.into()).succeeded());
    run(as_utf16(clean)).exited_with(2, "UTF-8");
}

#[test]
fn lines_may_end_in_any_way_and_other_encodings_are_named() {
    let cluster = Cluster::start(1);
    let publish =
        |topic, bytes: &[u8]| cluster.spawn(&["pub", topic, "--lines"]).write_stdin(bytes).wait();
    for (topic, text) in [("cr", "a\rb\r\rc\r"), ("mixed", "a\r\nb\rc\n")] {
        publish(topic, text.as_bytes()).succeeded();
        assert_eq!(cluster.replay(topic, &[]), "a\nb\nc\n");
    }
    for order in [u16::to_le_bytes, u16::to_be_bytes] {
        let unmarked = Vec::from_iter("\n{\"n\": 1}\n".encode_utf16().flat_map(order));
        publish("wide", &unmarked).exited_with(2, "UTF-16");
    }
    publish("wide/{city}", b"{\"city\": \"Z\xfcrich\"}\n").exited_with(2, "not UTF-8");
    assert_eq!(cluster.replay("wide/#", &[]), "");
}

#[test]
fn a_context_with_a_quoted_format_or_of_a_huge_size_is_refused_with_the_cause() {
    let cluster = Cluster::start(1);
    let file = cluster.file("odd.toml");
    let context = fs::read_to_string(cluster.file("context.toml")).unwrap();
    fs::write(&file, context.replace("format = 1", "format = \"1\"")).unwrap();
    cluster.run(&["--context", &file, "lanes"]).exited_with(2, "must be a number");
    fs::File::create(&file).unwrap().set_len(5 << 30).unwrap();
    cluster.run(&["--context", &file, "lanes"]).exited_with(2, "over 4 MiB");
}

#[test]
fn key_files_and_node_toml_may_start_with_a_byte_order_mark() {
    let mut cluster = Cluster::start(1);
    let own = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let save_with_byte_order_mark = |name: &str, text: &str| {
        fs::write(cluster.file(name), format!("\u{feff}{text}")).unwrap();
        cluster.file(name)
    };
    let certificate = save_with_byte_order_mark("own.pem", &own.cert.pem());
    let key = save_with_byte_order_mark("own.key", &own.signing_key.serialize_pem());
    let keys = save_with_byte_order_mark(
        "keys.json",
        r#"{"keys": [{"kty": "OKP", "crv": "Ed25519", "x": "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"}]}"#,
    );
    let identity = cluster.nodes[0].dir.join("node.toml");
    fs::write(&identity, format!("\u{feff}{}", fs::read_to_string(&identity).unwrap())).unwrap();
    let tls = ["--https", "127.0.0.1:0", "--tls-certificate", &certificate, "--tls-key", &key];
    let issuers = [
        "--tls-client-authority",
        &certificate,
        "--token-keys",
        &keys,
        "--token-issuer",
        "i",
        "--token-audience",
        "a",
    ];
    cluster.restart_secured(0, &[&tls[..], &issuers].concat());
    cluster.await_health();
}

#[test]
fn a_field_placeholder_is_filled_in_topics_and_attributes_or_is_refused() {
    let cluster = Cluster::start(1);
    cluster.run_line(r#"pub q/{net} {"net":"ak","mag":4.5} -a size={mag} -a raw={"a":1}"#);
    let sample = cluster.json(&["sub", "q/#", "--since", "start", "--until", "now"]);
    assert_eq!(sample["topic"], "q/ak");
    assert_eq!(sample["attributes"], serde_json::json!({ "size": 4.5, "raw": r#"{"a":1}"# }));
    cluster.run(&["pub", "q/{net}", "text"]).exited_with(2, "not JSON");
    cluster
        .run(&["run", "s", "--offline", "/dev/null", "--out", "o/{net", "--", "/bin/cat"])
        .exited_with(2, "a field is written");
}

#[test]
fn a_field_placeholder_cannot_add_a_level_to_a_topic() {
    let cluster = Cluster::start(1);
    let lines = b"{\"net\": \"ak\"}\n{\"net\": \"a/b\"}\n";
    cluster
        .spawn(&["pub", "q/{net}", "--lines"])
        .write_stdin(lines)
        .wait()
        .exited_with(2, "line 2: its \"net\"");
    assert_eq!(cluster.replay("q/#", &[]).lines().count(), 1);
}

#[test]
fn a_table_is_published_as_json_with_templates_and_ids() {
    let cluster = Cluster::start(1);
    let file = cluster.file("orders.csv");
    fs::write(&file, "\u{feff}Orders\r\n\r\nid;city;total\r\n007;Zürich;19.90\r\n8;Oslo;\r\n")
        .unwrap();
    for _ in 0..2 {
        cluster
            .run(&["pub", "orders/{city}", "--csv", "--file", &file, "--id", "{id}"])
            .succeeded();
    }
    assert_eq!(
        cluster.replay("orders/+", &["-v"]).lines().collect::<BTreeSet<_>>(),
        BTreeSet::from([
            r#"orders/Zürich {"id":"007","city":"Zürich","total":19.90}"#,
            r#"orders/Oslo {"id":8,"city":"Oslo","total":null}"#
        ])
    );
    assert_eq!(cluster.replay("orders/+", &[]).lines().count(), 2);
}

#[test]
fn a_ragged_row_is_named_and_an_atomic_table_with_one_stores_nothing() {
    let cluster = Cluster::start(1);
    let publish = |table: &str| {
        cluster.spawn(&["pub", "rows", "--csv", "--atomic"]).write_stdin(table.as_bytes()).wait()
    };
    publish("a,b\n1,2\n\n3\n").exited_with(2, "line 4: the row's cells number 1");
    let warning = r#"line 3: the column "b" has numbers, but "(8)" in it stays text"#;
    publish("a,b\n5,6\n7,(8)\n").exited_with(0, warning);
    assert_eq!(cluster.replay("rows", &[]), "{\"a\":5,\"b\":6}\n{\"a\":7,\"b\":\"(8)\"}\n");
    cluster.run(&["pub", "rows", "x", "--delimiter", ";"]).exited_with(2, "need --csv");
    cluster.run(&["pub", "rows", "x", "--csv", "--lines"]).exited_with(2, "cannot be used with");
}
