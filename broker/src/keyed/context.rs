//! What a lane's leader must know of its node in order to decide on keyed writes.

use std::sync::Arc;

use tidings_protocol::Settings;

use crate::history::AgeLag;

/// The node's knowledge as of the present turn.
#[derive(Debug, Default)]
pub struct KeyedContext {
    /// The policies, which say how long ids are remembered, and the users, whose schedules fire.
    pub settings: Arc<Settings>,
    pub users_certainty: UsersCertainty,
    /// Ids age as history does, so an outage or a jump of the clocks forgets none early.
    pub age_lag: AgeLag,
    /// Whether samples can be stored. Schedules wait while they cannot.
    pub has_storage: bool,
}

/// How far a node can rely on its copy of the users.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum UsersCertainty {
    /// The node has not caught up with the coordinator since it started, so its copy may be very old.
    #[default]
    Unknown,
    /// The node has lost touch with the coordinator. What its copy allows counts, but no denial is final.
    Stale,
    /// The node follows the coordinator's log.
    Current,
}
