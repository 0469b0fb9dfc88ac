//! Runs the scenario's purges, seeks, deletions, redrives, changes to users, backups and finalizing for the
//! operator, with the same requests that the library makes.
//!
//! In this file `now` counts from when publishing began, and `moment` is the client core's monotonic clock.

use std::time::Duration;

use tidings_client_core::{Core, Error, GroupIntent, Item, Membership, Request, ResponseSlot};
use tidings_protocol::access::{Effect, Rights, UserChange};
use tidings_protocol::wire::{BackupPart, ClusterChange, ControlRequest, ControlResponse, Start};
use tidings_protocol::{Moment, Setting, SubscriptionId, Timestamp};

use crate::history::RunRecord;
use crate::scenario::{Action, ActionKind, Scenario};
use crate::world::releases::NEXT_RELEASE;

/// How long the operator waits before it repeats a request that failed.
pub const RETRY_DELAY: Duration = Duration::from_millis(100);

/// What will end the request in flight.
enum Awaited {
    /// The response to a control request.
    Response(ResponseSlot),
    /// A request about a durable subscription takes the form of a subscription, which ends when the
    /// request is done.
    End(SubscriptionId),
}

/// Runs the scenario's actions one at a time, and retries each until it is confirmed.
#[derive(Default)]
pub struct ActionRunner {
    /// The index of the first action that has not been confirmed.
    next: usize,
    awaited: Option<Awaited>,
    retry_at: Duration,
    last_error: Option<Error>,
    /// The parts of the backup that have come so far.
    backup: Vec<u8>,
}

impl ActionRunner {
    pub fn last_error(&self) -> Option<&Error> {
        self.last_error.as_ref()
    }

    pub fn backup(&self) -> &[u8] {
        &self.backup
    }

    /// Advances the actions as far as possible. Returns when the next action or retry is due, or
    /// `None` while a request is in flight or once all are done.
    pub fn act(
        &mut self,
        core: &mut Core,
        scenario: &Scenario,
        history: &mut RunRecord,
        now: Duration,
        moment: Moment,
    ) -> Option<Duration> {
        loop {
            let action = scenario.actions.get(self.next)?;
            if self.awaited.is_none() {
                if now < action.at.0.max(self.retry_at) {
                    return Some(action.at.0.max(self.retry_at));
                }
                if !is_possible(action, history) {
                    return Some(now + RETRY_DELAY);
                }
                history.actions[self.next].began_at.get_or_insert(now);
                self.awaited = Some(begin(action, core, scenario));
            }
            let outcome = self.poll(action, core, moment)?;
            self.awaited = None;
            match outcome {
                Err(error) if !is_already_done(action, &error) => {
                    self.retry_at = now + RETRY_DELAY;
                    self.last_error = Some(error);
                    if action.kind == ActionKind::Backup {
                        self.backup.clear();
                    }
                }
                _ => {
                    history.actions[self.next].ended_at = Some(now);
                    self.next += 1;
                }
            }
        }
    }

    /// The action's result, or `None` while it goes on. This sends any follow-up request.
    fn poll(
        &mut self,
        action: &Action,
        core: &mut Core,
        moment: Moment,
    ) -> Option<Result<(), Error>> {
        let response = match self.awaited.as_ref()? {
            Awaited::Response(reply) => reply.get()?.clone(),
            &Awaited::End(id) => loop {
                if let Item::End(end) = core.next(id, || moment)? {
                    core.unsubscribe(id);
                    return Some(end);
                }
            },
        };
        // A purge first asks for the time at which it ends, and a backup comes in parts.
        let request = match response {
            Ok(ControlResponse::Now(now)) => {
                ControlRequest::Configure(Setting::Purge(action.target.clone(), now))
            }
            Ok(ControlResponse::Backup { bytes, next, .. }) => {
                self.backup.extend(bytes);
                let Some(part) = next else { return Some(Ok(())) };
                ControlRequest::Backup(part)
            }
            other => return Some(other.map(drop)),
        };
        self.awaited = Some(Awaited::Response(core.start_request(request).1));
        None
    }
}

/// Whether the action can begin. A durable subscription can be moved or deleted, and a group redriven,
/// only once a subscriber has created it.
fn is_possible(action: &Action, history: &RunRecord) -> bool {
    let mut made =
        history.subscriptions.iter().filter(|subscription| subscription.confirmed_at.is_some());
    !(action.kind.is_on_durable() || action.kind == ActionKind::Redrive)
        || made.any(|subscription| {
            subscription
                .subscriber
                .member
                .as_ref()
                .is_some_and(|member| member.name() == action.target)
        })
}

/// Whether the error only shows that an earlier copy of the request, sent before a failover, has
/// done the work.
fn is_already_done(action: &Action, error: &Error) -> bool {
    matches!(action.kind, ActionKind::Revoke | ActionKind::Deny | ActionKind::Delete)
        && error.to_string().contains("there is no")
}

/// Sends the action's first request, and returns what to wait for.
fn begin(action: &Action, core: &mut Core, scenario: &Scenario) -> Awaited {
    let mut ask = |request| Awaited::Response(core.start_request(request).1);
    let (purpose, start) = match action.kind {
        ActionKind::Purge => return ask(ControlRequest::Now),
        ActionKind::Backup => return ask(ControlRequest::Backup(BackupPart::Begin)),
        ActionKind::Finalize => {
            return ask(ControlRequest::ChangeCluster(ClusterChange::Finalize(
                NEXT_RELEASE.newest,
            )));
        }
        ActionKind::Revoke => {
            let user = scenario.user_named(&action.target).expect("the scenario was validated");
            return ask(ControlRequest::Configure(Setting::User(
                user,
                UserChange::Revoke(Timestamp::START),
            )));
        }
        ActionKind::Deny => {
            let table =
                scenario.keyed_client_named(&action.target).expect("the scenario was validated");
            let user = table.user_name().expect("the scenario was validated");
            let denial =
                UserChange::Rights(Effect::Deny, Rights::default().publish(table.fired_pattern()));
            return ask(ControlRequest::Configure(Setting::User(user, denial)));
        }
        ActionKind::Redrive => (GroupIntent::Redrive(None), Start::Now),
        ActionKind::SeekToStart => (GroupIntent::Seek(None), Start::Since(Timestamp::START)),
        ActionKind::SeekToNow => (GroupIntent::Seek(None), Start::Now),
        ActionKind::Delete => (GroupIntent::Delete(None), Start::Now),
    };
    let membership = Some(Membership { name: action.target.clone(), intent: purpose });
    let request = Request { membership, start, ..Request::new(vec!["#".into()]) };
    Awaited::End(core.subscribe(request).expect("the scenario was validated"))
}
