//! What the copies and the auditor of a keyed stage did and saw, and the function that the stage computes.
//!
//! A *pass* is the stage's work from its first input on, until a reset. A *position* is how many inputs a
//! pass has done.

use std::collections::BTreeMap;
use std::time::Duration;

use tidings_client_core::Error;
use tidings_protocol::{Stamp, Timestamp};

/// A key's value is emptied or removed once it lists this many inputs.
const INPUTS_PER_VALUE: usize = 4;

/// One input of a stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StageInput {
    /// The number of its key.
    pub key: usize,
    /// Unique within the stage.
    pub id: u64,
}

impl StageInput {
    /// The payload that carries the input.
    pub fn payload(self) -> String {
        format!("{} {}", self.key, self.id)
    }

    /// The reverse of [`payload`](Self::payload).
    pub fn parse(payload: &[u8]) -> Option<Self> {
        let (key, id) = str::from_utf8(payload).ok()?.split_once(' ')?;
        Some(Self { key: key.parse().ok()?, id: id.parse().ok()? })
    }
}

/// A stage's keys. Each lists its latest inputs, and the empty key holds the position.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StageKeys(pub BTreeMap<String, String>);

impl StageKeys {
    /// The key that holds the position.
    pub const POSITION_KEY: &str = "";

    /// The position that the keys say they are of.
    pub fn position(&self) -> usize {
        self.0.get(Self::POSITION_KEY).and_then(|text| text.parse().ok()).unwrap_or(0)
    }

    /// Processes one input. Returns its key, and its output, which shows the position and the key's old value.
    pub fn process(&mut self, input: StageInput) -> (String, String) {
        let position = self.position();
        self.0.insert(Self::POSITION_KEY.into(), (position + 1).to_string());
        // The key has each character that a topic cannot hold.
        let key = format!("{}/+#%\0", input.key);
        let old = self.0.remove(&key);
        let output = format!("{position} {} {old:?}", input.id);
        let new = format!("{}{},", old.unwrap_or_default(), input.id);
        if new.matches(',').count() < INPUTS_PER_VALUE {
            self.0.insert(key.clone(), new);
        } else if input.id.is_multiple_of(2) {
            self.0.insert(key.clone(), String::new());
        }
        (key, output)
    }
}

/// One output, as the auditor read it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StageOutput {
    /// The topic, which names the key's number.
    pub topic: String,
    /// The random number of the pass that made it.
    pub pass: u64,
    /// As [`StageKeys::process`] gave it.
    pub text: String,
}

/// Keys that a copy has had from the cluster.
#[derive(Clone, Debug)]
pub struct LoadedKeys {
    /// The index of the copy.
    pub copy: usize,
    /// All the keys, after a yield of the copy's follower.
    pub keys: StageKeys,
    /// Whether that yield began again from no keys.
    pub starts_again: bool,
}

/// How a copy stands now. A crash resets this.
#[derive(Clone, Debug, Default)]
pub struct CopyStatus {
    /// The preference that it last set.
    pub preference: u8,
    /// Whether it was last told that it is active.
    pub is_active: bool,
    /// Its rank and the number of copies, as it was last told them.
    pub rank: Option<(u32, u32)>,
    /// The position of the keys that it has.
    pub position: usize,
    /// The time that it waits to be told of.
    pub awaited_time: Option<Timestamp>,
}

/// The record of one keyed stage.
#[derive(Clone, Debug, Default)]
pub struct StageRecord {
    /// How many inputs the copies have begun to publish.
    pub published: u64,
    /// The stored inputs in total order, as the auditor read them.
    pub inputs: Vec<(Stamp, StageInput)>,
    /// The stored outputs in order, as the auditor read them.
    pub outputs: Vec<StageOutput>,
    /// The retained outputs, as the auditor last read them.
    pub retained: Option<Vec<StageOutput>>,
    /// When each request for a reset was made. One that failed is made again.
    pub resets: Vec<Duration>,
    /// Every state that any follower has given.
    pub loads: Vec<LoadedKeys>,
    /// For each takeover, the position in the saved state, and that of the keys which counted as current.
    pub takeovers: Vec<(usize, usize)>,
    /// How often an active copy has been put on standby.
    pub moves: usize,
    /// Each time that an active copy was told it had reached, with how many inputs it had had by then.
    pub reached: Vec<(Timestamp, usize)>,
    /// When each of the copies' subscriptions failed, and why.
    pub failures: Vec<(Duration, Error)>,
    /// By the index of the copy.
    pub copies: Vec<CopyStatus>,
}
