//! `tidings context`: shows and updates contexts, and chooses the default.

use std::path::PathBuf;

use serde_json::{Value, json};
use tidings_client::Context;
use tidings_protocol::access::Secret;

use crate::connection::{Connection, with_request_timeout};
use crate::failure::{Failure, Outcome};
use crate::local::SavedContexts;
use crate::local::context_file::{load_context, path_from_environment, write_secret};
use crate::output::{ListFormat, note, or_dash, print, print_json, print_table};

/// Choose which cluster, and which user, the other commands take by default
#[derive(clap::Subcommand)]
pub enum Contexts {
    /// Show the saved contexts
    List {
        #[command(flatten)]
        format: ListFormat,
    },
    /// Make a saved context the default, or save a copy of a file and make it so
    Use {
        /// A saved context, or else a file
        #[arg(value_name = "NAME|FILE")]
        which: String,
        /// What to save the file as [default: its name, or its folder's if it is context.toml]
        #[arg(long)]
        name: Option<String>,
    },
    /// Show the context that commands would use, without its secret
    Show {
        /// Print just the authority's certificate, which MQTT and HTTP clients must trust
        #[arg(long, conflicts_with = "json")]
        authority: bool,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Rewrite a context with the authorities and addresses that its cluster has now
    #[command(
        after_help = "Run it for each context between the beginning and the end of `cluster rotate-authority`. \
                      The credential stays as it is; `user certificate` issues a new one."
    )]
    Update {
        /// The context to rewrite [default: the one that commands would use]
        file: Option<PathBuf>,
    },
}

impl Contexts {
    /// `given` is the value of `--context`, which only `show` and `update` take.
    pub async fn run(self, given: Option<PathBuf>) -> Outcome {
        match self {
            Self::Show { authority: true, .. } => {
                Ok(print(load_context(given)?.authority().trim_end())?)
            }
            Self::Show { json, .. } => {
                let file =
                    given.clone().or_else(path_from_environment).or_else(Context::default_path);
                let mut object = describe(&load_context(given)?);
                object["file"] = json!(file.map(|file| file.display().to_string()));
                let row = |key: &str| [key.to_owned(), cell(&object[key])];
                let rows = ["file", "addresses", "zone", "user", "credential"].map(row);
                if json {
                    print_json(&object)?;
                } else {
                    print_table(["FIELD", "VALUE"], rows)?;
                }
                Ok(())
            }
            Self::Update { file: Some(_) } if given.is_some() => {
                Err(Failure::invalid("give either FILE or --context"))
            }
            Self::Update { file } => update(file.or(given)).await,
            _ if given.is_some() => Err(Failure::invalid(
                "this command works on saved contexts, and takes no --context",
            )),
            Self::List { format } => list(&SavedContexts::load()?, format),
            Self::Use { which, name } => SavedContexts::load()?.make_default(&which, name),
        }
    }
}

/// Rewrites `file`, or the context that commands would use, with what its cluster says of itself.
async fn update(file: Option<PathBuf>) -> Outcome {
    let signing_in = load_context(file.clone())?;
    let path = file.or_else(path_from_environment).or_else(Context::default_path);
    let path = path.ok_or_else(|| Failure::invalid("there is no home folder"))?;
    let old = Context::from_file(&path)?;
    // A credential from the environment serves only a file that has none, and is never written to it.
    let has_credential = old.secret().is_some() || !old.credential().key.is_empty();
    let signing_in = if has_credential { old.clone() } else { signing_in };
    let client = Connection::default().open(signing_in, None).await?;
    let updated = with_request_timeout(client.updated_context()).await;
    client.close().await;
    let updated = if has_credential { updated? } else { updated?.without_credential() };
    if updated.to_toml() == old.to_toml() {
        note(format_args!("{} is up to date", path.display()));
        return Ok(());
    }
    if Context::default_path().as_ref() == Some(&path) {
        SavedContexts::load()?.update_copies_of_default(&updated)?;
    }
    write_secret(&path, &updated.to_toml())?;
    note(format_args!("updated {}", path.display()));
    Ok(())
}

/// A context as JSON, with the kind of its credential but no secret.
fn describe(context: &Context) -> Value {
    let credential = match context.secret() {
        Some(Secret::Token(_)) => Some("token"),
        Some(_) => Some("password"),
        None => (!context.credential().key.is_empty()).then_some("certificate"),
    };
    json!({
        "addresses": context.addresses(),
        "zone": context.preferred_zone(),
        "user": context.user(),
        "credential": credential,
    })
}

/// A JSON string, or an array of them, as the text of a table's cell.
fn cell(value: &Value) -> String {
    match value.as_array() {
        Some(values) => Vec::from_iter(values.iter().map(cell)).join(" "),
        None => or_dash(value.as_str()),
    }
}

fn list(saved: &SavedContexts, format: ListFormat) -> Outcome {
    let objects = saved.iter().map(|(name, context)| {
        let mut object = describe(context);
        object["name"] = json!(name);
        object["default"] = json!(saved.is_default(context));
        object
    });
    let row = |object: Value| {
        let [name, user, credential, addresses] =
            ["name", "user", "credential", "addresses"].map(|key| cell(&object[key]));
        [name, or_dash((object["default"] == true).then_some("yes")), user, credential, addresses]
    };
    let header = ["NAME", "DEFAULT", "USER", "CREDENTIAL", "ADDRESSES"];
    Ok(format.print(objects, header, row, |object| object)?)
}
