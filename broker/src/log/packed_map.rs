//! An ordered map of short byte strings that takes little more memory than the strings themselves.
//!
//! A lane may index millions of keys, ids and schedules, and writes all of them into each checkpoint.
//! A `BTreeMap` with an allocation for each would take three times the memory, and would stall the node
//! while it was encoded or decoded. Here the items lie packed in sorted *chunks*, which a checkpoint
//! copies whole.

use std::collections::BTreeMap;
use std::ops::{Bound, Range};

use serde::{Deserialize, Serialize};
use serde_bytes::{ByteBuf, Bytes};

/// A chunk that grows past this is split in two.
const MAX_CHUNK_BYTES: usize = 1024;
/// How many of a bound's first bytes are kept in the tree's own nodes.
const HEAD_BYTES: usize = 24;
const CACHE_LINE_BYTES: usize = 64;

/// A key in the form in which it bounds a chunk. Bounds sort as their keys do. Most comparisons need only
/// the head, which spares a large map a cache miss for each.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct ChunkBound {
    /// The key's first bytes, padded with zeros, as big-endian numbers.
    head: [u64; HEAD_BYTES / 8],
    /// How many bytes of the head are the key's.
    head_length: u8,
    rest: Box<[u8]>,
}

impl ChunkBound {
    fn of(key: &[u8]) -> Self {
        let (first, rest) = key.split_at(key.len().min(HEAD_BYTES));
        let mut padded = [[0; 8]; HEAD_BYTES / 8];
        padded.as_flattened_mut()[..first.len()].copy_from_slice(first);
        Self {
            head: padded.map(u64::from_be_bytes),
            head_length: first.len() as u8,
            rest: rest.into(),
        }
    }
}

/// Each item is its key and then its value, each after its length as a postcard varint.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PackedMap {
    /// Each chunk under a bound that is at most its first key, and above every key of the chunk before.
    /// No chunk is empty.
    chunks: BTreeMap<ChunkBound, ByteBuf>,
    len: usize,
    /// The size of all chunks.
    bytes: usize,
}

/// Iterates over the keys and values in the rest of a chunk.
struct Items<'a>(&'a [u8]);

impl<'a> Items<'a> {
    #[inline]
    fn take_field(&mut self) -> Option<&'a [u8]> {
        let length;
        (length, self.0) = match *self.0 {
            [short @ ..0x80, ..] => (short.into(), &self.0[1..]),
            _ => postcard::take_from_bytes::<usize>(self.0).ok()?,
        };
        self.0.split_off(..length)
    }
}

impl<'a> Iterator for Items<'a> {
    type Item = (&'a [u8], &'a [u8]);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        Some((self.take_field()?, self.take_field()?))
    }
}

fn append_item(key: &[u8], value: &[u8], to: &mut Vec<u8>) {
    postcard::to_io(&(Bytes::new(key), Bytes::new(value)), to).expect("a vector takes any write");
}

/// Where the item with `key` is in `chunk`. If there is none, the empty range at which it belongs.
fn locate(chunk: &[u8], key: &[u8]) -> Range<usize> {
    // Each item is found from the one before it. Reading every cache line first lets their misses overlap.
    std::hint::black_box(chunk.iter().step_by(CACHE_LINE_BYTES).fold(0, |all, byte| all ^ byte));
    let mut items = Items(chunk);
    let mut start = 0;
    while let Some((other, _)) = items.next() {
        let end = chunk.len() - items.0.len();
        match other.cmp(key) {
            std::cmp::Ordering::Less => start = end,
            std::cmp::Ordering::Equal => return start..end,
            std::cmp::Ordering::Greater => break,
        }
    }
    start..start
}

impl PackedMap {
    pub fn len(&self) -> usize {
        self.len
    }

