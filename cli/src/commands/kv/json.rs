//! The objects that `kv` prints under `--json`.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Map, Value, json};
use tidings_client::{Entry, Stamp};

/// A key and its value. A value that is not UTF-8 goes in `value_base64`. `expires` and `attributes` are
/// there only if the key has them.
pub fn describe_entry(entry: &Entry) -> Value {
    let mut object = describe_change(&entry.key, Some(entry.revision));
    match str::from_utf8(&entry.value) {
        Ok(text) => object["value"] = text.into(),
        Err(_) => object["value_base64"] = STANDARD.encode(&entry.value).into(),
    }
    if let Some(expires) = entry.expires {
        object["expires"] = expires.to_string().into();
    }
    let attributes = entry.attributes.iter().map(|(name, value)| (name.to_owned(), value.into()));
    let attributes: Map<String, Value> = attributes.collect();
    if !attributes.is_empty() {
        object["attributes"] = attributes.into();
    }
    object
}

/// A key, and the revision of a change to it.
pub fn describe_change(key: &str, revision: Option<Stamp>) -> Value {
    json!({ "key": key, "revision": revision.map(|revision| revision.to_string()) })
}
