//! `pub --delay`, `--deliver-at` and `--cron`, and `tidings schedules`.

use std::time::{Duration, SystemTime};

use serde_json::Value;
use tidings_client::Timestamp;

use super::{
    add_user, cluster_with_clock, feed, first_sample, json, json_lines, jump_ahead, run, samples,
    text, time_of,
};
use crate::rig::{Cluster, FAST_MAINTENANCE, wait_for};

const MINUTE: Duration = Duration::from_secs(60);

/// The names of the pending schedules. `flags` go to `schedules list`.
fn pending(cluster: &Cluster, flags: &str) -> Vec<String> {
    let all = json(cluster, &format!("schedules list {flags}"));
    all.as_array().unwrap().iter().map(|one| text(&one["name"]).to_owned()).collect()
}

#[track_caller]
fn assert_not_early(sample: &Value) {
    assert!(time_of(&sample["stamp"]) >= time_of(&sample["attributes"]["tidings-due"]), "{sample}");
}

#[test]
fn a_delayed_sample_fires_no_earlier_than_it_is_due_with_its_attributes_and_qos() {
    let cluster = Cluster::start(1);
    let before = time_of(&json(&cluster, "pub tick .")["stamp"]);
    let made = json(&cluster, "pub reminders cart --delay 500ms --schedule c -a n=1 --priority 7");
    assert!(made["schedule"] == "c" && made["stamp"].is_null(), "{made}");
    assert!((time_of(&made["due"]) - before).as_millis() >= 500);
    let fired = first_sample(&cluster, "reminders");
    assert_not_early(&fired);
    let attributes = &fired["attributes"];
    assert!(fired["payload"] == "cart" && fired["priority"] == 7 && attributes["n"] == 1);
    assert!(attributes["tidings-schedule"] == "c" && attributes["tidings-due"] == made["due"]);
    run(&cluster, "schedules cancel c").exited_with(2, "it has fired");
}

#[test]
fn every_schedule_fires_once_although_a_node_is_killed() {
    let mut cluster = Cluster::start(3);
    let lines: String = (0..60).map(|n| format!("{{\"n\":{n}}}\n")).collect();
    feed(&cluster, "pub due --lines --delay 1s --schedule s{n} --rate 100", &lines)
        .exited_with(0, "60 scheduled");
    cluster.kill(0);
    wait_for("all to fire", || pending(&cluster, "").is_empty());
    let fired = samples(&cluster, "due");
    let mut numbers = Vec::new();
    for sample in &fired {
        assert_not_early(sample);
        numbers.push(text(&sample["attributes"]["tidings-schedule"])[1..].parse::<u32>().unwrap());
    }
    numbers.sort();
    assert_eq!(numbers, Vec::from_iter(0..60));
}

#[test]
fn a_replaced_or_cancelled_schedule_never_fires() {
    let mut cluster = cluster_with_clock("");
    cluster.run_line("pub t/a old --delay 5m --schedule replaced");
    cluster.run_line("pub t/b new --delay 6m --schedule replaced");
    cluster.run_line("pub t/c unwanted --delay 5m --schedule cancelled");
    assert_eq!(pending(&cluster, ""), ["cancelled", "replaced"]);
    run(&cluster, "schedules cancel cancelled").exited_with(0, "in time");
    run(&cluster, "schedules cancel cancelled").exited_with(2, "no schedule \"cancelled\"");
    assert_eq!(cluster.replay("t/#", &[]), "");
    jump_ahead(&mut cluster, 10 * MINUTE);
    wait_for("it to fire", || pending(&cluster, "").is_empty());
    assert_eq!(cluster.replay("t/#", &["-v"]), "t/b new\n");
}

#[test]
fn pub_prints_the_name_of_a_schedule_that_was_given_none() {
    let cluster = Cluster::start(1);
    let printed = cluster.run_line("pub t . --delay 1h")
        + &feed(&cluster, "pub t --lines --delay 1h", "a\nb\n").succeeded();
    let mut names = Vec::from_iter(printed.lines());
    names.sort();
    assert!(names.len() == 3 && names == pending(&cluster, ""), "{names:?}");
    assert!(cluster.run_line("schedules list").contains(names[2]));
    assert_eq!(cluster.run_line("pub t . --delay 1h --schedule own"), "");

    let first = json(&cluster, "pub t . --delay 1h --id once");
    let repeat = json(&cluster, "pub t . --delay 1h --id once");
    assert!(repeat["duplicate"] == true && repeat["schedule"] == first["schedule"], "{repeat}");
    assert_eq!(pending(&cluster, "").len(), 5);
}

