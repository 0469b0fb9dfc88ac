//! Kills the programs of a process that was itself killed.
//!
//! A program normally ends when its input closes, but one that is busy or stuck does not notice. So a
//! shell, the *reaper*, is told of each worker's process group, and kills those that are left when its
//! own input closes.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard};

const SCRIPT: &str = r#"trap '' HUP INT TERM
groups=' '
while read -r sign id; do
    case $sign$groups in
        +*) groups="$groups$id " ;;
        *" $id "*) groups="${groups%% $id *} ${groups#* $id }" ;;
    esac
done
for id in $groups; do kill -s KILL -- "-$id"; done"#;

/// The reaper stands for the whole process, so there is at most one.
static REAPER: Mutex<Option<Child>> = Mutex::new(None);

fn reaper() -> MutexGuard<'static, Option<Child>> {
    REAPER.lock().expect("nothing panics under this lock")
}

/// Starts the reaper for the workers that start from now on, unless it runs already.
pub fn start() -> io::Result<()> {
    let mut reaper = reaper();
    if reaper.is_none() {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", SCRIPT, "tidings-reaper"]).process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        *reaper = Some(command.spawn()?);
    }
    Ok(())
}

/// While this lives, the reaper answers for one process group. Without a reaper it does nothing.
pub struct Watched(Option<u32>);

impl Watched {
    pub fn new(group: Option<u32>) -> Self {
        tell('+', group);
        Self(group)
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        tell('-', self.0);
    }
}

fn tell(sign: char, group: Option<u32>) {
    if let Some(group) = group
        && let Some(input) = reaper().as_mut().and_then(|child| child.stdin.as_mut())
    {
        // The write fails only if someone has killed the reaper, and workers still end with their input.
        input.write_all(format!("{sign} {group}\n").as_bytes()).ok();
    }
}
