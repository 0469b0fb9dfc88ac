//! Tracks the acknowledgements and refusals that a member of a durable subscription or group makes, until
//! the cluster confirms that it has saved them.

use std::time::Duration;

use tidings_client_core::{Core, Delivered, PendingConfirmation};
use tidings_protocol::SubscriptionId;

use crate::history::{Acknowledgement, RefusedAttempt, SubscriptionLog};

/// The acknowledgements that await confirmation, each with its index in the subscription's log.
#[derive(Default)]
pub struct UnconfirmedAcks(Vec<(usize, PendingConfirmation)>);

impl UnconfirmedAcks {
    /// Logs the acknowledgement of the sample `id`, as unconfirmed. `awaited` is the client core's handle
    /// for the confirmation, without which the acknowledgement stays unconfirmed.
    pub fn record(
        &mut self,
        awaited: Option<PendingConfirmation>,
        id: usize,
        delivered: &Delivered,
        subscription: &mut SubscriptionLog,
        at: Duration,
    ) {
        let role = delivered.role;
        if let Some(awaited) = awaited {
            self.0.push((subscription.acknowledgements.len(), awaited));
        }
        subscription.acknowledgements.push(Acknowledgement { id, role, at, is_confirmed: false });
    }

    /// Marks the acknowledgements that have been confirmed, and forgets all that have an outcome.
    pub fn poll_outcomes(
        &mut self,
        core: &mut Core,
        id: SubscriptionId,
        acknowledgements: &mut [Acknowledgement],
    ) {
        self.0.retain(|&(index, awaited)| {
            let outcome = core.subscriptions.outcome(id, awaited);
            acknowledgements[index].is_confirmed = outcome == Some(Ok(()));
            outcome.is_none()
        });
    }
}

/// The refusals that await confirmation, each with its index in the subscription's log.
#[derive(Default)]
pub struct UnconfirmedRefusals(Vec<(usize, PendingConfirmation)>);

impl UnconfirmedRefusals {
    /// Logs the refusal. `awaited` is the client core's handle for its confirmation.
    pub fn record(
        &mut self,
        awaited: Option<PendingConfirmation>,
        refusal: RefusedAttempt,
        refusals: &mut Vec<RefusedAttempt>,
    ) {
        self.0.extend(awaited.map(|awaited| (refusals.len(), awaited)));
        refusals.push(refusal);
    }

    /// Notes the time of each refusal that has been confirmed, and forgets all that have an outcome.
    pub fn poll_outcomes(
        &mut self,
        core: &mut Core,
        id: SubscriptionId,
        refusals: &mut [RefusedAttempt],
        now: Duration,
    ) {
        self.0.retain(|&(index, awaited)| {
            let outcome = core.subscriptions.outcome(id, awaited);
            refusals[index].confirmed_at = (outcome == Some(Ok(()))).then_some(now);
            outcome.is_none()
        });
    }
}