#[test]
fn a_time_or_a_cron_line_is_read_in_its_zone_and_a_duration_counts_forward() {
    let cluster = Cluster::start(1);
    let due = |flags: &str| json(&cluster, &format!("pub t . {flags}"))["due"].take();
    let local = due("--deliver-at '2100-07-01 9am' --time-zone Europe/Berlin");
    assert_eq!(local, "2100-07-01T07:00:00.000000000Z");
    let now = Timestamp::from(SystemTime::now());
    assert!(time_of(&due("--deliver-at 10m")) > now + 9 * MINUTE);
    let daily = due("--cron '0 6 * * *' --time-zone Asia/Kolkata --schedule ~daily");
    assert!(text(&daily).ends_with("T00:30:00.000000000Z"), "{daily}");
    let listed = &json(&cluster, "schedules list")[2];
    assert!(listed["cron"] == "0 6 * * *" && listed["time_zone"] == "Asia/Kolkata", "{listed}");
    assert!(listed["topic"] == "t" && listed["due"] == daily, "{listed}");

    run(&cluster, "pub t late --deliver-at 2020-01-01").exited_with(0, "has passed");
    assert_eq!(first_sample(&cluster, "t")["payload"], "late");
}

#[test]
fn a_repeating_schedule_accounts_for_each_due_time_until_it_is_cancelled() {
    let cluster = Cluster::start(1);
    run(&cluster, "pub beat . --cron '* * * * * *' --schedule beat").succeeded();
    let fired = json_lines(&cluster, "sub beat --since start --count 2 --timeout 60s");
    let due = |nth: usize| time_of(&fired[nth]["attributes"]["tidings-due"]);
    assert_eq!(fired[1]["attributes"]["tidings-missed"], (due(1) - due(0)).as_secs() - 1);
    assert_not_early(&fired[1]);
    cluster.run_line("schedules cancel beat");
    assert!(pending(&cluster, "").is_empty());
}

#[test]
fn after_an_outage_a_one_off_fires_late_and_a_repeating_one_says_how_many_it_missed() {
    let mut cluster = cluster_with_clock("");
    cluster.run_line("pub once fresh --delay 5m --lifespan 10m");
    // The line is first due in about half an hour, so the jump ends well between two due times.
    let minute = ((Timestamp::from(SystemTime::now()) - Timestamp::START).as_secs() / 60 + 30) % 60;
    let hourly = json(&cluster, &format!("pub hourly . --cron '{minute} * * * *' --schedule h"));
    jump_ahead(&mut cluster, 180 * MINUTE);

    // The sample is still there, so its lifespan began when it fired.
    let late = first_sample(&cluster, "once");
    assert!(time_of(&late["stamp"]) - time_of(&late["attributes"]["tidings-due"]) > 170 * MINUTE);
    assert_eq!(first_sample(&cluster, "hourly")["attributes"]["tidings-missed"], 2);
    let next = time_of(&json(&cluster, "schedules list")[0]["due"]);
    assert_eq!(next, time_of(&hourly["due"]) + 180 * MINUTE);
    assert_eq!([samples(&cluster, "once").len(), samples(&cluster, "hourly").len()], [1, 1]);
    jump_ahead(&mut cluster, 195 * MINUTE);
    assert_eq!(cluster.replay("once", &[]), "");
}

#[test]
fn a_retained_schedule_sets_the_topics_value_when_it_fires() {
    let mut cluster = cluster_with_clock("");
    cluster.run_line("pub lamp off --retain --delay 5m");
    cluster.run_line("pub lamp on --retain");
    let value = |cluster: &Cluster| cluster.run_line("sub lamp --retained --until now");
    assert_eq!(value(&cluster), "on\n");
    jump_ahead(&mut cluster, 6 * MINUTE);
    wait_for("the new value", || value(&cluster) == "off\n");
}

