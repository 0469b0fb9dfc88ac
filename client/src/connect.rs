//! [`Client::connect`] and its options.

use std::future::IntoFuture;
use std::time::Duration;

use tidings_client_core::{Config, Error, Timing};
use tidings_transport::{Network, transport_from_environment};

use crate::client::{BoxFuture, Client};
use crate::context::Context;
use crate::driver::Handle;
use crate::tls::ClientTls;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);
const DEFAULT_BUFFER_BYTES: usize = 32 << 20;

impl Client {
    /// Connects to the broker that the coordinator assigns. Set options, then `.await`.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example() -> Result<(), Error> {
    /// let client = Client::connect(Context::load()?).publisher("importer").await?;
    /// # Ok(()) }
    /// ```
    pub fn connect(context: Context) -> Connect {
        let config = Config {
            is_inspecting: false,
            addresses: context.addresses().to_vec(),
            fixed_addresses: context.has_fixed_addresses(),
            cluster: context.cluster(),
            zone: context.preferred_zone().map(str::to_owned),
            broker: None,
            name: None,
            secret: context.secret(),
            standby: true,
            timing: Timing::default(),
            buffer_bytes: DEFAULT_BUFFER_BYTES,
            seed: tidings_auth::random(),
        };
        Connect { context, config, timeout: DEFAULT_TIMEOUT }
    }
}

/// The options of [`Client::connect`].
#[derive(Debug)]
#[must_use = "nothing happens until it is awaited"]
pub struct Connect {
    context: Context,
    config: Config,
    timeout: Duration,
}

impl Connect {
    /// Uses this broker first, if it is up. Failover still applies. A context with
    /// [fixed addresses](Context::fixed_addresses) uses whichever broker answers first.
    pub fn broker(mut self, name: impl Into<String>) -> Self {
        self.config.broker = Some(name.into());
        self
    }

    /// Names the publisher, so that it keeps its id and its sequence numbers across restarts.
    /// Connecting takes the name from whoever held it, whose publishes are then refused.
    pub fn publisher(mut self, name: impl Into<String>) -> Self {
        self.config.name = Some(name.into());
        self
    }

    /// How long to try for a first broker. The default is 5 s. Once connected, the client gives up
    /// only if its credential is denied.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Whether to keep a second broker connected. Without one, failover takes over a second longer.
    pub fn standby(mut self, standby: bool) -> Self {
        self.config.standby = standby;
        self
    }

    /// Marks the client as an operator's tool that reads samples only to inspect or count them. The
    /// cluster's metrics leave such a client out. The default is `false`.
    pub fn inspecting(mut self, is_inspecting: bool) -> Self {
        self.config.is_inspecting = is_inspecting;
        self
    }

    /// How soon the client leaves a broker that has failed.
    pub fn timing(mut self, timing: Timing) -> Self {
        self.config.timing = timing;
        self
    }

    /// How many unacknowledged bytes each priority may hold before publishing at that priority
    /// waits. The default is 32 MiB.
    pub fn buffer_bytes(mut self, bytes: usize) -> Self {
        self.config.buffer_bytes = bytes;
        self
    }

    /// Starts the driver, and waits until a broker has welcomed the client and any publisher's name has
    /// been claimed. Fails if the broker that was asked for is not in the cluster.
    async fn connect(self) -> Result<Client, Error> {
        let Self { context, config, timeout } = self;
        check_config(&config)?;
        let transport = transport_from_environment().map_err(Error::Invalid)?;
        let tls = ClientTls::new(context.clone())?;
        let network = Network::new(tls.shared(), transport.unwrap_or(context.transport_choice()));
        let wanted_broker = config.broker.clone();
        let handle = Handle::start(config, tls, network);
        // A welcome lists the cluster's brokers only if the one that was asked for is not among
        // them.
        let ready = handle.wait_for(|core| match core.welcome() {
            Some(welcome) if core.is_ready() => Some(Ok(welcome.members.clone())),
            _ => core.rejection().map(Err),
        });
        let Ok(ready) = tokio::time::timeout(timeout, ready).await else {
            return Err(timeout_error(&handle));
        };
        if let (Some(name), Some(brokers)) = (wanted_broker, ready?) {
            let brokers = brokers.join(", ");
            return Err(Error::Invalid(format!("there is no broker {name:?}, only {brokers}")));
        }
        Ok(Client::new(handle, context))
    }
}

fn check_config(config: &Config) -> Result<(), Error> {
    let Timing { keep_alive, stall, ping_timeout, suspect_timeout, .. } = config.timing;
    let allowed = Duration::from_millis(1)..=Duration::from_secs(3600);
    let timings = [keep_alive, stall, ping_timeout, suspect_timeout];
    if !timings.iter().all(|timing| allowed.contains(timing)) {
        return Err(Error::Invalid("each timing must be from 1ms to 1h".into()));
    }
    if config.name.as_ref().is_some_and(|name| name.is_empty() || name.contains('\0')) {
        return Err(Error::Invalid("a publisher's name cannot be empty or hold a NUL".into()));
    }
    if config.buffer_bytes == 0 {
        return Err(Error::Invalid("the buffer must hold at least one byte".into()));
    }
    Ok(())
}

/// The error for a connect that timed out. If the client has a broker, it can only have been waiting to
/// claim its publisher's name.
fn timeout_error(handle: &Handle) -> Error {
    Error::Unreachable(handle.with_core(|core| match core.broker() {
        Some(_) => "the lane of the publisher's name has no leader".into(),
        None => format!("cannot reach a broker ({})", core.describe_connection_failures()),
    }))
}

impl IntoFuture for Connect {
    type Output = Result<Client, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.connect())
    }
}
