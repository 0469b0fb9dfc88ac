//! Finds good choices for one configuration quickly, with no proof.

use super::demand::Case;
use super::flow::Flow;
use super::packing::{Choice, Packing};
use super::problem::{Decision, Problem};
use super::relaxation::Point;

/// How many operators may fail to fit before the filling of the hosts ends.
const FILL_FAILURES: usize = 8;

/// One set of protected operators, which changes by one at a time.
#[derive(Clone, Debug)]
pub struct Greedy<'a> {
    problem: &'a Problem<'a>,
    case: &'a Case,
    costs: &'a [f64],
    most_cost: f64,
    decisions: &'a [Decision],
    packing: Packing<'a>,
    protected: Vec<[f64; 1]>,
    flow: Flow<1>,
}

/// Takes the choices that are found.
pub trait Collector {
    /// Whether it is worth the work to find out if choices with this gain and cost fit the hosts.
    fn wants(&self, point: Point) -> bool;
    fn collect(&mut self, point: Point, choices: &[Choice]);
}

impl<'a> Greedy<'a> {
    /// Starts from `packing`, in which all operators that `decisions` allow are protected.
    pub fn new(
        problem: &'a Problem<'a>,
        case: &'a Case,
        (costs, most_cost): (&'a [f64], f64),
        decisions: &'a [Decision],
        packing: Packing<'a>,
    ) -> Self {
        let protected = problem.protected(packing.choices());
        Self {
            problem,
            case,
            costs,
            most_cost,
            decisions,
            packing,
            protected,
            flow: Flow::default(),
        }
    }

    /// Gives up the open operators one by one, always the one that loses least for what it saves.
    pub fn peel(mut self, found: &mut impl Collector, work: &mut u64) {
        let mut was_too_much = false;
        loop {
            let point = self.measure(work);
            if point.cost <= self.most_cost && found.wants(point) && self.repair(work) {
                found.collect(point, self.packing.choices());
                if was_too_much {
                    self.clone().fill(point, found, work);
                }
            }
            was_too_much = !self.packing.fits();
            let loss_for_saving = |operator: usize| {
                let saving =
                    if was_too_much { self.packing.relief(operator) } else { self.costs[operator] };
                (operator, self.flow.influence(operator) / saving.max(1e-300))
            };
            let candidates = self.open(true).map(loss_for_saving);
            let Some((operator, _)) = candidates.min_by(|a, b| a.1.total_cmp(&b.1)) else { return };
            self.protected[operator] = [0.0];
            self.packing.keep_one(operator);
        }
    }

    /// Protects further operators while they fit, always the one that gains most for its cost.
    fn fill(mut self, mut point: Point, found: &mut impl Collector, work: &mut u64) {
        let mut too_large = Vec::new();
        while too_large.len() < FILL_FAILURES {
            let candidates = self.open(false).filter(|operator| {
                point.cost + self.costs[*operator] <= self.most_cost
                    && !too_large.contains(operator)
            });
            let candidates = candidates.map(|at| (at, self.flow.influence(at) / self.costs[at]));
            let best = candidates.max_by(|a, b| a.1.total_cmp(&b.1));
            let Some((operator, _)) = best.filter(|&(_, density)| density > 0.0) else { return };
            let before = self.packing.clone();
            self.packing.set(operator, Choice::All);
            if self.repair(work) {
                self.protected[operator] = [1.0];
                point = self.measure(work);
                found.collect(point, self.packing.choices());
            } else {
                self.packing = before;
                too_large.push(operator);
            }
        }
    }

    fn open(&self, is_protected: bool) -> impl Iterator<Item = usize> {
        (0..self.decisions.len()).filter(move |&operator| {
            self.decisions[operator] == Decision::Open
                && (self.protected[operator] == [1.0]) == is_protected
        })
    }

    fn repair(&mut self, work: &mut u64) -> bool {
        self.packing.repair(16 + 2 * self.problem.free.len().min(self.costs.len()), work)
    }

    fn measure(&mut self, work: &mut u64) -> Point {
        let demand = self.problem.demand;
        *work += 5 * demand.size();
        let gain = self.flow.processed(&demand.nodes, &self.case.feeds, &self.protected);
        self.flow.pull_values(&demand.nodes, &self.protected);
        Point {
            gain,
            cost: self.costs.iter().zip(&self.protected).map(|(cost, [on])| cost * on).sum(),
        }
    }
}
