//! Authentication and authorization: the users that operators define, the credentials that prove
//! who a client is, and the [`Grant`] that says what its connection may do.

mod changelog_topic;
mod channel_right;
mod credential_scope;
mod grant;
mod login;
mod ownership;
mod permissions;
mod placeholders;
mod principal;
mod quotas;
mod rate_limit;
mod reserved_topics;
mod rights;
mod topic_acl;
mod user;
mod user_change;
mod users;
mod validation;

pub use changelog_topic::MarkerTopic;
pub use credential_scope::CredentialScope;
pub use grant::Grant;
pub use login::{
    CredentialSource, Identity, Issuer, ListenerKind, LoginAttempt, NodeClaim, Protocol, Secret,
    VerifiedCredential,
};
pub use ownership::{Ownership, is_scoped_owner, user_of};
pub use placeholders::topic_level;
pub use principal::Principal;
pub use quotas::{Quota, Quotas};
pub use rate_limit::RateLimiters;
pub use reserved_topics::{
    BUCKET_PREFIX, DEAD_LETTER_PREFIX, EVENTS_TOPIC, LATE_PREFIX, ORIGINAL_TOPIC_ATTRIBUTE,
    REDRIVE_PREFIX, SCHEDULE_PREFIX, STATE_PREFIX,
};
pub use rights::Rights;
pub use topic_acl::TopicAcl;
pub use user::{ADMINISTRATOR, ANONYMOUS, EVERYONE, Role, User, check_user_name};
pub use user_change::{CredentialRecord, Effect, UserChange};
pub use users::{Format1Users, Users};
pub use validation::{validate_rights, validate_token_rights};
