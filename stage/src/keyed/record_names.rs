//! Chooses the names under which records are stored, and uses the names of removed records again.
//!
//! The cluster remembers each removed key until every store has compacted it away, which none does while
//! one is down, and a load must pass all those. With a new name for each input, they would grow with the
//! inputs. This way they grow only with the most records that are stored at once.

use std::collections::BTreeMap;

use tidings_client::Bytes;

use super::store::{Keys, RecordKind};

/// For each kind of record, the number in the stored name of each id.
#[derive(Default)]
pub struct RecordNames([Numbers; 3]);

#[derive(Default)]
struct Numbers {
    by_id: BTreeMap<u64, u64>,
    /// The numbers below `end` that no record has.
    free: Vec<u64>,
    end: u64,
}

impl RecordNames {
    /// The names of the records that an earlier holder has left.
    pub fn of(keys: &Keys) -> Self {
        Self(RecordKind::ALL.map(|kind| {
            let mut numbers = Numbers::default();
            for (number, id) in keys.ids(kind) {
                numbers.free.extend(numbers.end..number);
                numbers.end = number + 1;
                numbers.by_id.insert(id, number);
            }
            numbers
        }))
    }

    /// Replaces the id in the name of each record of one step by its number.
    pub fn rename(&mut self, changes: &mut [(String, Option<Bytes>)]) {
        // A step changes a key only once, so what it frees is for later steps.
        let mut freed = Vec::new();
        for (name, value) in changes {
            let Some((kind, id)) = RecordKind::parse(name) else { continue };
            let numbers = &mut self.0[kind as usize];
            let number = if value.is_some() {
                numbers.number_for(id)
            } else {
                let number = numbers.by_id.remove(&id).expect("only a stored record is removed");
                freed.push((kind, number));
                number
            };
            *name = kind.name(number);
        }
        for (kind, number) in freed {
            self.0[kind as usize].free.push(number);
        }
    }
}

impl Numbers {
    fn number_for(&mut self, id: u64) -> u64 {
        if let Some(&number) = self.by_id.get(&id) {
            return number;
        }
        let number = self.free.pop().unwrap_or(self.end);
        self.end = self.end.max(number + 1);
        self.by_id.insert(id, number);
        number
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thousand_records_that_come_and_go_use_three_names_across_holders() {
        let (mut keys, mut names) = (Keys::default(), RecordNames::default());
        for id in 0..1000 {
            let removal = (id >= 2).then(|| RecordKind::Window.remove(id - 2));
            let changes = removal.into_iter().chain([RecordKind::Window.put(id, &id, true)]);
            let mut step = Vec::from_iter(changes.map(|change| (change.name, change.value)));
            names.rename(&mut step);
            for (name, value) in step {
                assert!(["w/0", "w/1", "w/2"].contains(&name.as_str()), "{name}");
                keys.apply(&name, value).unwrap();
            }
            if id % 7 == 0 {
                names = RecordNames::of(&keys);
            }
        }
        assert_eq!(keys.take::<u64>(RecordKind::Window).unwrap(), [(998, 998), (999, 999)]);
    }
}
