//! Shares a few readers among all the subscriptions that are behind, which is what bounds the
//! memory that they take.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use tidings_protocol::{PerPriority, Share, Track};

use super::Key;
use super::reader::Reader;

const MOST_READERS: usize = 8;
/// A reader gives way after this many pages, if others wait.
const PAGES_PER_TURN: usize = 32;

#[derive(Debug, Default)]
pub struct CatchUp {
    /// By the token of their scans.
    pub readers: BTreeMap<u64, Reader>,
    last_token: u64,
    waiting: PerPriority<VecDeque<(Key, Track)>>,
    /// Everything that waits or reads, so each appears once.
    enrolled: BTreeSet<(Key, Track)>,
    share: Share,
}

impl CatchUp {
    /// Notes that a subscription is behind on this track, and may be able to take more.
    pub fn enrol(&mut self, key: Key, track: Track) {
        if self.enrolled.insert((key, track)) {
            self.waiting[track.priority()].push_back((key, track));
        }
    }

    fn has_waiting(&self) -> bool {
        self.enrolled.len() > self.readers.len()
    }

    /// Starts a reader if one is free and needed, and returns its token.
    pub fn start_reader(&mut self, lanes: usize) -> Option<u64> {
        if self.readers.len() >= MOST_READERS || !self.has_waiting() {
            return None;
        }
        let priority = self.share.pick(self.waiting.those(|queue| !queue.is_empty()))?;
        let (key, track) = self.waiting[priority].pop_front()?;
        let token = self.next_token();
        self.readers.insert(token, Reader::new(key, track, lanes));
        Some(token)
    }

    pub fn next_token(&mut self) -> u64 {
        self.last_token += 1;
        self.last_token
    }

    pub fn end_reader(&mut self, token: u64) {
        if let Some(reader) = self.readers.remove(&token) {
            self.enrolled.remove(&(reader.key, reader.track));
        }
    }

    pub fn abandon(&mut self, key: Key) {
        self.readers.values_mut().for_each(|reader| reader.is_abandoned |= reader.key == key);
    }

    /// Whether a reader should go to the back of the queue.
    pub fn should_give_way(&self, token: u64, lanes: usize) -> bool {
        self.has_waiting() && self.readers[&token].pages_read >= PAGES_PER_TURN + lanes
    }
}
