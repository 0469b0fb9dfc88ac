//! `tidings graph`: checks, tests, plans and runs processing graphs.

mod apply;
mod check;
mod delete;
mod drawing;
mod file;
mod list;
mod plan;
mod reset;
mod show;
mod test;
mod test_input;
mod waiting;

use std::path::PathBuf;

use crate::failure::{Failure, Outcome};

/// Check, test and run graphs of operators, which agents carry out
#[derive(clap::Subcommand)]
pub enum Graphs {
    Check(check::Check),
    Test(test::Test),
    Plan(plan::Plan),
    Apply(apply::Apply),
    List(list::List),
    Show(show::Show),
    Reset(reset::Reset),
    Delete(delete::Delete),
}

impl Graphs {
    pub async fn run(self, context: Option<PathBuf>) -> Outcome {
        match self {
            Self::Check(_) | Self::Test(_) if context.is_some() => {
                Err(Failure::invalid("this command needs no cluster, and takes no --context"))
            }
            Self::Check(check) => check.run(),
            Self::Test(test) => test.run().await,
            Self::Plan(plan) => plan.run(context).await,
            Self::Apply(apply) => apply.run(context).await,
            Self::List(list) => list.run(context).await,
            Self::Show(show) => show.run(context).await,
            Self::Reset(reset) => reset.run(context).await,
            Self::Delete(delete) => delete.run(context).await,
        }
    }
}
