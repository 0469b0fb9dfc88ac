//! What the controller's tasks share.

use std::time::Instant;

use tidings_client::Client;
use tokio::sync::watch;

use crate::agent::bucket::View;
use crate::agent::lease::Contact;
use crate::agent::reports::{Note, Notes};
use crate::plan::Log;

#[derive(Clone)]
pub struct Controller {
    pub client: Client,
    pub view: View,
    pub contact: watch::Receiver<Contact>,
    pub notes: Notes,
    pub log: Log,
}

impl Controller {
    /// Whether an agent with no lease can be taken for dead.
    pub fn trusts_leases(&self) -> bool {
        self.contact.borrow().is_steady(Instant::now())
    }

    /// Changes what the controller says of a graph in its agent's report.
    pub fn note(&self, graph: &str, change: impl FnOnce(&mut Note)) {
        self.notes.send_modify(|notes| change(notes.entry(graph.to_owned()).or_default()));
    }
}
