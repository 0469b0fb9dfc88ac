//! The grant: what one user may do at present, and the authorization checks against that.
//!
//! A node makes a grant for each connection, and also sends it to the client, so that the library
//! can refuse early. Each `check_` method returns the refusal to send to the client.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::permissions::Permissions;
use super::placeholders::PlaceholderValues;
use super::reserved_topics::BROKER_TOPIC_PREFIX;
use super::{
    ADMINISTRATOR, ANONYMOUS, BUCKET_PREFIX, CredentialScope, DEAD_LETTER_PREFIX, LATE_PREFIX,
    MarkerTopic, Ownership, Principal, Quotas, Role, SCHEDULE_PREFIX, STATE_PREFIX, TopicAcl, User,
    user_of,
};
use crate::model::{Refusal, Scope, parse_interest};
use crate::topic::Pattern;
use crate::{Batch, Limits, Priority, PublisherId, Timestamp, digest};

/// A user's own rights merged with those of the user `*`, with the placeholders filled in. If the user signed
/// in with a scoped token, the grant allows only what that token's rights allow too.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    /// The user's name.
    pub user: String,
    /// What the user may do besides using topics.
    pub role: Role,
    /// The user's own quotas, with those of `*` where the user has none.
    pub quotas: Quotas,
    /// Whether the user may use every topic, durable subscription and group.
    pub is_unrestricted: bool,
    /// What the user's rights allow.
    permissions: Permissions,
    /// What the rights in a scoped token allow.
    token_permissions: Option<Box<Permissions>>,
    scope: Option<Arc<CredentialScope>>,
    /// The [id](CredentialScope::id) of `scope`, or 0.
    scope_id: u64,
    /// True if the node that made the grant is out of touch with the coordinator, and so may have
    /// missed a change of rights. A denial then tells the client to try again.
    pub may_be_stale: bool,
    /// With `revoked`, tells the user from earlier users of the same name. See [`Ownership`].
    serial: u64,
    revoked: Timestamp,
}

impl Grant {
    /// A grant that allows nothing, as for a user that does not exist.
    pub fn without_rights(user: &str) -> Self {
        Self { user: user.to_owned(), ..Self::default() }
    }

    /// The grant of the built-in administrator, who may do anything.
    pub fn administrator() -> Self {
        Self {
            role: Role::Administrator,
            is_unrestricted: true,
            ..Self::without_rights(ADMINISTRATOR)
        }
    }

    /// The grant of a client with no credential, on a node that asks for none. It allows every
    /// topic, but no administration.
    pub fn anonymous() -> Self {
        Self { is_unrestricted: true, ..Self::without_rights(ANONYMOUS) }
    }

    /// Merges the rights of `user` with those of `everyone`, the user `*`.
    pub fn of(user: &User, everyone: Option<&User>) -> Self {
        Self::from_rights(user, everyone, &user.name, None)
    }

    /// The grant of `name`, who has the rights of `user` and `everyone`, and the claims of `scope`. The two
    /// names differ if `user` is a template. The caller goes on with [`within`](Self::within).
    pub(super) fn from_rights(
        user: &User,
        everyone: Option<&User>,
        name: &str,
        scope: Option<&CredentialScope>,
    ) -> Self {
        let users = || everyone.into_iter().chain([user]);
        let allow = Vec::from_iter(users().map(|user| &user.allow));
        let deny = Vec::from_iter(users().map(|user| &user.deny));
        let permissions = Permissions::new(&allow, &deny, PlaceholderValues::new(name, scope));
        let is_unrestricted = user.role == Role::Administrator;
        let quotas = match everyone {
            Some(everyone) if !is_unrestricted => user.quotas.or(everyone.quotas),
            _ => user.quotas,
        };
        Self {
            user: name.to_owned(),
            role: user.role,
            quotas,
            is_unrestricted,
            permissions,
            ..Self::default()
        }
    }

