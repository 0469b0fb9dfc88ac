//! `tidings stages`: lists the stages, and resets one. `tidings top` shows the same table.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};
use tidings_client::vitals::{Overview, StageVitals};
use tidings_client::{Client, PartitionName};
use tidings_stage::{MAX_PARTITIONS, StageGroups};

use crate::config::values;
use crate::connection::with_request_timeout;
use crate::failure::{Failure, Outcome};
use crate::input::Confirmation;
use crate::output::{note, or_dash, print_json, print_table, show_age};

/// The columns of [`Stage::row`].
pub const HEADER: [&str; 7] =
    ["STAGE", "ACTIVE COPY", "STANDBYS", "PATH", "WORKERS", "LAG", "KEYS"];
/// Nodes begin to measure lag only when they are first asked for it, so the command asks up to this many
/// more times until every stage's lag is known.
const TRIES: usize = 30;
const TRY_EVERY: Duration = Duration::from_millis(100);

/// Show each stage with its active copies, path, workers, lag and keys, or reset one
#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Stages {
    #[command(subcommand)]
    action: Option<Action>,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Clear a stage's state and cursor together, in all its partitions. Its running copies stop
    Reset {
        name: String,
        /// Go on from the start of history, or a time, a date in UTC, or a duration ago [default: now]
        #[arg(long, value_name = "start|TIME", value_parser = values::since)]
        since: Option<values::When>,
        #[command(flatten)]
        confirmation: Confirmation,
    },
}

/// A stage as a whole.
pub struct Stage {
    name: String,
    /// What is known of each partition. One that no node reports is blank.
    partitions: Vec<StageVitals>,
}

/// The stages that any node reports, sorted by name.
pub fn all(overview: &Overview) -> Vec<Stage> {
    let mut stages = BTreeMap::<&str, Vec<StageVitals>>::new();
    for group in overview.nodes.iter().flat_map(|node| &node.vitals).flat_map(|node| &node.stages) {
        let mut name = PartitionName::parse(&group.name);
        if name.count > MAX_PARTITIONS {
            name = PartitionName::new(&group.name, 0, 1);
        }
        let partitions = stages.entry(name.stage).or_default();
        partitions.resize_with(partitions.len().max(name.count as usize), StageVitals::default);
        partitions[name.index as usize] = group.clone();
    }
    stages.into_iter().map(|(name, partitions)| Stage { name: name.into(), partitions }).collect()
}

/// Sums up some partitions. They are active only if each is, and then show the first one's copy and the
/// worst path. Their lag is the longest.
fn sum(name: String, partitions: &[&StageVitals]) -> StageVitals {
    let mut total = partitions[0].clone();
    total.name = name;
    for partition in &partitions[1..] {
        total.active = total.active.zip(partition.active.as_ref()).map(|(mut total, active)| {
            total.workers += active.workers;
            if total.path == "main" {
                total.path.clone_from(&active.path);
            }
            total
        });
        total.standbys = total.standbys.min(partition.standbys);
        total.lag_seconds = total.lag_seconds.zip(partition.lag_seconds).map(|(a, b)| a.max(b));
        total.keys = total.keys.into_iter().chain(partition.keys).reduce(u64::saturating_add);
    }
    total
}

fn row_of(stage: &StageVitals) -> [String; 7] {
    let active = stage.active.as_ref();
    [
        stage.name.clone(),
        active.map_or("none".into(), |active| active.copy.clone()),
        stage.standbys.to_string(),
        or_dash(active.map(|active| &active.path)),
        or_dash(active.map(|active| active.workers)),
        stage.lag_seconds.map_or("unknown".into(), |lag| {
            show_age(Duration::try_from_secs_f64(lag).unwrap_or_default())
        }),
        or_dash(stage.keys),
    ]
}

impl Stage {
    fn whole(&self) -> StageVitals {
        sum(self.name.clone(), &Vec::from_iter(&self.partitions))
    }

    /// Whether every partition has an active copy.
    pub fn is_active(&self) -> bool {
        self.partitions.iter().all(|partition| partition.active.is_some())
    }

