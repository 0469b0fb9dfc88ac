//! Owns the connections, of any protocol, whose user is not yet known. The client front end adds
//! each new connection, and polls for the results.
//!
//! Users live in the coordinator's log. So before it admits or refuses a connection, the node catches up
//! with that log by Raft's read-index. Passwords and tokens are checked by the crypto pool, which is a
//! pair of worker threads.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use tidings_broker::IoContext;
use tidings_gateway::SignIn;
use tidings_protocol::Moment;
use tidings_protocol::access::{
    ADMINISTRATOR, ANONYMOUS, CredentialSource, Protocol, Secret, Users, VerifiedCredential,
};
use tidings_protocol::wire::{Hello, Identity, LinkId, Refusal};

use crate::base::{ReadIndex, Replicas};
use crate::node_io::{CryptoJob, NodeIo};

/// Anyone may connect, so the oldest connection is refused to keep those that wait to this many.
const MAX_PENDING: usize = 4096;
/// How long a new connection has to sign in.
const TIMEOUT: Duration = Duration::from_secs(10);
/// A node that cannot catch up with the coordinator in this time decides by the users that it has.
const CATCH_UP_TIMEOUT: Duration = Duration::from_millis(300);

/// Who a client has proved to be, or why it is refused.
type Verification = Result<VerifiedCredential, Refusal>;

/// How far the node has come in catching up with the users, for one connection.
#[derive(Clone, Copy, PartialEq)]
enum CatchUp {
    NotStarted,
    Waiting,
    Done,
    TimedOut,
}

/// A check of a password or token by the crypto pool.
struct SecretCheck {
    /// The stored hash that the password is checked against. If that changes, the check is made again.
    password_hash: Option<String>,
    /// `None` until the crypto pool has responded.
    result: Option<Verification>,
}

struct PendingClient {
    sign_in: SignIn,
    /// A native client's hello, without its secret. Until it comes, only the certificate is known.
    hello: Option<Box<Hello>>,
    deadline: Moment,
    catch_up: CatchUp,
    secret_check: Option<SecretCheck>,
}

/// The end of one connection's wait.
pub struct AuthenticationResult {
    pub link: LinkId,
    pub sign_in: SignIn,
    /// Set for a native client that has sent its hello.
    pub hello: Option<Box<Hello>>,
    /// Who the client is, or why it is refused.
    pub credential: Result<VerifiedCredential, Refusal>,
}

/// The connections that wait to be authenticated.
#[derive(Default)]
pub struct PendingAuthentications {
    /// The user of an MQTT or HTTP client that shows no credential.
    guest: Option<String>,
    by_link: BTreeMap<LinkId, PendingClient>,
    by_deadline: BTreeSet<(Moment, LinkId)>,
    /// The connections that wait for a read-index, each with its timeout. [`CATCH_UP_TIMEOUT`] bounds
    /// how long an entry stays.
    catching_up: VecDeque<(LinkId, ReadIndex, Moment)>,
    /// The connections that the next poll tries to decide on, because something that they waited for has
    /// come.
    to_examine: VecDeque<LinkId>,
    /// Whether the node has caught up with the coordinator since it started. Until then it knows only
    /// the users of its last checkpoint.
    knows_users: bool,
    /// The read-index that the node started once the coordinator last gained a leader.
    leader_read_index: Option<ReadIndex>,
}

impl PendingAuthentications {
    pub fn new(guest: Option<String>) -> Self {
        Self { guest, ..Self::default() }
    }

    /// Returns whether the node follows the coordinator's log closely enough for a denial to be final.
    /// Starts a read-index to find that out whenever the coordinator has gained a leader.
    pub fn check_users_are_current(&mut self, replicas: &mut Replicas) -> bool {
        if replicas.coordinator_leader().is_none() {
            self.leader_read_index = None;
            return false;
        }
        let read_index =
            self.leader_read_index.get_or_insert_with(|| replicas.coordinator_read_index());
        let is_current = replicas.has_reached(read_index);
        self.knows_users |= is_current;
        is_current
    }

    /// Whether the node has caught up with the coordinator since it started.
    pub fn knows_users(&self) -> bool {
        self.knows_users
    }

