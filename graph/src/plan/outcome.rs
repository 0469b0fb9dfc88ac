//! What the planner answers: a plan, or what is short.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::request::Placement;

/// Where a graph's replicas run, and which of them are active in each input configuration.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ReplicaPlan {
    /// The expected inputs that operators process under the pessimistic failure, over those with none.
    pub completeness: f64,
    /// The expected processor time, in cores.
    pub cost: f64,
    /// The cost if all replicas were always on.
    pub static_cost: f64,
    /// No plan with this placement, and with the completeness that was aimed at, costs less.
    pub lower_bound: f64,
    /// The share of the cost that the best such plan might save. It is 0 if this plan is the best.
    pub gap: f64,
    /// The hosts of the replicas.
    pub placement: Placement,
    /// Every combination of the sources' rates. The first has the lowest, and the last the highest.
    pub configurations: Vec<Configuration>,
    /// What the planner had to assume, as sentences for the user.
    pub assumptions: Vec<String>,
}

/// One rate for each source, and what runs at those rates.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Configuration {
    /// Samples per second, by source.
    pub rates: BTreeMap<String, f64>,
    /// The share of the time for which the sources have these rates.
    pub probability: f64,
    /// The active replicas of each operator, as indexes into its placement. There is at least one.
    pub active: BTreeMap<String, Vec<usize>>,
    /// The cores that this graph uses on each host.
    pub host_load: BTreeMap<String, f64>,
}

impl ReplicaPlan {
    /// The most cores that the graph uses on a host in any configuration.
    pub fn peak_load(&self, host: &str) -> f64 {
        let loads = self.configurations.iter().filter_map(|at| at.host_load.get(host));
        loads.copied().fold(0.0, f64::max)
    }

    /// Which replica of an operator a host has, if any.
    pub fn replica_on(&self, operator: &str, host: &str) -> Option<usize> {
        let replicas = self.placement.get(operator)?;
        replicas.iter().position(|partitions| partitions.iter().any(|name| name == host))
    }

    /// Whether a host has a replica of an operator that is active in a configuration.
    pub fn is_active(&self, configuration: usize, operator: &str, host: &str) -> bool {
        let active = self.configurations.get(configuration).and_then(|at| at.active.get(operator));
        active.zip(self.replica_on(operator, host)).is_some_and(|(all, own)| all.contains(&own))
    }
}

/// Why the hosts cannot carry a graph. It displays as its shortages.
#[derive(Clone, Debug, PartialEq)]
pub struct NoPlan {
    /// What is short. There is at least one.
    pub shortages: Vec<Shortage>,
    /// The most completeness that was found. `None` if hosts are overloaded whatever is switched off.
    pub best_completeness: Option<f64>,
    /// Whether it is proven that the placement allows no more than `best_completeness`.
    pub is_proven: bool,
    /// What to run all the same if the graph is running already. It may have fewer replicas, less
    /// completeness or overloaded hosts, and it leaves out the operators that no host can run.
    pub best_effort: ReplicaPlan,
}

/// A host that would be overloaded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Overload {
    /// The host's name.
    pub host: String,
    /// The cores that the graph would need there.
    pub needed: f64,
    /// The cores that other graphs leave there.
    pub free: f64,
}

/// One thing that a graph needs and does not get.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "short_of", rename_all = "snake_case")]
pub enum Shortage {
    /// Fewer hosts can run an operator than it has replicas.
    Hosts {
        /// The operator's name.
        operator: String,
        /// The definition that the operator uses.
        uses: Option<String>,
        /// The labels that the operator asks for.
        labels: BTreeMap<String, String>,
        /// The operator's replicas.
        needed: usize,
        /// All hosts.
        hosts: usize,
        /// The hosts that have the labels.
        labelled: usize,
        /// Those of them that have the definition too.
        able: usize,
    },
    /// Hosts are overloaded at the highest rates.
    Processors {
        /// Whether all replicas count, as the graph names no completeness, or one of each operator.
        all_replicas: bool,
        /// The cores that the graph needs.
        needed: f64,
        /// The cores that are free on all hosts.
        free: f64,
        /// The overloaded hosts in the best attempt.
        overloads: Vec<Overload>,
    },
    /// The graph fits, but not with its completeness.
    Completeness {
        /// The graph's completeness.
        wanted: f64,
        /// The most that was found.
        best: f64,
        /// What has been taken off `best` for the time that switching takes.
        lost_to_switching: f64,
        /// No plan with the placement has more. It equals `best` if that is proven to be the most.
        at_most: f64,
        /// The completeness with all replicas always on, which more processors would allow.
        with_all_on: f64,
        /// The operators that have one replica, and so stop when their host dies.
        unreplicated: Vec<String>,
    },
    /// The sources' rates have too many combinations.
    Configurations {
        /// The most that are planned.
        limit: usize,
    },
}

