//! Chooses the active replicas for one placement, by sharing out work among the configurations.

use super::combine::{Bounds, cheapest};
use super::flow::Flow;
use super::frontier::{Goal, Grid, Known};
use super::packing::Choice;
use super::problem::Problem;
use super::search::Search;

/// By how much completeness may fall short of a target through rounding.
pub const ROUNDING: f64 = 1e-9;

/// The most steps for deciding whether one replica of each operator fits.
const SETTLE_STEPS: usize = 20_000;

/// The active replicas in each configuration, and what is proven about them.
#[derive(Clone, Debug)]
pub struct Solution {
    pub choices: Vec<Vec<Choice>>,
    /// The cores by which the hosts are overloaded at the peak.
    pub overload: f64,
    /// The completeness.
    pub gain: f64,
    /// No solution has more completeness.
    pub most_gain: f64,
    /// The expected cores beyond those of one replica each.
    pub cost: f64,
    /// No solution that reaches the target, or else `gain`, costs less.
    pub least_cost: f64,
}

/// The only solution in which all replicas are always on.
pub fn all_on(problem: &Problem<'_>) -> Solution {
    let demand = problem.demand;
    let (mut flow, protected) = (Flow::default(), problem.protected(&problem.all_on()));
    let gains =
        demand.cases.iter().map(|case| flow.processed(&demand.nodes, &case.feeds, &protected));
    let gain = gains.sum();
    let cost = demand.cases.iter().flat_map(|case| problem.protection_costs(case)).sum();
    Solution {
        choices: vec![problem.all_on(); demand.cases.len()],
        overload: problem.packing(demand.peak(), problem.all_on()).overload(),
        gain,
        most_gain: gain,
        cost,
        least_cost: cost,
    }
}

