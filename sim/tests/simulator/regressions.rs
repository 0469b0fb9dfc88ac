//! The scenarios in `sim/regressions` pass.

use std::fs;

use tidings_sim::scenario::Scenario;
use tidings_sim::simulate;

#[test]
fn scenarios_that_once_failed_pass() {
    let folder = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/regressions")).unwrap();
    let paths = folder.map(|entry| entry.unwrap().path());
    let files =
        Vec::from_iter(paths.filter(|path| path.extension().is_some_and(|end| end == "toml")));
    assert!(!files.is_empty());
    for file in files {
        let text = fs::read_to_string(&file).unwrap();
        let (_, seed) = text.lines().next().unwrap().split_once("--seed ").unwrap();
        let run = simulate(&Scenario::parse(&text).unwrap(), seed.parse().unwrap());
        assert_eq!(run.violations, [], "{}", file.display());
    }
}
