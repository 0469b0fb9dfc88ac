//! The branch and bound of one configuration, over which operators are protected.
//!
//! It runs in passes. A pass looks only for choices that beat the known ones by more than a tolerance,
//! and its closed branches then give a lower bound on the cost of each gain. Each pass has a smaller
//! tolerance than the last, so the bound rises while work is left. A pass with none is exact.

use super::demand::Case;
use super::flow::Flow;
use super::frontier::{Frontier, Goal, Known, Wanted};
use super::greedy::{Collector, Greedy};
use super::packing::{Choice, Packing, excess};
use super::problem::{Decision, Problem};
use super::relaxation::{Curve, Point, Relaxation};

/// The first pass's tolerance, as a share of the configuration's greatest gain and cost.
const FIRST_TOLERANCE: f64 = 0.15;
/// A smaller tolerance than this is not worth a pass of its own.
const LEAST_TOLERANCE: f64 = 1e-4;
/// How often the bids are adjusted at the root, and at a branch that inherits them.
const ROOT_ROUNDS: usize = 24;
const BRANCH_ROUNDS: usize = 5;
/// The greedy search runs at one in so many branches.
const GREEDY_EVERY: u64 = 16;
/// The most steps for deciding whether one set of protected operators fits.
const SETTLE_STEPS: usize = 2000;

#[derive(Clone, Debug)]
struct Branch {
    decisions: Vec<Decision>,
    bids: Vec<f64>,
}

/// What is proven about all choices that fit.
#[derive(Clone, Debug)]
struct Bound {
    /// The least cost of each cell of the goal's grid.
    costs: Vec<f64>,
    most_gain: f64,
}

#[derive(Debug)]
struct Pass {
    tolerance: f64,
    /// The branches that wait, at most one for each operator.
    stack: Vec<Branch>,
    /// The bound on the branches that are closed.
    closed: Bound,
    branches: u64,
    /// Whether it is unknown if some wanted choices fit.
    has_doubt: bool,
}

/// The search in one configuration.
#[derive(Debug)]
pub struct Search<'a> {
    problem: &'a Problem<'a>,
    case: &'a Case,
    costs: Vec<f64>,
    /// The most cost for which all hosts together have room.
    most_cost: f64,
    /// The gain and cost with every operator protected.
    full: Point,
    /// One replica of each operator, and all of those that cost nothing.
    cheapest: Packing<'a>,
    root: Branch,
    frontier: Frontier,
    goal: Goal,
    wanted: Wanted,
    bound: Bound,
    /// `None` once the pass with no tolerance has ended.
    pass: Option<Pass>,
    branches_of_last_pass: u64,
    is_exact: bool,
    flow: Flow<1>,
    relaxation: Relaxation,
}

impl<'a> Search<'a> {
    /// Runs the greedy search from `singles`, one replica of each operator, and aims at the most gain.
    pub fn new(
        problem: &'a Problem<'a>,
        case: &'a Case,
        singles: &[Choice],
        work: &mut u64,
    ) -> Self {
        let (nodes, costs) = (&problem.demand.nodes, problem.protection_costs(case));
        let mut cheapest = problem.packing(case, singles.to_vec());
        let fits = cheapest.repair(4 * problem.operators(), work);
        let mut decisions = vec![Decision::Unprotected; problem.operators()];
        for operator in (0..problem.operators()).filter(|&at| problem.is_replicated(at)) {
            if case.loads[operator] == 0.0 {
                decisions[operator] = Decision::Protected;
                cheapest.set(operator, Choice::All);
            } else if fits && costs[operator] > 0.0 {
                decisions[operator] = Decision::Open;
            }
        }
        let all_on = problem.packing(case, problem.all_on());
        let usable =
            all_on.used().iter().zip(problem.free).map(|(used, free)| used.min(free + 1e-9));
        let room = usable.sum::<f64>() - cheapest.used().iter().sum::<f64>();
        let mut flow = Flow::default();
        let mut gain_of = |choices| flow.processed(nodes, &case.feeds, &problem.protected(choices));
        let full = Point { gain: gain_of(all_on.choices()), cost: costs.iter().sum() };
        let point = Point { gain: gain_of(cheapest.choices()), cost: 0.0 };
        let mut search = Self {
            problem,
            case,
            most_cost: case.probability * room.max(0.0) * (1.0 + 1e-9),
            full,
            root: Branch { decisions, bids: vec![1.0; costs.len()] },
            costs,
            frontier: Frontier::new(Known { point, choices: cheapest.choices().to_vec() }),
            cheapest,
            goal: Goal::MostGain,
            wanted: Wanted::default(),
            bound: Bound { costs: Vec::new(), most_gain: full.gain },
            pass: None,
            branches_of_last_pass: 0,
            is_exact: false,
            flow,
            relaxation: Relaxation::default(),
        };
        let mut decisions = search.root.decisions.clone();
        search.narrow(&mut decisions, work);
        search.run_greedy(&decisions, None, work);
        search.start_pass(FIRST_TOLERANCE);
        search
    }