impl fmt::Display for NoPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&first_few(self.shortages.iter(), ". Also, "))
    }
}

impl std::error::Error for NoPlan {}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hosts { operator, uses, labels, needed, hosts, labelled, able } => {
                match needed {
                    1 => write!(f, "the operator {operator:?} needs a host")?,
                    _ => write!(
                        f,
                        "the operator {operator:?} needs {needed} hosts for its replicas"
                    )?,
                }
                if hosts < needed {
                    let fewer = if *hosts > 0 { ", or lower `replicas`" } else { "" };
                    let verb = if *hosts == 1 { "is" } else { "are" };
                    write!(f, ", but there {verb} {hosts}; add hosts (`tidings agent`){fewer}")
                } else if labelled < needed {
                    let labels = labels.iter().map(|(key, value)| format!("{key}={value}"));
                    write!(
                        f,
                        " with the labels {}, which {labelled} of {hosts} have; start agents with --label",
                        first_few(labels, ", ")
                    )
                } else {
                    write!(
                        f,
                        ", but {able} of {labelled} can run {:?} with its parameters; define it in the \
                         agents' --operators folders",
                        uses.as_deref().unwrap_or(operator)
                    )
                }
            }
            Self::Processors { all_replicas, needed, free, overloads } => {
                let (counted, advice) = match all_replicas {
                    true => {
                        ("all replicas on", ", or set `completeness` to let replicas switch off")
                    }
                    false => ("one replica of each operator", ""),
                };
                write!(
                    f,
                    "processors are short: at the highest rates, with {counted}, the graph needs {} cores",
                    rounded(*needed)
                )?;
                if needed > free {
                    return write!(
                        f,
                        " and {} are free; add hosts or cpus{advice}",
                        rounded(*free)
                    );
                }
                let overloads = overloads.iter().map(|Overload { host, needed, free }| {
                    format!("{host} would need {} and has {}", rounded(*needed), rounded(*free))
                });
                write!(
                    f,
                    ", and {} are free but not where they are needed ({}); add cpus, or split operators \
                     into partitions{advice}",
                    rounded(*free),
                    first_few(overloads, ", ")
                )
            }
            Self::Completeness {
                wanted,
                best,
                lost_to_switching,
                at_most,
                with_all_on,
                unreplicated,
            } => {
                // Rounding down gives a figure that the user can put in the file.
                let shown = (best * 1e4 + 1e-6).floor() / 1e4;
                if *lost_to_switching > 0.0 {
                    write!(f, "no plan with completeness {wanted} was found: the best is {shown}")?;
                    write!(
                        f,
                        ", since agents allow {lost_to_switching:.4} for the time that switching takes"
                    )?;
                } else if at_most <= best {
                    write!(f, "completeness {wanted} cannot be had: the best is {shown}")?;
                    write!(f, ", which is proven for this placement")?;
                } else {
                    write!(f, "no plan with completeness {wanted} was found: the best is {shown}")?;
                    let at_most = (at_most * 1e4).ceil() / 1e4;
                    write!(
                        f,
                        ", which is not proven, but this placement allows at most {at_most}"
                    )?;
                }
                if with_all_on < wanted && !unreplicated.is_empty() {
                    write!(
                        f,
                        "; an operator with one replica stops when its host dies, so lower \
                         `completeness` or give 2 replicas to {}",
                        first_few(unreplicated.iter(), ", ")
                    )
                } else {
                    write!(f, "; lower `completeness`, or add hosts or cpus")
                }
            }
            Self::Configurations { limit } => write!(
                f,
                "the sources' rates have more than {limit} combinations; give sources fewer `rates`"
            ),
        }
    }
}

fn rounded(cores: f64) -> f64 {
    (cores * 1e3).round() / 1e3 + 0.0
}

/// Joins the first few items, and counts the rest.
pub(super) fn first_few(items: impl Iterator<Item = impl fmt::Display>, separator: &str) -> String {
    const MOST_SHOWN: usize = 5;
    let items = Vec::from_iter(items.map(|item| item.to_string()));
    if items.len() <= MOST_SHOWN {
        return items.join(separator);
    }
    format!("{} (and {} more)", items[..MOST_SHOWN].join(separator), items.len() - MOST_SHOWN)
}
