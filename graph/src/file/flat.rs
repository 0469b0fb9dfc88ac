//! The flat graph as it is built, and the checks that need the whole of it.

use std::collections::{BTreeMap, BTreeSet};

use tidings_filter::Filter;
use tidings_protocol::Limits;
use tidings_protocol::topic::Pattern;

use super::mistake::{Place, Report};
use super::order::topological_order;
use super::parts::Link;
use super::values::pattern_of_template;
use crate::limits;
use crate::model::{Edge, Graph, Operator, Sink, Source};
use crate::options::Delivery;
use crate::wiring::{Wiring, testable_pattern};

/// Topics on which an operator publishes.
struct Publication {
    operator: String,
    pattern: String,
    /// What publishes, such as `the sink "out"`.
    subject: String,
    place: Place,
}

pub(super) struct Flat<'a> {
    graph: Graph,
    /// Where each operator is written, in the order of the graph's operators.
    places: Vec<Place>,
    publications: Vec<Publication>,
    report: &'a Report,
}

impl<'a> Flat<'a> {
    pub fn new(report: &'a Report) -> Self {
        Self { graph: Graph::default(), places: Vec::new(), publications: Vec::new(), report }
    }

    pub fn describe(&mut self, name: String, completeness: Option<f64>) {
        (self.graph.name, self.graph.completeness) = (name, completeness);
    }

    /// Adds a source, and returns an edge from it.
    pub fn add_source(&mut self, source: Source, place: &Place) -> Link {
        let link = Link { edge: Edge::new(&source.name), to: None, place: place.clone() };
        self.graph.sources.push(source);
        link
    }

    /// Adds an operator after all that feed it, and returns an edge from it.
    pub fn add_operator(
        &mut self,
        mut operator: Operator,
        links: Vec<Link>,
        place: &Place,
    ) -> Option<Link> {
        if self.graph.operators.len() == limits::OPERATORS {
            let limit = limits::OPERATORS;
            let problem = format!(
                "a graph may have at most {limit} operators, with those of its composites; split it"
            );
            self.report.add(&self.places[limit - 1], problem);
            return None;
        }
        let (name, stage) = (operator.name.clone(), self.graph.stage_name(&operator.name));
        let subject = format!("the operator {name:?}");
        if stage.len() > limits::STAGE_NAME_BYTES {
            let limit = limits::STAGE_NAME_BYTES;
            self.report
                .add(place, format!("the name {stage:?} is over {limit} bytes; shorten its parts"));
        }
        self.check_inputs(&subject, &links, place);
        let mut publish = |operator: &str, pattern: String, subject: String, place: &Place| {
            let (operator, place) = (operator.to_owned(), place.clone());
            self.publications.push(Publication { operator, pattern, subject, place });
        };
        publish(&name, format!("$dead/{stage}"), subject.clone(), place);
        publish(&name, format!("$late/{stage}"), subject.clone(), place);
        for Link { edge, place, .. } in &links {
            if self.graph.source(&edge.from).is_none() {
                let topic = self.graph.edge_topic(&edge.from, &name);
                publish(&edge.from, topic, format!("the edge to {name:?}"), place);
            }
            if let Some(topic) = &edge.fallback {
                publish(&name, topic.clone(), format!("a fallback of {subject}"), place);
            }
        }
        operator.inputs = links.into_iter().map(|link| link.edge).collect();
        self.graph.operators.push(operator);
        self.places.push(place.clone());
        Some(Link { edge: Edge::new(name), to: None, place: place.clone() })
    }

    /// Adds a sink, whose topic is written at `place`. Only an operator can publish there, and only an
    /// operator can judge an input, so edges that need one go through a pass-through.
    pub fn add_sink(&mut self, mut sink: Sink, links: Vec<Link>, place: &Place) {
        let subject = format!("the sink {:?}", sink.name);
        self.check_inputs(&subject, &links, place);
        let (mut direct, passed): (Vec<_>, Vec<_>) =
            links.into_iter().partition(|Link { edge, .. }| {
                self.graph.source(&edge.from).is_none()
                    && edge.deadline.is_none()
                    && edge.delivery != Delivery::AtMostOnce
            });
        if !passed.is_empty() {
            // The sink's samples have the strongest reliability that one of these edges asks for.
            let deliveries = passed.iter().map(|link| link.edge.delivery);
            let delivery = deliveries.max_by_key(|delivery| delivery.reliability());
            let delivery = delivery.filter(|&it| it != Delivery::AtMostOnce).unwrap_or_default();
            let operator = Operator::new(format!("to:{}", sink.name), None, Vec::new());
            if let Some(mut link) = self.add_operator(operator, passed, place) {
                link.edge.delivery = delivery;
                direct.push(link);
            }
        }
        for Link { edge, place: edge_place, .. } in direct {
            if sink.retain && edge.delivery == Delivery::BestEffort {
                let problem = "a retained sample is stored, so it cannot be best-effort; remove retain or delivery";
                self.report.add(&edge_place, format!("{subject}: {problem}"));
            }
            self.publications.push(Publication {
                operator: edge.from.clone(),
                pattern: pattern_of_template(&sink.topic).unwrap_or_default(),
                subject: subject.clone(),
                place: place.clone(),
            });
            sink.inputs.push(edge);
        }
        self.graph.sinks.push(sink);
    }

