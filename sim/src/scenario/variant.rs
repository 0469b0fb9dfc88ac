//! A scenario with some of its keys changed, which is one point of a sweep.

use serde::{Deserialize, Serialize};
use toml::{Table, Value};

use super::{Problem, Scenario};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Variant {
    pub label: String,
    /// By keys such as `subscriber.0.count`.
    pub set: Table,
}

impl Variant {
    /// The variants that `KEY=A,B,…` describes.
    pub fn sweep(text: &str) -> Result<Vec<Self>, String> {
        let (key, values) = text.split_once('=').ok_or("a sweep looks like KEY=A,B,C")?;
        let variant = |label: &str| {
            let value = label.parse().unwrap_or_else(|_| Value::from(label));
            Self {
                label: label.to_owned(),
                set: Table::from_iter([(key.trim().to_owned(), value)]),
            }
        };
        Ok(values.split(',').map(str::trim).map(variant).collect())
    }
}

impl Scenario {
    pub fn with(&self, variant: &Variant) -> Result<Self, String> {
        let mut root = Value::try_from(Self { variants: Vec::new(), ..self.clone() })
            .map_err(|e| e.to_string())?;
        for (key, value) in &variant.set {
            set(&mut root, key, value).ok_or_else(|| format!("a scenario has no key {key}"))?;
        }
        let label = &variant.label;
        let changed: Self = root
            .try_into()
            .map_err(|error: toml::de::Error| format!("{label}: {}", error.message()))?;
        changed
            .validate()
            .map_err(|Problem { key, reason }| format!("{label}: {key}: {reason}"))?;
        if changed.node_config != self.node_config || !changed.variants.is_empty() {
            return Err(format!("{label}: a variant cannot set node-config or variant"));
        }
        Ok(changed)
    }
}

/// A table is merged into the one that is there, since TOML reads `a.b = 1` as a table.
fn set(root: &mut Value, key: &str, value: &Value) -> Option<()> {
    let mut place = root;
    for step in key.split('.') {
        place = match place {
            Value::Array(items) => items.get_mut(step.parse::<usize>().ok()?)?,
            Value::Table(table) => table.entry(step).or_insert(Table::new().into()),
            _ => return None,
        };
    }
    match value {
        Value::Table(table) => table.iter().try_for_each(|(key, value)| set(place, key, value))?,
        _ => *place = value.clone(),
    }
    Some(())
}
