//! Runs a whole graph with no cluster, for `tidings graph test`.
//!
//! The operators run one after another, each on all of its input and through the engine that runs it in a
//! cluster. Temporary files stand in for the sources and the edges.

mod spool;

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use tempfile::TempDir;
use tidings_client::{Error, matches};
use tidings_filter::Filter;
use tidings_graph::{Graph, Operator, Source, Wiring};
use tidings_protocol::Limits;

use self::spool::{Merge, SpoolWriter};
use crate::measurements::Counts;
use crate::offline::run_offline;
use crate::operator_plan::operator_plan;
use crate::operators::Repository;
use crate::plan::{Log, Plan};
use crate::samples::{Input, Output, OutputKind};

/// Outputs come only at a checkpoint, and the end of the input waits for the last. So checkpoints come at
/// least this often.
const LONGEST_BETWEEN_CHECKPOINTS: Duration = Duration::from_millis(100);

/// A graph that is given its input files, and then run.
pub struct GraphTest<'a> {
    graph: &'a Graph,
    /// The plan of each of the graph's operators.
    plans: Vec<Plan>,
    folder: TempDir,
    /// For each input file, the source that it feeds. With `None`, it feeds all that match its topics.
    files: Vec<Option<&'a Source>>,
}

impl<'a> GraphTest<'a> {
    /// Makes the operators' plans. `log` gets an operator's name and a message about it.
    pub fn new(
        graph: &'a Graph,
        repository: &Repository,
        log: fn(&str, &str),
    ) -> Result<Self, Error> {
        let plan = |operator: &Operator| {
            let name = operator.name.clone();
            let log = Log::new(move |message| log(&name, message));
            let mut plan = operator_plan(graph, operator, repository, log).map_err(|problem| {
                Error::Invalid(format!("the operator {:?}: {problem}", operator.name))
            })?;
            plan.checkpoint_every =
                plan.checkpoint_every.map(|it| it.min(LONGEST_BETWEEN_CHECKPOINTS));
            Ok(plan)
        };
        let plans = graph.operators.iter().map(plan).collect::<Result<_, Error>>()?;
        Ok(Self { graph, plans, folder: TempDir::new().map_err(spool_error)?, files: Vec::new() })
    }

    /// Takes the samples of one input file from `next_input`, in the order of their source stamps.
    pub async fn add_file<E: From<Error>>(
        &mut self,
        source: Option<&'a Source>,
        mut next_input: impl AsyncFnMut() -> Result<Option<Input>, E>,
    ) -> Result<(), E> {
        let mut spool =
            SpoolWriter::create(&self.file_path(self.files.len())).map_err(spool_error)?;
        while let Some(input) = next_input().await? {
            spool.write(&input).map_err(spool_error)?;
        }
        self.files.push(source);
        Ok(spool.finish().map_err(spool_error)?)
    }

    /// Runs an operator, after all that feed it have run. `on_output` gets what leaves the graph there,
    /// with the name of its sink if it has one.
    pub async fn run_operator<E: From<Error>>(
        &self,
        index: usize,
        mut on_output: impl FnMut(Option<&str>, Output) -> Result<(), E>,
    ) -> Result<Counts, E> {
        let operator = &self.graph.operators[index];
        let (mut inputs, edges) = self.open_inputs(operator)?;
        let outlets = Wiring::of(self.graph, operator).outlets;
        let mut spools = Vec::new();
        for outlet in &outlets {
            let spool = (!outlet.is_sink)
                .then(|| SpoolWriter::create(&self.edge_path(&operator.name, &outlet.to)));
            spools.push(spool.transpose().map_err(spool_error)?);
        }
        let next_input = async || Ok(inputs.take()?);
        let route = |output: Output| match output.kind {
            OutputKind::Result(outlet) => match &mut spools[outlet] {
                Some(spool) => Ok(spool.write(&Input::from_output(output)).map_err(spool_error)?),
                None => on_output(Some(&outlets[outlet].to), output),
            },
            _ => on_output(None, output),
        };
        let counts = run_offline::<E>(self.plans[index].clone(), next_input, route).await?;
        for spool in spools.into_iter().flatten() {
            spool.finish().map_err(spool_error)?;
        }
        for edge in edges {
            std::fs::remove_file(edge).map_err(spool_error)?;
        }
        Ok(counts)
    }

