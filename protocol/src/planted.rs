//! Bugs that tests plant, one at a time, to show that the simulator's checkers catch them.
//!
//! A release build has no way to plant one, and compiles each test for one to `false`.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bug {
    /// Appends count as durable without a sync.
    AcknowledgeBeforeSync,
    /// A resent batch is stored again.
    NoDuplicateCheck,
    /// A batch is stored though the one before it was lost.
    NoGapCheck,
    /// A cursor resumes one sample late.
    ResumeLate,
    /// A replica that has been left behind is not fenced off: it takes its own log for "now".
    NoReadFencing,
    /// A report of progress is believed before the samples that it covers have arrived.
    EarlyProgress,
    /// Acknowledging a sample also passes the unacknowledged ones before it.
    CursorAhead,
    /// A sample that was sent is reported as not stored.
    WithdrawSent,
    /// Lifespans never end.
    NoExpiry,
    /// Replay ignores the filter.
    UnfilteredReplay,
    /// Replay ignores what the user may read.
    UnscreenedReplay,
    /// Idle lanes are never marked for a reader that waits on them.
    NoMarks,
    /// A lane stamps a sample without regard to what its publisher had received.
    NoCausalWait,
    /// Ordered samples leave without waiting for the other lanes.
    NoWatermark,
    /// A publisher that has lost its name goes on storing.
    NoNameFencing,
    /// History is removed though a durable subscription or group still needs it.
    NoPins,
    /// A reader is not told of history that is gone.
    SilentGap,
    /// A tombstone goes while older values of its topic remain.
    EarlyTombstone,
    /// Samples of one key are worked on at the same time.
    NoKeyOrder,
    /// A holder that has been replaced still saves its cursor.
    NoHolderFencing,
    /// What is read from history is not checked.
    NoChecksums,
    /// A subscription is confirmed before its broker's feed carries what it wants.
    StaleInterest,
    /// A lane does not record the packet ids of QoS 2 samples.
    NoPacketIds,
    /// An MQTT packet leaves before what it rests on has been saved.
    SendBeforeSave,
    /// Nobody closes the sessions of a broker that has died.
    NoOrphans,
    /// A step that is sent again is stored again.
    RepeatedStep,
}

#[cfg(debug_assertions)]
thread_local! {
    static PLANTED: std::cell::Cell<Option<Bug>> = const { std::cell::Cell::new(None) };
}

impl Bug {
    /// For the rest of this thread's life.
    #[cfg(debug_assertions)]
    pub fn plant(self) {
        PLANTED.set(Some(self));
    }

    #[inline]
    pub fn is_planted(self) -> bool {
        #[cfg(debug_assertions)]
        return PLANTED.get() == Some(self);
        #[cfg(not(debug_assertions))]
        false
    }
}
