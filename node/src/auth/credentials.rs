//! Owns the credential and grant of every client that has signed in, and each user's publish rate.
//! It keeps the grants current as users change and credentials expire. The client front end calls it,
//! and passes each resulting [`CredentialChange`] to the connection.
//!
//! Every signed-in link belongs to exactly one user's account, and an account lasts while it has a link.
//!
//! A credential is what proved the client's user: a password, a token or a certificate. A grant is "in
//! doubt" while this node may have missed a change of rights. A connection is "lasting" unless it is a
//! single HTTP request.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use tidings_gateway::SignIn;
use tidings_protocol::access::{
    CredentialSource, Grant, Issuer, Protocol, RateLimiters, Users, VerifiedCredential,
};
use tidings_protocol::planted::Bug;
use tidings_protocol::wire::{LinkId, Refusal};
use tidings_protocol::{Authorities, AuthorityId, Batch, Moment, Signers, Timestamp, Transport};

/// A change to the users is applied to this many accounts in each turn, so that no turn takes long.
const ACCOUNTS_PER_TURN: usize = 512;

/// The record of one client that has signed in.
pub struct SignedIn {
    pub grant: Arc<Grant>,
    pub protocol: Protocol,
    /// The id by which operators know the connection. `None` for a single HTTP request.
    pub client_id: Option<Box<str>>,
    pub address: SocketAddr,
    pub transport: Transport,
    /// The authority whose replacement would void the client's credential.
    pub authority: Option<AuthorityId>,
    /// The cluster time of the sign-in.
    pub since: Timestamp,
    /// For an HTTP event stream, the hash of its query, until a resumed stream replaces it.
    stream_query: Option<u128>,
    source: CredentialSource,
    expires: Timestamp,
}

impl SignedIn {
    /// The credential that the client signed in with.
    fn credential(&self) -> VerifiedCredential {
        VerifiedCredential {
            user: self.grant.user.clone(),
            source: self.source,
            expires: self.expires,
        }
    }
}

/// The signed-in clients of one user.
struct Account {
    grant: Arc<Grant>,
    /// The version of the users against which the account was last reviewed.
    users: Arc<Users>,
    links: BTreeSet<LinkId>,
    /// How many of `links` are lasting connections, which count against the user's quota.
    connections: u32,
}

/// What must happen to a signed-in connection.
pub enum CredentialChange {
    /// The user's rights have changed.
    NewGrant(Arc<Grant>),
    /// The connection must be closed, for this reason.
    Disconnect(String),
    /// The connection is an event stream, and a resumed stream has taken its place.
    Replaced,
}

/// What to do with a client's batch.
pub enum PublishDecision {
    Accept,
    /// The batch is refused for good, for this reason.
    Deny(String),
    /// The client is told to send the batch again later.
    Resend,
}

/// All clients that have signed in to this node.
#[derive(Default)]
pub struct Credentials {
    by_link: BTreeMap<LinkId, SignedIn>,
    /// Limits the publish rate of native clients. The gateway keeps limiters of its own.
    rate_limiters: RateLimiters,
    accounts: BTreeMap<String, Account>,
    /// The links whose credentials expire, by the wall time at which they do.
    expiries: BTreeSet<(Timestamp, LinkId)>,
    /// The version of the users with which the last pass over the accounts began.
    users_at_last_pass: Arc<Users>,
    /// The version of the map against which the credentials' issuers were last checked.
    checked_map_version: u64,
    /// The name from which that pass goes on. `None` once the pass has ended.
    pass_resumes_at: Option<String>,
    /// The value of `Grant::may_be_stale` for the grants that are made from now on.
    grants_may_be_stale: bool,
    /// What must be passed on to the connections. It has at most two changes for each link, since the
    /// caller takes them after each call.
    changes: Vec<(LinkId, CredentialChange)>,
}

impl Credentials {
    /// The grant of the client on `link`. A client that has not signed in gets one that allows nothing.
    pub fn grant(&self, link: LinkId) -> Arc<Grant> {
        self.by_link.get(&link).map(|client| client.grant.clone()).unwrap_or_default()
    }

    pub fn get(&self, link: LinkId) -> Option<&SignedIn> {
        self.by_link.get(&link)
    }

    /// The lasting connections, which leaves out single HTTP requests.
    pub fn connections(&self) -> impl Iterator<Item = (LinkId, &SignedIn)> {
        let all = self.by_link.iter().map(|(&link, client)| (link, client));
        all.filter(|(_, client)| client.client_id.is_some())
    }

    pub fn take_changes(&mut self) -> Vec<(LinkId, CredentialChange)> {
        std::mem::take(&mut self.changes)
    }

