//! Lanes take turns at the nanoseconds, so that no two batches' stamps interleave, and a reader can
//! merge lanes a whole batch at a time.
//!
//! Cluster time is cut into short *slots*, which go to the lanes in rotation. A lane stamps samples
//! only with times in its own slots.

use tidings_protocol::{Batch, LaneId, SLOT_NANOSECONDS, Timestamp};

const _: () =
    assert!(Batch::MAX_SAMPLES as u64 <= SLOT_NANOSECONDS, "a slot is long enough for any batch");

/// The times that one lane may give to samples.
#[derive(Clone, Copy, Debug)]
pub struct Slots {
    pub lane: LaneId,
    /// How many lanes the cluster has.
    pub lanes: u8,
}

impl Slots {
    /// The first time from `earliest` at which `count` samples fit one of the lane's slots.
    pub fn first_fit(self, earliest: Timestamp, count: u32) -> Timestamp {
        let cycle = SLOT_NANOSECONDS * u64::from(self.lanes);
        let slot = earliest.0 - earliest.0 % cycle + SLOT_NANOSECONDS * u64::from(self.lane.0);
        let start = slot.max(earliest.0);
        Timestamp(if start + u64::from(count) <= slot + SLOT_NANOSECONDS {
            start
        } else {
            slot + cycle
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_lies_within_a_slot_of_its_own_lane() {
        let slots = Slots { lane: LaneId(1), lanes: 3 };
        let cases = [(0, 1), (20_000, 100), (32_700, 68), (32_700, 69), (40_000, 16_384)];
        let times = cases.map(|(earliest, count)| slots.first_fit(Timestamp(earliest), count).0);
        assert_eq!(times, [16_384, 20_000, 32_700, 65_536, 65_536]);
    }
}