/// The cheapest solution with completeness `target` that `allowed` work finds, or else the one with
/// the most completeness.
pub fn solve(problem: &Problem<'_>, target: f64, allowed: u64, work: &mut u64) -> Solution {
    let (demand, start) = (problem.demand, *work);
    let mut singles = problem.packing(demand.peak(), problem.first_replicas());
    singles.settle(SETTLE_STEPS, work);
    let searches =
        demand.cases.iter().map(|case| Search::new(problem, case, singles.choices(), work));
    let mut searches = Vec::from_iter(searches);

    let known_gain =
        |all: &[Search<'_>]| all.iter().map(|at| at.frontier().most_gain()).sum::<f64>();
    let (mut turn, limit) = (FIRST_TURN, start.saturating_add(allowed / 4 * 3));
    while known_gain(&searches) < target - ROUNDING && take_turns(&mut searches, turn, limit, work)
    {
        turn = turn.saturating_mul(2);
    }
    let most_gain = searches.iter().map(|search| match search.is_exact() {
        true => search.frontier().most_gain(),
        false => search.most_gain(),
    });
    let most_gain = most_gain.sum();
    let target = (target - ROUNDING).min(known_gain(&searches) - ROUNDING / 100.0);
    let left = allowed.saturating_sub(*work - start);
    let (picks, least_cost) = minimise_cost(&mut searches, target, left, work);

    let gain = picks.iter().map(|pick| pick.point.gain).sum();
    let cost: f64 = picks.iter().map(|pick| pick.point.cost).sum();
    let choices = align(problem, picks.into_iter().map(|pick| pick.choices).collect(), work);
    let overload = problem.packing(demand.peak(), choices[choices.len() - 1].clone()).overload();
    Solution { choices, overload, gain, most_gain, cost, least_cost: least_cost.min(cost) }
}

/// The work of all searches together in their first turn.
const FIRST_TURN: u64 = 1_000_000;

/// Shares `turn` among the searches that have not ended. Returns whether there was anything to do.
fn take_turns(searches: &mut [Search<'_>], turn: u64, limit: u64, work: &mut u64) -> bool {
    let turn = turn.min(limit.saturating_sub(*work));
    let running = searches.iter().filter(|search| !search.has_ended()).count() as u64;
    for search in searches.iter_mut().filter(|search| turn > 0 && !search.has_ended()) {
        search.advance(work.saturating_add(turn.div_ceil(running)), work);
    }
    turn > 0 && running > 0
}

/// Each configuration's choices in the cheapest plan that is found, and a lower bound on the cost.
/// The choices with the most gain that are known reach `target`.
fn minimise_cost(
    searches: &mut [Search<'_>],
    target: f64,
    allowed: u64,
    work: &mut u64,
) -> (Vec<Known>, f64) {
    let ends = |pick: fn(&[Known]) -> Option<&Known>| {
        Vec::from_iter(
            searches.iter().filter_map(|search| pick(search.frontier().known()).cloned()),
        )
    };
    let (free_of_cost, mut best) = (ends(<[Known]>::first), ends(<[Known]>::last));
    if free_of_cost.iter().map(|known| known.point.gain).sum::<f64>() >= target {
        return (free_of_cost, 0.0);
    }
    let limit = work.saturating_add(allowed);
    // A knapsack's work grows with the square of the cells, and should be a small part of all.
    let breadth = searches.iter().map(|search| (search.most_gain() / target).min(1.0)).sum::<f64>();
    let cells = ((allowed as f64 / 200.0 / breadth).sqrt() as usize).clamp(128, 4096);
    let grid = Grid { target, cells };
    for search in searches.iter_mut() {
        let reachable = grid.cell(search.most_gain() * (1.0 + ROUNDING)) + 1;
        search.restart(Goal::Cheaper(grid, vec![f64::MAX; reachable]), work);
    }
    let mut cost: f64 = best.iter().map(|known| known.point.cost).sum();
    let mut turn = FIRST_TURN.max(allowed / 200);
    loop {
        let least_costs = Vec::from_iter(searches.iter().map(Search::least_costs));
        let bounds = Bounds::new(grid, &least_costs, work);
        let known = Vec::from_iter(searches.iter().map(|search| search.frontier().known()));
        let combined = cheapest(&known, &bounds, cost * (1.0 - 1e-12), work);
        if let Some((less, picks)) = combined.found {
            best = known.iter().zip(picks).map(|(known, pick)| known[pick].clone()).collect();
            cost = less;
        }
        if combined.is_exact && searches.iter().all(Search::is_exact) {
            return (best, cost);
        }
        if bounds.least_cost() >= cost || *work >= limit || searches.iter().all(Search::has_ended) {
            return (best, bounds.least_cost());
        }
        let ceilings = bounds.ceilings(&least_costs, cost, work);
        for (search, ceilings) in searches.iter_mut().zip(ceilings) {
            search.narrow_goal(Goal::Cheaper(grid, ceilings));
        }
        take_turns(searches, turn, limit, work);
        turn = turn.saturating_mul(2).min(FIRST_TURN.max(allowed / 8));
    }
}

/// Evens out the load at the peak, and has the other configurations use the same single replicas as
/// far as they fit, so that a switch seldom moves an operator. Gains and costs stay as they are.
fn align(problem: &Problem<'_>, mut choices: Vec<Vec<Choice>>, work: &mut u64) -> Vec<Vec<Choice>> {
    let mut peak = problem.packing(problem.demand.peak(), choices.pop().expect("there is a peak"));
    peak.balance();
    for (case, own) in problem.demand.cases.iter().zip(&mut choices) {
        let like_peak = own.iter().zip(peak.choices()).map(|(&own, &at_peak)| {
            if own == Choice::All || at_peak == Choice::All { own } else { at_peak }
        });
        let mut packing = problem.packing(case, like_peak.collect());
        if packing.repair(problem.operators(), work) {
            *own = packing.choices().to_vec();
        }
    }
    choices.push(peak.choices().to_vec());
    choices
}
