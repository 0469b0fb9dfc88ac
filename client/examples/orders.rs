//! An order service with an outbox. Each order, the stock that it takes and the event that announces it
//! are stored together or not at all, so no database is needed. Start `tidings dev`, then run:
//!
//! ```sh
//! cargo run -p tidings-client --example orders
//! ```

use tidings_client::{Bucket, Client, Conflict, Context, Error, Event};

/// Sells one apple, unless none is left. It is safe to call again for the same order, even after a crash.
async fn place_order(client: &Client, shop: &Bucket, order: u32) -> Result<bool, Error> {
    let order_key = format!("orders/{order}");
    loop {
        let stock = shop.get("stock/apples").await?.expect("the shop has been stocked");
        if shop.get(&order_key).await?.is_some() {
            return Ok(true);
        }
        let Some(left) = stock.json::<u32>()?.checked_sub(1) else { return Ok(false) };
        let transaction = client
            .transaction()
            .put(shop.put(&order_key, "1 apple").if_absent())
            .put(shop.put_json("stock/apples", &left)?.if_revision(stock.revision))
            .publish(client.publish(format!("{}/placed", shop.name())).json(&order)?);
        match transaction.await {
            Ok(_) => return Ok(true),
            // Another order came first, or no answer came. The next round reads what happened.
            Err(Error::Conflict(Conflict::Condition { .. }) | Error::OutcomeUnknown(_)) => {}
            Err(error) => return Err(error),
        }
    }
}

/// Has eight orders compete for five apples, and checks that just those which succeeded were announced.
#[tokio::main]
pub async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let client = Client::connect(Context::load()?).await?;
    // The name is new for each run, so that the example can be run again.
    let shop = client.bucket(format!("shop-{}", client.id()))?;
    let opened = shop.put("stock/apples", "5").await?;

    let customers = Vec::from_iter((0..8).map(|order| {
        let (client, shop) = (client.clone(), shop.clone());
        (order, tokio::spawn(async move { place_order(&client, &shop, order).await }))
    }));
    let mut sold = Vec::new();
    for (order, customer) in customers {
        if customer.await?? {
            sold.push(order);
        }
    }
    assert!(place_order(&client, &shop, sold[0]).await?, "a repeat succeeds, and changes nothing");

    let placed = client.subscribe(format!("{}/placed", shop.name()));
    let mut placed = placed.since(opened.time()).until_now().await?;
    let mut announced = Vec::new();
    while let Some(event) = placed.next().await {
        if let Event::Sample(sample) = event? {
            announced.push(sample.json::<u32>()?);
        }
    }
    announced.sort();
    assert_eq!((sold.len(), &announced), (5, &sold));
    println!("sold all five apples, to the orders {sold:?}");
    Ok(())
}
