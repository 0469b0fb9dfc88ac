//! Asks the user before a command destroys something.

use std::fmt::Display;
use std::io::{self, IsTerminal};

use crate::failure::{Failure, Outcome};
use crate::output::escape;

/// The `--yes` flag of a destructive command.
#[derive(clap::Args)]
pub struct Confirmation {
    /// Go ahead without asking
    #[arg(long, short)]
    yes: bool,
}

fn is_at_terminal() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

impl Confirmation {
    /// Whether `--yes` was passed.
    pub fn is_given(&self) -> bool {
        self.yes
    }

    /// Like [`obtain`](Self::obtain), but a script goes ahead. It is for state that can be made again
    /// from history.
    pub fn obtain_at_terminal(&self, action: impl Display) -> Outcome {
        if is_at_terminal() { self.obtain(action) } else { Ok(()) }
    }

    /// Succeeds with `--yes`, or if the user agrees at a terminal. `action` completes the sentence
    /// "this will …".
    pub fn obtain(&self, action: impl Display) -> Outcome {
        if self.yes {
            return Ok(());
        }
        if !is_at_terminal() {
            return Err(Failure::invalid(format!("this will {action}; to go ahead, pass --yes")));
        }
        let question = dialoguer::Confirm::new()
            .with_prompt(escape(&format!("This will {action}. Go ahead?")))
            .default(false)
            .wait_for_newline(true);
        if !question.interact().map_err(Failure::failed)? {
            return Err(Failure::failed("nothing was changed"));
        }
        Ok(())
    }
}
