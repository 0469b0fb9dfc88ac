//! All of a cluster's users, as the coordinator has committed them.
//!
//! Every node applies the same changes to its copy, and uses that copy to check credentials and to
//! make grants. A change that is refused leaves the users as they were.
//!
//! A name can be revoked and then added again. Each user gets a random *serial*, which keeps the earlier
//! user's credentials from counting for the later one. The user `*` holds the rights that everyone has.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    ADMINISTRATOR, ANONYMOUS, CredentialRecord, CredentialScope, CredentialSource, EVERYONE,
    Effect, Grant, Issuer, Principal, Rights, Role, User, UserChange, VerifiedCredential,
};
use crate::model::Refusal;
use crate::{AuthorityId, Timestamp};

/// The most users, counting revoked ones. The bound exists because all users travel in one frame.
const MAX_USERS: usize = 50_000;
/// The most bytes of rights and password hashes, for all users together.
const MAX_BYTES: usize = 16 << 20;
/// The most rights of one user. A sample may be tried against each right.
const MAX_RIGHTS: usize = 256;
/// The most bytes of one user's rights and password hash.
const MAX_RIGHTS_BYTES: usize = 32 << 10;

/// The most recorded credentials of one user that have not expired.
const MAX_CREDENTIALS: usize = 10_000;
/// What each recorded credential counts as, toward [`MAX_BYTES`].
const CREDENTIAL_BYTES: usize = 64;

/// What is known of one user name. An account outlives a revocation, so that old credentials stay
/// void.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Account {
    /// `None` once the user is revoked.
    user: Option<User>,
    /// The serial of the latest user of this name.
    serial: u64,
    password_hash: Option<String>,
    /// When a user of this name was last revoked.
    revoked: Timestamp,
    /// The user's certificates and long-lived tokens, by their digests.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    credentials: BTreeMap<u128, CredentialRecord>,
}

impl Account {
    /// Every entry that the user is allowed or denied.
    fn rights(&self) -> impl Iterator<Item = &String> {
        self.user.iter().flat_map(|user| user.allow.texts().chain(user.deny.texts()))
    }

    /// The size of the rights and the password hash.
    fn rights_bytes(&self) -> usize {
        self.rights().chain(&self.password_hash).map(String::len).sum()
    }

    /// What the account counts as, toward [`MAX_BYTES`].
    fn bytes(&self) -> usize {
        self.rights_bytes() + CREDENTIAL_BYTES * self.credentials.len()
    }

    /// Whether the user has a certificate from `authority` that is valid at `time`.
    fn has_certificate_from(&self, authority: AuthorityId, time: Timestamp) -> bool {
        let mut records = self.credentials.values();
        records.any(|record| record.authority == Some(authority) && time < record.expires)
    }

    /// Applies a change to the account of `name`. `existed` is false if the account is a blank
    /// that was made for this change. After an error the account must be discarded.
    fn apply(&mut self, name: &str, change: UserChange, existed: bool) -> Result<(), Refusal> {
        let new_user = || User { name: name.to_owned(), ..User::default() };
        if name == EVERYONE {
            self.user.get_or_insert_with(new_user);
        }
        match (change, &mut self.user) {
            // A repeated request changes nothing, even if the user has since been revoked.
            (UserChange::Add { serial, .. }, _) if existed && serial == self.serial => {}
            (UserChange::Add { .. }, Some(_)) => {
                return Err(Refusal::Refused(format!("the user {name:?} exists")));
            }
            (UserChange::Add { serial, role, password_hash }, None) => {
                self.user = Some(User { role, ..new_user() });
                self.serial = serial;
                self.password_hash = password_hash;
            }
            (UserChange::Revoke(time), _) if existed => {
                self.user = None;
                self.password_hash = None;
                self.credentials.clear();
                self.revoked = self.revoked.max(time);
            }
            (UserChange::Revoke(_), _) | (_, None) => return Err(no_such_user(name)),
            (UserChange::PasswordHash(hash), _) => self.password_hash = hash,
            (UserChange::RecordCredential { digest, record, time }, _) => {
                self.credentials.retain(|_, old| time < old.expires);
                if self.credentials.len() >= MAX_CREDENTIALS {
                    return Err(Refusal::Refused(format!(
                        "{name:?} has {MAX_CREDENTIALS} credentials that have not expired; tokens for a day or less have no such limit"
                    )));
                }
                self.credentials.insert(digest, record);
            }
            (UserChange::Quotas(quotas), Some(user)) => {
                for quota in quotas {
                    user.quotas.set(quota);
                }
            }
            (UserChange::Rights(effect, rights), Some(user)) => {
                change_rights(user, effect, &rights)?
            }
        }
        if let Some(user) = &mut self.user {
            user.has_password = self.password_hash.is_some();
        }
        Ok(())
    }
}

