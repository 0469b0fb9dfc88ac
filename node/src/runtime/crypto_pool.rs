//! The two threads that check secrets and sign credentials for a node.
//!
//! Passwords that need Argon2, the deliberately slow password hash, have a thread to themselves. So a
//! flood of wrong passwords holds up no token, and no password that has lately been verified.

use std::sync::mpsc::{Receiver, SyncSender, TrySendError, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use tidings_auth::password::{self, VerifiedPasswords};
use tidings_auth::{CertificateIssuer, CredentialError, UserTokens, certificate_digest};
use tidings_protocol::access::{CredentialRecord, Secret, UserChange, VerifiedCredential};
use tidings_protocol::wire::Refusal;
use tidings_protocol::{Setting, digest};
use tokio::sync::mpsc;

use crate::data_dir::Identity;
use crate::node_io::{CredentialOrder, CryptoJob, CryptoOutcome, SignedCredential};

/// Further jobs are refused while this many wait.
const MAX_JOBS: usize = 8192;
/// Further Argon2 jobs are refused while this many wait, which is about five seconds' worth.
const MAX_SLOW_JOBS: usize = 256;

pub fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().expect("nothing panics under the lock")
}

/// The event loop's handle on the two threads, which end once this is dropped.
pub struct CryptoPool {
    jobs: SyncSender<CryptoJob>,
    outcomes: mpsc::Receiver<CryptoOutcome>,
}

impl CryptoPool {
    pub fn start(identity: Identity, tokens: Arc<Mutex<UserTokens>>) -> Self {
        let (jobs, job_queue) = sync_channel(MAX_JOBS);
        let (slow_jobs, slow_queue) = sync_channel(MAX_SLOW_JOBS);
        let (report, outcomes) = mpsc::channel(MAX_JOBS);
        let worker = Arc::new(Worker { identity, tokens, verified: Mutex::default(), report });
        let slow_worker = worker.clone();
        thread::spawn(move || slow_worker.run_slow_jobs(slow_queue));
        thread::spawn(move || worker.run_fast_jobs(job_queue, &slow_jobs));
        Self { jobs, outcomes }
    }

    /// Queues `job`. If the queue is full, returns the job's refusal instead.
    pub fn submit(&self, job: CryptoJob) -> Option<CryptoOutcome> {
        queue_or_refuse(&self.jobs, job)
    }

    /// Waits for the next outcome. It is safe to cancel.
    pub async fn next(&mut self) -> CryptoOutcome {
        self.outcomes.recv().await.expect("crypto jobs do not panic")
    }

    pub fn try_next(&mut self) -> Option<CryptoOutcome> {
        self.outcomes.try_recv().ok()
    }
}

/// Queues `job` and returns `None`, or returns the job's refusal if there is no room.
fn queue_or_refuse(jobs: &SyncSender<CryptoJob>, job: CryptoJob) -> Option<CryptoOutcome> {
    let (TrySendError::Full(job) | TrySendError::Disconnected(job)) = jobs.try_send(job).err()?;
    Some(job.refuse(Refusal::Failed("too many clients are signing in".into())))
}

/// What the two threads share.
struct Worker {
    identity: Identity,
    tokens: Arc<Mutex<UserTokens>>,
    /// The passwords that have lately been found right, and so need no Argon2.
    verified: Mutex<VerifiedPasswords>,
    report: mpsc::Sender<CryptoOutcome>,
}

impl Worker {
    /// Runs each job that is quick, and passes the others on to `slow_jobs`.
    fn run_fast_jobs(&self, queue: Receiver<CryptoJob>, slow_jobs: &SyncSender<CryptoJob>) {
        for job in queue {
            let outcome = if self.needs_argon2(&job) {
                queue_or_refuse(slow_jobs, job)
            } else {
                Some(self.run(job))
            };
            if let Some(outcome) = outcome
                && self.report.blocking_send(outcome).is_err()
            {
                return;
            }
        }
    }

    fn run_slow_jobs(&self, queue: Receiver<CryptoJob>) {
        for job in queue {
            if self.report.blocking_send(self.run(job)).is_err() {
                return;
            }
        }
    }

    /// Whether `password` has lately been found to match `hash`, so that it need not be hashed again.
    fn was_verified(&self, password: &str, hash: Option<&str>) -> bool {
        hash.is_some_and(|hash| lock(&self.verified).contains(password, hash))
    }

    fn needs_argon2(&self, job: &CryptoJob) -> bool {
        match job {
            CryptoJob::Verify {
                secret: Secret::Password { password, .. }, password_hash, ..
            } => !self.was_verified(password, password_hash.as_deref()),
            _ => false,
        }
    }

    fn run(&self, job: CryptoJob) -> CryptoOutcome {
        match job {
            CryptoJob::Verify { link, secret, password_hash } => {
                let result = self.verify(secret, password_hash.as_deref());
                CryptoOutcome::Verified(link, result.map_err(Refusal::Denied))
            }
            CryptoJob::Issue { requester, order } => {
                let signed = self.sign(*order).map_err(|error| Refusal::Invalid(error.to_string()));
                CryptoOutcome::Issued(requester, signed)
            }
        }
    }

    /// Signs a certificate or a token, and makes its record if it needs one.
    fn sign(&self, order: CredentialOrder) -> Result<SignedCredential, CredentialError> {
        let CredentialOrder { user, serial, issued_at, expires, is_recorded, .. } = order;
        let (digest, authority, text) = match &order.public_key {
            Some(public_key) => {
                let Identity { key, cluster_identity, format_1_authority, .. } = &self.identity;
                let issuer = CertificateIssuer::for_clients(
                    &order.authorities,
                    format_1_authority.as_ref(),
                    key,
                )?;
                let chain = issuer.certify(
                    (cluster_identity.cluster, key),
                    (&user, serial),
                    public_key,
                    expires,
                )?;
                (certificate_digest(&chain)?, order.authorities.newest_id(), chain)
            }
            None => {
                let token = lock(&self.tokens).issue(
                    (&user, serial),
                    order.rights.as_deref(),
                    expires,
                    is_recorded,
                );
                (digest(&token), None, token)
            }
        };
        let record = CredentialRecord { expires, authority };
        let change = UserChange::RecordCredential { digest, record, time: issued_at };
        Ok(SignedCredential {
            text,
            record: is_recorded.then(|| Setting::User(user, change).into()),
        })
    }

    /// What `secret` proves, or why it is denied. A password is hashed even if its user has no `hash`,
    /// so that the time taken does not show which users exist.
    fn verify(&self, secret: Secret, hash: Option<&str>) -> Result<VerifiedCredential, String> {
        match secret {
            Secret::Token(token) => lock(&self.tokens).verify(&token),
            Secret::Password { user, password } => {
                let is_right =
                    self.was_verified(&password, hash) || password::verify(&password, hash);
                let (true, Some(hash)) = (is_right, hash) else {
                    return Err("the user name or the password is wrong".into());
                };
                lock(&self.verified).insert(&password, hash);
                Ok(VerifiedCredential::of_password(user, hash))
            }
        }
    }
}
