//! `pub --id`: a sample with an id is stored once for its topic.

use serde_json::{Value, json};

use super::{feed, json, restart_everything, run, samples, text, time_of};
use crate::rig::{Cluster, data_file, wait_for};

#[test]
fn a_repeat_gets_the_first_stamp_through_any_broker_and_after_all_nodes_are_killed() {
    let mut cluster = Cluster::start(3);
    let first = json(&cluster, "pub orders paid --id 7 --broker n1");
    assert_eq!([&first["duplicate"], &first["stored"]], [&json!(false), &json!(1)]);
    let assert_is_repeat = |cluster: &Cluster, broker| {
        let repeat = json(cluster, &format!("pub orders paid --id 7 --broker {broker}"));
        assert_eq!([&repeat["duplicate"], &repeat["stored"]], [&json!(true), &json!(0)]);
        assert_eq!(repeat["stamp"], first["stamp"]);
    };
    assert_is_repeat(&cluster, "n2");
    restart_everything(&mut cluster);
    assert_is_repeat(&cluster, "n3");
    run(&cluster, "pub orders paid --id 7").exited_with(0, "duplicate");
    assert_eq!(cluster.replay("orders", &[]), "paid\n");
}

#[test]
fn an_id_with_other_content_is_refused_and_counts_for_one_topic() {
    let cluster = Cluster::start(1);
    let first = json(&cluster, "pub orders paid --id 7");
    run(&cluster, "pub orders void --id 7").exited_with(4, text(&first["stamp"]));
    run(&cluster, "pub orders paid --id 7 -a by=card").exited_with(4, text(&first["stamp"]));
    assert_eq!(json(&cluster, "pub refunds void --id 7")["duplicate"], false);
    assert_eq!(cluster.replay("#", &["-v"]), "orders paid\nrefunds void\n");
}

#[test]
fn a_second_import_stores_only_the_new_lines_in_each_topics_order() {
    let cluster = Cluster::start(3);
    let file = data_file("quakes.jsonl");
    let all = std::fs::read_to_string(&file).unwrap();
    let start: String = all.split_inclusive('\n').take(100).collect();
    let import = "pub quakes/{net} --lines --id {id}";
    feed(&cluster, import, start).exited_with(0, "100 stored");
    run(&cluster, &format!("{import} --file {file}")).exited_with(0, "1607 stored, 100 duplicates");
    let again = json(&cluster, &format!("{import} --file {file}"));
    assert_eq!([&again["stored"], &again["duplicates"]], [0, 1707]);

    let net_of = |line: &&str| serde_json::from_str::<Value>(line).unwrap()["net"].to_string();
    let by_topic = |text: &str| {
        let mut lines = Vec::from_iter(text.lines());
        lines.sort_by_cached_key(net_of);
        lines.join("\n")
    };
    assert!(by_topic(&cluster.replay("quakes/#", &[])) == by_topic(&all));
}

#[test]
fn a_line_without_its_id_or_with_a_used_one_stops_pub_with_its_number() {
    let cluster = Cluster::start(1);
    let publish = |input| feed(&cluster, "pub t --lines --id o-{n}", input);
    publish("{\"n\":1}\n{\"n\":1}\n\n{}\n{\"n\":2}\n")
        .exited_with(2, "line 4: it has no \"n\" for the id; 1 stored, 1 duplicate");
    publish("{\"n\":\"\"}").exited_with(2, "line 1: its \"n\" is blank");
    publish("plain").exited_with(2, "the id needs the field \"n\", and it is not JSON");
    publish("{\"n\":1}\n{\"n\":1,\"more\":true}").exited_with(4, "line 2: ");
    assert_eq!(cluster.replay("t", &[]), "{\"n\":1}\n");
}

#[test]
fn an_id_is_remembered_for_its_topics_dedup_window() {
    let cluster = Cluster::start(1);
    run(&cluster, "history set 'brief/#' --dedup 1s").succeeded();
    json(&cluster, "pub usual . --id a");
    json(&cluster, "pub brief/t . --id a");
    wait_for("the window to end", || json(&cluster, "pub brief/t . --id a")["duplicate"] == false);
    let [first, second] = samples(&cluster, "brief/t").try_into().unwrap();
    assert!((time_of(&second["stamp"]) - time_of(&first["stamp"])).as_millis() >= 1000);
    assert_eq!(json(&cluster, "pub usual . --id a")["duplicate"], true);
}

#[test]
fn at_the_limit_on_ids_a_publish_is_refused_and_none_is_forgotten() {
    let cluster = Cluster::with_config(1, "[limits]\nids = 3\n");
    let lines = "{\"n\":1}\n{\"n\":2}\n{\"n\":3}\n";
    feed(&cluster, "pub t --lines --id {n}", lines).succeeded();
    run(&cluster, "pub t fourth --id 4").exited_with(4, "limits.ids");
    feed(&cluster, "pub t --lines --id {n}", lines).exited_with(0, "0 stored, 3 duplicates");
    run(&cluster, "pub t plain").succeeded();
    assert_eq!(cluster.replay("t", &[]), format!("{lines}plain\n"));
}