/// Allows, denies or unsets each entry of `rights` for the user.
fn change_rights(user: &mut User, effect: Effect, rights: &Rights) -> Result<(), Refusal> {
    let name = &user.name;
    let current = user.allow.lists_mut().into_iter().zip(user.deny.lists_mut());
    for ((allowed, denied), texts) in current.zip(rights.lists()) {
        for text in texts {
            if effect == Effect::Allow && denied.contains(text) {
                return Err(Refusal::Refused(format!(
                    "{text:?} is denied to {name:?}; to allow it, first unset that"
                )));
            }
            let was_allowed = allowed.remove(text);
            let was_denied = denied.remove(text);
            match effect {
                Effect::Allow => {
                    allowed.insert(text.clone());
                }
                Effect::Deny => {
                    denied.insert(text.clone());
                }
                Effect::Unset if was_allowed || was_denied => {}
                Effect::Unset => {
                    return Err(Refusal::Invalid(format!(
                        "{text:?} is neither allowed nor denied to {name:?} in those words"
                    )));
                }
            }
        }
    }
    Ok(())
}

/// The accounts of all users, present and revoked. A clone shares the accounts.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Users {
    accounts: BTreeMap<Arc<str>, Arc<Account>>,
    /// The sum of [`Account::bytes`] over all accounts.
    bytes: usize,
}

/// [`Users`] as format 1 stored them: the accounts by name, and their total size.
#[derive(Deserialize)]
pub struct Format1Users(BTreeMap<Arc<str>, Format1Account>, usize);

/// The first four fields of an [`Account`].
type Format1Account = (Option<User>, u64, Option<String>, Timestamp);

impl From<Format1Users> for Users {
    fn from(Format1Users(old, bytes): Format1Users) -> Self {
        let mut accounts = BTreeMap::new();
        for (name, (user, serial, password_hash, revoked)) in old {
            let credentials = BTreeMap::new();
            accounts
                .insert(name, Account { user, serial, password_hash, revoked, credentials }.into());
        }
        Self { accounts, bytes }
    }
}

impl fmt::Debug for Users {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Users").finish_non_exhaustive()
    }
}

impl Users {
    /// The users whose names sort at or after `first`, in order.
    pub fn starting_at(&self, first: &str) -> impl Iterator<Item = &User> {
        self.accounts.range(Arc::from(first)..).filter_map(|(_, account)| account.user.as_ref())
    }

    /// The user of that name and its account, unless the user is revoked.
    fn user(&self, name: &str) -> Option<(&User, &Account)> {
        let account = self.accounts.get(name)?;
        Some((account.user.as_ref()?, account))
    }

    /// `None` if there is no such user, or the user has no password.
    pub fn password_hash(&self, name: &str) -> Option<&str> {
        self.user(name)?.1.password_hash.as_deref()
    }

    /// The names of the users that can sign in by password.
    pub fn with_passwords(&self) -> Vec<String> {
        self.starting_at("")
            .filter(|user| user.has_password)
            .map(|user| user.name.clone())
            .collect()
    }

