//! The tree of subcommands, and the dispatch to each one's `run`.
//!
//! clap derives commands and flags from the names of variants and fields, and `--help` from their
//! doc comments. So those names and comments are part of what users see.

mod agent;
mod backup;
mod bench;
mod channel;
mod cluster;
mod completions;
mod context;
mod demo;
mod dev;
mod graph;
mod history;
mod kv;
mod offline;
mod publish;
mod publishers;
mod qos;
mod request;
mod schedules;
mod serve;
mod sim;
mod stage;
mod subscribe;
mod subscriptions;
mod user;
mod watch;

use std::path::PathBuf;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::connection::with_admin_client;
use crate::failure::{Failure, Outcome};
use crate::local::signals::unless_interrupted;
use crate::output::with_examples;

/// A publish/subscribe broker network that keeps its promises when a broker dies.
#[derive(Parser)]
#[command(
    version,
    after_help = "Start with `tidings demo`, or `tidings dev` for a cluster to play with."
)]
pub struct Arguments {
    /// The cluster to talk to [default: $TIDINGS_CONTEXT, then the saved default]
    #[arg(long, global = true, value_name = "FILE", display_order = 900)]
    context: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Demo(demo::Demo),
    Dev(dev::Dev),
    Init(Box<serve::Init>),
    Serve(Box<serve::Serve>),
    Pub(Box<publish::Pub>),
    Sub(Box<subscribe::Sub>),
    Request(request::Request),
    Reply(request::Reply),
    Run(Box<stage::Run>),
    #[command(subcommand)]
    Graph(graph::Graphs),
    Agent(agent::Agent),
    #[command(subcommand)]
    Kv(kv::Kv),
    #[command(subcommand)]
    Schedules(schedules::Schedules),
    #[command(subcommand)]
    Qos(qos::Qos),
    #[command(subcommand)]
    History(history::History),
    #[command(subcommand)]
    Subscriptions(subscriptions::Subscriptions),
    #[command(subcommand)]
    Publishers(publishers::Publishers),
    #[command(subcommand)]
    Channel(channel::Channels),
    #[command(subcommand)]
    User(user::Users),
    #[command(subcommand)]
    Context(context::Contexts),
    #[command(subcommand)]
    Cluster(cluster::Cluster),
    Clients(watch::Clients),
    Topics(watch::Topics),
    Lanes(watch::Lanes),
    Stages(watch::Stages),
    Top(watch::Top),
    Dashboard(watch::Dashboard),
    Explain(watch::Explain),
    Backup(backup::Backup),
    Restore(offline::Restore),
    Check(offline::Check),
    Recover(offline::Recover),
    #[command(subcommand)]
    Sim(sim::Sim),
    Bench(bench::Bench),
    Completions(completions::Completions),
}

impl Arguments {
    /// Parses the process's arguments. On a usage error or `--help`, prints that and exits.
    pub fn parse_or_exit() -> Self {
        let matches = with_examples(Self::command()).get_matches();
        Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
    }

    /// How many worker threads the runtime needs. `None` means that the main thread is enough.
    pub fn worker_threads(&self) -> Option<usize> {
        match &self.command {
            // These commands block on their output, so the connection needs a thread of its own.
            Command::Sub(_)
            | Command::Kv(kv::Kv::List(_) | kv::Kv::Watch(_))
            | Command::Schedules(schedules::Schedules::List { .. }) => Some(1),
            Command::Agent(agent) => Some(agent.worker_threads()),
            Command::Bench(bench) => bench.worker_threads(),
            _ => None,
        }
    }

