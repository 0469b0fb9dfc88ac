//! The examples of an order service, a job queue and a feed. Each checks its own result.

#[path = "../client/examples/feed.rs"]
mod feed;
#[path = "../client/examples/jobs.rs"]
mod jobs;
#[path = "../client/examples/orders.rs"]
mod orders;

use std::fmt::Debug;
use std::process::Command;

use crate::rig::{Cluster, Process, wait_for};

/// Runs `example` twice on one cluster, and checks that it prints `expected` each time. For that the test
/// runs itself with `IS_THE_EXAMPLE` set, so that the example finds its context as it would for a user.
fn run_twice<E: Debug>(example: fn() -> Result<(), E>, expected: &str) {
    if std::env::var_os("IS_THE_EXAMPLE").is_some() {
        example().unwrap();
        return;
    }
    let cluster = Cluster::start(3);
    for _ in 0..2 {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
        command.env("IS_THE_EXAMPLE", "1").env("TIDINGS_CONTEXT", cluster.file("context.toml"));
        let mut process = Process::start(command);
        wait_for("the example to end", || process.child.try_wait().unwrap().is_some());
        let output = process.wait().succeeded();
        assert!(output.contains(expected), "{output}");
    }
}

#[test]
fn the_order_service_announces_exactly_the_orders_that_it_stores() {
    run_twice(orders::main, "sold all five apples");
}

#[test]
fn the_job_queue_reminds_cancels_and_backs_off() {
    run_twice(jobs::main, "charge the card, attempt 3");
}

#[test]
fn each_user_of_the_feed_reads_only_its_own() {
    run_twice(feed::main, "reads jam, and nothing else");
}
