//! Reads a backup, to check it or to make a cluster of one from it.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::net::SocketAddr;
use std::path::Path;

use tidings_broker::lane::{Entry, State};
use tidings_protocol::format::FormatError;
use tidings_protocol::{Epoch, Founding, Member, NodeId, Timestamp};

use super::rebuild::{Rebuild, Rebuilt};
use super::{Directory, Error, Identity};
use crate::backup::{FRAME, Frame, Head};

/// Gives the frames between the head and the end, and fails unless the file is whole.
struct Reader<'a> {
    path: &'a Path,
    file: BufReader<File>,
    offset: u64,
    lanes_left: u8,
    entries: u64,
}

impl<'a> Reader<'a> {
    fn open(path: &'a Path) -> Result<(Self, Head), Error> {
        let mut file = BufReader::new(File::open(path).map_err(Error::at(path))?);
        if !is_backup(&mut file).map_err(Error::at(path))? {
            return Err(Error::at(path)("it is not a Tidings backup"));
        }
        let mut reader = Self { path, file, offset: 0, lanes_left: 0, entries: 0 };
        let Frame::Head(head) = reader.frame()? else { return Err(reader.damaged()) };
        reader.lanes_left = head.lanes;
        Ok((reader, head))
    }

    fn damaged(&self) -> Error {
        Error::at(self.path)(format!("the backup is damaged near byte {}", self.offset))
    }

    fn take(&mut self, length: u64) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        self.file.by_ref().take(length).read_to_end(&mut bytes).map_err(Error::at(self.path))?;
        match bytes.len() as u64 == length {
            true => Ok(bytes),
            false => Err(Error::at(self.path)(format!(
                "the backup is cut short or damaged after byte {}",
                self.offset
            ))),
        }
    }

    fn frame(&mut self) -> Result<Frame, Error> {
        let length =
            u32::from_le_bytes(self.take(4)?.try_into().expect("it took four bytes")).into();
        let frame = FRAME.open(&self.take(length)?).map_err(|error| match error {
            FormatError::Damaged => self.damaged(),
            unknown => Error::at(self.path)(unknown),
        });
        self.offset += 4 + length;
        frame
    }

    fn next(&mut self) -> Result<Option<Frame>, Error> {
        let frame = self.frame()?;
        match &frame {
            Frame::Lane(_) if self.lanes_left > 0 => self.lanes_left -= 1,
            Frame::Entries(entries) => self.entries += entries.len() as u64,
            &Frame::End(entries) if (entries, self.lanes_left) == (self.entries, 0) => {
                return Ok(None);
            }
            _ => return Err(self.damaged()),
        }
        Ok(Some(frame))
    }
}

/// Whether it starts as a backup does, of any version. It consumes nothing.
pub fn is_backup(file: &mut impl io::BufRead) -> io::Result<bool> {
    Ok(file.fill_buf()?.get(4..).is_some_and(|sealed| sealed.starts_with(FRAME.magic)))
}

/// Reads a whole backup, and gives the time through which it has every sample.
pub fn verify_backup(path: &Path) -> Result<Timestamp, Error> {
    let (mut reader, head) = Reader::open(path)?;
    while reader.next()?.is_some() {}
    Ok(head.intact_through)
}

/// `progress` is told how many bytes have been read.
pub fn restore(
    backup: &Path,
    directory: &Directory,
    (name, address): (String, SocketAddr),
    progress: &dyn Fn(u64),
) -> Result<Rebuilt, Error> {
    let (mut reader, Head { cluster, lanes, mut epochs, intact_through, latest, rules, settings }) =
        Reader::open(backup)?;
    if Identity::read(&directory.path)?.is_some() {
        return Err(Error::at(&directory.path)(
            "it holds a node already; restore into a new directory",
        ));
    }
    directory.check_vacant(u8::MAX)?;
    let mut rebuild = Rebuild::begin(directory, cluster)?;
    while let Some(frame) = reader.next()? {
        match (frame, rebuild.lanes().last_mut()) {
            (Frame::Lane(state), _) => {
                _ = rebuild.add_lane(State::decode(&state).map_err(|_| reader.damaged())?)?
            }
            (Frame::Entries(entries), Some(lane)) => {
                entries.into_iter().try_for_each(|data| {
                    lane.push(&Entry::decode(&data).map_err(|_| reader.damaged())?, data)
                })?;
            }
            _ => return Err(reader.damaged()),
        }
        progress(reader.offset);
    }
    let began = rebuild.new_beginning().max(latest.plus(1));
    epochs.push(Epoch { intact_through, began });
    let founding = Founding { cluster, lanes, founders: 1, epochs };
    let rebuilt = rebuild.finish(
        Identity::issue(founding, vec![Member::new(NodeId(1), name, address)], None).remove(0),
        began,
        (rules, settings),
    )?;
    Ok(Rebuilt { intact_through: Some(intact_through), ..rebuilt })
}
