//! `tidings clients`: lists the connections of every broker.

use tidings_client::Client;
use tidings_client::vitals::ClientInfo;

use crate::connection::with_request_timeout;
use crate::failure::Outcome;
use crate::output::{note, print_json, print_table, show_time};

/// Show who is connected, over any protocol
#[derive(clap::Args)]
pub struct Clients {
    /// Just this user's
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

impl Clients {
    pub async fn run(self, client: &Client) -> Outcome {
        let mut found = with_request_timeout(client.clients(self.user.as_deref())).await?;
        found.listed.retain(|other| other.id != client.id());
        let row = |one: ClientInfo| {
            [
                one.id,
                one.user,
                one.protocol.to_string(),
                one.transport.to_string(),
                one.broker,
                one.address.to_string(),
                one.subscriptions.to_string(),
                show_time(one.since),
            ]
        };
        let header =
            ["CLIENT", "USER", "PROTOCOL", "TRANSPORT", "BROKER", "FROM", "SUBSCRIPTIONS", "SINCE"];
        if self.json {
            print_json(&found.listed)?;
        } else {
            print_table(header, found.listed.into_iter().map(row))?;
        }
        if found.unlisted > 0 {
            note(format_args!("warning: {} more are not listed; see --user", found.unlisted));
        }
        if !found.silent.is_empty() {
            note(format_args!("warning: {} did not answer", found.silent.join(", ")));
        }
        Ok(())
    }
}
