//! Turns a graph's file into one flat graph, by putting each composite's operators in its place.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::edges::{check_edges, origin};
use super::flat::Flat;
use super::library::{Found, Library};
use super::mistake::{Place, Report};
use super::parameters::read_parameters;
use super::parts::{Link, Part, Parts};
use super::table::Table;
use super::tree::{Content, Node};
use super::values;
use crate::limits;
use crate::model::{Operator, Source};
use crate::options::Delivery;
use crate::parameter::{Values, complete, unknown};

/// The keys that mean something on an operator that uses a composite.
const COMPOSITE_KEYS: [&str; 6] = ["use", "in", "parameters", "replicas", "labels", "description"];

/// What can be read from a source or an operator, as edges of the flat graph.
enum Outputs {
    One(Vec<Link>),
    /// The sinks of a composite, and those of them that have been read.
    Sinks(BTreeMap<String, Vec<Link>>, BTreeSet<String>),
}

/// The operator that a composite stands in for.
struct CompositeUse<'a> {
    /// The operator, with its name in the flat graph and what it has from the composites around it.
    operator: &'a Operator,
    node: &'a Node,
    /// Each edge as it is written, and the edges of the flat graph that it stands for.
    inputs: Vec<(&'a Link, Vec<Link>)>,
}

pub(super) struct Flattener<'a> {
    library: Library<'a>,
    flat: Flat<'a>,
    /// The files that are being flattened, outermost first.
    chain: Vec<PathBuf>,
    /// How many times composites have been used. One with no operators costs time too.
    composites: usize,
    report: &'a Report,
}