#[test]
fn rights_are_checked_when_a_schedule_is_made_and_when_it_fires() {
    let mut cluster = cluster_with_clock("");
    let ann = add_user(&cluster, "ann", "--publish t/kept --publish t/lost");
    run(&cluster, &format!("pub t/never . --delay 5m {ann}")).exited_with(4, "may not publish");
    cluster.run_line(&format!("pub t/kept . --delay 5m {ann}"));
    cluster.run_line(&format!("pub t/lost payload --delay 5m --schedule lost {ann}"));
    cluster.run_line("user unset ann --publish t/lost");
    jump_ahead(&mut cluster, 6 * MINUTE);
    wait_for("both to fire", || pending(&cluster, "").is_empty());
    assert_eq!(cluster.replay("t/#", &["-v"]), "t/kept .\n");
    let [letter] = samples(&cluster, "$dead/$schedules").try_into().unwrap();
    let attributes = &letter["attributes"];
    assert_eq!(
        [&letter["payload"], &attributes["tidings-topic"], &attributes["tidings-schedule"]],
        ["payload", "t/lost", "lost"]
    );
    assert!(text(&attributes["tidings-reason"]).contains("may not publish"));
}

#[test]
fn only_its_user_or_an_administrator_sees_replaces_or_cancels_a_schedule() {
    let cluster = Cluster::start(1);
    let [ann, bob] = ["ann", "bob"].map(|name| add_user(&cluster, name, "--publish t"));
    cluster.run_line(&format!("pub t . --delay 1h --schedule anns {ann}"));
    cluster.run_line(&format!("pub t . --delay 1h --schedule bobs {bob}"));
    run(&cluster, &format!("pub t . --delay 1s --schedule anns {bob}"))
        .exited_with(4, "another user");
    run(&cluster, &format!("schedules cancel anns {bob}")).exited_with(4, "another user");
    assert_eq!([pending(&cluster, &ann), pending(&cluster, &bob)], [["anns"], ["bobs"]]);
    assert_eq!(json(&cluster, "schedules list")[0]["user"], "ann");
    cluster.run_line("schedules cancel bobs");
    cluster.run_line(&format!("schedules cancel anns {ann}"));
}

#[test]
fn a_payload_waits_through_policies_purges_and_a_restart() {
    let mut cluster = cluster_with_clock(&format!("[history]\n{FAST_MAINTENANCE}"));
    cluster.run_line("pub t waited --delay 5m");
    cluster.publish("t", &format!("{:1000}\n", 0).repeat(500), &[]);
    let full = cluster.stored_bytes(0);
    for pattern in ["#", "$tidings/#"] {
        cluster.run_line(&format!("history set {pattern} --keep 1s --yes"));
        cluster.run_line(&format!("history purge {pattern} --yes"));
    }
    wait_for("compaction", || cluster.stored_bytes(0) < full / 2);
    cluster.run_line("history unset # --yes");
    jump_ahead(&mut cluster, 6 * MINUTE);
    assert_eq!(first_sample(&cluster, "t")["payload"], "waited");
}

#[test]
fn at_the_limit_on_schedules_a_new_one_is_refused_and_the_others_stay() {
    let cluster = Cluster::with_config(1, "[limits]\nschedules = 1\n");
    let schedule = |name: &str| run(&cluster, &format!("pub t . --delay 1h --schedule {name}"));
    // There are six lanes, so one of seven names shares its lane with an earlier one.
    let mut accepted = Vec::new();
    for name in ["a", "b", "c", "d", "e", "f", "g"] {
        match schedule(name) {
            output if output.status == 0 => accepted.push(name),
            output => output.exited_with(4, "limits.schedules"),
        }
    }
    assert!(accepted.len() < 7 && pending(&cluster, "") == accepted, "{accepted:?}");
    schedule("a").succeeded();
}

#[test]
fn the_record_of_a_schedule_is_not_shown_as_a_topic_or_a_sample() {
    let cluster = Cluster::start(1);
    cluster.run_line("pub t . --delay 1h --schedule waiting");
    for pattern in ["#", "$tidings/#", "$tidings/schedules/waiting"] {
        assert_eq!(cluster.run_line(&format!("topics {pattern} --json")), "[]\n");
        for start in ["--since start", "--retained", "--last 1"] {
            assert_eq!(cluster.run_line(&format!("sub {pattern} {start} --until now")), "");
        }
    }
}
