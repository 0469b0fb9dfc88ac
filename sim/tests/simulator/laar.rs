//! The comparison of load-adaptive replicas, on a few graphs.

use tidings_sim::laar::{Comparison, Strategy, compare_on, cost_plot};

#[test]
fn adaptive_replicas_keep_their_promise_and_the_output_at_peaks_for_less_than_static_ones() {
    let trials = Vec::from_iter((1..=3).map(compare_on));
    for trial in &trials {
        let [Some(none), .., Some(fixed)] = trial.results else { panic!("{trial:?}") };
        assert_eq!(none.completeness, 0.0, "{trial:?}");
        assert!(fixed.output_at_peaks < 0.85, "{trial:?}");
        assert!(trial.results[1].is_some(), "{trial:?}");
        for (result, strategy) in trial.results.iter().zip(Strategy::ALL) {
            if let Some((result, promise)) = result.zip(strategy.promise()) {
                assert!(result.completeness >= promise, "{trial:?}");
                assert!(result.output_at_peaks >= 0.91, "{trial:?}");
                assert!(result.processor_time < fixed.processor_time, "{trial:?}");
            }
        }
    }
    assert_eq!(compare_on(1), trials[0]);
    assert!(cost_plot(&trials).contains("completeness 0.6"));

    let mut broken = trials;
    broken[1].results[1].as_mut().unwrap().completeness = 0.499;
    assert_eq!(Comparison::of(&broken).seeds_below_promise, [2]);
}
