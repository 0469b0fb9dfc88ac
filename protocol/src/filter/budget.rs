//! A bound on what one filter may spend on one sample, so that no pair of them can stall a broker.

use std::cell::Cell;

/// A step is about one byte looked at.
const BASE_STEPS: usize = 1 << 20;
const STEPS_PER_PAYLOAD_BYTE: usize = 8;

/// The steps that are left. `None` once they have run out.
#[derive(Debug)]
pub struct Budget(Cell<Option<usize>>);

impl Budget {
    pub fn for_payload(bytes: usize) -> Self {
        Self(Cell::new(Some(BASE_STEPS + STEPS_PER_PAYLOAD_BYTE * bytes)))
    }

    /// `None` if the work must not be done.
    pub fn spend(&self, steps: usize) -> Option<()> {
        self.0.set(self.0.get().and_then(|left| left.checked_sub(steps)));
        self.0.get().map(drop)
    }

    pub fn has_run_out(&self) -> bool {
        self.0.get().is_none()
    }
}
