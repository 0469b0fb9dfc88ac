//! A directory in memory that knows what a power loss would leave of it. It implements the `Disk`
//! trait, so the production log and recovery code run on it unchanged.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;

use bytes::Bytes;
use fastrand::Rng;
use tidings_replication::{DAMAGED_FILE_PREFIX, Disk, DiskJob, FileChange};

/// The free bytes on the drive that a node's directories share. `None` means plenty.
pub type FreeSpace = Rc<Cell<Option<u64>>>;

#[derive(Debug, Default)]
struct File {
    bytes: Vec<u8>,
    /// The length of the prefix that survives a power loss.
    synced: usize,
    /// The content as last synced, if some of that has been cut off or overwritten since.
    last_synced: Option<Vec<u8>>,
}

impl File {
    /// Notes that the bytes from this offset on are about to change.
    fn mark_unsynced_from(&mut self, from: usize) {
        if from < self.synced {
            self.last_synced.get_or_insert_with(|| self.bytes[..self.synced].to_vec());
            self.synced = from;
        }
    }
}

/// File names, each with an index in `files`.
type Listing = BTreeMap<String, usize>;

/// The directory of one Raft group.
#[derive(Debug)]
pub struct SimulatedDisk {
    /// Every file that was ever created, since a power loss may bring back a removed one.
    files: Vec<File>,
    /// The listing as last synced, and then as it was after each change since.
    listings: Vec<Listing>,
    free_space: FreeSpace,
}

impl SimulatedDisk {
    pub fn new(free_space: FreeSpace) -> Self {
        Self { files: Vec::new(), listings: vec![Listing::new()], free_space }
    }

    fn listing(&self) -> &Listing {
        self.listings.last().expect("there is always a listing")
    }

    fn index_of(&self, name: &str) -> io::Result<usize> {
        self.listing().get(name).copied().ok_or(io::ErrorKind::NotFound.into())
    }

    fn file(&mut self, name: &str) -> io::Result<&mut File> {
        self.index_of(name).map(|index| &mut self.files[index])
    }

    /// Appends a changed copy of the listing, which is not durable until the directory is synced. `added`
    /// is a file's name and its index in `files`.
    fn change_listing(&mut self, removed: &str, added: Option<(&String, usize)>) {
        let mut listing = self.listing().clone();
        listing.remove(removed);
        if let Some((name, index)) = added {
            listing.insert(name.clone(), index);
        }
        self.listings.push(listing);
    }

    /// Applies a random prefix of the changes, the last of which may be cut short, as when a process dies
    /// or a disk fails during a write.
    pub fn apply_part(&mut self, changes: &[FileChange], random: &mut Rng) {
        let (whole, rest) = changes.split_at(random.usize(..=changes.len()));
        let torn = rest.first().and_then(FileChange::as_write).map(|(file, offset, bytes)| {
            let bytes = bytes[..random.usize(..=bytes.len())].to_vec();
            FileChange::Write { file: file.to_owned(), offset, bytes }
        });
        DiskJob::Write(whole.iter().cloned().chain(torn).collect()).run(self);
    }

    /// Applies `change` at a random offset of a random file, unknown to the replica. Does nothing
    /// if all files are empty.
    pub fn damage(&mut self, random: &mut Rng, change: impl Fn(&mut Vec<u8>, usize)) {
        // Files that were set aside as damaged, and the file that only reserves space, hold no data in use.
        let is_used = |(name, index): &(&String, &usize)| {
            !name.starts_with(DAMAGED_FILE_PREFIX)
                && *name != "reserve"
                && !self.files[**index].bytes.is_empty()
        };
        let used: Vec<_> = self.listing().iter().filter(is_used).collect();
        // Most of what a replica stores is segments, so they are hit the most.
        let weight =
            |name: &str| if name.ends_with(".log") || name.ends_with(".history") { 3 } else { 1 };
        let places: Vec<usize> = used
            .iter()
            .flat_map(|&(name, &index)| std::iter::repeat_n(index, weight(name)))
            .collect();
        if let Some(index) = random.choice(places) {
            let File { bytes, synced, last_synced } = &mut self.files[index];
            change(bytes, random.usize(..bytes.len()));
            *synced = bytes.len().min(*synced);
            *last_synced = None;
        }
    }

