//! `pub` and `sub`, as a script uses them.

use serde_json::{Value, json};
use tidings_client::Stamp;

use crate::rig::{Cluster, Process, data_file, numbered_lines, tidings_command};

fn json_objects(lines: &str) -> Vec<Value> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn the_quake_feed_goes_from_pub_to_sub_unchanged() {
    let cluster = Cluster::start(3);
    let feed = data_file("quakes.jsonl");
    let live = cluster.spawn(&["sub", "quakes/+", "--count", "1707"]).wait_for_stderr("subscribed");
    cluster.run(&["pub", "quakes/{net}", "--lines", "--file", &feed]).succeeded();
    assert!(live.wait().succeeded() == std::fs::read_to_string(&feed).unwrap());
    assert_eq!(cluster.replay("quakes/ak", &[]).lines().count(), 297);
    assert_eq!(cluster.replay("#", &["--filter", "-mag > 0"]).lines().count(), 44);
}

#[test]
fn json_describes_a_sample_and_its_cursor_resumes_after_it() {
    let cluster = Cluster::start(1);
    cluster.run(&["pub", "a", "-5", "-a", "n=3", "-a", "s=007", "--priority", "4"]).succeeded();
    cluster
        .spawn(&["pub", "b", "--reliability", "at-least-once"])
        .write_stdin(b"\xff\0")
        .wait()
        .succeeded();
    cluster.run(&["pub", "c", "last"]).succeeded();
    let [first, second, _] = &json_objects(&cluster.replay("#", &["--json"]))[..] else { panic!() };
    assert_eq!(
        [&first["payload"], &first["attributes"]],
        [&json!("-5"), &json!({"n": 3, "s": "007"})]
    );
    assert_eq!([&second["payload_base64"], &second["reliability"]], ["/wA=", "at-least-once"]);

    let rest = |flag, from: &Value| {
        cluster.run(&["sub", "#", flag, from.as_str().unwrap(), "--until", "now", "-v"])
    };
    assert_eq!(rest("--after", &second["cursor"]).succeeded(), "c last\n");
    assert_eq!(rest("--after", &second["stamp"]).succeeded(), "c last\n");
    let time = first["stamp"].as_str().unwrap().split('@').next().unwrap();
    assert_eq!(cluster.run(&["sub", "#", "--since", time, "--until", time]).succeeded(), "-5\n");
}

#[test]
fn pub_accepts_a_byte_order_mark_crlf_and_blank_lines_and_refuses_utf16() {
    let cluster = Cluster::start(1);
    let publish =
        |input: &[u8]| cluster.spawn(&["pub", "t/{k}", "--lines"]).write_stdin(input).wait();
    publish("\u{feff}{\"k\":1}\r\n\r\n  \n{\"k\":\"é\"}".as_bytes()).succeeded();
    assert_eq!(cluster.replay("#", &["-v"]), "t/1 {\"k\":1}\nt/é {\"k\":\"é\"}\n");
    publish(b"\xff\xfe{\0").exited_with(2, "UTF-16");
}

#[test]
fn a_bad_line_stops_pub_with_its_number_and_the_count_stored() {
    let cluster = Cluster::start(1);
    let publish =
        |input: &[u8]| cluster.spawn(&["pub", "t/{k}", "--lines"]).write_stdin(input).wait();
    publish(b"{\"k\":1}\n\n{}\n{\"k\":2}\n")
        .exited_with(2, "line 3: it has no \"k\" for the topic; 1 stored");
    publish(b"{\"k\":\"#\"}").exited_with(2, "line 1: bad topic");
    publish(&vec![b'x'; 9 << 20]).exited_with(4, "line 1: the payload is over the limit");
    assert_eq!(cluster.replay("#", &[]), "{\"k\":1}\n");
}

#[test]
fn each_kind_of_bad_request_has_its_exit_status_and_names_its_cause() {
    let cluster = Cluster::start(1);
    let long = "t".repeat(5000);
    let cases: [(&[&str], i32, &str); 13] = [
        (&["pub", "a/+", "x"], 2, "wildcard"),
        (&["pub", "a", "x", "--priority", "10"], 2, "0 to 9"),
        (&["pub", "a", "x", "--lifespan", "5"], 2, "250ms"),
        (&["pub", "a", "--file", "missing"], 2, "missing"),
        (&["pub", "a", "x", "--broker", "n9"], 2, "no broker \"n9\""),
        (&["pub", &long, "x"], 4, "limits.topic-bytes"),
        (&["pub", "a", "x", "--reliability", "best-effort", "--order", "total"], 4, "not stored"),
        (&["sub", "a/#/b"], 2, "last level"),
        (&["sub", "a", "--filter", "mag >= AND"], 2, "column 8"),
        (&["sub", "a", "--after", "tcAQ"], 2, "cursor"),
        (&["sub", "a", "--after", "2026-01-01T00:00:00Z@9"], 2, "lanes are 0 to 5"),
        (&["sub", "a", "--until", "1h"], 2, "before the start"),
        (&["sub", "a", "--timeout", "1s"], 3, ""),
    ];
    for (arguments, status, cause) in cases {
        cluster.run(arguments).exited_with(status, cause);
    }
    assert_eq!(cluster.replay("#", &[]), "");
}

