//! `tidings serve`

use std::net::{SocketAddr, UdpSocket};
use std::path::PathBuf;
use std::time::SystemTime;

use tidings_client::Context;
use tidings_gateway::GatewayConfig;
use tidings_node::runtime::{self, Directory, Identity, Server, Settings};
use tidings_protocol::wire::Application;
use tidings_protocol::{ClusterMap, Member, NodeId};
use tidings_transport::Token;

use crate::connection::save_context;
use crate::failure::{Failure, Outcome};
use crate::interrupt::leave_and_stop;
use crate::node_config::{DEFAULT_LANES, DEFAULT_PORT, NodeConfig};

/// Run one node. With no arguments it is a whole working system on loopback
#[derive(clap::Args)]
#[command(
    after_help = "On SIGTERM it hands its clients and leaderships to other nodes, then stops. On SIGINT it stops at once."
)]
pub struct Serve {
    /// A TOML file whose keys are these flags, and which may also set limits, failover timings, history and the gateway [default: as at the last start]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    flags: NodeConfig,
}

impl Serve {
    pub async fn run(self) -> Outcome {
        let file = match self.config {
            Some(path) => Some(std::path::absolute(path)?),
            None => Identity::read(&self.flags.dir()?)?.and_then(|identity| identity.config_file),
        };
        let mut config = match &file {
            Some(path) => self.flags.over_file(path)?,
            None => self.flags,
        };
        config
            .validate()
            .and(config.doors(&Default::default()).map(drop))
            .map_err(Failure::invalid)?;
        let token = config
            .join
            .as_deref()
            .map(str::parse::<Token>)
            .transpose()
            .map_err(Failure::invalid)?;
        let log = config.log_format.unwrap_or_default();
        log.start()?;
        let (leave, stop) = leave_and_stop()?;
        tokio::pin!(leave, stop);
        let dir = config.dir()?;
        let directory = Directory::lock(&dir)?;
        let identity = match Identity::read(&dir)? {
            Some(identity) => identity,
            None => tokio::select! {
            identity = begin(&directory, &mut config, token.as_ref()) => identity?,
            () = &mut leave => return Ok(()),
                () = &mut stop => return Ok(()),
            },
        };
        let in_dir = |problem| Failure::invalid(problem).at(dir.display());
        let member = identity.member().cloned().ok_or_else(|| in_dir("the node here has been removed from its cluster; to join again, use an empty directory".to_owned()))?;
        let settings =
            settings(&identity, &member, (&config, file), token.as_ref()).map_err(in_dir)?;
        let (map, credential) = (identity.map.clone(), identity.administrator.clone());
        let server = Server::start(directory, identity, settings)?;
        let own = server.address();
        let context = |map: &ClusterMap| {
            let others =
                map.members.iter().filter(|other| other.id != member.id).map(|other| other.address);
            Context::new(
                map.member(member.id).map(|_| own).into_iter().chain(others).collect(),
                credential.clone(),
            )
        };
        let (mut saved, mut is_removed) = (context(&map), false);
        let doors = String::from_iter(
            server.doors().iter().map(|(door, address)| format!(", {} on {address}", door.name())),
        );
        if server.doors().keys().any(|door| door.has_tls()) {
            std::fs::write(dir.join("authority.pem"), &credential.authority)?;
        }
        log.tell(format_args!(
            "{} is listening on {own}{doors}; {}",
            member.name,
            save_context(&saved, &dir, config.dir.is_none())?
        ));
        sd_notify::notify(&[sd_notify::NotifyState::Ready])?;
        let watch = |map: &ClusterMap| {
            is_removed = map.has_removed(member.id);
            if std::mem::replace(&mut saved, context(map)).addresses() != saved.addresses()
                && let Err(failure) = save_context(&saved, &dir, config.dir.is_none())
            {
                tracing::warn!("{}", failure.message);
            }
        };
        server.run(leave, stop, watch).await?;
        if is_removed {
            log.tell(format_args!(
                "{} has been removed from its cluster, and {} may be deleted",
                member.name,
                dir.display()
            ));
        }
        Ok(())
    }
}

