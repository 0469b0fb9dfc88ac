//! The example in `examples/graph`.

use std::process::Command;

use tempfile::TempDir;

use crate::rig::Process;

#[test]
fn the_example_prints_its_results_and_stops_and_leaves_no_file() {
    let home = TempDir::new().unwrap();
    let mut command = Command::new("python3");
    command.arg("examples/graph/run.py").current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    command.env("TIDINGS", env!("CARGO_BIN_EXE_tidings")).env("TMPDIR", home.path());
    let output = Process::start(command).wait().succeeded();
    for text in ["results/daily", "2018-02-06", "results/record/us", "Hualian", "operator days"] {
        assert!(output.contains(text), "{text:?} is not in {output}");
    }
    assert!(output.ends_with("results as `graph test`.\n"), "{output}");
    assert_eq!(home.path().read_dir().unwrap().count(), 0);
}
