//! Where a node listens for MQTT and HTTP, and for whom.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use tidings_gateway::net::{Door, Guard, Sockets};
use tidings_protocol::Limits;
use tidings_transport::{Authority, tls_for_gateway};

use super::{Error, Identity};

/// A node remembers these from one start to the next.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Doors {
    pub addresses: BTreeMap<Door, SocketAddr>,
    pub hosts: Vec<String>,
    pub origins: Vec<String>,
}

impl Doors {
    /// `public` is the address by which others know the node. Also gives where they may send MQTT clients.
    pub(super) fn open(
        &self,
        public: IpAddr,
        identity: &Identity,
        limits: &Limits,
    ) -> Result<(Sockets, Option<SocketAddr>), Error> {
        let own = self.addresses.values().map(SocketAddr::ip).filter(|ip| !ip.is_unspecified());
        let own = own
            .chain([public])
            .map(|ip| ip.to_string())
            .chain(["localhost", "127.0.0.1", "::1"].map(String::from));
        let hosts = Vec::from_iter(self.hosts.iter().cloned().chain(own));
        let tls = || {
            tls_for_gateway(
                &Authority::load(identity.founding.cluster, &identity.authority())?
                    .issue_for_hosts(&hosts)?,
            )
        };
        let tls = self.addresses.keys().any(|door| door.has_tls()).then(tls).transpose()?;
        let sockets = Sockets::listen(
            &self.addresses,
            tls,
            Guard { hosts, origins: self.origins.clone() },
            limits,
        );
        let sockets = sockets.map_err(|(address, error)| Error::Listen { address, error })?;
        let mqtt = [Door::Mqtt, Door::MqttTls].iter().find_map(|door| sockets.addresses.get(door));
        let mqtt = mqtt.map(|&bound| {
            if bound.ip().is_unspecified() { SocketAddr::new(public, bound.port()) } else { bound }
        });
        Ok((sockets, mqtt))
    }
}
