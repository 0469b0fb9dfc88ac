//! Prints every reading over 30 °C, from the start of history and then live. Start `tidings dev`,
//! then run:
//!
//! ```sh
//! cargo run -p tidings-client --example subscriber
//! ```

use serde::Deserialize;
use tidings_client::{Client, Context, Error, Event, Timestamp};

#[derive(Deserialize)]
struct Reading {
    celsius: f64,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let client = Client::connect(Context::load()?).await?;
    let mut hot =
        client.subscribe("sensors/+").filter("celsius > 30").since(Timestamp::START).await?;

    while let Some(event) = hot.next().await {
        match event? {
            Event::Sample(sample) => {
                let Reading { celsius } = sample.json()?;
                println!("{:?} is at {celsius} °C", sample.topic());
            }
            news => eprintln!("{news}"),
        }
    }
    Ok(())
}
