//! The names of numbered keys, ids and schedules.

/// A name of 16 characters that no other number has. Names sort in no relation to their numbers, as an
/// application's ids do, so an index gains nothing from the order in which they are written.
pub fn scattered_name(number: u64) -> String {
    // Multiplying by an odd number maps no two numbers to the same one.
    format!("{:016x}", number.wrapping_mul(0x9E37_79B9_7F4A_7C15))
}
