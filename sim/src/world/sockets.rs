//! A node's MQTT sockets, as simulated links with one stream.

use std::net::SocketAddr;

use tidings_gateway::{SocketAction, SocketEvent, SocketId};
use tidings_node::Node;
use tidings_protocol::access::Visitor;
use tidings_protocol::wire::{Identity, LinkId, NetAction, NetEvent, Stream};

/// Set in the number of a link that an MQTT client has dialled.
pub const SOCKET: u64 = 1 << 32;

pub fn give(node: &mut Node, event: NetEvent) {
    let (NetEvent::Opened { link, .. }
    | NetEvent::Received { link, .. }
    | NetEvent::Written { link, .. }
    | NetEvent::Closed { link, .. }) = event;
    let socket = SocketId(link.0);
    match event {
        _ if link.0 & SOCKET == 0 => node.handle_net(event),
        NetEvent::Opened { address, .. } => node.handle_socket(opened(socket, address)),
        NetEvent::Received { chunks, .. } => {
            node.handle_socket(SocketEvent::Received { socket, bytes: chunks.concat()[..].into() })
        }
        NetEvent::Written { .. } => {}
        NetEvent::Closed { .. } => node.handle_socket(SocketEvent::Closed { socket }),
    }
}

/// The next thing for the network to do. A socket takes every write at once, and is never paused.
pub fn take(node: &mut Node) -> Option<NetAction> {
    node.poll_net().or_else(|| {
        loop {
            let (socket, action) = node.poll_socket()?;
            let link = LinkId(socket.0);
            match action {
                SocketAction::Write(bytes) => {
                    node.handle_socket(SocketEvent::Written { socket, bytes: bytes.len() });
                    return Some(NetAction::Write {
                        link,
                        stream: Stream::Control,
                        chunks: vec![bytes],
                    });
                }
                SocketAction::Close => {
                    return Some(NetAction::Close { link, reason: String::new() });
                }
                SocketAction::Pause(_) | SocketAction::Answer(_) => {}
            }
        }
    })
}

/// An MQTT connection with no credential.
pub fn opened(socket: SocketId, address: SocketAddr) -> SocketEvent {
    SocketEvent::Opened {
        socket,
        visitor: Visitor { identity: Identity::Stranger, secret: None, address }.into(),
        request: None,
    }
}