    pub fn frontier(&self) -> &Frontier {
        &self.frontier
    }

    /// No choices gain more.
    pub fn most_gain(&self) -> f64 {
        self.bound.most_gain.max(self.frontier.most_gain())
    }

    /// The least cost of each cell of the goal's grid. Further cells cannot be reached.
    pub fn least_costs(&self) -> &[f64] {
        &self.bound.costs
    }

    pub fn has_ended(&self) -> bool {
        self.pass.is_none()
    }

    /// Whether all choices that serve the goal are known.
    pub fn is_exact(&self) -> bool {
        self.is_exact && !self.frontier.has_forgotten()
    }

    /// Starts again for a new goal.
    pub fn restart(&mut self, goal: Goal, work: &mut u64) {
        self.goal = goal;
        self.is_exact = false;
        self.branches_of_last_pass = 0;
        self.start_pass(FIRST_TOLERANCE);
        self.bound.costs = vec![0.0; self.pass_mut().closed.costs.len()];
        // The root alone gives a first bound, in case no pass ends.
        let mut root = self.root.clone();
        let decided = self.narrow(&mut root.decisions, work).unwrap_or_default();
        let mut curve = Curve::of_point(decided);
        for _ in (0..ROOT_ROUNDS).filter(|_| root.decisions.contains(&Decision::Open)) {
            curve = self.relax(&root, decided, work);
            let marginal = self.relaxation.marginal_density(&curve, curve.most_gain() / 2.0);
            self.relaxation.adjust(&mut root.bids, marginal);
        }
        self.root.bids = root.bids;
        self.close(&curve, work);
        self.keep_bound_of_pass();
        self.start_pass(FIRST_TOLERANCE);
    }

    /// Goes on with a goal that wants no choices which the last one did not.
    pub fn narrow_goal(&mut self, goal: Goal) {
        self.goal = goal;
        self.update_wanted();
    }

    /// Searches until it has ended, or `work` has reached `limit`.
    pub fn advance(&mut self, limit: u64, work: &mut u64) {
        while *work < limit {
            let Some(pass) = &mut self.pass else { return };
            match pass.stack.pop() {
                Some(branch) => self.visit(branch, work),
                None => self.end_pass(),
            }
        }
    }

    fn pass_mut(&mut self) -> &mut Pass {
        self.pass.as_mut().expect("a pass is under way")
    }

    fn start_pass(&mut self, tolerance: f64) {
        let cells = match &self.goal {
            Goal::MostGain => 0,
            Goal::Cheaper(_, ceilings) => ceilings.len(),
        };
        let closed = Bound { costs: vec![f64::INFINITY; cells], most_gain: 0.0 };
        let stack = vec![self.root.clone()];
        self.pass = Some(Pass { tolerance, stack, closed, branches: 0, has_doubt: false });
        self.update_wanted();
    }

    fn keep_bound_of_pass(&mut self) {
        let closed = &self.pass.as_ref().expect("a pass is under way").closed;
        self.bound.most_gain = self.bound.most_gain.min(closed.most_gain);
        for (bound, closed) in self.bound.costs.iter_mut().zip(&closed.costs) {
            *bound = bound.max(*closed);
        }
    }

