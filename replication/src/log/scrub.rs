//! Reads a replica's files over and over, so that damage is found before anyone needs them.

use super::Archive;
use super::files::{self, Checkpoint, Vote};
use super::recovery::Directory;
use crate::{Disk, StorageError};

/// One replica's place in its current pass.
#[derive(Debug, Default)]
pub struct Scrub {
    /// Entries through this one have been read.
    through: u64,
    pub passes: u64,
}

impl Scrub {
    /// Reads about `budget` bytes or to the end of the pass, and gives the files that are damaged.
    /// With room for everything, it makes a whole pass afresh.
    pub fn run(&mut self, archive: &Archive, disk: &mut dyn Disk, mut budget: u64) -> Vec<String> {
        let (mut damaged, mut note) = (Vec::new(), None);
        if archive.stored_bytes() <= budget {
            self.through = 0;
        }
        let after = self.through;
        for (place, segment) in archive
            .segments
            .iter()
            .enumerate()
            .filter(|(_, segment)| segment.extent.last.index > after)
        {
            if segment.extent.after.index >= after {
                note = segment.verify_frame(place < archive.sealed, disk).err();
            }
            for block in segment.blocks.iter().filter(|block| block.last.index > after) {
                if budget == 0 {
                    damaged.extend(
                        note.filter(StorageError::is_damage).map(|_| segment.extent.file.clone()),
                    );
                    return damaged;
                }
                note = note.or_else(|| segment.read(block, &archive.layout, disk).err());
                (self.through, budget) = (block.last.index, budget.saturating_sub(block.length));
            }
            damaged.extend(
                note.take().filter(StorageError::is_damage).map(|_| segment.extent.file.clone()),
            );
        }
        // These two are replaced whole, so they are never seen half written.
        let mut directory = Directory::unlisted(disk);
        let vote = directory.open::<Vote>(files::VOTE_FILE, files::VOTE).err();
        let checkpoint =
            directory.open::<Checkpoint>(files::CHECKPOINT_FILE, files::CHECKPOINT).err();
        for (file, error) in [(files::VOTE_FILE, vote), (files::CHECKPOINT_FILE, checkpoint)] {
            damaged.extend(error.filter(StorageError::is_damage).map(|_| file.to_owned()));
        }
        (self.through, self.passes) = (0, self.passes + 1);
        damaged
    }
}
