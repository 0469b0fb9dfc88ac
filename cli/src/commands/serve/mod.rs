//! `tidings init` and `tidings serve`: found a node's directory, and run the node.

mod first_start;
mod own_files;
mod settings;

use std::path::PathBuf;

use tidings_auth::{Credential, JoinToken};
use tidings_node::runtime::{Directory, Identity, ROOT_KEY_FILE, Server};
use tidings_protocol::ClusterMap;
use tidings_transport::transport_from_environment;

use self::first_start::{NewNode, read_token};
use self::own_files::OwnFiles;
use self::settings::resolve_settings;
use crate::config::{NodeConfig, check_dialable};
use crate::failure::{Failure, Outcome};
use crate::local::root_key::{root_key_advice, write_root_key};
use crate::local::signals::{leave_and_stop, on_hangup};
use crate::local::systemd::notify_ready;
use crate::output::note;

const NO_NODE_HERE: &str = "there is no node here, and off loopback `serve` founds no cluster. \
    To found one, run `tidings init` with the same flags. To join one, or to replace a node that has \
    lost its disk, pass a token from `tidings cluster invite`";
const NODE_REMOVED: &str =
    "the node here has been removed from its cluster; to join again, use an empty directory";

/// Run one node. With no arguments it is a whole working system on loopback
#[derive(clap::Args)]
#[command(
    after_help = "On SIGTERM it hands its clients and leaderships to other nodes, then stops. On SIGINT it stops at once. \
On SIGHUP it reads its certificates and keys again. With a config file, only that and the present flags count, and nothing is as at the last start."
)]
pub struct Serve {
    /// A TOML file whose keys are these flags, and which may also set limits, failover timings, history and the gateway [default: as at the last start]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    flags: NodeConfig,
}

/// Found a new cluster in an empty directory, for `serve` to run. It takes the same flags
#[derive(clap::Args)]
#[command(
    after_help = "Run it once, by hand, on the first node. Never put it in a start script: a node that had lost \
                        its disk would found a second cluster."
)]
pub struct Init {
    /// Where to write the key of the cluster's new root, for you to take away. No file is replaced [default: root-key.pem in --dir]
    #[arg(long, value_name = "FILE")]
    root_key: Option<PathBuf>,
    #[command(flatten)]
    serve: Serve,
}

impl Init {
    /// Founds a cluster of one node in an empty directory, and saves its root key and its administrator's
    /// context. It does not start the node.
    pub async fn run(self) -> Outcome {
        let (mut config, file) = self.serve.configuration()?;
        if config.join.is_some() || config.join_file.is_some() {
            return Err(Failure::invalid(
                "init founds a new cluster; to join one, give the token to `tidings serve`",
            ));
        }
        let dir = config.dir()?;
        let directory = Directory::lock(&dir)?;
        if Identity::read(&dir)?.is_some() {
            return Err(Failure::invalid("there is a node here already").at(dir.display()));
        }
        let (identity, root) = NewNode::prepare(&directory, &mut config, file)?.found()?;
        if root.is_none() && self.root_key.is_some() {
            return Err(Failure::invalid(
                "with your own authority or certificates no root is made, so --root-key cannot be given",
            ));
        }
        let administrator = identity.administrator_credential()?;
        let root_key = self.root_key.unwrap_or_else(|| dir.join(ROOT_KEY_FILE));
        // The key is on disk first, so that no cluster exists whose root key was lost in a crash.
        if let Some(root) = &root {
            write_root_key(root, &root_key)?;
        }
        directory.initialise(&identity)?;
        let cluster = identity.cluster_identity.cluster;
        let files = OwnFiles {
            dir,
            cluster,
            node: identity.id,
            client_address: identity.map.members[0].address_for_clients().clone(),
            may_be_default: config.dir.is_none(),
            has_tls_listener: identity.listeners.addresses.keys().any(|kind| kind.has_tls()),
        };
        let saved = files.save(&identity.map, &administrator)?;
        note(format_args!(
            "founded the cluster {cluster}; start its first node with `tidings serve`; {saved}"
        ));
        if root.is_some() {
            note(root_key_advice(&root_key));
        }
        Ok(())
    }
}

