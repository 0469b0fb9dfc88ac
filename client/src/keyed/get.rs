//! The builder of [`Bucket::get`](crate::Bucket::get).

use std::future::IntoFuture;
use std::sync::Arc;
use std::time::Duration;

use tidings_client_core::Error;
use tidings_protocol::keyed::ReadQuery;

use super::entry::Entry;
use super::read::PendingRead;
use crate::client::BoxFuture;
use crate::driver::Handle;
use crate::publish::DEFAULT_TIMEOUT;

/// A read of one key. Awaiting it gives the entry, or `None` if the key is absent.
///
/// Gets that are awaited at the same time travel together.
#[derive(Debug)]
#[must_use = "nothing is read until it is awaited"]
pub struct Get {
    handle: Arc<Handle>,
    key: String,
    /// The key's topic, or what is wrong with the key.
    topic: Result<String, Error>,
    timeout: Duration,
}

impl Get {
    pub(super) fn new(handle: Arc<Handle>, key: String, topic: Result<String, Error>) -> Self {
        Self { handle, key, topic, timeout: DEFAULT_TIMEOUT }
    }

    /// How long to wait for the answer. The default is 30 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }
}

impl IntoFuture for Get {
    type Output = Result<Option<Entry>, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let read = PendingRead::start(&self.handle, ReadQuery::Key(self.topic?));
            Entry::from_response(self.key, read.response(self.timeout).await?)
        })
    }
}