    /// The grant for a credential that has `scope`. A token that carries rights has no role but a client's.
    pub(super) fn within(mut self, scope: Option<&Arc<CredentialScope>>) -> Self {
        let Some(scope) = scope else { return self };
        if let Some(rights) = &scope.rights {
            let token = Permissions::new(&[rights], &[], PlaceholderValues::new(&self.user, None));
            if self.is_unrestricted {
                self.permissions = token.clone();
            }
            self.token_permissions = Some(token.into());
            self.is_unrestricted = false;
            self.role = Role::Client;
        }
        Self { scope: Some(scope.clone()), scope_id: scope.id(), ..self }
    }

    /// What the connection's token says besides its user's name.
    pub fn scope(&self) -> Option<&Arc<CredentialScope>> {
        self.scope.as_ref()
    }

    /// Whether `allows` holds for the user's permissions, and for those of a scoped token.
    fn is_permitted(&self, allows: impl Fn(&Permissions) -> bool) -> bool {
        allows(&self.permissions) && self.token_permissions.as_deref().is_none_or(allows)
    }

    /// Adds what tells the user from earlier users of the same name. See [`Ownership`].
    pub(super) fn with_serial(self, serial: u64, revoked: Timestamp) -> Self {
        Self { serial, revoked, ..self }
    }

    /// The identity under which the user owns durable subscriptions, groups and MQTT sessions.
    pub fn ownership(&self) -> Ownership {
        Ownership {
            user: self.user.clone(),
            serial: self.serial,
            revoked: self.revoked,
            scope: self.scope_id,
        }
    }

    /// The identity under which the connection makes schedules.
    pub fn principal(&self) -> Principal {
        Principal {
            user: self.user.clone(),
            serial: self.serial,
            is_unrestricted: self.is_unrestricted,
            scope: self.scope.clone(),
        }
    }

    /// The refusal that says that the user may not do `what`. If the grant may be stale, the refusal is
    /// one that the client retries.
    fn deny(&self, what: impl std::fmt::Display) -> Refusal {
        let token = if self.token_permissions.is_some() { "this token of " } else { "" };
        let denial = format!("{token}the user {:?} may not {what}", self.user);
        if self.may_be_stale {
            Refusal::provisional_denial(&denial)
        } else {
            Refusal::Denied(denial)
        }
    }

    /// Checks that the user has `role` or a higher role.
    pub fn require(&self, role: Role) -> Result<(), Refusal> {
        if self.role >= role {
            return Ok(());
        }
        let who = if role == Role::Monitor {
            "an administrator or a monitor"
        } else {
            "an administrator"
        };
        Err(self.deny(format_args!("do that: only {who} may")))
    }

    /// Checks that the user may publish on `topic` at `priority`.
    pub fn check_publish(&self, topic: &str, priority: Priority) -> Result<(), Refusal> {
        if topic.starts_with(BROKER_TOPIC_PREFIX) {
            return Err(Refusal::Invalid(format!(
                "only the broker publishes under {BROKER_TOPIC_PREFIX}"
            )));
        }
        if topic.starts_with(BUCKET_PREFIX) {
            return Err(Refusal::Invalid(format!(
                "only key-value writes publish under {BUCKET_PREFIX}; use `tidings kv put`, or a bucket in the library"
            )));
        }
        self.check_write(topic, priority)
    }

    /// Like [`check_publish`](Self::check_publish), but also allows the topics of keys.
    pub fn check_write(&self, topic: &str, priority: Priority) -> Result<(), Refusal> {
        if !self.is_unrestricted && !self.is_permitted(|it| it.publish.allows_topic(topic)) {
            return Err(self.deny(format_args!("publish on {topic:?}")));
        }
        match self.quotas.priority {
            Some(max) if priority > max => {
                Err(self.deny(format_args!("publish above priority {max}")))
            }
            _ => Ok(()),
        }
    }

    /// Checks that the user may subscribe to `topic`.
    pub fn check_read(&self, topic: &str) -> Result<(), Refusal> {
        let is_allowed = || self.is_permitted(|it| it.subscribe.allows_topic(topic));
        let is_closed = topic.starts_with(SCHEDULE_PREFIX) || topic.starts_with(STATE_PREFIX);
        if self.is_unrestricted || (is_allowed() && !is_closed) {
            return Ok(());
        }
        Err(self.deny(format_args!("read {topic:?}")))
    }

