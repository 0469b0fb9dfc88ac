//! Enforces each user's quota on the rate of publishing, with room for bursts.
//!
//! This is the generic cell rate algorithm (GCRA). The client library uses it to slow itself down,
//! and brokers and gateways to enforce the quota.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Grant;
use crate::Moment;

/// For each user with a rate quota, the moment at which its samples so far would have been sent if
/// they had kept exactly to the rate.
#[derive(Debug, Default)]
pub struct RateLimiters {
    due: BTreeMap<String, Moment>,
    /// An identity provider may have any number of users. So once there are more entries than this, those
    /// that have passed are dropped.
    prune_above: usize,
}

impl RateLimiters {
    /// How far ahead of its rate a publisher may be.
    pub const BURST: Duration = Duration::from_secs(1);

    /// When the user may publish again, or `None` if it may publish now. A user must wait while its samples
    /// so far would take `burst` or more beyond `now` to send at its rate.
    pub fn throttled_until(&self, grant: &Grant, burst: Duration, now: Moment) -> Option<Moment> {
        // An entry may outlast the user's rate limit, and then no longer counts.
        grant.quotas.rate?;
        let due = *self.due.get(&grant.user)?;
        let allowed_at = due - burst + Duration::from_nanos(1);
        (allowed_at > now).then_some(allowed_at)
    }

    /// Charges `count` published samples to the user's rate.
    pub fn charge(&mut self, grant: &Grant, count: u32, now: Moment) {
        if let Some(rate) = grant.quotas.rate {
            if self.due.len() > self.prune_above {
                self.due.retain(|_, due| *due > now);
                self.prune_above = 2 * self.due.len() + 64;
            }
            let due = self.due.entry(grant.user.clone()).or_default();
            *due = now.max(*due) + Duration::from_secs(count.into()) / rate;
        }
    }
}
