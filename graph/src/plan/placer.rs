//! Places replicas and their partitions on hosts.
//!
//! No host has partitions of two replicas of an operator. If an operator has several replicas, each
//! stays within one zone, and together they use as many zones as they can.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

use super::packing::{Choice, Packing};
use super::problem::Layout;
use super::request::{Host, Placement};
use crate::model::{Graph, Operator};

/// The most pairs of a partition and a host among which moves are sought.
const MAX_MOVES: usize = 100_000;
const SETTLE_STEPS: usize = 4000;

/// A [`Layout`] in which partitions may have no host yet.
pub type Draft = Vec<Vec<Vec<Option<usize>>>>;

/// In which order replicas get their hosts. The first replicas of all operators always come first.
#[derive(Clone, Copy, Debug)]
pub enum Order {
    Heaviest,
    /// The further replicas go in the graph's order, which spreads those that are protected first.
    Upstream,
    /// Roughly the heaviest first, as this seed decides.
    Shuffled(u64),
}

/// Places one graph.
#[derive(Debug)]
pub struct Placer<'a> {
    graph: &'a Graph,
    hosts: &'a [Host],
    /// The cores that one replica of each operator uses at the peak.
    loads: &'a [f64],
    /// The hosts that can run each operator.
    able: Vec<Vec<usize>>,
    /// A number for each host's zone.
    zones: Vec<usize>,
}

impl<'a> Placer<'a> {
    pub fn new(graph: &'a Graph, hosts: &'a [Host], loads: &'a [f64]) -> Self {
        let able = |operator| (0..hosts.len()).filter(|&at| hosts[at].can_run(operator)).collect();
        let numbers = BTreeMap::from_iter(hosts.iter().map(|host| &host.zone).zip(0..));
        let zones = hosts.iter().map(|host| numbers[&host.zone]).collect();
        Self { graph, hosts, loads, able: graph.operators.iter().map(able).collect(), zones }
    }

    /// What is left of a running placement. Replicas that have lost all their hosts are left out.
    pub fn survivors(&self, running: &Placement) -> Draft {
        let indexes = BTreeMap::from_iter(self.hosts.iter().map(|host| &host.name).zip(0..));
        let of_operator = |operator: &Operator| {
            let replicas = running.get(&operator.name).into_iter().flatten();
            let replicas = replicas
                .map(|names| Vec::from_iter(names.iter().map(|name| indexes.get(name).copied())));
            replicas.filter(|hosts| hosts.iter().any(Option::is_some)).collect()
        };
        self.graph.operators.iter().map(of_operator).collect()
    }

    /// Keeps what the rules allow of `kept`, and puts each other partition on the least busy host. An
    /// operator gets fewer replicas than it asks for if there are too few hosts.
    pub fn place(&self, kept: &Draft, order: Order) -> Layout {
        let operators = 0..self.graph.operators.len();
        let mut spreads = Vec::from_iter(operators.map(|operator| self.keep(operator, kept)));
        let mut usage = vec![Usage::default(); self.hosts.len()];
        let mut waiting = Vec::new();
        for (operator, spread) in spreads.iter().enumerate() {
            for (replica, partitions) in spread.hosts.iter().enumerate() {
                for &host in partitions.iter().flatten() {
                    usage[host].add(replica, self.partition_load(operator));
                }
                waiting.push((
                    replica.min(1),
                    self.rank(operator, replica, order),
                    operator,
                    replica,
                ));
            }
        }
        waiting.sort_by(|a, b| a.0.cmp(&b.0).then(b.1.total_cmp(&a.1)));
        for (_, _, operator, replica) in waiting {
            let spread = &mut spreads[operator];
            for partition in 0..spread.hosts[replica].len() {
                if spread.hosts[replica][partition].is_none() {
                    let host = self.best_host(operator, replica, spread, &usage);
                    spread.put(replica, partition, host, self.zones[host]);
                    usage[host].add(replica, self.partition_load(operator));
                }
            }
        }
        let placed = |partitions: Vec<Option<usize>>| partitions.into_iter().flatten().collect();
        spreads.into_iter().map(|spread| spread.hosts.into_iter().map(placed).collect()).collect()
    }

