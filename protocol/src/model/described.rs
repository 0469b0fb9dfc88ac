//! The self-describing encoding, for everything that a later release may add to: the handshake,
//! settings, reports and administrative requests.
//!
//! It is MessagePack with the names of fields and variants. A reader ignores a field that it does not know,
//! so a new field needs only `#[serde(default)]`. A new variant needs a new feature level. The names
//! themselves are part of the format.
//!
//! `#[serde(with = "described")]` embeds such a value in a message that is otherwise postcard.

use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// How deeply values may nest. Skipping an unknown field recurses, and no type of ours is nearly so deep.
const MAX_DEPTH: usize = 64;
/// An error quotes the input, so it is cut to this many characters.
const MAX_ERROR_CHARACTERS: usize = 80;

/// Encodes a value of one of our own types.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    rmp_serde::to_vec_named(value).expect("a buffer takes any write")
}

/// The reverse of [`encode`]. The error says what could not be read.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    let mut deserializer = rmp_serde::Deserializer::from_read_ref(bytes);
    deserializer.set_max_depth(MAX_DEPTH);
    T::deserialize(&mut deserializer).map_err(|error| {
        let text = error.to_string();
        let before_list = text.split(", expected").next().unwrap_or_default();
        before_list.chars().take(MAX_ERROR_CHARACTERS).collect()
    })
}

/// Writes the encoded value as one byte string.
pub fn serialize<S: Serializer>(value: &impl Serialize, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(&encode(value))
}

/// The reverse of [`serialize`].
pub fn deserialize<'de, D: Deserializer<'de>, T: DeserializeOwned>(from: D) -> Result<T, D::Error> {
    decode(<&[u8]>::deserialize(from)?).map_err(D::Error::custom)
}

/// A type with a value that stands for whatever this release cannot read, so that the link which carried
/// it can stay open.
pub trait OrUnknown: DeserializeOwned {
    /// The stand-in. `problem` says what could not be read.
    fn unknown(problem: String) -> Self;
}

impl<T: OrUnknown> OrUnknown for Box<T> {
    fn unknown(problem: String) -> Self {
        Box::new(T::unknown(problem))
    }
}

/// For `#[serde(with)]`: the same encoding, where a value that cannot be read becomes [`OrUnknown::unknown`].
pub mod or_unknown {
    use serde::{Deserialize, Deserializer};

    pub use super::serialize;
    use super::{OrUnknown, decode};

    /// Fails only if there is no byte string.
    pub fn deserialize<'de, D: Deserializer<'de>, T: OrUnknown>(from: D) -> Result<T, D::Error> {
        Ok(decode(<&[u8]>::deserialize(from)?).unwrap_or_else(T::unknown))
    }
}