    /// The size of all keys and values.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn get(&self, key: &[u8]) -> Option<&[u8]> {
        let (_, chunk) = self.chunks.range(..=ChunkBound::of(key)).next_back()?;
        Items(&chunk[locate(chunk, key)]).next().map(|(_, value)| value)
    }

    /// The items in order, from the first whose key is at least `first`.
    pub fn starting_at<'a>(
        &'a self,
        first: &[u8],
    ) -> impl Iterator<Item = (&'a [u8], &'a [u8])> + use<'a> {
        let own = self.chunks.range(..=ChunkBound::of(first)).next_back();
        let rest_of_own = own.map_or(&[][..], |(_, chunk)| &chunk[locate(chunk, first).start..]);
        let later = self.chunks.range((Bound::Excluded(ChunkBound::of(first)), Bound::Unbounded));
        Items(rest_of_own).chain(later.flat_map(|(_, chunk)| Items(chunk)))
    }

    /// Adds an item whose key is above all others. This is much quicker than [`set`](Self::set).
    pub fn push(&mut self, key: &[u8], value: &[u8]) {
        let room = MAX_CHUNK_BYTES.saturating_sub(key.len() + value.len() + 4);
        if self.chunks.last_key_value().is_none_or(|(_, chunk)| chunk.len() > room) {
            self.chunks.insert(ChunkBound::of(key), ByteBuf::with_capacity(MAX_CHUNK_BYTES));
        }
        let chunk = self.chunks.values_mut().next_back().expect("there is a chunk with room");
        let before = chunk.len();
        append_item(key, value, chunk);
        self.bytes += chunk.len() - before;
        self.len += 1;
    }

    /// Sets the value of `key`, or with `None` removes the key. `read_old` is given the value that was
    /// there, if any, and its result is returned.
    pub fn set<T>(
        &mut self,
        key: &[u8],
        value: Option<&[u8]>,
        read_old: impl FnOnce(&[u8]) -> T,
    ) -> Option<T> {
        let Some((bound, chunk)) = self.chunks.range_mut(..=ChunkBound::of(key)).next_back() else {
            // The key is below every chunk. The empty bound is below every key, so this happens only once.
            value?;
            self.chunks.insert(ChunkBound::default(), ByteBuf::new());
            return self.set(key, value, read_old);
        };
        let place = locate(chunk, key);
        let old = Items(&chunk[place.clone()]).next().map(|(_, old)| read_old(old));
        self.len = self.len + usize::from(value.is_some()) - usize::from(old.is_some());
        self.bytes -= chunk.len();
        chunk.drain(place.clone());
        if let Some(value) = value {
            // The item is appended, and then rotated into its place.
            let end = chunk.len();
            chunk.reserve_exact(key.len() + value.len() + 2);
            append_item(key, value, chunk);
            let item_bytes = chunk.len() - end;
            chunk[place.start..].rotate_right(item_bytes);
        }
        self.bytes += chunk.len();
        if chunk.is_empty() {
            let bound = bound.clone();
            self.chunks.remove(&bound);
        } else if let Some((bound, second_half)) = split_if_large(chunk) {
            self.chunks.insert(bound, second_half);
        } else if chunk.capacity() > 2 * chunk.len() {
            chunk.shrink_to_fit();
        }
        old
    }
}

/// Cuts the second half off a chunk that has grown too large, and returns that half with its first key.
fn split_if_large(chunk: &mut Vec<u8>) -> Option<(ChunkBound, ByteBuf)> {
    if chunk.len() <= MAX_CHUNK_BYTES {
        return None;
    }
    let mut items = Items(chunk);
    items.next()?;
    let mut middle = chunk.len() - items.0.len();
    while middle < chunk.len() / 2 && items.next().is_some() && !items.0.is_empty() {
        middle = chunk.len() - items.0.len();
    }
    let bound = ChunkBound::of(Items(&chunk[middle..]).next()?.0);
    let second_half = chunk.split_off(middle);
    // A copy, since an allocator may keep the whole block when it is asked to shrink one by half.
    *chunk = chunk.clone();
    Some((bound, second_half.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bounds_sort_as_their_keys_do() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut draw = || {
            let mut key = vec![0; random.usize(..HEAD_BYTES + 3)];
            key.extend((0..random.usize(..3)).map(|_| random.u8(..2)));
            key
        };
        for _ in 0..10_000 {
            let (one, other) = (draw(), draw());
            assert_eq!(ChunkBound::of(&one).cmp(&ChunkBound::of(&other)), one.cmp(&other));
        }
    }

    #[test]
    fn it_behaves_as_an_ordered_map_does() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut model = BTreeMap::<Vec<u8>, Vec<u8>>::new();
            let mut map = PackedMap::default();
            for step in 0..3000 {
                let mut key = random.u16(..600).to_string().into_bytes();
                if random.u8(..50) == 0 {
                    key.resize(2 * MAX_CHUNK_BYTES, b'x');
                }
                // The map first grows and then shrinks, so that chunks are both split and emptied.
                let is_put = random.u8(..10) < if step < 1500 { 8 } else { 1 };
                let value = is_put.then(|| vec![step as u8; random.usize(..200)]);
                let expected = match &value {
                    Some(value) => model.insert(key.clone(), value.clone()),
                    None => model.remove(&key),
                };
                assert_eq!(
                    map.set(&key, value.as_deref(), <[u8]>::to_vec),
                    expected,
                    "seed {seed}"
                );
                assert_eq!(map.get(&key), value.as_deref(), "seed {seed}");
                assert_eq!(map.len(), model.len(), "seed {seed}");
                let later = model.range(key.clone()..).map(|(key, value)| (&key[..], &value[..]));
                assert!(map.starting_at(&key).take(40).eq(later.take(40)), "seed {seed}");
            }
            let mut pushed = PackedMap::default();
            for (key, value) in &model {
                pushed.push(key, value);
            }
            assert!(pushed.starting_at(b"").eq(map.starting_at(b"")), "seed {seed}");
            assert_eq!(pushed.bytes(), map.bytes(), "seed {seed}");
        }
    }
}