    /// Checks the batch's topics and priority with `check_publish`.
    pub fn check_batch(&self, batch: &Batch) -> Result<(), Refusal> {
        // Searching the body is quicker than decoding its records, which nearly every batch can then skip.
        let may_have_reserved_topic = || {
            let has = |prefix: &str| memchr::memmem::find(&batch.body, prefix.as_bytes()).is_some();
            memchr::memchr(b'$', &batch.body).is_some()
                && (has(BROKER_TOPIC_PREFIX) || has(BUCKET_PREFIX))
        };
        if self.is_unrestricted && self.quotas.priority.is_none() && !may_have_reserved_topic() {
            return Ok(());
        }
        // Neighbouring samples often share a topic, which is then checked once.
        let mut last_checked = "";
        for (record, _) in batch.records() {
            if !record.is_withdrawn() && record.topic != last_checked {
                self.check_publish(record.topic, batch.flow.priority)?;
                last_checked = record.topic;
            }
        }
        Ok(())
    }

    /// The reason to give a client that publishes faster than its user's rate quota.
    pub fn rate_limit_message(&self) -> String {
        format!(
            "the user {:?} may publish {} samples a second",
            self.user,
            self.quotas.rate.unwrap_or(u32::MAX)
        )
    }

    /// Checks that `publisher` is one of the user's [own ids](Self::own_publisher_id).
    pub fn check_publisher(&self, publisher: PublisherId) -> Result<(), Refusal> {
        if self.own_publisher_id(publisher) != publisher {
            return Err(self.deny("publish as another"));
        }
        Ok(())
    }

    /// A topic for replies. The user's name is one level, so that a right can let only this user
    /// read the topic.
    pub fn reply_topic(&self, random: u128) -> String {
        format!("$reply/{}/{random:032x}", self.user)
    }

    /// Checks that the user may publish on some topic of each advertised pattern.
    pub fn check_advert(&self, patterns: &[Pattern]) -> Result<(), Refusal> {
        if self.is_unrestricted {
            return Ok(());
        }
        match patterns
            .iter()
            .find(|pattern| !self.is_permitted(|it| it.publish.allows_some(pattern)))
        {
            Some(denied) => Err(self.deny(format_args!("publish on {:?}", denied.as_str()))),
            None => Ok(()),
        }
    }

    /// Checks that the user may store keys with a step. Keys take room on disk as samples do, so a user
    /// who may only read stores none.
    pub fn check_stores_keys(&self) -> Result<(), Refusal> {
        if self.is_unrestricted || self.is_permitted(|it| it.publish.allows_any()) {
            return Ok(());
        }
        Err(self.deny("publish on any topic, and so may not store a stage's keys"))
    }

    /// Maps a publisher id into the user's own range. Unless the user is unrestricted, the high
    /// half becomes a hash of the user's name. So nobody can use up another user's sequence
    /// numbers, take that user's publisher name, or pass for that user in a filter. A scoped token
    /// has a range of its own.
    pub fn own_publisher_id(&self, publisher: PublisherId) -> PublisherId {
        const LOW_HALF: u128 = u64::MAX as u128;
        if self.is_unrestricted {
            return publisher;
        }
        let range = digest(&self.user) ^ (u128::from(self.scope_id) << 64);
        PublisherId((range & !LOW_HALF) | (publisher.0 & LOW_HALF))
    }