    /// Records an authenticated client and returns its grant, unless the user's connection quota is
    /// used up. `time` is cluster time, and `wall` is the median of the wall clocks.
    pub fn sign_in(
        &mut self,
        link: LinkId,
        sign_in: SignIn,
        credential: VerifiedCredential,
        users: &Arc<Users>,
        time: Timestamp,
        wall: Timestamp,
    ) -> Result<Arc<Grant>, Refusal> {
        let VerifiedCredential { user, source, expires } = credential;
        self.review_account(&user, users, wall);
        let account = self.accounts.entry(user).or_insert_with_key(|user| Account {
            grant: make_grant(user, users, self.grants_may_be_stale),
            users: users.clone(),
            links: BTreeSet::new(),
            connections: 0,
        });
        let grant = account.grant.clone();
        let is_lasting = sign_in.client.is_some();
        if is_lasting
            && let Some(quota) = grant.quotas.connections
            && account.connections >= quota
        {
            let displaced = account.displace_for(&sign_in, &mut self.by_link).ok_or_else(|| {
                let user = &grant.user;
                Refusal::Refused(format!(
                    "the user {user:?} may have {quota} connections to a broker"
                ))
            })?;
            self.changes.extend(displaced);
        }
        account.links.insert(link);
        account.connections += u32::from(is_lasting);
        if expires < Timestamp::END {
            self.expiries.insert((expires, link));
        }
        let authority = match source {
            CredentialSource::Issued { issuer: Issuer::Format1, .. } => {
                Some(Authorities::FORMAT_1_ID)
            }
            CredentialSource::Issued { issuer: Issuer::Recorded(digest), .. } => {
                users.record(&grant.user, digest).and_then(|record| record.authority)
            }
            _ => None,
        };
        let client = SignedIn {
            transport: sign_in.login.transport,
            authority,
            grant: grant.clone(),
            protocol: sign_in.protocol,
            client_id: sign_in.client.map(Box::from),
            address: sign_in.login.address,
            since: time,
            stream_query: sign_in.stream.map(|stream| stream.query_hash),
            source,
            expires,
        };
        self.by_link.insert(link, client);
        Ok(grant)
    }

    /// Forgets the client on `link`, if it had signed in.
    pub fn remove(&mut self, link: LinkId) {
        let Some(client) = self.by_link.remove(&link) else { return };
        self.expiries.remove(&(client.expires, link));
        let user = &client.grant.user;
        let account = self.accounts.get_mut(user).expect("each signed-in link has an account");
        account.links.remove(&link);
        account.connections -= u32::from(client.client_id.is_some());
        if account.links.is_empty() {
            self.accounts.remove(user);
        }
    }

