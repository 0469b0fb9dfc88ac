//! `tidings kv`: reads, writes and watches the keys of a bucket.

mod json;
mod read;
mod target;
mod watch;
mod write;

use std::path::PathBuf;

use crate::failure::Outcome;

/// Read, write and watch keys. A bucket needs no declaring
#[derive(clap::Subcommand)]
pub enum Kv {
    Put(write::Put),
    Get(read::Get),
    Delete(write::Delete),
    List(read::List),
    Watch(watch::Watch),
}

impl Kv {
    pub async fn run(self, context: Option<PathBuf>) -> Outcome {
        match self {
            Self::Put(put) => put.run(context).await,
            Self::Get(get) => get.run(context).await,
            Self::Delete(delete) => delete.run(context).await,
            Self::List(list) => list.run(context).await,
            Self::Watch(watch) => watch.run(context).await,
        }
    }
}
