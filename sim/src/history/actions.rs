//! What the operator did.

use std::time::Duration;

use super::{History, Reading};
use crate::scenario::{Action, ActionKind};

/// The action took effect at some time between its beginning and its end.
#[derive(Clone, Debug)]
pub struct ActionLog {
    pub plan: Action,
    /// When it was first asked for.
    pub began_at: Option<Duration>,
    /// When it was confirmed.
    pub ended_at: Option<Duration>,
}

impl History {
    /// The actions of one kind that have begun.
    pub fn begun(&self, kind: ActionKind) -> impl Iterator<Item = &ActionLog> {
        self.actions
            .iter()
            .filter(move |action| action.plan.kind == kind && action.began_at.is_some())
    }

    /// The seek or deletion that is planned for the reading's name.
    pub fn action_on_name(&self, reading: &Reading) -> Option<&ActionLog> {
        let name = reading.wants.member.as_ref()?.name();
        self.actions
            .iter()
            .find(|action| action.plan.kind.is_on_name() && action.plan.target == name)
    }
}