    /// Moves a few partitions off overloaded hosts. It counts all replicas if the graph has no
    /// completeness, and otherwise each operator's first.
    pub fn relieve(&self, layout: &Layout, work: &mut u64) -> Option<Layout> {
        let counted = if self.graph.completeness.is_some() { 1 } else { usize::MAX };
        let (mut items, mut options, mut loads, mut choices) = (vec![], vec![], vec![], vec![]);
        let mut moves = 0;
        for (operator, replicas) in layout.iter().enumerate() {
            for (replica, partitions) in replicas.iter().enumerate().take(counted) {
                // A first replica may take the host of a further one, which then gets another.
                let has_siblings = counted > 1 && replicas.len() > 1;
                let is_allowed = |host: &usize| {
                    let is_taken = || replicas.iter().any(|other| other.contains(host));
                    !has_siblings
                        || partitions.contains(host)
                        || self.zones[*host] == self.zones[partitions[0]] && !is_taken()
                };
                let hosts = Vec::from_iter(self.able[operator].iter().copied().filter(is_allowed));
                moves += hosts.len() * partitions.len();
                if moves > MAX_MOVES {
                    return None;
                }
                for (partition, host) in partitions.iter().enumerate() {
                    items.push((operator, replica, partition));
                    options.push(Vec::from_iter(hosts.iter().map(|&host| vec![(host, 1.0)])));
                    loads.push(self.partition_load(operator));
                    choices.push(Choice::One(hosts.partition_point(|other| other < host) as u32));
                }
            }
        }
        let free = Vec::from_iter(self.hosts.iter().map(Host::free_cpus));
        let mut packing = Packing::new(&options, &loads, &free, choices);
        packing.settle(SETTLE_STEPS, work);
        let drafted = |partitions: &Vec<usize>| partitions.iter().copied().map(Some).collect();
        let mut draft: Draft = layout.iter().map(|of| of.iter().map(drafted).collect()).collect();
        for (item, &(operator, replica, partition)) in items.iter().enumerate() {
            if let Choice::One(option) = packing.choices()[item] {
                draft[operator][replica][partition] = Some(options[item][option as usize][0].0);
            }
        }
        Some(self.place(&draft, Order::Heaviest))
    }

    fn partitions(&self, operator: usize) -> usize {
        self.graph.operators[operator].options.partitions.max(1) as usize
    }

    fn partition_load(&self, operator: usize) -> f64 {
        self.loads[operator] / self.partitions(operator) as f64
    }

    /// Replicas with a higher rank are placed sooner.
    fn rank(&self, operator: usize, replica: usize, order: Order) -> f64 {
        // An operator that few hosts can run must not find them full.
        let weight = self.partition_load(operator) / self.able[operator].len() as f64;
        match order {
            Order::Upstream if replica > 0 => 0.0,
            Order::Heaviest | Order::Upstream => weight,
            Order::Shuffled(seed) => {
                let seed = (seed << 32) + ((operator as u64) << 8) + replica as u64;
                weight * (0.2 + fastrand::Rng::with_seed(seed).f64())
            }
        }
    }

    fn keep(&self, operator: usize, kept: &Draft) -> Spread {
        let able = &self.able[operator];
        let replicas = able.len().min(self.graph.operators[operator].replicas.max(1) as usize);
        let mut spread = Spread {
            hosts: vec![vec![None; self.partitions(operator)]; replicas],
            owners: BTreeMap::new(),
            zones: vec![None; replicas],
            all_hosts: able.len(),
            unused_zones: able.iter().map(|&host| self.zones[host]).collect(),
        };
        let mut replica = 0;
        for partitions in kept.get(operator).into_iter().flatten() {
            for (partition, host) in partitions.iter().enumerate().take(self.partitions(operator)) {
                let Some(host) = host.filter(|host| able.binary_search(host).is_ok()) else {
                    continue;
                };
                if replica < replicas && spread.allows(replica, host, self.zones[host]) {
                    spread.put(replica, partition, host, self.zones[host]);
                }
            }
            if spread.zones.get(replica).is_some_and(Option::is_some) {
                replica += 1;
            }
        }
        spread
    }

