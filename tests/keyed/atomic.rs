//! `pub --lines --atomic`: all of the lines are stored, or none.

use std::io::Write;

use super::{add_user, feed, json, run, samples, spawn, text};
use crate::rig::Cluster;

const TRANSFER: &str = "{\"to\":\"a\"}\n{\"to\":\"b\"}\n{\"to\":\"c\"}\n";

#[test]
fn a_batch_on_several_topics_is_stored_once_under_its_id() {
    let cluster = Cluster::start(3);
    let publish = |input| feed(&cluster, "pub ledger/{to} --lines --atomic --id t-1", input);
    publish(TRANSFER).exited_with(0, "3 stored");
    publish(TRANSFER).exited_with(0, "0 stored, 3 duplicates");
    publish("{\"to\":\"a\"}\n").exited_with(4, "id");
    publish("\n").exited_with(0, "0 stored");
    let topics = samples(&cluster, "#").into_iter().map(|mut sample| sample["topic"].take());
    assert_eq!(Vec::from_iter(topics), ["ledger/a", "ledger/b", "ledger/c"]);
}

#[test]
fn the_lines_of_a_batch_on_one_topic_may_have_ids_of_their_own() {
    let cluster = Cluster::start(1);
    let publish = |input: &str| feed(&cluster, "pub ledger --lines --atomic --id {to}", input);
    publish(&TRANSFER.repeat(2)).exited_with(2, "twice");
    publish(TRANSFER).exited_with(0, "3 stored");
    publish(TRANSFER).exited_with(0, "3 duplicates");
    publish(&format!("{TRANSFER}{{\"to\":\"d\"}}")).exited_with(4, "stored before");
    assert_eq!(cluster.replay("#", &[]), TRANSFER);
}

#[test]
fn one_bad_or_forbidden_line_stores_nothing() {
    let cluster = Cluster::start(1);
    let publish = |flags: &str, last: &str| {
        let line = format!("pub ledger/{{to}} --lines --atomic {flags}");
        feed(&cluster, &line, format!("{TRANSFER}{last}"))
    };
    publish("", "{}").exited_with(2, "line 4: it has no \"to\" for the topic; nothing was stored");
    publish("", "{\"to\":").exited_with(2, "line 4: ");
    publish("", "{\"to\":\"#\"}").exited_with(2, "line 4: bad topic");
    publish("--if-last none", "").exited_with(2, "line 2: its topic is not that of the first");
    let ann = add_user(&cluster, "ann", "--publish ledger/a --publish ledger/b");
    publish(&ann, "").exited_with(4, "may not publish on \"ledger/c\"");
    assert_eq!(cluster.replay("#", &[]), "");
}

#[test]
fn a_condition_is_for_the_whole_batch_whose_last_stamp_the_next_one_needs() {
    let cluster = Cluster::start(1);
    let append = |last: &str| format!("pub cart 'a\nb' --lines --atomic --if-last {last}");
    let last = json(&cluster, &append("none"))["stamp"].take();
    run(&cluster, &append("none")).exited_with(4, text(&last));
    run(&cluster, &append(text(&last))).succeeded();
    assert_eq!(cluster.replay("cart", &[]), "a\nb\na\nb\n");
}

#[test]
fn a_batch_may_fill_the_limit_and_endless_input_is_refused() {
    let cluster = Cluster::with_config(1, "[limits]\npayload-bytes = '128 KiB'\n");
    let kilobyte = format!("{:1024}\n", 0);
    for (line, limit) in [(kilobyte.as_str(), "limits.payload-bytes"), ("x\n", "100000 lines")] {
        let mut publisher = spawn(&cluster, "pub t --lines --atomic");
        let mut input = publisher.child.stdin.take().unwrap();
        while input.write_all(line.repeat(1000).as_bytes()).is_ok() {}
        publisher.wait().exited_with(4, limit);
    }
    assert_eq!(cluster.replay("t", &[]), "");
    feed(&cluster, "pub t --lines --atomic", kilobyte.repeat(128)).exited_with(0, "128 stored");
}
