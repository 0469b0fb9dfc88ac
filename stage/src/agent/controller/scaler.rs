//! Decides when a stateless operator with an SLA spreads to another agent, and when it comes back.
//! It does no I/O.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use tidings_graph::documents::Documents;
use tidings_graph::{Graph, Operator, Placement};

use crate::agent::placement::is_scalable;

/// An agent is out of processors when it uses this share of them.
const FULL: f64 = 0.8;
/// Partitions come back if their first agent would then use at most this share.
const COMFORTABLE: f64 = 0.65;
/// A copy is strained when its lag is above this share of the SLA.
const STRAINED: f64 = 0.5;
/// A copy must be strained for this long, and its lag must not have fallen below this share meanwhile.
const STRAIN_TIME: Duration = Duration::from_secs(1);
const CATCHING_UP: f64 = 0.9;
/// Partitions come back after three times the SLA, within these bounds.
const CALM_TIME: (Duration, Duration) = (Duration::from_secs(5), Duration::from_secs(60));
/// After a move, the reports take this long to show its effect.
const SETTLING_TIME: Duration = Duration::from_secs(3);

/// How one agent stands, for one replica of an operator.
#[derive(Clone, Copy, Debug, Default)]
struct AgentLoad {
    cpus: f64,
    /// The processors that all its operators use.
    used: f64,
    /// The processors that this operator uses.
    own: f64,
    lag_seconds: f64,
}

impl AgentLoad {
    fn spare(&self) -> f64 {
        self.cpus - self.used
    }
}

/// The scalers of one graph, by operator and replica.
#[derive(Default)]
pub struct Scalers(BTreeMap<(String, usize), Scaler>);

impl Scalers {
    /// The graph's placement with one replica spread or gathered, if it is time for that.
    pub fn decide(
        &mut self,
        documents: &Documents,
        graph: &Graph,
        now: Instant,
    ) -> Option<Placement> {
        self.0.retain(|(name, _), _| graph.operator(name).is_some_and(is_scalable));
        let placement = &documents.deployment(&graph.name)?.replicas.placement;
        for operator in graph.operators.iter().filter(|operator| is_scalable(operator)) {
            let Some(replicas) = placement.get(&operator.name) else { continue };
            for (replica, agents) in replicas.iter().enumerate() {
                let mut loads = loads(documents, graph, operator);
                loads.retain(|name, _| agents.contains(name) || !replicas.concat().contains(name));
                let scaler = self.0.entry((operator.name.clone(), replica)).or_default();
                if let Some(moved) = scaler.decide(operator.options.sla?, agents, &loads, now) {
                    let mut placement = placement.clone();
                    placement.get_mut(&operator.name)?[replica] = moved;
                    return Some(placement);
                }
            }
        }
        None
    }
}

/// The agents that can take the operator.
fn loads(documents: &Documents, graph: &Graph, operator: &Operator) -> BTreeMap<String, AgentLoad> {
    let mut loads = BTreeMap::new();
    for (name, lease) in documents.leases().iter().filter(|(_, lease)| lease.can_take(operator)) {
        let report = documents.reports(&graph.name).find(|(agent, _)| agent == name);
        let copy = report.and_then(|(_, report)| report.operators.get(&operator.name));
        let (own, lag_seconds) = copy.map_or((0.0, 0.0), |copy| (copy.cores, copy.lag_seconds));
        let (cpus, used) = (lease.cpus, documents.cores_in_use(name));
        loads.insert(name.clone(), AgentLoad { cpus, used, own, lag_seconds });
    }
    loads
}

#[derive(Default)]
struct Scaler {
    /// Since when a copy has been strained, and its lag then.
    strain: Option<(Instant, f64)>,
    calm_since: Option<Instant>,
    moved_at: Option<Instant>,
}

impl Scaler {
    /// `agents` has the agent of each partition, and so has the result.
    fn decide(
        &mut self,
        sla: Duration,
        agents: &[String],
        loads: &BTreeMap<String, AgentLoad>,
        now: Instant,
    ) -> Option<Vec<String>> {
        let is_settling = self.moved_at.is_some_and(|at| now - at < SETTLING_TIME);
        if is_settling || agents.iter().any(|agent| !loads.contains_key(agent)) {
            return None;
        }
        let slowest =
            agents.iter().max_by(|a, b| loads[*a].lag_seconds.total_cmp(&loads[*b].lag_seconds))?;
        let load = loads[slowest];
        let moved = if load.lag_seconds > STRAINED * sla.as_secs_f64() {
            self.calm_since = None;
            self.has_lasting_strain(load, now).then(|| spread(agents, slowest, loads))?
        } else {
            self.strain = None;
            let gathered = gather(agents, loads);
            self.calm_since = gathered.as_ref().map(|_| self.calm_since.unwrap_or(now));
            let calm_time = sla.saturating_mul(3).clamp(CALM_TIME.0, CALM_TIME.1);
            gathered.filter(|_| self.calm_since.is_some_and(|since| now - since >= calm_time))
        }?;
        *self = Self { moved_at: Some(now), ..Self::default() };
        Some(moved)
    }

