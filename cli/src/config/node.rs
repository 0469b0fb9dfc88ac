//! A node's settings, from flags and from a TOML file.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use tidings_gateway::GatewaySettings;
use tidings_gateway::net::ListenerKind;
use tidings_node::runtime::ListenerConfig;
use tidings_node::{HistoryConfig, Timing};
use tidings_protocol::access::{ANONYMOUS, check_user_name};
use tidings_protocol::wire::check_label;
use tidings_protocol::{Address, Limits, Roles, TransportChoice};
use toml::Spanned;
use toml::de::{DeTable, Deserializer};

use super::keys::NodeKeys;
use super::listeners::{AddressOrOff, check_host, check_origin, parse_proxies, trimmed};
use super::logging::LogFormat;
use crate::failure::{Failure, Outcome};
use crate::local::default_dir;

/// Each lane has a thread that writes its log.
pub const MAX_LANES: u8 = 64;

/// A value of `--roles`.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    Broker,
    Coordinator,
}

/// A node's settings. Every flag is also a key of the config file, and the last four fields are
/// tables that only the file has.
#[derive(clap::Args, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct NodeConfig {
    /// Where the node keeps its data [default: tidings/node in the user's data folder]
    #[arg(long)]
    pub dir: Option<PathBuf>,
    /// The node's name, fixed at its first start [default: n1, n2 and so on]
    #[arg(long)]
    pub name: Option<String>,
    /// Where the node is. Replicas are spread over zones, and clients prefer their own [default: as at the last start]
    #[arg(long)]
    pub zone: Option<String>,
    /// The host and port to listen on, for UDP and TCP. Another one moves the node [default: 127.0.0.1:7400, or as at the last start]
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<Address>,
    /// The host and port at which clients and other nodes reach the node, if it is not the one listened on
    #[arg(long, value_name = "ADDR")]
    pub advertise: Option<Address>,
    /// What clients are told to dial, if that is not what other nodes dial, or `off` [default: as at the last start]
    #[arg(long, value_name = "ADDR")]
    pub advertise_client: Option<AddressOrOff>,
    /// Where another node is now, in case all of them have moved while this one was down
    #[arg(long, value_name = "ADDR", value_delimiter = ',')]
    pub peer: Option<Vec<Address>>,
    /// How the node dials others. With udp it does not listen on TCP [default: $TIDINGS_TRANSPORT, then auto]
    #[arg(long, value_name = "auto|udp|tcp")]
    pub transport: Option<TransportChoice>,
    /// Networks whose TCP connections must begin with a PROXY header, as a load balancer's do, or `off` [default: as at the last start]
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    pub proxy_protocol: Option<Vec<String>>,
    /// Join the cluster that gave this token with `cluster invite`. A node that has joined only checks that it is for the same cluster
    #[arg(long, value_name = "TOKEN")]
    pub join: Option<String>,
    /// The same, from a file, which other users of the machine cannot see as they can a command line
    #[arg(long, value_name = "FILE", conflicts_with = "join")]
    pub join_file: Option<PathBuf>,
    /// How the log is written to standard error. TIDINGS_LOG sets its level [default: text]
    #[arg(long, value_name = "FORMAT")]
    pub log_format: Option<LogFormat>,
    /// What the node is willing to be [default: broker,coordinator, or as at the last start]
    #[arg(long, value_delimiter = ',')]
    pub roles: Option<Vec<Role>>,
    /// How many lanes the cluster has, fixed when it is founded [default: 6]
    #[arg(long, value_name = "N")]
    pub lanes: Option<u8>,
    /// The TCP address for MQTT, or `off` [default: as at the last start, and at first off]
    #[arg(long, value_name = "ADDR", help_heading = "MQTT and HTTP")]
    pub mqtt: Option<AddressOrOff>,
    /// The same, for MQTT over TLS
    #[arg(long, value_name = "ADDR", help_heading = "MQTT and HTTP")]
    pub mqtt_tls: Option<AddressOrOff>,
    /// The same, for HTTP and for MQTT over WebSocket
    #[arg(long, value_name = "ADDR", help_heading = "MQTT and HTTP")]
    pub http: Option<AddressOrOff>,
    /// The same, for those over TLS
    #[arg(long, value_name = "ADDR", help_heading = "MQTT and HTTP")]
    pub https: Option<AddressOrOff>,
    /// Names by which MQTT and HTTP clients reach the node, besides its addresses [default: as at the last start]
    #[arg(long, value_name = "NAME", value_delimiter = ',', help_heading = "MQTT and HTTP")]
    pub allow_host: Option<Vec<String>>,
    /// Sites whose pages may use the node, such as `https://example.org` [default: as at the last start]
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',', help_heading = "MQTT and HTTP")]
    pub allow_origin: Option<Vec<String>>,
    /// Take MQTT and HTTP clients with no credential, on loopback only, as the nodes of `dev` do
    #[arg(long, help_heading = "MQTT and HTTP")]
    pub anonymous: bool,
    /// Take MQTT and HTTP clients with no credential for this user, whose rights they get
    #[arg(long, value_name = "USER", help_heading = "MQTT and HTTP")]
    pub guest: Option<String>,
    /// Let --mqtt and --http listen off loopback, where passwords and samples travel unencrypted
    #[arg(long, help_heading = "MQTT and HTTP")]
    pub allow_plaintext: bool,
    #[command(flatten)]
    #[serde(skip)]
    pub keys: NodeKeys,
    #[arg(skip)]
    pub gateway: GatewaySettings,
    #[arg(skip)]
    pub limits: Limits,
    #[arg(skip)]
    pub failover: Timing,
    #[arg(skip)]
    pub history: HistoryConfig,
}

