//! Hosts that share their processors equally among their busy replicas, in steps of time.
//!
//! Samples are a fluid. Each active replica has its own bounded queue, and processes every input. Only
//! the outputs of an operator's leading replica go on, and they arrive in the next tick.

use tidings_graph::{Graph, Host, ReplicaPlan};

use super::input::{TICK_SECONDS, Tick};

/// A queue holds this many seconds of its operator's peak input. What does not fit is shed.
const QUEUE_SECONDS: f64 = 2.0;
/// How long a replica that is switched on needs to take up the state.
const WARM_UP_TICKS: u32 = 10;

/// What happened in one run.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub processor_seconds: f64,
    /// The inputs that operators processed, each counted once.
    pub processed: f64,
    /// The outputs of the last operators while the source was at its peak.
    pub output_at_peaks: f64,
}

#[derive(Clone, Debug, Default)]
struct Replica {
    host: usize,
    /// Whether the plan has the replica active in each configuration.
    is_planned: Vec<bool>,
    is_active: bool,
    warm_up_ticks: u32,
    queued: f64,
    /// The processor time that the replica wants in this tick.
    seconds: f64,
}

#[derive(Clone, Debug, Default)]
struct Stage {
    cost_seconds: f64,
    selectivity: f64,
    queue_size: f64,
    reads_source: bool,
    upstream: Vec<usize>,
    is_last: bool,
    replicas: Vec<Replica>,
    leader: usize,
    /// The outputs of the last tick.
    outputs: f64,
}

/// A graph with one source, as a plan has placed it.
#[derive(Clone, Debug)]
pub struct Cluster {
    stages: Vec<Stage>,
    cpus: Vec<f64>,
    /// The inputs that all operators get for each sample of the source, if none is lost.
    inputs_for_sample: f64,
}

impl Cluster {
    pub fn new(graph: &Graph, hosts: &[Host], plan: &ReplicaPlan) -> Self {
        let (mut stages, mut outputs_for_sample) = (Vec::<Stage>::new(), Vec::new());
        let mut inputs_for_sample = 0.0;
        for operator in &graph.operators {
            let index_of = |name: &String| graph.operators.iter().position(|at| at.name == *name);
            let upstream =
                Vec::from_iter(operator.inputs.iter().filter_map(|at| index_of(&at.from)));
            let reads_source = upstream.len() < operator.inputs.len();
            let inputs = upstream.iter().map(|&from| outputs_for_sample[from]).sum::<f64>();
            let inputs = inputs + f64::from(reads_source);
            let selectivity = operator.selectivity.unwrap_or(1.0);
            outputs_for_sample.push(inputs * selectivity);
            inputs_for_sample += inputs;
            let replica = |partitions: &Vec<String>| {
                let host = hosts.iter().position(|host| host.name == partitions[0]);
                let is_planned = |at| plan.is_active(at, &operator.name, &partitions[0]);
                let is_planned = Vec::from_iter((0..plan.configurations.len()).map(is_planned));
                let is_active = is_planned[is_planned.len() - 1];
                let host = host.expect("the plan names the hosts");
                Replica { host, is_planned, is_active, ..Replica::default() }
            };
            stages.push(Stage {
                cost_seconds: operator.cost.unwrap_or_default().as_secs_f64(),
                selectivity,
                queue_size: QUEUE_SECONDS * inputs * graph.sources[0].rates[1].per_second,
                reads_source,
                upstream,
                is_last: graph.operators_fed_by(&operator.name).next().is_none(),
                replicas: plan.placement[&operator.name].iter().map(replica).collect(),
                ..Stage::default()
            });
        }
        Self { stages, cpus: hosts.iter().map(|host| host.cpus).collect(), inputs_for_sample }
    }

    /// The inputs that the operators would process with no failure and no overload.
    pub fn ideal_inputs(&self, ticks: &[Tick]) -> f64 {
        self.inputs_for_sample * ticks.iter().map(|tick| tick.arrivals).sum::<f64>()
    }

