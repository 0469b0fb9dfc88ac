//! What scoped tokens and the users of templates may do, and what they own.

use std::sync::Arc;

use proptest::prelude::*;

use tidings_protocol::access::*;
use tidings_protocol::topic::Pattern;
use tidings_protocol::wire::Scope;
use tidings_protocol::{Channel, Limits, Priority, PublisherId, Timestamp, bind_channel};

/// The user `ann` with these rights, and the administrator `root`.
fn users(allow: Rights, deny: Rights) -> Users {
    let mut users = Users::default();
    for (serial, name, role) in [(1, "ann", Role::Client), (2, "root", Role::Administrator)] {
        users.apply(name, UserChange::Add { serial, role, password_hash: None }).unwrap();
    }
    users.apply("ann", UserChange::Rights(Effect::Allow, allow)).unwrap();
    users.apply("ann", UserChange::Rights(Effect::Deny, deny)).unwrap();
    users
}

fn token(users: &Users, user: &str, rights: Rights) -> Grant {
    users.scoped_grant(
        user,
        Some(&CredentialScope { rights: Some(rights), ..Default::default() }.into()),
    )
}

fn person(subject: &str, template: &str) -> VerifiedCredential {
    let claims = [("sub".into(), subject.into())].into();
    let scope = CredentialScope { template: Some(template.into()), claims, rights: None };
    VerifiedCredential {
        scope: Some(Arc::new(scope)),
        ..VerifiedCredential::non_expiring(
            topic_level(subject),
            CredentialSource::External(Timestamp(5)),
        )
    }
}

fn pattern(text: &str) -> Pattern {
    Pattern::parse(text, &Limits::default()).unwrap()
}

fn reads(grant: &Grant, asked: &str, topic: &str) -> bool {
    let acl = grant.subscription_acl(&[pattern(asked)], None);
    acl.is_ok_and(|acl| acl.is_none_or(|acl| acl.allows_topic(topic)))
}

#[test]
fn an_administrators_scoped_token_has_only_its_rights() {
    let users = users(Rights::default(), Rights::default());
    for user in ["root", ADMINISTRATOR] {
        let grant = token(&users, user, Rights::default().publish("a/#"));
        assert!(grant.require(Role::Monitor).is_err() && !grant.principal().is_unrestricted);
        assert!(grant.check_publish("a/b", Priority::NORMAL).is_ok());
        assert!(grant.check_publish("b", Priority::NORMAL).is_err() && !reads(&grant, "#", "a/b"));
        assert!(
            grant.check_name("g", &users.grant(user).ownership().owner(), Timestamp::END).is_err()
        );
        assert_eq!(users.grant_of(&grant.principal()), Some(grant));
    }
}

#[test]
fn a_scoped_token_owns_apart_from_its_user_and_shares_only_the_groups_that_it_names() {
    let users = users(Rights::default().subscribe("#"), Rights::default());
    let rights = Rights::default().subscribe("a").name("named");
    let (ann, scoped) = (users.grant("ann"), token(&users, "ann", rights.clone()));
    let (anns, roots) = (ann.ownership().owner(), users.grant("root").ownership().owner());
    let may_use = |name, owner| scoped.check_name(name, owner, Timestamp::END).is_ok();
    assert!(may_use("named", &anns) && !may_use("other", &anns) && !may_use("named", &roots));
    assert!(!may_use("other", "ann"), "an owner from format 1");
    assert!(!scoped.ownership().may_replace(&anns));
    assert!(ann.ownership().may_replace(&scoped.ownership().owner()));
    assert_ne!(scoped.principal().owner_id(), ann.principal().owner_id());
    assert!(scoped.check_publisher(ann.own_publisher_id(PublisherId(1))).is_err());
    assert_eq!(token(&users, "ann", rights).ownership(), scoped.ownership());
}

