//! A right to read a channel, which may fix some of its parameters: `NAME` or `NAME:PARAM=VALUE,...`.

use serde::{Deserialize, Serialize};
use tidings_filter::Filter;

use super::placeholders::PlaceholderValues;
use crate::Value;
use crate::model::{Refusal, Scope, check_name};

/// A right to one channel, with its placeholders filled in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct ChannelRight {
    channel: String,
    fixed: Vec<FixedParameter>,
}

/// The one value that a subscriber may give for a parameter.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct FixedParameter {
    name: String,
    /// The value, if the channel's filter has the parameter.
    in_filter: String,
    /// The value, if the channel's pattern has the parameter. Claims are encoded in it, as in any pattern.
    in_pattern: String,
    /// Whether the right spells the value out, with no placeholder.
    is_literal: bool,
}

/// Splits a right into the channel's name and its `PARAM=VALUE` parts. A channel's name may hold a colon.
fn split(text: &str) -> (&str, impl Iterator<Item = &str>) {
    let colon = text.find('=').and_then(|equals| text[..equals].rfind(':'));
    let parts = colon.into_iter().flat_map(|colon| text[colon + 1..].split(','));
    (&text[..colon.unwrap_or(text.len())], parts)
}

impl ChannelRight {
    /// Checks a right in which each placeholder has been replaced by a plain word.
    pub(super) fn validate(text: &str) -> Result<(), Refusal> {
        let (channel, parts) = split(text);
        check_name("a channel", channel)?;
        let mut names = Vec::new();
        for part in parts {
            let (name, value) = part.split_once('=').unwrap_or_default();
            let is_word = name.chars().all(|c| c.is_alphanumeric() || c == '_');
            let is_value = !value.is_empty() && !value.contains(char::is_control);
            if name.is_empty() || !is_word || !is_value || names.contains(&name) {
                return Err(Refusal::Invalid(format!(
                    "a right to the channel {channel:?} fixes each parameter once, as in NAME:PARAM=VALUE,PARAM=VALUE"
                )));
            }
            names.push(name);
        }
        Ok(())
    }

    /// Fills in a right. It is split first, so that no value can add a parameter. `None` if a claim is missing.
    pub(super) fn fill_in(text: &str, values: PlaceholderValues<'_>) -> Option<Self> {
        let (channel, parts) = split(text);
        let mut fixed = Vec::new();
        for part in parts {
            let (name, value) = part.split_once('=')?;
            fixed.push(FixedParameter {
                name: name.to_owned(),
                in_filter: values.in_value(value)?,
                in_pattern: values.in_levels(value)?,
                is_literal: !value.contains('{'),
            });
        }
        Some(Self { channel: values.in_levels(channel)?, fixed })
    }

    /// Whether this is a right to the scope's channel, with the scope's values. The channel has been bound.
    pub(super) fn allows(&self, scope: &Scope) -> bool {
        scope.channel.as_ref() == Some(&self.channel)
            && self.fixed.iter().all(|parameter| parameter.holds_in(scope))
    }
}

impl FixedParameter {
    fn holds_in(&self, scope: &Scope) -> bool {
        let given = match scope.params.get(&self.name) {
            None => return false,
            // A whole float stands for an integer, so the user `7.0` could otherwise read as the user `7`.
            Some(Value::Float(value)) if value.fract() == 0.0 && !self.is_literal => return false,
            Some(value) => value.to_string(),
        };
        let mut filter_parameters =
            scope.filter.iter().flat_map(|text| Filter::parameters(text).unwrap_or_default());
        if !filter_parameters.any(|name| name == self.name) {
            return given == self.in_pattern;
        }
        let mut levels = scope.patterns.iter().flat_map(|pattern| pattern.split('/'));
        let may_be_in_pattern = levels.any(|level| level == given);
        given == self.in_filter && (!may_be_in_pattern || given == self.in_pattern)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::access::CredentialScope;
    use crate::{Channel, bind_channel};

    /// Whether the holder of the claim `id` may read a channel with `customer` set to `value`.
    fn allows(id: &str, (pattern, filter): (&str, Option<&str>), value: impl Into<Value>) -> bool {
        let scope =
            CredentialScope { claims: [("id".into(), id.into())].into(), ..Default::default() };
        let values = PlaceholderValues::new("ann", Some(&scope));
        let right = ChannelRight::fill_in("orders:customer={claim.id}", values).unwrap();
        let channel = Channel { filter: filter.map(Into::into), ..Channel::new("orders", pattern) };
        bind_channel(&channel, [("customer".to_owned(), value.into())].into())
            .is_ok_and(|scope| right.allows(&scope))
    }

    #[test]
    fn a_fixed_parameter_takes_its_own_value_and_no_other_spelling() {
        let by_level = ("orders/:customer", None);
        let by_filter = ("orders", Some("customer == :customer"));
        assert!(allows("7", by_level, 7) && allows("7", by_filter, "7"));
        assert!(!allows("7", by_level, 8) && !allows("7.0", by_level, 7.0));
        assert!(allows("a/b", by_level, "a%2Fb") && allows("a/b", by_filter, "a/b"));
        assert!(!allows("a%2Fb", by_level, "a%2Fb") && !allows("a/b", by_filter, "a%2Fb"));
        assert!(!allows("a%2Fb", ("orders/:customer", Some("to == :customer")), "a%2Fb"));
        assert!(!allows("a,customer=b", by_filter, "b"));
    }

    #[test]
    fn a_malformed_right_is_refused() {
        assert!(
            ["c", "a:b", "a:b:p=1,q=x/y"].iter().all(|text| ChannelRight::validate(text).is_ok())
        );
        let bad = ["c:p=", "c:=1", "c:p=1,", "c:p=1,p=2", ":p=1", "c:p q=1"];
        assert!(bad.iter().all(|text| ChannelRight::validate(text).is_err()));
    }
}
