//! `tidings user`: adds and revokes users, and changes their rights and limits.

mod credentials;
mod listing;

use std::path::PathBuf;

use tidings_client::{Client, Priority, Quota, Rights, Role};
use tidings_protocol::NODE_ADMINISTRATOR_PREFIX;

use self::credentials::{
    Certificate, Password, Token, check_replaceable, read_password, write_context,
};
use crate::connection::with_request_timeout;
use crate::failure::{Failure, Outcome};
use crate::input::Confirmation;
use crate::output::note;

/// Say who may sign in, and what each may do. Nothing is allowed by default
#[derive(clap::Subcommand)]
pub enum Users {
    /// Add a user
    Add(Add),
    /// Show the users with their rights and limits
    List {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Give rights to a user, or with '*' to everyone
    Allow(RightsChange),
    /// Close topics to a user, or with '*' to everyone, whatever is allowed
    Deny(RightsChange),
    /// Take back what was allowed or denied in just these words
    Unset(RightsChange),
    /// Set limits for a user, or with '*' for those that have none of their own
    Limit(Limit),
    /// Set or remove a password. Connections that used the old one are closed
    Password(Password),
    /// Write a context that has a new key and certificate for a user
    Certificate(Certificate),
    /// Print a signed token (a JWT) for a user
    Token(Token),
    /// Remove a user, void all its credentials and close its connections
    #[command(
        after_help = "administrator:NODE is the context.toml in that node's directory. The node writes a new one at its next start."
    )]
    Revoke {
        user: String,
        #[command(flatten)]
        confirmation: Confirmation,
    },
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum RoleName {
    /// Has only the rights that it is given
    Client,
    /// May also read status, metrics and events
    Monitor,
    /// May do anything
    Administrator,
}

/// The arguments of `user add`.
#[derive(clap::Args)]
pub struct Add {
    user: String,
    /// What it may do besides its rights
    #[arg(long, default_value = "client")]
    role: RoleName,
    /// Ask for a password, or read it from standard input
    #[arg(long)]
    password: bool,
    /// Write a context for the user, with that password or else with a certificate for a year
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    rights: RightsFlags,
}

#[derive(Clone, clap::Args)]
#[group(id = "rights")]
struct RightsFlags {
    /// Topics to publish on. In each of these, {user} stands for the user's name, and {claim.NAME} for a claim in an identity provider's token
    #[arg(long, value_name = "PATTERN")]
    publish: Vec<String>,
    /// Topics to read
    #[arg(long, value_name = "PATTERN")]
    subscribe: Vec<String>,
    /// A channel to read, without the topics behind it. NAME:PARAM=VALUE,... allows only those values, as in 'orders:customer={user}'
    #[arg(long, value_name = "NAME")]
    channel: Vec<String>,
    /// Another user's durable subscription or group to share
    #[arg(long, value_name = "NAME")]
    name: Vec<String>,
}

impl From<RightsFlags> for Rights {
    fn from(flags: RightsFlags) -> Self {
        let mut rights = Self::default();
        rights.publish = flags.publish.into_iter().collect();
        rights.subscribe = flags.subscribe.into_iter().collect();
        rights.channels = flags.channel.into_iter().collect();
        rights.names = flags.name.into_iter().collect();
        rights
    }
}

/// The arguments that `user allow`, `deny` and `unset` share.
#[derive(clap::Args)]
#[command(mut_group("rights", |group| group.required(true)))]
pub struct RightsChange {
    user: String,
    #[command(flatten)]
    rights: RightsFlags,
}

/// The value of a limit's flag: a limit, or `none` to remove it.
#[derive(Clone)]
struct OptionalLimit<T>(Option<T>);

impl<T: std::str::FromStr> std::str::FromStr for OptionalLimit<T> {
    type Err = T::Err;
    fn from_str(text: &str) -> Result<Self, T::Err> {
        if text.eq_ignore_ascii_case("none") {
            return Ok(Self(None));
        }
        Ok(Self(Some(text.parse()?)))
    }
}

/// The arguments of `user limit`.
#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("limit").required(true).multiple(true)))]
pub struct Limit {
    user: String,
    /// To each broker
    #[arg(long, group = "limit", value_name = "N|none")]
    connections: Option<OptionalLimit<u32>>,
    /// On each connection
    #[arg(long, group = "limit", value_name = "N|none")]
    subscriptions: Option<OptionalLimit<u32>>,
    /// Samples published a second, through each broker
    #[arg(long, group = "limit", value_name = "N|none")]
    rate: Option<OptionalLimit<u32>>,
    /// The highest that it may publish with
    #[arg(long, group = "limit", value_name = "P|none")]
    priority: Option<OptionalLimit<Priority>>,
}

