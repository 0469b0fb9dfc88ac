//! [`Context`]: where a cluster is and how to sign in to it, and the file that holds this.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tidings_auth::Credential;
use tidings_client_core::Error;
use tidings_protocol::access::Secret;
use tidings_protocol::{Address, ClusterId, TransportChoice};

/// The version of the file's format.
const FORMAT: u32 = 1;

/// A cluster's addresses, its authority, a credential and optionally a zone.
///
/// `tidings serve` and `tidings dev` write a context as `context.toml`, and `tidings user` writes
/// one for each user. The file holds a private key, a password or a token.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Context {
    format: u32,
    /// The cluster's id in hexadecimal, which tells it from others under the same authority.
    cluster: Option<String>,
    addresses: Vec<Address>,
    #[serde(default, skip_serializing_if = "is_default")]
    fixed_addresses: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    transport: TransportChoice,
    zone: Option<String>,
    user: Option<String>,
    password: Option<String>,
    token: Option<String>,
    credential: Credential,
    /// The file that the context was read from, unless its credential has since been replaced.
    #[serde(skip)]
    path: Option<PathBuf>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl std::fmt::Debug for Context {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Context")
            .field("addresses", &self.addresses)
            .field("zone", &self.zone)
            .finish_non_exhaustive()
    }
}

impl Context {
    /// Makes a context without a file, from the brokers' addresses and a credential in PEM. The command line uses it
    /// to write contexts, and applications [load](Self::load) one.
    pub fn new(addresses: Vec<Address>, credential: Credential) -> Self {
        Self {
            format: FORMAT,
            cluster: None,
            addresses,
            fixed_addresses: false,
            transport: TransportChoice::Auto,
            zone: None,
            user: None,
            password: None,
            token: None,
            credential,
            path: None,
        }
    }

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

