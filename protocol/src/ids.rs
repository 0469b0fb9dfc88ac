//! The names of things on the wire.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident($inner:ty), $format:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, $format, self.0)
            }
        }
    };
}

id!(
    /// Drawn at random when a cluster is founded.
    ClusterId(u32), "{:08x}"
);
id!(
    /// A node within its cluster, from 1. It is also the node's id in every Raft group.
    NodeId(u32), "{}"
);
id!(
    /// A lane within its cluster, from 0.
    LaneId(u8), "{}"
);
id!(
    /// Drawn at random by a client, and kept across failovers.
    PublisherId(u128), "{:032x}"
);
id!(
    /// A subscription within its connection.
    SubscriptionId(u64), "{}"
);

impl PublisherId {
    /// The id of a named publisher: the name's 128-bit FNV-1a hash.
    #[doc(hidden)]
    pub fn named(name: &str) -> Self {
        let step = |hash: u128, byte: u8| (hash ^ u128::from(byte)).wrapping_mul((1 << 88) + 0x13b);
        Self(name.bytes().fold(0x6c62272e_07bb0142_62b82175_6295c58d, step))
    }

    /// The lane of a publisher that has a name.
    #[doc(hidden)]
    pub fn home(self, lanes: u8) -> LaneId {
        LaneId((self.0 % u128::from(lanes)) as u8)
    }
}

impl LaneId {
    /// The lanes of a cluster that has `count` of them.
    pub fn all(count: u8) -> impl ExactSizeIterator<Item = Self> {
        (0..count).map(Self)
    }

    /// The lane's place in a list with one item per lane.
    pub fn index(self) -> usize {
        self.0.into()
    }
}
