//! [`PartitionName`]: how the standby groups of a stage with partitions are named.

use std::fmt;

/// The name of the standby group of one partition of a stage. Partition 0 has the stage's own name, and
/// the others have names such as `totals@3of8`. All of them store their dead letters under the stage's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PartitionName<'a> {
    /// The name of the stage as a whole.
    pub stage: &'a str,
    /// The partition, from 0.
    pub index: u32,
    /// How many partitions the stage has. A parsed name of partition 0 does not say, and gives 1.
    pub count: u32,
}

impl<'a> PartitionName<'a> {
    /// The name of the partition `index` of `count`.
    pub fn new(stage: &'a str, index: u32, count: u32) -> Self {
        Self { stage, index, count }
    }

    /// Parses a standby group's name. A name with no valid suffix such as `@3of8` is partition 0.
    pub fn parse(group: &'a str) -> Self {
        let later_partition = || {
            let (stage, place) = group.rsplit_once('@')?;
            let (index, count) = place.split_once("of")?;
            let name = Self::new(stage, index.parse().ok()?, count.parse().ok()?);
            (name.index < name.count && name.to_string() == group).then_some(name)
        };
        later_partition().unwrap_or(Self::new(group, 0, 1))
    }
}

impl fmt::Display for PartitionName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self { stage, index: 0, .. } => f.write_str(stage),
            Self { stage, index, count } => write!(f, "{stage}@{index}of{count}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_name_that_a_later_partition_would_have_is_taken_for_one() {
        assert_eq!(PartitionName::parse("a@b@3of8"), PartitionName::new("a@b", 3, 8));
        for group in ["a", "a@3", "a@0of8", "a@8of8", "a@03of8", "a@3of8x"] {
            assert_eq!(PartitionName::parse(group), PartitionName::new(group, 0, 1));
        }
    }
}
