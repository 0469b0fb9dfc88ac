//! Authentication: what a client presents when it signs in, and the credential that results once
//! that has been verified.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::CredentialScope;
use crate::{NodeId, NodePublicKey, Timestamp, Transport, digest};

/// How a client is connected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Protocol {
    /// The native protocol, through the client library.
    Native,
    /// MQTT over TCP, TLS or WebSocket.
    Mqtt,
    /// HTTP, for server-sent events or for one request.
    Http,
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["native", "mqtt", "http"][*self as usize])
    }
}

/// A kind of listener that takes MQTT or HTTP clients.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ListenerKind {
    /// MQTT over plain TCP.
    Mqtt,
    /// MQTT over TLS.
    MqttTls,
    /// Plain HTTP and WebSocket.
    Http,
    /// HTTP and WebSocket over TLS.
    Https,
}

impl ListenerKind {
    /// The name of the command-line flag that opens such a listener.
    pub fn name(self) -> &'static str {
        ["mqtt", "mqtt-tls", "http", "https"][self as usize]
    }

    /// Whether the listener encrypts its connections.
    pub fn has_tls(self) -> bool {
        matches!(self, Self::MqttTls | Self::Https)
    }
}

/// Who the other end of a link has proved to be, by its certificate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Identity {
    /// A node that holds the key which it names. The cluster map decides whether it is a member.
    Node(Box<NodeClaim>),
    /// The broker that a client has dialled, for which an authority of the client's vouches.
    Broker,
    /// A user with a certificate, which may since have been revoked.
    User(Box<VerifiedCredential>),
    /// The other end has no certificate, and may only sign in with a secret or ask to join.
    Unauthenticated,
}

/// What a node's certificate proves. Its signatures have been verified, but not whether their keys count.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeClaim {
    /// The id that the node says it has.
    pub id: NodeId,
    /// The key that the node has proved to hold.
    pub key: NodePublicKey,
    /// The node that admitted this one and signed its key, then the node that admitted that one, and so on.
    /// A peer that was away during those admissions recognises the node by them.
    pub endorsers: Vec<(NodeId, NodePublicKey)>,
    /// Whether the node has proved to hold the root key that the cluster had in format 1.
    pub has_format_1_key: bool,
}

/// A client that has yet to sign in. A certificate takes precedence over a secret.
#[derive(Clone, Debug)]
pub struct LoginAttempt {
    /// What the client's certificate proved, if it showed one.
    pub identity: Identity,
    /// The password or token that the client sent.
    pub secret: Option<Secret>,
    /// Where the client connects from.
    pub address: SocketAddr,
    /// What carries the connection.
    pub transport: Transport,
    /// The listener that the client came through. `None` for a native client.
    pub listener: Option<ListenerKind>,
}

/// What a client without a certificate signs in with. The client sends it only once the broker has
/// proved its own identity. `Debug` does not show the content.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Secret {
    /// A user's name and password.
    Password {
        /// The name that the client claims.
        user: String,
        /// The password in clear.
        password: String,
    },
    /// A JSON Web Token.
    Token(String),
}

impl Secret {
    /// Interprets an MQTT or HTTP login, where a token may stand in the password's place under any
    /// user name. `None` if both fields are empty, as when a form is sent with nothing typed in.
    pub fn from_login(user: String, password: String) -> Option<Self> {
        // A JWT has three parts, and starts with `{"` in base64.
        if password.starts_with("eyJ") && password.split('.').count() == 3 {
            return Some(Self::Token(password));
        }
        if user.is_empty() && password.is_empty() {
            return None;
        }
        Some(Self::Password { user, password })
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Secret").finish_non_exhaustive()
    }
}

/// A credential whose signature or password has been verified. [`Users`](super::Users) decides
/// whether it has expired or been revoked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VerifiedCredential {
    /// The user that the credential stands for. For a template's user it is the token's `sub`, as one
    /// [level](super::topic_level).
    pub user: String,
    /// Where the credential came from, which decides how it is revoked.
    pub source: CredentialSource,
    /// [`Timestamp::END`] if the credential never expires.
    pub expires: Timestamp,
    /// What a token says besides its user's name.
    pub scope: Option<Arc<CredentialScope>>,
}

/// Where a credential came from, with what is needed to tell whether it has been revoked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CredentialSource {
    /// The cluster issued the credential.
    Issued {
        /// The random number that tells apart successive users of one name. For the built-in administrator
        /// it is the issuing node's [serial](crate::Member::administrator).
        serial: u64,
        /// Why the credential is believed to be the cluster's own.
        issuer: Issuer,
    },
    /// An outside authority that the node trusts issued the credential, at this time.
    External(Timestamp),
    /// The password whose hash has this digest.
    Password(u128),
    /// The client showed nothing, and the node signs such clients in as this user.
    Guest,
    /// The user is built in, and cannot be changed.
    BuiltIn,
}

/// What vouches for a credential that the cluster issued.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Issuer {
    /// The credential counts only if the cluster has recorded this digest of it. So it outlives the node
    /// that issued it, and no copy of a key can make one.
    Recorded(u128),
    /// The credential counts while the node with this key is a member.
    Node(NodePublicKey),
    /// The credential counts while the cluster has its authority from format 1, which signed it.
    Format1,
}

impl VerifiedCredential {
    /// A credential that is valid until it is revoked.
    pub fn non_expiring(user: impl Into<String>, source: CredentialSource) -> Self {
        Self { user: user.into(), source, expires: Timestamp::END, scope: None }
    }

    /// The credential of a client whose password matched `hash`. A new password revokes it.
    pub fn of_password(user: impl Into<String>, hash: &str) -> Self {
        Self::non_expiring(user, CredentialSource::Password(digest(hash)))
    }
}
