//! `tidings subscriptions`: lists, shows, moves, redrives and deletes durable subscriptions, groups and MQTT
//! sessions.

mod lag;
mod listing;
mod redrive;

use std::time::Duration;

use indicatif::{ProgressBar, ProgressIterator};
use serde_json::Value;
use tidings_client::{After, Client, Error, MqttSessionInfo, SavedState, SeekTo, SubscriptionInfo};
use tidings_stage::StageGroups;

use self::lag::Lag;
use self::listing::{HEADER, describe, describe_session, row, session_row};
use self::redrive::redrive;
use crate::config::values;
use crate::connection::with_request_timeout;
use crate::failure::{Failure, Outcome};
use crate::input::Confirmation;
use crate::output::{note, print_json, print_table};

/// Lag is counted by reading the samples that wait. `list` reads this long for each entry.
const LIST_LAG_TIMEOUT: Duration = Duration::from_secs(1);
/// How long `show` reads, for its one entry.
const SHOW_LAG_TIMEOUT: Duration = Duration::from_secs(20);

/// A list counts the lag of only this many MQTT sessions, those away longest, since there may be very many.
const MAX_MEASURED_SESSIONS: usize = 100;

/// Look at, move, redrive and delete durable subscriptions and groups, and look at and delete MQTT sessions
#[derive(clap::Subcommand)]
pub enum Subscriptions {
    /// Show each with its lag: how many samples wait for it, and the age of the oldest
    List {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Show all that is known of one
    Show {
        name: String,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Move its cursor, backward or forward. Its running members are fenced
    #[command(group(clap::ArgGroup::new("place").required(true)))]
    Seek {
        name: String,
        /// To the start of history, or a time, a date in UTC, or a duration ago
        #[arg(long, group = "place", value_name = "start|TIME", value_parser = values::since)]
        since: Option<values::When>,
        /// To just after a stamp or a cursor
        #[arg(long, group = "place", value_name = "STAMP|CURSOR")]
        after: Option<After>,
        /// Past all that has been stored
        #[arg(long, group = "place")]
        now: bool,
        /// For a stage with state: start again with none
        #[arg(long)]
        reset_state: bool,
        /// For a stage with state: keep it, so that inputs which are read again count twice
        #[arg(long, conflicts_with = "reset_state")]
        keep_state: bool,
        #[command(flatten)]
        confirmation: Confirmation,
    },
    /// Give the dead letters of a shared group or stage back to it alone, once each, with fresh attempts
    Redrive {
        name: String,
        /// Only the dead letters of which this is true, such as "customer = 'acme'"
        #[arg(long, value_name = "EXPR", allow_hyphen_values = true)]
        filter: Option<String>,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Delete it, and so free the history that it holds. Its running members are fenced
    Delete {
        /// A name, or else the client id of an MQTT session
        name: String,
        /// Take it for a client id even if there is such a name
        #[arg(long)]
        mqtt_session: bool,
        #[command(flatten)]
        confirmation: Confirmation,
    },
}

impl Subscriptions {
    pub async fn run(self, client: &Client) -> Outcome {
        match self {
            Self::Seek { name, since, after, reset_state, keep_state, confirmation, .. } => {
                confirmation.obtain(format_args!("have {name:?} skip or repeat samples"))?;
                let since = values::resolve_optional(since, client).await?;
                let to =
                    since.map(SeekTo::Since).or(after.map(SeekTo::After)).unwrap_or(SeekTo::Now);
                let state = match (reset_state, keep_state) {
                    (true, _) => Some(SavedState::Reset),
                    (_, true) => Some(SavedState::Keep),
                    _ => None,
                };
                match find_partitions(client, &name).await? {
                    Some(groups) => with_request_timeout(groups.seek(client, to, state)).await,
                    None => with_request_timeout(client.seek(name, to, state)).await,
                }
            }
            Self::Delete { name, mqtt_session, confirmation } => {
                delete(client, name, mqtt_session, &confirmation).await
            }
            Self::Redrive { name, filter, json } => {
                let groups = match find_partitions(client, &name).await? {
                    Some(groups) => Vec::from_iter(groups.names().cloned()),
                    None => vec![name.clone()],
                };
                redrive(client, &name, &groups, filter.as_deref(), json).await
            }
            Self::Show { name, json } => show(client, &name, json).await,
            Self::List { json } => list(client, json).await,
        }
    }
}

async fn find_subscription(client: &Client, name: &str) -> Outcome<Option<SubscriptionInfo>> {
    let all = with_request_timeout(client.subscriptions()).await?;
    Ok(all.into_iter().find(|info| info.name == name))
}

/// The groups of the stage `name`, if it has partitions. A user who may not list them gets `None`, so
/// that the change itself is refused, with the role that it needs.
async fn find_partitions(client: &Client, name: &str) -> Outcome<Option<StageGroups>> {
    let found = async {
        match StageGroups::find(client, name).await {
            Err(Error::Denied(_)) => Ok(None),
            found => found,
        }
    };
    Ok(with_request_timeout(found).await?.filter(StageGroups::has_partitions))
}

async fn find_mqtt_session(client: &Client, client_id: &str) -> Outcome<Option<MqttSessionInfo>> {
    let all = with_request_timeout(client.mqtt_sessions()).await?;
    Ok(all.into_iter().find(|session| session.client == client_id))
}

/// Deletes the durable subscription, group or whole stage called `name`. If there is none, or with
/// `force_mqtt_session`, takes `name` for an MQTT client id.
async fn delete(
    client: &Client,
    name: String,
    force_mqtt_session: bool,
    confirmation: &Confirmation,
) -> Outcome {
    if !force_mqtt_session && let Some(groups) = find_partitions(client, &name).await? {
        confirmation.obtain(format_args!(
            "delete all partitions of the stage {name:?} with their cursors, state and backlog"
        ))?;
        return with_request_timeout(groups.delete(client)).await;
    }
    let is_mqtt_session = force_mqtt_session
        || (find_subscription(client, &name).await?.is_none()
            && find_mqtt_session(client, &name).await?.is_some());
    if is_mqtt_session {
        confirmation.obtain(format_args!(
            "delete the MQTT session {name:?} with its subscriptions and backlog"
        ))?;
        with_request_timeout(client.delete_mqtt_session(name)).await
    } else {
        confirmation.obtain(format_args!("delete {name:?} with its cursor and backlog"))?;
        with_request_timeout(client.delete_subscription(name)).await
    }
}

/// Prints every field, and the lag, of the durable subscription or group called `name`, or else of the MQTT
/// session with that client id.
async fn show(client: &Client, name: &str, as_json: bool) -> Outcome {
    let object = if let Some(info) = find_subscription(client, name).await? {
        describe(&info, &Lag::of_subscription(client, &info, SHOW_LAG_TIMEOUT).await)
    } else if let Some(session) = find_mqtt_session(client, name).await? {
        describe_session(&session, &Lag::of_mqtt_session(client, &session, SHOW_LAG_TIMEOUT).await)
    } else {
        return Err(Failure::invalid(format!(
            "there is no durable subscription or group {name:?}, and no such MQTT session"
        )));
    };
    if as_json {
        return Ok(print_json(&object)?);
    }
    let fields = object.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    let field_row = |(key, value): (&String, &Value)| {
        [key.replace('_', " "), value.as_str().map_or_else(|| value.to_string(), str::to_owned)]
    };
    Ok(print_table(["FIELD", "VALUE"], fields.map(field_row))?)
}

/// Prints every durable subscription, group and MQTT session, with its lag where that can be measured.
async fn list(client: &Client, as_json: bool) -> Outcome {
    let infos = with_request_timeout(client.subscriptions()).await?;
    let mut subscriptions = Vec::new();
    for info in infos.iter().progress_with(ProgressBar::new(infos.len() as u64)) {
        subscriptions.push((info, Lag::of_subscription(client, info, LIST_LAG_TIMEOUT).await));
    }
    if subscriptions.iter().any(|(info, lag)| lag.is_none() && !info.is_expired) {
        note("warning: a lag is counted by reading its samples, and some cannot be read");
    }
    let sessions = sessions_with_lags(client).await?;
    if as_json {
        let subscriptions = subscriptions.iter().map(|(info, lag)| describe(info, lag));
        let sessions = sessions.iter().map(|(session, lag)| describe_session(session, lag));
        print_json(&Vec::from_iter(subscriptions.chain(sessions)))?;
    } else {
        let subscriptions = subscriptions.iter().map(|(info, lag)| row(info, lag));
        let sessions = sessions.iter().map(|(session, lag)| session_row(session, lag));
        print_table(HEADER, subscriptions.chain(sessions))?;
    }
    Ok(())
}

/// All MQTT sessions in order of client id, each with its lag if that was measured.
async fn sessions_with_lags(client: &Client) -> Outcome<Vec<(MqttSessionInfo, Option<Lag>)>> {
    let mut all = Vec::from_iter(
        with_request_timeout(client.mqtt_sessions())
            .await?
            .into_iter()
            .map(|session| (session, None)),
    );
    all.sort_by_key(|(session, _)| (session.is_connected, session.since));
    for (session, lag) in all.iter_mut().take(MAX_MEASURED_SESSIONS) {
        *lag = Lag::of_mqtt_session(client, session, LIST_LAG_TIMEOUT).await;
    }
    all.sort_by(|(a, _), (b, _)| a.client.cmp(&b.client));
    Ok(all)
}
