//! Makes the random base scenario of a seed, and the single publishers, subscribers and faults that the
//! other modules of `explore` add. To "draw" is to choose at random.

use bytesize::ByteSize;
use tidings_protocol::{Priority, Reliability};

use super::random::ScenarioRng;
use crate::scenario::{Fault, FaultKind, Link, Publisher, Scenario, Span, Subscriber};

/// Few topics, so that clients overlap. They include an empty level and a `$` topic.
pub const TOPICS: [&str; 6] = ["a", "a/b", "a/b/c", "b/b", "/b", "$s/b"];

pub const PATTERNS: [&str; 7] = ["#", "#", "a/#", "+/b", "a/b/c", "+/#", "$s/+"];

/// The faults of the base scenario. Other parts add the remaining kinds.
const KINDS: [FaultKind; 15] = {
    use FaultKind::*;
    [
        Crash,
        Freeze,
        PowerLoss,
        FailedWrite,
        SlowDisk,
        Partition,
        OneWayPartition,
        Delay,
        Jitter,
        Loss,
        Reset,
        ClockForward,
        ClockBack,
        ClockDrift,
        CoordinatorLoss,
    ]
};

/// The seed's base scenario: a cluster, clients and faults, with no QoS but reliability, priority and
/// lifespan.
pub fn draw_scenario(seed: u64) -> Scenario {
    let random = &mut ScenarioRng::for_base(seed);
    let mut scenario = Scenario {
        description: format!("The scenario of seed {seed}"),
        duration: random.millis(1500..4000),
        nodes: random.pick(&[1, 2, 3, 3, 3, 3, 3, 3, 4, 5]),
        warm_up: false,
        small_logs: !random.one_in(4),
        ..Scenario::default()
    };
    scenario.node.lanes = random.pick(&[1, 2, 3, 6]);
    scenario.node.history.least_free = ByteSize::kib(64);
    scenario.client.standby = !random.one_in(5);
    scenario.machine.sync = Span::micros(random.pick(&[100, 1000, 10_000]));
    scenario.network.delay = Span::micros(random.pick(&[50, 500, 3000]));
    scenario.network.jitter = Span::micros(random.pick(&[0, 200, 5000]));
    scenario.network.loss = random.pick(&[0.0, 0.0, 0.001, 0.02]);
    if random.one_in(3) {
        let between = ["east".to_owned(), "west".to_owned()];
        scenario.zones = between.to_vec();
        scenario.links.push(Link {
            between,
            delay: Some(random.millis(1..25)),
            jitter: None,
            loss: None,
            udp_blocked: None,
        });
    }
    scenario.publishers =
        (0..random.usize(1..=3)).map(|_| draw_publisher(random, &scenario)).collect();
    scenario.subscribers =
        (0..random.usize(1..=4)).map(|_| draw_subscriber(random, &scenario)).collect();
    // Repeating a few kinds of fault finds more bugs than using every kind once.
    let kinds = random.some(&KINDS, 5);
    let kinds = [
        kinds,
        random.some(
            &[FaultKind::Crash, FaultKind::PowerLoss, FaultKind::Partition, FaultKind::Freeze],
            2,
        ),
    ]
    .concat();
    scenario.faults =
        (0..random.usize(1..=10)).filter_map(|_| draw_fault(random, &kinds, &scenario)).collect();
    scenario.faults.retain(|fault| !fault.is_on_no_path());
    scenario.faults.sort_by_key(|fault| fault.at);
    // Samples large enough to fill batches, windows and links make a run slow, so few scenarios
    // have them.
    if random.one_in(40) {
        scenario.publishers[0].size = ByteSize::kib(150);
        scenario.publishers[0].rate = 40.0;
    }
    scenario
}

fn draw_publisher(random: &mut ScenarioRng, scenario: &Scenario) -> Publisher {
    let priorities = [Priority::LOWEST, Priority::NORMAL, Priority::HIGHEST];
    Publisher {
        zone: random.maybe(2, &scenario.zones),
        broker: random.maybe(2, &scenario.node_names().collect::<Vec<_>>()),
        rate: random.pick(&[10.0, 40.0, 120.0]),
        burst: random.pick(&[1, 1, 3, 12]),
        size: ByteSize(random.pick(&[32, 32, 128, 128, 2000])),
        topics: random.some(&TOPICS.map(String::from), 4),
        priorities: random.some(&priorities, 3),
        reliability: random
            .maybe(3, &[Reliability::BestEffort, Reliability::AtLeastOnce])
            .unwrap_or_default(),
        lifespan: random.maybe(4, &[50, 400, 2000, 600_000].map(Span::millis)),
        timeout: Span::millis(random.pick(&[100, 1000, 30_000, 30_000])),
        ..Publisher::default()
    }
}

/// One plain subscriber with a random place, patterns, filter, start and speed.
pub fn draw_subscriber(random: &mut ScenarioRng, scenario: &Scenario) -> Subscriber {
    let late = random.time_in(scenario);
    Subscriber {
        count: 1,
        zone: random.maybe(2, &scenario.zones),
        broker: random.maybe(2, &scenario.node_names().collect::<Vec<_>>()),
        patterns: random.some(&PATTERNS.map(String::from), 2),
        percent: random.maybe(3, &[5, 50]),
        reliability: random.maybe(6, &[Reliability::BestEffort]),
        at: random.pick(&[Span::default(), late]),
        since_start: random.one_in(3),
        work: Span::millis(random.pick(&[0, 0, 1, 5])),
        workers: random.pick(&[1, 1, 6]),
        window: ByteSize(random.pick(&[4 << 10, 32 << 10, 4 << 20])),
        ..Subscriber::default()
    }
}

/// A fault of one of the kinds. `None` for a clock fault among fewer than three nodes, where one
/// wrong clock would not be a minority.
pub fn draw_fault(
    random: &mut ScenarioRng,
    kinds: &[FaultKind],
    scenario: &Scenario,
) -> Option<Fault> {
    let kind = random.pick(kinds);
    let nodes = scenario.node_names().collect::<Vec<_>>();
    let clients: Vec<_> = scenario.client_names().collect();
    let targets = match kind {
        FaultKind::CoordinatorLoss => Vec::new(),
        _ if kind.is_on_clocks() => vec![nodes.get(2)?.clone()],
        _ if kind.can_target_clients() && random.one_in(4) => random.some(&clients, 1),
        FaultKind::PowerLoss if random.one_in(2) => nodes.clone(),
        _ if random.one_in(4) => random.some(&nodes, 2),
        _ => random.some(&nodes, 1),
    };
    let by = match kind {
        FaultKind::SlowDisk => random.pick(&[20, 300, 2500]),
        FaultKind::Delay | FaultKind::Jitter => random.pick(&[10, 100, 700]),
        _ => random.pick(&[300, 3_600_000]),
    };
    let rate = random.pick(if kind == FaultKind::Loss { &[0.05, 0.4] } else { &[-0.05, 0.05] });
    let longest = random.pick(&[100, 600, 2500]);
    Some(Fault {
        at: random.time_in(scenario),
        kind,
        targets,
        others: if kind.is_on_paths() && random.one_in(2) {
            random.some(&nodes, 2)
        } else {
            Vec::new()
        },
        lasts: (!kind.is_instant()).then(|| random.millis(1..longest)),
        by: kind.takes_by().then_some(Span::millis(by)),
        rate: kind.takes_rate().then_some(rate),
    })
}
