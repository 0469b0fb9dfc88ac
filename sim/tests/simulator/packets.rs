//! Whatever MQTT clients send ends their own connections at worst. `fuzz/` searches further.

use tidings_sim::play_packets;

#[test]
fn random_scripts_of_sound_and_damaged_packets_disturb_nobody_else() {
    let mut messages = 0;
    for seed in 0..1500 {
        let mut random = fastrand::Rng::with_seed(seed);
        let script = Vec::from_iter(
            (0..random.usize(2..400)).map(|_| random.u8(if seed % 2 == 0 { 0x10.. } else { 0.. })),
        );
        messages += std::panic::catch_unwind(|| play_packets(&script))
            .unwrap_or_else(|_| panic!("seed {seed}"));
    }
    assert!(messages > 1500, "the scripts reach too little: {messages} messages");
}
