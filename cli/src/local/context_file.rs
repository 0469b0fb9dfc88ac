//! Reads and writes context files, which hold a cluster's addresses and a credential for it.

use std::path::{Path, PathBuf};

use tidings_client::Context;
use tidings_node::runtime::write_private;

use crate::failure::{Failure, Outcome};

/// Loads `file`, or without one the context in `TIDINGS_CONTEXT` or the default. A credential in the
/// environment takes the place of the file's.
pub fn load_context(file: Option<PathBuf>) -> Outcome<Context> {
    let context = file.map_or_else(Context::load, Context::from_file)?;
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    match ["TIDINGS_TOKEN", "TIDINGS_USER", "TIDINGS_PASSWORD"].map(variable) {
        [None, None, None] => Ok(context),
        [Some(token), None, None] => Ok(context.token(token.trim())),
        [None, Some(user), Some(password)] => Ok(context.password(user, password)),
        _ => {
            Err(Failure::invalid("set either TIDINGS_TOKEN, or TIDINGS_USER and TIDINGS_PASSWORD"))
        }
    }
}

/// The file that `TIDINGS_CONTEXT` names, unless that variable is unset or empty.
pub fn path_from_environment() -> Option<PathBuf> {
    std::env::var_os("TIDINGS_CONTEXT").filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// Writes `DIR/context.toml`. With `may_be_default` the context also becomes the default, unless there is
/// already a default of another cluster or user. Returns what to tell the user about reaching the cluster.
pub fn save_context(context: &Context, dir: &Path, may_be_default: bool) -> Outcome<String> {
    let path = std::path::absolute(dir)?.join("context.toml");
    update_file(context, &path)?;
    let is_earlier_copy =
        |file: &Path| Context::from_file(file).is_ok_and(|saved| is_same_user(&saved, context));
    if may_be_default
        && let Some(default) = Context::default_path()
        && (!default.exists() || is_earlier_copy(&default))
    {
        update_file(context, &default)?;
        return Ok("it is the default context".to_owned());
    }
    Ok(format!("to use it, set TIDINGS_CONTEXT to {}", path.display()))
}

/// Whether two contexts are for one user of one cluster. A rotation changes a cluster's authority, so that
/// is compared only if a context names no cluster.
pub fn is_same_user(a: &Context, b: &Context) -> bool {
    let is_same_cluster = match cluster_of(a).zip(cluster_of(b)) {
        Some((a, b)) => a == b,
        None => a.authority() == b.authority(),
    };
    is_same_cluster && a.user() == b.user()
}

/// The cluster's id as the context's file spells it. `None` if the file names no cluster.
fn cluster_of(context: &Context) -> Option<String> {
    Some(serde_json::to_value(context).ok()?.get("cluster")?.as_str()?.to_owned())
}

/// Writes the context to `path`, keeping the zone and the other preferences of the file there.
fn update_file(context: &Context, path: &Path) -> Outcome {
    let text = context.in_zone_of(Context::from_file(path).ok()).to_toml();
    // An unchanged file is not written again, since a node must be able to start on a full disk.
    if std::fs::read_to_string(path).is_ok_and(|saved| saved == text) {
        return Ok(());
    }
    write_secret(path, &text)
}

/// Writes a file that only its owner can read. A failure names the file.
pub fn write_secret(path: &Path, text: &str) -> Outcome {
    write_private(path, text).map_err(|error| Failure::from(error).at(path.display()))
}
