//! Reads, follows and writes the documents of the bucket `$graphs`.

use std::time::Duration;

use serde::Serialize;
use tidings_client::{Bucket, Client, Error, Put, Stamp, Watch, WatchEvent};
use tidings_graph::documents::{BUCKET, Deployment, Documents, PLACEMENT_VERSION_KEY, plan_key};
use tokio::sync::watch;

use crate::plan::Log;

/// How long an agent waits for one read or write. It then decides afresh.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// How long an agent waits before it tries again what has failed.
pub const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// An agent's view of the bucket, which may be behind.
pub type View = watch::Receiver<Documents>;

pub fn bucket(client: &Client) -> Bucket {
    client.bucket(BUCKET).expect("the name is valid")
}

/// Reads all the documents about graphs and agents.
pub async fn read_documents(client: &Client) -> Result<Documents, Error> {
    let mut documents = Documents::default();
    let mut entries = bucket(client).list("#").await?;
    while let Some(entry) = entries.next().await.transpose()? {
        documents.insert(&entry.key, &entry.value, entry.revision);
    }
    Ok(documents)
}

/// The present revision of a key.
pub async fn revision_of(client: &Client, key: &str) -> Result<Option<Stamp>, Error> {
    Ok(bucket(client).get(key).timeout(REQUEST_TIMEOUT).await?.map(|entry| entry.revision))
}

/// A put on condition that the key has the revision `expected`, or with `None` that it is absent.
pub fn replace(
    client: &Client,
    key: &str,
    value: &impl Serialize,
    expected: Option<Stamp>,
) -> Result<Put, Error> {
    let put = bucket(client).put_json(key, value)?.timeout(REQUEST_TIMEOUT);
    Ok(match expected {
        Some(revision) => put.if_revision(revision),
        None => put.if_absent(),
    })
}

/// The writes of a new placement, which hold only if no graph was placed since `placement_version`. That
/// version is written last, so a view that has it has the placement too.
pub fn placing(
    client: &Client,
    graph: &str,
    deployment: &Deployment,
    placement_version: Option<Stamp>,
) -> Result<[Put; 2], Error> {
    let plan = bucket(client).put_json(plan_key(graph), deployment)?;
    Ok([plan, replace(client, PLACEMENT_VERSION_KEY, &graph, placement_version)?])
}

/// Keeps a [`View`] up to date.
pub struct Mirror {
    client: Client,
    changes: Watch,
    documents: watch::Sender<Documents>,
    log: Log,
}

impl Mirror {
    /// Reads the bucket, and returns once the view has all of it.
    pub async fn open(client: &Client, log: Log) -> Result<Self, Error> {
        let changes = bucket(client).watch("#").changes_only().await?;
        let documents = read_documents(client).await?;
        for problem in documents.problems().values() {
            log(problem);
        }
        Ok(Self { client: client.clone(), changes, documents: watch::Sender::new(documents), log })
    }

    pub fn view(&self) -> View {
        self.documents.subscribe()
    }

    /// Follows the bucket until the user may no longer read it.
    pub async fn follow(mut self) -> Error {
        loop {
            while let Some(Ok(event)) = self.changes.next().await {
                self.handle(event);
            }
            tokio::time::sleep(RETRY_PAUSE).await;
            match Self::open(&self.client, self.log.clone()).await {
                Ok(fresh) => {
                    self.documents.send_replace(fresh.documents.borrow().clone());
                    self.changes = fresh.changes;
                }
                Err(error @ Error::Denied(_)) => return error,
                Err(error) => (self.log)(&format!("cannot read the bucket {BUCKET}: {error}")),
            }
        }
    }

    /// The first changes may be older than what was listed after the watch began.
    fn handle(&self, event: WatchEvent) {
        let (key, revision, value) = match event {
            WatchEvent::Put(entry) => (entry.key, entry.revision, Some(entry.value)),
            WatchEvent::Deleted { key, revision } | WatchEvent::Expired { key, revision } => {
                (key, revision, None)
            }
            WatchEvent::Other(event) => return (self.log)(&event.to_string()),
            _ => return,
        };
        if self.documents.borrow().revision(&key) >= Some(revision) {
            return;
        }
        self.documents.send_modify(|documents| match value {
            Some(value) => documents.insert(&key, &value, revision),
            None => documents.remove(&key),
        });
        if let Some(problem) = self.documents.borrow().problems().get(&key) {
            (self.log)(problem);
        }
    }
}
