//! `pub --if-last`: a sample is stored only if its topic's last conditional write is the expected one.

use serde_json::Value;

use super::{json, restart_everything, run, spawn, text};
use crate::rig::Cluster;

#[test]
fn a_condition_follows_the_last_conditional_write_and_a_failure_gives_its_stamp() {
    let mut cluster = Cluster::start(1);
    let first = json(&cluster, "pub account opened --if-last none")["stamp"].take();
    run(&cluster, "pub account again --if-last none").exited_with(4, text(&first));
    run(&cluster, "pub account remark").succeeded();
    let after_first = format!("pub account paid --if-last {}", text(&first));
    let second = json(&cluster, &after_first)["stamp"].take();

    restart_everything(&mut cluster);
    let stale = run(&cluster, &format!("{after_first} --json"));
    assert_eq!(serde_json::from_str::<Value>(&stale.stdout).unwrap()["current"], second);
    stale.exited_with(4, text(&second));
    run(&cluster, &format!("pub other . --if-last {}", text(&first))).exited_with(4, "other");
    assert_eq!(cluster.replay("#", &[]), "opened\nremark\npaid\n");
}

#[test]
fn of_rivals_on_three_brokers_just_one_wins() {
    let cluster = Cluster::start(3);
    let rivals = Vec::from_iter((0..6).map(|rival| {
        spawn(&cluster, &format!("pub seat {rival} --if-last none --broker n{}", rival % 3 + 1))
    }));
    let mut statuses = Vec::from_iter(rivals.into_iter().map(|rival| rival.wait().status));
    let winner = statuses.iter().position(|&status| status == 0).unwrap();
    statuses.sort();
    assert_eq!(statuses, [0, 4, 4, 4, 4, 4]);
    assert_eq!(cluster.replay("seat", &[]), format!("{winner}\n"));
}

#[test]
fn a_repeat_with_an_id_succeeds_although_its_condition_no_longer_holds() {
    let cluster = Cluster::start(1);
    let line = "pub account opened --if-last none --id open";
    let first = json(&cluster, line);
    let repeat = json(&cluster, line);
    assert!(repeat["duplicate"] == true && repeat["stamp"] == first["stamp"], "{repeat}");
}
