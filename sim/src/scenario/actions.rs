//! What the operator does to history, names and users while a scenario runs.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};
use tidings_protocol::topic::Pattern;

use super::{Problem, Scenario, Span, Subscriber, require};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ActionKind {
    /// The target is a pattern.
    Purge,
    /// The target of this and the next two is a durable subscription, whose subscriber then joins again.
    SeekToStart,
    SeekToNow,
    Delete,
    /// The target is a subscriber that signs in as a user.
    Revoke,
    /// After the run, the backup is restored onto a new node and replayed.
    Backup,
}

impl ActionKind {
    pub fn is_on_name(self) -> bool {
        matches!(self, Self::SeekToStart | Self::SeekToNow | Self::Delete)
    }
}

impl fmt::Display for ActionKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(serde_json::json!(self).as_str().unwrap_or_default())
    }
}

/// Actions are made one at a time, in the order written. One that fails is tried again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Action {
    pub at: Span,
    pub kind: ActionKind,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub target: String,
}

impl Scenario {
    /// The user that a table of subscribers signs in as, if it is denied something.
    pub fn user_of(&self, wants: &Subscriber) -> Option<String> {
        let is_same = |table: &Subscriber| {
            (&table.patterns, &table.denied) == (&wants.patterns, &wants.denied)
        };
        let place = self.subscribers.iter().position(is_same)?;
        (!wants.denied.is_empty()).then(|| format!("reader-{place}"))
    }

    /// The user of the subscriber with this name, such as `s1`.
    pub fn user_named(&self, subscriber: &str) -> Option<String> {
        self.each_subscriber()
            .find(|(name, _)| name == subscriber)
            .and_then(|(_, wants)| self.user_of(wants))
    }
}

pub(super) fn validate(scenario: &Scenario) -> Result<(), Problem> {
    let mut taken = BTreeSet::new();
    for (n, Action { at, kind, target }) in scenario.actions.iter().enumerate() {
        let check =
            |holds, key: &str, reason: &str| require(holds, format!("action.{n}.{key}"), reason);
        check(*at < scenario.duration, "at", "must be before the end")?;
        match kind {
            ActionKind::Purge => {
                if let Err(error) = Pattern::parse(target, &scenario.node.limits) {
                    check(false, "target", &format!("must be a pattern: {error}"))?;
                }
                check(
                    !target.starts_with("$dead") && !target.starts_with("$mqtt"),
                    "target",
                    "must be a pattern of the publishers' topics",
                )?;
            }
            ActionKind::Revoke => {
                check(
                    scenario.user_named(target).is_some(),
                    "target",
                    "must be a subscriber that has `denied`, such as s1",
                )?;
            }
            ActionKind::Backup => {
                check(target.is_empty(), "target", "backup takes no `target`")?;
                check(taken.insert(None), "kind", "a scenario takes one backup at most")?;
            }
            ActionKind::SeekToStart | ActionKind::SeekToNow | ActionKind::Delete => {
                let members =
                    scenario.each_subscriber().filter_map(|(_, wants)| wants.member.as_ref());
                let holders = members.filter(|member| member.durable.as_ref() == Some(target));
                check(
                    holders.count() == 1,
                    "target",
                    "must be a durable subscription that one subscriber uses",
                )?;
                check(taken.insert(Some(target)), "target", "a name takes one action at most")?;
            }
        }
    }
    Ok(())
}