    fn end_pass(&mut self) {
        self.keep_bound_of_pass();
        let pass = self.pass.take().expect("a pass is under way");
        if pass.tolerance == 0.0 {
            self.is_exact = !pass.has_doubt;
            return;
        }
        // The tolerance shrinks slowly while that makes passes much longer.
        let is_growing = pass.branches > 64 && 2 * pass.branches > 3 * self.branches_of_last_pass;
        let tolerance = pass.tolerance * if is_growing { 0.75 } else { 0.5 };
        self.branches_of_last_pass = pass.branches;
        self.start_pass(if tolerance < LEAST_TOLERANCE { 0.0 } else { tolerance });
    }

    /// The present tolerance times `factor`, as a gain and a cost.
    fn slack(&self, factor: f64) -> Point {
        let share = factor * self.pass.as_ref().map_or(0.0, |pass| pass.tolerance);
        Point { gain: share * self.full.gain, cost: (share + 1e-12) * self.full.cost }
    }

    fn update_wanted(&mut self) {
        self.wanted = self.frontier.wanted(&self.goal, self.slack(0.5));
    }

    fn visit(&mut self, mut branch: Branch, work: &mut u64) {
        self.pass_mut().branches += 1;
        let Some(decided) = self.narrow(&mut branch.decisions, work) else { return };
        if !branch.decisions.contains(&Decision::Open) {
            return self.visit_leaf(&branch.decisions, decided, work);
        }
        let is_root = self.pass_mut().branches == 1;
        let mut marginal = 0.0;
        for _ in 0..if is_root { ROOT_ROUNDS } else { BRANCH_ROUNDS } {
            let curve = self.relax(&branch, decided, work);
            let Some(gain) = self.wanted.most_promising_gain(&curve) else {
                return self.close(&curve, work);
            };
            marginal = self.relaxation.marginal_density(&curve, gain);
            self.relaxation.adjust(&mut branch.bids, marginal);
        }
        let operator = self.most_telling_operator(marginal);
        if self.pass_mut().branches % GREEDY_EVERY == 2 {
            self.run_greedy(&branch.decisions, Some(self.slack(0.05)), work);
            self.update_wanted();
        }
        let mut protecting = branch.clone();
        protecting.decisions[operator] = Decision::Protected;
        branch.decisions[operator] = Decision::Unprotected;
        self.pass_mut().stack.extend([protecting, branch]);
    }

    fn visit_leaf(&mut self, decisions: &[Decision], point: Point, work: &mut u64) {
        if self.wanted.contains(point) {
            let mut packing = self.packing_of(decisions);
            match packing.settle(SETTLE_STEPS, work) {
                Some(true) => {
                    self.frontier.insert(point, packing.choices());
                    self.update_wanted();
                }
                Some(false) => return,
                None => self.pass_mut().has_doubt = true,
            }
        }
        self.close(&Curve::of_point(point), work);
    }

    /// The open operator at the margin on whose protection the most gain and cost depend.
    fn most_telling_operator(&self, marginal: f64) -> usize {
        let score = |&(operator, density): &(usize, f64)| {
            let nearness = (density / marginal).min(marginal / density);
            let nearness = (nearness * nearness * nearness).max(0.01);
            (operator, nearness * self.flow.influence(operator) * self.costs[operator])
        };
        let scores = self.relaxation.densities().iter().map(score);
        scores.max_by(|a, b| a.1.total_cmp(&b.1)).expect("an operator is open").0
    }

