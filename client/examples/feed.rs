//! A live feed in which each user can read only its own orders, though all are on one topic. One right
//! covers every user. Start `tidings dev`, then run:
//!
//! ```sh
//! cargo run -p tidings-client --example feed
//! ```

use std::time::Duration;

use tidings_client::{Channel, Client, Context, Error, Event, Rights, Role, Timestamp};

/// All that the channel has for `customer`, if the client's user may read it.
async fn read_feed(client: &Client, channel: &str, customer: &str) -> Result<Vec<String>, Error> {
    let feed = client.channel(channel).param("customer", customer);
    let mut feed = feed.since(Timestamp::START).until_now().await?;
    let mut items = Vec::new();
    while let Some(event) = feed.next().await {
        if let Event::Sample(sample) = event? {
            items.push(String::from_utf8_lossy(sample.payload()).into_owned());
        }
    }
    Ok(items)
}

/// Sets up the feed as an administrator, and then checks what each of two users can read.
#[tokio::main]
pub async fn main() -> Result<(), Error> {
    let admin = Client::connect(Context::load()?).await?;
    // The names are new for each run, so that the example can be run again.
    let [orders, ann, bob] = ["orders", "ann", "bob"].map(|name| format!("{name}-{}", admin.id()));

    let mut channel = Channel::new(&orders, &orders);
    channel.filter = Some("customer = :customer".into());
    admin.create_channel(channel).await?;
    // Everyone may use the channel, but only with their own name as its parameter.
    let own_orders = Rights::default().channel(format!("{orders}:customer={{user}}"));
    admin.allow("*", own_orders.clone()).await?;

    for (user, item) in [(&ann, "tea"), (&bob, "jam")] {
        admin.add_user(user, Role::Client, None).await?;
        admin.publish(&orders).attribute("customer", user.as_str()).payload(item).await?;
    }

    for (user, item, other) in [(&ann, "tea", &bob), (&bob, "jam", &ann)] {
        // A web server would hand this token to the user's browser. It is good for the feed alone.
        let token = admin.scoped_token(user, Duration::from_secs(60), own_orders.clone()).await?;
        let client = Client::connect(Context::load()?.token(token)).await?;
        assert_eq!(read_feed(&client, &orders, user).await?, [item]);
        assert!(matches!(read_feed(&client, &orders, other).await, Err(Error::Denied(_))));
        assert!(matches!(client.subscribe(&orders).await, Err(Error::Denied(_))));
        println!("{user} reads {item}, and nothing else");
        client.close().await;
    }

    for user in [&ann, &bob] {
        admin.revoke_user(user).await?;
    }
    admin.unset_rights("*", own_orders).await?;
    admin.delete_channel(orders).await
}
