//! `tidings restore`, `check` and `recover`, which work on the directory of a node that is not running.

use std::io::{self, IsTerminal};

use std::path::{Path, PathBuf};

use serde_json::json;
use tidings_node::RaftGroup;
use tidings_node::runtime::{
    self, Directory, Identity, KeyedCounts, LaneSummary, Passwords, Rebuilt, RebuiltAuthority,
};
use tidings_protocol::access::EVERYONE;

use crate::config::{DEFAULT_PORT, read_root};
use crate::failure::{Failure, Outcome};
use crate::local::root_key::root_key_advice;
use crate::output::{byte_progress, escape, note, or_dash, print, print_json, print_table};

/// Make a new cluster of one node from a backup
#[derive(clap::Args)]
pub struct Restore {
    file: PathBuf,
    /// The new node's directory
    #[arg(long)]
    dir: PathBuf,
    /// What becomes of the backup's passwords, some of which may have been changed or revoked since [default: ask]
    #[arg(long)]
    passwords: Option<PasswordChoice>,
    /// Your own authority, in PEM, for the new cluster to be under [default: a new one, whose key goes to root-key.pem in --dir]
    #[arg(long, value_name = "FILE", requires = "authority_key")]
    authority_certificate: Option<PathBuf>,
    /// That authority's key, in unencrypted PKCS#8. The node does not store it
    #[arg(long, value_name = "FILE", requires = "authority_certificate")]
    authority_key: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// The value of `restore --passwords`.
#[derive(Clone, Copy, clap::ValueEnum)]
enum PasswordChoice {
    /// They work as they did when the backup was taken
    Keep,
    /// Users stay, and need new ones
    Void,
}

impl Restore {
    /// Decides whether the backup's passwords are kept: by the flag, or else by asking.
    fn passwords(&self) -> Outcome<Passwords> {
        let count = runtime::users_with_passwords(&self.file)?.len();
        let warning = format!(
            "{count} users have passwords in the backup, which would work even if they were changed or revoked since"
        );
        let keeps = match self.passwords {
            Some(choice) => matches!(choice, PasswordChoice::Keep),
            None if count == 0 => true,
            None if io::stdin().is_terminal() && io::stderr().is_terminal() => {
                let question =
                    dialoguer::Confirm::new().with_prompt(format!("{warning}. Keep them?"));
                question
                    .default(false)
                    .wait_for_newline(true)
                    .interact()
                    .map_err(Failure::failed)?
            }
            None => {
                return Err(Failure::invalid(format!(
                    "{warning}; pass --passwords keep or --passwords void"
                )));
            }
        };
        Ok(if keeps { Passwords::Keep } else { Passwords::Void })
    }

