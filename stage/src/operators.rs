//! Reads graphs and operators folders from disk.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use tidings_graph::{Definition, Files, Graph, Mistakes, limits, read_definition, read_graph};

/// An operators folder, which holds all that an agent may run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Repository {
    directory: PathBuf,
    definitions: BTreeMap<String, Definition>,
}

impl Repository {
    /// Reads every definition in the folder, and fails if any has a mistake.
    pub fn open(directory: impl AsRef<Path>) -> Result<Self, Mistakes> {
        let directory = directory.as_ref();
        let names = Disk.names(directory).map_err(|error| unreadable_folder(directory, &error))?;
        Self::open_only(directory, names.iter().map(String::as_str))
    }

    /// Reads only the definitions that `graph` uses.
    pub fn open_for(directory: &Path, graph: &Graph) -> Result<Self, Mistakes> {
        Self::open_only(directory, graph.operators.iter().filter_map(|it| it.uses.as_deref()))
    }

    fn open_only<'a>(
        directory: &Path,
        names: impl Iterator<Item = &'a str>,
    ) -> Result<Self, Mistakes> {
        let mut definitions = BTreeMap::new();
        for name in names {
            let path = directory.join(format!("{name}.toml"));
            let bytes = Disk.read(&path).map_err(|error| Mistakes::unreadable(&path, error))?;
            if let Some(bytes) = bytes
                && let Some(definition) = read_definition(&path, &bytes)?
            {
                definitions.insert(name.to_owned(), definition);
            }
        }
        let directory =
            std::path::absolute(directory).map_err(|error| unreadable_folder(directory, &error))?;
        Ok(Self { directory, definitions })
    }

    /// The folder, in which the programs run.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// The definitions, by name.
    pub fn definitions(&self) -> &BTreeMap<String, Definition> {
        &self.definitions
    }
}

/// Reads and checks a graph's file. Its operators are checked too if there is an `operators` folder.
pub fn load_graph(path: &Path, operators: Option<&Path>) -> Result<Graph, Mistakes> {
    if let Some(folder) = operators {
        fs::read_dir(folder).map_err(|error| unreadable_folder(folder, &error))?;
    }
    read_graph(path, operators, &mut Disk)
}

fn unreadable_folder(folder: &Path, error: &io::Error) -> Mistakes {
    Mistakes::unreadable(folder, format_args!("cannot read the operators folder: {error}"))
}

struct Disk;

impl Files for Disk {
    fn read(&mut self, path: &Path) -> io::Result<Option<Vec<u8>>> {
        let file = match File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        let mut bytes = Vec::new();
        file.take(limits::FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        Ok(Some(bytes))
    }

    /// Hidden files are left out, since editors and archivers leave such beside the real ones.
    fn names(&mut self, folder: &Path) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in fs::read_dir(folder)? {
            let file_name = entry?.file_name().to_string_lossy().into_owned();
            let name = file_name.strip_suffix(".toml").filter(|_| !file_name.starts_with('.'));
            names.extend(name.map(str::to_owned));
        }
        names.sort();
        Ok(names)
    }
}
