//! `tidings agent`: turns its flags into an agent, which `tidings-stage` runs.

use std::collections::BTreeMap;
use std::path::PathBuf;

use tidings_stage::{AgentOptions, Log, Repository, run_agent};

use crate::connection::Connection;
use crate::failure::{Failure, Outcome};
use crate::local::context_file::load_context;
use crate::local::signals::leave_and_stop;
use crate::output::note;

const MAX_NAME_BYTES: usize = 64;
const CPUS: std::ops::RangeInclusive<f64> = 0.001..=4096.0;

/// Run the operators of graphs on this host, as the cluster places them
#[derive(clap::Args)]
#[command(
    after_help = "An agent runs only what its own folder defines. On SIGTERM it hands its work to other agents first."
)]
pub struct Agent {
    /// The folder with a NAME.toml for each operator that may run here. It is read once, at the start
    #[arg(long, value_name = "DIR")]
    operators: PathBuf,
    /// How many processors all operators together may keep busy, such as 2 or 0.5
    #[arg(long, value_name = "C", value_parser = cpus)]
    cpus: f64,
    /// The agent's name [default: the host's, with a number if a live agent has that]
    #[arg(long, value_parser = name)]
    name: Option<String>,
    /// A label that operators may ask for; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = label)]
    label: Vec<(String, String)>,
    /// Replicas are kept in different zones [default: the label `zone`, then the context's zone]
    #[arg(long)]
    zone: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

impl Agent {
    /// Operators' stages get threads of their own, so that a busy one does not hold up the lease.
    pub fn worker_threads(&self) -> usize {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        (self.cpus.ceil() as usize).min(cores) + 1
    }

    pub async fn run(self, context: Option<PathBuf>) -> Outcome {
        let mut labels = BTreeMap::new();
        for (key, value) in self.label {
            if labels.insert(key.clone(), value).is_some() {
                return Err(Failure::invalid(format!("the label {key:?} is given twice")));
            }
        }
        let repository = Repository::open(&self.operators).map_err(|mistakes| {
            for mistake in &mistakes.list {
                note(mistake);
            }
            Failure::invalid("the operators folder cannot be used")
        })?;
        if repository.definitions().is_empty() {
            note(format_args!("{} defines no operator", self.operators.display()));
        }
        let context = load_context(context)?;
        let zone = self.zone.or_else(|| labels.get("zone").cloned());
        let zone = zone.or_else(|| context.preferred_zone().map(str::to_owned));
        let client = self.connection.open(context, None).await?;
        let (leave, stop) = leave_and_stop()?;
        let log = Log::new(|message| note(message));
        let options =
            AgentOptions { name: self.name, repository, cpus: self.cpus, labels, zone, log };
        let outcome = run_agent(&client, options, leave, stop).await;
        client.close().await;
        Ok(outcome?)
    }
}

fn cpus(text: &str) -> Result<f64, String> {
    let number = text.parse().ok().filter(|number| CPUS.contains(number));
    number.ok_or_else(|| format!("expected a number from {} to {}", CPUS.start(), CPUS.end()))
}

fn name(text: &str) -> Result<String, String> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
    if (1..=MAX_NAME_BYTES).contains(&text.len()) && text.chars().all(is_allowed) {
        return Ok(text.to_owned());
    }
    Err(format!("expected up to {MAX_NAME_BYTES} letters, digits, '-', '_' and '.'"))
}

fn label(text: &str) -> Result<(String, String), String> {
    let (key, value) =
        text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or("expected KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}
