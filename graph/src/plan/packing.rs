//! Chooses for each item one of its options, so that no host is overloaded.
//!
//! An item is an operator and its options are its replicas, or it is a partition and its options are
//! the hosts to which it could move.

/// The load by which a host may exceed its cores through rounding.
const ROUNDING: f64 = 1e-9;

/// Hosts, each with the share of an item's load that an option puts there.
pub type Shares = Vec<(usize, f64)>;

/// Which of an item's options are taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    /// Every option. Only the caller changes this choice.
    All,
    One(u32),
}

/// A choice for each item, and the load that results.
#[derive(Clone, Debug)]
pub struct Packing<'a> {
    options: &'a [Vec<Shares>],
    loads: &'a [f64],
    free: &'a [f64],
    choices: Vec<Choice>,
    used: Vec<f64>,
}

impl<'a> Packing<'a> {
    /// `loads` are the items' cores, and `free` the hosts'.
    pub fn new(
        options: &'a [Vec<Shares>],
        loads: &'a [f64],
        free: &'a [f64],
        choices: Vec<Choice>,
    ) -> Self {
        let mut packing = Self { options, loads, free, choices, used: Vec::new() };
        packing.recount();
        packing
    }

    pub fn choices(&self) -> &[Choice] {
        &self.choices
    }

    /// The cores that are used on each host.
    pub fn used(&self) -> &[f64] {
        &self.used
    }

    /// The cores by which all hosts together are overloaded.
    pub fn overload(&self) -> f64 {
        (0..self.free.len()).map(|host| self.excess(host, 0.0)).sum()
    }

    pub fn fits(&self) -> bool {
        self.overload() == 0.0
    }

    pub fn set(&mut self, item: usize, choice: Choice) {
        self.count(item, self.choices[item], -1.0);
        self.choices[item] = choice;
        self.count(item, choice, 1.0);
    }

    /// Leaves an item only the option whose hosts are least crowded.
    pub fn keep_one(&mut self, item: usize) {
        self.count(item, self.choices[item], -1.0);
        let prices = self.options[item].iter().map(|option| self.price(option, self.loads[item]));
        let cheapest = prices.enumerate().min_by(|a, b| a.1.total_cmp(&b.1));
        self.choices[item] = cheapest.map_or(Choice::All, |(index, _)| Choice::One(index as u32));
        self.count(item, self.choices[item], 1.0);
    }

    /// How much it would relieve crowded hosts to leave an item one option instead of all.
    pub fn relief(&self, item: usize) -> f64 {
        let prices = self.options[item].iter().map(|option| self.price(option, 0.0));
        let (sum, least) =
            prices.fold((0.0, f64::MAX), |(sum, least), at| (sum + at, at.min(least)));
        (sum - least) * self.loads[item]
    }

    /// Evens out the hosts' load, and overloads none.
    pub fn balance(&mut self) {
        const PASSES: usize = 3;
        for item in (0..PASSES).flat_map(|_| 0..self.options.len()) {
            let (before, overload) = (self.choices[item], self.overload());
            if before != Choice::All {
                self.keep_one(item);
                if self.overload() > overload {
                    self.set(item, before);
                }
            }
        }
    }

    /// Moves items off overloaded hosts, one a step, and returns whether all fit. If they do not, it
    /// leaves the least overload that it has seen.
    pub fn repair(&mut self, steps: usize, work: &mut u64) -> bool {
        // A host that stays overloaded weighs ever more, which leads out of a local minimum.
        let mut weights = vec![1.0; self.free.len()];
        let mut best = (self.overload(), self.choices.clone());
        for _ in 0..steps {
            if best.0 == 0.0 {
                break;
            }
            let Some((change, item, option)) = self.best_move(&weights, work) else { break };
            if change < -ROUNDING {
                self.set(item, Choice::One(option));
                let overload = self.overload();
                if overload < best.0 {
                    best = (overload, self.choices.clone());
                }
            } else {
                for (host, weight) in weights.iter_mut().enumerate() {
                    if self.excess(host, 0.0) > 0.0 {
                        *weight = f64::min(*weight * 2.0, 1e100);
                    }
                }
            }
        }
        self.choices = best.1;
        self.recount();
        *work += 10 * self.options.len() as u64;
        self.fits()
    }

