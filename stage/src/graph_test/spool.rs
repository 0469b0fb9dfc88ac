//! Temporary files that hold the samples of a source or an edge, so that a test needs little memory.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::Path;

use crate::samples::{Details, Input};

/// Appends samples to a file, each as its length and then its bytes in postcard.
pub struct SpoolWriter(BufWriter<File>);

impl SpoolWriter {
    pub fn create(path: &Path) -> io::Result<Self> {
        Ok(Self(BufWriter::new(File::create(path)?)))
    }

    pub fn write(&mut self, input: &Input) -> io::Result<()> {
        let head =
            postcard::to_stdvec(&(&input.topic, &input.details)).map_err(io::Error::other)?;
        for part in [&head, &input.payload] {
            self.0.write_all(&(part.len() as u64).to_le_bytes())?;
            self.0.write_all(part)?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Reads several files as one, in the order in which an operator takes its inputs: by source stamp, and
/// then by topic. Each file keeps its own order.
pub struct Merge {
    /// Each file, with its next sample.
    files: Vec<(BufReader<File>, Option<Input>)>,
}

impl Merge {
    pub fn open(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> io::Result<Self> {
        let open = |path| {
            let mut file = BufReader::new(File::open(path)?);
            let first = read_input(&mut file)?;
            Ok((file, first))
        };
        Ok(Self { files: paths.into_iter().map(open).collect::<io::Result<_>>()? })
    }

    /// The next sample, and the index of its file.
    pub fn take(&mut self) -> io::Result<Option<(usize, Input)>> {
        let heads = self.files.iter().enumerate().filter_map(|(index, (_, next))| {
            next.as_ref().map(|input| (input.details.source, &input.topic, index))
        });
        let Some((_, _, index)) = heads.min() else { return Ok(None) };
        let (file, next) = &mut self.files[index];
        Ok(std::mem::replace(next, read_input(file)?).map(|input| (index, input)))
    }
}

fn read_input(file: &mut BufReader<File>) -> io::Result<Option<Input>> {
    if file.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let (topic, details): (String, Details) =
        postcard::from_bytes(&read_part(file)?).map_err(io::Error::other)?;
    Ok(Some(Input { details, ..Input::new(topic, read_part(file)?) }))
}

fn read_part(file: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 8];
    file.read_exact(&mut length)?;
    let mut part = vec![0; u64::from_le_bytes(length) as usize];
    file.read_exact(&mut part)?;
    Ok(part)
}
