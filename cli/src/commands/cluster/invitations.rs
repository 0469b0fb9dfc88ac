//! `tidings cluster invite` and `invites`: make, list and cancel the tokens by which nodes join.

use std::time::Duration;

use serde_json::json;
use tidings_client::{Client, Invitation, invitation_id};

use crate::config::values;
use crate::connection::with_request_timeout;
use crate::failure::Outcome;
use crate::output::{note, print, print_json, print_table, show_time};

/// The flags of `cluster invite`.
#[derive(clap::Args)]
pub struct Invite {
    /// How long the token is good for
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = values::duration)]
    expires: Duration,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Invite {
    pub async fn run(self, client: &Client) -> Outcome {
        let expires = with_request_timeout(client.time()).await? + self.expires;
        let token = with_request_timeout(client.invite(self.expires)).await?;
        let id = invitation_id(&token).expect("the library has just made the token");
        if self.json {
            let object = json!({ "token": token, "id": id, "expires": expires.to_string() });
            return Ok(print_json(&object)?);
        }
        print(token)?;
        note(format_args!(
            "it lets one node join within {}, and that node can then do anything, so keep it secret",
            humantime::format_duration(self.expires)
        ));
        note(format_args!("to take it back, run: tidings cluster invites --cancel {id}"));
        Ok(())
    }
}

/// The flags of `cluster invites`.
#[derive(clap::Args)]
pub struct Invites {
    /// End the token with this id
    #[arg(long, value_name = "ID")]
    cancel: Option<String>,
    /// Print a JSON array, or with --cancel one object
    #[arg(long)]
    json: bool,
}

impl Invites {
    pub async fn run(self, client: &Client) -> Outcome {
        if let Some(id) = &self.cancel {
            with_request_timeout(client.cancel_invitation(id)).await?;
            if self.json {
                print_json(&json!({ "id": id, "cancelled": true }))?;
            } else {
                note(format_args!("the token {id} is cancelled"));
            }
            return Ok(());
        }
        let invitations = with_request_timeout(client.invitations()).await?;
        if self.json {
            let object =
                |one: &Invitation| json!({ "id": one.id, "expires": one.expires.to_string() });
            print_json(&Vec::from_iter(invitations.iter().map(object)))?;
        } else {
            let row = |one: Invitation| [one.id, show_time(one.expires)];
            print_table(["ID", "EXPIRES"], invitations.into_iter().map(row))?;
        }
        Ok(())
    }
}