    fn best_host(
        &self,
        operator: usize,
        replica: usize,
        spread: &Spread,
        usage: &[Usage],
    ) -> usize {
        let options = &self.graph.operators[operator].options;
        let own =
            spread.owners.iter().filter(|&(_, &owner)| owner == replica).map(|(&host, _)| host);
        let own = Vec::from_iter(own);
        // Such an operator spreads by itself once it misses its SLA.
        let stays_together = options.sla.is_some() && !options.is_stateful();
        let is_whole = stays_together && own.is_empty();
        let load = if is_whole { self.loads[operator] } else { self.partition_load(operator) };
        // First replicas are balanced among themselves, so that they fit when all others are off.
        let is_first = replica == 0 && self.graph.completeness.is_some();
        let busy = |host: usize| {
            let used = if is_first { usage[host].of_first_replicas } else { usage[host].of_all };
            (self.hosts[host].load + used + load) / self.hosts[host].cpus.max(1e-9)
        };
        if let Some(&host) = own.iter().find(|&&host| stays_together && busy(host) <= 1.0) {
            return host;
        }
        let may_spread = own.len() < (spread.all_hosts / spread.hosts.len()).max(1);
        let candidates = if may_spread { &self.able[operator] } else { &own };
        let allowed = candidates.iter().filter(|&&at| spread.allows(replica, at, self.zones[at]));
        let least_busy = allowed.min_by(|&&a, &&b| {
            // With no figures for the load, the partitions are spread by their number.
            let by_load = if load > 0.0 { busy(a).total_cmp(&busy(b)) } else { Ordering::Equal };
            by_load
                .then(usage[a].partitions.cmp(&usage[b].partitions))
                .then(busy(a).total_cmp(&busy(b)))
        });
        *least_busy.expect("a host is left for every replica")
    }
}

/// What a graph has put on a host so far.
#[derive(Clone, Copy, Debug, Default)]
struct Usage {
    of_first_replicas: f64,
    of_all: f64,
    partitions: usize,
}

impl Usage {
    fn add(&mut self, replica: usize, load: f64) {
        if replica == 0 {
            self.of_first_replicas += load;
        }
        self.of_all += load;
        self.partitions += 1;
    }
}

/// Where one operator's replicas are so far.
#[derive(Debug)]
struct Spread {
    hosts: Vec<Vec<Option<usize>>>,
    /// The replica on each host that has one.
    owners: BTreeMap<usize, usize>,
    /// The zone of each replica that has a host.
    zones: Vec<Option<usize>>,
    /// How many hosts can run the operator.
    all_hosts: usize,
    unused_zones: BTreeSet<usize>,
}

impl Spread {
    /// Whether a replica may use a host, and the other replicas can then still keep the rules.
    fn allows(&self, replica: usize, host: usize, zone: usize) -> bool {
        if let Some(&owner) = self.owners.get(&host) {
            return owner == replica;
        }
        let homeless = self.zones.iter().filter(|zone| zone.is_none()).count();
        match self.zones[replica] {
            Some(own) => {
                (own == zone || self.hosts.len() == 1)
                    && self.all_hosts - self.owners.len() > homeless
            }
            None => self.unused_zones.contains(&zone) || homeless > self.unused_zones.len(),
        }
    }

    fn put(&mut self, replica: usize, partition: usize, host: usize, zone: usize) {
        self.hosts[replica][partition] = Some(host);
        self.owners.insert(host, replica);
        self.zones[replica] = Some(zone);
        self.unused_zones.remove(&zone);
    }
}
