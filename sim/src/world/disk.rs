//! A directory in memory that knows what power loss would leave of it.

use std::collections::BTreeMap;
use std::io;

use bytes::Bytes;
use fastrand::Rng;
use tidings_replication::{Change, Disk};

#[derive(Debug, Default)]
struct File {
    bytes: Vec<u8>,
    /// The prefix that is safe.
    synced: usize,
    /// The synced bytes that an unsynced truncation cut off.
    cut: Vec<u8>,
}

/// Names, each with a place in `files`.
type Listing = BTreeMap<String, usize>;

#[derive(Debug)]
pub struct SimulatedDisk {
    files: Vec<File>,
    /// The listing as last synced, then as it was after each change since.
    listings: Vec<Listing>,
}

impl Default for SimulatedDisk {
    fn default() -> Self {
        Self { files: Vec::new(), listings: vec![Listing::new()] }
    }
}

impl SimulatedDisk {
    fn listing(&self) -> &Listing {
        self.listings.last().expect("there is always a listing")
    }

    fn place(&self, name: &str) -> io::Result<usize> {
        self.listing().get(name).copied().ok_or(io::ErrorKind::NotFound.into())
    }

    fn file(&mut self, name: &str) -> io::Result<&mut File> {
        self.place(name).map(|place| &mut self.files[place])
    }

    fn relist(&mut self, gone: &str, new: Option<(&String, usize)>) {
        let mut listing = self.listing().clone();
        listing.remove(gone);
        listing.extend(new.map(|(name, place)| (name.clone(), place)));
        self.listings.push(listing);
    }

    /// Applies some first part of a write, as when its process dies or its disk fails.
    pub fn apply_part(&mut self, changes: &[Change], random: &mut Rng) {
        let (whole, rest) = changes.split_at(random.usize(..=changes.len()));
        let torn = match rest.first() {
            Some(Change::Append { file, bytes }) => Some(Change::Append {
                file: file.clone(),
                bytes: bytes[..random.usize(..=bytes.len())].to_vec(),
            }),
            _ => None,
        };
        whole.iter().chain(&torn).for_each(|change| self.apply(change).expect("the file exists"));
    }

    /// Of what was not synced, any part may survive, with or without a hole of zeros.
    pub fn lose_power(&mut self, random: &mut Rng) {
        self.listings = vec![self.listings.swap_remove(random.usize(..self.listings.len()))];
        for File { bytes, synced, cut } in &mut self.files {
            if !cut.is_empty() && random.bool() {
                bytes.truncate(*synced);
                bytes.append(cut);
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
            (*synced, *cut) = (bytes.len(), Vec::new());
        }
    }
}

impl Disk for SimulatedDisk {
    fn list(&mut self) -> io::Result<Vec<(String, u64)>> {
        let describe = |(name, &place): (&String, &usize)| {
            (name.clone(), self.files[place].bytes.len() as u64)
        };
        Ok(self.listing().iter().map(describe).collect())
    }

    fn read(&mut self, file: &str, offset: u64, length: usize) -> io::Result<Bytes> {
        let bytes = self.file(file)?.bytes.get(offset as usize..offset as usize + length);
        bytes.map(Bytes::copy_from_slice).ok_or(io::ErrorKind::UnexpectedEof.into())
    }

    fn apply(&mut self, change: &Change) -> io::Result<()> {
        match change {
            Change::Create { file } => {
                self.files.push(File::default());
                self.relist(file, Some((file, self.files.len() - 1)));
            }
            Change::Append { file, bytes } => self.file(file)?.bytes.extend(bytes),
            Change::Truncate { file, length } => {
                let (File { bytes, synced, cut }, length) = (self.file(file)?, *length as usize);
                cut.splice(..0, bytes.get(length..*synced).unwrap_or_default().iter().copied());
                bytes.truncate(length);
                *synced = length.min(*synced);
            }
            Change::Sync { file } => {
                let file = self.file(file)?;
                (file.synced, file.cut) = (file.bytes.len(), Vec::new());
            }
            Change::Rename { from, to } => self.relist(from, Some((to, self.place(from)?))),
            Change::Remove { file } => self.place(file).map(|_| self.relist(file, None))?,
            Change::SyncDirectory => _ = self.listings.drain(..self.listings.len() - 1),
        }
        Ok(())
    }
}
