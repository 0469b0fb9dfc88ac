//! The best choices that are known for one configuration, and which others would be worth finding.

use super::packing::Choice;
use super::relaxation::{Curve, Point};

/// The most choices that a frontier holds. With one more, it forgets every second.
const MAX_KNOWN: usize = 2048;

/// Gains that differ by less than this are the same but for rounding.
const SAME_GAIN: f64 = 1e-12;

/// Choices that fit the hosts, with their gain and cost.
#[derive(Clone, Debug)]
pub struct Known {
    pub point: Point,
    pub choices: Vec<Choice>,
}

/// The gains up to the target, in cells. A gain is rounded up to its cell, so bounds stay bounds.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub target: f64,
    /// The target's cell. Cell 0 has only the gain 0.
    pub cells: usize,
}

impl Grid {
    pub fn cell(self, gain: f64) -> usize {
        ((gain / self.target * self.cells as f64).ceil() as usize).min(self.cells)
    }

    /// The gain that all of a cell is above.
    pub fn start(self, cell: usize) -> f64 {
        cell.saturating_sub(1) as f64 * (self.target / self.cells as f64)
    }
}

/// What a configuration's search looks for.
#[derive(Clone, Debug)]
pub enum Goal {
    /// The most gain, at any cost.
    MostGain,
    /// Choices that could be part of a cheaper plan: for each cell, those below a ceiling on the cost.
    Cheaper(Grid, Vec<f64>),
}

/// Choices of which none has both less gain and more cost than another, in ascending order.
#[derive(Debug)]
pub struct Frontier {
    known: Vec<Known>,
    has_forgotten: bool,
}

impl Frontier {
    /// A frontier of the choices that cost nothing.
    pub fn new(cheapest: Known) -> Self {
        Self { known: vec![cheapest], has_forgotten: false }
    }

    pub fn known(&self) -> &[Known] {
        &self.known
    }

    pub fn most_gain(&self) -> f64 {
        self.known[self.known.len() - 1].point.gain
    }

    /// Whether choices were ever dropped for lack of room.
    pub fn has_forgotten(&self) -> bool {
        self.has_forgotten
    }

    /// Whether nothing known gains as much for as little, give or take `slack`.
    pub fn is_improved_by(&self, point: Point, slack: Point) -> bool {
        let least = point.gain - slack.gain - SAME_GAIN;
        let index = self.known.partition_point(|known| known.point.gain < least);
        self.known.get(index).is_none_or(|known| point.cost < known.point.cost - slack.cost)
    }

    pub fn insert(&mut self, point: Point, choices: &[Choice]) {
        if !self.is_improved_by(point, Point::default()) {
            return;
        }
        self.known.retain(|known| known.point.gain > point.gain || known.point.cost < point.cost);
        let index = self.known.partition_point(|known| known.point.gain < point.gain);
        self.known.insert(index, Known { point, choices: choices.to_vec() });
        if self.known.len() > MAX_KNOWN {
            self.known = std::mem::take(&mut self.known).into_iter().step_by(2).collect();
            self.has_forgotten = true;
        }
    }

    /// The choices that serve `goal`, and beat the known ones by more than `slack`.
    pub fn wanted(&self, goal: &Goal, slack: Point) -> Wanted {
        let beyond = |known: &Known| known.point.gain + slack.gain + SAME_GAIN;
        let Goal::Cheaper(grid, ceilings) = goal else {
            let gain = beyond(&self.known[self.known.len() - 1]);
            return Wanted(vec![Point { gain, cost: f64::MAX }]);
        };
        // Both the ceilings and the known costs rise in steps, and the lower of the two counts.
        let (mut corners, mut beaten) = (Vec::new(), 0);
        for (cell, &ceiling) in ceilings.iter().enumerate().skip(1) {
            let end = if cell + 1 < ceilings.len() { grid.start(cell + 1) } else { f64::INFINITY };
            let mut gain = grid.start(cell);
            loop {
                let next = self.known.get(beaten);
                let cost = next.map_or(ceiling, |next| ceiling.min(next.point.cost - slack.cost));
                if cost > corners.last().map_or(0.0, |last: &Point| last.cost) {
                    corners.push(Point { gain, cost });
                }
                match next.map(beyond) {
                    Some(further) if further < end => (gain, beaten) = (further, beaten + 1),
                    _ => break,
                }
            }
        }
        Wanted(corners)
    }
}

/// Corners in ascending order. A choice is wanted if it has one's gain for less than its cost.
#[derive(Debug, Default)]
pub struct Wanted(Vec<Point>);

impl Wanted {
    pub fn corners(&self) -> usize {
        self.0.len()
    }

    pub fn contains(&self, point: Point) -> bool {
        let reached = self.0.partition_point(|corner| corner.gain <= point.gain);
        reached > 0 && point.cost < self.0[reached - 1].cost
    }

    /// The gain at which a bound is furthest below what is wanted, or `None` if it rules all out.
    pub fn most_promising_gain(&self, curve: &Curve) -> Option<f64> {
        let costs = curve.costs(self.0.iter().map(|corner| corner.gain));
        let savings =
            self.0.iter().zip(costs).map(|(corner, cost)| (corner.gain, corner.cost - cost));
        let best = savings.filter(|&(_, saving)| saving > 0.0).max_by(|a, b| a.1.total_cmp(&b.1));
        best.map(|(gain, _)| gain)
    }
}
