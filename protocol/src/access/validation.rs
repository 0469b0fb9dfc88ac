//! Checks the rights that an operator gives to a user or puts in a token.

use super::Rights;
use super::channel_right::ChannelRight;
use super::placeholders::{Placeholder, fill_in};
use crate::Limits;
use crate::model::{Refusal, check_name};
use crate::topic::Pattern;

/// The most rights in a scoped token, and the most bytes in them. The token must fit an HTTP header.
const MAX_TOKEN_RIGHTS: usize = 32;
const MAX_TOKEN_RIGHTS_BYTES: usize = 2048;

/// Checks every pattern, name and placeholder.
pub fn validate_rights(rights: &Rights, limits: &Limits) -> Result<(), Refusal> {
    // A mistyped placeholder would make a denial that denies nothing.
    let example = |text: &str| {
        fill_in(text, |_| Some("x".into())).ok_or_else(|| {
            Refusal::Invalid(format!(
                "{text:?} has braces, and the only placeholders are {{user}} and {{claim.NAME}}"
            ))
        })
    };
    for text in rights.publish.iter().chain(&rights.subscribe) {
        Pattern::parse(&example(text)?, limits)
            .map_err(|error| Refusal::Invalid(format!("bad pattern {text:?}: {error}")))?;
        // No wildcard could stand for such a level in a denial, if the claim were missing.
        let first_level = text.split('/').next().unwrap_or_default();
        if first_level.starts_with('$') && first_level.contains("{claim.") {
            return Err(Refusal::Invalid(format!(
                "bad pattern {text:?}: a first level that begins with $ cannot hold a claim"
            )));
        }
    }
    for text in &rights.channels {
        ChannelRight::validate(&example(text)?)?;
    }
    for text in &rights.names {
        check_name("a durable subscription or group", &example(text)?)?;
    }
    Ok(())
}

/// Checks the rights that a scoped token is to carry.
pub fn validate_token_rights(rights: &Rights, limits: &Limits) -> Result<(), Refusal> {
    validate_rights(rights, limits)?;
    let has_claim = |text: &String| {
        fill_in(text, |placeholder| (placeholder == Placeholder::User).then_some("".into()))
            .is_none()
    };
    let bytes: usize = rights.texts().map(String::len).sum();
    let problem = if rights.is_empty() {
        "a scoped token needs at least one right".into()
    } else if rights.texts().any(has_claim) {
        "the cluster's own tokens have no claims, so write the value in place of {claim.NAME}"
            .into()
    } else if rights.texts().count() > MAX_TOKEN_RIGHTS || bytes > MAX_TOKEN_RIGHTS_BYTES {
        format!(
            "a token may carry {MAX_TOKEN_RIGHTS} rights, of {MAX_TOKEN_RIGHTS_BYTES} bytes in all; use wider patterns, or add a user"
        )
    } else {
        return Ok(());
    };
    Err(Refusal::Invalid(problem))
}