    /// Runs from the highest configuration. Under the pessimistic failure, an operator goes on only
    /// while it has several replicas and all are active. Otherwise it loses its queue and its inputs.
    pub fn run(&self, ticks: &[Tick], has_failure: bool) -> Totals {
        let (mut stages, mut totals) = (self.stages.clone(), Totals::default());
        let mut wishes = vec![Vec::new(); self.cpus.len()];
        let mut fair_shares = vec![0.0; self.cpus.len()];
        for tick in ticks {
            for index in 0..stages.len() {
                let upstream = stages[index].upstream.iter().map(|&from| stages[from].outputs);
                let from_source = if stages[index].reads_source { tick.arrivals } else { 0.0 };
                let inputs = from_source + upstream.sum::<f64>();
                let stage = &mut stages[index];
                stage.switch(tick.configuration);
                stage.enqueue(inputs, has_failure);
                for replica in &stage.replicas {
                    wishes[replica.host].push(replica.seconds);
                }
            }
            for ((share, wishes), cpus) in fair_shares.iter_mut().zip(&mut wishes).zip(&self.cpus) {
                *share = fair_share(wishes, cpus * TICK_SECONDS);
                wishes.clear();
            }
            for stage in &mut stages {
                stage.process(&fair_shares, &mut totals);
                if stage.is_last && tick.is_peak {
                    totals.output_at_peaks += stage.outputs;
                }
            }
        }
        totals
    }
}

impl Stage {
    /// Warms up the replicas that are wanted, and stops the others once a wanted one is active.
    fn switch(&mut self, configuration: usize) {
        let leading_queue = self.replicas[self.leader].queued;
        for replica in &mut self.replicas {
            let is_warming = replica.is_planned[configuration] && !replica.is_active;
            replica.warm_up_ticks = if is_warming { replica.warm_up_ticks + 1 } else { 0 };
            if replica.warm_up_ticks > WARM_UP_TICKS {
                (replica.is_active, replica.queued) = (true, leading_queue);
            }
        }
        let is_ready = |replica: &Replica| replica.is_active && replica.is_planned[configuration];
        let Some(ready) = self.replicas.iter().position(is_ready) else { return };
        if !is_ready(&self.replicas[self.leader]) {
            // The new leader goes on from the old one's last step.
            (self.leader, self.replicas[ready].queued) = (ready, leading_queue);
        }
        for replica in &mut self.replicas {
            replica.is_active &= replica.is_planned[configuration];
        }
    }

    fn enqueue(&mut self, inputs: f64, has_failure: bool) {
        let is_protected = self.replicas.len() > 1 && self.replicas.iter().all(|at| at.is_active);
        for replica in &mut self.replicas {
            let goes_on = replica.is_active && (is_protected || !has_failure);
            replica.queued =
                if goes_on { (replica.queued + inputs).min(self.queue_size) } else { 0.0 };
            replica.seconds = replica.queued * self.cost_seconds;
        }
    }

    fn process(&mut self, fair_shares: &[f64], totals: &mut Totals) {
        for (index, replica) in self.replicas.iter_mut().enumerate() {
            let seconds = replica.seconds.min(fair_shares[replica.host]);
            let done = if seconds < replica.seconds {
                seconds / self.cost_seconds
            } else {
                replica.queued
            };
            replica.queued -= done;
            totals.processor_seconds += seconds;
            if index == self.leader {
                totals.processed += done;
                self.outputs = done * self.selectivity;
            }
        }
    }
}

/// The most that one replica gets of `seconds`, if those that want less leave the rest to the others.
fn fair_share(wishes: &mut [f64], mut seconds: f64) -> f64 {
    if wishes.iter().sum::<f64>() > seconds {
        wishes.sort_unstable_by(f64::total_cmp);
        for (served, wish) in wishes.iter().enumerate() {
            let share = seconds / (wishes.len() - served) as f64;
            if *wish > share {
                return share;
            }
            seconds -= wish;
        }
    }
    f64::INFINITY
}
