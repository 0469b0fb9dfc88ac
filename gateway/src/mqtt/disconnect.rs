//! Tells the client and the log why the gateway closes a connection.

use rmqtt_codec::v5::{ConnectAck, Disconnect};
use tidings_protocol::Address;
use tidings_protocol::access::ListenerKind;

use super::packet::{MqttError, PacketWriter, ReasonCode, SendWhen};
use crate::context::EndpointContext;

/// Logs the error that ends a connection. Routine endings are logged only at the debug level.
pub fn log_close(client: &str, MqttError { code, reason }: &MqttError) {
    match code {
        ReasonCode::UseAnotherServer
        | ReasonCode::SessionTakenOver
        | ReasonCode::KeepAliveTimeout => {
            tracing::debug!(?client, "closing an MQTT connection: {reason:?}")
        }
        _ => tracing::info!(?client, "closing an MQTT connection: {reason:?}"),
    }
}

/// Sends the error in a DISCONNECT if the client `is_connected`, and otherwise in the CONNACK. A client
/// that must use another server is referred to one with the same kind of `listener`.
pub fn send_close_reason(
    MqttError { code, reason }: &MqttError,
    is_connected: bool,
    listener: Option<ListenerKind>,
    writer: &mut PacketWriter,
    cx: &EndpointContext<'_>,
) {
    let other_server =
        if *code == ReasonCode::UseAnotherServer { pick_other_server(listener, cx) } else { None };
    writer.send_with_reason(Some(reason), SendWhen::Now, |reason_string| {
        let server_reference = other_server.map(|address| address.to_string().into());
        if is_connected {
            Disconnect { server_reference, reason_string, ..Disconnect::new(code.for_packet()) }
                .into()
        } else {
            let reason_code = code.for_packet();
            ConnectAck { reason_code, server_reference, reason_string, ..ConnectAck::default() }
                .into()
        }
    });
}

/// Picks another broker's listener of the same kind. The socket's number spreads clients among them.
fn pick_other_server<'a>(
    listener: Option<ListenerKind>,
    cx: &'a EndpointContext<'_>,
) -> Option<&'a Address> {
    let same_kind = cx.shared.other_listeners.iter().filter(|&&(kind, _)| Some(kind) == listener);
    let addresses = Vec::from_iter(same_kind.map(|(_, address)| address));
    let index = (cx.socket.0 as usize).checked_rem(addresses.len())?;
    Some(addresses[index])
}
