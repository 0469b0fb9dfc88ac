//! Owns the credential and grant of every client that has signed in, and each user's publish rate.
//! It keeps the grants current as users change and credentials expire. The client front end calls it,
//! and passes each resulting [`CredentialChange`] to the connection.
//!
//! The links that have the same user, and whose tokens have the same scope, share one grant. It lasts
//! while it has a link.
//!
//! A credential is what proved the client's user: a password, a token or a certificate. A grant is "in
//! doubt" while this node may have missed a change of rights. A connection is "lasting" unless it is a
//! single HTTP request.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use tidings_gateway::SignIn;
use tidings_protocol::access::{
    CredentialScope, CredentialSource, Grant, Issuer, Protocol, RateLimiters, Users,
    VerifiedCredential,
};
use tidings_protocol::planted::Bug;
use tidings_protocol::wire::{LinkId, Refusal};
use tidings_protocol::{Authorities, AuthorityId, Batch, Moment, Signers, Timestamp, Transport};

/// A change to the users is applied to this many grants in each turn, so that no turn takes long.
const GRANTS_PER_TURN: usize = 512;

/// A user's name, and the scope of its token.
type GrantKey = (String, Option<Arc<CredentialScope>>);

fn key_of(grant: &Grant) -> GrantKey {
    (grant.user.clone(), grant.scope().cloned())
}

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
            scope: self.grant.scope().cloned(),
        }
    }
}

/// The signed-in clients that have the same user and scope.
struct SharedGrant {
    grant: Arc<Grant>,
    /// The version of the users against which the grant was last reviewed.
    users: Arc<Users>,
    links: BTreeSet<LinkId>,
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
    /// The batch goes to the broker. With a `denial` it is refused for good, for that reason.
    Admit { denial: Option<String> },
    /// The client is told to send the batch again later.
    Resend,
}

/// All clients that have signed in to this node.
#[derive(Default)]
pub struct Credentials {
    by_link: BTreeMap<LinkId, SignedIn>,
    /// Limits the publish rate of native clients. The gateway keeps limiters of its own.
    rate_limiters: RateLimiters,
    grants: BTreeMap<GrantKey, SharedGrant>,
    /// Each user's lasting connections, under any scope, which count against its quota. No set is empty.
    lasting_links: BTreeMap<String, BTreeSet<LinkId>>,
    /// The links whose credentials expire, by the wall time at which they do.
    expiries: BTreeSet<(Timestamp, LinkId)>,
    /// The version of the users with which the last pass over the grants began.
    users_at_last_pass: Arc<Users>,
    /// The version of the map against which the credentials' issuers were last checked.
    checked_map_version: u64,
    /// The grant from which that pass goes on. `None` once the pass has ended.
    pass_resumes_at: Option<GrantKey>,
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
        let VerifiedCredential { user, source, expires, scope } = credential;
        let key = (user, scope);
        self.review_grant(&key, users, wall);
        let grant = match self.grants.get(&key) {
            Some(shared) => shared.grant.clone(),
            None => make_grant(&key, users, self.grants_may_be_stale),
        };
        if sign_in.client.is_some() {
            self.make_room(&sign_in, &grant)?;
            self.lasting_links.entry(grant.user.clone()).or_default().insert(link);
        }
        let shared = self.grants.entry(key).or_insert_with(|| SharedGrant {
            grant: grant.clone(),
            users: users.clone(),
            links: BTreeSet::new(),
        });
        shared.links.insert(link);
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

    /// Checks a new lasting connection against its user's quota. At the quota, a client that has come back
    /// displaces its old connection. A scoped token displaces only connections with the same rights.
    fn make_room(&mut self, new: &SignIn, grant: &Grant) -> Result<(), Refusal> {
        let user = &grant.user;
        let (Some(quota), Some(links)) = (grant.quotas.connections, self.lasting_links.get(user))
        else {
            return Ok(());
        };
        if links.len() < quota as usize {
            return Ok(());
        }
        let ownership = grant.ownership();
        let is_own = |link: &LinkId| self.by_link[link].grant.ownership().scope == ownership.scope;
        let own_links = Vec::from_iter(links.iter().copied().filter(is_own));
        let displaced = displace_for(new, &own_links, &mut self.by_link).ok_or_else(|| {
            Refusal::Refused(format!("the user {user:?} may have {quota} connections to a broker"))
        })?;
        self.changes.extend(displaced);
        Ok(())
    }

    /// Forgets the client on `link`, if it had signed in.
    pub fn remove(&mut self, link: LinkId) {
        let Some(client) = self.by_link.remove(&link) else { return };
        self.expiries.remove(&(client.expires, link));
        let key = key_of(&client.grant);
        let shared = self.grants.get_mut(&key).expect("each signed-in link has a grant");
        shared.links.remove(&link);
        if shared.links.is_empty() {
            self.grants.remove(&key);
        }
        if let Some(links) = self.lasting_links.get_mut(&client.grant.user) {
            links.remove(&link);
            if links.is_empty() {
                self.lasting_links.remove(&client.grant.user);
            }
        }
    }

