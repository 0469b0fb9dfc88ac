//! The values of the MQTT and HTTP listener flags, and the checks that each can get by itself.

use std::net::IpAddr;

use serde::Deserialize;
use tidings_node::runtime::IpNet;
use tidings_protocol::Address;

/// An address, or `None` for `off`.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct AddressOrOff(pub Option<Address>);

impl TryFrom<String> for AddressOrOff {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl std::str::FromStr for AddressOrOff {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.eq_ignore_ascii_case("off") {
            return Ok(Self(None));
        }
        match text.parse() {
            Ok(address) => Ok(Self(Some(address))),
            Err(_) => Err(
                "it should be an address and port, such as 127.0.0.1:1883 or n1.example.org:1883, or off",
            ),
        }
    }
}

/// Trims each entry of a comma-separated flag, and drops the empty ones.
pub fn trimmed(entries: &[String]) -> Vec<String> {
    let entries = entries.iter().map(|entry| entry.trim().to_owned());
    entries.filter(|entry| !entry.is_empty()).collect()
}

/// Parses the values of `--proxy-protocol`: networks and single IP addresses, or just `off`.
pub fn parse_proxies(entries: &[String]) -> Result<Vec<IpNet>, String> {
    let entries = trimmed(entries);
    if matches!(&entries[..], [only] if only.eq_ignore_ascii_case("off")) {
        return Ok(Vec::new());
    }
    let parse = |text: &String| {
        let network = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
        network.map_err(|_| {
            format!("proxy-protocol: {text:?} is not a network, which looks like 10.0.0.0/8")
        })
    };
    entries.iter().map(parse).collect()
}

/// Checks a value of `--allow-origin`: `*`, or a URL with no path.
pub fn check_origin(text: &str) -> Result<(), String> {
    let after_scheme = text.split_once("://").map(|(_, rest)| rest.trim_end_matches('/'));
    if text == "*" || after_scheme.is_some_and(|rest| !rest.contains('/')) {
        return Ok(());
    }
    Err(format!("{text:?} is not an origin, which looks like https://example.org:8000"))
}

/// Checks a value of `--allow-host`: an IP address or a DNS name.
pub fn check_host(text: &str) -> Result<(), String> {
    let is_dns_name = text.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    if is_dns_name || text.parse::<IpAddr>().is_ok() {
        return Ok(());
    }
    Err(format!("{text:?} is not a host's name, which looks like broker.example.org"))
}