impl<'a> Flattener<'a> {
    pub fn flatten(path: &Path, root: &Node, library: Library<'a>, report: &'a Report) -> Flat<'a> {
        let flat = Flat::new(report);
        let mut flattener = Self { library, flat, chain: Vec::new(), composites: 0, report };
        flattener.add_file(path, root, None);
        flattener.flat
    }

    /// Adds a file's parts. Returns the edges that lead to each of its sinks, if it is a composite.
    fn add_file(
        &mut self,
        path: &Path,
        root: &Node,
        outer_use: Option<&CompositeUse<'_>>,
    ) -> Option<BTreeMap<String, Vec<Link>>> {
        let root = self.with_parameters(root, outer_use)?;
        let mut file = Table::open("the graph", &root, self.report)?;
        file.node("parameter");
        let name = file.get("name", values::name);
        let completeness = file.get("completeness", values::number(0.0..=1.0));
        let parts = Parts::read(&mut file, outer_use.is_some());
        for (key, count) in [("source", parts.sources.len()), ("sink", parts.sinks.len())] {
            if count == 0 {
                file.complain(key, format!("it has no {key}; add a [{key}.NAME] table"));
            }
        }
        if outer_use.is_none() {
            let name = if file.has("name") { name } else { name_of_file(path, &file) };
            self.flat.describe(name.unwrap_or_default(), completeness);
        }
        file.finish();

        self.chain.push(path.to_owned());
        let mut outputs = match outer_use {
            Some(outer_use) => self.connect_sources(&parts.sources, outer_use),
            None => {
                BTreeMap::from_iter(parts.sources.iter().map(|Part { value, node, .. }| {
                    let link = self.flat.add_source(value.clone(), &node.place);
                    (value.name.clone(), Outputs::One(vec![link]))
                }))
            }
        };
        for index in check_edges(&parts, self.report) {
            let part = &parts.operators[index];
            if let Some(added) = self.add_operator(part, path, outer_use, &mut outputs) {
                outputs.insert(part.value.name.clone(), added);
            }
        }
        self.chain.pop();

        let mut sinks = BTreeMap::new();
        for Part { value, links, node } in &parts.sinks {
            let links = self.follow_all(links, &mut outputs);
            if outer_use.is_some() {
                sinks.insert(value.name.clone(), links);
            } else {
                self.flat.add_sink(value.clone(), links, &node.place_of("topic"));
            }
        }
        self.check_sinks_are_read(&parts, &outputs);
        Some(sinks)
    }

    /// A copy of a file's tree, with the outer operator's values and the defaults in place of its parameters.
    fn with_parameters(&self, root: &Node, outer_use: Option<&CompositeUse<'_>>) -> Option<Node> {
        let declared = read_parameters(&mut Table::open("the graph", root, self.report)?, false);
        let none = Values::new();
        let values = match complete(
            &declared,
            outer_use.map_or(&none, |outer_use| &outer_use.operator.parameters),
        ) {
            Ok(values) => values,
            Err(problems) => {
                for (name, problem) in problems {
                    match outer_use {
                        Some(outer_use) => self.report_parameter(
                            outer_use.operator,
                            outer_use.node,
                            &name,
                            &problem,
                        ),
                        None => self.report.add(
                            &root.child("parameter").unwrap_or(root).place_of(&name),
                            format!(
                                "the parameter {name:?} has no value; give it a valid default, or \
                                 use this graph as a composite"
                            ),
                        ),
                    }
                }
                return None;
            }
        };
        let (mut root, mut room) = (root.clone(), limits::FILE_BYTES);
        if !declared.is_empty() {
            root.fill(&declared.into_keys().collect(), &values, &mut room, self.report);
        }
        Some(root)
    }

    fn report_parameter(&self, operator: &Operator, node: &Node, name: &str, problem: &str) {
        let place = node.child("parameters").map_or(node.place.clone(), |it| it.place_of(name));
        self.report.add(&place, format!("the operator {:?}: {problem}", operator.name));
    }

    /// Gives each source of a composite the outer operator's edges that are meant for it.
    fn connect_sources(
        &mut self,
        sources: &[Part<'_, Source>],
        outer_use: &CompositeUse<'_>,
    ) -> BTreeMap<String, Outputs> {
        let subject = format!("the operator {:?}", outer_use.operator.name);
        let names = Vec::from_iter(sources.iter().map(|source| source.value.name.as_str()));
        let mut inputs = BTreeMap::<&str, Vec<Link>>::new();
        let mut is_whole = !outer_use.inputs.is_empty();
        for (written, links) in &outer_use.inputs {
            let sole = names.first().copied().filter(|_| names.len() == 1);
            let to = written.to.as_deref().or(sole).unwrap_or(origin(written));
            if names.contains(&to) {
                let fed = inputs.entry(to).or_default();
                fed.extend(links.iter().cloned());
                fed.truncate(limits::EDGES + 1);
                continue;
            }
            is_whole = false;
            let problem = match written.to {
                Some(_) => unknown("source of the composite", to, names.iter().copied()),
                None => format!(
                    "the composite has the sources {}; say which one {to:?} feeds, as in \
                     {{ from = {to:?}, to = \"…\" }}",
                    names.join(", ")
                ),
            };
            self.report.add(&written.place, format!("{subject}: {problem}"));
        }
        let mut outputs = BTreeMap::new();
        for Part { value: Source { name, filter, .. }, node, .. } in sources {
            let Some(mut links) = inputs.remove(name.as_str()) else {
                if is_whole {
                    let advice = format!("add {{ from = \"…\", to = {name:?} }} to `in`");
                    let problem = format!("{subject}: nothing feeds its source {name:?}; {advice}");
                    self.report.add(&outer_use.node.place_of("in"), problem);
                }
                continue;
            };
            if filter.is_some() {
                let name = format!("{}.from:{name}", outer_use.operator.name);
                let mut operator = Operator::new(name, None, Vec::new());
                operator.options.filter.clone_from(filter);
                operator.replicas = outer_use.operator.replicas;
                links = Vec::from_iter(self.flat.add_operator(operator, links, &node.place));
            }
            outputs.insert(name.clone(), Outputs::One(links));
        }
        outputs
    }

    fn add_operator(
        &mut self,
        part: &Part<'_, Operator>,
        path: &Path,
        outer_use: Option<&CompositeUse<'_>>,
        outputs: &mut BTreeMap<String, Outputs>,
    ) -> Option<Outputs> {
        let Part { value, links, node } = part;
        let mut operator = value.clone();
        if let Some(CompositeUse { operator: outer, .. }) = outer_use {
            operator.name = format!("{}.{}", outer.name, operator.name);
            if !node.has("replicas") {
                operator.replicas = outer.replicas;
            }
            for (label, value) in &outer.labels {
                operator.labels.entry(label.clone()).or_insert_with(|| value.clone());
            }
        }
        let place = node.place_of("use");
        match self.library.find(value.uses.as_ref()?, path, &place) {
            Found::Nothing => return None,
            Found::Unchecked => {}
            Found::Program(definition) => {
                for (name, problem) in
                    definition.values(&operator.parameters).err().unwrap_or_default()
                {
                    self.report_parameter(&operator, node, &name, &problem);
                }
                if let Err(problem) = definition.protocol_for(&operator.options) {
                    let keys = ["protocol", "checkpoint-every", "time", "lateness"];
                    let key = keys.into_iter().find(|key| node.has(key)).unwrap_or("use");
                    let problem = format!("the operator {:?}: {problem}", operator.name);
                    self.report.add(&node.place_of(key), problem);
                }
            }
            Found::Composite(path, root) => {
                self.check_composite(&operator.name, node, &path)?;
                let inputs = links.iter().map(|link| (link, self.follow(link, outputs))).collect();
                let outer_use = CompositeUse { operator: &operator, node, inputs };
                let sinks = self.add_file(&path, &root, Some(&outer_use))?;
                return Some(Outputs::Sinks(sinks, BTreeSet::new()));
            }
        }
        let links = self.follow_all(links, outputs);
        Some(Outputs::One(vec![self.flat.add_operator(operator, links, &node.place)?]))
    }

    /// Checks the use of the composite at `path`. `None` if it must not be flattened.
    fn check_composite(&mut self, name: &str, node: &Node, path: &Path) -> Option<()> {
        if let Content::Table(entries) = &node.content {
            for (key, value) in
                entries.iter().filter(|(key, _)| !COMPOSITE_KEYS.contains(&key.as_str()))
            {
                let advice = format!(
                    "set it on the operators in {}, or pass it as a parameter",
                    path.display()
                );
                let problem =
                    format!("the operator {name:?} is a composite, which takes no {key}; {advice}");
                self.report.add(&value.place, problem);
            }
        }
        self.composites += 1;
        let chain = || {
            let files = self.chain.iter().map(PathBuf::as_path).chain([path]);
            Vec::from_iter(files.map(|file| file.display().to_string())).join(" -> ")
        };
        let problem = if self.chain.iter().any(|file| file == path) {
            let advice = match self.library.has_operators_folder() {
                true => "remove one of these uses",
                false => {
                    "remove one of these uses or, if an operator is meant, give --operators DIR"
                }
            };
            format!("a composite cannot recurse: {}; {advice}", chain())
        } else if self.chain.len() > limits::NESTING {
            format!("composites may nest at most {} deep: {}", limits::NESTING, chain())
        } else if self.composites > limits::OPERATORS {
            format!("a graph may use composites at most {} times; split it", limits::OPERATORS)
        } else {
            return Some(());
        };
        self.report.add(&node.place_of("use"), problem);
        None
    }

    /// The edges of the flat graph for the inputs of a sink, or of an operator that is no composite.
    fn follow_all(&self, links: &[Link], outputs: &mut BTreeMap<String, Outputs>) -> Vec<Link> {
        for link in links.iter().filter(|link| link.to.is_some()) {
            self.report.add(
                &link.place,
                "`to` names a source of a composite, and this is none; remove it",
            );
        }
        // One edge past the limit is enough to report it, and composites could multiply them without end.
        let followed = Vec::from_iter(links.iter().flat_map(|link| self.follow(link, outputs)));
        followed.into_iter().take(limits::EDGES + 1).collect()
    }

    /// The edges of the flat graph that a written edge stands for. There are none after a mistake.
    fn follow(&self, link: &Link, outputs: &mut BTreeMap<String, Outputs>) -> Vec<Link> {
        let (from, sink) = (origin(link), link.edge.from.split_once('.').map(|(_, sink)| sink));
        let found = match (outputs.get_mut(from), sink) {
            (None, _) => return Vec::new(),
            (Some(Outputs::One(links)), None) => Ok(&*links),
            (Some(Outputs::One(_)), Some(_)) => Err(format!(
                "unknown input {:?}; {from:?} is no composite, so name it alone",
                link.edge.from
            )),
            (Some(Outputs::Sinks(sinks, read)), _) => {
                let sole = sinks.keys().next().filter(|_| sinks.len() == 1).map(String::as_str);
                let names = sinks.keys().map(String::as_str);
                let chosen = sink.or(sole).and_then(|sink| sinks.get_key_value(sink));
                read.extend(chosen.map(|(name, _)| name.clone()));
                chosen.map(|(_, links)| links).ok_or_else(|| match sink {
                    Some(sink) => unknown(&format!("sink of the composite {from:?}:"), sink, names),
                    None => format!(
                        "the composite {from:?} has the sinks {}; name one, as \"{from}.SINK\"",
                        Vec::from_iter(names).join(", ")
                    ),
                })
            }
        };
        match found {
            Ok(links) => links.iter().map(|earlier| self.joined(earlier, link)).collect(),
            Err(problem) => {
                self.report.add(&link.place, problem);
                Vec::new()
            }
        }
    }

    /// One edge with the policies of both its halves, which meet at the border of a composite.
    fn joined(&self, earlier: &Link, later: &Link) -> Link {
        let (mut edge, ours) = (earlier.edge.clone(), &later.edge);
        let has_delivery = |delivery| delivery != Delivery::default();
        let deliveries_differ = has_delivery(edge.delivery)
            && has_delivery(ours.delivery)
            && edge.delivery != ours.delivery;
        if deliveries_differ || (edge.deadline.is_some() && ours.deadline.is_some()) {
            let Place { file, line } = &earlier.place;
            let problem = format!(
                "this edge continues the one at {file}:{line}, and both set a delivery or a deadline; \
                 keep one of them"
            );
            self.report.add(&later.place, problem);
        }
        if has_delivery(ours.delivery) {
            edge.delivery = ours.delivery;
        }
        if ours.deadline.is_some() {
            (edge.deadline, edge.fallback) = (ours.deadline, ours.fallback.clone());
        }
        Link { edge, to: None, place: later.place.clone() }
    }

    fn check_sinks_are_read(&self, parts: &Parts<'_>, outputs: &BTreeMap<String, Outputs>) {
        // After another mistake, an edge that reads the sink may not have been followed.
        if !self.report.is_empty() {
            return;
        }
        for Part { value: Operator { name, .. }, node, .. } in &parts.operators {
            if let Some(Outputs::Sinks(sinks, read)) = outputs.get(name) {
                for sink in sinks.keys().filter(|sink| !read.contains(*sink)) {
                    let advice =
                        format!("name \"{name}.{sink}\" in the `in` of a sink or an operator");
                    let problem = format!("the sink {sink:?} of {name:?} feeds nothing; {advice}");
                    self.report.add(&node.place, problem);
                }
            }
        }
    }
}

/// The name of a graph whose file gives none.
fn name_of_file(path: &Path, file: &Table<'_>) -> Option<String> {
    let name = path.file_stem().unwrap_or_default().to_string_lossy();
    if values::check_name(&name).is_err() {
        file.complain("name", "it has no name, and its file's will not do; write name = \"NAME\"");
        return None;
    }
    Some(name.into_owned())
}
