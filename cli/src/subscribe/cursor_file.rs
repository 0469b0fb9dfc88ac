//! The file of `sub --cursor`.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tidings_client::Cursor;
use tidings_node::runtime::write_private;

use crate::failure::{Failure, Outcome};
use crate::terminal::note;

/// Each save is synced, so while samples flow it is made no more often than this.
const SAVE_EVERY: Duration = Duration::from_millis(100);
const MOST_BYTES: u64 = 1 << 20;

pub struct CursorFile {
    path: PathBuf,
    pub saved: Option<Cursor>,
    pub due_at: Instant,
}

impl CursorFile {
    /// A file that is missing or blank has no cursor yet.
    pub fn open(path: &Path) -> Outcome<Self> {
        let (mut text, complain) =
            (String::new(), |problem: String| Failure::invalid(problem).at(path.display()));
        match File::open(path).and_then(|file| file.take(MOST_BYTES).read_to_string(&mut text)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                return Err(complain(error.to_string()));
            }
            _ if path.exists() && !path.is_file() => {
                return Err(complain("it is not a plain file".into()));
            }
            Err(_) if !std::path::absolute(path)?.parent().is_some_and(Path::is_dir) => {
                return Err(complain("its folder does not exist".into()));
            }
            _ => {}
        }
        let saved = Some(text.trim_start_matches('\u{feff}').trim())
            .filter(|text| !text.is_empty())
            .map(str::parse::<Cursor>);
        if saved.is_none() && path.exists() {
            note(format_args!("{} holds no cursor, so this is a fresh start", path.display()));
        }
        Ok(Self {
            path: path.to_owned(),
            saved: saved.transpose().map_err(|error| complain(error.to_string()))?,
            due_at: Instant::now(),
        })
    }

    pub fn save(&mut self, cursor: Cursor) -> Outcome {
        if self.saved.as_ref() != Some(&cursor) {
            write_private(&self.path, &format!("{cursor}\n"))
                .map_err(|error| Failure::failed(error).at(self.path.display()))?;
            (self.saved, self.due_at) = (Some(cursor), Instant::now() + SAVE_EVERY);
        }
        Ok(())
    }
}