    /// Checks a batch against its user's rights and rate, and counts it toward that rate. An error
    /// is a protocol violation.
    pub fn check_publish(
        &mut self,
        link: LinkId,
        batch: &Batch,
        now: Moment,
    ) -> Result<PublishDecision, &'static str> {
        // The gateway has checked each of its own clients' samples.
        if link.is_of_gateway() {
            return Ok(PublishDecision::Accept);
        }
        let Some(SignedIn { grant, .. }) = self.by_link.get(&link) else {
            return Ok(PublishDecision::Accept);
        };
        // Publishing under another user's publisher id closes the link. A mere denial would use up that
        // publisher's sequence numbers.
        grant.check_publisher(batch.publisher).map_err(|_| "it published as another user")?;
        // The library keeps to the rate by itself, so this holds back only a user's clients taken together.
        let is_over_rate =
            self.rate_limiters.throttled_until(grant, 2 * RateLimiters::BURST, now).is_some()
                && !Bug::NoRateLimit.is_planted();
        if is_over_rate && batch.flow.is_stored() {
            return Ok(PublishDecision::Resend);
        }
        if is_over_rate {
            return Ok(PublishDecision::Deny(grant.rate_limit_message()));
        }
        let refusal = grant.check_batch(batch).err();
        // A denial is final, so it waits until this node is sure of the user's rights.
        if refusal.is_some() && grant.may_be_stale && batch.flow.is_stored() {
            return Ok(PublishDecision::Resend);
        }
        self.rate_limiters.charge(grant, batch.count, now);
        Ok(match refusal {
            Some(refusal) => PublishDecision::Deny(refusal.into_reason()),
            None => PublishDecision::Accept,
        })
    }

    /// Counts `samples` toward the rate of the user on `link`. Returns false, and counts nothing, if
    /// that user is already over the rate.
    pub fn try_spend_rate(&mut self, link: LinkId, samples: u32, now: Moment) -> bool {
        let grant = self.grant(link);
        if self.rate_limiters.throttled_until(&grant, RateLimiters::BURST, now).is_some() {
            return false;
        }
        self.rate_limiters.charge(&grant, samples, now);
        true
    }

    /// Whether a pass over the accounts is unfinished, so that [`review`](Self::review) is due at once.
    pub fn is_reviewing(&self) -> bool {
        self.pass_resumes_at.is_some()
    }

    /// Whether the grant of `link` is not in doubt, and was reviewed against this very version of
    /// the users. This is also true for a link that has not signed in.
    pub fn is_grant_current(&self, link: LinkId, users: &Arc<Users>) -> bool {
        let Some(client) = self.by_link.get(&link) else { return true };
        let account = &self.accounts[&client.grant.user];
        Arc::ptr_eq(&account.users, users) && !account.grant.may_be_stale
    }

    /// Ends expired credentials, and applies changed `users` to the next accounts. `grants_may_be_stale` says
    /// that `users` may be out of date. Expiries need no deadline, since heartbeats give the node
    /// turns often enough.
    pub fn review(&mut self, users: &Arc<Users>, grants_may_be_stale: bool, wall: Timestamp) {
        if std::mem::replace(&mut self.grants_may_be_stale, grants_may_be_stale)
            != grants_may_be_stale
        {
            self.pass_resumes_at = Some(String::new());
        }
        while let Some(&(expires, link)) = self.expiries.first()
            && expires <= wall
        {
            self.expiries.pop_first();
            let reason = format!("its credential expired at {expires}");
            self.changes.push((link, CredentialChange::Disconnect(reason)));
        }
        if self.pass_resumes_at.is_none() && !Arc::ptr_eq(&self.users_at_last_pass, users) {
            self.users_at_last_pass = users.clone();
            self.pass_resumes_at = Some(String::new());
        }
        let Some(first) = self.pass_resumes_at.take() else { return };
        let names = self.accounts.range(first..).map(|(name, _)| name.clone());
        let mut names = Vec::from_iter(names.take(ACCOUNTS_PER_TURN + 1));
        if names.len() > ACCOUNTS_PER_TURN {
            self.pass_resumes_at = names.pop();
        }
        for name in &names {
            self.review_account(name, users, wall);
        }
    }

    /// If the map has changed, disconnects each client whose credential's issuer no longer counts.
    pub fn review_issuers(&mut self, signers: Signers<'_>) {
        if std::mem::replace(&mut self.checked_map_version, signers.map.version)
            == signers.map.version
        {
            return;
        }
        for (&link, client) in &self.by_link {
            if matches!(client.source, CredentialSource::Issued { .. })
                && let Err(refusal) = signers.check_issuer(&client.credential())
            {
                self.changes.push((link, CredentialChange::Disconnect(refusal.into_reason())));
            }
        }
    }

    /// Brings one user's grant up to date, and disconnects the links whose credentials no longer count.
    fn review_account(&mut self, name: &str, users: &Arc<Users>, wall: Timestamp) {
        let Some(account) = self.accounts.get_mut(name) else { return };
        if Bug::StaleGrants.is_planted() {
            return;
        }
        let old_users = std::mem::replace(&mut account.users, users.clone());
        let user_is_same = Arc::ptr_eq(&old_users, users) || !old_users.differs_from(users, name);
        let doubt_is_same =
            account.grant.is_unrestricted || account.grant.may_be_stale == self.grants_may_be_stale;
        if user_is_same && doubt_is_same {
            return;
        }
        let grant = make_grant(name, users, self.grants_may_be_stale);
        let grant_has_changed = std::mem::replace(&mut account.grant, grant.clone()) != grant;
        for &link in &account.links {
            let client = self.by_link.get_mut(&link).expect("each link of an account is signed in");
            client.grant = grant.clone();
            if let Err(reason) = users.check_credential(&client.credential(), wall) {
                self.changes.push((link, CredentialChange::Disconnect(reason)));
            }
            if grant_has_changed {
                self.changes.push((link, CredentialChange::NewGrant(grant.clone())));
            }
        }
    }
}

impl Account {
    /// Makes room at the connection quota for a client that has come back, whose old connection may
    /// be dead. Returns what must happen to the old connections, or `None` if the client is a new one.
    fn displace_for(
        &self,
        new: &SignIn,
        by_link: &mut BTreeMap<LinkId, SignedIn>,
    ) -> Option<Vec<(LinkId, CredentialChange)>> {
        let links = || self.links.iter().copied();
        let same_client = Vec::from_iter(links().filter(|link| {
            let old = &by_link[link];
            old.protocol == new.protocol && old.client_id.as_deref() == new.client.as_deref()
        }));
        // A browser cannot name itself, so a resumed event stream is recognised by its query.
        let resumed_query =
            new.stream.filter(|stream| stream.is_resumed).map(|stream| stream.query_hash);
        let oldest_same_stream = links()
            .filter(|link| resumed_query.is_some() && by_link[link].stream_query == resumed_query)
            .min_by_key(|link| by_link[link].since);

        let mut changes = Vec::new();
        if let Some(link) = oldest_same_stream {
            by_link.entry(link).and_modify(|old| old.stream_query = None);
            changes.push((link, CredentialChange::Replaced));
        } else if same_client.is_empty() {
            return None;
        }
        // An MQTT client's old connection is ended by the takeover of its MQTT session.
        if new.protocol == Protocol::Native {
            for link in same_client {
                let reason = "the client has connected again".into();
                changes.push((link, CredentialChange::Disconnect(reason)));
            }
        }
        Some(changes)
    }
}

/// The grant of `user`. An unrestricted grant is never in doubt, since it denies nothing.
fn make_grant(user: &str, users: &Users, grants_may_be_stale: bool) -> Arc<Grant> {
    let mut grant = users.grant(user);
    grant.may_be_stale = grants_may_be_stale && !grant.is_unrestricted;
    grant.into()
}