    fn check_inputs(&self, subject: &str, links: &[Link], place: &Place) {
        if links.len() > limits::EDGES {
            self.report.add(place, format!("{subject} may have at most {} inputs", limits::EDGES));
        }
        let mut origins = BTreeSet::new();
        for Link { edge, place, .. } in links.iter().filter(|link| !origins.insert(&link.edge.from))
        {
            self.report
                .add(place, format!("{subject} reads {:?} twice; remove one edge", edge.from));
        }
    }

    /// Checks the whole graph, and passes the sinks' priorities back.
    pub fn finish(mut self) -> Graph {
        self.check_topics_close_no_cycle();
        if self.report.is_empty() {
            self.graph.pass_priorities_back();
            for (operator, place) in self.graph.operators.iter().zip(&self.places) {
                if let Err(problem) = check_wiring(&self.graph, operator) {
                    self.report.add(place, format!("the operator {:?}: {problem}", operator.name));
                }
            }
        }
        self.graph
    }

    /// Reports a sink, or any other publication, whose samples would come back to it through a source.
    fn check_topics_close_no_cycle(&self) {
        let Graph { sources, operators, .. } = &self.graph;
        let names = sources.iter().map(|source| source.name.as_str());
        let names = Vec::from_iter(names.chain(operators.iter().map(|it| it.name.as_str())));
        let indexes = BTreeMap::from_iter(names.iter().copied().zip(0..));
        let published = Vec::from_iter(self.publications.iter().filter_map(|publication| {
            Some((
                *indexes.get(publication.operator.as_str())?,
                parse(&publication.pattern)?,
                publication,
            ))
        }));
        // For each source, the first publication of each operator that reaches it.
        let arrivals = Vec::from_iter(sources.iter().map(|source| {
            let patterns = Vec::from_iter(source.topics.iter().filter_map(|text| parse(text)));
            BTreeMap::from_iter(published.iter().rev().filter_map(|(from, topics, publication)| {
                let pattern = patterns.iter().find(|pattern| pattern.overlaps(topics))?;
                Some((*from, (*publication, pattern.clone())))
            }))
        }));
        let of_sources = arrivals.iter().map(|arrivals| arrivals.keys().copied().collect());
        let of_operators = operators.iter().map(|operator| {
            operator
                .inputs
                .iter()
                .filter_map(|edge| indexes.get(edge.from.as_str()).copied())
                .collect()
        });
        let Err(cycle) = topological_order(&Vec::from_iter(of_sources.chain(of_operators))) else {
            return;
        };
        // The edges alone are acyclic, and a cycle begins at its lowest index, so it begins at a source.
        let (source, last) = (cycle[0], cycle[cycle.len() - 1]);
        let Some((publication, pattern)) = arrivals.get(source).and_then(|it| it.get(&last)) else {
            return assert!(!self.report.is_empty(), "only a name that is used twice does this");
        };
        let path = Vec::from_iter(cycle.iter().chain([&source]).map(|&index| names[index]));
        let problem = format!(
            "{} feeds its own source {:?}, since {:?} matches its topic, so samples would go round a \
             cycle: {}; change the topic or the pattern",
            publication.subject,
            names[source],
            pattern.as_str(),
            path.join(" -> ")
        );
        self.report.add(&publication.place, problem);
    }
}

fn parse(pattern: &str) -> Option<Pattern> {
    Pattern::parse(pattern, &Limits::CEILING).ok()
}

/// Checks that one subscription can serve all of an operator's inputs.
fn check_wiring(graph: &Graph, operator: &Operator) -> Result<(), String> {
    let Wiring { inlets, outlets, filter, gets_progress } = Wiring::of(graph, operator);
    let needs_order = operator.options.is_stateful()
        || gets_progress
        || outlets.iter().any(|it| it.needs_progress);
    if let Some(edge) = operator.inputs.iter().find(|edge| edge.delivery == Delivery::BestEffort)
        && needs_order
    {
        return Err(format!(
            "it has state, or feeds an operator with a key or a window in time, so its inputs must be \
             stored; the edge from {:?} cannot be best-effort, but can be at-most-once",
            edge.from
        ));
    }
    if outlets.len() > limits::EDGES {
        return Err(format!("it may feed at most {} operators and sinks", limits::EDGES));
    }
    if let Some(Err(problem)) = filter.map(|filter| Filter::parse(&filter, &Limits::CEILING)) {
        return Err(format!(
            "its filter and those of its sources are too much together: {problem}"
        ));
    }
    let sources = Vec::from_iter(inlets.iter().filter_map(|inlet| graph.source(&inlet.edge.from)));
    for source in &sources {
        for written in source.topics.iter().filter(|topic| testable_pattern(topic) != **topic) {
            let tested = parse(&testable_pattern(written));
            let is_confused = |other: &&&Source| {
                let mut patterns = other.topics.iter().filter_map(|topic| parse(topic));
                other.filter != source.filter
                    && patterns.any(|it| tested.as_ref().is_some_and(|tested| tested.overlaps(&it)))
            };
            if let Some(other) = sources.iter().find(is_confused) {
                return Err(format!(
                    "its sources {:?} and {:?} have different filters, and one subscription cannot \
                     tell {written:?} from the other's topics; end that pattern without '#'",
                    source.name, other.name
                ));
            }
        }
    }
    Ok(())
}
