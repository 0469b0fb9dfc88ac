//! `tidings run` with keys, timers and windows in time, with shell scripts as the stages' programs.

use std::collections::BTreeMap;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};
use tidings_client::{Stamp, Timestamp};

use crate::rig::{Cluster, Process, ProcessOutput, tidings_command, wait_for};

/// Answers a window with the list of the numbers `n` of its inputs.
const NUMBERS: &str = r#"/bin/sed -u -E 's/\{[^}]*"n":([0-9]+)[^}]*\}/\1/g'"#;
/// Under `json`, counts each key's inputs. It exits on `poison`. An input with `wake` sets a timer, which
/// gives the count and removes it.
const COUNT: &str = r#"while read -r line; do
    n=${line##*'"state":'}; n=${n%%,*}; [ $n = null ] && n=0
    key=${line##*'"key":"'}; key=${key%%'"'*}
    case $line in
    *poison*) exit 1 ;;
    *'"timer"'*) echo "{\"outputs\":[\"$key rang at $n\"],\"state\":null}" ;;
    *wake*) echo "{\"outputs\":[\"$key $((n + 1))\"],\"state\":$((n + 1)),\"timers\":[\"+2s\"]}" ;;
    *) echo "{\"outputs\":[\"$key $((n + 1))\"],\"state\":$((n + 1))}" ;;
esac; done"#;
const COUNTED: &str = "--key k --protocol json";

/// Starts a copy of the stage `s`, which runs `script` on the samples of `in/#` and publishes on `out`.
fn start_stage(cluster: &Cluster, flags: &str, script: &str) -> Process {
    let stage = format!("run s --in in/# --out out --since start {flags} -- /bin/sh -c");
    cluster.spawn(&Vec::from_iter(stage.split_whitespace().chain([script])))
}

/// Runs `script` as a stage on `input`, with no cluster.
fn run_offline(flags: &str, script: &str, input: &str) -> ProcessOutput {
    let home = tempfile::TempDir::new().unwrap();
    let file = home.path().join(if input.starts_with("k,") { "in.csv" } else { "in.jsonl" });
    std::fs::write(&file, input).unwrap();
    let stage = format!("run s --offline {} {flags} -- /bin/sh -c", file.display());
    let arguments = Vec::from_iter(stage.split_whitespace().chain([script]));
    Process::start(tidings_command(home.path(), &arguments)).wait()
}

/// Waits for the first `count` samples on `pattern`, and returns their payloads.
fn await_samples(cluster: &Cluster, pattern: &str, count: usize) -> String {
    cluster.run_line(&format!("sub {pattern} --since start --count {count} --timeout 60s"))
}

