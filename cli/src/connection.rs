//! Opens the client with which a command talks to a cluster.

use std::path::PathBuf;
use std::time::Duration;

use tidings_client::{Client, Context};

use crate::failure::{Failure, Outcome, Status};
use crate::local::context_file::load_context;
use crate::output::note;

const ADMIN_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// How a command connects, besides `--context`. Only `--broker` is a flag.
#[derive(clap::Args, Clone, Debug, Default)]
pub struct Connection {
    /// The broker to use first; failover still applies
    #[arg(long, value_name = "NAME", display_order = 901)]
    pub broker: Option<String>,
    /// The publisher name to claim, which `pub --publisher` sets.
    #[arg(skip)]
    pub publisher: Option<String>,
    /// Whether the client reads samples only to count or inspect them.
    #[arg(skip)]
    pub is_inspecting: bool,
}

/// Connects, runs an operator's command, and disconnects.
pub async fn with_admin_client(
    context: Option<PathBuf>,
    work: impl AsyncFnOnce(&Client) -> Outcome,
) -> Outcome {
    let connection = Connection { is_inspecting: true, ..Connection::default() };
    connection.with_client(context, None, work).await
}

/// Awaits a request, but gives up after ten seconds, as when the coordinator or a lane has no
/// leader.
pub async fn with_request_timeout<T>(
    request: impl Future<Output = Result<T, tidings_client::Error>>,
) -> Outcome<T> {
    match tokio::time::timeout(ADMIN_REQUEST_TIMEOUT, request).await {
        Ok(response) => Ok(response?),
        Err(_) => Err(Failure::new(
            Status::Unreachable,
            "no leader answered in time; a change may still take effect",
        )),
    }
}

impl Connection {
    /// Connects as [`open`](Self::open) does, runs `work`, and disconnects.
    pub async fn with_client<T>(
        &self,
        context: Option<PathBuf>,
        timeout: Option<Duration>,
        work: impl AsyncFnOnce(&Client) -> Outcome<T>,
    ) -> Outcome<T> {
        let client = self.open(load_context(context)?, timeout).await?;
        let done = work(&client).await;
        client.close().await;
        done
    }

    /// Connects, and tells the user if `--broker` was not available. Without `timeout`, the
    /// library's default applies.
    pub async fn open(&self, context: Context, timeout: Option<Duration>) -> Outcome<Client> {
        let mut connect = Client::connect(context).inspecting(self.is_inspecting);
        if let Some(name) = &self.broker {
            connect = connect.broker(name);
        }
        if let Some(name) = &self.publisher {
            connect = connect.publisher(name);
        }
        if let Some(timeout) = timeout {
            connect = connect.timeout(timeout);
        }
        let client = connect.await?;
        if let (Some(wanted), Some(used)) = (&self.broker, client.broker())
            && *wanted != used
        {
            note(format_args!("{wanted} is not available, so {used} is used"));
        }
        Ok(client)
    }
}