impl Serve {
    /// The checked configuration, in which flags and then the environment override the config file, and
    /// that file's path. Without `--config`, the file is the one of the last start.
    fn configuration(mut self) -> Outcome<(NodeConfig, Option<PathBuf>)> {
        if self.flags.transport.is_none() {
            self.flags.transport = transport_from_environment().map_err(Failure::invalid)?;
        }
        let file = match self.config {
            Some(path) => Some(std::path::absolute(path)?),
            None => Identity::read(&self.flags.dir()?)?.and_then(|identity| identity.config_file),
        };
        let config = match &file {
            Some(path) => self.flags.with_file_defaults(path)?,
            None => self.flags,
        };
        config.validate().map_err(Failure::invalid)?;
        config.listeners(&Default::default()).map_err(Failure::invalid)?;
        // A node that has run before may remember an address to advertise.
        if let Some(address) = config.advertise.as_ref().or(config.listen.as_ref())
            && Identity::read(&config.dir()?)?.is_none()
        {
            check_dialable(address).map_err(Failure::invalid)?;
        }
        Ok((config, file))
    }

    /// Runs the node until a signal stops it or it is removed from its cluster. In an empty directory it
    /// first joins a cluster by token, or on loopback founds one. The administrator's context file is kept
    /// up to date as members, authorities and its credential change.
    pub async fn run(self) -> Outcome {
        let (mut config, file) = self.configuration()?;
        let reload_on_hangup = on_hangup()?;
        let log = config.log_format.unwrap_or_default();
        log.start()?;
        let (leave, stop) = leave_and_stop()?;
        tokio::pin!(leave, stop);
        let dir = config.dir()?;
        let directory = Directory::lock(&dir)?;
        let existing = Identity::read(&dir)?;
        let token = read_token(&config, existing.is_some())?;
        let identity = match existing {
            Some(identity) => identity,
            None if token.is_none() && !config.is_on_loopback() => {
                directory.check_vacant(u8::MAX)?;
                return Err(Failure::invalid(NO_NODE_HERE).at(dir.display()));
            }
            None => tokio::select! {
                identity = join_or_found(&directory, &mut config, file.clone(), token.as_ref()) => identity?,
                () = &mut leave => return Ok(()),
                () = &mut stop => return Ok(()),
            },
        };
        let in_dir = |problem| Failure::invalid(problem).at(dir.display());
        let member = identity.member().cloned().ok_or_else(|| in_dir(NODE_REMOVED.to_owned()))?;
        let settings =
            resolve_settings(&identity, &member, &config, file, token.as_ref()).map_err(in_dir)?;
        let map = identity.map.clone();
        let cluster = identity.cluster_identity.cluster;
        let root_key = dir.join(ROOT_KEY_FILE);
        if root_key.exists() {
            tracing::warn!("{}", root_key_advice(&root_key));
        }
        let server = Server::start(directory, identity, settings)?;
        reload_on_hangup(server.reloader());
        let files = OwnFiles {
            dir: dir.clone(),
            cluster,
            node: member.id,
            client_address: server.client_address().clone(),
            may_be_default: config.dir.is_none(),
            has_tls_listener: server.listeners().keys().any(|kind| kind.has_tls()),
        };
        let advice = files.save(&map, &server.administrator())?;
        log.announce(format_args!(
            "{} is listening on {}; {advice}",
            member.name,
            show_addresses(&server)
        ));
        notify_ready().map_err(|error| Failure::from(error).at("NOTIFY_SOCKET"))?;
        let mut is_removed = false;
        let on_change = |map: &ClusterMap, administrator: &Credential| {
            is_removed = map.has_removed(member.id);
            if let Err(failure) = files.save(map, administrator) {
                tracing::warn!("{}", failure.message);
            }
        };
        server.run(leave, stop, on_change).await?;
        if is_removed {
            log.announce(format_args!(
                "{} has been removed from its cluster, and {} may be deleted",
                member.name,
                dir.display()
            ));
        }
        Ok(())
    }
}

/// The node's own address, and then that of each MQTT and HTTP listener.
fn show_addresses(server: &Server) -> String {
    let mut text = server.address().to_string();
    for (kind, address) in server.listeners().iter() {
        text += &format!(", {} on {address}", kind.name());
    }
    text
}

/// Joins the token's cluster, or without a token founds a cluster of one, and writes the node's directory.
/// Only a cluster on loopback is founded here, and the key of its root is not kept.
async fn join_or_found(
    directory: &Directory,
    config: &mut NodeConfig,
    config_file: Option<PathBuf>,
    token: Option<&JoinToken>,
) -> Outcome<Identity> {
    let node = NewNode::prepare(directory, config, config_file)?;
    let identity = match token {
        Some(token) => node.join(token).await?,
        None => node.found()?.0,
    };
    directory.initialise(&identity)?;
    Ok(identity)
}
