//! The default context, and the named copies in `contexts/` beside it. `tidings context` uses these.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use tidings_client::Context;

use super::context_file::{is_same_user, path_from_environment, write_secret};
use crate::failure::{Failure, Outcome};
use crate::output::note;

/// A snapshot of the contexts that are saved on this machine.
pub struct SavedContexts {
    default_path: PathBuf,
    default: Option<Context>,
    by_name: BTreeMap<String, Context>,
}

impl SavedContexts {
    pub fn load() -> Outcome<Self> {
        let default_path =
            Context::default_path().ok_or_else(|| Failure::invalid("there is no home folder"))?;
        let folder = default_path.with_file_name("contexts");
        let mut by_name = BTreeMap::new();
        if folder.exists() {
            for entry in folder.read_dir()? {
                let entry = entry?;
                if let Some(name) = entry.file_name().to_string_lossy().strip_suffix(".toml") {
                    by_name.insert(name.to_owned(), Context::from_file(entry.path())?);
                }
            }
        }
        let default =
            if default_path.exists() { Some(Context::from_file(&default_path)?) } else { None };
        Ok(Self { default_path, default, by_name })
    }

    /// Every context with its name. A default that has no name comes first.
    pub fn iter(&self) -> impl Iterator<Item = (Option<&str>, &Context)> {
        let unnamed = self.unnamed_default().map(|context| (None, context));
        let named = self.by_name.iter().map(|(name, context)| (Some(name.as_str()), context));
        unnamed.into_iter().chain(named)
    }

    /// Whether `context` has the default's credential. Addresses and authorities are not compared, since
    /// they change with the cluster's members and in a rotation.
    pub fn is_default(&self, context: &Context) -> bool {
        self.default.as_ref().is_some_and(|default| has_same_credential(default, context))
    }

    /// Makes a saved context or a file the default, and saves a copy of it as `name`. A default that
    /// would be lost by that is saved first, as `earlier-N`.
    pub fn make_default(&self, name_or_file: &str, name: Option<String>) -> Outcome {
        let (own_name, context) = self.find(name_or_file)?;
        let name = name.unwrap_or(own_name);
        self.check_name(&name, &context)?;
        if let Some(old) = self.unnamed_default()
            && !has_same_credential(old, &context)
        {
            let free_name = (1..)
                .map(|number| format!("earlier-{number}"))
                .find(|free| !self.by_name.contains_key(free) && *free != name)
                .expect("the numbers do not run out");
            self.save_as(&free_name, old)?;
            note(format_args!("the earlier default is saved as {free_name}"));
        }
        self.save_as(&name, &context)?;
        write_secret(&self.default_path, &context.to_toml())?;
        note(format_args!("{name} is the default context"));
        if path_from_environment().is_some() {
            note("warning: TIDINGS_CONTEXT is set, and comes before the default");
        }
        Ok(())
    }

    /// Replaces each named copy of the default with `updated`, so that `context use` does not bring back an
    /// authority or addresses that are out of date.
    pub fn update_copies_of_default(&self, updated: &Context) -> Outcome {
        for (name, saved) in &self.by_name {
            if self.is_default(saved) {
                self.save_as(name, &updated.in_zone_of(Some(saved.clone())))?;
            }
        }
        Ok(())
    }

    /// The default, if no named context has its credential. `serve` and `dev` write such defaults.
    fn unnamed_default(&self) -> Option<&Context> {
        let default = self.default.as_ref()?;
        let has_name = self.by_name.values().any(|saved| has_same_credential(saved, default));
        if has_name { None } else { Some(default) }
    }

    /// The saved context of that name, or else the file at that path, with the name that it suggests.
    fn find(&self, name_or_file: &str) -> Outcome<(String, Context)> {
        if let Some(context) = self.by_name.get(name_or_file) {
            return Ok((name_or_file.to_owned(), context.clone()));
        }
        if is_valid_name(name_or_file) && !Path::new(name_or_file).exists() {
            return Err(Failure::invalid(format!(
                "{name_or_file:?} is neither a saved context nor a file; see `tidings context list`"
            )));
        }
        let path = std::path::absolute(name_or_file)?;
        let name = if path.ends_with("context.toml") {
            path.parent().and_then(Path::file_name)
        } else {
            path.file_stem()
        };
        Ok((name.unwrap_or_default().to_string_lossy().into_owned(), Context::from_file(&path)?))
    }

    /// Refuses a name that is not valid, or that another cluster's or user's context has.
    fn check_name(&self, name: &str, context: &Context) -> Outcome {
        if !is_valid_name(name) {
            return Err(Failure::invalid(format!(
                "{name:?} will not do: give a --name of up to 64 letters, digits, - and _"
            )));
        }
        if let Some(old) = self.by_name.get(name)
            && !is_same_user(old, context)
        {
            return Err(Failure::invalid(format!(
                "{name:?} is the context of another cluster or user; give another --name"
            )));
        }
        Ok(())
    }

    fn save_as(&self, name: &str, context: &Context) -> Outcome {
        let path = self.default_path.with_file_name(format!("contexts/{name}.toml"));
        write_secret(&path, &context.to_toml())
    }
}

fn has_same_credential(a: &Context, b: &Context) -> bool {
    is_same_user(a, b)
        && a.credential().certificate == b.credential().certificate
        && a.secret() == b.secret()
}

fn is_valid_name(text: &str) -> bool {
    (1..=64).contains(&text.len()) && text.chars().all(|c| c.is_alphanumeric() || "-_".contains(c))
}
