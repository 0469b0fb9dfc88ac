//! Checks what a publisher claims to have received, since its lane will stamp above that.

use std::collections::BTreeMap;

use tidings_protocol::wire::LinkId;
use tidings_protocol::{Stamp, Timestamp};
use tidings_replication::Round;

use crate::feed::Intake;

pub enum Finding {
    Credible,
    /// The lane that should have issued the stamp is being asked.
    Awaited,
    NeverIssued,
}

/// For each link, a stamp from the future and the barrier that will tell whether it exists.
#[derive(Debug, Default)]
pub struct Doubts(BTreeMap<LinkId, (Stamp, Round)>);

impl Doubts {
    pub fn examine(
        &mut self,
        link: LinkId,
        past: Stamp,
        intake: &mut Intake,
        now: Timestamp,
    ) -> Finding {
        let source = past.lane();
        if source.index() >= intake.lanes() {
            return Finding::NeverIssued;
        }
        if past.time() <= now.max(intake.head(source)) {
            return Finding::Credible;
        }
        match self.0.get(&link) {
            Some(&(doubted, round)) if doubted == past && intake.reached(source) >= round => {
                return Finding::NeverIssued;
            }
            Some(&(doubted, _)) if doubted == past => {}
            _ => _ = self.0.insert(link, (past, intake.barrier(source))),
        }
        Finding::Awaited
    }

    pub fn forget(&mut self, link: LinkId) {
        self.0.remove(&link);
    }
}
