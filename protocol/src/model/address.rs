//! Where a node is reached, and by which transport.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The longest name that DNS allows.
const MAX_NAME_BYTES: usize = 253;

/// A host and a port, such as `10.0.0.1:7400`, `[::1]:7400` or `n1.example.org:7400`. A name is resolved
/// each time that it is dialled.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Address(Kind);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Kind {
    Ip(SocketAddr),
    /// A DNS name in lower case, and a port.
    Name(Arc<str>, u16),
}

impl Address {
    /// The IP address and port. `None` if the host is a name.
    pub fn socket_addr(&self) -> Option<SocketAddr> {
        match self.0 {
            Kind::Ip(address) => Some(address),
            Kind::Name(..) => None,
        }
    }

    /// The name, or the IP address without brackets.
    pub fn host(&self) -> String {
        match &self.0 {
            Kind::Ip(address) => address.ip().to_string(),
            Kind::Name(name, _) => name.to_string(),
        }
    }

    /// The port, which is the same for UDP and TCP.
    pub fn port(&self) -> u16 {
        match self.0 {
            Kind::Ip(address) => address.port(),
            Kind::Name(_, port) => port,
        }
    }

    /// The same host with another port.
    #[must_use]
    pub fn with_port(&self, port: u16) -> Self {
        let mut kind = self.0.clone();
        match &mut kind {
            Kind::Ip(address) => address.set_port(port),
            Kind::Name(_, own) => *own = port,
        }
        Self(kind)
    }

    /// Whether the host is a loopback address, or the name `localhost`.
    pub fn is_loopback(&self) -> bool {
        match &self.0 {
            Kind::Ip(address) => address.ip().to_canonical().is_loopback(),
            Kind::Name(name, _) => &**name == "localhost",
        }
    }

    /// Whether the host is `0.0.0.0` or `[::]`, which stand for every interface and cannot be dialled.
    pub fn is_unspecified(&self) -> bool {
        self.socket_addr().is_some_and(|address| address.ip().is_unspecified())
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self(Kind::Ip(address))
    }
}

impl<I: Into<IpAddr>> From<(I, u16)> for Address {
    fn from(parts: (I, u16)) -> Self {
        SocketAddr::from(parts).into()
    }
}

impl PartialEq<SocketAddr> for Address {
    fn eq(&self, other: &SocketAddr) -> bool {
        self.socket_addr() == Some(*other)
    }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if let Ok(address) = text.parse::<SocketAddr>() {
            return Ok(address.into());
        }
        let name_and_port = text.rsplit_once(':').and_then(|(name, port)| {
            let port = port.parse().ok()?;
            is_host_name(name).then(|| Kind::Name(name.to_ascii_lowercase().into(), port))
        });
        name_and_port.map(Self).ok_or_else(|| {
            format!(
                "{text:?} is not a host and port, such as n1.example.org:7400, 10.0.0.1:7400 or [::1]:7400"
            )
        })
    }
}

/// Whether `name` is a DNS name. Its last label is not a number, so a mistyped IPv4 address is no name.
fn is_host_name(name: &str) -> bool {
    let name = name.strip_suffix('.').unwrap_or(name);
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
            && !label.starts_with('-')
            && !label.ends_with('-')
    };
    let last_label = name.rsplit('.').next().unwrap_or(name);
    name.len() <= MAX_NAME_BYTES
        && name.split('.').all(is_label)
        && !last_label.chars().all(|c| c.is_ascii_digit())
}

impl TryFrom<String> for Address {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Address> for String {
    fn from(address: Address) -> Self {
        address.to_string()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Ip(address) => address.fmt(f),
            Kind::Name(name, port) => f.pad(&format!("{name}:{port}")),
        }
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// What carries a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Transport {
    /// QUIC, over UDP.
    Udp,
    /// TCP.
    Tcp,
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["udp", "tcp"][*self as usize])
    }
}

/// The transports by which a client or a node dials.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", rename_all = "kebab-case")]
pub enum TransportChoice {
    /// UDP, or TCP where UDP gets no answer.
    #[default]
    Auto,
    /// Only UDP.
    Udp,
    /// Only TCP.
    Tcp,
}

impl FromStr for TransportChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "udp" => Ok(Self::Udp),
            "tcp" => Ok(Self::Tcp),
            _ => Err(format!("a transport is auto, udp or tcp, and not {text:?}")),
        }
    }
}

impl TryFrom<String> for TransportChoice {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_both_kinds_of_ip_address_are_read_back_as_written() {
        for text in ["10.0.0.1:7400", "[::1]:7400", "n1:1", "tidings-0.tidings.svc.:7400"] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
        assert_eq!(" N1.Example.org:7400".parse::<Address>().unwrap().host(), "n1.example.org");
    }

    #[test]
    fn what_is_no_host_and_port_is_refused() {
        for text in
            ["n1", "n1:", ":7400", "n1:70000", "::1:7400", "10.0.0.256:1", "udp://n1:1", "a b:1"]
        {
            assert!(text.parse::<Address>().unwrap_err().contains("host and port"), "{text}");
        }
    }
}
