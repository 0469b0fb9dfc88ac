//! Owns the certificates and tokens that this node has signed, until the coordinator has recorded them.
//! A credential is given out only then, since it would not work before.

use std::collections::VecDeque;

use tidings_coordinator::{ConfigRequest, Coordinator};
use tidings_protocol::wire::{ControlResponse, Refusal};

use crate::base::Requester;
use crate::node_io::{NodeIo, SignedCredential};

/// Each credential's text and who waits for it, oldest first. The coordinator's limit on waiting changes
/// bounds them.
#[derive(Default)]
pub struct UnrecordedCredentials(VecDeque<(Requester, String)>);

impl UnrecordedCredentials {
    /// Gives a credential to its requester, at once or when it has been recorded.
    pub fn handle_signed(
        &mut self,
        requester: Requester,
        signed: Result<SignedCredential, Refusal>,
        coordinator: &mut Coordinator,
        io: &mut NodeIo,
    ) {
        let Ok(SignedCredential { text, record: Some(record) }) = signed else {
            io.respond(requester, signed.map(|signed| ControlResponse::Credential(signed.text)));
            return;
        };
        let (link, id) = requester;
        match coordinator.configure(link, id, ConfigRequest::Setting(*record), None) {
            Ok(()) => self.0.push_back((requester, text)),
            Err(reason) => io.respond(requester, Err(Refusal::Failed(reason))),
        }
    }

    /// Takes the credential that `requester` waits for, if the coordinator's decision is about one.
    pub fn take(&mut self, requester: Requester) -> Option<String> {
        let index = self.0.iter().position(|(waiting, _)| *waiting == requester)?;
        self.0.remove(index).map(|(_, text)| text)
    }
}