    /// Removes every user's password.
    pub fn clear_passwords(&mut self) {
        for name in self.with_passwords() {
            self.apply(&name, UserChange::PasswordHash(None)).expect("the user exists");
        }
    }

    /// The serial to put in a new certificate or token for the user.
    pub fn serial_of(&self, name: &str) -> Result<u64, Refusal> {
        match self.user(name) {
            Some((_, account)) if name != EVERYONE => Ok(account.serial),
            _ => Err(no_such_user(name)),
        }
    }

    /// The record of the user's credential that has this digest.
    pub fn record(&self, name: &str, digest: u128) -> Option<&CredentialRecord> {
        self.accounts.get(name)?.credentials.get(&digest)
    }

    /// The users that have a certificate from `authority` which is valid at `time`.
    pub fn with_certificates_from(&self, authority: AuthorityId, time: Timestamp) -> Vec<String> {
        let holders = self
            .accounts
            .iter()
            .filter(|(_, account)| account.has_certificate_from(authority, time));
        holders.map(|(name, _)| name.to_string()).collect()
    }

    /// Forgets, and so voids, each recorded credential for which `is_void` is true.
    pub fn void_credentials(&mut self, is_void: impl Fn(&CredentialRecord) -> bool) {
        for account in self.accounts.values_mut() {
            let count = account.credentials.values().filter(|record| is_void(record)).count();
            if count > 0 {
                Arc::make_mut(account).credentials.retain(|_, record| !is_void(record));
                self.bytes -= CREDENTIAL_BYTES * count;
            }
        }
    }

    /// Checks that a credential is neither revoked nor expired at `time`. The error says why not.
    pub fn check_credential(
        &self,
        credential: &VerifiedCredential,
        time: Timestamp,
    ) -> Result<(), String> {
        let VerifiedCredential { user: name, source, expires, scope } = credential;
        let is_built_in = match source {
            CredentialSource::BuiltIn => true,
            CredentialSource::Issued { issuer: Issuer::Node(_) | Issuer::Format1, .. } => {
                name == ADMINISTRATOR
            }
            _ => false,
        };
        if let Some(scope) = scope
            && let Some(template) = &scope.template
        {
            self.check_not_revoked(template, *source)
                .map_err(|problem| format!("the template of {name:?} cannot be used: {problem}"))?;
            self.check_template_user(name, scope)?;
            // The name may be that of a user who has been revoked since the token was issued.
            let revoked = self.accounts.get(name.as_str()).map(|account| account.revoked);
            if matches!(*source, CredentialSource::External(issued) if Some(issued) < revoked) {
                return Err(format!("this credential of {name:?} has been revoked"));
            }
        } else if !is_built_in {
            self.check_not_revoked(name, *source)?;
        }
        if time >= *expires {
            return Err(format!("this credential of {name:?} expired at {expires}"));
        }
        if let CredentialSource::Issued { issuer: Issuer::Recorded(digest), .. } = *source
            && self.record(name, digest).is_none()
        {
            return Err(format!(
                "the cluster has no record of this credential of {name:?}; it may be from an authority that has been replaced"
            ));
        }
        Ok(())
    }

    /// Checks that `name`, who has the template in `scope`, can pass for no user of the cluster's own, and is
    /// no administrator. Through `{user}` it would have such a user's topics.
    fn check_template_user(&self, name: &str, scope: &CredentialScope) -> Result<(), String> {
        let is_taken = |name: &str| {
            [ADMINISTRATOR, ANONYMOUS, EVERYONE].contains(&name)
                || name.split_once(':').is_some_and(|(first, _)| first == ADMINISTRATOR)
                || self.user(name).is_some()
        };
        if is_taken(name) || scope.claims.get("sub").is_some_and(|subject| is_taken(subject)) {
            return Err(format!(
                "{name:?} is the name of one of the cluster's own users, so it cannot sign in by a template"
            ));
        }
        match scope.template.as_ref().and_then(|template| self.user(template)) {
            Some((template, _)) if template.role == Role::Administrator => {
                Err(format!("{:?} is an administrator, and so cannot be a template", template.name))
            }
            _ => Ok(()),
        }
    }