    /// Adds a new connection. A native client is examined only once it has sent its hello.
    pub fn insert(&mut self, link: LinkId, sign_in: SignIn, now: Moment) {
        if sign_in.protocol != Protocol::Native {
            self.to_examine.push_back(link);
        }
        let deadline = now + TIMEOUT;
        self.by_deadline.insert((deadline, link));
        let catch_up = CatchUp::NotStarted;
        let client = PendingClient { sign_in, hello: None, deadline, catch_up, secret_check: None };
        self.by_link.insert(link, client);
    }

    pub fn contains(&self, link: LinkId) -> bool {
        self.by_link.contains_key(&link)
    }

    /// Takes a native client's hello. An error is a protocol violation.
    pub fn handle_hello(
        &mut self,
        link: LinkId,
        mut hello: Box<Hello>,
    ) -> Result<(), &'static str> {
        let client = self.by_link.get_mut(&link).filter(|client| client.hello.is_none());
        let client = client.ok_or("it said hello twice")?;
        client.sign_in.login.secret = hello.secret.take();
        client.sign_in.client = Some(std::mem::take(&mut hello.client));
        client.hello = Some(hello);
        self.to_examine.push_back(link);
        Ok(())
    }

    /// Takes the crypto pool's result for the secret of the client on `link`.
    pub fn handle_verified(&mut self, link: LinkId, result: Verification) {
        if let Some(client) = self.by_link.get_mut(&link)
            && let Some(check) = &mut client.secret_check
        {
            check.result = Some(result);
            self.to_examine.push_back(link);
        }
    }

    /// Forgets the connection on `link`, if it is pending.
    pub fn remove(&mut self, link: LinkId) {
        self.take(link);
    }

    fn take(&mut self, link: LinkId) -> Option<PendingClient> {
        let client = self.by_link.remove(&link)?;
        self.by_deadline.remove(&(client.deadline, link));
        Some(client)
    }

    /// Asks for a turn at once if a connection is ready to be examined. Timeouts are left out, since
    /// heartbeats give the node turns often enough.
    pub fn deadline(&self) -> Moment {
        if self.to_examine.is_empty() { Moment::NEVER } else { Moment(0) }
    }

    /// The next connection that is admitted, refused or timed out. It is no longer pending.
    pub fn poll(
        &mut self,
        replicas: &mut Replicas,
        io: &mut NodeIo,
    ) -> Option<AuthenticationResult> {
        self.finish_catch_ups(replicas, io.now());
        let (link, credential) =
            self.next_decided(replicas, io).or_else(|| self.next_overdue(io.now()))?;
        let PendingClient { sign_in, hello, .. } = self.take(link).expect("the client is pending");
        Some(AuthenticationResult { link, sign_in, hello, credential })
    }

    /// Queues for examination each connection whose read-index has passed or timed out.
    fn finish_catch_ups(&mut self, replicas: &Replicas, now: Moment) {
        while let Some(&(link, ref read_index, timeout_at)) = self.catching_up.front() {
            let catch_up = if replicas.has_reached(read_index) {
                CatchUp::Done
            } else if now >= timeout_at {
                CatchUp::TimedOut
            } else {
                return;
            };
            if let Some(client) = self.by_link.get_mut(&link) {
                client.catch_up = catch_up;
            }
            self.catching_up.pop_front();
            self.to_examine.push_back(link);
        }
    }

    /// Examines the queued connections until one can be admitted or refused, and returns that one.
    fn next_decided(
        &mut self,
        replicas: &mut Replicas,
        io: &mut NodeIo,
    ) -> Option<(LinkId, Verification)> {
        while let Some(link) = self.to_examine.pop_front() {
            if let Some(decision) = self.examine(link, replicas, io) {
                return Some((link, decision));
            }
        }
        None
    }

    /// The oldest connection and its refusal, if it has timed out or too many are pending.
    fn next_overdue(&self, now: Moment) -> Option<(LinkId, Verification)> {
        let &(deadline, link) = self.by_deadline.first()?;
        let problem = if self.by_link.len() > MAX_PENDING {
            "too many clients are signing in"
        } else if now >= deadline {
            "it did not sign in in time"
        } else {
            return None;
        };
        Some((link, Err(Refusal::Failed(problem.into()))))
    }

    /// Decides on a connection if that is possible now. Otherwise starts the catch-up or the secret
    /// check that the decision needs, and returns `None`.
    fn examine(
        &mut self,
        link: LinkId,
        replicas: &mut Replicas,
        io: &mut NodeIo,
    ) -> Option<Verification> {
        let client = self.by_link.get_mut(&link)?;
        let guest = self.guest.as_deref().filter(|_| client.sign_in.protocol != Protocol::Native);
        if let Some(decision) = client.decide_without_users(guest, io) {
            return Some(decision);
        }
        // A connection that stays open first waits for the node to catch up with the users. A single HTTP
        // request waits only if it would otherwise be denied.
        let is_lasting = client.sign_in.client.is_some();
        let may_decide_now = match client.catch_up {
            CatchUp::NotStarted => !is_lasting && self.knows_users,
            CatchUp::Waiting => return None,
            CatchUp::TimedOut if !self.knows_users => {
                let problem =
                    "this node has just started, and does not know the users yet; try again";
                return Some(Err(Refusal::Failed(problem.into())));
            }
            CatchUp::Done | CatchUp::TimedOut => true,
        };
        if may_decide_now {
            let users = &replicas.coordinator.settings().users;
            let decision = client.verify(link, guest, users, io)?.and_then(|credential| {
                io.mesh.signers().check_issuer(&credential)?;
                users
                    .check_credential(&credential, io.clock.median_wall())
                    .map_err(Refusal::Denied)?;
                Ok(credential)
            });
            match (decision, client.catch_up) {
                (Err(Refusal::Denied(_)), CatchUp::NotStarted) => {}
                (Err(Refusal::Denied(reason)), CatchUp::TimedOut) => {
                    return Some(Err(Refusal::provisional_denial(&reason)));
                }
                (decision, _) => return Some(decision),
            }
        }
        let has_leader = replicas.coordinator_leader().is_some();
        let timeout_at = if has_leader { io.now() + CATCH_UP_TIMEOUT } else { io.now() };
        self.catching_up.push_back((link, replicas.coordinator_read_index(), timeout_at));
        client.catch_up = CatchUp::Waiting;
        None
    }
}

