//! Writes the file in which an operator takes away the key of a cluster's root.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use tempfile::NamedTempFile;
use tidings_auth::Root;

use crate::failure::{Failure, Outcome};

/// Writes the root's key and certificate durably, for only the file's owner to read. A file that is there
/// already may be the only copy of another key, so it is never replaced.
pub fn write_root_key(root: &Root, path: &Path) -> Outcome {
    let write = || -> io::Result<()> {
        let path = std::path::absolute(path)?;
        let folder = path.parent().ok_or(io::ErrorKind::IsADirectory)?;
        fs::create_dir_all(folder)?;
        let mut draft = NamedTempFile::new_in(folder)?;
        draft.write_all(root.to_pem().as_bytes())?;
        draft.as_file().sync_all()?;
        draft.persist_noclobber(&path)?;
        File::open(folder)?.sync_all()
    };
    if path.symlink_metadata().is_ok() {
        let problem = "it exists, and is not replaced; move it, or give another --root-key";
        return Err(Failure::invalid(problem).at(path.display()));
    }
    write().map_err(|error| Failure::failed(error).at(path.display()))
}

/// Tells the operator what to do with the root key at `path`.
pub fn root_key_advice(path: &Path) -> String {
    format!(
        "the root key is in {}; no node needs it, so take it away and keep it somewhere safe",
        path.display()
    )
}
