//! Finds what an operator's `use` names: a definition, or a graph that serves as a composite.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::mistake::{Place, Report};
use super::program::{is_graph, read_program};
use super::tree::Node;
use crate::definition::Definition;
use crate::parameter::unknown;

/// The files that a graph may refer to.
pub trait Files {
    /// A file's content, or `None` if there is no such file. It is enough to read one byte more than
    /// [`FILE_BYTES`](crate::limits::FILE_BYTES).
    fn read(&mut self, path: &Path) -> io::Result<Option<Vec<u8>>>;

    /// The `.toml` files of a folder, without that ending.
    fn names(&mut self, folder: &Path) -> io::Result<Vec<String>>;
}

/// Files in memory, by their paths.
impl Files for BTreeMap<PathBuf, Vec<u8>> {
    fn read(&mut self, path: &Path) -> io::Result<Option<Vec<u8>>> {
        Ok(self.get(path).cloned())
    }

    fn names(&mut self, folder: &Path) -> io::Result<Vec<String>> {
        let paths = self.keys().filter(|path| path.parent() == Some(folder));
        Ok(paths
            .filter_map(|path| {
                Some(path.to_str()?.rsplit('/').next()?.strip_suffix(".toml")?.to_owned())
            })
            .collect())
    }
}

/// What a name stands for.
pub(super) enum Found {
    Program(Definition),
    Composite(PathBuf, Rc<Node>),
    /// With no operators folder at hand, the name is left for the agents to know.
    Unchecked,
    /// A mistake has been reported.
    Nothing,
}

/// A file that exists, and its tree unless it could not be parsed.
type Parsed = Option<Rc<Node>>;

pub(super) struct Library<'a> {
    files: &'a mut dyn Files,
    operators: Option<&'a Path>,
    /// Every file that has been asked for, so that each is read once.
    read: BTreeMap<PathBuf, Option<Parsed>>,
    report: &'a Report,
}

impl<'a> Library<'a> {
    pub fn new(files: &'a mut dyn Files, operators: Option<&'a Path>, report: &'a Report) -> Self {
        Self { files, operators, read: BTreeMap::new(), report }
    }

    pub fn has_operators_folder(&self) -> bool {
        self.operators.is_some()
    }

    /// Looks up `name`, which the file `using_file` uses at `place`. A definition comes first, since a graph
    /// is often named after its operator. Then comes a graph beside that file, and then one in the folder.
    pub fn find(&mut self, name: &str, using_file: &Path, place: &Place) -> Found {
        let file_name = format!("{name}.toml");
        let in_folder = self.operators.map(|folder| folder.join(&file_name));
        match in_folder.as_ref().and_then(|path| self.parse(path, place)) {
            Some(None) => return Found::Nothing,
            Some(Some(root)) if !is_graph(&root) => {
                return read_program(&root, self.report).map_or(Found::Nothing, Found::Program);
            }
            _ => {}
        }
        for path in [using_file.with_file_name(&file_name)].into_iter().chain(in_folder) {
            match self.parse(&path, place) {
                Some(None) => return Found::Nothing,
                Some(Some(root)) if is_graph(&root) => return Found::Composite(path, root),
                _ => {}
            }
        }
        let Some(folder) = self.operators else { return Found::Unchecked };
        let problem = match self.files.names(folder) {
            Ok(names) => format!(
                "there is no {}: {}",
                folder.join(file_name).display(),
                unknown("operator", name, names.iter().map(String::as_str))
            ),
            Err(error) => format!("cannot read the folder {}: {error}", folder.display()),
        };
        self.report.add(place, problem);
        Found::Nothing
    }

    fn parse(&mut self, path: &Path, place: &Place) -> Option<Parsed> {
        let parse = || match self.files.read(path) {
            Ok(bytes) => Some(Node::parse(path, &bytes?, self.report).map(Rc::new)),
            Err(error) => {
                self.report.add(place, format!("cannot read {}: {error}", path.display()));
                Some(None)
            }
        };
        self.read.entry(path.to_owned()).or_insert_with(parse).clone()
    }
}
