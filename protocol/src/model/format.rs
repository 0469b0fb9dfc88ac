//! The envelope of a small file or token: its kind, its format version, and a checksum.

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Encodes a value of one of our own types in postcard, with no envelope.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("our types have known lengths")
}

/// Like [`encode`], for a value that may take many megabytes. It is measured first, since growing the
/// buffer would copy it, and for a moment take twice its size.
pub fn encode_large(value: &impl Serialize) -> Vec<u8> {
    postcard::to_io(value, Vec::with_capacity(encoded_size(value)))
        .expect("our types have known lengths")
}

fn encoded_size(value: &impl Serialize) -> usize {
    postcard::serialize_with_flavor(value, postcard::ser_flavors::Size::default())
        .expect("our types have known lengths")
}

/// Why an envelope could not be opened.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    /// The content is intact, but this release cannot read its version.
    #[error("it has format version {found}, and this release knows none after version {known}")]
    UnknownVersion {
        /// The version in the envelope.
        found: u8,
        /// The newest version that this release reads.
        known: u8,
    },
    /// The checksum or the magic is wrong, or the body does not decode.
    #[error("it is damaged")]
    Damaged,
}

/// One kind of content at one version, laid out as magic, version, body and CRC-32.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    /// The leading bytes that identify the kind of content.
    pub magic: &'static [u8],
    /// The version that this release writes.
    pub version: u8,
}

impl Format {
    /// Encodes `value` and wraps it in the envelope.
    pub fn seal(self, value: &impl Serialize) -> Vec<u8> {
        let mut head =
            Vec::with_capacity(self.magic.len() + 1 + encoded_size(value) + size_of::<u32>());
        head.extend_from_slice(self.magic);
        head.push(self.version);
        let mut bytes = postcard::to_io(value, head).expect("our types have known lengths");
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    /// What [`seal`](Self::seal) would give if `value` ended with the byte string `tail` in place of an empty
    /// one. It comes in parts, so that `tail` is not copied.
    pub fn seal_in_parts(self, value: &impl Serialize, tail: Bytes) -> [Bytes; 3] {
        let mut head = [self.magic, &[self.version], &encode(value)].concat();
        assert_eq!(head.pop(), Some(0), "the value ends with an empty byte string");
        head.extend(encode(&tail.len()));
        let mut checksum = crc32fast::Hasher::new();
        checksum.update(&head);
        checksum.update(&tail);
        [head.into(), tail, Bytes::copy_from_slice(&checksum.finalize().to_le_bytes())]
    }

    /// Checks the envelope and decodes the body. Every version has the same envelope, and the
    /// checksum is checked first, so a flipped bit is never mistaken for a later version.
    pub fn open<T: DeserializeOwned>(self, bytes: &[u8]) -> Result<T, FormatError> {
        self.open_from(self.version, bytes)
    }

    /// Like [`open`](Self::open), but accepts every version from `oldest`. `T` must read them all.
    pub fn open_from<T: DeserializeOwned>(
        self,
        oldest: u8,
        bytes: &[u8],
    ) -> Result<T, FormatError> {
        let (content, checksum) = bytes.split_last_chunk().ok_or(FormatError::Damaged)?;
        if crc32fast::hash(content).to_le_bytes() != *checksum {
            return Err(FormatError::Damaged);
        }
        let content = content.strip_prefix(self.magic).ok_or(FormatError::Damaged)?;
        let (&version, body) = content.split_first().ok_or(FormatError::Damaged)?;
        if !(oldest..=self.version).contains(&version) {
            return Err(FormatError::UnknownVersion { found: version, known: self.version });
        }
        postcard::from_bytes(body).map_err(|_| FormatError::Damaged)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sealing_in_parts_gives_the_same_bytes_as_sealing_whole() {
        let format = Format { magic: b"TEST", version: 3 };
        for length in [0, 1, 127, 128, 70_000] {
            let tail = Bytes::from(vec![7; length]);
            let parts = format.seal_in_parts(&(5, Bytes::new()), tail.clone());
            assert_eq!(parts.concat(), format.seal(&(5, tail)));
        }
    }
}
