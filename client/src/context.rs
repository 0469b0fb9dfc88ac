//! Where a cluster is, and how to prove who we are to it.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tidings_transport::Credential;

use crate::Error;

const FORMAT: u32 = 1;

/// A cluster's addresses, its authority, a credential and optionally a zone.
///
/// `tidings serve` and `tidings dev` write one as `context.toml`. It holds a private key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Context {
    format: u32,
    pub(crate) addresses: Vec<SocketAddr>,
    pub(crate) zone: Option<String>,
    pub(crate) credential: Credential,
}

impl Context {
    /// Reads the file that `TIDINGS_CONTEXT` names, or else the saved default.
    pub fn load() -> Result<Self, Error> {
        if let Some(path) = std::env::var_os("TIDINGS_CONTEXT").filter(|path| !path.is_empty()) {
            return Self::from_file(path);
        }
        match Self::default_path().filter(|path| path.exists()) {
            Some(path) => Self::from_file(path),
            None => Err(Error::Invalid(
                "there is no context: start `tidings dev`, or set TIDINGS_CONTEXT to the \
                 context.toml of a cluster"
                    .into(),
            )),
        }
    }

    /// Reads a context file.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let text = std::fs::read_to_string(path).map_err(|error| error.to_string());
        text.and_then(|text| Self::parse(&text)).map_err(|problem| {
            Error::Invalid(format!("cannot use the context {}: {problem}", path.display()))
        })
    }

    fn parse(text: &str) -> Result<Self, String> {
        // The parser's own report quotes the line, which may be part of the key.
        let complain = |error: toml::de::Error| {
            let line = |span: std::ops::Range<usize>| 1 + text[..span.start].matches('\n').count();
            format!("line {}: {}", error.span().map_or(1, line), error.message())
        };
        let table: toml::Table = text.parse().map_err(complain)?;
        if let Some(found) = table.get("format").filter(|&found| *found != FORMAT.into()) {
            return Err(format!("it has format {found}, and this release knows only {FORMAT}"));
        }
        let context: Self = toml::from_str(text).map_err(complain)?;
        if context.addresses.is_empty() {
            return Err("it has no addresses".into());
        }
        Ok(context)
    }

    /// Where the default context is saved: `tidings/context.toml` in the user's configuration folder.
    pub fn default_path() -> Option<PathBuf> {
        dirs::config_dir().map(|folder| folder.join("tidings/context.toml"))
    }

    /// The same, with the zone of an earlier context if that has one.
    #[doc(hidden)]
    pub fn in_zone_of(&self, earlier: Option<Self>) -> Self {
        Self { zone: earlier.and_then(|earlier| earlier.zone), ..self.clone() }
    }

    /// Prefers the brokers of this zone.
    #[must_use]
    pub fn zone(mut self, zone: impl Into<String>) -> Self {
        self.zone = Some(zone.into());
        self
    }

    #[doc(hidden)]
    pub fn new(addresses: Vec<SocketAddr>, credential: Credential) -> Self {
        Self { format: FORMAT, addresses, zone: None, credential }
    }

    #[doc(hidden)]
    pub fn credential(&self) -> &Credential {
        &self.credential
    }

    #[doc(hidden)]
    pub fn to_toml(&self) -> String {
        toml::to_string(self).expect("a context is a TOML table")
    }
}
