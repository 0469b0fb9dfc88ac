//! A [`Disk`] that is a real directory. This is the crate's only use of the file system.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use bytes::Bytes;

use super::change::{Disk, FileChange, FileRange};

/// A directory in the file system. Writers and readers on different threads each have their own `FileDisk`.
#[derive(Debug)]
pub struct FileDisk {
    directory: PathBuf,
    /// Open handles of the files that were written since the directory last changed.
    open: BTreeMap<String, File>,
}

impl FileDisk {
    /// Uses a directory that already exists.
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, open: BTreeMap::new() }
    }

    /// A handle for writing to a file that exists. It is kept open for later writes and syncs.
    fn writer(&mut self, name: &str) -> io::Result<&mut File> {
        Ok(match self.open.entry(name.to_owned()) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(vacant) => {
                vacant.insert(File::options().write(true).open(self.directory.join(name))?)
            }
        })
    }
}

impl Disk for FileDisk {
    fn list(&mut self) -> io::Result<Vec<(String, u64)>> {
        let describe = |entry: fs::DirEntry| {
            Ok((entry.file_name().to_string_lossy().into_owned(), entry.metadata()?.len()))
        };
        fs::read_dir(&self.directory)?.map(|entry| entry.and_then(describe)).collect()
    }

    fn read_ranges(&mut self, file: &str, ranges: &[FileRange]) -> io::Result<Vec<Bytes>> {
        let file = File::open(self.directory.join(file))?;
        let read = |range: &FileRange| {
            let mut bytes = vec![0; range.length];
            file.read_exact_at(&mut bytes, range.offset).map(|()| bytes.into())
        };
        ranges.iter().map(read).collect()
    }

    fn read(&mut self, file: &str, offset: u64, length: usize) -> io::Result<Bytes> {
        let mut file = File::open(self.directory.join(file))?;
        let mut bytes =
            Vec::with_capacity(length.min(file.metadata()?.len().saturating_sub(offset) as usize));
        file.seek(SeekFrom::Start(offset))?;
        file.take(length as u64).read_to_end(&mut bytes)?;
        Ok(bytes.into())
    }

    fn apply(&mut self, change: &FileChange) -> io::Result<()> {
        if change.as_write().is_none() && !matches!(change, FileChange::Sync { .. }) {
            self.open.clear();
        }
        match change {
            FileChange::Create { file } => File::create(self.directory.join(file)).map(drop),
            FileChange::Write { file, offset, bytes } => {
                self.writer(file)?.write_all_at(bytes, *offset)
            }
            FileChange::WriteShared { file, offset, bytes } => {
                self.writer(file)?.write_all_at(bytes, *offset)
            }
            FileChange::Truncate { file, length } => self.writer(file)?.set_len(*length),
            FileChange::Sync { file } => self.writer(file)?.sync_data(),
            FileChange::Rename { from, to } => {
                fs::rename(self.directory.join(from), self.directory.join(to))
            }
            FileChange::Remove { file } => fs::remove_file(self.directory.join(file)),
            FileChange::SyncDirectory => File::open(&self.directory)?.sync_all(),
        }
    }

    fn free_bytes(&mut self) -> io::Result<u64> {
        let device = rustix::fs::statvfs(&self.directory)?;
        Ok(device.f_bavail * device.f_frsize)
    }
}