    /// Opens all that an operator reads. Also returns the files of its edges, which only it reads.
    fn open_inputs(&self, operator: &Operator) -> Result<(Inputs<'a>, Vec<PathBuf>), Error> {
        let (mut sources, mut edges) = (Vec::new(), Vec::new());
        for edge in &operator.inputs {
            match self.graph.source(&edge.from) {
                Some(source) => sources.push((source, parse(&source.filter)?)),
                None => edges.push(self.edge_path(&edge.from, &operator.name)),
            }
        }
        let feeds = |file: Option<&Source>| sources.iter().any(|(source, _)| is_for(file, source));
        let indexes =
            Vec::from_iter((0..self.files.len()).filter(|&index| feeds(self.files[index])));
        let paths = indexes.iter().map(|&index| self.file_path(index)).chain(edges.iter().cloned());
        let inputs = Inputs {
            merge: Merge::open(paths).map_err(spool_error)?,
            files: indexes.iter().map(|&index| self.files[index]).collect(),
            sources,
            filter: parse(&operator.options.filter)?,
        };
        Ok((inputs, edges))
    }

    fn file_path(&self, index: usize) -> PathBuf {
        self.folder.path().join(format!("input-{index}"))
    }

    /// The file of an edge is named by numbers, since the operators' names may be too long for that.
    fn edge_path(&self, from: &str, to: &str) -> PathBuf {
        let index = |name| self.graph.operators.iter().take_while(|it| it.name != name).count();
        self.folder.path().join(format!("edge-{}-{}", index(from), index(to)))
    }
}

/// The samples that one operator's subscription would get.
struct Inputs<'a> {
    /// The input files, and then the edges.
    merge: Merge,
    /// The source that each of those input files feeds.
    files: Vec<Option<&'a Source>>,
    /// The operator's sources, with their filters.
    sources: Vec<(&'a Source, Option<Filter>)>,
    /// The operator's own filter.
    filter: Option<Filter>,
}

impl Inputs<'_> {
    fn take(&mut self) -> Result<Option<Input>, Error> {
        while let Some((index, input)) = self.merge.take().map_err(spool_error)? {
            if self.comes_from_a_source(index, &input)? && passes(&self.filter, &input)? {
                return Ok(Some(input));
            }
        }
        Ok(None)
    }

    /// Whether one of the operator's sources takes a sample of this file. An edge needs none.
    fn comes_from_a_source(&self, index: usize, input: &Input) -> Result<bool, Error> {
        let Some(&file) = self.files.get(index) else { return Ok(true) };
        for (source, filter) in &self.sources {
            let has_topic = source.topics.iter().any(|pattern| matches(pattern, &input.topic));
            if is_for(file, source) && has_topic && passes(filter, input)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Whether an input file that was given for `file` may feed `source`.
fn is_for(file: Option<&Source>, source: &Source) -> bool {
    file.is_none_or(|file| file.name == source.name)
}

fn parse(filter: &Option<String>) -> Result<Option<Filter>, Error> {
    let parsed = filter.as_ref().map(|text| Filter::parse(text, &Limits::CEILING));
    parsed.transpose().map_err(invalid)
}

fn passes(filter: &Option<Filter>, input: &Input) -> Result<bool, Error> {
    let Some(filter) = filter else { return Ok(true) };
    input.as_filter_input(|sample| filter.matches(sample)).map_err(invalid)
}

fn invalid(error: impl ToString) -> Error {
    Error::Invalid(error.to_string())
}

fn spool_error(error: io::Error) -> Error {
    Error::Failed(format!("cannot use a temporary file: {error}; set TMPDIR to a folder with room"))
}