    /// Checks that the user exists, and that a credential from `source` is still the user's own.
    fn check_not_revoked(&self, name: &str, source: CredentialSource) -> Result<(), String> {
        let account = match self.accounts.get(name) {
            Some(account) if name != EVERYONE => account,
            _ => return Err(no_such_user(name).into_reason()),
        };
        if account.user.is_none() {
            return Err(format!("the user {name:?} has been revoked"));
        }
        let is_current = match source {
            CredentialSource::Issued { serial, .. } => serial == account.serial,
            CredentialSource::External(issued) => issued >= account.revoked,
            CredentialSource::Password(digest) => {
                account.password_hash.as_deref().map(crate::digest) == Some(digest)
            }
            CredentialSource::Guest | CredentialSource::BuiltIn => true,
        };
        if !is_current {
            return Err(format!("this credential of {name:?} has been revoked or replaced"));
        }
        Ok(())
    }

    /// What the user may do at present. A user that does not exist may do nothing.
    pub fn grant(&self, name: &str) -> Grant {
        self.scoped_grant(name, None)
    }

    /// What the user may do at present, with a credential that has `scope`.
    pub fn scoped_grant(&self, name: &str, scope: Option<&Arc<CredentialScope>>) -> Grant {
        let has_template = template_of(scope).is_some();
        let is_refused = has_template
            && scope.is_some_and(|scope| self.check_template_user(name, scope).is_err());
        let grant = match self.user(template_of(scope).unwrap_or(name)) {
            Some((user, account)) if !is_refused => {
                let everyone = self.user(EVERYONE).map(|(everyone, _)| everyone);
                Grant::from_rights(user, everyone, name, scope.map(Arc::as_ref))
                    .with_serial(account.serial, account.revoked)
            }
            None if name == ADMINISTRATOR && !has_template => Grant::administrator(),
            None if name == ANONYMOUS && !has_template => Grant::anonymous(),
            _ => Grant::without_rights(name),
        };
        grant.within(scope)
    }

    /// What `principal` may do at present. `None` if its user or its template has been revoked.
    pub fn grant_of(&self, principal: &Principal) -> Option<Grant> {
        let Principal { user, serial, scope, .. } = principal;
        let template = template_of(scope.as_ref());
        let is_built_in = template.is_none() && [ADMINISTRATOR, ANONYMOUS].contains(&user.as_str());
        let is_present = self.serial_of(template.unwrap_or(user)) == Ok(*serial);
        (is_built_in || is_present).then(|| self.scoped_grant(user, scope.as_ref()))
    }

    /// Whether any user that the grant of `name` under `scope` depends on differs between `self` and `other`.
    /// If so, that grant may have changed, and the credentials that have it may no longer count.
    pub fn differs_from(
        &self,
        other: &Self,
        name: &str,
        scope: Option<&Arc<CredentialScope>>,
    ) -> bool {
        let subject = scope.and_then(|scope| scope.claims.get("sub")).map(String::as_str);
        let mut names = [name, EVERYONE].into_iter().chain(template_of(scope)).chain(subject);
        names.any(|name| match (self.accounts.get(name), other.accounts.get(name)) {
            (Some(ours), Some(theirs)) => !Arc::ptr_eq(ours, theirs) && ours != theirs,
            (ours, theirs) => ours.is_some() != theirs.is_some(),
        })
    }

