//! Reads the files of graphs and of operators, and reports every mistake with its line.
//!
//! `tree` parses TOML, and `table` and `values` read its keys. `parts` and `policies` read one graph's
//! file, and `edges` checks it. `flatten` follows composites, which `library` finds, into `flat`.

mod edges;
mod flat;
mod flatten;
mod library;
mod mistake;
mod order;
mod parameters;
mod parts;
mod policies;
mod program;
mod table;
#[cfg(test)]
mod tests;
mod tree;
mod values;

use std::path::Path;

pub use library::Files;
pub use mistake::{Mistake, Mistakes};

use self::flatten::Flattener;
use self::library::Library;
use self::mistake::Report;
use self::tree::Node;
use crate::definition::Definition;
use crate::model::Graph;

/// Reads and checks the graph at `path`. Operators and their parameters are checked only if there is an
/// `operators` folder.
pub fn read_graph(
    path: &Path,
    operators: Option<&Path>,
    files: &mut impl Files,
) -> Result<Graph, Mistakes> {
    let bytes = files.read(path).map_err(|error| Mistakes::unreadable(path, error))?;
    let bytes = bytes.ok_or_else(|| Mistakes::unreadable(path, "there is no such file"))?;
    let report = Report::default();
    let graph = Node::parse(path, &bytes, &report).and_then(|root| {
        if root.has("command") {
            let problem = "this defines an operator, and is no graph; give the file that uses it";
            report.add(&root.place_of("command"), problem);
            return None;
        }
        let library = Library::new(files, operators, &report);
        Some(Flattener::flatten(path, &root, library, &report).finish())
    });
    report.finish(graph)
}

/// Reads one file of an operators folder. `None` if it is a composite, which no agent runs as such.
pub fn read_definition(path: &Path, bytes: &[u8]) -> Result<Option<Definition>, Mistakes> {
    let report = Report::default();
    let definition = Node::parse(path, bytes, &report).and_then(|root| {
        if let Err(problem) = values::check_name(&path.file_stem()?.to_string_lossy()) {
            report.add(&root.place, format!("rename the file: {problem}"));
        }
        if program::is_graph(&root) { None } else { program::read_program(&root, &report) }
    });
    report.finish(Some(definition))
}
