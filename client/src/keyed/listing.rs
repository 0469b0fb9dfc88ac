//! Lists keys or schedules in the order of their names, a page at a time.
//!
//! A page has only names. What they stand for is then read by name, with several reads in flight.

use std::collections::VecDeque;
use std::sync::Arc;

use tidings_client_core::{Error, unexpected_response};
use tidings_protocol::keyed::{ReadQuery, ReadResponse};

use super::read::PendingRead;
use crate::driver::Handle;
use crate::publish::DEFAULT_TIMEOUT;

/// The most values that are read ahead of the application.
const READ_AHEAD: usize = 64;

/// The names in one lane.
#[derive(Debug)]
struct Pages {
    /// The query for the first page.
    query: ReadQuery,
    /// What is left of the last page.
    names: VecDeque<String>,
    /// The read of the next page, if there is one.
    next_page: Option<PendingRead>,
}

impl Pages {
    /// Waits until `names` has the lane's next name, or the lane has no more.
    async fn fill(&mut self, handle: &Arc<Handle>) -> Result<(), Error> {
        while self.names.is_empty()
            && let Some(read) = &self.next_page
        {
            let ReadResponse::Names { names, next } = read.response(DEFAULT_TIMEOUT).await? else {
                return Err(unexpected_response());
            };
            self.names = names.into();
            self.next_page = next.map(|next| {
                let mut query = self.query.clone();
                if let ReadQuery::Keys { from, .. } | ReadQuery::Schedules { from, .. } = &mut query
                {
                    *from = next;
                }
                PendingRead::start(handle, query)
            });
        }
        Ok(())
    }
}

/// The names of one or more lanes, merged. It ends after an error, and all its calls are safe to cancel.
#[derive(Debug)]
pub struct Listing {
    handle: Arc<Handle>,
    lanes: Vec<Pages>,
    /// The reads of the next names' values. There are at most [`READ_AHEAD`].
    lookups: VecDeque<(String, PendingRead)>,
}

impl Listing {
    /// Waits for the first page of each of `queries`.
    pub async fn open(
        handle: &Arc<Handle>,
        queries: impl IntoIterator<Item = ReadQuery>,
    ) -> Result<Self, Error> {
        let start = |query: ReadQuery| Pages {
            next_page: Some(PendingRead::start(handle, query.clone())),
            query,
            names: VecDeque::new(),
        };
        let lanes = queries.into_iter().map(start).collect();
        let mut listing = Self { handle: handle.clone(), lanes, lookups: VecDeque::new() };
        listing.fill().await?;
        Ok(listing)
    }

    async fn fill(&mut self) -> Result<(), Error> {
        for pages in &mut self.lanes {
            if let Err(error) = pages.fill(&self.handle).await {
                return Err(self.end_with(error));
            }
        }
        Ok(())
    }

    fn end_with(&mut self, error: Error) -> Error {
        self.lanes.clear();
        self.lookups.clear();
        error
    }

    pub async fn next_name(&mut self) -> Result<Option<String>, Error> {
        self.fill().await?;
        let unfinished = self.lanes.iter_mut().filter(|pages| !pages.names.is_empty());
        let first = unfinished.min_by(|one, other| one.names[0].cmp(&other.names[0]));
        Ok(first.and_then(|pages| pages.names.pop_front()))
    }

    /// What the next name stands for. `query_of` gives the read of a name, and `value_of` interprets its
    /// response. A name is passed over if that gives `None`, since it was removed after its page was read.
    pub async fn next_value<T>(
        &mut self,
        query_of: impl Fn(&str) -> ReadQuery,
        value_of: impl Fn(String, ReadResponse) -> Result<Option<T>, Error>,
    ) -> Result<Option<T>, Error> {
        loop {
            while self.lookups.len() < READ_AHEAD
                && let Some(name) = self.next_name().await?
            {
                let read = PendingRead::start(&self.handle, query_of(&name));
                self.lookups.push_back((name, read));
            }
            let Some((_, read)) = self.lookups.front() else { return Ok(None) };
            let response = read.response(DEFAULT_TIMEOUT).await;
            let (name, _) = self.lookups.pop_front().expect("its response was just awaited");
            match response.and_then(|response| value_of(name, response)) {
                Ok(None) => {}
                Ok(value) => return Ok(value),
                Err(error) => return Err(self.end_with(error)),
            }
        }
    }
}
