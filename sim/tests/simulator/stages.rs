//! A keyed stage keeps its promises in the built-in scenario, and its checker objects once the record of a good
//! run is altered.

use tidings_protocol::Timestamp;
use tidings_sim::check::{Rule, check};
use tidings_sim::history::StageRecord;
use tidings_sim::simulate;

use crate::built_in;

#[test]
fn a_keyed_stage_stays_exact_through_moves_reloads_and_a_reset() {
    let scenario = built_in("keyed-stage");
    for seed in 1..=2 {
        let run = simulate(&scenario, seed);
        assert_eq!(run.violations, [], "seed {seed}");
        let record = &run.history.stages[0];
        assert!(record.inputs.len() > 300 && record.outputs.len() > record.inputs.len());
        assert!(record.moves > 0 && !record.reached.is_empty(), "seed {seed}");
        assert!(record.loads.iter().any(|load| load.starts_again && load.keys.position() > 100));
    }
}

#[test]
fn the_checker_objects_to_a_wrong_key_a_repeated_output_and_an_early_time() {
    let scenario = built_in("keyed-stage");
    let mut history = simulate(&scenario, 1).history;
    let good = history.stages[0].clone();
    let mut rules_after = |alter: fn(&mut StageRecord)| {
        history.stages[0] = good.clone();
        alter(&mut history.stages[0]);
        Vec::from_iter(check(&history, &scenario, None).iter().map(|violation| violation.rule))
    };
    assert_eq!(rules_after(|_| {}), []);
    assert_eq!(
        rules_after(|record| _ = record.loads.last_mut().unwrap().keys.0.pop_last()),
        [Rule::KeyedState]
    );
    assert_eq!(
        rules_after(|record| record.outputs.insert(3, record.outputs[3].clone())),
        [Rule::KeyedState]
    );
    assert_eq!(rules_after(|record| record.reached.push((Timestamp::END, 1))), [Rule::Reached]);
    assert_eq!(rules_after(|record| record.retained = Some(Vec::new())), [Rule::Selection]);
    assert_eq!(rules_after(|record| record.copies[0].rank = None), [Rule::Stalled]);
}
