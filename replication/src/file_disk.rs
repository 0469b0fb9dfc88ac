//! A [`Disk`] that is a real directory.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;

use bytes::Bytes;

use crate::{Change, Disk};

#[derive(Debug)]
pub struct FileDisk {
    directory: PathBuf,
    /// The file that was last written, which is nearly always the next one too.
    open: Option<(String, File)>,
}

impl FileDisk {
    /// The directory must exist.
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, open: None }
    }

    fn writer(&mut self, name: &str) -> io::Result<&mut File> {
        let open = match self.open.take() {
            Some(open) if open.0 == name => open,
            _ => (name.to_owned(), File::options().append(true).open(self.directory.join(name))?),
        };
        Ok(&mut self.open.insert(open).1)
    }
}

impl Disk for FileDisk {
    fn list(&mut self) -> io::Result<Vec<(String, u64)>> {
        let describe = |entry: fs::DirEntry| {
            Ok((entry.file_name().to_string_lossy().into_owned(), entry.metadata()?.len()))
        };
        fs::read_dir(&self.directory)?.map(|entry| entry.and_then(describe)).collect()
    }

    fn read(&mut self, file: &str, offset: u64, length: usize) -> io::Result<Bytes> {
        let (mut file, mut bytes) = (File::open(self.directory.join(file))?, vec![0; length]);
        file.seek(SeekFrom::Start(offset))?;
        file.read_exact(&mut bytes)?;
        Ok(bytes.into())
    }

    fn apply(&mut self, change: &Change) -> io::Result<()> {
        if !matches!(change, Change::Append { .. } | Change::Sync { .. }) {
            self.open = None;
        }
        match change {
            Change::Create { file } => File::create(self.directory.join(file)).map(drop),
            Change::Append { file, bytes } => self.writer(file)?.write_all(bytes),
            Change::Truncate { file, length } => self.writer(file)?.set_len(*length),
            Change::Sync { file } => self.writer(file)?.sync_data(),
            Change::Rename { from, to } => {
                fs::rename(self.directory.join(from), self.directory.join(to))
            }
            Change::Remove { file } => fs::remove_file(self.directory.join(file)),
            Change::SyncDirectory => File::open(&self.directory)?.sync_all(),
        }
    }
}