    /// Gives up the open operators that cannot fit or cannot gain, and leaves in `flow` the flow with
    /// all others protected. Returns what the protected ones gain and cost, or `None` if they do not fit.
    fn narrow(&mut self, decisions: &mut [Decision], work: &mut u64) -> Option<Point> {
        let Problem { demand, free, replicas } = self.problem;
        *work += 8 * demand.size();
        let (mut used, mut cost) = (vec![0.0; free.len()], 0.0);
        for (operator, &decision) in decisions.iter().enumerate() {
            if decision == Decision::Protected || !self.problem.is_replicated(operator) {
                cost += self.costs[operator];
                for &(host, share) in replicas[operator].iter().flatten() {
                    used[host] += share * self.case.loads[operator];
                }
            }
        }
        for (operator, decision) in decisions.iter_mut().enumerate() {
            if *decision == Decision::Protected || !self.problem.is_replicated(operator) {
                continue;
            }
            let has_room = |&(host, share): &(usize, f64)| {
                excess(used[host] + share * self.case.loads[operator], free[host]) == 0.0
            };
            let fitting = replicas[operator].iter().filter(|shares| shares.iter().all(has_room));
            let fitting = fitting.count();
            // With no cost, this is the cheapest choice, which stands even if it overloads hosts.
            if fitting == 0 && cost > 0.0 {
                return None;
            }
            if fitting < replicas[operator].len() || cost + self.costs[operator] > self.most_cost {
                *decision = Decision::Unprotected;
            }
        }
        let mut on =
            Vec::from_iter(decisions.iter().map(|&at| [f64::from(at == Decision::Protected)]));
        let gain = self.flow.processed(&demand.nodes, &self.case.feeds, &on);
        for (on, &decision) in on.iter_mut().zip(&*decisions) {
            *on = [f64::from(decision != Decision::Unprotected)];
        }
        self.flow.push_inputs(&demand.nodes, &self.case.feeds, &on);
        self.flow.pull_values(&demand.nodes, &on);
        for (operator, decision) in decisions.iter_mut().enumerate() {
            if self.flow.influence(operator) > 0.0 {
                continue;
            }
            match decision {
                Decision::Open => *decision = Decision::Unprotected,
                // The branch in which this operator is not protected has the same gains for less.
                Decision::Protected if self.costs[operator] > 0.0 => return None,
                Decision::Protected | Decision::Unprotected => {}
            }
        }
        Some(Point { gain, cost })
    }

    fn relax(&mut self, branch: &Branch, decided: Point, work: &mut u64) -> Curve {
        let demand = self.problem.demand;
        *work += 16 * demand.size() + 2 * self.wanted.corners() as u64 + 100;
        let graph = (&demand.nodes[..], &self.case.feeds[..]);
        self.relaxation.share_out(graph, &branch.decisions, &self.costs, &branch.bids);
        self.relaxation.curve(decided, &self.costs, self.most_cost)
    }

    fn close(&mut self, curve: &Curve, work: &mut u64) {
        let closed = &mut self.pass.as_mut().expect("a pass is under way").closed;
        closed.most_gain = closed.most_gain.max(curve.most_gain());
        if let Goal::Cheaper(grid, _) = &self.goal {
            *work += 2 * closed.costs.len() as u64;
            let costs = curve.costs((0..).map(|cell| grid.start(cell)));
            for (least, cost) in closed.costs.iter_mut().zip(costs) {
                *least = least.min(cost);
            }
        }
    }

    /// The cheapest choices, and all operators protected that `decisions` allow.
    fn packing_of(&self, decisions: &[Decision]) -> Packing<'a> {
        let mut packing = self.cheapest.clone();
        for (operator, &decision) in decisions.iter().enumerate() {
            if decision != Decision::Unprotected {
                packing.set(operator, Choice::All);
            }
        }
        packing
    }

    /// With `slack`, it collects only what serves the goal and beats the known choices by that much.
    fn run_greedy(&mut self, decisions: &[Decision], slack: Option<Point>, work: &mut u64) {
        let packing = self.packing_of(decisions);
        let costs = (&self.costs[..], self.most_cost);
        let wanted = slack.map(|slack| self.frontier.wanted(&self.goal, slack));
        let mut found = Found { frontier: &mut self.frontier, wanted };
        Greedy::new(self.problem, self.case, costs, decisions, packing).peel(&mut found, work);
    }
}

struct Found<'a> {
    frontier: &'a mut Frontier,
    wanted: Option<Wanted>,
}

impl Collector for Found<'_> {
    fn wants(&self, point: Point) -> bool {
        self.wanted.as_ref().is_none_or(|wanted| wanted.contains(point))
    }

    fn collect(&mut self, point: Point, choices: &[Choice]) {
        self.frontier.insert(point, choices);
    }
}