    /// Applies a change that has passed [`UserChange::validate`].
    pub fn apply(&mut self, name: &str, change: UserChange) -> Result<(), Refusal> {
        let old = self.accounts.get(name).cloned();
        let mut account = old.as_deref().cloned().unwrap_or_default();
        account.apply(name, change, old.is_some())?;
        let bytes = self.bytes + account.bytes() - old.as_deref().map_or(0, Account::bytes);
        if account.rights().count() > MAX_RIGHTS || account.rights_bytes() > MAX_RIGHTS_BYTES {
            return Err(Refusal::Refused(format!(
                "a user may have {MAX_RIGHTS} rights at most, of 32 KiB in all"
            )));
        }
        if old.is_none() && self.accounts.len() >= MAX_USERS || bytes > MAX_BYTES {
            return Err(Refusal::Refused(format!(
                "there may be {MAX_USERS} users at most, with 16 MiB of rights and credentials in all"
            )));
        }
        self.bytes = bytes;
        self.accounts.insert(name.into(), account.into());
        Ok(())
    }
}

fn template_of(scope: Option<&Arc<CredentialScope>>) -> Option<&str> {
    scope?.template.as_deref()
}

fn no_such_user(name: &str) -> Refusal {
    Refusal::Invalid(format!("there is no user {name:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(serial: u64) -> UserChange {
        UserChange::Add {
            serial,
            role: Role::Client,
            password_hash: Some(format!("hash {serial}")),
        }
    }

    #[test]
    fn no_credential_from_before_a_revocation_counts_for_a_new_user_of_the_name() {
        let mut users = Users::default();
        let now = Timestamp(100);
        users.apply("ann", add(1)).unwrap();
        let old = [
            VerifiedCredential::non_expiring(
                "ann",
                CredentialSource::Issued { serial: 1, issuer: Issuer::Format1 },
            ),
            VerifiedCredential::of_password("ann", "hash 1"),
            VerifiedCredential::non_expiring("ann", CredentialSource::External(Timestamp(10))),
        ];
        assert!(old.iter().all(|credential| users.check_credential(credential, now).is_ok()));
        users.apply("ann", UserChange::Revoke(Timestamp(50))).unwrap();
        // A repeat of the first change, which was held up, does not bring the user back.
        users.apply("ann", add(1)).unwrap();
        assert!(old.iter().all(|credential| users.check_credential(credential, now).is_err()));
        users.apply("ann", add(2)).unwrap();
        assert!(old.iter().all(|credential| users.check_credential(credential, now).is_err()));
        assert_eq!(
            users.check_credential(
                &VerifiedCredential::non_expiring("ann", CredentialSource::External(Timestamp(60))),
                now
            ),
            Ok(())
        );
    }

    #[test]
    fn nobody_signs_in_as_everyone() {
        let mut users = Users::default();
        users
            .apply(EVERYONE, UserChange::Rights(Effect::Allow, Rights::default().publish("#")))
            .unwrap();
        assert!(
            users
                .check_credential(
                    &VerifiedCredential::non_expiring(
                        EVERYONE,
                        CredentialSource::External(Timestamp(1))
                    ),
                    Timestamp(2)
                )
                .is_err()
        );
        assert!(users.serial_of(EVERYONE).is_err());
    }

    #[test]
    fn a_credential_counts_only_from_its_record_until_its_authority_is_replaced() {
        let mut users = Users::default();
        users.apply("ann", add(1)).unwrap();
        let bytes_without_record = users.bytes;
        let source = CredentialSource::Issued { serial: 1, issuer: Issuer::Recorded(7) };
        let credential = VerifiedCredential::non_expiring("ann", source);
        assert!(
            users.check_credential(&credential, Timestamp(1)).unwrap_err().contains("no record")
        );
        let record = CredentialRecord { expires: Timestamp::END, authority: Some(AuthorityId(5)) };
        users
            .apply("ann", UserChange::RecordCredential { digest: 7, record, time: Timestamp(1) })
            .unwrap();
        assert_eq!(users.check_credential(&credential, Timestamp(1)), Ok(()));
        users.void_credentials(|record| record.authority == Some(AuthorityId(5)));
        assert!(users.check_credential(&credential, Timestamp(1)).is_err());
        assert_eq!(users.bytes, bytes_without_record);
    }
}
