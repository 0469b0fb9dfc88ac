//! The input files of `tidings graph test`, and the samples that their lines stand for.

use std::path::Path;

use tidings_client::{Stamp, Timestamp, matches};
use tidings_graph::{Graph, Source};
use tidings_protocol::Limits;
use tidings_stage::Input;

use crate::failure::{Failure, Outcome};
use crate::input::{CsvFlags, Lines, Recorded, RecordedEvent, open_input};
use crate::output::note;

/// One value of `--input`.
pub struct InputFile<'a> {
    path: &'a Path,
    is_table: bool,
    /// The source that the file feeds. With `None`, its samples' topics decide.
    pub source: Option<&'a Source>,
    /// The sources that the file may feed.
    sources: &'a [Source],
}

impl<'a> InputFile<'a> {
    pub fn parse_all(
        arguments: &'a [String],
        graph: &'a Graph,
        are_tables: bool,
        flags: &CsvFlags,
    ) -> Outcome<Vec<Self>> {
        let files = arguments.iter().map(|argument| Self::parse(argument, graph, are_tables));
        let files = files.collect::<Outcome<Vec<_>>>()?;
        flags.check(files.iter().any(|file| file.is_table))?;
        if files.iter().filter(|file| file.path == Path::new("-")).count() > 1 {
            return Err(Failure::invalid(
                "standard input can be read only once; give the others as files",
            ));
        }
        for source in &graph.sources {
            if !files.iter().flat_map(|file| file.sources).any(|fed| fed.name == source.name) {
                note(format_args!(
                    "the source {0:?} gets nothing; to feed it, add --input {0}=FILE",
                    source.name
                ));
            }
        }
        Ok(files)
    }

    fn parse(argument: &'a str, graph: &'a Graph, is_table: bool) -> Outcome<Self> {
        let (source, path) = match argument.split_once('=') {
            Some((name, path)) if graph.source(name).is_some() => (graph.source(name), path),
            Some((name, _)) if !Path::new(argument).exists() => {
                let problem =
                    format!("the graph has no source {name:?}; it has {}", names(&graph.sources));
                return Err(Failure::invalid(problem));
            }
            _ => (None, argument),
        };
        let path = Path::new(path);
        let has_ending =
            |ending| path.extension().is_some_and(|it| it.eq_ignore_ascii_case(ending));
        Ok(Self {
            path,
            is_table: is_table || has_ending("csv") || has_ending("tsv"),
            source,
            sources: source.map_or(&graph.sources[..], std::slice::from_ref),
        })
    }

    pub fn open(&self, flags: &CsvFlags) -> Outcome<Lines> {
        let (input, limit) = (open_input(None, Some(self.path))?, Limits::default().payload_bytes);
        Ok(if self.is_table { flags.read(input, limit) } else { Lines::read(input, limit) })
    }

    /// The topic of a line that has none: one that the sources' first pattern matches.
    fn made_up_topic(&self) -> Outcome<String> {
        let topic = self.sources[0].topics[0].replace(['+', '#'], "in");
        if self.sources.iter().all(|source| has_topic(source, &topic)) {
            return Ok(topic);
        }
        Err(Failure::invalid(format!(
            "it has no topic, and the graph has the sources {}; say which one it feeds, with --input SOURCE=FILE",
            names(self.sources)
        )))
    }
}

fn names(sources: &[Source]) -> String {
    Vec::from_iter(sources.iter().map(|source| source.name.as_str())).join(", ")
}

fn has_topic(source: &Source, topic: &str) -> bool {
    source.topics.iter().any(|pattern| matches(pattern, topic))
}

/// Makes samples of lines, one file after another.
#[derive(Default)]
pub struct Samples {
    /// The source stamp of the last sample. A line with no stamp comes just after it.
    last: Timestamp,
    /// Whether the current file has had a sample, and whether one of those was recorded.
    has_begun: bool,
    is_recording: bool,
    has_unstamped: bool,
    /// The recorded samples whose topics no source has.
    unmatched: u64,
}

impl Samples {
    /// The next sample of a file, or `None` at its end.
    pub async fn next(
        &mut self,
        file: &InputFile<'_>,
        lines: &mut Lines,
    ) -> Outcome<Option<Input>> {
        while let Some((number, line)) = lines.next().await {
            let input = line.and_then(|line| self.input_of(file, line));
            let place =
                |failure: Failure| failure.at(format_args!("{}:{number}", file.path.display()));
            if let Some(input) = input.map_err(place)? {
                return Ok(Some(input));
            }
        }
        (self.has_begun, self.is_recording) = (false, false);
        Ok(None)
    }

    fn input_of(&mut self, file: &InputFile<'_>, line: Vec<u8>) -> Outcome<Option<Input>> {
        let mut input = match serde_json::from_slice::<Recorded>(&line) {
            Ok(recorded) if !file.is_table => {
                self.is_recording = true;
                recorded.into_input()?
            }
            _ if self.is_recording && serde_json::from_slice::<RecordedEvent>(&line).is_ok() => {
                return Ok(None);
            }
            _ => Input::new(file.made_up_topic()?, line),
        };
        if !file.sources.iter().any(|source| has_topic(source, &input.topic)) {
            self.unmatched += 1;
            return Ok(None);
        }
        // Source stamps rise within a file, and those of recordings interleave their files.
        self.last = match input.details.stamp.map(Stamp::time) {
            Some(time) if !self.has_begun || time > self.last => time,
            _ => self.last.plus(1),
        };
        self.has_begun = true;
        self.has_unstamped |= input.details.stamp.is_none();
        input.details.source = Some(self.last);
        Ok(Some(input))
    }

    /// Points out what may make the results differ from those that the user expects.
    pub fn report(&self, graph: &Graph) {
        if self.unmatched > 0 {
            note(format_args!(
                "samples that were left out, since no source has their topics: {}",
                self.unmatched
            ));
        }
        for operator in graph.operators.iter().filter(|_| self.has_unstamped) {
            if operator.options.time_window.is_some() && operator.options.time.is_none() {
                note(format_args!(
                    "{}: its windows go by stamps, and lines with none all fall at one time; give it \
                     time = \"FIELD\", or record the input with `sub --json`",
                    operator.name
                ));
            }
        }
    }
}
