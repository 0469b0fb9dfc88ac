//! What MQTT clients may send to a whole node.
#![no_main]

libfuzzer_sys::fuzz_target!(|script: &[u8]| _ = tidings_sim::play_packets(script));
