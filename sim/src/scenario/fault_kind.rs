//! The kinds of fault that a scenario can inject, and the classes that they fall into.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What a fault does to its targets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FaultKind {
    /// The process is killed. What it wrote stays in the operating system's cache.
    #[default]
    Crash,
    /// The process gets SIGTERM. It exits once it has handed over its work, or else when the fault
    /// ends.
    Stop,
    /// The process takes no turns, as after SIGSTOP, and keeps its state.
    Freeze,
    /// The process is killed, and what was not synced is lost or torn.
    PowerLoss,
    /// The next write fails part-way, which stops the node.
    FailedWrite,
    /// Each sync takes `by` longer.
    SlowDisk,
    /// One bit flips in one file, which may be in use.
    BitFlip,
    /// One file, which may be in use, is cut short.
    Truncation,
    /// The process is killed, and starts again with only its identity.
    LostDisk,
    /// Another program takes all free space on the disk.
    FullDisk,
    /// No packets pass in either direction.
    Partition,
    /// The targets' packets are lost, but the targets still receive.
    OneWayPartition,
    /// Packets take `by` longer.
    Delay,
    /// Packets take up to `by` longer, at random.
    Jitter,
    /// Packets are lost with the chance `rate`.
    Loss,
    /// Connections are closed at both ends.
    Reset,
    /// The wall clock is ahead by `by` while the fault lasts.
    ClockForward,
    /// The wall clock is behind by `by` while the fault lasts.
    ClockBack,
    /// Both clocks run fast by the fraction `rate`, or slow if that is negative.
    ClockDrift,
    /// Every coordinator replica is suspended, while the brokers go on.
    CoordinatorLoss,
    /// The node is not a founder, and starts with a join token at this time.
    Join,
    /// The operator drains the node, and resumes it when the fault ends.
    Drain,
    /// The operator removes the node from the cluster for good.
    Remove,
    /// The process is killed, and starts again at a new IP address. Nothing answers at the old one.
    Move,
    /// A copy of the node dials the members that know of its removal, under its own id and under others.
    Impostor,
    /// The process gets SIGTERM, and starts again with the next release, which has one more feature level.
    Upgrade,
    /// The process gets SIGTERM, and starts again with the release that it had at first.
    RollBack,
}

impl FaultKind {
    /// Whether the fault acts on the network paths between its targets and other hosts.
    pub fn is_on_paths(self) -> bool {
        use FaultKind::*;
        matches!(self, Partition | OneWayPartition | Delay | Jitter | Loss | Reset)
    }

    /// Whether the rest of the cluster must do without the fault's targets. A change of membership does not
    /// count, and neither does the loss of the coordinator alone.
    pub fn is_outage(self) -> bool {
        use FaultKind::*;
        matches!(
            self,
            Crash
                | Stop
                | Move
                | Upgrade
                | RollBack
                | Freeze
                | PowerLoss
                | FailedWrite
                | LostDisk
                | FullDisk
                | Partition
                | OneWayPartition
        )
    }

    /// Whether the fault destroys data that was already synced.
    pub fn is_damage(self) -> bool {
        matches!(self, Self::BitFlip | Self::Truncation | Self::LostDisk)
    }

    /// Whether the fault is a single event, with no duration.
    pub fn is_instant(self) -> bool {
        matches!(self, Self::Reset | Self::BitFlip | Self::Truncation | Self::Join | Self::Remove)
    }

    /// Whether the fault is a change of the cluster's membership, which the operator makes.
    pub fn is_on_members(self) -> bool {
        matches!(self, Self::Join | Self::Drain | Self::Remove)
    }

    /// Whether the fault needs the `by` key.
    pub fn takes_by(self) -> bool {
        matches!(
            self,
            Self::SlowDisk | Self::Delay | Self::Jitter | Self::ClockForward | Self::ClockBack
        )
    }

    /// Whether the fault needs the `rate` key.
    pub fn takes_rate(self) -> bool {
        matches!(self, Self::Loss | Self::ClockDrift)
    }

    /// Whether the fault makes a clock step or drift.
    pub fn is_on_clocks(self) -> bool {
        matches!(self, Self::ClockForward | Self::ClockBack | Self::ClockDrift)
    }

    /// Whether a client may be the fault's target, as well as a node.
    pub fn can_target_clients(self) -> bool {
        self.is_on_paths() || matches!(self, Self::Crash | Self::Freeze)
    }
}

impl fmt::Display for FaultKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(serde_json::json!(self).as_str().unwrap_or_default())
    }
}