#[test]
fn best_effort_traffic_goes_on_past_a_dead_broker_and_the_subscriber_is_told_of_the_gap() {
    let mut cluster = Cluster::start(3);
    let subscriber = cluster
        .spawn(&["sub", "#", "--broker", "n1", "--count", "600"])
        .wait_for_stderr("subscribed");
    let witness = cluster.spawn(&["sub", "#", "--count", "100"]).wait_for_stderr("subscribed");
    let arguments =
        ["pub", "t", "--lines", "--rate", "500", "--reliability", "best-effort", "--broker", "n1"];
    let publisher = cluster.spawn(&arguments).write_stdin("x\n".repeat(2500).as_bytes());
    witness.wait().succeeded();
    cluster.kill(0);
    publisher.wait().succeeded();
    subscriber.wait().exited_with(0, "the subscriber was between brokers");
}

#[test]
fn a_closed_pipe_ends_sub_quietly() {
    let cluster = Cluster::start(1);
    let mut subscriber = cluster.spawn(&["sub", "#"]).wait_for_stderr("subscribed");
    subscriber.child.stdout = None;
    cluster.run(&["pub", "a", "x"]).succeeded();
    let output = subscriber.wait();
    assert_eq!((output.status, output.stderr.as_str()), (0, ""));
}

#[test]
fn bench_audits_what_it_measures() {
    let cluster = Cluster::start(1);
    let output = cluster.run(&["bench", "throughput", "--samples", "2000", "--json"]).succeeded();
    let run = &json_objects(&output)[0]["runs"][0];
    assert_eq!([&run["reliability"], &run["delivered"]], [&json!("exactly-once"), &json!(2000)]);
}

#[test]
fn a_small_keyed_bench_fires_each_schedule_once_and_fails_only_for_a_missed_target() {
    let home = tempfile::TempDir::new().unwrap();
    let line = ["bench", "keyed", "--count", "2000", "--rate", "200", "--duration", "1s", "--json"];
    let output = Process::start(tidings_command(home.path(), &line)).wait();
    assert!(!output.stdout.is_empty(), "{}", output.stderr);
    let run = &json_objects(&output.stdout)[0]["runs"][0];
    let counts = ["due", "early", "lost", "repeated"].map(|name| run["firing"][name].as_u64());
    assert_eq!(counts, [200, 0, 0, 0].map(Some));
    assert_eq!(run["memory"].as_array().unwrap().len(), 3);
    // A busy machine may miss a target for time, which is no failure of this test.
    assert_eq!(output.status == 0, run["missed"] == json!([]), "{}", output.stderr);
}

#[test]
fn a_short_soak_kills_a_node_and_accounts_for_every_flow() {
    let home = tempfile::TempDir::new().unwrap();
    let soak = Process::start(tidings_command(
        home.path(),
        &["bench", "soak", "--duration", "1s", "--json"],
    ));
    let run = &json_objects(&soak.wait().succeeded())[0];
    assert!(
        run["kills"].as_u64() > Some(0) && run["usage"][9]["open_files"].as_u64() > Some(3),
        "{run}"
    );
    assert_eq!(run["audits"].as_array().unwrap().len(), 16);
}

#[test]
fn an_urgent_sample_passes_a_backlog_behind_a_slow_pipe() {
    let cluster = Cluster::start(1);
    let subscriber = cluster.spawn(&["sub", "t", "--count", "3001"]).wait_for_stderr("subscribed");
    cluster.publish("t", &format!("{:1000}\n", 0).repeat(3000), &[]);
    cluster.run(&["pub", "t", "alarm", "--priority", "9"]).succeeded();
    // Once a second subscriber has the alarm, so has the subscriber whose pipe is full.
    cluster.run(&["sub", "t", "--last", "1", "--count", "1"]).succeeded();
    let place = subscriber.wait().succeeded().lines().position(|line| line == "alarm");
    // The alarm cannot pass the 64 KiB in the pipe, nor the 64 KiB in the output buffer of `sub`.
    assert!(place.unwrap() < 140, "{place:?}");
}

#[test]
fn a_rate_spaces_samples_evenly() {
    let cluster = Cluster::start(1);
    cluster.publish("t", &numbered_lines(0..6), &["--rate", "10"]);
    let time = |sample: &Value| sample["stamp"].as_str().unwrap().parse::<Stamp>().unwrap().time();
    let times = Vec::from_iter(json_objects(&cluster.replay("t", &["--json"])).iter().map(time));
    let spaced = times.windows(2).filter(|pair| (pair[1] - pair[0]).as_millis() >= 50);
    assert!(spaced.count() >= 3, "{times:?}");
}
