//! `tidings serve`

use std::io::{self, IsTerminal};
use std::net::SocketAddr;
use std::path::PathBuf;

use tidings_client::Context;
use tidings_node::runtime::{Directory, Identity, Server, Settings};
use tracing_subscriber::EnvFilter;

use crate::connection::{default_dir, save_context};
use crate::failure::{Failure, Outcome};
use crate::interrupt::interruption;
use crate::node_config::{DEFAULT_LANES, DEFAULT_PORT, NodeConfig};
use crate::terminal::note;

/// Run one node. With no arguments it is a whole working system on loopback
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tidings serve --dir /var/lib/tidings --listen 10.0.0.5:7400")]
pub struct Serve {
    /// A TOML file whose keys are these flags, and which may also set limits, failover timings and history
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    flags: NodeConfig,
}

impl Serve {
    pub async fn run(self) -> Outcome {
        let config = match &self.config {
            Some(path) => self.flags.over_file(path)?,
            None => self.flags,
        };
        config.validate().map_err(Failure::invalid)?;
        start_logging()?;
        let interrupted = interruption()?;
        let dir = config.dir.clone().map_or_else(|| default_dir("node"), Ok)?;
        let directory = Directory::lock(&dir)?;
        let identity = match Identity::read(&dir)? {
            Some(identity) => identity,
            None => found(&directory, &config)?,
        };
        check_against(&identity, &config)
            .map_err(|problem| Failure::invalid(problem).at(dir.display()))?;

        let (member, founding) = (identity.member().clone(), identity.founding.clone());
        let administrator = identity.administrator.clone();
        let NodeConfig { zone, listen, advertise, limits, failover: timing, history, .. } = config;
        let listen = listen.unwrap_or(member.address);
        let server = Server::start(
            directory,
            identity,
            Settings { listen, advertise, zone, limits, timing, history },
        )?;
        let mut line = format!("{} is listening on {}", member.name, server.address());
        if let Some(credential) = administrator {
            let others = founding.members.iter().filter(|other| other.id != member.id);
            let addresses = [server.address()].into_iter().chain(others.map(|other| other.address));
            let context = Context::new(addresses.collect(), credential);
            line = format!("{line}; {}", save_context(&context, &dir, config.dir.is_none())?);
        }
        note(line);
        Ok(server.run(interrupted).await?)
    }
}

fn start_logging() -> Outcome {
    let wanted = std::env::var("TIDINGS_LOG").unwrap_or_else(|_| "error,tidings=info".into());
    let filter =
        EnvFilter::try_new(wanted).map_err(|error| Failure::invalid(error).at("TIDINGS_LOG"))?;
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_target(false);
    log.with_ansi(io::stderr().is_terminal())
        .log_internal_errors(false)
        .with_writer(io::stderr)
        .init();
    Ok(())
}

/// Founds a cluster of one.
fn found(directory: &Directory, config: &NodeConfig) -> Outcome<Identity> {
    let name = config.name.clone().unwrap_or_else(|| "n1".into());
    let address = config.listen.filter(|address| !address.ip().is_unspecified());
    let address = address.unwrap_or(SocketAddr::from(([127, 0, 0, 1], DEFAULT_PORT)));
    let identity =
        Identity::found(vec![(name, address)], config.lanes.unwrap_or(DEFAULT_LANES)).remove(0);
    directory.initialise(&identity)?;
    Ok(identity)
}

/// Refuses to change what was fixed when the cluster was founded.
fn check_against(identity: &Identity, config: &NodeConfig) -> Result<(), String> {
    let (member, founding) = (identity.member(), &identity.founding);
    if config.name.as_ref().is_some_and(|name| *name != member.name) {
        return Err(format!("the node here is named {}, and cannot be renamed", member.name));
    }
    if config.lanes.is_some_and(|lanes| lanes != founding.lanes) {
        return Err(format!(
            "the cluster was founded with {} lanes, which is final",
            founding.lanes
        ));
    }
    let address = config.advertise.or(config.listen).unwrap_or(member.address);
    if founding.members.len() > 1 && address != member.address {
        return Err(format!(
            "the other nodes know this one as {}, so it cannot move",
            member.address
        ));
    }
    Ok(())
}
