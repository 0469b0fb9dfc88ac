//! Picks from an identity provider's token the claims that rights can use, and its user's template.

use std::collections::BTreeMap;

use serde_json::Value;
use tidings_protocol::access::CredentialScope;

/// The most bytes in a claim's name or value. OpenID Connect gives `sub` the same bound.
const MAX_VALUE_BYTES: usize = 255;
/// The most bytes in all claims that are kept. Each connection and each schedule holds a copy.
const MAX_TOTAL_BYTES: usize = 4096;
/// These describe one token or sign-in, and not its user. Without them, a renewed token has the same scope.
const CLAIMS_OF_THE_TOKEN: [&str; 12] = [
    "aud",
    "iss",
    "nbf",
    "auth_time",
    "nonce",
    "at_hash",
    "c_hash",
    "sid",
    "session_state",
    "uti",
    "aio",
    "rh",
];

/// The scope of a provider's token for `subject`. A claim that is left out counts as missing, which never
/// widens a right. The error is a message for the client.
pub fn provider_scope(
    subject: &str,
    others: &BTreeMap<String, Value>,
    template_claim: Option<&str>,
) -> Result<CredentialScope, String> {
    let template = template_claim.map(|name| template_named_by(name, others)).transpose()?;
    if !(1..=MAX_VALUE_BYTES).contains(&subject.len()) {
        return Err(format!("the token's sub must have from 1 to {MAX_VALUE_BYTES} bytes"));
    }
    let usable = others.iter().filter(|(name, _)| !CLAIMS_OF_THE_TOKEN.contains(&name.as_str()));
    let mut claims = BTreeMap::from([("sub".to_owned(), subject.to_owned())]);
    let mut bytes = 0;
    for (name, value) in usable {
        if let Some(value) = text_of(value)
            && name.len() <= MAX_VALUE_BYTES
            && bytes + name.len() + value.len() <= MAX_TOTAL_BYTES
        {
            bytes += name.len() + value.len();
            claims.insert(name.clone(), value);
        }
    }
    Ok(CredentialScope { rights: None, template, claims })
}

/// A token without the claim is refused. It would otherwise sign in as the user that its `sub` names.
fn template_named_by(claim: &str, claims: &BTreeMap<String, Value>) -> Result<String, String> {
    claims.get(claim).and_then(text_of).ok_or_else(|| {
        format!("the token needs the claim {claim:?}, with the name of one user as its template")
    })
}

/// The one value of a claim. Providers often put a single role or group in a list.
fn text_of(value: &Value) -> Option<String> {
    let text = match value {
        Value::String(text) => text.clone(),
        Value::Number(number) if !number.is_f64() => number.to_string(),
        Value::Bool(flag) => flag.to_string(),
        Value::Array(list) if list.len() == 1 => text_of(&list[0])?,
        _ => return None,
    };
    (1..=MAX_VALUE_BYTES).contains(&text.len()).then_some(text)
}
