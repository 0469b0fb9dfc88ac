//! Tests of graph files, on files in memory.

mod composites;
mod definitions;
mod mistakes;
mod valid;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::{Graph, read_graph};

/// Reads `g.toml` among the files. The operators folder is `ops`, if a file is in it.
fn read(files: &[(&str, &str)]) -> Result<Graph, String> {
    let operators =
        files.iter().any(|(path, _)| path.starts_with("ops/")).then_some(Path::new("ops"));
    let files = files.iter().map(|(path, text)| (PathBuf::from(path), text.as_bytes().to_vec()));
    read_graph(Path::new("g.toml"), operators, &mut BTreeMap::from_iter(files))
        .map_err(|it| it.to_string())
}

/// A graph with the operator `a`, whose `keys` begin on line 8.
fn with_operator(keys: &str) -> String {
    format!(
        "[source.s]\ntopics = 'in/#'\n[sink.out]\nin = 'a'\ntopic = 'out'\n[operator.a]\nuse = 'p'\n{keys}\n"
    )
}

/// Asserts that the files have one mistake, at `place`, whose message holds `cause`.
#[track_caller]
fn assert_refused(files: &[(&str, &str)], place: &str, cause: &str) {
    let message = read(files).expect_err(cause);
    let is_right = message.starts_with(&format!("{place}: ")) && message.contains(cause);
    assert!(
        is_right && message.lines().count() == 1,
        "expected {place} and {cause:?}, got\n{message}"
    );
}

fn names(graph: &Graph) -> Vec<&str> {
    graph.operators.iter().map(|operator| operator.name.as_str()).collect()
}
