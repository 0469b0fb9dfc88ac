//! The hashing by which a shared group places samples with its members.

/// The member that gets the samples with this key, or `None` if there are no members. By rendezvous
/// hashing, a key moves only when its member leaves, or to a member that joins.
pub fn member_for_key(key: u128, members: impl Iterator<Item = u64>) -> Option<u64> {
    members.max_by_key(|member| mix(mix(key as u64 ^ (key >> 64) as u64) ^ member))
}

/// Scrambles the bits of a number, as a cheap hash. It is the finaliser of SplitMix64.
pub fn mix(bits: u64) -> u64 {
    let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}
