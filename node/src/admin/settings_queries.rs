//! Serves the control requests that read the coordinator's state: settings, users and events. It also
//! starts the signing of credentials, which depends on the users. It holds no state.

use std::time::Duration;

use tidings_broker::IoContext;
use tidings_coordinator::Coordinator;
use tidings_protocol::access::{ADMINISTRATOR, Rights, Users, validate_token_rights};
use tidings_protocol::format::encode;
use tidings_protocol::reports::node_administrator;
use tidings_protocol::wire::{
    AuthorityHolders, AuthorityReport, ControlRequest, ControlResponse, Refusal,
};
use tidings_protocol::{ClusterMap, CurrentAuthority, Limits, Member, Settings, Timestamp};

use crate::base::Requester;
use crate::node_io::{CredentialOrder, CryptoJob, NodeIo};

/// A page of users ends once it has this many bytes.
const PAGE_BYTES: usize = 1 << 20;
const MIN_CREDENTIAL_LIFETIME: Duration = Duration::from_secs(1);
const MAX_CREDENTIAL_LIFETIME: Duration = Duration::from_secs(100 * 366 * 24 * 3600);

/// A token that lasts no longer than this is not recorded. So it needs no majority and no room in the
/// coordinator's state, and it ends early if the node that signed it is removed.
const MAX_UNRECORDED_LIFETIME: Duration = Duration::from_secs(24 * 3600);

/// Responds to `request` from what this node's coordinator replica has now.
pub fn respond(
    requester: Requester,
    request: ControlRequest,
    coordinator: &Coordinator,
    io: &mut NodeIo,
) {
    let settings = &**coordinator.settings();
    let response = match request {
        ControlRequest::Grant { user } => {
            ControlResponse::Grant(settings.users.grant(&user).into())
        }
        ControlRequest::Events { since } => {
            ControlResponse::Events(coordinator.event_log().since(since, usize::MAX))
        }
        ControlRequest::Users { from } => users_page(&settings.users, &from, io.map()),
        ControlRequest::Invitations => {
            let working = coordinator
                .registry()
                .map(|registry| registry.invitations_at(io.clock.median_wall()));
            ControlResponse::Invitations(working.unwrap_or_default())
        }
        ControlRequest::Authorities => ControlResponse::Authorities(authority_report(
            io.map(),
            &settings.users,
            io.clock.median_wall(),
        )),
        ControlRequest::Issue { user, valid_for, public_key, rights } => {
            if let Err(refusal) =
                issue(requester, &user, valid_for, public_key, rights, &settings.users, io)
            {
                io.respond(requester, Err(refusal));
            }
            return;
        }
        // A request for the settings is the only other that comes here. It needs fewer rights than
        // one for the users, so those are left out.
        _ => ControlResponse::Settings(Settings { users: Default::default(), ..settings.clone() }),
    };
    io.respond(requester, Ok(response));
}

/// The cluster's authorities, each with the users that have a certificate from it which is valid at `time`.
fn authority_report(map: &ClusterMap, users: &Users, time: Timestamp) -> AuthorityReport {
    let holders = |id| AuthorityHolders { id, users: users.with_certificates_from(id, time) };
    let authorities = &map.authorities;
    AuthorityReport {
        current: authorities.current_id().map(holders),
        next: authorities.next.as_ref().map(|next| holders(next.id())),
        is_operators: matches!(&authorities.current, CurrentAuthority::Issuing(current) if current.is_operators),
    }
}

/// The users from the name `first` on, with the name at which the next page begins. The first page also
/// has the administrator of each node.
fn users_page(users: &Users, first: &str, map: &ClusterMap) -> ControlResponse {
    let mut rest = users.starting_at(first);
    let mut page = Vec::new();
    if first.is_empty() {
        let is_valid = |member: &&Member| member.administrator > member.revoked_administrator;
        page.extend(map.members.iter().filter(is_valid).map(node_administrator));
    }
    let mut bytes = 0;
    while bytes < PAGE_BYTES
        && let Some(user) = rest.next()
    {
        bytes += encode(user).len();
        page.push(user.clone());
    }
    ControlResponse::Users(page, rest.next().map(|user| user.name.clone()))
}

/// Has a worker thread sign a certificate for `user` and `public_key`, or a token if there is no key. The
/// response follows once that is done.
fn issue(
    requester: Requester,
    user: &str,
    lifetime: Duration,
    public_key: Option<Vec<u8>>,
    rights: Option<Box<Rights>>,
    users: &Users,
    io: &mut NodeIo,
) -> Result<(), Refusal> {
    if !(MIN_CREDENTIAL_LIFETIME..=MAX_CREDENTIAL_LIFETIME).contains(&lifetime) {
        return Err(Refusal::Invalid("a credential lasts from a second to a hundred years".into()));
    }
    if let Some(rights) = &rights {
        if public_key.is_some() {
            return Err(Refusal::Invalid(
                "only a token can carry rights, and no certificate".into(),
            ));
        }
        validate_token_rights(rights, &Limits::CEILING)?;
    }
    let issued_at = io.clock.median_wall();
    let is_built_in = user == ADMINISTRATOR;
    let serial = if is_built_in {
        io.map().member(io.me()).map_or(0, Member::next_administrator)
    } else {
        users.serial_of(user)?
    };
    let order = CredentialOrder {
        user: user.to_owned(),
        serial,
        issued_at,
        expires: issued_at + lifetime,
        is_recorded: !is_built_in && (public_key.is_some() || lifetime > MAX_UNRECORDED_LIFETIME),
        public_key,
        rights,
        authorities: io.map().authorities.clone(),
    };
    io.start_crypto_job(CryptoJob::Issue { requester, order: order.into() });
    Ok(())
}