    /// Makes the items fit if that is possible at all, and returns whether it is. Returns `None` if
    /// `steps` are too few to tell.
    pub fn settle(&mut self, steps: usize, work: &mut u64) -> Option<bool> {
        if self.repair(steps / 8, work) {
            return Some(true);
        }
        let mut trial = self.clone();
        let items = (0..self.options.len()).filter(|&item| self.choices[item] != Choice::All);
        let mut items = Vec::from_iter(items.filter(|&item| self.loads[item] > 0.0));
        items.sort_by(|&a, &b| self.loads[b].total_cmp(&self.loads[a]));
        trial.used.fill(0.0);
        for item in (0..self.options.len()).filter(|&item| self.choices[item] == Choice::All) {
            trial.count(item, Choice::All, 1.0);
        }
        let room = self.free.iter().map(|free| free + ROUNDING).sum::<f64>();
        if !trial.fits() || self.used.iter().sum::<f64>() > room {
            return Some(false);
        }
        let fits = trial.backtrack(&items, steps, work)?;
        if fits {
            self.choices = trial.choices;
            self.recount();
        }
        Some(fits && self.fits())
    }

    /// Tries every way to add `items`, whose load is not yet counted.
    fn backtrack(&mut self, items: &[usize], steps: usize, work: &mut u64) -> Option<bool> {
        let (mut depth, mut first_untried) = (0, 0);
        for _ in 0..steps {
            *work += 10;
            let Some(&item) = items.get(depth) else { return Some(true) };
            let has_room = |&option: &usize| {
                let mut shares = self.options[item][option].iter();
                shares.all(|&(host, share)| self.excess(host, share * self.loads[item]) == 0.0)
            };
            if let Some(option) = (first_untried..self.options[item].len()).find(has_room) {
                self.choices[item] = Choice::One(option as u32);
                self.count(item, self.choices[item], 1.0);
                (depth, first_untried) = (depth + 1, 0);
            } else if depth == 0 {
                return Some(false);
            } else {
                depth -= 1;
                let taken = self.choices[items[depth]];
                self.count(items[depth], taken, -1.0);
                let Choice::One(option) = taken else { unreachable!("it was chosen above") };
                first_untried = option as usize + 1;
            }
        }
        None
    }

    /// The move off an overloaded host that changes the weighted overload for the best.
    fn best_move(&self, weights: &[f64], work: &mut u64) -> Option<(f64, usize, u32)> {
        let change = |shares: &Shares, load: f64| {
            let on_host = |&(host, share): &(usize, f64)| {
                weights[host] * (self.excess(host, share * load) - self.excess(host, 0.0))
            };
            shares.iter().map(on_host).sum::<f64>()
        };
        let mut best = None;
        *work += 3 * self.options.len() as u64;
        for (item, options) in self.options.iter().enumerate() {
            let Choice::One(taken) = self.choices[item] else { continue };
            let leaving = change(&options[taken as usize], -self.loads[item]);
            if leaving == 0.0 {
                continue;
            }
            *work += 3 * options.len() as u64;
            for (option, shares) in (0..).zip(options).filter(|&(option, _)| option != taken) {
                let total = leaving + change(shares, self.loads[item]);
                if best.is_none_or(|(least, _, _)| total < least) {
                    best = Some((total, item, option));
                }
            }
        }
        best
    }

    /// How crowded an option's hosts are with `load` more on them.
    fn price(&self, shares: &Shares, load: f64) -> f64 {
        let on_host = |&(host, share): &(usize, f64)| {
            let usage = ((self.used[host] + share * load) / self.free[host].max(ROUNDING)).min(1e3);
            share * (usage * usage) * (usage * usage)
        };
        shares.iter().map(on_host).sum()
    }

    /// A host's overload with `load` more on it.
    fn excess(&self, host: usize, load: f64) -> f64 {
        excess(self.used[host] + load, self.free[host])
    }

    fn count(&mut self, item: usize, choice: Choice, sign: f64) {
        let taken = match choice {
            Choice::All => &self.options[item][..],
            Choice::One(option) => &self.options[item][option as usize..=option as usize],
        };
        for shares in taken {
            for &(host, share) in shares {
                self.used[host] += sign * share * self.loads[item];
            }
        }
    }

    /// Adds up the load afresh, without the rounding errors of earlier changes.
    fn recount(&mut self) {
        self.used = vec![0.0; self.free.len()];
        for item in 0..self.options.len() {
            self.count(item, self.choices[item], 1.0);
        }
    }
}

/// By how many cores `used` is above `free`, if by more than rounding.
pub fn excess(used: f64, free: f64) -> f64 {
    if used > free + ROUNDING { used - free } else { 0.0 }
}
