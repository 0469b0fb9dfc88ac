//! A job queue with reminders, which can be cancelled, and with retries that back off. Start
//! `tidings dev`, then run:
//!
//! ```sh
//! cargo run -p tidings-client --example jobs
//! ```

use std::time::Duration;

use tidings_client::{Client, Context, Error, Event};

/// Queues three jobs, cancels one, works off the others, and checks that none ran early.
#[tokio::main]
pub async fn main() -> Result<(), Error> {
    let client = Client::connect(Context::load()?).await?;
    // The name is new for each run, so that the example can be run again.
    let queue = format!("jobs-{}", client.id());
    let backoff = [Duration::from_millis(200), Duration::from_millis(400)];
    let mut worker = client.subscribe(&queue).group(&queue).backoff(backoff).await?;

    // The id makes it safe to queue a job again, as after a timeout.
    for _ in 0..2 {
        client.publish(&queue).payload("charge the card").id("charge-42").await?;
    }
    // The cluster keeps a reminder until it is due, whether or not this process lives.
    let reminder = client.publish(&queue).payload("remind Ann").delay(Duration::from_secs(1));
    let due = reminder.written().await?.due.expect("a new schedule has a due time");
    let name = format!("{queue}/cart-7");
    let reminder = client.publish(&queue).payload("remind Bob").delay(Duration::from_secs(3600));
    reminder.schedule(&name).await?;
    // Bob pays before his reminder is due.
    assert!(client.cancel_schedule(&name).await?, "the cancellation is in time");
    assert_eq!(client.schedule(&name).await?, None);

    let began = client.time().await?;
    let mut done = Vec::new();
    while done.len() < 2 {
        let Event::Sample(job) = worker.next().await.expect("a group has no end")? else {
            continue;
        };
        let task = String::from_utf8_lossy(job.payload()).into_owned();
        let attempt = job.attempt().expect("a group counts attempts");
        println!("{task}, attempt {attempt}");
        if task == "remind Ann" {
            assert!(job.stamp().is_some_and(|stamp| stamp.time() >= due), "it is never early");
        } else if attempt < 3 {
            job.refuse("the bank is down").await?;
            continue;
        } else {
            assert!(client.time().await? - began >= Duration::from_millis(500), "it backed off");
        }
        job.ack().await?;
        done.push(task);
    }
    done.sort();
    assert_eq!(done, ["charge the card", "remind Ann"]);
    worker.close().await?;
    client.delete_subscription(&queue).await
}
