//! [`Duty`]: what a copy should do for one partition, by an agent's orders or by its own rank.

use super::control::Orders;
use crate::plan::Plan;

/// The preferences of copies that share partitions evenly. The holder has that of a runner-up at least,
/// so a partition moves only to the copy that is to keep it.
const FIRST_CHOICE: u8 = 2;
const RUNNER_UP: u8 = 1;

/// A copy's place among the live copies.
#[derive(Clone, Copy)]
pub struct Rank {
    pub rank: u32,
    pub count: u32,
}

impl Rank {
    /// Each partition has one first choice, and one runner-up that keeps its keys at hand. The
    /// runners-up of one copy's partitions are spread over all the others.
    fn preference(self, partition: u32) -> u8 {
        let count = self.count.max(1);
        let first = partition % count;
        let runner_up = (first + 1 + partition / count % (count - 1).max(1)) % count;
        match self.rank {
            rank if rank == first => FIRST_CHOICE,
            rank if rank == runner_up => RUNNER_UP,
            _ => 0,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Duty {
    /// The preference once the keys are loaded. It is `None` for a stage that stays with its holder, and
    /// whose holder is fenced for good when it is replaced.
    pub preference: Option<u8>,
    pub is_hot: bool,
    /// Whether to keep the partition's keys in memory while on standby.
    pub follows_keys: bool,
    /// Whether to leave as soon as another copy holds the partition.
    pub is_leaving: bool,
}

impl Duty {
    /// `plan` is that of the partition. `rank` is `None` until the group has told it.
    pub fn new(orders: &Orders, plan: &Plan, rank: Option<Rank>, is_active: bool) -> Self {
        let plain =
            Self { preference: None, is_hot: plan.hot, follows_keys: true, is_leaving: false };
        match orders.assignments.as_ref().map(|all| all.get(&plan.partition)) {
            Some(Some(assigned)) => {
                Self { preference: Some(assigned.preference), is_hot: assigned.is_hot, ..plain }
            }
            Some(None) => {
                Self { preference: Some(0), is_hot: false, follows_keys: false, is_leaving: true }
            }
            None if plan.partitions == 1 => plain,
            None => {
                let by_rank = rank.map_or(0, |rank| rank.preference(plan.partition));
                let preference = if is_active { by_rank.max(RUNNER_UP) } else { by_rank };
                Self {
                    preference: Some(preference),
                    follows_keys: plan.hot || by_rank > 0,
                    ..plain
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_partition_has_one_first_choice_and_another_copy_as_runner_up() {
        for count in 2..6 {
            for partition in 0..64 {
                let of_copy = |rank| Rank { rank, count }.preference(partition);
                let mut preferences =
                    Vec::from_iter((0..count).map(of_copy).filter(|&one| one > 0));
                preferences.sort_unstable();
                assert_eq!(preferences, [RUNNER_UP, FIRST_CHOICE]);
            }
        }
    }
}
