//! The input is a list of injuries to the files of a real lane. It is also read as an entry and as a checkpoint's state.

use std::collections::BTreeMap;
use std::io;
use std::sync::LazyLock;

use bytes::Bytes;
use tidings_broker::lane::{Entry, State, summarize};
use tidings_node::Group;
use tidings_node::runtime::Identity;
use tidings_protocol::LaneId;
use tidings_replication::{Change, Disk, FILES_VERSION, Layout, LogSizes, Piece, Salvage};

#[derive(Clone)]
struct Files(BTreeMap<String, Vec<u8>>);

/// What could be read of them.
struct Reading {
    entries: BTreeMap<u64, Bytes>,
    tells_of_damage: bool,
}

struct Original {
    files: Files,
    layout: Layout,
    entries: BTreeMap<u64, Bytes>,
}

static ORIGINAL: LazyLock<Original> = LazyLock::new(|| {
    let (node, group) = (crate::project_file("tests/released/1/node"), Group::Lane(LaneId(0)));
    let identity = Identity::read(&node).ok().flatten().expect("it is a node's directory");
    let load = |entry: io::Result<std::fs::DirEntry>| {
        entry.and_then(|entry| {
            Ok((entry.file_name().to_string_lossy().into(), std::fs::read(entry.path())?))
        })
    };
    let files = node.join(group.to_string()).read_dir().and_then(|all| all.map(load).collect());
    let (files, layout) = (
        Files(files.expect("it has the lane")),
        group.layout(identity.founding.cluster, LogSizes::default()),
    );
    Original { entries: files.clone().salvage(layout).entries, files, layout }
});

pub fn seeds() -> Vec<Vec<u8>> {
    vec![vec![0; 5], vec![0; 20]]
}

pub fn try_input(input: &[u8]) -> bool {
    let bytes = Bytes::copy_from_slice(input);
    if let Ok(entry) = Entry::decode(&bytes) {
        summarize(&bytes, &mut Vec::new()).expect("an entry has a summary");
        assert!(Entry::decode(&entry.encode()).is_ok());
    }
    _ = State::decode(input);

    let Original { files: sound, layout, entries } = &*ORIGINAL;
    let mut files = sound.clone();
    input.as_chunks().0.iter().take(16).for_each(|injury| files.injure(*injury));
    // Without its promise, a log that is cut short looks like one whose last write was torn.
    let knows_its_end = files.0.get("promise") == sound.0.get("promise");
    let read = files.salvage(*layout);
    assert!(
        read.entries.iter().all(|(index, data)| entries.get(index) == Some(data)),
        "damage passed"
    );
    assert!(
        read.entries.len() == entries.len() || read.tells_of_damage || !knows_its_end,
        "a silent loss"
    );
    !read.tells_of_damage
}

impl Files {
    fn injure(&mut self, [file, kind, high, low, value]: [u8; 5]) {
        let Some(name) = self.0.keys().cycle().nth(file.into()).cloned() else { return };
        let bytes = self.0.get_mut(&name).expect("it was listed");
        let place = usize::from(u16::from_be_bytes([high, low])) % bytes.len().max(1);
        let span = place..bytes.len().min(place + usize::from(value));
        match kind % 8 {
            0 | 1 => bytes.iter_mut().skip(place).take(1).for_each(|byte| *byte ^= value),
            2 => bytes.truncate(place),
            3 => bytes[span].fill(0),
            4 => drop(bytes.drain(span)),
            5 => bytes.extend_from_within(span),
            6 => drop(self.0.remove(&name)),
            // With its checksum mended, damage to an index reaches what decodes that. With another version it
            // would be a later release's sound file, which is refused.
            _ if name.ends_with(".index") && bytes.len() > 11 && bytes[6] == FILES_VERSION => {
                let (content, checksum) = bytes.split_last_chunk_mut().expect("it is long enough");
                content[place.clamp(7, content.len() - 1)] = value;
                *checksum = crc32fast::hash(content).to_le_bytes();
            }
            _ => {}
        }
    }

    fn salvage(mut self, layout: Layout) -> Reading {
        let mut salvage = Salvage::begin(&mut self, layout).expect("damage is no failure");
        let mut read = Reading { entries: BTreeMap::new(), tells_of_damage: false };
        while let Some((_, pieces)) = salvage.next_segment(&mut self).expect("damage is no failure")
        {
            for piece in pieces {
                match piece {
                    Piece::Entry { index, data } => {
                        assert!(read.entries.insert(index, data).is_none())
                    }
                    Piece::Hole { .. } => read.tells_of_damage = true,
                }
            }
        }
        read.tells_of_damage |= salvage.problem.is_some();
        read
    }
}

impl Disk for Files {
    fn list(&mut self) -> io::Result<Vec<(String, u64)>> {
        Ok(self.0.iter().map(|(name, bytes)| (name.clone(), bytes.len() as u64)).collect())
    }

    fn read(&mut self, file: &str, offset: u64, length: usize) -> io::Result<Bytes> {
        let rest = self
            .0
            .get(file)
            .ok_or(io::ErrorKind::NotFound)?
            .get(offset as usize..)
            .unwrap_or_default();
        Ok(Bytes::copy_from_slice(&rest[..length.min(rest.len())]))
    }

    fn apply(&mut self, change: &Change) -> io::Result<()> {
        panic!("salvage changes no file, but asked for {change:?}")
    }

    fn free_bytes(&mut self) -> io::Result<u64> {
        Ok(0)
    }
}
