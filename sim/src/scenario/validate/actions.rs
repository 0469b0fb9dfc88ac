//! Validates a scenario's `[[action]]` tables.

use std::collections::BTreeSet;

use tidings_protocol::topic::Pattern;

use super::problem::{Problem, require};
use crate::scenario::{Action, ActionKind, Scenario};

/// Checks that each action begins in time and has a target that suits its kind. There may be one backup,
/// and one action on each durable subscription.
pub(super) fn validate(scenario: &Scenario) -> Result<(), Problem> {
    // The durable subscriptions that have an action, and `None` once there is a backup.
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
                    "must be a subscriber that has `denied`, such as s1, or a keyed client that has `user`",
                )?;
            }
            ActionKind::Deny => {
                let has_user = scenario.keyed_client_named(target).is_some_and(|table| table.user);
                check(has_user, "target", "must be a keyed client that has `user`, such as k1")?;
            }
            ActionKind::Redrive => {
                let mut members =
                    scenario.subscribers.iter().filter_map(|table| table.member.as_ref());
                let is_group = members.any(|member| member.group.as_ref() == Some(target));
                check(is_group, "target", "must be a shared group")?;
                let has_room = scenario.node.history.limit.is_none();
                check(has_room, "kind", "a redrive cannot be checked under a storage limit")?;
            }
            ActionKind::Finalize => {
                check(target.is_empty(), "target", "finalize takes no `target`")?
            }
            ActionKind::Backup => {
                check(target.is_empty(), "target", "backup takes no `target`")?;
                check(taken.insert(None), "kind", "a scenario takes one backup at most")?;
                let mut earlier = scenario.actions[..n].iter();
                check(
                    earlier.all(|action| action.kind != ActionKind::Finalize),
                    "kind",
                    "a backup must come before finalize, since this release restores it",
                )?;
            }
            ActionKind::SeekToStart | ActionKind::SeekToNow | ActionKind::Delete => {
                let members = scenario
                    .each_subscriber()
                    .filter_map(|(_, subscriber)| subscriber.member.as_ref());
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
