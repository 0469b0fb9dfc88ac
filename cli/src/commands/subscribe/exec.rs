//! Runs the shell command of `sub --exec` on one sample.

use std::ffi::OsString;
use std::pin::pin;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use tidings_client::{Error, Sample};
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep};

use super::control_file::{ControlFile, Instruction};
use super::environment::describe_sample;
use crate::failure::{Failure, Outcome};
use crate::output::note;

/// How often the control file is read while the command runs.
const CONTROL_INTERVAL: Duration = Duration::from_millis(100);

/// What the command has made of a sample.
pub enum Verdict {
    Succeeded,
    /// The command failed, as the text says.
    Failed(String),
    /// The command asked for a retry after this delay, and gave this reason.
    PutOff(Duration, String),
    /// The command asked for a dead letter with this reason.
    GivenUp(String),
}

/// A command in a process group of its own. If it is dropped while it runs, it is killed with its
/// children, so that no sample is worked on twice at once.
struct ProcessGroup(Child);

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        // The child has an id only until it has been waited for, so the id cannot be another
        // process's yet.
        let group = self.0.id().and_then(|id| Pid::from_raw(id as i32));
        if let Some(group) = group {
            kill_process_group(group, Signal::KILL).ok();
        }
    }
}

/// The shell command of `--exec`.
pub struct Script {
    text: OsString,
    /// How long the command may go without finishing or saying that it is still working.
    timeout: Duration,
    has_warned_of_control_file: bool,
}

impl Script {
    pub fn new(text: OsString, timeout: Duration) -> Self {
        Self { text, timeout, has_warned_of_control_file: false }
    }

    /// Runs the command with the payload on its standard input. An error means that the command cannot be
    /// run or is wrong, which says nothing of the sample. This is safe to cancel, which kills the command.
    pub async fn run(&mut self, sample: &Sample) -> Outcome<Verdict> {
        let mut command = Command::new("/bin/sh");
        command.arg("-c").arg(&self.text);
        let _attributes_file = describe_sample(&mut command, sample)?;
        let mut control = self.add_control_file(&mut command);
        let mut running = pin!(execute(command, sample.payload()));
        let mut since = Instant::now();
        let mut asked = None;
        loop {
            let time_left = self.timeout.saturating_sub(since.elapsed());
            let status = tokio::select! {
                biased;
                status = &mut running => Some(status?),
                () = sleep(time_left.min(CONTROL_INTERVAL)) => None,
            };
            if let Some(control) = &mut control
                && follow(control.read(status.is_some())?, sample, &mut asked)?
            {
                since = Instant::now();
            }
            let verdict = match status {
                Some(status) if status.success() => Verdict::Succeeded,
                // The shell could not run the command.
                Some(status) if matches!(status.code(), Some(126 | 127)) => {
                    return Err(Failure::failed(format!(
                        "the command cannot be run ({status}), so the sample on {:?} is left as it was",
                        sample.topic()
                    )));
                }
                Some(status) => Verdict::Failed(status.to_string()),
                None if since.elapsed() < self.timeout => continue,
                None => Verdict::Failed("killed at the ack timeout".into()),
            };
            return Ok(asked.unwrap_or(verdict));
        }
    }

    /// Gives the command a new control file. Most commands use none, so they run even if none can be made.
    fn add_control_file(&mut self, command: &mut Command) -> Option<ControlFile> {
        match ControlFile::create() {
            Ok(control) => {
                command.env("TIDINGS_CONTROL", control.path());
                Some(control)
            }
            Err(error) => {
                command.env_remove("TIDINGS_CONTROL");
                if !std::mem::replace(&mut self.has_warned_of_control_file, true) {
                    note(format_args!(
                        "warning: the command gets no $TIDINGS_CONTROL; set TMPDIR to a folder that can be written: {error}"
                    ));
                }
                None
            }
        }
    }
}

/// Acts on the command's instructions, and keeps in `asked` the last verdict that they ask for. Returns
/// whether the sample's ack timeout has been restarted.
fn follow(
    instructions: Vec<Instruction>,
    sample: &Sample,
    asked: &mut Option<Verdict>,
) -> Outcome<bool> {
    if !instructions.is_empty() && sample.attempt().is_none() {
        return Err(Failure::invalid("the command wrote to $TIDINGS_CONTROL, which needs --group"));
    }
    let mut is_working = false;
    for instruction in instructions {
        match instruction {
            Instruction::Working => is_working = true,
            Instruction::RetryAfter(delay, reason) => *asked = Some(Verdict::PutOff(delay, reason)),
            Instruction::GiveUp(reason) => *asked = Some(Verdict::GivenUp(reason)),
        }
    }
    // The group does not time a best-effort sample, so only this process's own timeout is restarted.
    if is_working && sample.stamp().is_some() {
        match sample.still_working() {
            Ok(()) => {}
            Err(Error::Refused(problem)) => {
                note(format_args!(
                    "the command gets no more time for {:?}: {problem}",
                    sample.topic()
                ));
                return Ok(false);
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(is_working)
}

/// Runs the command with `input` on its standard input. Cancelling this kills the command.
async fn execute(mut command: Command, input: &[u8]) -> Outcome<ExitStatus> {
    let child = command
        .stdin(Stdio::piped())
        .process_group(0)
        .spawn()
        .map_err(|error| Failure::failed(error).at("/bin/sh"))?;
    let mut child = ProcessGroup(child);
    let mut stdin = child.0.stdin.take().expect("it is piped");
    // A command need not read its input.
    let feed = async move { stdin.write_all(input).await.ok() };
    Ok(tokio::join!(feed, child.0.wait()).1?)
}
