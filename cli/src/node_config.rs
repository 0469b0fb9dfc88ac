//! A node's settings, from flags and from a TOML file.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use tidings_node::{HistoryConfig, Timing};
use tidings_protocol::Limits;

use crate::failure::{Failure, Outcome};

pub const DEFAULT_LANES: u8 = 6;
pub const DEFAULT_PORT: u16 = 7400;
/// Each lane has a thread that writes its log.
const MOST_LANES: u8 = 64;

/// Every flag is also a key of the file.
#[derive(clap::Args, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NodeConfig {
    /// Where the node keeps its data [default: tidings/node in the user's data folder]
    #[arg(long)]
    pub dir: Option<PathBuf>,
    /// The node's name, fixed at its first start [default: n1]
    #[arg(long)]
    pub name: Option<String>,
    /// Where the node is; clients prefer brokers of their own zone
    #[arg(long)]
    pub zone: Option<String>,
    /// The UDP address to listen on [default: 127.0.0.1:7400, or that of the first start]
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<SocketAddr>,
    /// The address at which clients reach the node, if it is not the one listened on
    #[arg(long, value_name = "ADDR")]
    pub advertise: Option<SocketAddr>,
    /// How many lanes the cluster has, fixed when it is founded [default: 6]
    #[arg(long, value_name = "N")]
    pub lanes: Option<u8>,
    #[arg(skip)]
    pub limits: Limits,
    #[arg(skip)]
    pub failover: Timing,
    #[arg(skip)]
    pub history: HistoryConfig,
}

impl NodeConfig {
    /// Fills in what the flags left out. A `dir` in the file is relative to the file.
    pub fn over_file(self, path: &Path) -> Outcome<Self> {
        let complain = |problem: String| Failure::invalid(problem).at(path.display());
        let text = std::fs::read_to_string(path).map_err(|error| complain(error.to_string()))?;
        let file: Self = toml::from_str(&text).map_err(|error| {
            let line = 1 + text[..error.span().unwrap_or_default().start].matches('\n').count();
            complain(format!("line {line}: {}", error.message()))
        })?;
        Ok(Self {
            dir: self.dir.or(file.dir.map(|dir| path.with_file_name("").join(dir))),
            name: self.name.or(file.name),
            zone: self.zone.or(file.zone),
            listen: self.listen.or(file.listen),
            advertise: self.advertise.or(file.advertise),
            lanes: self.lanes.or(file.lanes),
            limits: file.limits,
            failover: file.failover,
            history: file.history,
        })
    }

    pub fn validate(&self) -> Result<(), String> {
        if self.lanes.is_some_and(|lanes| !(1..=MOST_LANES).contains(&lanes)) {
            return Err(format!("lanes must be from 1 to {MOST_LANES}"));
        }
        for (setting, text) in [("name", &self.name), ("zone", &self.zone)] {
            let is_plain =
                |text: &String| (1..=64).contains(&text.len()) && !text.contains(char::is_control);
            if !text.as_ref().is_none_or(is_plain) {
                return Err(format!(
                    "a {setting} is from 1 to 64 bytes, with no control characters"
                ));
            }
        }
        if self.advertise.or(self.listen).is_some_and(|address| address.ip().is_unspecified()) {
            return Err(
                "to listen on every interface, advertise an address that clients can dial".into()
            );
        }
        if self.advertise.is_some_and(|address| address.port() == 0) {
            return Err("the advertised address needs a port".into());
        }
        self.limits.validate().and(self.failover.validate()).and(self.history.validate())
    }
}
