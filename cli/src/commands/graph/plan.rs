//! `tidings graph plan`: shows which replicas would be active at which rates, with no cluster.

use std::io;
use std::path::PathBuf;

use serde_json::{Value, json};
use tidings_graph::{
    Configuration, Graph, Host, PlanRequest, ReplicaPlan, WorkLimit, plan_replicas,
};

use super::file::GraphFile;
use crate::failure::{Failure, Outcome, Status};
use crate::output::{note, print, print_json, print_table};

/// Show which replicas would be active at which rates, and at what cost. Exits 4 if there is no plan
#[derive(clap::Args)]
pub struct Plan {
    #[command(flatten)]
    file: GraphFile,
    /// How many hosts there are. Each can run every operator, whatever its labels
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    hosts: u16,
    /// The cores of each host, which may be a fraction
    #[arg(long, value_name = "C", value_parser = parse_cpus)]
    cpus: f64,
    /// How long to search, unless the plan is proven to be the best sooner
    #[arg(long, value_enum, default_value_t)]
    effort: Effort,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// The planner's work limits.
#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Effort {
    /// As agents do after a host has died
    Quick,
    /// As agents do for a new graph
    Normal,
    /// Ten times as long as that
    #[default]
    Thorough,
}

fn parse_cpus(text: &str) -> Result<f64, &'static str> {
    let cpus = text.parse().ok().filter(|cpus| (0.001..=1e6).contains(cpus));
    cpus.ok_or("expected a number of cores from 0.001 to 1000000, such as 2 or 0.5")
}

impl Plan {
    pub async fn run(self, context: Option<PathBuf>) -> Outcome {
        if context.is_some() {
            return Err(Failure::invalid("this command needs no cluster, and takes no --context"));
        }
        let mut graph = self.file.load()?;
        for operator in &mut graph.operators {
            operator.labels.clear();
        }
        let hosts = Host::alike(self.hosts.into(), self.cpus);
        let work_limit = match self.effort {
            Effort::Quick => WorkLimit::QUICK,
            Effort::Normal => WorkLimit::NORMAL,
            Effort::Thorough => WorkLimit::THOROUGH,
        };
        let planned =
            plan_replicas(&PlanRequest { work_limit, ..PlanRequest::new(&graph, &hosts) });
        let plan = planned.as_ref().unwrap_or_else(|no_plan| &no_plan.best_effort);
        for assumption in &plan.assumptions {
            note(format_args!("note: {assumption}"));
        }
        match &planned {
            Ok(plan) if self.json => Ok(print_json(&as_json(plan, &hosts))?),
            Ok(plan) => Ok(show(&graph, plan)?),
            Err(no_plan) => {
                if self.json {
                    print_json(&json!({
                        "feasible": false,
                        "best_completeness": no_plan.best_completeness,
                        "proven": no_plan.is_proven,
                        "shortages": no_plan.shortages,
                    }))?;
                }
                Err(Failure::new(Status::Refused, no_plan))
            }
        }
    }
}

/// Cores without the noise of their last digits.
fn tidy(cores: f64) -> f64 {
    (cores * 1e9).round() / 1e9
}

fn as_json(plan: &ReplicaPlan, hosts: &[Host]) -> Value {
    let configurations = plan.configurations.iter().map(|configuration| {
        let Configuration { rates, probability, active, host_load } = configuration;
        let loads = hosts.iter().map(|host| (&host.name, tidy(host_load[&host.name])));
        json!({
            "rates": rates,
            "probability": probability,
            "active": active,
            "host_load": Value::from_iter(loads),
        })
    });
    json!({
        "feasible": true,
        "completeness": plan.completeness,
        "cost": tidy(plan.cost),
        "static_cost": tidy(plan.static_cost),
        "lower_bound": tidy(plan.lower_bound),
        "gap": plan.gap,
        "placement": plan.placement,
        "configurations": Vec::from_iter(configurations),
    })
}

fn show(graph: &Graph, plan: &ReplicaPlan) -> io::Result<()> {
    let promise = graph.completeness.map_or_else(
        || "all replicas are always on, as the file names none".to_owned(),
        |completeness| format!("the file asks for {completeness}"),
    );
    print(format_args!("completeness  {:.4} ({promise})", plan.completeness))?;
    let (cost, all_on) = (plan.cost, plan.static_cost);
    print(format_args!("cost          {cost:.3} cores ({all_on:.3} with all replicas always on)"))?;
    if plan.gap == 0.0 {
        print("gap           none: no plan with this placement costs less\n")?;
    } else {
        print(format_args!(
            "gap           {:.2}%: no plan with this placement costs less than {:.3} cores\n",
            plan.gap * 100.0,
            plan.lower_bound
        ))?;
    }
    let numbered = || (1..).zip(&plan.configurations);
    let rows = numbered().map(|(number, configuration): (u32, _)| {
        let rates = configuration.rates.iter().map(|(source, rate)| format!("{source} {rate}/s"));
        let loads = configuration.host_load.values();
        [
            number.to_string(),
            Vec::from_iter(rates).join(", "),
            format!("{:.1}%", configuration.probability * 100.0),
            format!("{:.3}", loads.clone().sum::<f64>()),
            format!("{:.3}", loads.copied().fold(0.0, f64::max)),
        ]
    });
    print_table(["CONFIGURATION", "RATES", "SHARE", "CORES", "ON THE BUSIEST HOST"], rows)?;
    print("")?;
    let mut rows = Vec::new();
    for operator in &graph.operators {
        for (replica, partitions) in plan.placement[&operator.name].iter().enumerate() {
            let mut hosts = partitions.clone();
            hosts.sort();
            hosts.dedup();
            let active = numbered().filter(|(_, at)| at.active[&operator.name].contains(&replica));
            let active = Vec::from_iter(active.map(|(number, _)| number.to_string()));
            let active = match active.len() {
                0 => "none".to_owned(),
                count if count == plan.configurations.len() => "all".to_owned(),
                _ => active.join(" "),
            };
            rows.push([operator.name.clone(), replica.to_string(), hosts.join(" "), active]);
        }
    }
    print_table(["OPERATOR", "REPLICA", "HOSTS", "ACTIVE IN"], rows)
}
