//! Collects examples of the frames that cross the simulated network, from which the fuzzer of frames starts.

use std::collections::BTreeMap;

use tidings_protocol::wire::{Deframer, LinkId, NetEvent, Stream};

use super::scheduler::HostId;

/// Longer frames are not kept, since a fuzzer does best with short inputs.
const MAX_SAMPLE_BYTES: usize = 4096;

/// The frames that hosts have received, without those that look like an earlier one.
#[derive(Debug, Default)]
pub struct FrameSamples {
    deframers: BTreeMap<(HostId, LinkId), BTreeMap<Stream, Deframer>>,
    /// The first frame with each first byte and length.
    samples: BTreeMap<(u8, usize), Vec<u8>>,
}

impl FrameSamples {
    /// Takes an event that the host is given. The link must be one of the native protocol.
    pub fn handle(&mut self, host: HostId, event: &NetEvent) {
        match event {
            // A process that has restarted uses the same ids for its links again.
            NetEvent::Opened { link, .. } => _ = self.deframers.remove(&(host, *link)),
            NetEvent::Received { link, stream, chunks } => {
                let deframer =
                    self.deframers.entry((host, *link)).or_default().entry(*stream).or_default();
                let bytes = chunks.concat();
                let mut rest = &bytes[..];
                while let Some(frame) =
                    deframer.next(&mut rest, usize::MAX).expect("hosts send sound frames")
                {
                    if frame.len() <= MAX_SAMPLE_BYTES {
                        self.samples.entry((frame[0], frame.len())).or_insert_with(|| frame.into());
                    }
                }
            }
            NetEvent::Written { .. } | NetEvent::Closed { .. } => {}
        }
    }

    pub fn into_frames(self) -> Vec<Vec<u8>> {
        self.samples.into_values().collect()
    }
}
