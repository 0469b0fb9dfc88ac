//! `tidings run`, with shell scripts as the stages' programs.

use rustix::process::Signal;
use serde_json::{Value, json};
use tidings_client::{Attributes, Error, Step};

use crate::rig::{
    Cluster, Process, ProcessOutput, next_sample, numbered_lines, tidings_command, wait_for,
};

/// A stateless program that doubles each number.
const DOUBLE: &str = "while read n; do echo $((2 * n)); done";
/// A program in the `json` protocol that keeps a running sum. It misbehaves on four inputs: `poison` makes it exit,
/// `slow` takes 1.5 seconds, `fan` gives 4,000 outputs, and `long` gives an attribute that is over the limit.
const SUM: &str = r#"sum=0; while read -r line; do case $line in
    *'"checkpoint"'*) echo $sum ;;
    *'"restore"'*) sum=${line##*:}; sum=${sum%?}; echo [] ;;
        *poison*) exit 1 ;;
    *slow*) /bin/sleep 1.5; echo [] ;;
    *fan*) printf '[%03999d0]\n' 0 | /bin/sed 's/0/0,/g; s/,]/]/' ;;
    *long*) printf '[{"payload":1,"attributes":{"a":"%070000d"}}]\n' 0 ;;
    *) n=${line#*'"payload":"'}; sum=$((sum + ${n%%'"'*})); echo "[$sum]" ;;
esac; done"#;
/// The flags of `tidings run` that [`SUM`] needs.
const CHECKPOINTED: &[&str] = &["--protocol", "json", "--checkpoint-every", "30ms"];

/// Starts a copy of the stage `s`, which runs `script` on the samples of `in/#` and publishes on `out`.
fn start_stage(cluster: &Cluster, flags: &[&str], script: &str) -> Process {
    let stage = ["run", "s", "--in", "in/#", "--out", "out", "--since", "start"];
    cluster.spawn(&[&stage, flags, &["--", "/bin/sh", "-c", script]].concat())
}

/// Runs `script` as a stage on the lines of `input`, with no cluster.
fn run_offline(flags: &[&str], script: &str, input: &str) -> ProcessOutput {
    let home = tempfile::TempDir::new().unwrap();
    let arguments =
        [&["run", "s", "--offline", "-"], flags, &["--", "/bin/sh", "-c", script]].concat();
    Process::start(tidings_command(home.path(), &arguments)).write_stdin(input.as_bytes()).wait()
}

/// Waits for the first `count` samples on `out`, and returns their payloads.
fn await_outputs(cluster: &Cluster, count: usize) -> String {
    cluster.run_line(&format!("sub out --since start --count {count} --timeout 60s"))
}

/// Publishes `input`, and returns the path that produced its output, such as `main` or `fallback-1`.
fn serving_path(cluster: &Cluster, input: &str) -> Value {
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

/// Feeds a stage 3,000 inputs while its active copy is killed, the next copy is frozen, and the leader of its home
/// lane is killed. Asserts that the outputs are `wanted`, as are those of an offline run.
fn assert_outputs_survive_failures(flags: &[&str], script: &str, wanted: String) {
    let mut cluster = Cluster::start(3);
    let first = start_stage(&cluster, flags, script).wait_for_stderr("with fencing number");
    let mut second =
        start_stage(&cluster, &[flags, &["--hot"]].concat(), script).wait_for_stderr("standby");
    let publisher = cluster
        .spawn(&["pub", "in/a", "--lines", "--rate", "500"])
        .write_stdin(numbered_lines(0..3000).as_bytes());
    await_outputs(&cluster, 200);
    first.signal(Signal::KILL);
    second.next_stderr_line_with("with fencing number");
    let mut third = start_stage(&cluster, flags, script).wait_for_stderr("standby");
    await_outputs(&cluster, 900);
    second.signal(Signal::STOP);
    third.next_stderr_line_with("with fencing number");
    second.signal(Signal::CONT);
    second.wait().exited_with(4, "fenced");
    await_outputs(&cluster, 1800);
    let home = tidings_protocol::wire::home_lane("s", 6).index();
    let leader = cluster.json(&["lanes"])[home]["leader"].take();
    cluster.kill(cluster.nodes.iter().position(|node| leader == *node.name).unwrap_or(0));
    publisher.wait().succeeded();
    await_outputs(&cluster, 3000);
    third.signal(Signal::TERM);
    third.wait().succeeded();
    assert_eq!(cluster.replay("out", &[]), wanted);
    assert_eq!(run_offline(flags, script, &numbered_lines(0..3000)).succeeded(), wanted);
}

#[test]
fn a_stateless_stage_gives_just_the_outputs_of_an_undisturbed_run() {
    assert_outputs_survive_failures(
        &[],
        DOUBLE,
        (0..3000).map(|n| format!("{}\n", 2 * n)).collect(),
    );
}

#[test]
fn a_checkpointed_stage_gives_just_the_outputs_of_an_undisturbed_run() {
    assert_outputs_survive_failures(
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
            .wait_for_stderr("with fencing number")
    };
    let first = start();
    for line in ["pub a 1", "pub a 2", "pub b x"] {
        cluster.run_line(line);
    }
    await_outputs(&cluster, 1);
    drop(first);
    let _second = start();
    for line in ["pub a 3", "pub b y"] {
        cluster.run_line(line);
    }
    let rows = [r#"{"a":2,"b":"x"}"#, r#"{"a":3,"b":"x"}"#, r#"{"a":3,"b":"y"}"#];
    assert_eq!(
        await_outputs(&cluster, 3),
        format!("[{0}]\n[{0},{1}]\n[{1},{2}]\n", rows[0], rows[1], rows[2])
    );
}

#[test]
fn an_input_that_keeps_failing_becomes_a_dead_letter_and_leaves_no_trace_in_the_state() {
    let cluster = Cluster::start(1);
    cluster.publish("in/a", "poison\n1\n2\npoison\n3\n", &[]);
    let _stage = start_stage(&cluster, &[CHECKPOINTED, &["--max-attempts", "2"]].concat(), SUM);
    assert_eq!(await_outputs(&cluster, 3), "1\n3\n6\n");
    assert_eq!(cluster.replay("$dead/s", &[]), "poison\npoison\n");
    let attributes =
        cluster.json(&["sub", "$dead/s", "--since", "start", "--count", "1"])["attributes"].take();
    assert_eq!(
        [&attributes["tidings-topic"], &attributes["tidings-reason"]],
        ["in/a", "the program ended (exit status: 1)"]
    );
}

#[test]
fn a_stage_survives_inputs_that_give_many_outputs_an_oversized_output_or_a_slow_answer() {
    let cluster = Cluster::start(1);
    let inputs = ["0\n".repeat(50), "fan\n".repeat(8), "long\nslow\n7\n".into()].concat();
    cluster.publish("in/a", &inputs, &[]);
    let _stage = start_stage(&cluster, &[CHECKPOINTED, &["--sla", "200ms"]].concat(), SUM);
    assert!(await_outputs(&cluster, 32_051) == "0\n".repeat(32_050) + "7\n");
    assert_eq!(cluster.replay("$dead/s", &[]), "long\n");
}

#[test]
fn a_window_that_outgrows_its_limit_stops_the_stage_and_says_why() {
    let inputs = ("x".repeat(800_000) + "\n").repeat(3);
    run_offline(&["--window", "3"], "/bin/sed -u s/.*/1/", &inputs)
        .exited_with(4, "lower --window");
}

#[test]
fn a_fallback_serves_while_the_main_path_crashes_or_stalls_and_outputs_say_so() {
    let cluster = Cluster::start(1);
    let trouble = cluster.file("trouble");
    let started = cluster.file("started");
    let main = format!("while read n; do . {trouble}; echo $n; done");
    let fallback = format!(": > {started}; /bin/cat | /bin/cat");
    std::fs::write(&trouble, "").unwrap();
    let mut stage =
        start_stage(&cluster, &["--stall-timeout", "1s", "--fallback", &fallback], &main)
            .wait_for_stderr("with fencing number");
    assert!(serving_path(&cluster, "0") == "main" && !std::fs::exists(&started).unwrap());
    for fault in ["exit 3", "/bin/sleep 60"] {
        std::fs::write(&trouble, fault).unwrap();
        assert_eq!(serving_path(&cluster, "1"), "fallback-1");
        wait_for("the report", || cluster.json(&["stages"])[0]["active"]["path"] == "fallback-1");
        std::fs::write(&trouble, "").unwrap();
        stage.next_stderr_line_with("main has recovered");
        assert_eq!(serving_path(&cluster, "2"), "main");
    }
    assert_eq!(cluster.replay("out", &[]), "0\n1\n2\n1\n2\n");
}

#[test]
fn workers_are_added_for_an_sla_and_removed_again_and_outputs_keep_their_order() {
    let cluster = Cluster::start(1);
    let mut stage = start_stage(
        &cluster,
        &["--sla", "400ms", "--max-workers", "4"],
        "while read n; do /bin/sleep 0.0$((n % 9)); echo $n; done",
    )
    .wait_for_stderr("with fencing number");
    cluster.publish("in/a", &numbered_lines(0..100), &[]);
    stage.next_stderr_line_with("workers: 2");
    assert_eq!(await_outputs(&cluster, 100), numbered_lines(0..100));
    stage.next_stderr_line_with("workers: 1");
}

#[test]
fn a_program_that_buffers_or_prints_extra_lines_gets_advice_and_loses_no_input() {
    let quick = ["--stall-timeout", "200ms", "--max-attempts", "1"];
    run_offline(&quick, "/bin/sed s/1/2/", "1\n2\n").exited_with(1, "python -u");
    run_offline(&quick, r"while read n; do printf 'log\n%s\n' $n; done", "1\n")
        .exited_with(1, "standard error");
    run_offline(
        &[&quick[..], &["--protocol", "json"]].concat(),
        "while read n; do echo hello; done",
        "1\n",
    )
    .exited_with(1, "An answer is a list");
    run_offline(&["--in", "#", "--out", "a/+"], DOUBLE, "").exited_with(2, "wildcard");

    let cluster = Cluster::start(1);
    cluster
        .run(&["run", "s", "--in", "#", "--out", "out", "--", "/bin/cat"])
        .exited_with(2, "its own outputs");
    cluster
        .run(&["run", "t", "--in", "a", "--out", "out", "--", "/no/such"])
        .exited_with(2, "cannot be started");
    cluster.publish("in/a", &numbered_lines(0..3), &[]);
    let mut broken = start_stage(&cluster, &quick, "exit 1");
    for _ in 0..5 {
        broken.next_stderr_line_with("main has failed");
    }
    drop(broken);
    let _mended = start_stage(&cluster, &[], DOUBLE);
    assert_eq!(await_outputs(&cluster, 3), "0\n2\n4\n");
}

#[test]
fn an_offline_input_file_works_however_it_was_saved_and_may_hold_recorded_samples() {
    assert_eq!(run_offline(&[], DOUBLE, "\u{feff}1\r\n\r\n2").succeeded(), "2\n4\n");
    let recorded = [("a", 1), ("c", 5), ("b", 2), ("a", 0)].map(|(topic, n)| {
        json!({ "topic": topic, "payload": json!({ "n": n }).to_string(), "cursor": "" })
            .to_string()
    });
    let joined = run_offline(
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
    let first = next_sample(&mut old).await;
    let second = next_sample(&mut old).await;
    old.commit(&step(first, "kept")).await.unwrap();
    let mut new = client.subscribe("in").durable("d").await.unwrap();
    assert!(matches!(old.commit(&step(second, "late")).await, Err(Error::Fenced(_))));
    assert_eq!(
        (new.state().unwrap(), next_sample(&mut new).await.payload()),
        (b"kept".to_vec(), &b"2"[..])
    );
    assert_eq!(cluster.replay("out", &[]), "kept\n");

    let ann = cluster.file("ann.toml");
    cluster.run_line(&format!("user add ann --subscribe in --out {ann}"));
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
        .exited_with(4, "may not publish");
}

/// Runs `script` on a cluster and then offline, each time until the stage fails with `cause`. Returns the outputs
/// of both runs, in that order.
fn outputs_until_it_stops(script: &str, inputs: &str, cause: &str) -> [String; 2] {
    let cluster = Cluster::start(1);
    let flags = ["--stall-timeout", "1s"];
    cluster.publish("in/a", inputs, &[]);
    let mut stage = start_stage(&cluster, &flags, script);
    wait_for("the stage to stop", || stage.child.try_wait().unwrap().is_some());
    stage.wait().exited_with(1, cause);
    let without_cluster = run_offline(&flags, script, inputs);
    let printed = without_cluster.stdout.clone();
    without_cluster.exited_with(1, cause);
    [cluster.replay("out", &[]), printed]
}

#[test]
fn a_stray_line_stops_the_stage_and_loses_no_output() {
    let script = "while read n; do [ $n = 40 ] && echo stray; echo $n; done";
    let printed = numbered_lines(0..40) + "stray\n" + &numbered_lines(40..100);
    for outputs in
        outputs_until_it_stops(script, &numbered_lines(0..100), "more lines than it read")
    {
        assert!(printed.starts_with(&outputs) && outputs.contains("stray\n40\n"), "{outputs}");
    }
}

#[test]
fn a_stray_line_stops_a_slow_stage_long_before_its_backlog_ends() {
    let script = "while read n; do [ $n = 3 ] && echo stray; /bin/sleep 0.02; echo $n; done";
    let stage = run_offline(&[], script, &numbered_lines(0..2000));
    let outputs = stage.stdout.lines().count();
    stage.exited_with(1, "the attributes and QoS of a later input");
    assert!(outputs < 1000, "{outputs} outputs came before the stage stopped");
}

#[test]
fn a_missing_line_stops_the_stage_and_repeats_no_output() {
    let script = "/bin/grep --line-buffered -v '^4.$'";
    let printed = numbered_lines(0..40) + &numbered_lines(50..100);
    for outputs in outputs_until_it_stops(script, &numbered_lines(0..100), "wrote no line for some")
    {
        assert!(
            printed.starts_with(&outputs) && numbered_lines(0..40).starts_with(&outputs),
            "{outputs}"
        );
    }
}

#[test]
fn offline_a_stray_or_missing_line_is_a_failure() {
    let late = run_offline(&[], "while read n; do echo $n; done; echo stray", "1\n2\n");
    assert_eq!((late.status, late.stdout.as_str()), (1, "1\n2\nstray\n"));
    let skipping =
        run_offline(&["--stall-timeout", "500ms"], "/bin/grep --line-buffered -v 2", "1\n2\n3\n");
    assert_eq!((skipping.status, skipping.stdout.as_str()), (1, "1\n"));
}

#[test]
fn outputs_keep_their_inputs_attributes_priority_and_lifespan_and_rules_apply() {
    let mut cluster = Cluster::with_history(1, crate::rig::FAST_MAINTENANCE);
    for line in
        ["1 --priority 9 -a site=leeds", "2 --priority 1", "3 --lifespan 5s", "4 --priority 9"]
    {
        cluster.run_line(&format!("pub in/a {line} --publisher one"));
    }
    let stage = start_stage(&cluster, &["--window", "1"], "/bin/cat");
    let read = |cluster: &Cluster, count: u32| {
        let lines = cluster.run_line(&format!(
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
    cluster.run_line("qos set out --priority 7");
    let _stage = start_stage(&cluster, &["--window", "1"], "/bin/cat");
    cluster.run_line("pub in/a 5");
    expected.remove(2);
    expected.push(json!(["[5]", 7, null]));
    assert_eq!(read(&cluster, 4), expected);

    // A step with several priorities is one entry, which compaction and a restart must keep whole.
    cluster.run_line("history purge in/# --yes");
    let is_rewritten = |file: &std::path::PathBuf| file.extension().unwrap() == "history";
    wait_for("compaction", || {
        crate::rig::segment_files(&cluster.nodes[0].dir).iter().any(is_rewritten)
    });
    cluster.kill_all();
    cluster.restart_all();
    assert_eq!(read(&cluster, 4), expected);
}

#[test]
fn poison_inputs_in_a_row_all_become_dead_letters() {
    let cluster = Cluster::start(1);
    cluster.publish("in/a", "1\npoison\npoison\npoison\n", &[]);
    let _stage =
        start_stage(&cluster, &[], "while read n; do [ $n = poison ] && exit 1; echo $n; done");
    assert_eq!(
        cluster.run_line("sub $dead/s --since start --count 3 --timeout 30s"),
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
        run_offline(CHECKPOINTED, &script, "1\n").exited_with(4, "limits.payload-bytes");
    }
}

#[test]
fn seeking_back_a_stage_with_state_must_say_what_becomes_of_the_state() {
    let cluster = Cluster::start(1);
    cluster.publish("in/a", "1\n2\n", &[]);
    let run = |count| {
        let _stage = start_stage(&cluster, CHECKPOINTED, SUM);
        await_outputs(&cluster, count)
    };
    run(2);
    cluster
        .run(&["subscriptions", "seek", "s", "--since", "start", "--yes"])
        .exited_with(4, "--reset-state");
    cluster.run_line("subscriptions seek s --since start --yes --reset-state");
    run(4);
    cluster.run_line("subscriptions seek s --since start --yes --keep-state");
    assert_eq!(run(6), "1\n3\n1\n3\n4\n6\n");
    cluster.run_line("subscriptions seek s --now --yes");
}

#[test]
fn the_largest_dead_letter_is_stored_beside_a_stages_state() {
    let cluster = Cluster::start(1);
    for bytes in [1 << 20, 8 << 20] {
        cluster
            .spawn(&["pub", "in/a", "--publisher", "one"])
            .write_stdin(&vec![b'x'; bytes])
            .wait()
            .succeeded();
    }
    let _stage = start_stage(&cluster, &["--window", "2"], "/bin/cat");
    assert_eq!(
        cluster.run_line("sub $dead/s --since start --count 1 --timeout 30s").len(),
        (8 << 20) + 1
    );
}