/// The same, as `sub --json` gives them.
fn await_json(cluster: &Cluster, pattern: &str, count: usize) -> Vec<Value> {
    let command = format!("sub {pattern} --since start --count {count} --timeout 60s --json");
    cluster.run_line(&command).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// A line for each key and time, with its number as `n`.
fn events(events: &[(&str, i64)]) -> String {
    let line = |(n, (k, t))| format!("{}\n", json!({ "k": k, "n": n, "t": t }));
    events.iter().copied().enumerate().map(line).collect()
}

fn sorted(lines: &str) -> Vec<&str> {
    let mut lines = Vec::from_iter(lines.lines());
    lines.sort_unstable();
    lines
}

#[test]
fn each_customers_total_for_each_minute_is_retained_on_a_topic_of_its_own() {
    let cluster = Cluster::start(1);
    let sum = r#"while read -r line; do echo $(( $(echo "$line" | /bin/sed -E 's/[^}]*"amount":([0-9]+)[^}]*\}/\1+/g; s/\]/0/') )); done"#;
    let stage = "run totals --in orders/# --key customer --partitions 8 --tumble 1m --time placed_at \
        --lateness 10s --out totals/{customer} --retain --since start -- /bin/sh -c";
    let _stage = cluster.spawn(&Vec::from_iter(stage.split_whitespace().chain([sum])));
    let order = |(customer, amount, time): (&str, u32, &str)| {
        let placed_at = format!("2026-03-01T10:{time}Z");
        format!("{}\n", json!({ "customer": customer, "amount": amount, "placed_at": placed_at }))
    };
    let orders = [
        ("ada", 1, "00:05"),
        ("bo/b", 20, "00:30"),
        ("ada", 4, "01:09"),
        ("ada", 2, "00:59"),
        ("cy", 300, "01:10"),
        ("ada", 8, "00:58"),
        ("cy", 600, "02:10"),
    ];
    cluster.publish("orders/eu", &String::from_iter(orders.map(order)), &[]);
    let describe = |sample: &Value| {
        let [key, start, end] = ["key", "window-start", "window-end"]
            .map(|name| sample["attributes"][format!("tidings-{name}")].as_str().unwrap());
        let (topic, total) =
            (sample["topic"].as_str().unwrap(), sample["payload"].as_str().unwrap());
        format!("{topic} {key} {} {} {total}\n", &start[11..], &end[11..])
    };
    assert_eq!(
        sorted(&String::from_iter(await_json(&cluster, "totals/#", 4).iter().map(describe))),
        [
            "totals/ada ada 10:00:00Z 10:01:00Z 3",
            "totals/ada ada 10:01:00Z 10:02:00Z 4",
            "totals/bo%2Fb bo/b 10:00:00Z 10:01:00Z 20",
            "totals/cy cy 10:01:00Z 10:02:00Z 300",
        ]
    );
    assert_eq!(cluster.run_line("sub totals/ada --retained --count 1 --timeout 60s"), "4\n");
    let late = await_json(&cluster, "$late/totals", 1).remove(0);
    assert_eq!(late["payload"], order(orders[5]).trim());
    assert_eq!(late["attributes"]["tidings-topic"], "orders/eu");
}

#[test]
fn each_kind_of_window_gives_the_same_live_offline_and_again_after_a_reset() {
    let inputs = events(&[("a", 1), ("b", 4), ("a", 13), ("a", 7), ("a", 26), ("b", 2), ("z", 99)]);
    let cluster = Cluster::start(1);
    cluster.publish("in/a", &inputs, &[]);
    let kinds = [
        ("--tumble 10s", "[0,3]\n[1]\n[2]\n[4]\n", "[6]\n"),
        ("--slide 20s/10s", "[0,3]\n[1]\n[0,3,2]\n[1]\n[2,4]\n[4]\n", "[6]\n[6]\n"),
        ("--session 7s", "[1]\n[0,3,2]\n[4]\n", "[6]\n"),
        ("--session 7s", "[1]\n[0,3,2]\n[4]\n", "[6]\n"),
    ];
    let mut all = String::new();
    for (round, (kind, closed, still_open)) in kinds.into_iter().enumerate() {
        let flags = format!("--key k --time t --lateness 6s {kind}");
        let offline = run_offline(&flags, NUMBERS, &inputs);
        assert!(offline.stderr.contains("late inputs, which are in no window: 1"), "{offline:?}");
        assert_eq!(offline.succeeded(), format!("{closed}{still_open}"), "{kind}");

        let stage = start_stage(&cluster, &flags, NUMBERS);
        all += closed;
        assert_eq!(await_samples(&cluster, "out", all.lines().count()), all, "{kind}");
        let late = inputs.lines().nth(5).unwrap().to_owned() + "\n";
        assert_eq!(await_samples(&cluster, "$late/s", round + 1), late.repeat(round + 1));
        stage.signal(Signal::TERM);
        stage.wait().succeeded();
        start_stage(&cluster, "--key k --time t --tumble 1h", NUMBERS)
            .wait()
            .exited_with(4, "stages reset s");
        cluster.run_line("stages reset s --since start --yes");
    }
}

#[test]
fn an_input_dated_far_ahead_makes_no_live_input_late() {
    let cluster = Cluster::start(1);
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
    let inputs = [("a", 1), ("b", 10 * now), ("a", now + 600), ("a", now + 1200)];
    cluster.publish("in/a", &events(&inputs), &[]);
    let stage = start_stage(&cluster, "--key k --partitions 2 --time t --tumble 1m", NUMBERS);
    assert_eq!(await_samples(&cluster, "out", 2), "[0]\n[2]\n");
    assert_eq!(cluster.replay("$late/s", &[]), "");
    stage.signal(Signal::TERM);
    assert!(stage.wait().stderr.contains("raise --max-ahead"));
}

#[test]
fn a_stage_stores_no_more_keys_than_the_next_copy_can_load() {
    let cluster = Cluster::with_config(1, "[limits]\npicks = 5");
    cluster.publish("in/a", &events(&[("a", 0), ("b", 0), ("c", 0), ("d", 0), ("a", 0)]), &[]);
    let stage = start_stage(&cluster, COUNTED, COUNT);
    let outputs = await_samples(&cluster, "out", 5);
    cluster.publish("in/a", &events(&[("e", 0)]), &[]);
    stage.wait().exited_with(4, "over 4 keys");
    start_stage(&cluster, COUNTED, COUNT).wait().exited_with(4, "over 4 keys");
    assert_eq!(cluster.replay("out", &[]), outputs);
}

#[test]
fn a_window_in_stamp_time_closes_with_no_further_input_and_a_recording_gives_the_same() {
    let cluster = Cluster::start(1);
    let _stage = start_stage(&cluster, "--tumble 300ms", NUMBERS);
    let count =
        |windows: &str| windows.lines().map(|window| window.split(',').count()).sum::<usize>();
    cluster.publish("in/a", &events(&[("a", 0); 40]), &["--rate", "50"]);
    wait_for("all windows", || count(&cluster.replay("out", &[])) == 40);
    let recording = cluster.replay("in/#", &["--json"]);
    let live = cluster.replay("out", &[]);
    assert_eq!(run_offline("--tumble 300ms", NUMBERS, &recording).succeeded(), live);
    assert!(live.lines().count() > 1);
}

#[test]
fn a_timer_fires_in_the_next_copy_with_no_further_input_and_may_remove_its_state() {
    let cluster = Cluster::start(1);
    let first = start_stage(&cluster, COUNTED, COUNT);
    cluster.publish("in/a", "{\"k\":\"b\"}\n{\"k\":\"a\"}\n{\"k\":\"a\",\"wake\":1}\n", &[]);
    await_samples(&cluster, "out", 3);
    drop(first);
    let _second = start_stage(&cluster, COUNTED, COUNT);
    await_samples(&cluster, "out", 4);
    cluster.publish("in/a", "{\"k\":\"a\"}\n{\"k\":\"b\"}\n", &[]);
    assert_eq!(await_samples(&cluster, "out", 6), "b 1\na 1\na 2\na rang at 2\na 1\nb 2\n");
}

#[test]
fn timers_in_event_time_fire_in_order_among_the_rows_of_a_table() {
    let table = "k,t,what\na,10,wake\nb,11,\nb,12,\nb,13,wake\n";
    assert_eq!(
        run_offline(&format!("{COUNTED} --time t"), COUNT, table).succeeded(),
        "a 1\nb 1\na rang at 1\nb 2\nb 3\nb rang at 3\n"
    );
}

#[test]
fn bad_inputs_and_a_window_that_keeps_failing_become_dead_letters() {
    let cluster = Cluster::start(1);
    let good = events(&[("poison", 1), ("poison", 2), ("well", 3), ("well", 60)]);
    let bad = "{\"t\":1}\n{\"k\":1,\"t\":\"noon\"}\n";
    cluster.publish("in/a", &format!("{bad}{good}"), &[]);
    let script = "while read -r line; do case $line in *poison*) exit 1 ;; esac; echo fine; done";
    let _stage = start_stage(&cluster, "--key k --time t --tumble 10s --max-attempts 2", script);
    assert_eq!(await_samples(&cluster, "out", 1), "fine\n");
    let letters = await_json(&cluster, "$dead/s", 4);
    let reasons =
        ["no \"k\" for its key", "\"noon\" is no time", "exit status: 1", "exit status: 1"];
    for ((letter, input), reason) in
        letters.iter().zip(bad.lines().chain(good.lines())).zip(reasons)
    {
        assert_eq!(letter["payload"], input);
        assert!(
            letter["attributes"]["tidings-reason"].as_str().unwrap().contains(reason),
            "{letter}"
        );
    }
    assert_eq!(letters[3]["attributes"]["tidings-window-end"], "1970-01-01T00:00:10Z");
}

#[test]
fn an_input_that_always_fails_dies_though_only_its_own_key_is_behind_it() {
    let inputs = "{\"k\":\"a\",\"poison\":1}\n{\"k\":\"a\"}\n{\"k\":\"a\"}\n";
    let output = run_offline(&format!("{COUNTED} --max-attempts 2"), COUNT, inputs);
    assert_eq!(output.stdout, "a 1\na 2\n");
    output.exited_with(1, "dead letters: 1");
}

#[test]
fn a_fallback_goes_on_with_each_keys_state() {
    let cluster = Cluster::start(1);
    let breaks_at_third =
        COUNT.replace("    case $line in", "    [ $n = 2 ] && exit 1; case $line in");
    let stage = "run s --in in/# --out out --since start --key k --protocol json --fallback";
    let program = [COUNT, "--", "/bin/sh", "-c", &breaks_at_third];
    let _stage = cluster.spawn(&Vec::from_iter(stage.split(' ').chain(program)));
    cluster.publish("in/a", &events(&[("a", 0); 3]), &[]);
    let outputs = await_json(&cluster, "out", 3);
    assert_eq!(
        [&outputs[2]["payload"], &outputs[2]["attributes"]["tidings-path"]],
        ["a 3", "fallback-1"]
    );
}

#[test]
fn workers_that_are_added_for_the_sla_keep_each_keys_order() {
    let cluster = Cluster::start(1);
    let slow = COUNT.replace("    case $line in", "    /bin/sleep 0.02; case $line in");
    let mut stage = start_stage(&cluster, &format!("{COUNTED} --sla 200ms --max-workers 4"), &slow);
    let keys = ["a", "b", "c", "d", "e"];
    cluster.publish("in/a", &events(&Vec::from_iter((0..200).map(|n| (keys[n % 5], 0)))), &[]);
    stage.next_stderr_line_with("workers: 2");
    let wanted = String::from_iter((0..200).map(|n| format!("{} {}\n", keys[n % 5], n / 5 + 1)));
    assert_eq!(await_samples(&cluster, "out", 200), wanted);
}

#[test]
fn state_far_larger_than_one_sample_goes_on_in_the_next_copy() {
    let cluster = Cluster::with_config(1, "[limits]\npayload-bytes = '64KiB'\n");
    let inputs = |round| {
        let line =
            |key| format!("{}\n", json!({ "k": key, "n": 2 * key + round, "x": "x".repeat(1500) }));
        String::from_iter((0..400).map(line))
    };
    let first = start_stage(&cluster, "--key k --window 2", NUMBERS);
    cluster.publish("in/a", &inputs(0), &[]);
    await_samples(&cluster, "out", 400);
    drop(first);
    let _second = start_stage(&cluster, "--key k --window 2", NUMBERS);
    cluster.publish("in/a", &inputs(1), &[]);
    let outputs = await_samples(&cluster, "out", 800);
    assert!(outputs.lines().skip(400).eq((0..400).map(|key| format!(
        "[{},{}]",
        2 * key,
        2 * key + 1
    ))));
}

#[test]
fn a_state_over_its_limit_makes_a_dead_letter_that_says_so() {
    let script = r#"while read -r line; do case $line in
        *big*) printf '{"state":"%03000000d"}\n' 0 ;; *) echo '[1]' ;; esac; done"#;
    run_offline(&format!("{COUNTED} --max-attempts 1"), script, "{\"k\":1}\n{\"k\":\"big\"}\n")
        .exited_with(1, "a key's state may have 2097152 bytes");
}