    /// Checks a batch against its user's rate and, by `authorize`, its rights. Counts its `samples` toward
    /// that rate. An error is a protocol violation.
    pub fn check_publish(
        &mut self,
        link: LinkId,
        (batch, samples): (&Batch, u32),
        authorize: impl FnOnce(&Grant) -> Result<(), Refusal>,
        now: Moment,
    ) -> Result<PublishDecision, &'static str> {
        // The gateway has checked each of its own clients' samples.
        if link.is_of_gateway() {
            return Ok(PublishDecision::Admit { denial: None });
        }
        let Some(SignedIn { grant, .. }) = self.by_link.get(&link) else {
            return Ok(PublishDecision::Admit { denial: None });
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
            return Ok(PublishDecision::Admit { denial: Some(grant.rate_limit_message()) });
        }
        let refusal = authorize(grant).err();
        // A denial is final, so it waits until this node is sure of the user's rights.
        if refusal.is_some() && grant.may_be_stale && batch.flow.is_stored() {
            return Ok(PublishDecision::Resend);
        }
        self.rate_limiters.charge(grant, samples, now);
        Ok(PublishDecision::Admit { denial: refusal.map(Refusal::into_reason) })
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

    /// Whether a pass over the grants is unfinished, so that [`review`](Self::review) is due at once.
    pub fn is_reviewing(&self) -> bool {
        self.pass_resumes_at.is_some()
    }

    /// Whether the grant of `link` is not in doubt, and was reviewed against this very version of
    /// the users. This is also true for a link that has not signed in.
    pub fn is_grant_current(&self, link: LinkId, users: &Arc<Users>) -> bool {
        let Some(client) = self.by_link.get(&link) else { return true };
        let shared = &self.grants[&key_of(&client.grant)];
        Arc::ptr_eq(&shared.users, users) && !shared.grant.may_be_stale
    }

    /// Ends expired credentials, and applies changed `users` to the next grants. `grants_may_be_stale` says
    /// that `users` may be out of date. Expiries need no deadline, since heartbeats give the node
    /// turns often enough.
    pub fn review(&mut self, users: &Arc<Users>, grants_may_be_stale: bool, wall: Timestamp) {
        if std::mem::replace(&mut self.grants_may_be_stale, grants_may_be_stale)
            != grants_may_be_stale
        {
            self.pass_resumes_at = Some(GrantKey::default());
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
            self.pass_resumes_at = Some(GrantKey::default());
        }
        let Some(first) = self.pass_resumes_at.take() else { return };
        let keys = self.grants.range(first..).map(|(key, _)| key.clone());
        let mut keys = Vec::from_iter(keys.take(GRANTS_PER_TURN + 1));
        if keys.len() > GRANTS_PER_TURN {
            self.pass_resumes_at = keys.pop();
        }
        for key in &keys {
            self.review_grant(key, users, wall);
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

    /// Brings one grant up to date, and disconnects the links whose credentials no longer count.
    fn review_grant(&mut self, key: &GrantKey, users: &Arc<Users>, wall: Timestamp) {
        let Some(shared) = self.grants.get_mut(key) else { return };
        if Bug::StaleGrants.is_planted() {
            return;
        }
        let (name, scope) = key;
        let old_users = std::mem::replace(&mut shared.users, users.clone());
        let user_is_same =
            Arc::ptr_eq(&old_users, users) || !old_users.differs_from(users, name, scope.as_ref());
        let doubt_is_same =
            shared.grant.is_unrestricted || shared.grant.may_be_stale == self.grants_may_be_stale;
        if user_is_same && doubt_is_same {
            return;
        }
        let grant = make_grant(key, users, self.grants_may_be_stale);
        let grant_has_changed = std::mem::replace(&mut shared.grant, grant.clone()) != grant;
        for &link in &shared.links {
            let client = self.by_link.get_mut(&link).expect("each link of a grant is signed in");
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

/// Makes room at the connection quota for a client that has come back, whose old connection among `links`
/// may be dead. Returns what must happen to the old connections, or `None` if the client is a new one.
fn displace_for(
    new: &SignIn,
    links: &[LinkId],
    by_link: &mut BTreeMap<LinkId, SignedIn>,
) -> Option<Vec<(LinkId, CredentialChange)>> {
    let links = || links.iter().copied();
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

/// The grant of a user under a scope. An unrestricted grant is never in doubt, since it denies nothing.
fn make_grant((user, scope): &GrantKey, users: &Users, grants_may_be_stale: bool) -> Arc<Grant> {
    let mut grant = users.scoped_grant(user, scope.as_ref());
    grant.may_be_stale = grants_may_be_stale && !grant.is_unrestricted;
    grant.into()
}
