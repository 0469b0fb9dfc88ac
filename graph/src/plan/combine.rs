//! The knapsack over the configurations, which takes one gain from each to reach the target.

use super::frontier::{Grid, Known};
use super::relaxation::Point;

/// Lower bounds on the cost of several configurations together.
#[derive(Debug)]
pub struct Bounds {
    grid: Grid,
    /// For each configuration and one more, the least cost of each cell from those from it on.
    from: Vec<Vec<f64>>,
}

impl Bounds {
    /// `each` has the least cost of each cell in each configuration.
    pub fn new(grid: Grid, each: &[&[f64]], work: &mut u64) -> Self {
        let mut from = vec![vec![0.0]];
        for costs in each.iter().rev() {
            from.push(together(&from[from.len() - 1], costs, grid, work));
        }
        from.reverse();
        Self { grid, from }
    }

    /// No plan that reaches the target costs less.
    pub fn least_cost(&self) -> f64 {
        self.least_from(0, self.grid.cells)
    }

    fn least_from(&self, configuration: usize, cell: usize) -> f64 {
        self.from[configuration].get(cell).copied().unwrap_or(f64::INFINITY)
    }

    /// For each configuration and cell, what a choice may cost in a plan that costs less than `cost`.
    pub fn ceilings(&self, each: &[&[f64]], cost: f64, work: &mut u64) -> Vec<Vec<f64>> {
        let (mut ceilings, mut before) = (Vec::new(), vec![0.0]);
        for (costs, after) in each.iter().zip(&self.from[1..]) {
            let ceiling = |cell: usize| {
                let missing = self.grid.cells - cell;
                let first = missing.saturating_sub(after.len() - 1);
                let splits = first..before.len().min(missing + 1);
                let others = splits.map(|split| before[split] + after[missing - split]);
                cost - others.fold(f64::INFINITY, f64::min)
            };
            ceilings.push((0..costs.len()).map(ceiling).collect());
            *work += (costs.len() * before.len().min(after.len())) as u64;
            before = together(&before, costs, self.grid, work);
        }
        ceilings
    }
}

/// The least cost of each cell from two parts. Costs rise with the cell, so no more is ever cheaper.
fn together(first: &[f64], second: &[f64], grid: Grid, work: &mut u64) -> Vec<f64> {
    let mut sums = vec![f64::INFINITY; (first.len() + second.len() - 1).min(grid.cells + 1)];
    for (cell, cost) in second.iter().enumerate() {
        for (sum, other) in sums[cell..].iter_mut().zip(first) {
            *sum = if other + cost < *sum { other + cost } else { *sum };
        }
    }
    *work += (first.len() * second.len() / 2) as u64;
    sums
}

/// One choice from each of the first few configurations.
#[derive(Clone, Copy, Debug, Default)]
struct Partial {
    point: Point,
    /// The index of the partial sum over the configurations before the last.
    before: u32,
    /// The index of the last configuration's choice.
    choice: u32,
}

/// The outcome of the knapsack over known choices.
#[derive(Debug)]
pub struct Cheapest {
    /// The cost and each configuration's choice, if any reach the target for less than was asked.
    pub found: Option<(f64, Vec<usize>)>,
    /// Whether every combination was considered.
    pub is_exact: bool,
}

/// The cheapest choices, one from each configuration, that reach the target for less than `below`.
pub fn cheapest(each: &[&[Known]], bounds: &Bounds, below: f64, work: &mut u64) -> Cheapest {
    let Grid { target, cells } = bounds.grid;
    let (mut layers, mut is_exact) = (vec![vec![Partial::default()]], true);
    for (configuration, known) in each.iter().enumerate() {
        let later = each[configuration + 1..].iter();
        let still_to_gain = later.map(|known| known[known.len() - 1].point.gain).sum::<f64>();
        let is_promising = |partial: &Partial| {
            let missing = target - partial.point.gain;
            let cell = bounds.grid.cell(missing - 1e-12);
            missing <= still_to_gain
                && partial.point.cost + bounds.least_from(configuration + 1, cell) < below
        };
        let (last, mut layer) = (&layers[configuration], Vec::new());
        for (choice, known) in (0..).zip(*known) {
            let extended = (0..).zip(last).map(|(before, partial)| {
                let gain = (partial.point.gain + known.point.gain).min(target);
                let point = Point { gain, cost: partial.point.cost + known.point.cost };
                Partial { point, before, choice }
            });
            let extended = Vec::from_iter(extended.filter(is_promising));
            *work += 3 * last.len() as u64;
            if !extended.is_empty() {
                *work += 3 * layer.len() as u64;
                layer = undominated(&layer, &extended);
            }
            if layer.len() > 2 * cells {
                layer = thinned(&layer, cells);
                is_exact = false;
            }
        }
        layers.push(layer);
    }
    // Only sums that reach the target are left, and the cheapest dominates the others.
    let found = layers[each.len()].first().map(|whole| {
        let (mut choices, mut index) = (vec![0; each.len()], 0);
        for (choice, layer) in choices.iter_mut().zip(&layers[1..]).rev() {
            *choice = layer[index].choice as usize;
            index = layer[index].before as usize;
        }
        (whole.point.cost, choices)
    });
    Cheapest { found, is_exact }
}

/// Merges two lists in ascending order, without the sums that gain no more than a cheaper one.
fn undominated<'a>(mut first: &'a [Partial], mut second: &'a [Partial]) -> Vec<Partial> {
    let mut merged: Vec<Partial> = Vec::with_capacity(first.len() + second.len());
    loop {
        let list = match (first.first(), second.first()) {
            (None, None) => return merged,
            (Some(a), Some(b)) if a.point.cost <= b.point.cost => &mut first,
            (Some(_), None) => &mut first,
            (_, Some(_)) => &mut second,
        };
        if merged.last().is_none_or(|last| list[0].point.gain > last.point.gain) {
            merged.push(list[0]);
        }
        *list = &list[1..];
    }
}

/// About `count` of the sums, evenly spread over their gains, and always the last.
fn thinned(sums: &[Partial], count: usize) -> Vec<Partial> {
    let (first, last) = (sums[0].point, sums[sums.len() - 1].point);
    let part = |sum: &Partial| {
        ((sum.point.gain - first.gain) / (last.gain - first.gain) * count as f64) as usize
    };
    let price = (last.cost - first.cost) / (last.gain - first.gain);
    let net_cost = |sum: &Partial| sum.point.cost - price * sum.point.gain;
    let parts = sums.chunk_by(|a, b| part(a) == part(b));
    let best =
        parts.filter_map(|part| part.iter().min_by(|a, b| net_cost(a).total_cmp(&net_cost(b))));
    best.copied().collect()
}
