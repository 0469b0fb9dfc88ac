//! Mistakes in files, each with its file and line.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::path::Path;
use std::rc::Rc;

use serde::Serialize;

use crate::limits;

/// One thing that is wrong with a file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Mistake {
    /// The file's path, as the user gave it.
    pub file: String,
    /// The line, counted from 1. `None` if the file could not be read.
    pub line: Option<usize>,
    /// The cause, and what to do.
    pub message: String,
}

impl fmt::Display for Mistake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "{}:{line}: {}", self.file, self.message),
            None => write!(f, "{}: {}", self.file, self.message),
        }
    }
}

/// At least one mistake, in the order of files and lines. It is displayed with one on each line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mistakes {
    /// The first [`limits::MISTAKES`] mistakes.
    pub list: Vec<Mistake>,
    /// Whether there are more.
    pub has_more: bool,
}

impl Mistakes {
    /// The mistake of a file or a folder that cannot be read.
    pub fn unreadable(path: &Path, cause: impl fmt::Display) -> Self {
        let file = path.display().to_string();
        Self {
            list: vec![Mistake { file, line: None, message: cause.to_string() }],
            has_more: false,
        }
    }
}

impl fmt::Display for Mistakes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.list.iter().map(Mistake::to_string)).join("\n"))
    }
}

impl std::error::Error for Mistakes {}

/// A line of a file.
#[derive(Clone, Debug)]
pub(super) struct Place {
    pub file: Rc<str>,
    pub line: usize,
}

/// Gathers mistakes, so that one run reports them all.
#[derive(Default)]
pub(super) struct Report {
    /// At most [`limits::MISTAKES`]. Further ones only set `has_more`.
    list: RefCell<Vec<Mistake>>,
    has_more: Cell<bool>,
    /// How many times a mistake has been added, repeats included.
    count: Cell<usize>,
}

impl Report {
    /// Records a mistake, unless it has been recorded, as happens in a composite that is used twice.
    pub fn add(&self, place: &Place, message: impl fmt::Display) {
        let (file, line) = (place.file.to_string(), Some(place.line));
        let mistake = Mistake { file, line, message: message.to_string() };
        self.count.set(self.count.get() + 1);
        let mut list = self.list.borrow_mut();
        if list.contains(&mistake) {
            return;
        }
        if list.len() < limits::MISTAKES {
            list.push(mistake);
        } else {
            self.has_more.set(true);
        }
    }

    pub fn count(&self) -> usize {
        self.count.get()
    }

    pub fn has_room(&self) -> bool {
        !self.has_more.get()
    }

    pub fn is_empty(&self) -> bool {
        self.list.borrow().is_empty()
    }

    /// Gives `value` if there was no mistake. Whatever has no value must have reported why.
    pub fn finish<T>(self, value: Option<T>) -> Result<T, Mistakes> {
        let mut list = self.list.into_inner();
        if list.is_empty() {
            return Ok(value.expect("a failure reports its cause"));
        }
        list.sort();
        Err(Mistakes { list, has_more: self.has_more.get() })
    }
}
