//! A sample on its way from a subscription's queue to the application.

use std::sync::Arc;

use bytes::Bytes;
use tidings_protocol::{
    Cursor, Ledger, Order, Priority, PublisherId, Record, Records, Reliability, Stamp, Timestamp,
    Track,
};

/// One received sample. Its reliability and order are as delivered.
#[derive(Clone, Debug)]
pub struct Arrival {
    pub encoded: Bytes,
    pub publisher: PublisherId,
    pub sequence: u64,
    pub origin: Timestamp,
    pub priority: Priority,
    pub reliability: Reliability,
    pub order: Order,
    pub track: Track,
    pub stamp: Option<Stamp>,
}

impl Arrival {
    pub fn record(&self) -> Record<'_> {
        Records(&self.encoded).next().expect("the record was decoded once").0
    }

    /// It is done without being handed over.
    pub fn pass(&self, ledger: &mut Ledger) {
        self.stamp.inspect(|&stamp| ledger.acknowledge(stamp, self.track));
    }
}

/// A sample as it leaves the core.
#[derive(Clone, Debug)]
pub struct Handed {
    arrival: Arrival,
    /// What was executed when it was handed over.
    before: Arc<Cursor>,
    /// Whether everything before it in its track was executed by then.
    is_next: bool,
}

impl std::ops::Deref for Handed {
    type Target = Arrival;

    fn deref(&self) -> &Arrival {
        &self.arrival
    }
}

impl Handed {
    pub fn new(arrival: Arrival, ledger: &Ledger) -> Self {
        let is_next = arrival.stamp.is_some_and(|stamp| ledger.is_next(stamp, arrival.track));
        Self { arrival, before: ledger.executed().clone(), is_next }
    }

    /// The cursor as it will be once this sample is done.
    pub fn cursor(&self) -> Cursor {
        let mut cursor = Cursor::clone(&self.before);
        if let Some(stamp) = self.stamp {
            cursor.past = cursor.past.max(self.stamp);
            let after = if self.is_next { Timestamp::START } else { stamp.time().previous() };
            cursor.finish(stamp.lane(), self.track, after, stamp.time());
        }
        cursor
    }
}
