//! Publishes ten temperature readings. Start `tidings dev`, then run:
//!
//! ```sh
//! cargo run -p tidings-client --example publisher
//! ```

use std::time::Duration;

use serde::Serialize;
use tidings_client::{Client, Context, Error, Priority};

#[derive(Serialize)]
struct Reading {
    celsius: f64,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let client = Client::connect(Context::load()?).await?;

    // `send` returns once a sample is queued, so all ten travel together.
    let mut receipts = Vec::new();
    for step in 0..10 {
        let reading = Reading { celsius: 24.0 + f64::from(step) };
        receipts.push(client.publish("sensors/roof").json(&reading)?.send().await?);
    }
    for receipt in receipts {
        receipt.await?;
    }

    // Awaiting a publish returns once it is on a majority of disks.
    let alarm = client.publish("sensors/boiler").json(&Reading { celsius: 97.0 })?;
    let stamp = alarm.priority(Priority::HIGHEST).lifespan(Duration::from_secs(600)).await?;
    println!("stored 11 readings, the last as {}", stamp.expect("a stored sample has a stamp"));
    client.close().await;
    Ok(())
}
