//! Bugs that tests plant, one at a time, to show that the simulator's checkers catch them.
//!
//! The code that a bug breaks tests [`Bug::is_planted`]. A release build has no way to plant a bug,
//! and compiles each such test to `false`.

/// A deliberate fault. Each variant describes what goes wrong while it is planted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bug {
    /// Appends count as durable without a sync.
    AcknowledgeBeforeSync,
    /// A resent batch is stored again.
    NoDuplicateCheck,
    /// A batch is stored though the batch before it was lost.
    NoGapCheck,
    /// A cursor resumes one sample late.
    ResumeLate,
    /// A subscription starts without waiting for its broker to catch up with the lanes' leaders, so a
    /// lagging replica takes the end of its own log for "now".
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
    /// Replay ignores which topics the user may read.
    ReplayIgnoresAcl,
    /// An idle lane is never asked to commit a mark: the empty entry that shows waiting subscriptions
    /// that the lane's time has moved on.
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
    /// Compaction drops the sample that clears a retained value while older values of its topic remain.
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
    /// An MQTT packet is sent before the session state that it depends on has been saved.
    SendBeforeSave,
    /// Nobody closes the MQTT sessions of a broker that has died.
    NoOrphans,
    /// A step that is sent again is stored again.
    RepeatedStep,
    /// A new leader decides from its state while committed entries still wait to be applied.
    LeadBeforeApplied,
    /// A retained write is stamped without regard to what other lanes have acknowledged.
    UnorderedRetained,
    /// Cluster time follows the wall clocks back, or stands still until they return.
    StalledClock,
    /// No gap is reported for acknowledged samples that were lost because the only replica that held
    /// them came back after a new leader was elected.
    SilentTruncation,
    /// A replica takes every restart for a loss of power.
    EveryRestartInDoubt,
    /// A subscription that joins another's scan of history in the middle of a page of batches misses the
    /// start of that page.
    LateJoinerSkips,
    /// A backup leaves out the last lane's samples.
    PartialBackup,
    /// A purge is confirmed before the lanes have committed the entries that hide the purged samples.
    EarlyPurge,
    /// A seek is confirmed, and leaves the cursor where it was.
    IdleSeek,
    /// A change to a user never reaches the connections that are open.
    StaleGrants,
    /// A broker does not hold a user's clients to their shared rate limit.
    NoRateLimit,
    /// An event stream ignores `Last-Event-ID`.
    NoLastEventId,
    /// A restarted replica, whose log may have lost its end, does not wait for every voter's Raft pre-vote.
    NoUnanimousPreVote,
    /// A leaving store leaves the replica set although the node that will replace it is not ready.
    NoSuccessor,
    /// A leaving node is forgotten while it may still have a vote.
    ForgottenVoter,
    /// When a new leader's entries replace a log's whole newest segment, the log appends to the segment
    /// before, although a repair may be waiting for that segment to be closed.
    LostSegmentRoll,
    /// The maintenance worker never pauses for a former store to discard its replicas.
    NoMaintenancePause,
    /// A delayed heartbeat sets cluster time back.
    LateHeartbeat,
    /// A small rise of the wall clocks' median leaves cluster time's lead whole, so that time jumps ahead.
    LeadOutlivesRise,
    /// Cluster time follows a clock that has jumped, when too few other clocks have been heard to outvote it.
    FollowsLoneClock,
    /// A shared group numbers its reports of gaps by its tickets, so a new coordinator may repeat a number.
    ReusedLossNumbers,
    /// A new store asks nobody for history until its log names its peers.
    NoRepairPeers,

    /// A subscription that waited for memory is never told that there is some.
    NoMemoryWakeUp,
    /// A subscription that was left out of live matching rejoins it without reading what it missed.
    ParkedSkips,
    /// A replay begins without waiting until its replica has all that is committed.
    UnfencedReplay,
    /// Eviction at the storage limit takes samples that a durable subscription or group awaits.
    EvictsAwaited,
    /// History's age is measured in cluster time, so a forward jump of the clocks removes samples early.
    AgeFollowsJumps,
    /// A node links to any peer, whether or not the cluster map lists the peer's key.
    AnyNodeKey,
    /// A node goes on dialling a peer at its old address.
    StaleAddress,
    /// A replica answers a read of a key without making sure that it has all that is committed.
    StaleKeyReads,
    /// A leader judges conditions and ids without regard to the writes that it has proposed and not
    /// yet applied.
    NoPendingWrites,
    /// A new leader does not know the ids that earlier leaders stored.
    ForgottenIds,
    /// A schedule that has fired stays pending at the next leader.
    RepeatedSchedule,
    /// A schedule fires before it is due.
    EarlySchedule,
    /// A shared group retries a sample without waiting for its back-off or its member's delay.
    EarlyRetry,
    /// A new group coordinator ignores the saved attempts and due times.
    ForgottenRetries,
    /// A lane does not record which dead letters have been redriven.
    RepeatedRedrive,
    /// A new holder takes its keys for current before they have reached the last holder's last step.
    StaleKeys,
    /// A reset leaves a stage's keys as they are.
    KeysSurviveReset,
    /// A follower of a stage's keys is not told that changes which it has yet to read are gone.
    SilentChangelogGap,
}

#[cfg(debug_assertions)]
thread_local! {
    static PLANTED: std::cell::Cell<Option<Bug>> = const { std::cell::Cell::new(None) };
}

impl Bug {
    /// Plants the bug for the rest of this thread's life, in place of any other.
    #[cfg(debug_assertions)]
    pub fn plant(self) {
        PLANTED.set(Some(self));
    }

    /// Whether this thread has planted the bug. Always false in a release build.
    #[inline]
    pub fn is_planted(self) -> bool {
        #[cfg(debug_assertions)]
        return PLANTED.get() == Some(self);
        #[cfg(not(debug_assertions))]
        false
    }
}
