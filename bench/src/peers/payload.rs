//! Numbered payloads, and the check that they arrive complete and in order.

use anyhow::{Result, ensure};

/// Makes one publisher's payloads. Each starts with a byte for the publisher's number, and then 8
/// bytes for the sample's number.
pub struct Payload {
    bytes: Vec<u8>,
    /// How many payloads have been made, which is also the next one's number.
    pub made: u64,
}

impl Payload {
    /// Payloads of `size` bytes, at least 9, for the publisher with this number, which is below 256.
    pub fn new(publisher: usize, size: usize) -> Self {
        // The rest is noise, since NATS may compress what it replicates.
        let mut bytes = Vec::from_iter(
            (0..size as u64)
                .map(|n| (n * n).wrapping_mul(0x9E37_79B9_7F4A_7C15).rotate_left(8) as u8),
        );
        bytes[0] = publisher.try_into().expect("there are few");
        Self { bytes, made: 0 }
    }

    /// The payload of the next sample.
    pub fn next(&mut self) -> &[u8] {
        self.made += 1;
        self.numbered(self.made - 1)
    }

    /// The payload of the sample with this number.
    pub fn numbered(&mut self, number: u64) -> &[u8] {
        self.bytes[1..9].copy_from_slice(&number.to_le_bytes());
        &self.bytes
    }
}

/// Checks that each publisher's samples come whole, once and in order, and fails at the first that
/// does not.
pub struct SequenceCheck {
    size: usize,
    /// How many samples have come from each publisher.
    pub received: Vec<u64>,
}

impl SequenceCheck {
    pub fn new(publishers: usize, size: usize) -> Self {
        Self { size, received: vec![0; publishers] }
    }

    /// Counts a payload. Fails unless it has the right size, and is the next one of a known publisher.
    pub fn check(&mut self, payload: &[u8]) -> Result<()> {
        ensure!(
            payload.len() == self.size && usize::from(payload[0]) < self.received.len(),
            "a sample came that was never sent"
        );
        let due = &mut self.received[usize::from(payload[0])];
        let number = u64::from_le_bytes(payload[1..9].try_into()?);
        ensure!(number == *due, "sample {number} came when {due} was due");
        *due += 1;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_audit_fails_on_a_loss_a_repeat_or_a_cut() {
        let mut payload = Payload::new(1, 16);
        let [first, second, third] = [(); 3].map(|()| payload.next().to_vec());
        let mut audit = SequenceCheck::new(2, 16);
        let passes = [&first[..], &first, &third, &second[..15], &second]
            .map(|one| audit.check(one).is_ok());
        assert_eq!(passes, [true, false, false, false, true]);
    }
}