/// Feeds a stage 3,000 inputs that are out of order, while its copy is killed twice and then all nodes
/// are. Returns its outputs, which must equal those of an offline run but for the last `unclosed`.
fn outputs_despite_kills(flags: &str, script: &str, unclosed: usize) -> String {
    let keys = Vec::from_iter((0..20).map(|key| format!("k{key}")));
    let times =
        (0..2999).map(|n: i64| (keys[(n * n % 97 % 20) as usize].as_str(), n / 4 - n * 7 % 13));
    let inputs = events(&Vec::from_iter(times.chain([("end", 9000)])));
    let offline = run_offline(flags, script, &inputs).succeeded();
    let count = offline.lines().count() - unclosed;

    let mut cluster = Cluster::start(3);
    let mut stage = start_stage(&cluster, flags, script);
    let publisher =
        cluster.spawn(&["pub", "in/a", "--lines", "--rate", "600"]).write_stdin(inputs.as_bytes());
    for share in 1..=2 {
        await_samples(&cluster, "out", share * count / 5);
        stage.signal(Signal::KILL);
        stage = start_stage(&cluster, flags, script);
    }
    await_samples(&cluster, "out", 3 * count / 5);
    cluster.kill_all();
    stage.signal(Signal::KILL);
    cluster.restart_all();
    cluster.await_health();
    let stage = start_stage(&cluster, flags, script);
    publisher.wait().succeeded();
    await_samples(&cluster, "out", count);
    stage.signal(Signal::TERM);
    stage.wait().succeeded();
    let live = cluster.replay("out", &[]);
    assert!(live.lines().eq(offline.lines().take(count)), "the outputs differ from those offline");
    live
}

