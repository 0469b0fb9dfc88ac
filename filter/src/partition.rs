//! Spreads keys over partitions, in the same way for the filter function `partition` and for clients.

/// The partition, from 0 to `count - 1`, of a key that is split `count` ways. A `count` of 0 is taken as 1.
///
/// The filter `partition(FIELD, COUNT)` gives the same number for the field's value as text, and 0 for a
/// sample that has no such value. Stages keep their state by partition, so the formula never changes.
pub fn partition_of(key: &str, count: u32) -> u32 {
    let fnv = key.bytes().fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
    });
    // FNV-1a alone spreads similar keys badly, so MurmurHash3's finalizer follows.
    let mut hash = fnv;
    for factor in [0xff51_afd7_ed55_8ccd_u64, 0xc4ce_b9fe_1a85_ec53] {
        hash = (hash ^ hash >> 33).wrapping_mul(factor);
    }
    ((hash ^ hash >> 33) % u64::from(count.max(1))) as u32
}