    /// The numbers of the partitions that each copy holds. `None` has those that none holds.
    fn by_holder(&self) -> BTreeMap<Option<&str>, Vec<usize>> {
        let mut held = BTreeMap::<_, Vec<_>>::new();
        for (index, partition) in self.partitions.iter().enumerate() {
            let holder = partition.active.as_ref().map(|active| active.copy.as_str());
            held.entry(holder).or_default().push(index);
        }
        held
    }

    /// The row of the stage as a whole.
    pub fn row(&self) -> [String; 7] {
        let mut row = row_of(&self.whole());
        let by_holder = self.by_holder();
        if by_holder.len() > 1 {
            let count = self.partitions.len();
            row[1] = match by_holder.get(&None) {
                Some(unheld) => format!("none for {} of {count} partitions", unheld.len()),
                None => format!("{} copies", by_holder.len()),
            };
        }
        row
    }

    /// The row of the whole, and if there are partitions a row for those of each copy.
    fn rows(&self) -> Vec<[String; 7]> {
        let mut rows = vec![self.row()];
        if self.partitions.len() > 1 {
            for indexes in self.by_holder().into_values() {
                let held = Vec::from_iter(indexes.iter().map(|&index| &self.partitions[index]));
                let name = format!("  partitions {}", show_numbers(&indexes));
                rows.push(row_of(&sum(name, &held)));
            }
        }
        rows
    }

    fn describe(&self) -> Value {
        let mut object = json!(self.whole());
        if self.partitions.len() > 1 {
            let describe = |(index, partition): (usize, &StageVitals)| {
                let mut object = json!(partition);
                object["partition"] = json!(index);
                object
            };
            object["partitions"] = self.partitions.iter().enumerate().map(describe).collect();
        }
        object
    }
}

/// Rising numbers such as `0-7`, `1,4,7` or `0,2,…,62`.
fn show_numbers(numbers: &[usize]) -> String {
    if let [first, second, _, .., last] = *numbers
        && numbers.windows(2).all(|pair| pair[1] - pair[0] == second - first)
    {
        if second == first + 1 {
            return format!("{first}-{last}");
        }
        if numbers.len() > 6 {
            return format!("{first},{second},…,{last}");
        }
    }
    Vec::from_iter(numbers.iter().map(usize::to_string)).join(",")
}

impl Stages {
    pub async fn run(self, client: &Client) -> Outcome {
        match self.action {
            Some(Action::Reset { name, since, confirmation }) => {
                reset(client, &name, since, &confirmation).await
            }
            None => list(client, self.json).await,
        }
    }
}

async fn reset(
    client: &Client,
    name: &str,
    since: Option<values::When>,
    confirmation: &Confirmation,
) -> Outcome {
    let Some(groups) = with_request_timeout(StageGroups::find(client, name)).await? else {
        return Err(Failure::invalid(format!(
            "there is no stage {name:?}; `tidings stages` lists them"
        )));
    };
    confirmation
        .obtain_at_terminal(format_args!("clear the state of {name:?}, and stop its copies"))?;
    let since = values::resolve_optional(since, client).await?;
    with_request_timeout(groups.reset(client, since)).await?;
    note(format_args!("{name:?} is reset; start its copies again to go on"));
    Ok(())
}

async fn list(client: &Client, as_json: bool) -> Outcome {
    let mut overview = with_request_timeout(client.overview()).await?;
    for _ in 0..TRIES {
        if all(&overview).iter().all(|stage| stage.whole().lag_seconds.is_some()) {
            break;
        }
        tokio::time::sleep(TRY_EVERY).await;
        overview = with_request_timeout(client.overview()).await?;
    }
    let lanes = overview
        .nodes
        .iter()
        .find_map(|node| node.vitals.as_ref())
        .map_or(0, |vitals| vitals.lanes.len());
    if (0..lanes).any(|lane| super::lanes::leader_view(&overview, lane).is_none()) {
        note("warning: a lane has no leader, so a stage may be missing");
    }
    let stages = all(&overview);
    if as_json {
        print_json(&Vec::from_iter(stages.iter().map(Stage::describe)))?;
    } else {
        print_table(HEADER, stages.iter().flat_map(Stage::rows))?;
    }
    Ok(())
}