impl NodeConfig {
    /// Fills in from a config file what the flags left out. A path in the file is relative to the
    /// file.
    pub fn with_file_defaults(self, path: &Path) -> Outcome<Self> {
        let in_file = |problem: String| Failure::invalid(problem).at(path.display());
        let text = tidings_auth::read_text(path).map_err(|error| in_file(error.to_string()))?;
        let explain = |error: toml::de::Error| {
            let line = error
                .span()
                .map(|span| format!("line {}: ", 1 + text[..span.start].matches('\n').count()));
            in_file(line.unwrap_or_default() + error.message())
        };
        // `NodeKeys` has no table of its own in the file, so its keys are split off before the rest
        // is read.
        let mut table = DeTable::parse(&text).map_err(explain)?;
        let mut keys = Spanned::new(table.span(), DeTable::new());
        for name in NodeKeys::NAMES {
            if let Some((key, value)) = table.get_mut().remove_entry(name) {
                keys.get_mut().insert(key, value);
            }
        }
        let keys = NodeKeys::deserialize(Deserializer::from(keys)).map_err(explain)?;
        let file = Self::deserialize(Deserializer::from(table)).map_err(explain)?;
        let beside = |file: PathBuf| path.with_file_name("").join(file);
        Ok(Self {
            dir: self.dir.or(file.dir.map(beside)),
            name: self.name.or(file.name),
            zone: self.zone.or(file.zone),
            listen: self.listen.or(file.listen),
            advertise: self.advertise.or(file.advertise),
            advertise_client: self.advertise_client.or(file.advertise_client),
            peer: self.peer.or(file.peer),
            transport: self.transport.or(file.transport),
            proxy_protocol: self.proxy_protocol.or(file.proxy_protocol),
            join: self.join.or(file.join),
            join_file: self.join_file.or(file.join_file.map(beside)),
            log_format: self.log_format.or(file.log_format),
            guest: self.guest.or(file.guest),
            allow_plaintext: self.allow_plaintext || file.allow_plaintext,
            keys: self.keys.or(keys, beside),
            roles: self.roles.or(file.roles),
            lanes: self.lanes.or(file.lanes),
            mqtt: self.mqtt.or(file.mqtt),
            mqtt_tls: self.mqtt_tls.or(file.mqtt_tls),
            http: self.http.or(file.http),
            https: self.https.or(file.https),
            allow_host: self.allow_host.or(file.allow_host),
            allow_origin: self.allow_origin.or(file.allow_origin),
            anonymous: self.anonymous || file.anonymous,
            gateway: file.gateway,
            limits: file.limits,
            failover: file.failover,
            history: file.history,
        })
    }

    /// The node's data directory: the configured one, or else the default.
    pub fn dir(&self) -> Outcome<PathBuf> {
        self.dir.clone().map_or_else(|| default_dir("node"), Ok)
    }

