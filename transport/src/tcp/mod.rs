//! Links over TCP, for networks that block UDP.
//!
//! A link is one TLS connection, in which the streams take turns in small tagged `chunk`s, the most urgent
//! first. [`TcpLinks`] polls the sockets, and gives each `link` its turns.

mod chunk;
mod link;
mod links;

pub use link::HUNG_UP;
pub use links::TcpLinks;