    /// Reads a context file. A client reads it again whenever it dials, so a credential or an
    /// authority that is renewed there takes effect without a restart.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let parsed = match tidings_auth::read_text(path) {
            Ok(text) => Self::parse(&text),
            Err(error) => Err(error.to_string()),
        };
        let context = parsed.map_err(|problem| {
            Error::Invalid(format!("cannot use the context {}: {problem}", path.display()))
        })?;
        Ok(Self { path: std::path::absolute(path).ok(), ..context })
    }

    /// Parses and validates a context file. The error says what is wrong with it.
    fn parse(text: &str) -> Result<Self, String> {
        // The parser's own report quotes the line, which may be part of the key.
        let describe = |error: toml::de::Error| {
            let line = |span: std::ops::Range<usize>| 1 + text[..span.start].matches('\n').count();
            format!("line {}: {}", error.span().map_or(1, line), error.message())
        };
        let table: toml::Table = text.parse().map_err(describe)?;
        if let Some(found) = table.get("format").filter(|&found| *found != FORMAT.into()) {
            if !found.is_integer() {
                return Err(format!(
                    "its format must be a number without quotes, as in format = {FORMAT}"
                ));
            }
            return Err(format!("it has format {found}, and this release knows only {FORMAT}"));
        }
        let context: Self = toml::from_str(text).map_err(describe)?;
        if context.addresses.is_empty() {
            return Err("it has no addresses".into());
        }
        if context.cluster.is_some() && context.cluster().is_none() {
            return Err("its cluster must be an id such as `tidings cluster status` shows".into());
        }
        let kinds = [
            !context.credential.key.is_empty(),
            context.password.is_some(),
            context.token.is_some(),
        ];
        if kinds.into_iter().filter(|&has| has).count() > 1 {
            return Err("it has more than one of a key, a password and a token".into());
        }
        if context.password.is_some() && context.user.is_none() {
            return Err("it has a password, and no user".into());
        }
        Ok(context)
    }

    /// Signs in with a password, in place of the context's own credential.
    #[must_use]
    pub fn password(self, user: impl Into<String>, password: impl Into<String>) -> Self {
        Self {
            user: Some(user.into()),
            password: Some(password.into()),
            ..self.without_credential()
        }
    }

    /// Signs in with a token, in place of the context's own credential.
    #[must_use]
    pub fn token(self, token: impl Into<String>) -> Self {
        Self { user: self.user.clone(), token: Some(token.into()), ..self.without_credential() }
    }

    /// Drops the user and its key, password or token. What is left, which says where the cluster is
    /// and how to verify it, is no secret.
    #[must_use]
    pub fn without_credential(self) -> Self {
        Self {
            zone: self.zone,
            cluster: self.cluster,
            fixed_addresses: self.fixed_addresses,
            transport: self.transport,
            ..Self::new(self.addresses, Credential::without_certificate(&self.credential.authority))
        }
    }

    /// Accepts only the brokers of this cluster, though others may have the same authority.
    #[must_use]
    pub fn of_cluster(self, cluster: ClusterId) -> Self {
        Self { cluster: Some(cluster.to_string()), ..self }
    }

    /// The cluster that brokers must belong to. `None` if none is named, or the id is malformed.
    pub(crate) fn cluster(&self) -> Option<ClusterId> {
        u32::from_str_radix(self.cluster.as_ref()?, 16).ok().map(ClusterId)
    }

    /// False only if the context names one cluster, and `cluster` is another.
    fn is_compatible_with(&self, cluster: Option<ClusterId>) -> bool {
        self.cluster().zip(cluster).is_none_or(|(own, other)| own == other)
    }

    /// Sets the user's name, and leaves the credential as it is.
    pub(crate) fn of_user(self, user: String) -> Self {
        Self { user: Some(user), ..self }
    }

    /// Trusts these roots, in PEM, in place of the context's own.
    pub(crate) fn with_authority(mut self, roots: &str) -> Self {
        roots.clone_into(&mut self.credential.authority);
        self
    }

    /// Dials these addresses first, in place of the context's own.
    pub(crate) fn with_addresses(self, addresses: Vec<Address>) -> Self {
        Self { addresses, ..self }
    }

    /// Signs in with this certificate and its private key, both in PEM.
    pub(crate) fn with_certificate(mut self, certificate: String, key: String) -> Self {
        self.credential.certificate = certificate;
        self.credential.key = key;
        self
    }

    /// The password or token that the context signs in with. `None` if it has neither, as when it
    /// has a certificate instead.
    pub fn secret(&self) -> Option<Secret> {
        if let (Some(user), Some(password)) = (&self.user, &self.password) {
            return Some(Secret::Password { user: user.clone(), password: password.clone() });
        }
        self.token.clone().map(Secret::Token)
    }

    /// Reads the context's file again. Returns the new context if it has a different credential or
    /// authority for the same user, and names no cluster other than `cluster`. Returns `None` if not, or if
    /// the file cannot be read.
    pub(crate) fn renewed(&self, cluster: Option<ClusterId>) -> Option<Self> {
        let new = Self::from_file(self.path.as_ref()?).ok()?;
        let has_changed = new.credential != self.credential || new.secret() != self.secret();
        (new.user == self.user && new.is_compatible_with(cluster) && has_changed).then_some(new)
    }

    /// The addresses that a client dials first. It learns the rest of the cluster from them.
    pub fn addresses(&self) -> &[Address] {
        &self.addresses
    }

    /// Whether to dial only the context's own addresses, and never those that the brokers advertise. Use
    /// it behind a load balancer or a forwarded port. The default is `false`.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example() -> Result<(), Error> {
    /// let client = Client::connect(Context::load()?.fixed_addresses(true)).await?;
    /// # Ok(()) }
    /// ```
    #[must_use]
    pub fn fixed_addresses(self, are_fixed: bool) -> Self {
        Self { fixed_addresses: are_fixed, ..self }
    }

    pub(crate) fn has_fixed_addresses(&self) -> bool {
        self.fixed_addresses
    }

    /// Dials by this transport, unless `TIDINGS_TRANSPORT` names another. The default is UDP, or TCP where
    /// UDP gets no answer.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example() -> Result<(), Error> {
    /// let client = Client::connect(Context::load()?.transport(TransportChoice::Tcp)).await?;
    /// # Ok(()) }
    /// ```
    #[must_use]
    pub fn transport(self, choice: TransportChoice) -> Self {
        Self { transport: choice, ..self }
    }

    pub(crate) fn transport_choice(&self) -> TransportChoice {
        self.transport
    }

    /// The user whose credential the context holds, if it names one.
    pub fn user(&self) -> Option<&str> {
        self.user.as_deref()
    }

    /// The certificates of the cluster's roots in PEM, which MQTT and HTTP clients need to trust.
    pub fn authority(&self) -> &str {
        &self.credential.authority
    }

    /// The zone whose brokers a client prefers, if one has been [set](Self::zone).
    pub fn preferred_zone(&self) -> Option<&str> {
        self.zone.as_deref()
    }

    /// Where the default context is saved: `tidings/context.toml` in the user's configuration
    /// folder.
    pub fn default_path() -> Option<PathBuf> {
        dirs::config_dir().map(|folder| folder.join("tidings/context.toml"))
    }

    /// A copy to save in place of `earlier`, which keeps that context's preferred zone. The copy
    /// has no zone if `earlier` is `None` or has none.
    ///
    /// The copy also keeps any transport that `earlier` has chosen. If `earlier` has fixed addresses for the
    /// same cluster, the copy keeps those.
    #[must_use]
    pub fn in_zone_of(&self, earlier: Option<Self>) -> Self {
        let Some(earlier) = earlier else { return Self { zone: None, ..self.clone() } };
        let mut copy = self.clone();
        if earlier.transport != TransportChoice::Auto {
            copy.transport = earlier.transport;
        }
        if earlier.fixed_addresses && earlier.is_compatible_with(self.cluster()) {
            copy.fixed_addresses = true;
            copy.addresses = earlier.addresses;
        }
        Self { zone: earlier.zone, ..copy }
    }

    /// Prefers the brokers of this zone.
    #[must_use]
    pub fn zone(mut self, zone: impl Into<String>) -> Self {
        self.zone = Some(zone.into());
        self
    }

    /// The cluster's authority, and the user's certificate and private key if it signs in with
    /// those.
    pub fn credential(&self) -> &Credential {
        &self.credential
    }

    /// The text of the context's file. That holds the credential, so keep it private.
    pub fn to_toml(&self) -> String {
        toml::to_string(self).expect("a context is a TOML table")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn context(address: &str, cluster: u32) -> Context {
        Context::new(vec![address.parse().unwrap()], Credential::without_certificate("roots"))
            .of_cluster(ClusterId(cluster))
    }

    #[test]
    fn the_transport_and_fixed_addresses_are_written_only_when_they_are_set() {
        let plain = context("n1.example.org:7400", 1);
        assert!(!plain.to_toml().contains("transport") && !plain.to_toml().contains("fixed"));
        let text = plain.fixed_addresses(true).transport(TransportChoice::Tcp).to_toml();
        assert!(text.contains("fixed-addresses = true") && text.contains("transport = \"tcp\""));
        assert_eq!(Context::parse(&text).unwrap().to_toml(), text);
    }

    #[test]
    fn a_rewritten_context_keeps_the_fixed_addresses_of_its_own_cluster_only() {
        let earlier = context("balancer:7400", 1).fixed_addresses(true);
        let same = context("n1:7400", 1).in_zone_of(Some(earlier.clone()));
        assert!(same.fixed_addresses && same.addresses == earlier.addresses);
        let other = context("n1:7400", 2).in_zone_of(Some(earlier.clone()));
        assert!(!other.fixed_addresses && other.addresses != earlier.addresses);
    }
}
