//! What travels inside a TCP link's TLS connection: chunks, each a tag, a 16-bit little-endian length, and
//! that many bytes. The tag is the number of a [`Stream`], or one of the constants here.

use std::collections::VecDeque;

use bytes::{Buf, Bytes};
use tidings_protocol::wire::Stream;

/// The dialler's first chunk. It has chosen this connection among those that it tried.
const OPEN: u8 = 0xf0;
/// Keeps a silent link from timing out.
const PING: u8 = 0xf1;
/// The last chunk, which holds the reason for closing.
const CLOSE: u8 = 0xf2;

const HEADER_BYTES: usize = 3;
/// With its header, a chunk of this size fills one TLS record.
const MAX_CHUNK_BYTES: usize = (16 << 10) - HEADER_BYTES;
/// A stream may be written again while no more than this waits on it.
const MAX_WAITING_BYTES: usize = 128 << 10;

/// A chunk, or for a stream as much of one as has arrived.
#[derive(Debug, PartialEq)]
pub enum Chunk {
    Open,
    Ping,
    Close(String),
    Data(Stream, Bytes),
}

impl Chunk {
    /// Appends the chunk to `output`. What does not fit one chunk is cut off.
    pub fn append_to(&self, output: &mut Vec<u8>) {
        let (tag, bytes) = match self {
            Self::Open => (OPEN, &[][..]),
            Self::Ping => (PING, &[][..]),
            Self::Close(reason) => (CLOSE, reason.as_bytes()),
            Self::Data(stream, bytes) => (stream.number(), &bytes[..]),
        };
        let bytes = &bytes[..bytes.len().min(MAX_CHUNK_BYTES)];
        append_header(tag, bytes.len(), output);
        output.extend(bytes);
    }
}

fn append_header(tag: u8, length: usize, output: &mut Vec<u8>) {
    output.push(tag);
    output.extend((length as u16).to_le_bytes());
}

/// What waits to be sent on one stream: at most [`MAX_WAITING_BYTES`] and one more write.
struct Waiting {
    stream: Stream,
    pieces: VecDeque<Bytes>,
    bytes: usize,
    /// Whether the writer has yet to be told that the stream may be written again.
    is_writer_blocked: bool,
}

/// Cuts the streams' writes into chunks.
#[derive(Default)]
pub struct ChunkWriter {
    /// The streams on which something waits, the most urgent last.
    waiting: Vec<Waiting>,
}

impl ChunkWriter {
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Queues a write. Returns whether the stream may be written again at once.
    pub fn push(&mut self, stream: Stream, pieces: Vec<Bytes>) -> bool {
        let found =
            self.waiting.binary_search_by_key(&stream.number(), |each| each.stream.number());
        let index = found.unwrap_or_else(|index| {
            let empty =
                Waiting { stream, pieces: VecDeque::new(), bytes: 0, is_writer_blocked: false };
            self.waiting.insert(index, empty);
            index
        });
        let waiting = &mut self.waiting[index];
        waiting.bytes += pieces.iter().map(Bytes::len).sum::<usize>();
        waiting.pieces.extend(pieces);
        waiting.is_writer_blocked = waiting.bytes > MAX_WAITING_BYTES;
        !waiting.is_writer_blocked
    }

    /// Appends one chunk of the most urgent stream to `output`. Returns that stream, if its writer may now
    /// go on.
    pub fn append_chunk(&mut self, output: &mut Vec<u8>) -> Option<Stream> {
        let waiting = self.waiting.last_mut()?;
        let mut left = waiting.bytes.min(MAX_CHUNK_BYTES);
        append_header(waiting.stream.number(), left, output);
        waiting.bytes -= left;
        while left > 0 {
            let piece = waiting.pieces.front_mut().expect("the bytes were counted");
            let taken = piece.len().min(left);
            output.extend_from_slice(&piece[..taken]);
            piece.advance(taken);
            left -= taken;
            if piece.is_empty() {
                waiting.pieces.pop_front();
            }
        }
        let is_unblocked = waiting.is_writer_blocked && waiting.bytes <= MAX_WAITING_BYTES;
        waiting.is_writer_blocked &= !is_unblocked;
        let stream = waiting.stream;
        if waiting.bytes == 0 {
            self.waiting.pop();
        }
        is_unblocked.then_some(stream)
    }
}

