//! The arguments that name a graph's file and its operators folder.

use std::path::PathBuf;

use tidings_graph::{Graph, Mistakes};
use tidings_stage::load_graph;

use crate::failure::{Failure, Outcome};
use crate::output::note;

#[derive(clap::Args)]
pub struct GraphFile {
    /// The graph, in TOML
    file: PathBuf,
    /// The folder that defines the operators [default: `operators` beside the file, if it is there]
    #[arg(long, value_name = "DIR")]
    operators: Option<PathBuf>,
}

impl GraphFile {
    /// The operators folder, if one is given or lies beside the file.
    pub fn operators(&self) -> Option<PathBuf> {
        let beside = || Some(self.file.with_file_name("operators")).filter(|path| path.is_dir());
        self.operators.clone().or_else(beside)
    }

    /// Reads and checks the graph.
    pub fn read(&self) -> Result<Graph, Mistakes> {
        load_graph(&self.file, self.operators().as_deref())
    }

    /// Reads and checks the graph, and prints its mistakes.
    pub fn load(&self) -> Outcome<Graph> {
        self.read().map_err(|mistakes| report(&mistakes))
    }
}

/// Prints each mistake on a line of its own, and returns the failure that sums them up.
pub fn report(mistakes: &Mistakes) -> Failure {
    for mistake in &mistakes.list {
        note(mistake);
    }
    Failure::invalid(match (mistakes.list.len(), mistakes.has_more) {
        (1, _) => "found 1 mistake".to_owned(),
        (count, false) => format!("found {count} mistakes"),
        (count, true) => format!("found more than {count} mistakes; mend these to see the rest"),
    })
}
