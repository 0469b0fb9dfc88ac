//! Authentication and authorization: the users that operators define, the credentials that prove
//! who a client is, and the [`Grant`] that says what its connection may do.

mod grant;
mod login;
mod ownership;
mod quotas;
mod rate_limit;
mod reserved_topics;
mod rights;
mod topic_acl;
mod user;
mod user_change;
mod users;

pub use grant::Grant;
pub use login::{
    CredentialSource, Identity, Issuer, ListenerKind, LoginAttempt, NodeClaim, Protocol, Secret,
    VerifiedCredential,
};
pub use ownership::{Ownership, user_of};
pub use quotas::{Quota, Quotas};
pub use rate_limit::RateLimiters;
pub use reserved_topics::{DEAD_LETTER_PREFIX, EVENTS_TOPIC, ORIGINAL_TOPIC_ATTRIBUTE};
pub use rights::{Rights, validate_rights};
pub use topic_acl::TopicAcl;
pub use user::{ADMINISTRATOR, ANONYMOUS, EVERYONE, Role, User, check_user_name};
pub use user_change::{CredentialRecord, Effect, UserChange};
pub use users::{Format1Users, Users};
