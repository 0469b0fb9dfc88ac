//! Stages whose partitions are shared by several copies, and copies that are steered as by an agent.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::Value;
use tidings_client::{Client, Error, Timestamp};
use tidings_stage::{
    Assignment, Control, Destination, InputEdge, Log, Plan, Role, Source, TopicTemplate,
    run_controlled,
};
use tokio::task::JoinHandle;

use crate::rig::{Cluster, Process, TIMEOUT, numbered_lines, wait_for};

const KEYS: u32 = 40;
/// With `/bin/cat`, these flags pair each input with the one before it of the same key. So a lost, repeated or
/// stale state shows in the outputs.
const PAIRS: &str = "--key k --window 2";

fn input(number: u32) -> String {
    format!(r#"{{"k":"k{}","n":{number}}}"#, number % KEYS)
}

fn inputs(numbers: Range<u32>) -> String {
    numbers.map(|number| input(number) + "\n").collect()
}

/// What [`PAIRS`] makes of these inputs, if it begins with no state.
fn pairs(numbers: Range<u32>) -> String {
    let pair =
        |number: u32| match number.checked_sub(KEYS).filter(|before| numbers.contains(before)) {
            Some(before) => format!("[{},{}]\n", input(before), input(number)),
            None => format!("[{}]\n", input(number)),
        };
    numbers.clone().map(pair).collect()
}

fn sorted(lines: &str) -> Vec<&str> {
    let mut lines = Vec::from_iter(lines.lines());
    lines.sort_unstable();
    lines
}

/// Starts a copy of the stage `s`, which runs `script` on `in` and publishes on `out`.
fn start_script(cluster: &Cluster, flags: &str, script: &str) -> Process {
    let line = format!("run s --in in --out out --since start {flags} -- /bin/sh -c");
    cluster.spawn(&Vec::from_iter(line.split_whitespace().chain([script])))
}

fn start_copy(cluster: &Cluster, flags: &str) -> Process {
    start_script(cluster, flags, "exec /bin/cat")
}

fn publish(cluster: &Cluster, lines: &str) {
    cluster.publish("in", lines, &["--publisher", "one"]);
}

fn await_outputs(cluster: &Cluster, count: usize) {
    cluster.run_line(&format!("sub out --since start --count {count} --timeout 60s"));
}

/// Waits for as many outputs as are `wanted`, and asserts that they are just those, in any order.
#[track_caller]
fn assert_outputs(cluster: &Cluster, wanted: &str) {
    await_outputs(cluster, wanted.lines().count());
    let outputs = cluster.replay("out", &[]);
    let (outputs, wanted) = (sorted(&outputs), sorted(wanted));
    let difference = outputs.iter().zip(&wanted).find(|(output, wanted)| output != wanted);
    assert_eq!((outputs.len(), difference), (wanted.len(), None));
}

/// Waits until every partition is held, and the copies hold these numbers of them, in rising order.
fn await_shares(cluster: &Cluster, wanted: &[usize]) {
    wait_for(&format!("shares of {wanted:?}"), || {
        let stage = cluster.json(&["stages"])[0].clone();
        let mut held = BTreeMap::<String, usize>::new();
        for partition in stage["partitions"].as_array().into_iter().flatten() {
            *held.entry(partition["active"]["copy"].to_string()).or_default() += 1;
        }
        let mut shares = Vec::from_iter(held.into_values());
        shares.sort_unstable();
        !stage["active"].is_null() && shares == wanted
    });
}

fn stop(copy: Process) {
    copy.signal(Signal::TERM);
    copy.wait().succeeded();
}

#[test]
fn three_copies_share_partitions_with_exact_results_while_copies_and_nodes_are_killed_and_frozen() {
    let mut cluster = Cluster::start(3);
    let flags = format!("{PAIRS} --partitions 8");
    let [first, second, third] = [(); 3].map(|()| start_copy(&cluster, &flags));
    await_shares(&cluster, &[2, 3, 3]);
    let mut published = 0;
    let mut under_load = |cluster: &mut Cluster, fault: &mut dyn FnMut(&mut Cluster)| {
        let publisher = cluster
            .spawn(&["pub", "in", "--lines", "--rate", "500", "--publisher", "one"])
            .write_stdin(inputs(published..published + 600).as_bytes());
        await_outputs(cluster, published as usize + 100);
        fault(cluster);
        publisher.wait().succeeded();
        published += 600;
        await_outputs(cluster, published as usize);
    };
    under_load(&mut cluster, &mut |_| first.signal(Signal::KILL));
    await_shares(&cluster, &[4, 4]);
    let fourth = start_copy(&cluster, &format!("{flags} --hot"));
    under_load(&mut cluster, &mut |_| second.signal(Signal::STOP));
    under_load(&mut cluster, &mut |_| second.signal(Signal::CONT));
    await_shares(&cluster, &[2, 3, 3]);
    under_load(&mut cluster, &mut |cluster| cluster.kill(0));
    cluster.restart(0);
    cluster.await_health();
    under_load(&mut cluster, &mut |cluster| cluster.signal(1, Signal::STOP));
    cluster.signal(1, Signal::CONT);
    cluster.await_health();
    under_load(&mut cluster, &mut |cluster| {
        cluster.kill_all();
        cluster.restart_all();
    });
    await_shares(&cluster, &[2, 3, 3]);
    for copy in [second, third, fourth] {
        stop(copy);
    }
    assert_outputs(&cluster, &pairs(0..published));
}

#[test]
fn partitions_move_with_their_state_and_a_copy_runs_programs_only_for_those_that_it_holds() {
    let cluster = Cluster::start(1);
    let flags = format!("{PAIRS} --partitions 4");
    let first = start_copy(&cluster, &flags);
    publish(&cluster, &inputs(0..100));
    await_outputs(&cluster, 100);
    let started = cluster.file("started");
    let second = start_script(&cluster, &flags, &format!("echo >> {started}; exec /bin/cat"));
    await_shares(&cluster, &[2, 2]);
    publish(&cluster, &inputs(100..200));
    assert_outputs(&cluster, &pairs(0..200));
    assert_eq!(std::fs::read_to_string(&started).unwrap(), "\n\n");
    wait_for("the keys", || cluster.json(&["stages"])[0]["keys"] == KEYS);
    let table = cluster.run_line("stages");
    for cell in ["2 copies", "partitions 0,2", "partitions 1,3"] {
        assert!(table.contains(cell), "{table}");
    }
    stop(first);
    publish(&cluster, &inputs(200..300));
    assert_outputs(&cluster, &pairs(0..300));
    stop(second);
}

#[test]
fn a_reset_clears_every_partition_stops_the_copies_and_may_be_repeated() {
    let cluster = Cluster::start(1);
    let flags = format!("{PAIRS} --partitions 4");
    let copy = start_copy(&cluster, &flags);
    publish(&cluster, &inputs(0..100));
    await_outputs(&cluster, 100);
    cluster.run(&["stages", "reset", "t", "--yes"]).exited_with(2, "no stage");
    cluster
        .run(&["stages", "reset", "s", "--since", "2200-01-01", "--yes"])
        .exited_with(4, "future");
    await_shares(&cluster, &[4]);

    // This is as far as an interrupted reset may have come.
    cluster.run_line("subscriptions delete s@2of4 --yes");
    copy.wait().exited_with(4, "has been reset, changed or deleted");
    start_copy(&cluster, &flags).wait().exited_with(4, "tidings stages reset s");
    for _ in 0..2 {
        cluster.run_line("stages reset s --since start --yes");
    }
    let copy = start_copy(&cluster, &format!("{PAIRS} --partitions 3"));
    assert_outputs(&cluster, &pairs(0..100).repeat(2));
    assert_eq!(cluster.json(&["subscriptions", "list"]).as_array().unwrap().len(), 3);

    cluster.run_line("stages reset s");
    copy.wait().exited_with(4, "start it again");
    publish(&cluster, &inputs(100..200));
    let _copy = start_copy(&cluster, PAIRS);
    assert_outputs(&cluster, &(pairs(0..100).repeat(2) + &pairs(100..200)));
}

#[test]
fn a_copy_with_other_settings_is_refused_and_disturbs_nothing() {
    let cluster = Cluster::start(1);
    let user = cluster.file("ann.toml");
    cluster.run_line(&format!(
        "user add ann --subscribe in --publish out --publish $dead/s --out {user}"
    ));
    let copy = start_copy(&cluster, &format!("{PAIRS} --partitions 4 --context {user}"))
        .wait_for_stderr("subscribed");
    for flags in [
        "--key k --window 2 --partitions 8",
        "--key k --window 2 --partitions 2 --update",
        "--key k --window 2",
        "--key n --window 2 --partitions 4",
        "--key k --tumble 1m --partitions 4",
    ] {
        let refused = start_copy(&cluster, flags).wait();
        assert!(refused.stderr.contains("tidings stages reset s"), "{refused:?}");
        refused.exited_with(4, "has --key k --partitions 4 --window 2");
    }
    publish(&cluster, &inputs(0..100));
    assert_outputs(&cluster, &pairs(0..100));
    stop(copy);
}

/// A script that passes each input on, but fails on the numbers 30 to 39 until the file `mended` exists.
fn failing_script(cluster: &Cluster) -> String {
    let mended = cluster.file("mended");
    format!(
        "while read -r line; do case $line in *'\"n\":3'?'}}') [ -e {mended} ] || exit 1;; esac; echo \"$line\"; done"
    )
}

/// Has a running stage of [`failing_script`] make dead letters, redrives them, and deletes the stage.
fn assert_redriven_once_and_deleted(cluster: &Cluster) {
    publish(cluster, &inputs(0..100));
    cluster.run_line("sub $dead/s --since start --count 10 --timeout 60s");
    std::fs::write(cluster.file("mended"), "").unwrap();
    for count in [10, 0] {
        let redriven = cluster.json(&["subscriptions", "redrive", "s"]);
        assert_eq!([&redriven["count"], &redriven["removed"]], [count, 0]);
    }
    assert_outputs(cluster, &inputs(0..100));
    cluster.run_line("subscriptions delete s --yes");
    assert_eq!(cluster.json(&["subscriptions", "list"]), Value::Array(Vec::new()));
}

#[test]
fn the_dead_letters_of_all_partitions_are_redriven_once_and_the_stage_is_deleted_whole() {
    let cluster = Cluster::start(1);
    let flags = "--key k --partitions 4 --max-attempts 2";
    let copy = start_script(&cluster, flags, &failing_script(&cluster));
    assert_redriven_once_and_deleted(&cluster);
    copy.wait().exited_with(4, "deleted");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn partitions_with_no_key_take_each_input_once_and_get_their_own_dead_letters_back() {
    let cluster = Cluster::start(1);
    let plan = Plan { partitions: 4, max_attempts: 2, ..plan_of(&failing_script(&cluster)) };
    let copy = start_controlled(&cluster.client().await, &plan, &Control::default());
    assert_redriven_once_and_deleted(&cluster);
    assert!(matches!(copy.await.unwrap(), Err(Error::Fenced(_))));
}

#[test]
fn windows_in_stamp_time_close_in_every_partition_with_no_further_input() {
    let cluster = Cluster::start(1);
    let _copy =
        start_copy(&cluster, "--key k --partitions 4 --tumble 1s").wait_for_stderr("subscribed");
    publish(&cluster, &inputs(0..KEYS));
    assert_outputs(&cluster, &pairs(0..KEYS));
}

fn plan_of(script: &str) -> Plan {
    let command = ["/bin/sh", "-c", script].map(Into::into).into();
    let mut plan = Plan::new("s", command, Log::new(|_| {}));
    plan.patterns = vec!["in".into()];
    plan.destinations = vec![Destination::new(TopicTemplate::parse("out").unwrap())];
    plan
}

/// Assigns partition 0.
fn assigned(preference: u8, is_hot: bool) -> BTreeMap<u32, Assignment> {
    BTreeMap::from([(0, Assignment { preference, is_hot })])
}

/// Runs a copy on the test's runtime, whose other thread goes on while the test waits for a command.
fn start_controlled(
    client: &Client,
    plan: &Plan,
    control: &Control,
) -> JoinHandle<Result<(), Error>> {
    let (client, plan, control) = (client.clone(), plan.clone(), control.clone());
    let source =
        Source { filter: None, since: Some((Timestamp::START, String::new())), update: false };
    tokio::spawn(async move { run_controlled(&client, plan, source, &control).await })
}

/// Waits until the copy has this role and this many workers.
fn await_role(control: &Control, role: Role, workers: usize) {
    wait_for(&format!("the role {role:?}"), || {
        let total = control.measurements().total();
        (total.role, total.workers) == (role, workers)
    });
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_replica_is_switched_between_cold_and_hot_and_takes_over_with_the_keyed_state() {
    let cluster = Cluster::start(1);
    let client = cluster.client().await;
    let plan = Plan { key: Some("k".into()), window: Some(2), ..plan_of("exec /bin/cat") };
    let [first, second] = [2, 1].map(|preference| Control::new(assigned(preference, false)));
    let first_task = start_controlled(&client, &plan, &first);
    publish(&cluster, &inputs(0..100));
    await_outputs(&cluster, 100);
    let second_task = start_controlled(&client, &plan, &second);
    for (is_hot, role) in [(false, Role::Cold), (true, Role::Hot)].repeat(2) {
        second.assign(assigned(1, is_hot));
        await_role(&second, role, is_hot.into());
    }
    publish(&cluster, &inputs(100..200));
    wait_for("the counts", || first.measurements().total().counts.inputs == 200);
    wait_for("work on standby", || !second.measurements().total().standby_busy.is_zero());

    first_task.abort();
    await_role(&second, Role::Active, 1);
    publish(&cluster, &inputs(200..300));
    wait_for("the counts", || second.measurements().total().counts.outputs == 100);

    // A holder that is no longer assigned goes on until another has loaded the keys.
    second.assign(BTreeMap::new());
    publish(&cluster, &inputs(300..400));
    await_outputs(&cluster, 400);
    let first_task = start_controlled(&client, &plan, &first);
    await_role(&second, Role::Absent, 0);
    publish(&cluster, &inputs(400..500));
    assert_outputs(&cluster, &pairs(0..500));
    for (control, task) in [(first, first_task), (second, second_task)] {
        control.stop();
        task.await.unwrap().unwrap();
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn an_at_most_once_input_that_a_failed_copy_had_begun_is_not_given_to_the_next() {
    let cluster = Cluster::start(1);
    let client = cluster.client().await;
    let begun = cluster.file("begun");
    let edge =
        InputEdge { patterns: vec!["in".into()], is_at_most_once: true, ..InputEdge::default() };
    let start = |script: &str| {
        let plan = Plan { edges: vec![edge.clone()], ..plan_of(script) };
        start_controlled(&client, &plan, &Control::new(assigned(1, false)))
    };
    let failing = start(&format!("read n; : > {begun}; exec /bin/sleep 60"));
    publish(&cluster, "lost\n");
    wait_for("the program to begin", || std::fs::exists(&begun).unwrap());
    failing.abort();
    let _next = start("exec /bin/cat");
    publish(&cluster, &numbered_lines(0..500));
    await_outputs(&cluster, 500);
    assert_eq!(cluster.replay("out", &[]), numbered_lines(0..500));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn an_input_that_misses_its_deadline_is_dropped_or_rerouted_and_counted() {
    let cluster = Cluster::start(1);
    let client = cluster.client().await;
    let deadline = Duration::from_millis(500);
    let edge = |topic: &str, deadline, fallback: Option<&str>| InputEdge {
        patterns: vec![topic.into()],
        deadline: Some(deadline),
        fallback: fallback.map(Into::into),
        ..InputEdge::default()
    };
    let plan = Plan {
        patterns: ["dropped", "rerouted", "in"].map(Into::into).into(),
        edges: vec![
            edge("dropped", deadline, None),
            edge("rerouted", deadline, Some("missed")),
            edge("in", TIMEOUT, None),
        ],
        ..plan_of("exec /bin/cat")
    };
    for (topic, lines) in [("dropped", "1\n2\n"), ("rerouted", "3\n"), ("in", "4\n")] {
        cluster.publish(topic, lines, &[]);
    }
    let stored = Instant::now();
    wait_for("the deadline to pass", || stored.elapsed() > 2 * deadline);
    let control = Control::new(assigned(1, false));
    let _copy = start_controlled(&client, &plan, &control);
    wait_for("the counts", || control.measurements().total().counts.inputs == 4);
    let counts = control.measurements().total().counts;
    assert_eq!((counts.inputs_by_edge, counts.expired_by_edge), (vec![2, 1, 1], vec![2, 1]));
    assert_eq!([cluster.replay("out", &[]), cluster.replay("missed", &[])], ["4\n", "3\n"]);
}