#[test]
fn sliding_windows_are_exact_though_the_copy_and_all_nodes_are_killed() {
    let windows =
        outputs_despite_kills("--key k --slide 20s/10s --time t --lateness 15s", NUMBERS, 2);
    let mut counts = BTreeMap::new();
    for number in windows.lines().flat_map(|line| serde_json::from_str::<Vec<u32>>(line).unwrap()) {
        *counts.entry(number).or_insert(0) += 1;
    }
    assert!(counts.into_iter().eq((0..2999).map(|number| (number, 2))));
}

#[test]
fn states_are_exact_though_the_copy_and_all_nodes_are_killed() {
    assert_eq!(outputs_despite_kills(COUNTED, COUNT, 0).lines().count(), 3000);
}

#[test]
fn a_best_effort_input_has_the_time_of_its_arrival() {
    let cluster = Cluster::start(1);
    let echo_time = r#"/bin/sed -u -E 's/.*"time":("[^"]*").*/[\1]/'"#;
    let _stage = start_stage(&cluster, COUNTED, echo_time).wait_for_stderr("active");
    wait_for("an output", || {
        cluster.publish("in/a", r#"{"k":"a"}"#, &["--reliability", "best-effort"]);
        !cluster.replay("out", &[]).is_empty()
    });
    let output = &await_json(&cluster, "out", 1)[0];
    let time: Timestamp = output["payload"].as_str().unwrap().parse().unwrap();
    let stored: Stamp = output["stamp"].as_str().unwrap().parse().unwrap();
    assert!(stored.time() < time + Duration::from_secs(60), "{output}");
}

#[test]
fn the_dead_letters_of_a_window_keep_their_attributes() {
    let cluster = Cluster::start(1);
    let fails_on_poison =
        "while read -r line; do case $line in *poison*) exit 1; esac; echo ok; done";
    let _stage = start_stage(&cluster, "--key k --tumble 200ms --max-attempts 2", fails_on_poison);
    cluster.publish("in/a", "fine", &["-a", "k=a"]);
    await_samples(&cluster, "out", 1);
    cluster.publish("in/a", "poison", &["-a", "k=b", "-a", "trace=7f"]);
    let attributes = &await_json(&cluster, "$dead/s", 1)[0]["attributes"];
    assert_eq!([&attributes["k"], &attributes["trace"]], ["b", "7f"]);
}

#[test]
fn a_key_that_would_be_rounded_is_a_dead_letter_and_no_other_keys_neighbour() {
    let inputs = [r#"{"k":9223372036854775807,"n":1}"#, r#"{"k":18446744073709551615,"n":2}"#];
    let run = run_offline("--key k --tumble 1s", NUMBERS, &inputs.join("\n"));
    assert_eq!(run.stdout, "[1]\n");
    run.exited_with(1, "send it as a string");
}

#[test]
fn a_recordings_attributes_count_offline_with_no_key_too() {
    let recorded = |region| json!({ "topic": "in", "cursor": "", "payload": region, "attributes": { "r": region } });
    let recording = format!("{}\n{}\n", recorded("eu"), recorded("us"));
    assert_eq!(run_offline("--filter r='eu'", "/bin/cat", &recording).succeeded(), "eu\n");
}

#[test]
fn flags_that_cannot_work_together_are_refused_with_the_cause() {
    let cases = [
        ("--partitions 2", "--key"),
        ("--key k --partitions 0", "1..=256"),
        ("--key a+b", "bad --key"),
        ("--tumble 1s --session 1s", "cannot be used with"),
        ("--tumble 0s", "above zero"),
        ("--slide 1m", "as in 1m/10s"),
        ("--slide 1s/1m", "longer than its windows"),
        ("--tumble 1s --window 2", "do not go with --tumble"),
        ("--key k --time t", "--time and --lateness need"),
        ("--lateness 1s", "--time and --lateness need"),
        ("--key k --protocol json --checkpoint-every 1s", "does not go with --key"),
        ("--out a/{k", "a field is written as"),
        ("--out a/+/{k}", "wildcard"),
    ];
    for (flags, cause) in cases {
        run_offline(flags, NUMBERS, "").exited_with(2, cause);
    }
}