    /// The ACL that each sample of a subscription to `patterns` must pass, or `None` if the user
    /// may read them all. Refuses a pattern of which the user may read nothing. If the patterns came
    /// from a channel, `scope` must be given, with that channel's name, filter and values.
    pub fn subscription_acl(
        &self,
        patterns: &[Pattern],
        scope: Option<&Scope>,
    ) -> Result<Option<TopicAcl>, Refusal> {
        if self.is_unrestricted {
            return Ok(None);
        }
        if let Some(marker) = MarkerTopic::followed_by(patterns) {
            return self.check_changelog(marker).map(|()| None);
        }
        let mut acl = self.permissions.readable(patterns, scope);
        if let Some(token) = &self.token_permissions {
            acl = acl.intersection(&token.readable(patterns, scope));
        }
        // A stage needs no right to its redrive topic, since each copy is checked by its original topic.
        if let [only] = patterns
            && only.as_str().starts_with(super::REDRIVE_PREFIX)
        {
            acl.allow_also(patterns);
            return Ok(Some(acl));
        }
        // Pending schedules and stages' keys come from every topic and user, so no right opens them.
        if patterns.iter().any(|pattern| pattern.as_str().starts_with(BROKER_TOPIC_PREFIX)) {
            acl.deny_also(Pattern::new_unchecked(format!("{SCHEDULE_PREFIX}#")));
            acl.deny_also(Pattern::new_unchecked(format!("{STATE_PREFIX}#")));
        }
        if let Some(denied) = patterns.iter().find(|pattern| !acl.allows_some(pattern)) {
            return Err(match scope.and_then(|scope| scope.channel.as_ref()) {
                // The refusal must not reveal the pattern behind a channel that the user may not read.
                Some(channel) => {
                    self.deny(format_args!("read the channel {channel:?} with those values"))
                }
                None => self.deny(format_args!("subscribe to {:?}", denied.as_str())),
            });
        }
        // Each dead letter or late input is also checked by its original topic, so those always need the ACL.
        let needs_no_check =
            |pattern: &Pattern| acl.allows_all(pattern) && !is_dead_letter_or_late_pattern(pattern);
        Ok(if patterns.iter().all(needs_no_check) { None } else { Some(acl) })
    }

    /// Checks that the user may subscribe to `scope`. A shared group (`is_shared`) reads once for
    /// all its members, so each member must be allowed to read the whole scope.
    pub fn check_scope(&self, scope: &Scope, is_shared: bool) -> Result<(), Refusal> {
        if self.is_unrestricted {
            return Ok(());
        }
        let patterns = parse_interest(&scope.patterns, None, &Limits::CEILING)?.0;
        match self.subscription_acl(&patterns, Some(scope))? {
            Some(_) if is_shared => {
                Err(self.deny("join a shared group unless it may read all that the group does"))
            }
            _ => Ok(()),
        }
    }

    /// Checks that the user owns the durable subscription or group `name`, or has a right to share it.
    /// `owner` and `last_used` come from that group's record. A scoped token owns only what tokens with
    /// the same rights have made. It must name any other group, even one of its own user.
    pub fn check_name(&self, name: &str, owner: &str, last_used: Timestamp) -> Result<(), Refusal> {
        if self.may_use_group(name, |ownership| ownership.owns(owner, last_used)) {
            return Ok(());
        }
        let whose = if user_of(owner) != self.user {
            "another user's"
        } else if self.scope_id != 0 || owner.split('#').count() > 2 {
            "owned under other rights or another template"
        } else {
            "a revoked user's of the same name"
        };
        Err(self.deny(format_args!("use {name:?}, which is {whose}")))
    }

    /// Whether the user owns or may share the group `name`. `owns` says whether an identity is the
    /// group's owner.
    fn may_use_group(&self, name: &str, owns: impl Fn(&Ownership) -> bool) -> bool {
        let ownership = self.ownership();
        let is_shared = || match &self.token_permissions {
            None => self.permissions.shares(name),
            Some(token) => {
                let user = Ownership { scope: 0, ..ownership.clone() };
                token.shares(name) && (self.permissions.shares(name) || owns(&user))
            }
        };
        self.is_unrestricted || owns(&ownership) || is_shared()
    }

    /// Checks that the user may read a stage's keys, as whoever may use its group may.
    fn check_changelog(&self, marker: MarkerTopic<'_>) -> Result<(), Refusal> {
        // An owner that format 1 recorded is a bare name, which counts only if it was never revoked.
        let owns = |who: &Ownership| {
            marker.is_owned_by(&who.owner())
                || (marker.is_owned_by(&who.user) && who.owns(&who.user, Timestamp::START))
        };
        if self.may_use_group(marker.group, owns) {
            return Ok(());
        }
        Err(self.deny(format_args!("read the keys of {:?}", marker.group)))
    }

