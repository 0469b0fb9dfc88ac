//! `tidings sim`: loads scenarios, runs them in the simulator or live, and prints the results.

mod explore;
mod laar;
mod live;
mod live_clients;

use std::path::{Path, PathBuf};

use indicatif::ProgressBar;
use serde_json::json;
use tidings_sim::report::{Percentiles, ReportBuilder, ScenarioReport, Summary, page, sweep_plot};
use tidings_sim::scenario::{BUILT_IN, NodeSettings, Scenario, Variant};
use tidings_sim::simulate;

use crate::config::{DEFAULT_LANES, NodeConfig};
use crate::failure::{Failure, Outcome};
use crate::local::signals::unless_interrupted;
use crate::output::{ListFormat, escape, print, print_json, print_table};

/// See how failover will behave, by running the real code on a simulated network, disk and clock
#[derive(clap::Subcommand)]
pub enum Sim {
    /// List the built-in scenarios
    List {
        #[command(flatten)]
        format: ListFormat,
    },
    /// Print a built-in scenario, as a start for your own
    Show {
        scenario: String,
    },
    /// Simulate a scenario. Exits 1 if a guarantee or an expectation does not hold
    Run(ScenarioRun),
    Explore(explore::Explore),
    /// Run a scenario's crashes and freezes on real processes, with the same checkers
    Live(ScenarioRun),
    Laar(laar::Laar),
    Planner(laar::Planner),
}

/// The arguments that `sim run` and `sim live` share.
#[derive(clap::Args)]
pub struct ScenarioRun {
    /// A built-in name or a TOML file
    scenario: String,
    /// The seed of the first run
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// How many runs to make, in place of the scenario's own number
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=10_000))]
    runs: Option<u64>,
    /// Run once for each value of a key, in place of the scenario's own variants
    #[arg(long, value_name = "KEY=A,B,…")]
    sweep: Option<String>,
    /// Write a page with a timeline and plots or, to FILE.svg, only the plot of a sweep
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Sim {
    pub async fn run(self) -> Outcome {
        match self {
            Self::List { format } => {
                let mut rows = Vec::new();
                for &(name, _) in BUILT_IN.iter() {
                    rows.push([name.to_owned(), load(name)?.description]);
                }
                let object = |row: [String; 2]| json!({ "name": row[0], "description": row[1] });
                Ok(format.print(rows, ["SCENARIO", "WHAT HAPPENS"], |row| row, object)?)
            }
            Self::Show { scenario } => {
                let unknown = || {
                    Failure::invalid(format!(
                        "{scenario:?} is not built in; see `tidings sim list`"
                    ))
                };
                Ok(print(built_in(&scenario).ok_or_else(unknown)?.trim_end())?)
            }
            Self::Run(scenario_run) => scenario_run.run(false).await,
            Self::Explore(explore) => explore.run(),
            Self::Laar(laar) => laar.run(),
            Self::Planner(planner) => planner.run(),
            Self::Live(scenario_run) => unless_interrupted(scenario_run.run(true)).await,
        }
    }
}

/// The TOML text of the built-in scenario with this name, if there is one.
fn built_in(name: &str) -> Option<&'static str> {
    BUILT_IN.iter().find(|(known, _)| *known == name).map(|&(_, text)| text)
}

/// Loads a built-in scenario or a file, with the node config file that it names.
fn load(name: &str) -> Outcome<Scenario> {
    let mut text = built_in(name).unwrap_or_default().to_owned();
    if text.is_empty() {
        text = tidings_auth::read_text(name).map_err(|error| {
            Failure::invalid(format!("{error}; `tidings sim list` has the built-in names")).at(name)
        })?;
    }
    let mut scenario =
        Scenario::parse(&text).map_err(|problem| Failure::invalid(problem).at(name))?;
    if let Some(file) = scenario.node_config.take() {
        let file = Path::new(name).with_file_name("").join(file);
        let config = NodeConfig::default().with_file_defaults(&file)?;
        config.validate().map_err(|problem| Failure::invalid(problem).at(file.display()))?;
        let NodeConfig { lanes, limits, failover, history, .. } = config;
        scenario.node =
            NodeSettings { lanes: lanes.unwrap_or(DEFAULT_LANES), limits, failover, history };
        // The limits may rule out the scenario's clients.
        scenario
            .with(&Variant { label: name.to_owned(), set: Default::default() })
            .map_err(Failure::invalid)?;
    }
    Ok(scenario)
}

