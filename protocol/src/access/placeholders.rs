//! Fills in `{user}` and `{claim.NAME}` in rights.
//!
//! A right is filled in by one pass over its text, so nothing in a value is ever read as a placeholder.

use std::borrow::Cow;
use std::fmt::Write;

use super::CredentialScope;

const CLAIM_PREFIX: &str = "claim.";
/// Stands for a missing claim while a denial is filled in. No pattern or encoded value holds it.
const MISSING: &str = "\0";

/// Spells a value as one level of a topic. `%`, `/`, `+`, `#`, control characters and a leading `$` are
/// percent-encoded, as in a URL, so different values never give the same level.
///
/// This is how a claim, and the `sub` of a template's user, stand in a right's pattern.
pub fn topic_level(value: &str) -> String {
    let mut level = String::with_capacity(value.len());
    for (index, c) in value.char_indices() {
        if c.is_control() || matches!(c, '%' | '/' | '+' | '#') || (c == '$' && index == 0) {
            for byte in c.encode_utf8(&mut [0; 4]).bytes() {
                write!(level, "%{byte:02X}").expect("a string takes any write");
            }
        } else {
            level.push(c);
        }
    }
    level
}

/// One placeholder in a right.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Placeholder<'a> {
    User,
    Claim(&'a str),
}

/// Replaces each placeholder in `text` with what `value_of` gives. Returns `None` if that gives `None`, or if
/// a brace is no part of a placeholder.
pub(super) fn fill_in<'a, 'v>(
    text: &'a str,
    mut value_of: impl FnMut(Placeholder<'a>) -> Option<Cow<'v, str>>,
) -> Option<String> {
    let is_claim_name = |name: &&str| {
        !name.is_empty() && !name.contains(|c: char| c.is_control() || "{=,".contains(c))
    };
    let mut filled = String::with_capacity(text.len());
    let mut rest = text;
    while let Some(start) = rest.find(['{', '}']) {
        let (name, after) = rest[start..].strip_prefix('{')?.split_once('}')?;
        let placeholder = match name {
            "user" => Placeholder::User,
            _ => Placeholder::Claim(name.strip_prefix(CLAIM_PREFIX).filter(is_claim_name)?),
        };
        filled.push_str(&rest[..start]);
        filled.push_str(&value_of(placeholder)?);
        rest = after;
    }
    filled.push_str(rest);
    Some(filled)
}

/// The values of the placeholders for one credential.
#[derive(Clone, Copy)]
pub(super) struct PlaceholderValues<'a> {
    /// The user's name, which is always one level.
    user: &'a str,
    scope: Option<&'a CredentialScope>,
}

impl<'a> PlaceholderValues<'a> {
    pub(super) fn new(user: &'a str, scope: Option<&'a CredentialScope>) -> Self {
        Self { user, scope }
    }

    /// The value as the credential has it. `None` for a claim that is missing.
    fn plain(self, placeholder: Placeholder<'_>) -> Option<&'a str> {
        let claim = |name: &str| Some(self.scope?.claims.get(name)?.as_str());
        match placeholder {
            Placeholder::User if self.scope.is_some_and(|scope| scope.template.is_some()) => {
                claim("sub")
            }
            Placeholder::User => Some(self.user),
            Placeholder::Claim(name) => claim(name),
        }
    }

    fn level(self, placeholder: Placeholder<'_>) -> Option<Cow<'a, str>> {
        match placeholder {
            Placeholder::User => Some(self.user.into()),
            Placeholder::Claim(_) => Some(topic_level(self.plain(placeholder)?).into()),
        }
    }

    /// Fills in an allowed pattern or name. `None` if a claim is missing, and so the right gives nothing.
    pub(super) fn in_levels(self, text: &str) -> Option<String> {
        fill_in(text, |placeholder| self.level(placeholder))
    }

    /// Like [`in_levels`](Self::in_levels), but for a value in a filter, which needs no encoding.
    pub(super) fn in_value(self, text: &str) -> Option<String> {
        fill_in(text, |placeholder| self.plain(placeholder).map(Cow::from))
    }

    /// Fills in a denied pattern. A level with a missing claim becomes `+`, so that the denial covers
    /// whatever the claim might have been.
    pub(super) fn in_denial(self, text: &str) -> String {
        let filled = fill_in(text, |placeholder| self.level(placeholder).or(Some(MISSING.into())));
        let levels = filled.as_deref().unwrap_or(text).split('/');
        Vec::from_iter(levels.map(|level| if level.contains(MISSING) { "+" } else { level }))
            .join("/")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn scope(claims: &[(&str, &str)]) -> CredentialScope {
        let claims = claims.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        CredentialScope { claims, ..CredentialScope::default() }
    }

    #[test]
    fn a_claim_is_never_read_as_a_wildcard_a_level_or_a_placeholder() {
        let scope = scope(&[("a", "$x/#+{user}"), ("https://id.example/org", "o|1:2")]);
        let values = PlaceholderValues::new("ann", Some(&scope));
        assert_eq!(
            values.in_levels("{claim.a}/{claim.https://id.example/org}/{user}").unwrap(),
            "%24x%2F%23%2B{user}/o|1:2/ann"
        );
    }

    #[test]
    fn a_missing_claim_allows_nothing_and_denies_every_value() {
        let values = PlaceholderValues::new("ann", None);
        assert_eq!(values.in_levels("t/{claim.org}/#"), None);
        assert_eq!(values.in_denial("t/org-{claim.org}/{user}/#"), "t/+/ann/#");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(8), failure_persistence: None, cases: 2000, ..Default::default() })]

        #[test]
        fn different_values_give_different_levels(a in "(%|2F|25|24|/|\\$){1,3}", b in "(%|2F|25|24|/|\\$){1,3}") {
            prop_assert_eq!(topic_level(&a) == topic_level(&b), a == b);
        }
    }
}
