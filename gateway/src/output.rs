//! The output buffer of one socket, which gives MQTT connections and event streams their backpressure.

use bytes::BytesMut;

use crate::SocketAction;
use crate::context::EndpointContext;

/// A socket with this much unwritten is given no further sample.
const HIGH_WATER_BYTES: usize = 256 << 10;

/// Gathers a socket's output, and counts what the driver has been given and has not yet written.
#[derive(Debug, Default)]
pub struct OutputBuffer {
    unflushed: BytesMut,
    unwritten_bytes: usize,
}

impl OutputBuffer {
    /// The buffer to append output to, which the next [`flush`](Self::flush) sends.
    pub fn buffer(&mut self) -> &mut BytesMut {
        &mut self.unflushed
    }

    /// The size of all output that the driver has not yet reported as written.
    pub fn bytes(&self) -> usize {
        self.unflushed.len() + self.unwritten_bytes
    }

    /// Whether the socket may be given another sample. `held_bytes` is output that the caller has not put
    /// in this buffer yet, which counts too.
    pub fn has_room(&self, held_bytes: usize) -> bool {
        self.bytes() + held_bytes < HIGH_WATER_BYTES
    }

    pub fn handle_written(&mut self, bytes: usize) {
        debug_assert!(bytes <= self.unwritten_bytes, "the driver writes only what it was given");
        self.unwritten_bytes -= bytes;
    }

    /// Gives the output to the driver. No allocation is kept, so that an idle connection is small.
    pub fn flush(&mut self, cx: &mut EndpointContext<'_>) {
        if !self.unflushed.is_empty() {
            self.unwritten_bytes += self.unflushed.len();
            cx.act(SocketAction::Write(std::mem::take(&mut self.unflushed).freeze()));
        }
    }
}
