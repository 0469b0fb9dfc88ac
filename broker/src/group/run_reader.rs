//! Takes a run that delivery has sent to a group apart into runs of one sample each.

use bytes::Bytes;
use tidings_protocol::wire::redriven_record;
use tidings_protocol::{Batch, Records, Run};

/// A run that is being taken apart into single samples.
#[derive(Debug)]
pub struct RunReader {
    run: Run,
    next_index: u32,
    /// Where the sample at `next_index` starts in the run's body.
    next_offset: usize,
}

impl RunReader {
    pub fn new(run: Run) -> Self {
        Self { run, next_index: 0, next_offset: 0 }
    }

    pub fn is_used_up(&self) -> bool {
        self.next_index == self.run.len()
    }

    /// What the whole run takes from its subscription's flow-control window.
    pub fn cost(&self) -> u32 {
        self.run.cost()
    }

    /// A run of only the next sample, or `None` once all are taken. For a redriven copy it has the
    /// sample that the copy gives back.
    pub fn next_sample(&mut self) -> Option<Run> {
        let run = &self.run;
        let (record, encoded) = Records(&run.batch.body[self.next_offset..]).next()?;
        // A copy, so that one open sample does not keep its whole block in memory.
        let body = Bytes::copy_from_slice(redriven_record(&record).unwrap_or(encoded));
        let indexes = Some(vec![run.offset(self.next_index)]);
        self.next_index += 1;
        self.next_offset += encoded.len();
        Some(Run { batch: Batch { body, ..run.batch }, stamp: run.stamp, indexes })
    }
}
