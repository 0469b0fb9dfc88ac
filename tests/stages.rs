//! `tidings run`, with programs in the shell's own language.

use rustix::process::Signal;
use serde_json::{Value, json};
use tidings_client::{Attributes, Error, Step};

use crate::rig::{Cluster, Ended, Process, lines, next_sample, tidings, wait_for};

const DOUBLE: &str = "while read n; do echo $((2 * n)); done";
/// A running sum, in the `json` protocol.
const SUM: &str = r#"sum=0; while read -r line; do case $line in
    *'"checkpoint"'*) echo $sum ;;
    *'"restore"'*) sum=${line##*:}; sum=${sum%?}; echo [] ;;
        *poison*) exit 1 ;;
    *slow*) /bin/sleep 1.5; echo [] ;;
    *fan*) printf '[%03999d0]\n' 0 | /bin/sed 's/0/0,/g; s/,]/]/' ;;
    *long*) printf '[{"payload":1,"attributes":{"a":"%070000d"}}]\n' 0 ;;
    *) n=${line#*'"payload":"'}; sum=$((sum + ${n%%'"'*})); echo "[$sum]" ;;
esac; done"#;
const CHECKPOINTED: &[&str] = &["--protocol", "json", "--checkpoint-every", "30ms"];

fn start(cluster: &Cluster, flags: &[&str], script: &str) -> Process {
    let stage = ["run", "s", "--in", "in/#", "--out", "out", "--since", "start"];
    cluster.spawn(&[&stage, flags, &["--", "/bin/sh", "-c", script]].concat())
}

fn offline(flags: &[&str], script: &str, input: &str) -> Ended {
    let (home, arguments) = (
        tempfile::TempDir::new().unwrap(),
        [&["run", "s", "--offline", "-"], flags, &["--", "/bin/sh", "-c", script]].concat(),
    );
    Process::start(tidings(home.path(), &arguments)).feed(input.as_bytes()).end()
}

fn outputs(cluster: &Cluster, count: usize) -> String {
    cluster.order(&format!("sub out --since start --count {count} --timeout 60s"))
}

fn path_of(cluster: &Cluster, input: &str) -> Value {
    let stamp = cluster.json(&["pub", "in/a", input])["stamp"].take();
    cluster.json(&[
        "sub",
        "out",
        "--after",
        stamp.as_str().unwrap(),
        "--count",
        "1",
        "--timeout",
        "60s",
    ])["attributes"]["tidings-path"]
        .take()
}

fn outlives_a_kill_a_freeze_and_a_broker(flags: &[&str], script: &str, wanted: String) {
    let mut cluster = Cluster::start(3);
    let first = start(&cluster, flags, script).once_it_says("with fencing number");
    let mut second = start(&cluster, &[flags, &["--hot"]].concat(), script).once_it_says("standby");
    let publisher =
        cluster.spawn(&["pub", "in/a", "--lines", "--rate", "500"]).feed(lines(0..3000).as_bytes());
    outputs(&cluster, 200);
    first.signal(Signal::KILL);
    second.line_with("with fencing number");
    let mut third = start(&cluster, flags, script).once_it_says("standby");
    outputs(&cluster, 900);
    second.signal(Signal::STOP);
    third.line_with("with fencing number");
    second.signal(Signal::CONT);
    second.end().failed(4, "fenced");
    outputs(&cluster, 1800);
    let home = tidings_protocol::wire::home_lane("s", 6).index();
    let leader = cluster.json(&["lanes"])[home]["leader"].take();
    cluster.kill(cluster.nodes.iter().position(|node| leader == *node.name).unwrap_or(0));
    publisher.end().succeeded();
    outputs(&cluster, 3000);
    third.signal(Signal::TERM);
    third.end().succeeded();
    assert_eq!(cluster.replay("out", &[]), wanted);
    assert_eq!(offline(flags, script, &lines(0..3000)).succeeded(), wanted);
}

#[test]
fn a_stateless_stage_gives_just_the_outputs_of_an_undisturbed_run() {
    outlives_a_kill_a_freeze_and_a_broker(
        &[],
        DOUBLE,
        (0..3000).map(|n| format!("{}\n", 2 * n)).collect(),
    );
}

#[test]
fn a_checkpointed_stage_gives_just_the_outputs_of_an_undisturbed_run() {
    outlives_a_kill_a_freeze_and_a_broker(
        CHECKPOINTED,
        SUM,
        (0..3000).map(|n| format!("{}\n", n * (n + 1) / 2)).collect(),
    );
}

#[test]
fn a_join_and_its_window_go_on_in_the_next_copy() {
    let cluster = Cluster::start(1);
    let start = || {
        cluster
            .spawn(&[
                "run", "s", "--in", "a", "b", "--out", "out", "--join", "--window", "2", "--",
                "/bin/cat",
            ])
            .once_it_says("with fencing number")
    };
    let first = start();
    ["pub a 1", "pub a 2", "pub b x"].into_iter().for_each(|line| drop(cluster.order(line)));
    outputs(&cluster, 1);
    drop(first);
    let _second = start();
    ["pub a 3", "pub b y"].into_iter().for_each(|line| drop(cluster.order(line)));
    let rows = [r#"{"a":2,"b":"x"}"#, r#"{"a":3,"b":"x"}"#, r#"{"a":3,"b":"y"}"#];
    assert_eq!(
        outputs(&cluster, 3),
        format!("[{0}]\n[{0},{1}]\n[{1},{2}]\n", rows[0], rows[1], rows[2])
    );
}

#[test]
fn an_input_that_keeps_failing_becomes_a_dead_letter_and_leaves_no_trace_in_the_state() {
    let cluster = Cluster::start(1);
    cluster.publish("in/a", "poison\n1\n2\npoison\n3\n", &[]);
    let _stage = start(&cluster, &[CHECKPOINTED, &["--max-attempts", "2"]].concat(), SUM);
    assert_eq!(outputs(&cluster, 3), "1\n3\n6\n");
    assert_eq!(cluster.replay("$dead/s", &[]), "poison\npoison\n");
    let attributes =
        cluster.json(&["sub", "$dead/s", "--since", "start", "--count", "1"])["attributes"].take();
    assert_eq!(
        [&attributes["tidings-topic"], &attributes["tidings-reason"]],
        ["in/a", "the program ended (exit status: 1)"]
    );
}

#[test]
fn no_input_stops_a_stage_with_too_many_outputs_one_over_a_limit_or_its_slowness() {
    let cluster = Cluster::start(1);
    let inputs = ["0\n".repeat(50), "fan\n".repeat(8), "long\nslow\n7\n".into()].concat();
    cluster.publish("in/a", &inputs, &[]);
    let _stage = start(&cluster, &[CHECKPOINTED, &["--sla", "200ms"]].concat(), SUM);
    assert!(outputs(&cluster, 32_051) == "0\n".repeat(32_050) + "7\n");
    assert_eq!(cluster.replay("$dead/s", &[]), "long\n");
}

#[test]
fn a_window_that_outgrows_its_limit_stops_the_stage_and_says_why() {
    let inputs = ("x".repeat(800_000) + "\n").repeat(3);
    offline(&["--window", "3"], "/bin/sed -u s/.*/1/", &inputs).failed(4, "lower --window");
}

#[test]
fn a_fallback_serves_while_the_main_path_crashes_or_stalls_and_outputs_say_so() {
    let cluster = Cluster::start(1);
    let (trouble, started) = (cluster.file("trouble"), cluster.file("started"));
    let (main, fallback) = (
        format!("while read n; do . {trouble}; echo $n; done"),
        format!(": > {started}; /bin/cat | /bin/cat"),
    );
    std::fs::write(&trouble, "").unwrap();
    let mut stage = start(&cluster, &["--stall-timeout", "1s", "--fallback", &fallback], &main)
        .once_it_says("with fencing number");
    assert!(path_of(&cluster, "0") == "main" && !std::fs::exists(&started).unwrap());
    for fault in ["exit 3", "/bin/sleep 60"] {
        std::fs::write(&trouble, fault).unwrap();
        assert_eq!(path_of(&cluster, "1"), "fallback-1");
        wait_for("the report", || cluster.json(&["stages"])[0]["active"]["path"] == "fallback-1");
        std::fs::write(&trouble, "").unwrap();
        stage.line_with("main has recovered");
        assert_eq!(path_of(&cluster, "2"), "main");
    }
    assert_eq!(cluster.replay("out", &[]), "0\n1\n2\n1\n2\n");
}

#[test]
fn workers_are_added_for_an_sla_and_removed_again_and_outputs_keep_their_order() {
    let cluster = Cluster::start(1);
    let mut stage = start(
        &cluster,
        &["--sla", "400ms", "--max-workers", "4"],
        "while read n; do /bin/sleep 0.0$((n % 9)); echo $n; done",
    )
    .once_it_says("with fencing number");
    cluster.publish("in/a", &lines(0..100), &[]);
    stage.line_with("workers: 2");
    assert_eq!(outputs(&cluster, 100), lines(0..100));
    stage.line_with("workers: 1");
}

#[test]
fn a_program_that_buffers_or_babbles_is_told_how_to_mend_and_costs_no_input() {
    let quick = ["--stall-timeout", "200ms", "--max-attempts", "1"];
    offline(&quick, "/bin/sed s/1/2/", "1\n2\n").failed(1, "python -u");
    offline(&quick, r"while read n; do printf 'log\n%s\n' $n; done", "1\n")
        .failed(1, "standard error");
    offline(
        &[&quick[..], &["--protocol", "json"]].concat(),
        "while read n; do echo hello; done",
        "1\n",
    )
    .failed(1, "An answer is a list");
    offline(&["--in", "#", "--out", "a/+"], DOUBLE, "").failed(2, "wildcard");

    let cluster = Cluster::start(1);
    cluster
        .run(&["run", "s", "--in", "#", "--out", "out", "--", "/bin/cat"])
        .failed(2, "its own outputs");
    cluster
        .run(&["run", "t", "--in", "a", "--out", "out", "--", "/no/such"])
        .failed(2, "cannot be started");
    cluster.publish("in/a", &lines(0..3), &[]);
    let mut broken = start(&cluster, &quick, "exit 1");
    (0..5).for_each(|_| drop(broken.line_with("main has failed")));
    drop(broken);
    let _mended = start(&cluster, &[], DOUBLE);
    assert_eq!(outputs(&cluster, 3), "0\n2\n4\n");
}

#[test]
fn a_file_gives_the_same_however_it_was_saved_and_may_be_recorded_samples() {
    assert_eq!(offline(&[], DOUBLE, "\u{feff}1\r\n\r\n2").succeeded(), "2\n4\n");
    let recorded = [("a", 1), ("c", 5), ("b", 2), ("a", 0)].map(|(topic, n)| {
        json!({ "topic": topic, "payload": json!({ "n": n }).to_string(), "cursor": "" })
            .to_string()
    });
    let joined = offline(
        &["--in", "a", "b", "--join", "--filter", "n > 0"],
        "/bin/cat",
        &recorded.join("\n"),
    );
    assert_eq!(joined.succeeded(), "{\"a\":{\"n\":1},\"b\":{\"n\":2}}\n");
}

#[tokio::test]
async fn a_step_of_a_holder_that_was_replaced_stores_nothing_and_needs_the_right_to_publish() {
    let cluster = Cluster::start(1);
    let client = cluster.client().await;
    let step = |sample, text: &str| {
        let mut step = Step::default();
        step.ack(sample);
        step.save(text);
        step.publish("out", text, Attributes::default());
        step
    };
    let mut old = client.subscribe("in").durable("d").await.unwrap();
    cluster.publish("in", "1\n2\n", &[]);
    let (first, second) = (next_sample(&mut old).await, next_sample(&mut old).await);
    old.commit(&step(first, "kept")).await.unwrap();
    let mut new = client.subscribe("in").durable("d").await.unwrap();
    assert!(matches!(old.commit(&step(second, "late")).await, Err(Error::Fenced(_))));
    assert_eq!(
        (new.state().unwrap(), next_sample(&mut new).await.payload()),
        (b"kept".to_vec(), &b"2"[..])
    );
    assert_eq!(cluster.replay("out", &[]), "kept\n");

    let ann = cluster.file("ann.toml");
    cluster.order(&format!("user add ann --subscribe in --out {ann}"));
    cluster
        .run(&[
            "--context",
            &ann,
            "run",
            "s",
            "--in",
            "in",
            "--since",
            "start",
            "--out",
            "out",
            "--",
            "/bin/cat",
        ])
        .failed(4, "may not publish");
}

/// Runs the program on a cluster and offline, until the stage stops. Gives what each has of its outputs.
fn outputs_until_it_stops(script: &str, inputs: &str, cause: &str) -> [String; 2] {
    let (cluster, flags) = (Cluster::start(1), ["--stall-timeout", "1s"]);
    cluster.publish("in/a", inputs, &[]);
    let mut stage = start(&cluster, &flags, script);
    wait_for("the stage to stop", || stage.child.try_wait().unwrap().is_some());
    stage.end().failed(1, cause);
    let without_cluster = offline(&flags, script, inputs);
    let printed = without_cluster.stdout.clone();
    without_cluster.failed(1, cause);
    [cluster.replay("out", &[]), printed]
}

#[test]
fn a_stray_line_stops_the_stage_and_loses_no_output() {
    let script = "while read n; do [ $n = 40 ] && echo stray; echo $n; done";
    let printed = lines(0..40) + "stray\n" + &lines(40..100);
    for outputs in outputs_until_it_stops(script, &lines(0..100), "more lines than it read") {
        assert!(printed.starts_with(&outputs) && outputs.contains("stray\n40\n"), "{outputs}");
    }
}

#[test]
fn a_missing_line_stops_the_stage_and_repeats_no_output() {
    let script = "/bin/grep --line-buffered -v '^4.$'";
    let printed = lines(0..40) + &lines(50..100);
    for outputs in outputs_until_it_stops(script, &lines(0..100), "wrote no line for some") {
        assert!(printed.starts_with(&outputs) && lines(0..40).starts_with(&outputs), "{outputs}");
    }
}

#[test]
fn offline_a_stray_or_missing_line_is_a_failure() {
    let late = offline(&[], "while read n; do echo $n; done; echo stray", "1\n2\n");
    assert_eq!((late.status, late.stdout.as_str()), (1, "1\n2\nstray\n"));
    let skipping =
        offline(&["--stall-timeout", "500ms"], "/bin/grep --line-buffered -v 2", "1\n2\n3\n");
    assert_eq!((skipping.status, skipping.stdout.as_str()), (1, "1\n"));
}

#[test]
fn outputs_keep_their_inputs_attributes_priority_and_lifespan_and_rules_apply() {
    let mut cluster = Cluster::with_history(1, crate::rig::BRISK);
    for line in
        ["1 --priority 9 -a site=leeds", "2 --priority 1", "3 --lifespan 5s", "4 --priority 9"]
    {
        cluster.order(&format!("pub in/a {line} --publisher one"));
    }
    let stage = start(&cluster, &["--window", "1"], "/bin/cat");
    let read = |cluster: &Cluster, count: u32| {
        let lines = cluster.order(&format!(
            "sub out --since start --order total --json --timeout 60s --count {count}"
        ));
        let samples = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let facts =
            |one: Value| json!([one["payload"], one["priority"], one["attributes"]["site"]]);
        Vec::from_iter(samples.filter(|one| one["event"].is_null()).map(facts))
    };
    let mut expected = vec![
        json!(["[1]", 9, "leeds"]),
        json!(["[2]", 1, null]),
        json!(["[3]", 4, null]),
        json!(["[4]", 9, null]),
    ];
    assert_eq!(read(&cluster, 4), expected);
    wait_for("the third to expire", || !cluster.replay("out", &[]).contains("[3]"));
    drop(stage);
    cluster.order("qos set out --priority 7");
    let _stage = start(&cluster, &["--window", "1"], "/bin/cat");
    cluster.order("pub in/a 5");
    expected.remove(2);
    expected.push(json!(["[5]", 7, null]));
    assert_eq!(read(&cluster, 4), expected);

    // A step with several priorities is one entry, which compaction and a restart must keep whole.
    cluster.order("history purge in/# --yes");
    let is_rewritten = |file: &std::path::PathBuf| file.extension().unwrap() == "history";
    wait_for("compaction", || crate::rig::segments(&cluster.nodes[0].dir).iter().any(is_rewritten));
    cluster.kill_all();
    cluster.restart_all();
    assert_eq!(read(&cluster, 4), expected);
}

#[test]
fn poison_inputs_in_a_row_all_become_dead_letters() {
    let cluster = Cluster::start(1);
    cluster.publish("in/a", "1\npoison\npoison\npoison\n", &[]);
    let _stage = start(&cluster, &[], "while read n; do [ $n = poison ] && exit 1; echo $n; done");
    assert_eq!(
        cluster.order("sub $dead/s --since start --count 3 --timeout 30s"),
        "poison\n".repeat(3)
    );
    assert_eq!(cluster.replay("out", &[]), "1\n");
}

#[test]
fn a_checkpoint_that_is_too_large_stops_the_stage_and_names_the_limit() {
    for digits in [3_000_000, 5_000_000] {
        let script = format!(
            "while read l; do case $l in *checkpoint*) printf '\"%0{digits}d\"\\n' 0;; *) echo [];; esac; done"
        );
        offline(CHECKPOINTED, &script, "1\n").failed(4, "limits.payload-bytes");
    }
}

#[test]
fn seeking_back_a_stage_with_state_must_say_what_becomes_of_the_state() {
    let cluster = Cluster::start(1);
    cluster.publish("in/a", "1\n2\n", &[]);
    let run = |count| {
        let _stage = start(&cluster, CHECKPOINTED, SUM);
        outputs(&cluster, count)
    };
    run(2);
    cluster
        .run(&["subscriptions", "seek", "s", "--since", "start", "--yes"])
        .failed(4, "--reset-state");
    cluster.order("subscriptions seek s --since start --yes --reset-state");
    run(4);
    cluster.order("subscriptions seek s --since start --yes --keep-state");
    assert_eq!(run(6), "1\n3\n1\n3\n4\n6\n");
    cluster.order("subscriptions seek s --now --yes");
}

#[test]
fn the_largest_dead_letter_is_stored_beside_a_stages_state() {
    let cluster = Cluster::start(1);
    for bytes in [1 << 20, 8 << 20] {
        cluster
            .spawn(&["pub", "in/a", "--publisher", "one"])
            .feed(&vec![b'x'; bytes])
            .end()
            .succeeded();
    }
    let _stage = start(&cluster, &["--window", "2"], "/bin/cat");
    assert_eq!(
        cluster.order("sub $dead/s --since start --count 1 --timeout 30s").len(),
        (8 << 20) + 1
    );
}