    /// Writes as much as the drive has room for, and fails if that is not all.
    fn write(&mut self, file: &str, offset: usize, bytes: &[u8]) -> io::Result<()> {
        let free_space = self.free_space.get();
        let index = self.index_of(file)?;
        let file = &mut self.files[index];
        let growth = (offset + bytes.len()).saturating_sub(file.bytes.len().max(offset));
        let lacking = free_space.map_or(0, |free_space| growth.saturating_sub(free_space as usize));
        self.free_space.set(free_space.map(|free_space| free_space.saturating_sub(growth as u64)));
        let range = offset..offset + bytes.len() - lacking;
        let first_change =
            file.bytes.iter().skip(offset).zip(bytes).position(|(old, new)| old != new);
        if let Some(first) = first_change {
            file.mark_unsynced_from(offset + first);
        }
        file.bytes.resize(file.bytes.len().max(range.end), 0);
        file.bytes[range.clone()].copy_from_slice(&bytes[..range.len()]);
        if lacking == 0 { Ok(()) } else { Err(io::ErrorKind::StorageFull.into()) }
    }

    /// Reverts to a random state that a power loss could leave. Of what was not synced, any part
    /// may survive, with or without a hole of zeros.
    pub fn lose_power(&mut self, random: &mut Rng) {
        self.listings = vec![self.listings.swap_remove(random.usize(..self.listings.len()))];
        for File { bytes, synced, last_synced } in &mut self.files {
            if let Some(last_synced) = last_synced.take()
                && random.bool()
            {
                *bytes = last_synced;
            } else if bytes.len() > *synced {
                bytes.truncate(if random.bool() {
                    *synced
                } else {
                    random.usize(*synced..=bytes.len())
                });
                let start = random.usize(*synced..=bytes.len());
                let end = if random.bool() { start } else { random.usize(start..=bytes.len()) };
                bytes[start..end].fill(0);
            }
            *synced = bytes.len();
        }
    }
}

impl Disk for SimulatedDisk {
    fn list(&mut self) -> io::Result<Vec<(String, u64)>> {
        let describe = |(name, &index): (&String, &usize)| {
            (name.clone(), self.files[index].bytes.len() as u64)
        };
        Ok(self.listing().iter().map(describe).collect())
    }

    fn read(&mut self, file: &str, offset: u64, length: usize) -> io::Result<Bytes> {
        let rest = self.file(file)?.bytes.get(offset as usize..).unwrap_or_default();
        Ok(Bytes::copy_from_slice(&rest[..length.min(rest.len())]))
    }

    fn free_bytes(&mut self) -> io::Result<u64> {
        Ok(self.free_space.get().unwrap_or(1 << 40))
    }

    fn apply(&mut self, change: &FileChange) -> io::Result<()> {
        match change {
            FileChange::Create { file } => {
                self.files.push(File::default());
                self.change_listing(file, Some((file, self.files.len() - 1)));
            }
            FileChange::Write { file, offset, bytes } => {
                self.write(file, *offset as usize, bytes)?
            }
            FileChange::WriteShared { file, offset, bytes } => {
                self.write(file, *offset as usize, bytes)?
            }
            FileChange::Truncate { file, length } => {
                let file = self.file(file)?;
                let freed = (file.bytes.len() as u64).saturating_sub(*length);
                file.mark_unsynced_from(*length as usize);
                file.bytes.resize(*length as usize, 0);
                self.free_space.set(self.free_space.get().map(|free_space| free_space + freed));
            }
            FileChange::Sync { file } => {
                let file = self.file(file)?;
                file.synced = file.bytes.len();
                file.last_synced = None;
            }
            FileChange::Rename { from, to } => {
                self.change_listing(from, Some((to, self.index_of(from)?)))
            }
            FileChange::Remove { file } => {
                let freed = self.file(file)?.bytes.len() as u64;
                self.free_space.set(self.free_space.get().map(|free_space| free_space + freed));
                self.change_listing(file, None);
            }
            FileChange::SyncDirectory => {
                self.listings.drain(..self.listings.len() - 1);
            }
        }
        Ok(())
    }
}