    /// Runs the subcommand to its end.
    pub async fn run(self) -> Outcome {
        let Self { context, command } = self;
        if context.is_some() {
            command.check_takes_context()?;
        }
        match command {
            Command::Demo(demo) => unless_interrupted(demo.run()).await,
            Command::Dev(dev) => dev.run().await,
            Command::Init(init) => init.run().await,
            Command::Serve(serve) => serve.run().await,
            Command::Pub(publish) => publish.run(context).await,
            Command::Sub(subscribe) => subscribe.run(context).await,
            Command::Request(request) => request.run(context).await,
            Command::Reply(reply) => reply.run(context).await,
            Command::Run(stage) => stage.run(context).await,
            Command::Graph(graphs) => graphs.run(context).await,
            Command::Agent(agent) => agent.run(context).await,
            Command::Kv(kv) => kv.run(context).await,
            Command::Schedules(schedules) => schedules.run(context).await,
            Command::Qos(qos) => {
                with_admin_client(context, async |client| qos.run(client).await).await
            }
            Command::History(history) => {
                with_admin_client(context, async |client| history.run(client).await).await
            }
            Command::Subscriptions(subscriptions) => {
                with_admin_client(context, async |client| subscriptions.run(client).await).await
            }
            Command::Publishers(publishers) => {
                with_admin_client(context, async |client| publishers.run(client).await).await
            }
            Command::Channel(channels) => {
                with_admin_client(context, async |client| channels.run(client).await).await
            }
            Command::User(users) => {
                with_admin_client(context, async |client| users.run(client).await).await
            }
            Command::Context(contexts) => contexts.run(context).await,
            Command::Cluster(cluster) => cluster.run(context).await,
            Command::Clients(clients) => {
                with_admin_client(context, async |client| clients.run(client).await).await
            }
            Command::Topics(topics) => {
                with_admin_client(context, async |client| topics.run(client).await).await
            }
            Command::Lanes(lanes) => {
                with_admin_client(context, async |client| lanes.run(client).await).await
            }
            Command::Stages(stages) => {
                with_admin_client(context, async |client| stages.run(client).await).await
            }
            Command::Top(top) => {
                with_admin_client(context, async |client| top.run(client).await).await
            }
            Command::Dashboard(dashboard) => {
                with_admin_client(context, async |client| dashboard.run(client).await).await
            }
            Command::Explain(explain) => {
                with_admin_client(context, async |client| explain.run(client).await).await
            }
            Command::Backup(backup) => unless_interrupted(backup.run(context)).await,
            Command::Restore(restore) => restore.run(),
            Command::Check(check) => check.run(),
            Command::Recover(recover) => recover.run(),
            Command::Sim(sim) => sim.run().await,
            Command::Bench(bench) if bench.is_operator() => bench.run(context).await,
            Command::Bench(bench) => unless_interrupted(bench.run(context)).await,
            Command::Completions(completions) => completions.run(Self::command()),
        }
    }
}

impl Command {
    /// Fails if `--context` would have no effect on this command.
    fn check_takes_context(&self) -> Outcome {
        match self {
            Self::Demo(_) | Self::Dev(_) | Self::Init(_) | Self::Serve(_) | Self::Sim(_) => {
                Err(Failure::invalid("this command starts its own nodes, and takes no --context"))
            }
            Self::Restore(_) | Self::Check(_) | Self::Recover(_) => {
                Err(Failure::invalid("this command works on a directory, and takes no --context"))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::output::EXAMPLES;

    #[test]
    fn every_command_shows_an_example() {
        let root = with_examples(Arguments::command());
        let mut commands = Vec::from_iter(root.get_subcommands().cloned());
        while let Some(command) = commands.pop() {
            let help = command.get_after_help().unwrap().to_string();
            assert!(help.contains("Examples:\n  tidings "), "{}", command.get_name());
            commands.extend(command.get_subcommands().filter(|sub| !sub.is_hide_set()).cloned());
        }
    }

    #[test]
    fn every_example_is_a_valid_command() {
        for line in EXAMPLES.lines() {
            let words = shell_words::split(line).unwrap();
            let parsed = with_examples(Arguments::command()).try_get_matches_from(words);
            assert!(parsed.is_ok(), "{line}: {}", parsed.unwrap_err());
        }
    }
}
