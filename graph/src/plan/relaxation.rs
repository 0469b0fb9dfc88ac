//! A lower bound on what each gain costs in one configuration, given some decisions.
//!
//! The gain is a sum over the paths from a source, and a path counts only if all its operators are
//! protected. If each path's worth is shared out in any way among its open operators, a set of them
//! gains at most the sum of its shares. That leaves a knapsack, whose fractional solution is the bound.
//!
//! The paths are too many to list. So the open operators fade out in a few steps, and each is given
//! what is lost by its own fading, which takes two passes over the graph. An operator with a higher
//! **bid** fades sooner, and so gets more. The bound is tightest when the operators at the margin have
//! the same share for their cost, and the bids are moved towards that.

use super::flow::{Flow, FlowNode};
use super::problem::Decision;

/// The times of the steps, at each of which an operator goes on to the degree 1 / (1 + bid × time).
const TIMES: [f64; 8] = [0.0, 1.0 / 512.0, 1.0 / 64.0, 1.0 / 8.0, 1.0, 8.0, 64.0, 512.0];
const STEPS: usize = TIMES.len();
/// The highest bid, whose inverse is the lowest.
const MAX_BID: f64 = 4096.0;

/// A gain and a cost.
#[derive(Clone, Copy, Debug, Default)]
pub struct Point {
    pub gain: f64,
    pub cost: f64,
}

/// The least cost of each gain, as the corners of a convex line. More than the last cannot be gained.
#[derive(Clone, Debug)]
pub struct Curve(Vec<Point>);

impl Curve {
    pub fn of_point(point: Point) -> Self {
        Self(vec![point])
    }

    pub fn most_gain(&self) -> f64 {
        self.0[self.0.len() - 1].gain
    }

    /// The least cost of gaining at least each of `gains`, which ascend. It ends at the most gain.
    pub fn costs(&self, gains: impl Iterator<Item = f64>) -> impl Iterator<Item = f64> {
        let mut index = 0;
        gains.map_while(move |gain| {
            while self.0.get(index)?.gain < gain {
                index += 1;
            }
            let (from, to) = (self.0[index.saturating_sub(1)], self.0[index]);
            let left = if index == 0 { 0.0 } else { (to.gain - gain) / (to.gain - from.gain) };
            Some(to.cost - left * (to.cost - from.cost))
        })
    }
}

/// The buffers for computing bounds, and the last one's shares.
#[derive(Debug, Default)]
pub struct Relaxation {
    flow: Flow<STEPS>,
    before: Vec<[f64; STEPS]>,
    after: Vec<[f64; STEPS]>,
    /// The open operators with their shares for their costs, highest first.
    densities: Vec<(usize, f64)>,
}

impl Relaxation {
    /// Shares out the paths' worth by `bids`. Every open operator has a cost above 0.
    pub fn share_out(
        &mut self,
        (nodes, feeds): (&[FlowNode], &[f64]),
        decisions: &[Decision],
        costs: &[f64],
        bids: &[f64],
    ) {
        self.before.clear();
        self.after.clear();
        for (decision, bid) in decisions.iter().zip(bids) {
            let (before, last) = match decision {
                Decision::Open => (TIMES.map(|time| 1.0 / (1.0 + bid * time)), 0.0),
                Decision::Protected => ([1.0; STEPS], 1.0),
                Decision::Unprotected => ([0.0; STEPS], 0.0),
            };
            let mut after = [last; STEPS];
            after[..STEPS - 1].copy_from_slice(&before[1..]);
            self.before.push(before);
            self.after.push(after);
        }
        // Within a step the operators fade from the last to the first.
        self.flow.push_inputs(nodes, feeds, &self.before);
        self.flow.pull_values(nodes, &self.after);
        self.densities.clear();
        for operator in (0..nodes.len()).filter(|&index| decisions[index] == Decision::Open) {
            let lost = (0..STEPS).map(|step| {
                (self.before[operator][step] - self.after[operator][step])
                    * self.flow.inputs[operator][step]
                    * self.flow.values[operator][step]
            });
            self.densities.push((operator, lost.sum::<f64>() / costs[operator]));
        }
        self.densities.sort_by(|a, b| b.1.total_cmp(&a.1));
    }

    /// The bound from the last shares. `decided` is what the protected operators gain and cost by
    /// themselves, and `most_cost` is what the hosts have room for.
    pub fn curve(&self, decided: Point, costs: &[f64], most_cost: f64) -> Curve {
        let (mut corners, mut last) = (vec![decided], decided);
        for &(operator, density) in &self.densities {
            let cost = costs[operator].min(most_cost - last.cost);
            if cost <= 0.0 {
                break;
            }
            last = Point { gain: last.gain + density * cost, cost: last.cost + cost };
            corners.push(last);
        }
        Curve(corners)
    }

    /// The share for its cost of the operator with which `curve` reaches `gain`.
    pub fn marginal_density(&self, curve: &Curve, gain: f64) -> f64 {
        let corner = curve.0.partition_point(|corner| corner.gain < gain).min(curve.0.len() - 1);
        self.densities[corner.saturating_sub(1)].1.max(f64::MIN_POSITIVE)
    }

    pub fn densities(&self) -> &[(usize, f64)] {
        &self.densities
    }

    /// Raises the bids of the operators below the marginal density, and lowers the others.
    pub fn adjust(&self, bids: &mut [f64], marginal: f64) {
        for &(operator, density) in &self.densities {
            let ratio = (marginal / density).clamp(1.0 / 8.0, 8.0);
            bids[operator] = (bids[operator] * ratio * ratio.sqrt()).clamp(1.0 / MAX_BID, MAX_BID);
        }
    }
}