    /// Checks that one connection of the user may have `count` subscriptions.
    pub fn check_subscriptions(&self, count: usize) -> Result<(), Refusal> {
        match self.quotas.subscriptions {
            Some(max) if count > max as usize => Err(Refusal::Refused(format!(
                "the user {:?} may have {max} subscriptions on a connection",
                self.user
            ))),
            _ => Ok(()),
        }
    }
}

fn is_dead_letter_or_late_pattern(pattern: &Pattern) -> bool {
    [DEAD_LETTER_PREFIX, LATE_PREFIX].iter().any(|prefix| pattern.as_str().starts_with(prefix))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::access::{ORIGINAL_TOPIC_ATTRIBUTE, Rights};
    use crate::{Attributes, encode_attributes};

    #[test]
    fn not_even_an_administrator_publishes_under_the_brokers_prefix() {
        let check = |topic, payload: &str| {
            let record =
                crate::Record { topic, payload: payload.as_bytes(), ..crate::Record::WITHDRAWN };
            let batch = Batch {
                publisher: PublisherId(1),
                flow: crate::Flow::new(Default::default(), None, Priority::NORMAL).unwrap(),
                sequence: 1,
                count: 1,
                origin: crate::Timestamp::START,
                body: crate::format::encode(&record).into(),
            };
            Grant::administrator().check_batch(&batch)
        };
        assert!(matches!(check("$tidings/events", ""), Err(Refusal::Invalid(_))));
        assert_eq!(check("notes", "$tidings/events"), Ok(()));
    }

    fn grant(allow: Rights, deny: Rights) -> Grant {
        Grant::of(&User { name: "ann".into(), allow, deny, ..User::default() }, None)
    }

    fn pattern(text: &str) -> Pattern {
        Pattern::parse(text, &Limits::default()).unwrap()
    }

    #[test]
    fn a_dead_letter_needs_the_topic_that_it_came_from() {
        let grant =
            grant(Rights::default().subscribe("$dead/#").subscribe("{user}/#"), Rights::default());
        let acl = grant.subscription_acl(&[pattern("$dead/g")], None).unwrap().unwrap();
        let allows_sample = |first: &str| {
            let mut attributes = Attributes::default();
            attributes.insert(ORIGINAL_TOPIC_ATTRIBUTE, first);
            let attributes = &encode_attributes(&attributes, &Limits::default()).unwrap();
            acl.allows_sample("$dead/g", attributes)
        };
        assert_eq!([allows_sample("ann/x"), allows_sample("bob/x")], [true, false]);
    }

    #[test]
    fn a_channel_opens_its_own_topics_only_and_yields_to_a_denial() {
        let grant = grant(Rights::default().channel("c"), Rights::default().subscribe("q/secret"));
        let channel = |name: &str| Scope { channel: Some(name.into()), ..Scope::default() };
        let acl = grant.subscription_acl(&[pattern("q/+")], Some(&channel("c"))).unwrap().unwrap();
        assert_eq!([acl.allows_topic("q/a"), acl.allows_topic("q/secret")], [true, false]);
        assert!(grant.subscription_acl(&[pattern("q/+")], None).is_err());
        assert!(grant.subscription_acl(&[pattern("q/+")], Some(&channel("d"))).is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(8), failure_persistence: None, cases: 2000, ..Default::default() })]

        #[test]
        fn a_subscription_gets_just_the_topics_that_are_allowed_and_not_denied(
            texts in prop::collection::vec(r"((a|\$s|\+)/)?((a|b|\+)/)?(a|b|\+|#)", 5),
            topic in r"((a|\$s)/)?((a|b)/)?(a|b)",
        ) {
            let rights = |texts: &[String]| texts.iter().fold(Rights::default(), Rights::subscribe);
            let asked = pattern(&texts[0]);
            let any = |texts: &[String]| texts.iter().any(|text| pattern(text).matches(&topic));
            let gets = match grant(rights(&texts[1..4]), rights(&texts[4..])).subscription_acl(std::slice::from_ref(&asked), None) {
                Ok(acl) => acl.is_none_or(|acl| acl.allows_topic(&topic)),
                Err(_) => false,
            };
            prop_assert!(!asked.matches(&topic) || gets == (any(&texts[1..4]) && !any(&texts[4..])));
        }
    }
}