impl Users {
    pub async fn run(self, client: &Client) -> Outcome {
        match self {
            Self::Add(add) => add.run(client).await,
            Self::List { json } => {
                Ok(listing::print(&with_request_timeout(client.users()).await?, json)?)
            }
            Self::Allow(RightsChange { user, rights }) => {
                with_request_timeout(client.allow(&user, rights.into())).await
            }
            Self::Deny(RightsChange { user, rights }) => {
                with_request_timeout(client.deny(&user, rights.into())).await?;
                let is_unbound = |one: &tidings_client::User| {
                    one.name == user && one.role == Role::Administrator
                };
                if with_request_timeout(client.users()).await?.iter().any(is_unbound) {
                    note(format_args!("warning: {user} is an administrator, whom no denial binds"));
                }
                Ok(())
            }
            Self::Unset(RightsChange { user, rights }) => {
                with_request_timeout(client.unset_rights(&user, rights.into())).await
            }
            Self::Limit(Limit { user, connections, subscriptions, rate, priority }) => {
                let quotas = [
                    connections.map(|limit| Quota::Connections(limit.0)),
                    subscriptions.map(|limit| Quota::Subscriptions(limit.0)),
                    rate.map(|limit| Quota::Rate(limit.0)),
                    priority.map(|limit| Quota::Priority(limit.0)),
                ];
                with_request_timeout(client.limit_user(&user, quotas.into_iter().flatten())).await
            }
            Self::Password(password) => password.run(client).await,
            Self::Certificate(certificate) => certificate.run(client).await,
            Self::Token(token) => token.run(client).await,
            Self::Revoke { user, confirmation } => {
                if let Some(node) = user.strip_prefix(NODE_ADMINISTRATOR_PREFIX) {
                    confirmation
                        .obtain(format_args!("void every context that {node} has written"))?;
                    with_request_timeout(client.revoke_user(&user)).await?;
                    note(format_args!("{node} writes a new context.toml at its next start"));
                    return Ok(());
                }
                confirmation.obtain(format_args!(
                    "remove {user:?} with its rights, and void its credentials for good"
                ))?;
                with_request_timeout(client.revoke_user(&user)).await?;
                warn_of_leftovers(client, &user).await
            }
        }
    }
}

/// Warns of each durable subscription, group and MQTT session that a revoked user has left behind.
async fn warn_of_leftovers(client: &Client, user: &str) -> Outcome {
    let subscriptions = with_request_timeout(client.subscriptions())
        .await
        .map_err(|failure| failure.at(format_args!("{user} is revoked, but")))?;
    for left in subscriptions.iter().filter(|info| info.owner == user) {
        note(format_args!(
            "warning: {:?} stays and keeps its backlog, though no later user of that name gets it; see `tidings subscriptions delete`",
            left.name
        ));
    }
    let sessions = with_request_timeout(client.mqtt_sessions()).await?;
    for left in sessions.iter().filter(|session| session.owner == user) {
        note(format_args!(
            "warning: the MQTT session {:?} keeps its backlog until it expires or is replaced; see `tidings subscriptions delete`",
            left.client
        ));
    }
    Ok(())
}

impl Add {
    /// Adds the user, gives it its rights, and with `--out` writes a context for it. These are separate
    /// requests, so a later failure says that the user has been added all the same.
    async fn run(self, client: &Client) -> Outcome {
        let Self { user, out, .. } = &self;
        let rights = Rights::from(self.rights.clone());
        let has_rights = rights != Rights::default();
        // The file and the patterns are checked first, so that a bad one does not leave a user half
        // made.
        if let Some(out) = out {
            check_replaceable(out, Some(user))?;
        }
        if has_rights {
            tidings_protocol::access::validate_rights(&rights, &tidings_protocol::Limits::CEILING)
                .map_err(tidings_client::Error::from)?;
        }
        let password = if self.password { Some(read_password()?) } else { None };
        let role = match self.role {
            RoleName::Client => Role::Client,
            RoleName::Monitor => Role::Monitor,
            RoleName::Administrator => Role::Administrator,
        };
        with_request_timeout(client.add_user(user, role, password.as_deref())).await?;
        let rest = async {
            if has_rights {
                with_request_timeout(client.allow(user, rights)).await?;
            }
            match (out, password) {
                (Some(out), Some(password)) => {
                    write_context(&client.context_for(user).password(user, password), out)
                }
                (Some(out), None) => write_context(
                    &with_request_timeout(client.issue_certificate(user, credentials::YEAR))
                        .await?,
                    out,
                ),
                (None, Some(_)) => Ok(()),
                (None, None) => {
                    note(format_args!(
                        "{user} has no credential yet; see `tidings user password`, `certificate` and `token`"
                    ));
                    Ok(())
                }
            }
        };
        rest.await
            .map_err(|failure: Failure| failure.at(format_args!("{user} has been added, but")))
    }
}
