//! Takes an agent's name, and keeps it by renewing its lease.

use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use tidings_client::{Client, Entry, Error, Stamp};
use tidings_graph::documents::{Lease, lease_key};
use tokio::sync::watch;
use tokio::time::sleep;

use super::bucket::{REQUEST_TIMEOUT, bucket, replace};
use crate::plan::Log;

/// An agent that has not renewed its lease for this long counts as dead.
const TTL: Duration = Duration::from_secs(2);
const RENEW_EVERY: Duration = Duration::from_millis(400);
/// A renewal that is this far from the last shows that the agent, or the cluster, has stalled.
const STALL: Duration = Duration::from_millis(1300);
/// After a stall or a start, the other agents get this long to renew or take their leases.
pub const GRACE: Duration = Duration::from_millis(1200);
/// How often a lease is read while it is not known whether its agent lives.
const POLL_EVERY: Duration = Duration::from_millis(50);

/// The time in which this agent's contact with the cluster has been good. Outside it, a missing lease
/// may be the cluster's fault and says nothing of its agent.
#[derive(Clone, Copy, Debug)]
pub struct Contact {
    from: Instant,
    until: Instant,
}

impl Contact {
    pub fn is_steady(&self, now: Instant) -> bool {
        self.from <= now && now < self.until
    }

    fn renew(&mut self, now: Instant) {
        if now >= self.until {
            self.from = now + GRACE;
        }
        self.until = now + STALL;
    }
}

/// An agent's hold on its name.
pub struct Tenure {
    client: Client,
    name: String,
    instance: String,
    /// The revision of the lease. `None` once it is known to have expired.
    revision: Option<Stamp>,
    contact: watch::Sender<Contact>,
}

impl Tenure {
    /// Takes the name, unless a live agent has it. A lease that nobody renews is taken over.
    pub async fn take(client: &Client, name: &str, lease: &Lease) -> Result<Option<Self>, Error> {
        let key = lease_key(name);
        let mut first_seen = None;
        loop {
            let entry = bucket(client).get(&key).await?;
            if let Some(entry) = entry.as_ref().filter(|entry| may_live(entry, lease)) {
                let (revision, at) = *first_seen.get_or_insert((entry.revision, Instant::now()));
                if revision != entry.revision {
                    return Ok(None);
                }
                if at.elapsed() < STALL {
                    sleep(POLL_EVERY).await;
                    continue;
                }
            }
            let revision =
                match replace(client, &key, lease, entry.map(|it| it.revision))?.ttl(TTL).await {
                    Err(Error::Conflict(_) | Error::Unreachable(_) | Error::OutcomeUnknown(_)) => {
                        continue;
                    }
                    stored => stored?,
                };
            let now = Instant::now();
            return Ok(Some(Self {
                client: client.clone(),
                name: name.to_owned(),
                instance: lease.instance.clone(),
                revision: Some(revision),
                contact: watch::Sender::new(Contact { from: now, until: now + STALL }),
            }));
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn contact(&self) -> watch::Receiver<Contact> {
        self.contact.subscribe()
    }

    /// Renews the lease as `lease` has it, until another process has the name or the user is denied.
    pub async fn keep(mut self, mut lease: watch::Receiver<Lease>, log: Log) -> Error {
        let mut is_failing = false;
        loop {
            let current = lease.borrow_and_update().clone();
            match self.renew(&current, &log).await {
                Ok(()) => is_failing = false,
                Err(error @ (Error::Fenced(_) | Error::Denied(_))) => return error,
                Err(_) if is_failing => {}
                Err(error) => {
                    is_failing = true;
                    log(&format!("cannot renew the lease, and goes on with what it runs: {error}"));
                }
            }
            tokio::select! {
                () = sleep(RENEW_EVERY) => {}
                Ok(()) = lease.changed() => {}
            }
        }
    }

    async fn renew(&mut self, lease: &Lease, log: &Log) -> Result<(), Error> {
        let key = lease_key(&self.name);
        loop {
            match replace(&self.client, &key, lease, self.revision)?.ttl(TTL).await {
                Err(Error::Conflict(_)) => {}
                stored => {
                    self.revision = Some(stored?);
                    self.contact.send_modify(|contact| contact.renew(Instant::now()));
                    return Ok(());
                }
            }
            let entry = bucket(&self.client).get(&key).timeout(REQUEST_TIMEOUT).await?;
            match entry.as_ref().map(Entry::json::<Lease>) {
                Some(Ok(other)) if other.instance != self.instance => {
                    return Err(Error::Fenced(format!(
                        "process {} on {:?} has taken the name {:?} while this agent was silent",
                        other.pid, other.host, self.name
                    )));
                }
                Some(_) => {}
                None => log("the lease had expired, so operators may have moved to other agents"),
            }
            self.revision = entry.map(|entry| entry.revision);
        }
    }
}

/// Deletes the lease if it is still this process's, so that nobody waits for it to expire.
pub async fn release(client: &Client, name: &str, instance: &str) -> Result<(), Error> {
    let key = lease_key(name);
    if let Some(entry) = bucket(client).get(&key).await?
        && entry.json::<Lease>().is_ok_and(|lease| lease.instance == instance)
    {
        bucket(client).delete(&key).if_revision(entry.revision).await?;
    }
    Ok(())
}

/// Whether the entry may be that of another live agent. One on this machine is known by its process.
fn may_live(entry: &Entry, own: &Lease) -> bool {
    let Ok(other) = entry.json::<Lease>() else { return false };
    let pid = i32::try_from(other.pid).ok().and_then(Pid::from_raw);
    let has_ended =
        other.host == own.host && pid.is_some_and(|pid| test_kill_process(pid) == Err(Errno::SRCH));
    other.instance != own.instance && !has_ended
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_a_stall_contact_is_not_steady_until_the_others_have_had_time_to_renew() {
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        let mut contact = Contact { from: start, until: start + STALL };
        contact.renew(at(400));
        assert_eq!([800, 5000].map(|millis| contact.is_steady(at(millis))), [true, false]);
        for millis in [5000, 5400, 5800] {
            contact.renew(at(millis));
        }
        assert_eq!([5900, 6300].map(|millis| contact.is_steady(at(millis))), [false, true]);
    }
}