    pub fn run(self) -> Outcome {
        let files = self.authority_certificate.as_ref().zip(self.authority_key.as_ref());
        let root = files.map(|(certificate, key)| read_root(certificate, key)).transpose()?;
        let passwords = self.passwords()?;
        let node = ("n1".into(), ([127, 0, 0, 1], DEFAULT_PORT).into());
        let progress = byte_progress();
        let rebuilt = runtime::restore(
            &self.file,
            &Directory::lock(&self.dir)?,
            node,
            passwords,
            root,
            &|bytes| progress.set_position(bytes),
        );
        progress.finish_and_clear();
        report(&rebuilt?, &self.dir, self.json)
    }
}

/// Read every file of a stopped node. Exits 1 if any is damaged
#[derive(clap::Args)]
#[command(
    after_help = "A node that has two or more peers needs no repair by hand: start it, and it mends itself from them."
)]
pub struct Check {
    dir: PathBuf,
    /// Rebuild a cluster's only node from what is intact. What is not becomes a gap
    #[arg(long)]
    repair: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Check {
    pub fn run(self) -> Outcome {
        let directory = lock_node(&self.dir)?;
        let progress = byte_progress();
        let checked = runtime::check(&directory, &|bytes| progress.inc(bytes));
        progress.finish_and_clear();
        let (identity, findings) = checked?;
        let mut problems = Vec::new();
        for finding in &findings {
            for problem in &finding.problems {
                problems.push(format!("{}: {problem}", finding.group));
            }
        }
        let members = identity.map.members.len();
        let samples = findings.iter().map(|finding| finding.samples).sum::<u64>();
        let KeyedCounts { keys, schedules } = findings.iter().map(|finding| finding.keyed).sum();
        if self.repair && members == 1 && !problems.is_empty() {
            for problem in &problems {
                note(problem);
            }
            return rebuild(runtime::repair, &directory, &self.dir, self.json);
        }
        if self.json {
            print_json(
                &json!({ "intact": problems.is_empty(), "samples": samples, "keys": keys, "schedules": schedules, "problems": problems }),
            )?;
        } else if problems.is_empty() {
            print(format_args!(
                "intact: {samples} samples in {} lanes, with {keys} keys and {schedules} pending schedules",
                identity.cluster_identity.lanes
            ))?;
        } else {
            for problem in &problems {
                print(escape(problem))?;
            }
        }
        if problems.is_empty() {
            return Ok(());
        }
        let remedy = match members {
            1 => "`tidings check --repair` rebuilds it from what is intact",
            _ if !RaftGroup::all(1).all(|group| group.can_replace(identity.id, &identity.map)) => {
                "start it to mend old history from a peer; if it will not start, run `tidings recover` on a node that has the lanes"
            }
            _ => "start it, and it mends itself from its peers",
        };
        Err(Failure::failed(format!("the node is damaged; {remedy}")))
    }
}

/// When a majority is lost for good, make a cluster of one from a survivor
#[derive(clap::Args)]
#[command(
    after_help = "Samples that only the lost nodes had are gone, though they were acknowledged. The old nodes and \
                        contexts are shut out, and older cursors get a gap event."
)]
pub struct Recover {
    /// The survivor's directory; it must be stopped
    dir: PathBuf,
    /// Go ahead, though acknowledged samples may be lost
    #[arg(long, required = true)]
    accept_loss: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Recover {
    pub fn run(self) -> Outcome {
        rebuild(runtime::recover, &lock_node(&self.dir)?, &self.dir, self.json)
    }
}

/// Locks a node's directory. Checks first that a node is there, since locking would create the
/// directory.
fn lock_node(dir: &Path) -> Outcome<Directory> {
    Identity::read(dir)?
        .ok_or_else(|| Failure::invalid("there is no node here").at(dir.display()))?;
    Ok(Directory::lock(dir)?)
}

/// `runtime::repair` or `runtime::recover`. The second argument is told of the bytes as they are
/// read.
type Rebuild = fn(&Directory, &dyn Fn(u64)) -> Result<Rebuilt, runtime::Error>;

/// Repairs or recovers a node with a progress bar, and prints the result. `dir` is the path of the locked
/// `directory`, for the advice on starting the node.
fn rebuild(method: Rebuild, directory: &Directory, dir: &Path, as_json: bool) -> Outcome {
    let progress = byte_progress();
    let rebuilt = method(directory, &|bytes| progress.inc(bytes));
    progress.finish_and_clear();
    report(&rebuilt?, dir, as_json)
}

/// Prints what a restored, repaired or recovered node has kept, and what it may have lost.
fn report(rebuilt: &Rebuilt, dir: &Path, as_json: bool) -> Outcome {
    let Rebuilt { lanes, settings, rules, intact_through, old_files, .. } = rebuilt;
    let samples = lanes.iter().map(|lane| lane.samples).sum::<u64>();
    let names = lanes.iter().map(|lane| lane.consumer_groups).sum::<usize>();
    let users = settings.users.starting_at("").filter(|user| user.name != EVERYONE).count();
    let KeyedCounts { keys, schedules } = lanes.iter().map(|lane| lane.keyed).sum();
    let policies = settings.whole_policies().len();
    let channels = settings.channels.len();
    let losses = losses(rebuilt);
    let (authority, root_key) = match &rebuilt.authority {
        RebuiltAuthority::Kept => ("kept", None),
        RebuiltAuthority::New { root_key } => ("new", Some(root_key)),
        RebuiltAuthority::ReplacedOperators { root_key } => ("replaced", Some(root_key)),
        RebuiltAuthority::External => ("external", None),
    };
    if as_json {
        let lane = |lane: &LaneSummary| {
            let last = lane.last.map(|time| time.to_string());
            json!({ "samples": lane.samples, "last": last, "subscriptions": lane.consumer_groups, "keys": lane.keyed.keys, "schedules": lane.keyed.schedules })
        };
        return Ok(print_json(&json!({
            "samples": samples,
            "subscriptions": names,
            "keys": keys,
            "schedules": schedules,
            "policies": policies,
            "channels": channels,
            "qos_rules": rules,
            "users": users,
            "intact_through": intact_through.map(|time| time.to_string()),
            "lanes": Vec::from_iter(lanes.iter().map(lane)),
            "losses": losses,
            "old_files": old_files,
            "authority": authority,
            "root_key": root_key,
        }))?);
    }
    let row = |(number, lane): (usize, &LaneSummary)| {
        [
            number.to_string(),
            lane.samples.to_string(),
            or_dash(lane.last),
            lane.consumer_groups.to_string(),
            lane.keyed.keys.to_string(),
            lane.keyed.schedules.to_string(),
        ]
    };
    print_table(
        ["LANE", "SAMPLES", "LAST", "SUBSCRIPTIONS", "KEYS", "SCHEDULES"],
        lanes.iter().enumerate().map(row),
    )?;
    print(format_args!(
        "\nkept: {samples} samples, {names} durable subscriptions and groups, {policies} policies, {channels} channels, {rules} QoS rules, {users} users, {keys} keys, {schedules} pending schedules"
    ))?;
    for loss in &losses {
        print(format_args!("loss: {loss}"))?;
    }
    if let Some(folder) = old_files {
        note(format_args!("the old files are in {}, which you may delete", folder.display()));
    }
    match rebuilt.authority {
        RebuiltAuthority::ReplacedOperators { .. } => note(
            "warning: the old cluster was under your own authority, and this one has a new authority; to keep yours, restore with --authority-certificate and --authority-key",
        ),
        RebuiltAuthority::External => note(
            "the cluster has no authority of its own, so the node needs --node-certificate, --node-key and --node-authority",
        ),
        RebuiltAuthority::Kept | RebuiltAuthority::New { .. } => {}
    }
    if let Some(path) = root_key {
        note(root_key_advice(path));
    }
    note(format_args!("start the node with: tidings serve --dir {}", dir.display()));
    Ok(())
}

/// A sentence for each thing that the rebuilt node may lack.
fn losses(rebuilt: &Rebuilt) -> Vec<String> {
    let mut losses = Vec::new();
    if let Some(time) = rebuilt.intact_through {
        losses.push(format!("samples stored after {time} may be missing"));
    }
    if rebuilt.lost_settings {
        losses.push(
            "some policies, channels, QoS rules, users or revocations may be missing".to_owned(),
        );
    }
    for (number, lane) in rebuilt.lanes.iter().enumerate() {
        if lane.lost_state {
            losses.push(format!(
                "lane {number} has lost its checkpoint, and maybe durable subscriptions and groups with it, or remembered ids and the stamps of conditional writes"
            ));
        }
        for (from, to) in &lane.losses {
            losses.push(format!("lane {number} lacks any samples from {from} to {to}"));
        }
    }
    losses
}
