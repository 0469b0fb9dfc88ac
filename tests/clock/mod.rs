//! A wall clock for a test's processes, which the test can set. Their monotonic clocks are left alone.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Command;

use tempfile::TempDir;

pub struct Clock {
    folder: TempDir,
    shift: File,
}

impl Clock {
    /// One that is so many seconds ahead.
    pub fn ahead_by(seconds: i64) -> Self {
        let folder = TempDir::new().unwrap();
        let mut compiler = Command::new("cc");
        compiler
            .args(["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-o"])
            .arg(folder.path().join("shift.so"));
        compiler.args([concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/clock/shift.c"), "-ldl"]);
        assert!(compiler.status().unwrap().success());
        let clock = Self { shift: File::create(folder.path().join("shift")).unwrap(), folder };
        clock.set(seconds);
        clock
    }

    /// Steps it in every process that has it.
    pub fn set(&self, seconds_ahead: i64) {
        self.shift.write_all_at(&seconds_ahead.to_ne_bytes(), 0).unwrap();
    }

    pub fn give_to(&self, command: &mut Command) {
        let path = |name| self.folder.path().join(name);
        command.env("LD_PRELOAD", path("shift.so")).env("CLOCK_SHIFT_FILE", path("shift"));
    }
}