impl ScenarioRun {
    /// The scenarios to run: each variant with its label, or with no variants the scenario itself with
    /// `None`.
    fn scenarios(&self) -> Outcome<Vec<(Option<String>, Scenario)>> {
        let mut scenario = load(&self.scenario)?;
        scenario.runs = self.runs.unwrap_or(scenario.runs);
        if let Some(sweep) = &self.sweep {
            scenario.variants = Variant::sweep(sweep).map_err(Failure::invalid)?;
        }
        if scenario.variants.is_empty() {
            return Ok(vec![(None, scenario)]);
        }
        let vary = |variant: &Variant| {
            Ok((Some(variant.label.clone()), scenario.with(variant).map_err(Failure::invalid)?))
        };
        scenario.variants.iter().map(vary).collect()
    }

    /// Runs each variant once for each seed, on real processes if `is_live` and otherwise in the simulator.
    /// Prints the results, writes any report, and fails if a guarantee or an expectation did not hold.
    async fn run(self, is_live: bool) -> Outcome {
        let scenarios = self.scenarios()?;
        let mut reports = Vec::new();
        if is_live {
            for (_, scenario) in &scenarios {
                live::check_supported(scenario)?;
            }
        }
        let progress = ProgressBar::new(scenarios.iter().map(|(_, scenario)| scenario.runs).sum());
        for (label, scenario) in scenarios {
            let mut builder = ReportBuilder::default();
            for seed in (0..scenario.runs).map(|run| self.seed.wrapping_add(run)) {
                let run = if is_live {
                    live::run(&scenario, seed).await?
                } else {
                    simulate(&scenario, seed)
                };
                builder.add(run, &scenario);
                progress.inc(1);
            }
            reports.push(builder.finish(scenario, label));
        }
        progress.finish_and_clear();
        self.show(&reports)?;
        if let Some(path) = &self.report {
            let is_plot = path.extension().is_some_and(|extension| extension == "svg");
            let text = if is_plot { sweep_plot(&reports) } else { page(&self.scenario, &reports) };
            std::fs::write(path, text)
                .map_err(|error| Failure::failed(error).at(path.display()))?;
        }
        if reports.iter().all(|study| study.summary.passed) {
            Ok(())
        } else {
            Err(Failure::failed("a guarantee or an expectation did not hold"))
        }
    }

    /// Prints a single scenario's timings, or a row for each variant, and then any violations. `reports`
    /// has one report for each variant.
    fn show(&self, reports: &[ScenarioReport]) -> std::io::Result<()> {
        let summaries: Vec<&Summary> = reports.iter().map(|study| &study.summary).collect();
        let passed = summaries.iter().all(|summary| summary.passed);
        match (summaries[0].variant.is_some(), self.json) {
            (false, true) => return print_json(&summaries[0]),
            (true, true) => return print_json(&json!({ "passed": passed, "variants": summaries })),
            (true, false) => print_table(
                Summary::SWEEP_COLUMNS,
                summaries.iter().map(|summary| summary.sweep_row()),
            )?,
            (false, false) => {
                print(summaries[0].counts() + "\n")?;
                print_table(Percentiles::COLUMNS, summaries[0].timing_rows())?;
            }
        }
        print("")?;
        for summary in summaries {
            let label =
                summary.variant.as_ref().map_or(String::new(), |label| format!("{label}: "));
            for violation in &summary.violations {
                print(escape(&format!("{label}{violation}")))?;
            }
        }
        if passed { print("Every guarantee and expectation held.") } else { Ok(()) }
    }
}