/// Joins the token's cluster, or else founds a cluster of one.
async fn begin(
    directory: &Directory,
    config: &mut NodeConfig,
    token: Option<&Token>,
) -> Outcome<Identity> {
    directory.check_vacant(u8::MAX)?;
    let read = |path: &PathBuf| {
        let text = tidings_transport::read_text(path).map_err(|error| error.to_string());
        text.and_then(|text| text.parse::<Token>())
            .map_err(|problem| Failure::invalid(problem).at(path.display()))
    };
    let filed = config.join_file.as_ref().filter(|_| token.is_none()).map(read).transpose()?;
    let token = token.or(filed.as_ref());

    // So that an address which is taken does not cost the token.
    let address = config.listen.unwrap_or(([127, 0, 0, 1], DEFAULT_PORT).into());
    let bound = UdpSocket::bind(address).and_then(|socket| socket.local_addr());
    let listen =
        *config.listen.insert(bound.map_err(|error| runtime::Error::Listen { address, error })?);
    let (name, address, zone, roles) = (
        config.name.clone(),
        config.advertise.unwrap_or(listen),
        config.zone.clone(),
        config.roles().unwrap_or_default(),
    );
    let mut identity = match token {
        Some(_) if config.lanes.is_some() => {
            return Err(Failure::invalid(
                "a node that joins takes the lanes of its cluster, so `lanes` cannot be set",
            ));
        }
        Some(_) if config.keys.names_authority() => {
            return Err(Failure::invalid(
                "a node that joins takes the authority of its cluster, so none can be set",
            ));
        }
        Some(token) => {
            let wall = SystemTime::now().into();
            runtime::join(
                token,
                Application { secret: token.secret, name, address, zone, roles, wall },
            )
            .await?
        }
        None => {
            let founder = Member {
                zone,
                roles,
                ..Member::new(NodeId(1), name.unwrap_or("n1".into()), address)
            };
            Identity::found(
                vec![founder],
                config.lanes.unwrap_or(DEFAULT_LANES),
                config.keys.authority()?,
            )
            .remove(0)
        }
    };
    (identity.listen, identity.advertise) = (listen, config.advertise);
    directory.initialise(&identity)?;
    Ok(identity)
}

/// Fills in what is left out from the last start, and refuses to change what is fixed.
fn settings(
    identity: &Identity,
    member: &Member,
    (config, config_file): (&NodeConfig, Option<PathBuf>),
    token: Option<&Token>,
) -> Result<Settings, String> {
    let (lanes, is_alone) = (identity.founding.lanes, identity.map.members.len() == 1);
    if token.is_some_and(|token| !token.is_for(&identity.authority.certificate)) {
        return Err("the node here belongs to another cluster than the token; to join, use an empty directory".into());
    }
    if config.keys.names_other_than(&identity.authority) {
        return Err("the cluster was founded under another authority, which is final".into());
    }
    if config.name.as_ref().is_some_and(|name| *name != member.name) {
        return Err(format!("the node here is named {}, and cannot be renamed", member.name));
    }
    if config.lanes.is_some_and(|wanted| wanted != lanes) {
        return Err(format!("the cluster was founded with {lanes} lanes, which is final"));
    }
    let keeps_port = |listen: SocketAddr| {
        SocketAddr::new(
            listen.ip(),
            if listen.port() == 0 && !is_alone { identity.listen.port() } else { listen.port() },
        )
    };
    let listen = config.listen.map_or(identity.listen, keeps_port);
    let advertise =
        config.advertise.or(identity.advertise.filter(|_| !is_alone || config.listen.is_none()));
    if !is_alone && advertise.unwrap_or(listen) != member.address {
        return Err(format!(
            "the other nodes know this one as {}, so it cannot move; remove it from the cluster, and join again from an empty directory",
            member.address
        ));
    }
    let (zone, roles) =
        (config.zone.clone().or(member.zone.clone()), config.roles().unwrap_or(member.roles));
    Ok(Settings {
        listen,
        advertise,
        config_file,
        zone,
        roles,
        limits: config.limits,
        timing: config.failover,
        history: config.history,
        doors: config.doors(&identity.doors)?,
        gateway: GatewayConfig { mqtt: config.gateway, doors: Default::default() },
        guest: config.guest(),
        certificate_lifetime: config.keys.lifetime(),
    })
}