/// A tag that no correct peer sends.
#[derive(Debug, PartialEq)]
pub struct UnknownTag;

/// Cuts the bytes that arrive into chunks.
#[derive(Default)]
pub struct ChunkReader {
    /// The header of the present chunk, as far as it has arrived.
    header: Vec<u8>,
    /// How many bytes of the present chunk have been taken.
    taken: usize,
    /// Those bytes, if the chunk is not a stream's.
    text: Vec<u8>,
}

impl ChunkReader {
    /// Takes bytes from the front of `input` until there is something to return, or `input` is empty.
    pub fn next(&mut self, input: &mut Bytes) -> Result<Option<Chunk>, UnknownTag> {
        self.header.extend(input.split_to(input.len().min(HEADER_BYTES - self.header.len())));
        let &[tag, low, high] = &self.header[..] else { return Ok(None) };
        let length = usize::from(u16::from_le_bytes([low, high]));
        let bytes = input.split_to(input.len().min(length - self.taken));
        self.taken += bytes.len();
        let is_whole = self.taken == length;
        if is_whole {
            self.header.clear();
            self.taken = 0;
        }
        if let Some(stream) = Stream::from_number(tag) {
            return Ok((!bytes.is_empty()).then_some(Chunk::Data(stream, bytes)));
        }
        self.text.extend(bytes);
        if !is_whole {
            return Ok(None);
        }
        let text = std::mem::take(&mut self.text);
        match tag {
            OPEN => Ok(Some(Chunk::Open)),
            PING => Ok(Some(Chunk::Ping)),
            CLOSE => Ok(Some(Chunk::Close(String::from_utf8_lossy(&text).into_owned()))),
            _ => Err(UnknownTag),
        }
    }
}

#[cfg(test)]
mod tests {
    use tidings_protocol::Priority;

    use super::*;

    #[test]
    fn an_urgent_write_passes_bulk_and_both_arrive_whole_however_the_bytes_are_cut() {
        let bulk = Stream::Samples(Priority::LOWEST);
        let payload = Vec::from_iter((0..200_000).map(|number| number as u8));
        let mut writer = ChunkWriter::default();
        let mut wire = Vec::new();
        assert!(!writer.push(bulk, vec![payload.clone().into()]));
        let mut unblocked = Vec::from_iter(writer.append_chunk(&mut wire));
        assert!(writer.push(Stream::Control, vec!["ala".into(), "rm".into()]));
        while !writer.is_empty() {
            unblocked.extend(writer.append_chunk(&mut wire));
        }
        Chunk::Close("done".into()).append_to(&mut wire);
        assert_eq!(unblocked, [bulk]);

        for size in [1, 2, 1000, wire.len()] {
            let mut reader = ChunkReader::default();
            let (mut of_bulk, mut of_control, mut others) = (Vec::new(), Vec::new(), Vec::new());
            for mut input in wire.chunks(size).map(Bytes::copy_from_slice) {
                while !input.is_empty() {
                    match reader.next(&mut input).unwrap() {
                        Some(Chunk::Data(Stream::Control, bytes)) => {
                            assert_eq!(of_bulk.len(), MAX_CHUNK_BYTES);
                            of_control.extend(bytes);
                        }
                        Some(Chunk::Data(_, bytes)) => of_bulk.extend(bytes),
                        other => others.extend(other),
                    }
                }
            }
            assert_eq!((&of_bulk, &of_control[..]), (&payload, &b"alarm"[..]));
            assert_eq!(others, [Chunk::Close("done".into())]);
        }
    }

    #[test]
    fn an_unknown_tag_is_an_error() {
        assert_eq!(
            ChunkReader::default().next(&mut Bytes::from_static(&[99, 0, 0])),
            Err(UnknownTag)
        );
    }
}