#[test]
fn a_channel_needs_the_right_of_both_the_user_and_the_token() {
    let users = users(Rights::default().channel("c:to={user}"), Rights::default());
    let channel = Channel::new("c", "mail/:to");
    let to = |name: &str| -> Scope {
        bind_channel(&channel, [("to".to_owned(), name.into())].into()).unwrap()
    };
    let allows = |rights, name| token(&users, "ann", rights).check_scope(&to(name), true).is_ok();
    assert!(
        allows(Rights::default().channel("c"), "ann")
            && allows(Rights::default().subscribe("mail/#"), "ann")
    );
    assert!(
        !allows(Rights::default().channel("c"), "bob")
            && !allows(Rights::default().subscribe("x"), "ann")
    );
    assert!(!reads(
        &token(&users, "ann", Rights::default().subscribe("mail/#")),
        "mail/#",
        "mail/ann"
    ));
}

#[test]
fn a_templates_user_passes_for_nobody_else_and_goes_with_its_template() {
    let mut users = users(Rights::default().subscribe("feed/{user}/#"), Rights::default());
    let signs_in = |users: &Users, subject, template| {
        users.check_credential(&person(subject, template), Timestamp(9)).is_ok()
    };
    let taken = ["ann", "root", ADMINISTRATOR, ANONYMOUS, EVERYONE, "administrator:n1"];
    assert!(taken.into_iter().all(|subject| !signs_in(&users, subject, "ann")));
    let no_templates = ["root", "nobody", ADMINISTRATOR, ANONYMOUS, EVERYONE];
    assert!(no_templates.into_iter().all(|template| !signs_in(&users, "p", template)));
    assert!(signs_in(&users, "idp|a/b:c", "ann"));
    let credential = person("a/b", "ann");
    let grant = users.scoped_grant(&credential.user, credential.scope.as_ref());
    assert!(reads(&grant, "feed/#", "feed/a%2Fb/x") && !reads(&grant, "feed/#", "feed/a/b/x"));
    assert_ne!(grant.principal().owner_id(), users.grant("ann").principal().owner_id());
    assert_eq!(users.grant_of(&grant.principal()).as_ref(), Some(&grant));
    users.apply("ann", UserChange::Revoke(Timestamp(7))).unwrap();
    users
        .apply("ann", UserChange::Add { serial: 3, role: Role::Client, password_hash: None })
        .unwrap();
    assert!(!signs_in(&users, "a/b", "ann"));
    assert_eq!(users.grant_of(&grant.principal()), None);
}

#[test]
fn no_right_opens_pending_schedules() {
    let grant = users(Rights::default().subscribe("$tidings/#"), Rights::default()).grant("ann");
    assert!(reads(&grant, "$tidings/#", EVENTS_TOPIC));
    assert!(
        !reads(&grant, "$tidings/#", "$tidings/schedules/s")
            && !reads(&grant, "$tidings/+/s", "$tidings/schedules/s")
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(8), failure_persistence: None, cases: 2000, ..Default::default() })]

    #[test]
    fn a_scoped_token_reads_just_what_both_it_and_its_user_may(
        texts in prop::collection::vec(r"((a|\$s|\+)/)?((a|b|\+)/)?(a|b|\+|#)", 6),
        topic in r"((a|\$s)/)?((a|b)/)?(a|b)",
    ) {
        let rights = |texts: &[String]| texts.iter().fold(Rights::default(), Rights::subscribe);
        let any = |texts: &[String]| texts.iter().any(|text| pattern(text).matches(&topic));
        let grant = token(&users(rights(&texts[1..3]), rights(&texts[3..4])), "ann", rights(&texts[4..]));
        let may = any(&texts[1..3]) && !any(&texts[3..4]) && any(&texts[4..]);
        prop_assert_eq!(grant.check_read(&topic).is_ok(), may);
        prop_assert!(!any(&texts[..1]) || reads(&grant, &texts[0], &topic) == may);
    }
}
