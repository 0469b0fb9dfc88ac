//! Links over QUIC, driven through `quinn-proto`.
//!
//! [`QuicLinks`] routes between the UDP sockets (`socket`) and the links (`link_table`, which holds one
//! `link` for each connection). `config` has the settings.

mod config;
mod link;
mod link_table;
mod links;
mod socket;

pub use links::QuicLinks;