    /// The MQTT and HTTP listeners for this start, checked. A setting that is left out keeps its value in
    /// `last`, which is that of the previous start.
    pub fn listeners(&self, last: &ListenerConfig) -> Result<ListenerConfig, String> {
        let mut listeners = ListenerConfig {
            addresses: last.addresses.clone(),
            hosts: trimmed(self.allow_host.as_ref().unwrap_or(&last.hosts)),
            origins: trimmed(self.allow_origin.as_ref().unwrap_or(&last.origins)),
            key_files: self.keys.files(&last.key_files)?,
            proxies: match &self.proxy_protocol {
                Some(entries) => parse_proxies(entries)?,
                None => last.proxies.clone(),
            },
        };
        let flags = [
            (ListenerKind::Mqtt, &self.mqtt),
            (ListenerKind::MqttTls, &self.mqtt_tls),
            (ListenerKind::Http, &self.http),
            (ListenerKind::Https, &self.https),
        ];
        for (kind, flag) in flags {
            match flag {
                Some(AddressOrOff(Some(address))) => {
                    self.check_encrypted(kind, address)?;
                    listeners.addresses.insert(kind, address.clone());
                }
                Some(AddressOrOff(None)) => {
                    listeners.addresses.remove(&kind);
                }
                None => {}
            }
        }
        for (kind, address) in &listeners.addresses {
            if self.anonymous && !address.is_loopback() {
                return Err(format!(
                    "anonymous clients are taken only on loopback, and {} is at {address}; see --guest",
                    kind.name()
                ));
            }
        }
        for origin in &listeners.origins {
            check_origin(origin)?;
        }
        for host in &listeners.hosts {
            check_host(host)?;
        }
        Ok(listeners)
    }

    /// Refuses a listener off loopback that has no TLS, unless `--allow-plaintext` was given.
    fn check_encrypted(&self, kind: ListenerKind, address: &Address) -> Result<(), String> {
        if kind.has_tls() || address.is_loopback() || self.allow_plaintext {
            return Ok(());
        }
        let with_tls =
            if kind == ListenerKind::Mqtt { ListenerKind::MqttTls } else { ListenerKind::Https };
        Err(format!(
            "{} at {address} would be off loopback with no TLS; use --{}, or else pass --allow-plaintext",
            kind.name(),
            with_tls.name()
        ))
    }

    /// Whether no address off loopback is configured for native clients and other nodes.
    pub fn is_on_loopback(&self) -> bool {
        self.listen.iter().chain(&self.advertise).all(Address::is_loopback)
    }

    /// The address for clients at this start. If the setting is left out, it is `last`.
    pub fn advertise_client(&self, last: Option<Address>) -> Option<Address> {
        self.advertise_client.clone().map_or(last, |given| given.0)
    }

    /// The user as whom MQTT and HTTP clients with no credential are let in, if any.
    pub fn guest(&self) -> Option<String> {
        if self.anonymous { Some(ANONYMOUS.to_owned()) } else { self.guest.clone() }
    }

    /// The configured roles, or `None` if they are left out.
    pub fn roles(&self) -> Option<Roles> {
        self.roles.as_ref().map(|roles| {
            match [Role::Broker, Role::Coordinator].map(|role| roles.contains(&role)) {
                [true, true] => Roles::Both,
                [true, false] => Roles::Broker,
                [false, _] => Roles::Coordinator,
            }
        })
    }

    /// Checks everything that does not depend on the node's last start.
    pub fn validate(&self) -> Result<(), String> {
        if self.lanes.is_some_and(|lanes| !(1..=MAX_LANES).contains(&lanes)) {
            return Err(format!("lanes must be from 1 to {MAX_LANES}"));
        }
        check_label("name", self.name.as_deref())?;
        check_label("zone", self.zone.as_deref())?;
        if let Some(guest) = &self.guest {
            check_user_name(guest)?;
        }
        if self.anonymous && self.guest.is_some() {
            return Err("a node takes one of anonymous and guest".into());
        }
        self.keys.validate()?;
        if self.roles.as_ref().is_some_and(Vec::is_empty) {
            return Err("a node needs a role".into());
        }
        for address in self.advertise.iter().chain(&self.advertise_client(None)) {
            check_dialable(address)?;
            if address.port() == 0 {
                return Err("the advertised address needs a port".into());
            }
        }
        for peer in self.peer.iter().flatten() {
            if peer.is_unspecified() || peer.port() == 0 {
                return Err(format!("the peer {peer} is not an address that can be dialled"));
            }
        }
        self.limits.validate()?;
        self.failover.validate()?;
        self.history.validate()?;
        self.gateway.validate()
    }
}

/// Checks the address that a node would give to clients and other nodes.
pub fn check_dialable(address: &Address) -> Result<(), String> {
    if address.is_unspecified() {
        return Err(
            "to listen on every interface, advertise an address that clients can dial".into()
        );
    }
    Ok(())
}
