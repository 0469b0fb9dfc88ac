//! Reads the frames of a backup from any source of bytes, and fails unless the backup is whole.

use std::io::{self, BufRead, Read};

use tidings_protocol::format::FormatError;
use tidings_protocol::{FeatureLevels, described};

use crate::admin::{BackupFrame, BackupHeader};
use crate::base::BACKUP_FORMAT;

const OLDEST_READABLE_VERSION: u8 = 1;

/// Gives the frames between a backup's header and its end.
pub struct BackupReader<R> {
    bytes: R,
    /// How many bytes the frames that have been read took.
    offset: u64,
    lanes_left: u8,
    entries_read: u64,
}

impl<R: BufRead> BackupReader<R> {
    /// Reads the header.
    pub fn open(mut bytes: R) -> io::Result<(Self, BackupHeader)> {
        if !is_backup(&mut bytes)? {
            return Err(io::Error::other("it is not a Tidings backup"));
        }
        let mut reader = Self { bytes, offset: 0, lanes_left: 0, entries_read: 0 };
        let header: BackupHeader = match reader.read_frame()? {
            BackupFrame::Format1Header(header) => (*header).into(),
            BackupFrame::Header(level, _) if level > FeatureLevels::OWN.newest => {
                return Err(io::Error::other(format!(
                    "it is of a cluster at feature level {level}, which needs a newer release"
                )));
            }
            BackupFrame::Header(_, bytes) => {
                described::decode(&bytes).map_err(|_| reader.damage_error())?
            }
            _ => return Err(reader.damage_error()),
        };
        reader.lanes_left = header.lanes;
        Ok((reader, header))
    }

    pub fn bytes_read(&self) -> u64 {
        self.offset
    }

    /// The error for damage near the frame that was last read.
    pub fn damage_error(&self) -> io::Error {
        io::Error::other(format!("the backup is damaged near byte {}", self.offset))
    }

    /// The next `Lane` frame, with the lane's whole state, or `Entries` frame. Returns `None` at the end of a
    /// backup that is whole.
    pub fn next_frame(&mut self) -> io::Result<Option<BackupFrame>> {
        let mut state = Vec::new();
        let frame = loop {
            match self.read_frame()? {
                BackupFrame::StatePart(part) => {
                    self.entries_read += 1;
                    state.extend_from_slice(&part);
                }
                frame if state.is_empty() => break frame,
                BackupFrame::Lane(end) => {
                    state.extend_from_slice(&end);
                    break BackupFrame::Lane(state.into());
                }
                _ => return Err(self.damage_error()),
            }
        };
        match &frame {
            BackupFrame::Lane(_) if self.lanes_left > 0 => self.lanes_left -= 1,
            BackupFrame::Entries(entries) => self.entries_read += entries.len() as u64,
            &BackupFrame::End(entries) if entries == self.entries_read && self.lanes_left == 0 => {
                return Ok(None);
            }
            _ => return Err(self.damage_error()),
        }
        Ok(Some(frame))
    }

    /// Reads one frame of any kind, and verifies its format version and checksum.
    fn read_frame(&mut self) -> io::Result<BackupFrame> {
        let length = self.read_exactly(4)?.try_into().expect("four bytes were read");
        let length = u64::from(u32::from_le_bytes(length));
        let sealed = self.read_exactly(length)?;
        let frame =
            BACKUP_FORMAT.open_from(OLDEST_READABLE_VERSION, &sealed).map_err(
                |error| match error {
                    FormatError::Damaged => self.damage_error(),
                    unknown_version => io::Error::other(unknown_version),
                },
            );
        self.offset += 4 + length;
        frame
    }

    /// Reads `length` bytes, or fails if the backup ends first. The buffer grows only as bytes arrive,
    /// since a damaged `length` may be huge.
    fn read_exactly(&mut self, length: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.bytes.by_ref().take(length).read_to_end(&mut bytes)?;
        if (bytes.len() as u64) < length {
            let problem = format!("the backup is cut short or damaged after byte {}", self.offset);
            return Err(io::Error::other(problem));
        }
        Ok(bytes)
    }
}

/// Whether the bytes start as a backup of any version does. Nothing is consumed.
pub fn is_backup(bytes: &mut impl BufRead) -> io::Result<bool> {
    Ok(bytes.fill_buf()?.get(4..).is_some_and(|sealed| sealed.starts_with(BACKUP_FORMAT.magic)))
}