    /// Whether the agent has been out of processors for a while, and is not catching up.
    fn has_lasting_strain(&mut self, load: AgentLoad, now: Instant) -> bool {
        if load.used < FULL * load.cpus {
            self.strain = None;
            return false;
        }
        let (since, lag_then) = *self.strain.get_or_insert((now, load.lag_seconds));
        if now - since < STRAIN_TIME {
            return false;
        }
        self.strain = Some((now, load.lag_seconds));
        load.lag_seconds >= CATCHING_UP * lag_then
    }
}

/// Moves up to half of a strained agent's partitions to the agent that has most to spare. A last
/// partition moves only if it would get clearly more there.
fn spread(
    agents: &[String],
    from: &str,
    loads: &BTreeMap<String, AgentLoad>,
) -> Option<Vec<String>> {
    let others = loads.iter().filter(|(name, _)| *name != from);
    let (to, target) = others.max_by(|(_, a), (_, b)| a.spare().total_cmp(&b.spare()))?;
    let held = agents.iter().filter(|agent| *agent == from).count();
    let each = (loads[from].own / held as f64).max((1.0 - FULL) * target.cpus / held as f64);
    let count = match held {
        1 => usize::from(FULL * target.spare() > each),
        _ => ((target.spare() / each) as usize).min(held / 2),
    };
    let mut moved = agents.to_vec();
    for agent in moved.iter_mut().rev().filter(|agent| *agent == from).take(count) {
        agent.clone_from(to);
    }
    (count > 0).then_some(moved)
}

/// Moves the partitions of the least busy further agent to that of partition 0, if they fit there.
fn gather(agents: &[String], loads: &BTreeMap<String, AgentLoad>) -> Option<Vec<String>> {
    let home = agents.first()?;
    let guests = agents.iter().filter(|agent| *agent != home);
    let guest = guests.min_by(|a, b| loads[*a].own.total_cmp(&loads[*b].own))?;
    let fits = loads[home].used + loads[guest].own <= COMFORTABLE * loads[home].cpus;
    fits.then(|| agents.iter().map(|it| if it == guest { home } else { it }).cloned().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs a scaler for 20 s, and returns the second of its first move with the result. `load_at` gives
    /// the processors in use and the lag of the agents `x` and `y`, which have one processor each.
    fn first_move(agents: &str, load_at: impl Fn(f64) -> [(f64, f64); 2]) -> Option<(u64, String)> {
        let agents = Vec::from_iter(agents.chars().map(String::from));
        let (mut scaler, start) = (Scaler::default(), Instant::now());
        (0..20).find_map(|second| {
            let load = |(used, lag_seconds)| AgentLoad { cpus: 1.0, used, own: used, lag_seconds };
            let loads =
                ["x", "y"].map(String::from).into_iter().zip(load_at(second as f64).map(load));
            let now = start + Duration::from_secs(second);
            Some((
                second,
                scaler.decide(Duration::from_secs(2), &agents, &loads.collect(), now)?.concat(),
            ))
        })
    }

    #[test]
    fn an_operator_that_falls_behind_on_a_full_agent_spreads() {
        assert_eq!(first_move("xxxx", |at| [(1.0, at), (0.0, 0.0)]), Some((3, "xxyy".into())));
        assert_eq!(first_move("xxxx", |at| [(1.0, at), (0.7, 0.0)]), Some((3, "xxxy".into())));
    }

    #[test]
    fn it_stays_if_its_agent_has_room_or_no_other_has_or_it_is_catching_up() {
        assert_eq!(first_move("xxxx", |at| [(0.5, at), (0.0, 0.0)]), None);
        assert_eq!(first_move("xxxx", |at| [(1.0, at), (0.9, 0.0)]), None);
        assert_eq!(first_move("xxxx", |at| [(1.0, 5.0 - at), (0.0, 0.0)]), None);
    }

    #[test]
    fn it_comes_back_after_a_calm_in_which_one_agent_would_have_done() {
        assert_eq!(first_move("xxyy", |_| [(0.2, 0.0), (0.2, 0.0)]), Some((6, "xxxx".into())));
        assert_eq!(first_move("xxyy", |_| [(0.5, 0.0), (0.5, 0.0)]), None);
    }
}