impl PendingClient {
    /// The decision on a client that is built in or shows no usable credential, for which the users
    /// in the coordinator's log do not matter.
    fn decide_without_users(&self, guest: Option<&str>, io: &NodeIo) -> Option<Verification> {
        let built_in = |user| Ok(VerifiedCredential::non_expiring(user, CredentialSource::BuiltIn));
        let denied = |reason: &str| Err(Refusal::Denied(reason.into()));
        let attempt = &self.sign_in.login;
        match (&attempt.identity, &attempt.secret, guest) {
            // The map alone admits the built-in administrator, who is needed most when the majority is
            // lost. A refusal waits, since the map may be out of date.
            (Identity::User(credential), ..) if credential.user == ADMINISTRATOR => {
                let is_valid = io.mesh.signers().check_issuer(credential).is_ok()
                    && Users::default()
                        .check_credential(credential, io.clock.median_wall())
                        .is_ok();
                is_valid.then(|| Ok(VerifiedCredential::clone(credential)))
            }
            (Identity::Node(_), ..) => Some(denied("a node's certificate is not a client's")),
            (Identity::Unauthenticated, None, None) => {
                Some(denied("sign in with a password, a token or a certificate"))
            }
            (Identity::Unauthenticated, None, Some(ANONYMOUS)) => Some(built_in(ANONYMOUS)),
            _ => None,
        }
    }

    /// What the client's certificate, secret or guest status proves, for a client that
    /// [`decide_without_users`](Self::decide_without_users) left open. Returns `None` while the
    /// crypto pool is checking the secret.
    fn verify(
        &mut self,
        link: LinkId,
        guest: Option<&str>,
        users: &Users,
        io: &mut NodeIo,
    ) -> Option<Verification> {
        let attempt = &self.sign_in.login;
        if let Identity::User(credential) = &attempt.identity {
            return Some(Ok(VerifiedCredential::clone(credential)));
        }
        let Some(secret) = &attempt.secret else {
            let guest = guest.expect("a client with no credential and no guest user was denied");
            return Some(Ok(VerifiedCredential::non_expiring(guest, CredentialSource::Guest)));
        };
        let password_hash = match secret {
            Secret::Password { user, .. } => users.password_hash(user).map(str::to_owned),
            Secret::Token(_) => None,
        };
        if let Some(check) = &self.secret_check
            && check.password_hash == password_hash
        {
            return check.result.clone();
        }
        self.secret_check =
            Some(SecretCheck { password_hash: password_hash.clone(), result: None });
        io.start_crypto_job(CryptoJob::Verify { link, secret: secret.clone(), password_hash });
        None
    }
}
