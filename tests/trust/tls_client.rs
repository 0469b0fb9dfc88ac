//! Minimal MQTT and HTTP clients whose TLS is that of `openssl s_client`, and so is independent of ours.

use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;
use tidings_auth::Credential;
use tidings_client::Context;
use tidings_protocol::access::Secret;

use crate::rig::TIMEOUT;

/// A new folder with the files that `tidings user certificate --pem` would write for `credential`.
pub fn save_keys(credential: &Credential) -> TempDir {
    let keys = TempDir::new().unwrap();
    let Credential { authority, certificate, key } = credential;
    for (name, text) in [("authority", authority), ("certificate", certificate), ("key", key)] {
        if !text.is_empty() {
            fs::write(keys.path().join(format!("{name}.pem")), text).unwrap();
        }
    }
    keys
}

/// A TLS connection. If the handshake fails, the stream ends.
pub struct TlsConnection {
    /// The plain text. Its other end is standard input and output of `openssl`.
    stream: TcpStream,
    openssl: Child,
}

impl TlsConnection {
    /// Verifies the node by the authority in the folder `keys`, and shows the certificate there, if any.
    pub fn open(address: SocketAddr, keys: &Path) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        let other_end = OwnedFd::from(listener.accept().unwrap().0);
        let mut command = Command::new("openssl");
        command.args(["s_client", "-quiet", "-connect", &address.to_string()]).current_dir(keys);
        command.args("-CAfile authority.pem -no-CApath -no-CAstore".split(' '));
        command.args(["-verify_return_error", "-verify_ip", "127.0.0.1"]);
        if keys.join("certificate.pem").exists() {
            command.args(["-cert", "certificate.pem", "-key", "key.pem"]);
        }
        command.stdin(other_end.try_clone().unwrap()).stdout(other_end).stderr(Stdio::null());
        Self { stream, openssl: command.spawn().expect("the openssl command is needed") }
    }

    /// Opens a connection, and starts a clean session of MQTT 3.1.1 on it.
    pub fn open_mqtt(address: SocketAddr, keys: &Path) -> io::Result<Self> {
        let mut connection = Self::open(address, keys);
        connection.exchange(b"\x10\x0c\0\x04MQTT\x04\x02\0\0\0\0", *b"\x20\x02\0\0")?;
        Ok(connection)
    }

    /// Publishes a number on the topic `mqtt` at QoS 1, and waits for the PUBACK.
    pub fn publish_by_mqtt(&mut self, number: u32) -> io::Result<()> {
        let body = format!("\0\x04mqtt\0\x01{number}");
        self.exchange(&[&[0x32, body.len() as u8], body.as_bytes()].concat(), *b"\x40\x02\0\x01")
    }

    fn exchange(&mut self, packet: &[u8], wanted: [u8; 4]) -> io::Result<()> {
        self.stream.write_all(packet)?;
        let mut response = [0; 4];
        self.stream.read_exact(&mut response)?;
        if response == wanted { Ok(()) } else { Err(io::Error::other(format!("{response:x?}"))) }
    }

    /// Publishes a number by POST. Returns the response's status, or `None` if no response came.
    pub fn post(mut self, topic: &str, number: u32, token: Option<&str>) -> Option<u16> {
        let login = token.map(|token| format!("Authorization: Bearer {token}\r\n"));
        let request = format!(
            "POST /v1/publish/{topic} HTTP/1.0\r\nHost: 127.0.0.1\r\n{}Content-Length: {}\r\n\r\n{number}",
            login.unwrap_or_default(),
            number.to_string().len()
        );
        self.stream.write_all(request.as_bytes()).ok()?;
        let status_line = BufReader::new(&self.stream).lines().next()?.ok()?;
        Some(status_line[9..12].parse().unwrap())
    }
}

impl Drop for TlsConnection {
    fn drop(&mut self) {
        self.openssl.kill().unwrap();
        self.openssl.wait().unwrap();
    }
}

/// Publishes on the topic `probe` with the certificate or token of `context`. Returns the response's status,
/// or `None` if the handshake failed.
pub fn publish_by_https(address: SocketAddr, context: &Context) -> Option<u16> {
    let keys = save_keys(context.credential());
    let token = match context.secret() {
        Some(Secret::Token(token)) => Some(token),
        _ => None,
    };
    TlsConnection::open(address, keys.path()).post("probe", 0, token.as_deref())
}

/// The certificates that a listener shows, in PEM among other text.
pub fn shown_chain(address: SocketAddr) -> String {
    let arguments = ["s_client", "-showcerts", "-connect", &address.to_string()];
    String::from_utf8(Command::new("openssl").args(arguments).output().unwrap().stdout).unwrap()
}
