//! The PROXY protocol, versions 1 and 2, by which a load balancer says who a TCP connection is from.
//!
//! A connection from a listed source must begin with a header, and no other connection's is believed. The
//! protocol's specification forbids guessing whether there is one.

use std::net::SocketAddr;

use ipnet::IpNet;
use ppp::{v1, v2};

/// No header is shorter than this, and it is enough to tell the versions apart.
const MIN_BYTES: usize = 15;
const V1_MAX_BYTES: usize = 107;
/// The part of a version 2 header that ends with the length of the rest.
const V2_FIXED_BYTES: usize = 16;
const V2_MAX_BYTES: usize = 4096;

/// Whether a connection from `address` is from one of the load balancers in `sources`.
pub fn is_proxy(sources: &[IpNet], address: SocketAddr) -> bool {
    sources.iter().any(|source| source.contains(&address.ip().to_canonical()))
}

/// A header that is being read. It never asks for a byte that follows the header.
#[derive(Default)]
pub struct ProxyHeader(Vec<u8>);

impl ProxyHeader {
    /// How many more bytes to read before the next call of [`push`](Self::push), at most.
    pub fn wanted(&self) -> usize {
        let bytes = &self.0;
        let length = match bytes.get(V2_FIXED_BYTES - 2..V2_FIXED_BYTES) {
            _ if bytes.len() < MIN_BYTES => MIN_BYTES,
            Some(&[high, low]) if bytes.starts_with(v2::PROTOCOL_PREFIX) => {
                V2_FIXED_BYTES + usize::from(u16::from_be_bytes([high, low]))
            }
            _ if bytes.starts_with(b"PROXY ") && bytes.ends_with(b"\r\n") => bytes.len(),
            _ => bytes.len() + 1,
        };
        length - bytes.len()
    }

    /// Takes bytes from the connection. Once the header is whole, returns the client's address, or
    /// `proxy` if the load balancer speaks for itself. The error is for the log.
    pub fn push(&mut self, bytes: &[u8], proxy: SocketAddr) -> Result<Option<SocketAddr>, String> {
        self.0.extend(bytes);
        let begins_as =
            |prefix: &[u8]| self.0.iter().zip(prefix).all(|(own, wanted)| own == wanted);
        let is_v1 = begins_as(b"PROXY ");
        if !is_v1 && !begins_as(v2::PROTOCOL_PREFIX) {
            return Err("it is from a source in --proxy-protocol, and sent no PROXY header".into());
        }
        let malformed =
            |problem: &dyn std::fmt::Display| format!("its PROXY header is malformed: {problem}");
        if self.0.len() + self.wanted() > if is_v1 { V1_MAX_BYTES } else { V2_MAX_BYTES } {
            return Err(malformed(&"it is too long"));
        }
        if self.wanted() > 0 {
            return Ok(None);
        }
        Ok(Some(if is_v1 {
            match v1::Header::try_from(&self.0[..]).map_err(|error| malformed(&error))?.addresses {
                v1::Addresses::Tcp4(ends) => (ends.source_address, ends.source_port).into(),
                v1::Addresses::Tcp6(ends) => (ends.source_address, ends.source_port).into(),
                v1::Addresses::Unknown => proxy,
            }
        } else {
            let header = v2::Header::try_from(&self.0[..]).map_err(|error| malformed(&error))?;
            match (header.command, header.addresses) {
                (v2::Command::Proxy, v2::Addresses::IPv4(ends)) => {
                    (ends.source_address, ends.source_port).into()
                }
                (v2::Command::Proxy, v2::Addresses::IPv6(ends)) => {
                    (ends.source_address, ends.source_port).into()
                }
                _ => proxy,
            }
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads a header from the start of `bytes`, and returns the client's address and what is left.
    fn read(mut bytes: &[u8]) -> Result<(String, &[u8]), String> {
        let mut header = ProxyHeader::default();
        loop {
            let taken = bytes.split_off(..header.wanted()).ok_or("cut short")?;
            if let Some(address) = header.push(taken, ([10, 0, 0, 9], 9).into())? {
                return Ok((address.to_string(), bytes));
            }
        }
    }

    #[test]
    fn both_versions_give_the_client_and_leave_what_follows() {
        let v2 = b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xc0\0\x02\x01\x0a\0\0\x01\0\x50\0\x51rest";
        let local = b"\r\n\r\n\0\r\nQUIT\n\x20\0\0\0rest";
        for (bytes, client) in [
            (&b"PROXY TCP4 192.0.2.1 10.0.0.1 80 81\r\nrest"[..], "192.0.2.1:80"),
            (b"PROXY TCP6 2001:db8::1 ::1 80 81\r\nrest", "[2001:db8::1]:80"),
            (b"PROXY UNKNOWN\r\nrest", "10.0.0.9:9"),
            (v2, "192.0.2.1:80"),
            (local, "10.0.0.9:9"),
        ] {
            assert_eq!(read(bytes), Ok((client.to_owned(), &b"rest"[..])));
        }
    }

    #[test]
    fn anything_else_is_refused_with_the_cause() {
        assert!(read(b"GET / HTTP/1.1\r\n\r\n").unwrap_err().contains("no PROXY header"));
        assert!(read(b"PROXY TCP4 a b c d\r\n").unwrap_err().contains("malformed"));
        assert!(read(&[b"PROXY ", &[b'1'; 200][..]].concat()).unwrap_err().contains("too long"));
    }
}
